//! Between the Rust API and C: errors and addresses.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};

use libc::{sockaddr, sockaddr_storage, socklen_t};

use super::calls::slice;
use crate::socket::sockopt::copy_out;
use crate::sys::sockaddr::{RawAddress, parse};
use crate::sys::{self, Errno, process};

pub const INVALID: Errno = Errno::INVAL;

pub fn errno_of(error: &io::Error) -> i32 {
    error.raw_os_error().unwrap_or(match error.kind() {
        ErrorKind::ConnectionRefused => libc::ECONNREFUSED,
        ErrorKind::ConnectionReset => libc::ECONNRESET,
        ErrorKind::TimedOut => libc::ETIMEDOUT,
        ErrorKind::InvalidData => libc::EPROTO,
        _ => libc::EIO,
    })
}

/// `None` after a failure, with errno set. No panic gets out, and the call is no cancellation point.
pub fn attempt<T>(call: impl FnOnce() -> io::Result<T>) -> Option<T> {
    let (errno, cancel_state) = (sys::errno(), process::disable_cancel());
    let result = catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| Err(Errno::IO.into()));
    process::restore_cancel(cancel_state);
    sys::set_errno(result.as_ref().map_or_else(errno_of, |_| errno));
    result.ok()
}

pub unsafe fn address(start: *const sockaddr, len: socklen_t) -> io::Result<SocketAddr> {
    // SAFETY: the caller's contract.
    Ok(parse(unsafe { slice(start.cast(), len as usize) }.map_err(|_| INVALID)?)?)
}

pub fn storage(address: SocketAddr) -> sockaddr_storage {
    let mut bytes = [0; size_of::<sockaddr_storage>()];
    copy_out(&RawAddress::from(address).encode(), &mut bytes);
    // SAFETY: any bytes make a `sockaddr_storage`.
    unsafe { std::mem::transmute(bytes) }
}
