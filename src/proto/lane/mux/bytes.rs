//! A queue of bytes that, unlike `VecDeque`, can be filled in place.

/// Its memory grows as needed, and is given back only by [`Self::release_if_empty`].
#[derive(Default)]
pub struct ByteQueue {
    /// Its length is 0 or a power of two.
    ring: Vec<u8>,
    head: usize,
    len: usize,
}

impl ByteQueue {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Makes room for `more` bytes. False if there is no memory for that.
    #[inline]
    pub fn reserve(&mut self, more: usize) -> bool {
        self.len + more <= self.ring.len() || self.grow(self.len + more)
    }

    #[cold]
    fn grow(&mut self, least: usize) -> bool {
        let (mut ring, size) = (Vec::new(), least.next_power_of_two().max(256));
        if ring.try_reserve_exact(size).is_err() {
            return false;
        }
        self.parts(0, self.len).into_iter().for_each(|part| ring.extend_from_slice(part));
        ring.resize(size, 0);
        *self = Self { ring, head: 0, len: self.len };
        true
    }

    /// Where the next bytes go, up to `most` of those that have been reserved. [`Self::commit`] adds them.
    #[inline]
    pub fn spare(&mut self, most: usize) -> &mut [u8] {
        let size = self.ring.len();
        let start = (self.head + self.len) & size.wrapping_sub(1);
        &mut self.ring[start..][..most.min(size - start).min(size - self.len)]
    }

    #[inline]
    pub fn commit(&mut self, len: usize) {
        self.len += len;
    }

    /// Adds bytes for which room has been reserved.
    #[inline]
    pub fn push(&mut self, data: &[u8]) {
        let spare = self.spare(data.len());
        let (first, rest) = data.split_at(spare.len());
        spare.copy_from_slice(first);
        if !rest.is_empty() {
            self.ring[..rest.len()].copy_from_slice(rest);
        }
        self.len += data.len();
    }

    /// The `len` bytes that follow the first `skip`.
    #[inline]
    pub fn parts(&self, skip: usize, len: usize) -> [&[u8]; 2] {
        let start = (self.head + skip) & self.ring.len().wrapping_sub(1);
        let first = len.min(self.ring.len() - start);
        [&self.ring[start..start + first], &self.ring[..len - first]]
    }

    #[inline]
    pub fn copy_to(&self, skip: usize, into: &mut [u8]) {
        let [first, rest] = self.parts(skip, into.len());
        into[..first.len()].copy_from_slice(first);
        if !rest.is_empty() {
            into[first.len()..].copy_from_slice(rest);
        }
    }

    #[inline]
    pub fn discard(&mut self, len: usize) {
        self.len -= len;
        // Starting again at the front keeps a queue that is often empty in the cache.
        self.head = if self.len == 0 { 0 } else { (self.head + len) & (self.ring.len() - 1) };
    }

    pub fn release_if_empty(&mut self) -> bool {
        if self.len == 0 {
            *self = Self::default();
        }
        self.len == 0
    }
}
