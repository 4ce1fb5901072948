//! Direct data placement, as in `riomap` and `riowrite`. It needs the transport `Rsocket`.

#![allow(unsafe_code)]

use std::io;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use super::outcome::or_kernel;
use super::stream::Stream;
use crate::socket::native::placement;
use crate::sys::Errno;
use crate::sys::verbs::UserMemory;

/// Memory that is registered for one stream. It is freed only once the device has let go of it.
struct Registered<'a> {
    stream: &'a Stream,
    bytes: NonNull<[u8]>,
}

// SAFETY: it owns its bytes, as a `Box` would.
unsafe impl Send for Registered<'_> {}
// SAFETY: a shared reference only reads them.
unsafe impl Sync for Registered<'_> {}

impl<'a> Registered<'a> {
    /// With an `offset`, the peer may write the memory.
    fn new(stream: &'a Stream, len: usize, offset: Option<u64>) -> io::Result<Self> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len)?;
        bytes.resize(len, 0);
        let mut bytes = bytes.into_boxed_slice();
        let address = bytes.as_mut_ptr().expose_provenance();
        // SAFETY: the bytes stay until they are unmapped, and no reference is made to those that the peer may write.
        let memory = unsafe {
            if offset.is_some() {
                UserMemory::for_peer_to_write(address, len)
            } else {
                UserMemory::source(address, len)
            }
        };
        if len == 0 {
            return Err(Errno::INVAL.into());
        }
        or_kernel(placement::map(stream.0.fd, memory, offset.unwrap_or(0)), || Err(Errno::OPNOTSUPP))?;
        Ok(Self { stream, bytes: Box::leak(bytes).into() })
    }
}

impl Drop for Registered<'_> {
    fn drop(&mut self) {
        if placement::unmap(self.stream.0.fd, self.bytes.addr().get(), self.bytes.len()).is_ok() {
            // SAFETY: the bytes came from a `Box`, and the device can no longer reach them.
            drop(unsafe { Box::from_raw(self.bytes.as_ptr()) });
        }
    }
}

/// Memory that the peer writes with [`Stream::write_at`]. Such bytes are there before any that it sends later.
///
/// Dropping it waits, for up to 2 s, until the peer has finished the writes that it had begun.
pub struct Region<'a>(Registered<'a>);

impl Region<'_> {
    /// Copies out the bytes from `start` on. The peer may change them at any time, so they cannot be borrowed.
    ///
    /// # Panics
    /// If they go beyond the region's end.
    pub fn read_at(&self, start: usize, into: &mut [u8]) {
        assert!(
            start.checked_add(into.len()).is_some_and(|end| end <= self.0.bytes.len()),
            "out of the region"
        );
        // SAFETY: the range is inside the allocation. A peer that writes meanwhile only garbles the copy.
        unsafe {
            self.0
                .bytes
                .cast::<u8>()
                .add(start)
                .as_ptr()
                .copy_to_nonoverlapping(into.as_mut_ptr(), into.len())
        }
    }
}

/// Memory from which [`Stream::write_at`] sends without a copy. The peer cannot reach it.
pub struct SendBuffer<'a>(Registered<'a>);

impl Deref for SendBuffer<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: this value owns the bytes, and the device only reads them.
        unsafe { self.0.bytes.as_ref() }
    }
}

impl DerefMut for SendBuffer<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the device reads the bytes only during a `write_at`, which borrows them.
        unsafe { self.0.bytes.as_mut() }
    }
}

impl Stream {
    /// Gives the peer `len` zeroed bytes to write, from `offset` on. The peer must have allowed for that with
    /// [`Builder::iomap_size`](super::Builder::iomap_size). Any transport but `Rsocket` gives `Unsupported`.
    pub fn map(&self, offset: u64, len: usize) -> io::Result<Region<'_>> {
        Registered::new(self, len, Some(offset)).map(Region)
    }

    /// Makes a zeroed buffer for this stream's [`Self::write_at`].
    pub fn send_buffer(&self, len: usize) -> io::Result<SendBuffer<'_>> {
        Registered::new(self, len, None).map(SendBuffer)
    }

    /// Writes into a region that the peer has mapped, and returns how many bytes that was. An offset that is not mapped
    /// gives `InvalidInput`.
    pub fn write_at(&self, data: &[u8], offset: u64) -> io::Result<usize> {
        let written = or_kernel(placement::write(self.0.fd, data, offset, 0), || Err(Errno::OPNOTSUPP));
        self.0.finish_call(written, libc::POLLOUT)
    }
}
