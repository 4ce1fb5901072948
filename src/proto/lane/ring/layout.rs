//! Where one direction's bytes lie in a shared-memory lane.
//!
//! They normally go round a small ring, which stays in the cache. When a burst fills that, the sender may *grow*:
//! the bytes from then on go round a large extension, until the lane is next empty.

use super::header::{HEADER, Side};
use crate::proto::lane::shared::Shared;

/// The sizes of a lane's memory. After the header come the two rings, and further on the two extensions.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub ring: usize,
    pub extensions_start: usize,
    pub extension: usize,
}

impl Sizes {
    /// The layout of the direction in which this side sends.
    pub(super) fn layout(self, sender: Side) -> Layout {
        let area =
            |start: usize, size: usize| Area { start: start + sender as usize * size, size: size as u32 };
        Layout {
            ring: area(HEADER, self.ring),
            extension: area(self.extensions_start, self.extension),
            base: 0,
            grown_at: None,
        }
    }
}

/// A ring in the shared memory. Its size is a power of two, or 0 for an extension that the lane does not have.
#[derive(Clone, Copy, Debug, Default)]
pub struct Area {
    pub start: usize,
    pub size: u32,
}

impl Area {
    /// Calls `copy` with each of the one or two spans that hold the caller's bytes `from..to`, which begin at `position`.
    #[inline]
    fn spans(self, position: u32, from: usize, to: usize, copy: &mut impl FnMut(usize, usize, usize)) {
        let at = (position & (self.size - 1)) as usize;
        let split = to.min(from + self.size as usize - at);
        copy(self.start + at, from, split);
        if split < to {
            copy(self.start, split, to);
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Layout {
    pub ring: Area,
    pub extension: Area,
    /// The cursor value that lies at the start of the ring.
    pub base: u32,
    /// The cursor value that lies at the start of the extension, while that is in use.
    pub grown_at: Option<u32>,
}

impl Layout {
    /// A writer is woken when it has this much room.
    #[inline]
    pub fn writable_room(&self) -> usize {
        self.ring.size as usize / 4
    }

    /// How many of the `len` bytes from `cursor` on lie in the ring.
    #[inline]
    fn in_ring(&self, cursor: u32, len: usize) -> usize {
        self.grown_at.map_or(len, |at| len.min((at.wrapping_sub(cursor) as i32).max(0) as usize))
    }

    /// Whether `len` bytes from `cursor` on can all be there at once.
    #[inline]
    pub fn holds(&self, cursor: u32, len: usize) -> bool {
        let in_ring = self.in_ring(cursor, len);
        in_ring <= self.ring.size as usize && len - in_ring <= self.extension.size as usize
    }

    /// Calls `copy` with the offset in memory, and the range among the `len` bytes from `cursor` on, of each span that
    /// holds some of them. [`Self::holds`] must be true of them.
    #[inline]
    pub fn spans(&self, cursor: u32, len: usize, mut copy: impl FnMut(usize, usize, usize)) {
        let in_ring = self.in_ring(cursor, len);
        if in_ring > 0 {
            self.ring.spans(cursor.wrapping_sub(self.base), 0, in_ring, &mut copy);
        }
        if let (Some(at), true) = (self.grown_at, in_ring < len) {
            self.extension.spans(
                cursor.wrapping_add(in_ring as u32).wrapping_sub(at),
                in_ring,
                len,
                &mut copy,
            );
        }
    }

    /// Where the `len` bytes from `cursor` on begin, in the usual case that they lie in the ring in one piece.
    #[inline]
    pub fn one_span(&self, cursor: u32, len: usize) -> Option<usize> {
        let at = (cursor.wrapping_sub(self.base) & (self.ring.size - 1)) as usize;
        (self.grown_at.is_none() && at + len <= self.ring.size as usize).then_some(self.ring.start + at)
    }

    #[inline(never)]
    pub fn read_spans(&self, memory: impl Shared, cursor: u32, into: &mut [u8]) {
        self.spans(cursor, into.len(), |at, from, to| memory.read(at, &mut into[from..to]));
    }

    /// Where the byte at `cursor` would lie in the ring.
    #[inline]
    pub fn offset_in_ring(&self, cursor: u32) -> usize {
        self.ring.start + (cursor.wrapping_sub(self.base) & (self.ring.size - 1)) as usize
    }
}
