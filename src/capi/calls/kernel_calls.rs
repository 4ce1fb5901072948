//! Chooses who makes a read or write. `offer` is the library's version of the call, which may decline it, and `real`
//! is the C library's. When the C library makes a call on a watched socket, the call is announced and its bytes are
//! counted, since a lane must know of both.

use std::ffi::c_int;

use libc::{mmsghdr, ssize_t};

use super::convert::slice;
use crate::fd::table::{self, Kind};
use crate::socket::anchored::fall_back;
use crate::socket::anchored::kernel_call::{self, Way};
use crate::status::{FallbackCause, Reason};

#[inline]
fn transfer<R: Copy>(
    (fd, ways): (c_int, &'static [Way]),
    offer: impl FnOnce() -> Option<R>,
    real: impl FnOnce() -> R,
    moved: impl FnOnce(R) -> usize,
) -> R {
    let kernel_call = match table::kind(fd) {
        Kind::Foreign | Kind::Plain => return real(),
        Kind::Watched => kernel_call::begin(std::iter::once((fd, ways))),
        Kind::Native | Kind::Datagram | Kind::Managed | Kind::Closing => None,
    };
    let Some(kernel_call) = kernel_call else {
        return offer().unwrap_or_else(|| {
            if table::kind(fd) == Kind::Closing {
                table::await_close(fd);
            }
            real()
        });
    };
    let result = real();
    kernel_call.count(moved(result));
    result
}

/// Whether a read with these flags consumes bytes of the stream.
#[inline]
fn consumes(flags: c_int) -> bool {
    flags & (libc::MSG_PEEK | libc::MSG_OOB | libc::MSG_ERRQUEUE) == 0
}

#[inline]
fn fall_back_for_flags(fd: c_int, flags: c_int) {
    if flags & libc::MSG_OOB != 0 {
        fall_back::socket(fd, Reason::Exposed(FallbackCause::UrgentData));
    } else if flags & libc::MSG_ZEROCOPY != 0 {
        fall_back::socket(fd, Reason::Exposed(FallbackCause::ZeroCopy));
    }
}

/// Whether the library has nothing to do with reads and writes on this descriptor.
#[inline(always)]
pub fn is_foreign(fd: c_int) -> bool {
    table::kind(fd) == Kind::Foreign
}

#[inline]
pub fn reading(
    fd: c_int,
    flags: c_int,
    offer: impl FnOnce() -> Option<ssize_t>,
    real: impl FnOnce() -> ssize_t,
) -> ssize_t {
    transfer((fd, &[Way::In]), offer, real, |got| if consumes(flags) { got.max(0) as usize } else { 0 })
}

#[inline]
pub fn writing(
    fd: c_int,
    flags: c_int,
    offer: impl FnOnce() -> Option<ssize_t>,
    real: impl FnOnce() -> ssize_t,
) -> ssize_t {
    fall_back_for_flags(fd, flags);
    transfer((fd, &[Way::Out]), offer, real, |sent| sent.max(0) as usize)
}

/// The bytes that `sendmmsg` or `recvmmsg` has moved.
unsafe fn total(messages: *const mmsghdr, count: c_int) -> usize {
    // SAFETY: the kernel has just filled in this many.
    let messages = unsafe { slice(messages, count.max(0) as usize) }.unwrap_or_default();
    messages.iter().map(|message| message.msg_len as usize).sum()
}

pub unsafe fn reading_many(
    fd: c_int,
    messages: *const mmsghdr,
    flags: c_int,
    offer: impl FnOnce() -> Option<c_int>,
    real: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: the caller's contract.
    let moved = |count| unsafe { total(messages, if consumes(flags) { count } else { 0 }) };
    transfer((fd, &[Way::In]), offer, real, moved)
}

pub unsafe fn writing_many(
    fd: c_int,
    messages: *const mmsghdr,
    flags: c_int,
    offer: impl FnOnce() -> Option<c_int>,
    real: impl FnOnce() -> c_int,
) -> c_int {
    fall_back_for_flags(fd, flags);
    // SAFETY: the caller's contract.
    transfer((fd, &[Way::Out]), offer, real, |count| unsafe { total(messages, count) })
}
