//! The poll, select and epoll families.

use std::ffi::{c_int, c_ulong};
use std::time::{Duration, Instant};

use libc::{POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI};
use libc::{epoll_event, fd_set, nfds_t, pollfd, sigset_t, timespec, timeval};
use smallvec::SmallVec;

use super::descriptors::{in_turn, returned, with_room};
use super::{finish, on, slice_mut};
use crate::runtime::{Outcome, Stop};
use crate::socket::{self, epoll, table};
use crate::sys::{Errno, own_fd};

const WORD: usize = c_ulong::BITS as usize;
/// For each of select's three sets: the event to ask for, and those that make a descriptor ready.
const SELECT_SETS: [(i16, i16); 3] =
    [(POLLIN, POLLIN | POLLHUP | POLLERR), (POLLOUT, POLLOUT | POLLERR), (POLLPRI, POLLPRI)];

/// A negative count means no limit.
pub fn from_millis(millis: c_int) -> Option<Duration> {
    u64::try_from(millis).ok().map(Duration::from_millis)
}

/// Null means no limit. A bad value is left for the kernel to refuse.
pub(super) unsafe fn to_duration(time: *const timespec) -> Outcome<Option<Duration>> {
    // SAFETY: the caller's contract.
    let Some(time) = (unsafe { time.as_ref() }) else { return Ok(None) };
    match (u64::try_from(time.tv_sec), u32::try_from(time.tv_nsec)) {
        (Ok(seconds), Ok(nanos @ ..1_000_000_000)) => Ok(Some(Duration::new(seconds, nanos))),
        _ => Err(Stop::Pass),
    }
}

/// `None` for a bad value.
pub unsafe fn from_timespec(time: *const timespec) -> Option<Option<Duration>> {
    // SAFETY: the caller's contract.
    unsafe { to_duration(time) }.ok()
}

