//! The poll and epoll families.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use libc::{epoll_event, nfds_t, pollfd, sigset_t, timespec};

use super::convert::{finish, from_millis, on, slice_mut, to_duration};
use super::descriptors::{opening_program_fd, returned, with_room};
use super::process::is_active;
use crate::fd::epoll;
use crate::fd::table::{self, Kind};
use crate::runtime::{Outcome, Stop};
use crate::socket::anchored::kernel_call;
use crate::socket::readiness;

/// The kernel would never poll more descriptors than this.
const MAX_POLLED: usize = 1 << 22;

#[inline]
unsafe fn polled<'a>(fds: *mut pollfd, count: nfds_t) -> Option<&'a mut [pollfd]> {
    let count = usize::try_from(count).ok().filter(|count| *count <= MAX_POLLED)?;
    // SAFETY: the caller's contract.
    unsafe { slice_mut(fds, count) }.ok()
}

#[inline]
unsafe fn poll_for(
    fds: *mut pollfd,
    count: nfds_t,
    timeout: Option<Duration>,
    mask: *const sigset_t,
) -> Option<c_int> {
    // SAFETY: the caller's contract.
    let (fds, mask) = unsafe { (polled(fds, count)?, mask.as_ref()) };
    if !fds.iter().any(|fd| table::is_tracked(fd.fd)) {
        return None;
    }
    finish(readiness::poll(fds, timeout, mask).map(|ready| ready as c_int))
}

#[inline]
pub unsafe fn poll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> Option<c_int> {
    // SAFETY: the caller's contract.
    unsafe { poll_for(fds, count, from_millis(timeout), std::ptr::null()) }
}

#[inline]
pub unsafe fn ppoll(
    fds: *mut pollfd,
    count: nfds_t,
    timeout: *const timespec,
    mask: *const sigset_t,
) -> Option<c_int> {
    // SAFETY: the caller's contract.
    unsafe { poll_for(fds, count, to_duration(timeout).ok()?, mask) }
}

/// Makes a `poll` or `ppoll`: through `real` if the kernel can answer for every descriptor, or else through `offer`.
#[inline]
pub unsafe fn polling(
    fds: *mut pollfd,
    count: nfds_t,
    offer: impl FnOnce() -> Option<c_int>,
    real: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: the caller's contract. The borrow ends before either way of making the call writes to the array.
    match kernel_call::begin_poll(unsafe { polled(fds, count) }.unwrap_or_default()) {
        Some(_kernel_call) => real(),
        None => offer().unwrap_or_else(real),
    }
}

pub fn epoll_create1(flags: c_int) -> Option<c_int> {
    if is_active() { make_set(|| readiness::epoll_create(flags)) } else { None }
}

pub(in crate::capi) fn repoll_create(flags: c_int) -> Option<c_int> {
    make_set(|| readiness::repoll_create(flags))
}

fn make_set(create: impl Fn() -> Outcome<c_int>) -> Option<c_int> {
    with_room(|| opening_program_fd(|| finish(create())), |fd| returned(&fd.unwrap_or(-1)))
}

#[inline]
pub unsafe fn epoll_ctl(set: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> Option<c_int> {
    on(fd, || {
        let event = match operation {
            libc::EPOLL_CTL_DEL => epoll_event { events: 0, u64: 0 },
            // SAFETY: the caller's contract.
            _ => *unsafe { event.as_ref() }.ok_or(Stop::Pass)?,
        };
        readiness::epoll_control(set, operation, fd, event.events, event.u64).map(|()| 0)
    })
}

#[inline]
pub unsafe fn epoll_pwait(
    set: c_int,
    events: *mut epoll_event,
    count: c_int,
    timeout: Option<Duration>,
    mask: *const sigset_t,
) -> Option<c_int> {
    on(set, || {
        let count = usize::try_from(count).ok().filter(|count| *count > 0).ok_or(Stop::Pass)?;
        // SAFETY: the caller's contract.
        let (events, mask) = unsafe { (slice_mut(events, count)?, mask.as_ref()) };
        // Unlike `ppoll`, an `epoll_pwait` that does not wait lets no signal in.
        let mask = mask.filter(|_| timeout != Some(Duration::ZERO));
        epoll::wait(set, events, timeout, mask).map(|ready| ready as c_int)
    })
}

/// Makes any call of the `epoll_wait` family. It waits through `real` for as long as the kernel can report
/// everything in the set, and in the library for whatever time is then left.
#[inline]
pub unsafe fn epolling(
    set: c_int,
    (events, count): (*mut epoll_event, c_int),
    mut timeout: Option<Duration>,
    mask: *const sigset_t,
    real: impl Fn() -> c_int,
) -> c_int {
    while table::kind(set) != Kind::Native {
        epoll::before_unknown_set(set);
        let got = real();
        if got <= 0 {
            return got;
        }
        // SAFETY: the kernel has just filled in this many events.
        let kept = epoll::drop_tokens(unsafe { slice_mut(events, got as usize) }.unwrap_or_default());
        if kept > 0 {
            return kept as c_int;
        }
    }
    if let Some(kernel_call) = readiness::begin_epoll_wait(set) {
        let start = timeout.filter(|timeout| !timeout.is_zero()).map(|_| Instant::now());
        let got = real();
        if got < 0 {
            return got;
        }
        // SAFETY: the kernel has just filled in this many events.
        if let Some(got) = kernel_call.finish(unsafe { slice_mut(events, got as usize) }.unwrap_or_default())
        {
            return got as c_int;
        }
        if let (Some(timeout), Some(start)) = (&mut timeout, start) {
            *timeout = timeout.saturating_sub(start.elapsed());
        }
    }
    // SAFETY: the caller's contract.
    unsafe { epoll_pwait(set, events, count, timeout, mask) }.unwrap_or_else(real)
}
