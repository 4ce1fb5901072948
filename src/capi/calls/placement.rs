//! Direct data placement.

use std::ffi::{c_int, c_void};

use libc::{off_t, size_t, ssize_t};

use super::convert::{on, slice};
use crate::socket::native::placement;
use crate::sys::Errno;
use crate::sys::verbs::UserMemory;

/// Carries out `riomap`. An offset of -1 stands for the buffer's address.
pub unsafe fn iomap(
    fd: c_int,
    buffer: *mut c_void,
    len: size_t,
    protection: c_int,
    offset: off_t,
) -> Option<off_t> {
    on(fd, || {
        let address = buffer.expose_provenance();
        let memory = match protection {
            // SAFETY: the program asks for the peer to write there.
            libc::PROT_WRITE if len > 0 => unsafe { UserMemory::for_peer_to_write(address, len) },
            // SAFETY: the program keeps the buffer until it unmaps it or closes the socket.
            libc::PROT_NONE if len > 0 => unsafe { UserMemory::source(address, len) },
            _ => return Err(Errno::INVAL.into()),
        };
        let offset = if offset == -1 { address as off_t } else { offset };
        placement::map(fd, memory, offset as u64).map(|()| offset)
    })
}

pub fn iounmap(fd: c_int, buffer: *mut c_void, len: size_t) -> Option<c_int> {
    on(fd, || placement::unmap(fd, buffer.addr(), len).map(|()| 0))
}

pub unsafe fn iowrite(
    fd: c_int,
    buffer: *const c_void,
    len: size_t,
    offset: off_t,
    flags: c_int,
) -> Option<ssize_t> {
    on(fd, || {
        // SAFETY: the caller's contract.
        let data = unsafe { slice(buffer.cast(), len) }.map_err(|_| Errno::FAULT)?;
        placement::write(fd, data, offset as u64, flags).map(|done| done as ssize_t)
    })
}