/// The caller's array, if it has a descriptor of ours.
#[inline]
pub(super) unsafe fn polled<'a>(fds: *mut pollfd, count: nfds_t) -> Option<&'a mut [pollfd]> {
    // More than the kernel would ever take.
    let count = usize::try_from(count).ok().filter(|count| *count <= 1 << 22)?;
    // SAFETY: the caller's contract.
    unsafe { slice_mut(fds, count) }.ok().filter(|fds| fds.iter().any(|fd| table::is_tracked(fd.fd)))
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
    finish(socket::poll::poll(fds, timeout, mask).map(|ready| ready as c_int))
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

/// The count to give the kernel's `select` in place of `count`, which our own descriptors may have made too high.
#[inline]
pub fn select_count(count: c_int) -> c_int {
    let is_past_ours = count > libc::FD_SETSIZE as c_int && own_fd::may_be_own(count - 1);
    is_past_ours
        .then(|| socket::descriptor::select_limit(count as usize))
        .flatten()
        .map_or(count, |limit| limit as c_int)
}

/// The sets may be longer than an `fd_set`, or shorter than `count` where the process has no such
/// descriptors, so they are read a word at a time and no further than the kernel would.
pub(super) unsafe fn selected(
    count: c_int,
    sets: [*mut fd_set; 3],
) -> Outcome<(usize, SmallVec<[pollfd; 32]>)> {
    let count = socket::descriptor::select_limit(usize::try_from(count).map_err(|_| Stop::Pass)?)
        .ok_or(Stop::Pass)?;
    let sets = sets.map(|set| set.cast::<c_ulong>());
    let has = |set: *mut c_ulong, fd: usize| {
        // SAFETY: the caller's contract covers the first `count` bits of each set.
        !set.is_null() && unsafe { *set.add(fd / WORD) } >> (fd % WORD) & 1 != 0
    };
    let asked = |fd| {
        sets.iter().zip(SELECT_SETS).filter(|(set, _)| has(**set, fd)).fold(0, |all, (_, (ask, _))| all | ask)
    };
    let wanted = (0..count).map(|fd| pollfd { fd: fd as c_int, events: asked(fd), revents: 0 });
    let fds: SmallVec<[pollfd; 32]> = wanted.filter(|fd| fd.events != 0).collect();
    fds.iter().find(|fd| table::is_tracked(fd.fd)).ok_or(Stop::Pass)?;
    Ok((count, fds))
}

unsafe fn select_for(
    count: c_int,
    sets: [*mut fd_set; 3],
    timeout: Option<Duration>,
    mask: *const sigset_t,
) -> Outcome<c_int> {
    // SAFETY: the caller's contract.
    let (count, mut fds) = unsafe { selected(count, sets) }?;
    let counts = |fd: &pollfd, (ask, ready): (i16, i16)| fd.events & ask != 0 && fd.revents & ready != 0;
    let start = Instant::now();
    loop {
        let left = timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
        // SAFETY: the caller's contract.
        let polled = socket::poll::poll(&mut fds, left, unsafe { mask.as_ref() })?;
        if fds.iter().any(|fd| fd.revents & POLLNVAL != 0) {
            return Err(Errno::BADF.into());
        }
        if polled == 0 || fds.iter().any(|fd| SELECT_SETS.into_iter().any(|set| counts(fd, set))) {
            break;
        }
        // poll reports hang-ups that select does not, and would do so for ever.
        fds.retain(|fd| fd.revents == 0);
    }
    let mut total = 0;
    for (set, kind) in sets.into_iter().zip(SELECT_SETS).filter(|(set, _)| !set.is_null()) {
        // SAFETY: as in `selected`.
        let words = unsafe { slice_mut(set.cast::<c_ulong>(), count.div_ceil(WORD)) }?;
        words.fill(0);
        for fd in fds.iter().filter(|fd| counts(fd, kind)).map(|fd| fd.fd as usize) {
            words[fd / WORD] |= 1 << (fd % WORD);
            total += 1;
        }
    }
    Ok(total)
}

/// As in Linux, the timeout is left holding the time that was not slept.
pub unsafe fn select(
    count: c_int,
    read: *mut fd_set,
    write: *mut fd_set,
    except: *mut fd_set,
    timeout: *mut timeval,
) -> Option<c_int> {
    // SAFETY: the caller's contract.
    let Some(timeout) = (unsafe { timeout.as_mut() }) else {
        // SAFETY: the caller's contract.
        return finish(unsafe { select_for(count, [read, write, except], None, std::ptr::null()) });
    };
    let seconds = Duration::from_secs(timeout.tv_sec.try_into().ok()?);
    let (limit, start) =
        (seconds.saturating_add(Duration::from_micros(timeout.tv_usec.try_into().ok()?)), Instant::now());
    // SAFETY: the caller's contract.
    let outcome = unsafe { select_for(count, [read, write, except], Some(limit), std::ptr::null()) };
    let left = limit.saturating_sub(start.elapsed());
    *timeout =
        timeval { tv_sec: left.as_secs().min(i64::MAX as u64) as _, tv_usec: left.subsec_micros().into() };
    finish(outcome)
}

pub unsafe fn pselect(
    count: c_int,
    sets: [*mut fd_set; 3],
    timeout: *const timespec,
    mask: *const sigset_t,
) -> Option<c_int> {
    // SAFETY: the caller's contract.
    finish(unsafe { to_duration(timeout).and_then(|timeout| select_for(count, sets, timeout, mask)) })
}

pub fn epoll_create1(flags: c_int) -> Option<c_int> {
    if super::is_active() { api_epoll_create(flags) } else { None }
}

pub(in crate::capi) fn api_epoll_create(flags: c_int) -> Option<c_int> {
    with_room(|| in_turn(|| finish(epoll::create(flags))), |fd| returned(&fd.unwrap_or(-1)))
}

#[inline]
pub unsafe fn epoll_ctl(set: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> Option<c_int> {
    on(fd, || {
        let event = match operation {
            libc::EPOLL_CTL_DEL => epoll_event { events: 0, u64: 0 },
            // SAFETY: the caller's contract.
            _ => *unsafe { event.as_ref() }.ok_or(Stop::Pass)?,
        };
        epoll::control(set, operation, fd, event.events, event.u64).map(|()| 0)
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
        // Unlike `ppoll`, a call that does not wait lets no signal in.
        let mask = mask.filter(|_| timeout != Some(Duration::ZERO));
        epoll::wait(set, events, timeout, mask).map(|ready| ready as c_int)
    })
}
