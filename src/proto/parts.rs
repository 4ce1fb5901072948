//! Selects a range of bytes from the several buffers of a call such as `writev`.

/// A call's only buffer. Unlike an array of one, it is passed in registers.
pub struct One<T>(pub T);

impl<T> AsRef<[T]> for One<T> {
    #[inline(always)]
    fn as_ref(&self) -> &[T] {
        std::slice::from_ref(&self.0)
    }
}

impl<T> AsMut<[T]> for One<T> {
    #[inline(always)]
    fn as_mut(&mut self) -> &mut [T] {
        std::slice::from_mut(&mut self.0)
    }
}

/// The parts of `data` that hold up to `limit` bytes, after the first `skip`.
#[inline]
pub fn window<'a>(data: &'a [&[u8]], mut skip: usize, mut limit: usize) -> impl Iterator<Item = &'a [u8]> {
    data.iter().filter_map(move |part| {
        let range = advance(part.len(), &mut skip, &mut limit)?;
        Some(&part[range])
    })
}

#[inline]
pub fn window_mut<'a>(
    data: &'a mut [&mut [u8]],
    mut skip: usize,
    mut limit: usize,
) -> impl Iterator<Item = &'a mut [u8]> {
    data.iter_mut().filter_map(move |part| {
        let range = advance(part.len(), &mut skip, &mut limit)?;
        Some(&mut part[range])
    })
}

#[inline]
fn advance(len: usize, skip: &mut usize, limit: &mut usize) -> Option<std::ops::Range<usize>> {
    let start = len.min(*skip);
    let taken = (len - start).min(*limit);
    *skip -= start;
    *limit -= taken;
    (taken > 0).then_some(start..start + taken)
}
