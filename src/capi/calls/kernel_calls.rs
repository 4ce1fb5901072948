//! Chooses who makes a read, write or wait: the library, through `offer`, or the C library, through
//! `real`. A call of the C library's on a watched socket is announced, and its bytes are counted.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use libc::{POLLOUT, epoll_event, fd_set, mmsghdr, nfds_t, pollfd, sigset_t, ssize_t};

use super::readiness::{epoll_pwait, polled, selected};
use super::{slice, slice_mut};
use crate::socket::anchored::fall_back;
use crate::socket::anchored::kernel_call::{self, Way};
use crate::socket::epoll;
use crate::socket::table::{self, Kind};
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
        Kind::Native | Kind::Datagram | Kind::Managed => None,
    };
    let Some(kernel_call) = kernel_call else { return offer().unwrap_or_else(real) };
    let result = real();
    kernel_call.count(moved(result));
    result
}

#[inline]
fn counts(flags: c_int) -> bool {
    flags & (libc::MSG_PEEK | libc::MSG_OOB | libc::MSG_ERRQUEUE) == 0
}

#[inline]
fn mind_urgency(fd: c_int, flags: c_int) {
    if flags & libc::MSG_OOB != 0 {
        fall_back::socket(fd, Reason::Exposed(FallbackCause::UrgentData));
    }
}

#[inline]
pub fn reading(
    fd: c_int,
    flags: c_int,
    offer: impl FnOnce() -> Option<ssize_t>,
    real: impl FnOnce() -> ssize_t,
) -> ssize_t {
    transfer((fd, &[Way::In]), offer, real, |got| if counts(flags) { got.max(0) as usize } else { 0 })
}

#[inline]
pub fn writing(
    fd: c_int,
    flags: c_int,
    offer: impl FnOnce() -> Option<ssize_t>,
    real: impl FnOnce() -> ssize_t,
) -> ssize_t {
    mind_urgency(fd, flags);
    transfer((fd, &[Way::Out]), offer, real, |sent| sent.max(0) as usize)
}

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
    let moved = |count| unsafe { total(messages, if counts(flags) { count } else { 0 }) };
    transfer((fd, &[Way::In]), offer, real, moved)
}

pub unsafe fn writing_many(
    fd: c_int,
    messages: *const mmsghdr,
    flags: c_int,
    offer: impl FnOnce() -> Option<c_int>,
    real: impl FnOnce() -> c_int,
) -> c_int {
    mind_urgency(fd, flags);
    // SAFETY: the caller's contract.
    transfer((fd, &[Way::Out]), offer, real, |count| unsafe { total(messages, count) })
}

#[inline]
fn waiting(fds: &[pollfd], offer: impl FnOnce() -> Option<c_int>, real: impl FnOnce() -> c_int) -> c_int {
    let ways = |events: i16| match (events & !POLLOUT != 0, events & (POLLOUT | libc::POLLWRNORM) != 0) {
        (true, true) => &[Way::In, Way::Out][..],
        (false, true) => &[Way::Out],
        (_, false) => &[Way::In],
    };
    match kernel_call::begin(fds.iter().map(|fd| (fd.fd, ways(fd.events)))) {
        Some(_visit) => real(),
        None => offer().unwrap_or_else(real),
    }
}

#[inline]
pub unsafe fn polling(
    fds: *mut pollfd,
    count: nfds_t,
    offer: impl FnOnce() -> Option<c_int>,
    real: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: the caller's contract. The array is copied, since both ways of making the call write to it.
    match unsafe { polled(fds, count) }.map(|fds| fds.iter().filter(|fd| table::is_tracked(fd.fd)).copied()) {
        Some(ours) => waiting(&ours.collect::<smallvec::SmallVec<[pollfd; 16]>>(), offer, real),
        None => real(),
    }
}

pub unsafe fn selecting(
    count: c_int,
    sets: [*mut fd_set; 3],
    offer: impl FnOnce() -> Option<c_int>,
    real: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: the caller's contract.
    match unsafe { selected(count, sets) } {
        Ok((_, fds)) => waiting(&fds, offer, real),
        Err(_) => real(),
    }
}

/// Any of the `epoll_wait` family.
#[inline]
pub unsafe fn epolling(
    set: c_int,
    (events, count): (*mut epoll_event, c_int),
    timeout: Option<Duration>,
    mask: *const sigset_t,
    real: impl Fn() -> c_int,
) -> c_int {
    if table::kind(set) != Kind::Native {
        return real();
    }
    let mut left = timeout;
    if let Some(kernel_call) = epoll::KernelCall::begin(set) {
        let start = timeout.filter(|timeout| !timeout.is_zero()).map(|_| Instant::now());
        let got = real();
        if got < 0 {
            return got;
        }
        // SAFETY: the kernel has just filled in this many.
        match kernel_call.finish(unsafe { slice_mut(events, got as usize) }.unwrap_or_default()) {
            None => {
                left = timeout
                    .map(|timeout| timeout.saturating_sub(start.map_or(timeout, |start| start.elapsed())))
            }
            Some(got) => return got as c_int,
        }
    }
    // SAFETY: the caller's contract.
    unsafe { epoll_pwait(set, events, count, left, mask) }.unwrap_or_else(real)
}
