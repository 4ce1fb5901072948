//! `select` and `pselect`, which are carried out as a `poll`.

use std::ffi::{c_int, c_ulong};
use std::time::{Duration, Instant};

use libc::{POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI};
use libc::{fd_set, pollfd, sigset_t, timespec, timeval};
use smallvec::SmallVec;

use super::convert::{finish, slice_mut, to_duration};
use crate::fd::table;
use crate::runtime::Outcome;
use crate::socket::anchored::kernel_call;
use crate::socket::{descriptor, readiness};
use crate::sys::{Errno, own_fd};

const WORD: usize = c_ulong::BITS as usize;
/// For each of the three sets: the event to ask `poll` for, and the events that make a descriptor ready.
const SET_EVENTS: [(i16, i16); 3] =
    [(POLLIN, POLLIN | POLLHUP | POLLERR), (POLLOUT, POLLOUT | POLLERR), (POLLPRI, POLLPRI)];

/// The caller's three sets, and the descriptors that are in them.
struct Selection {
    sets: [*mut c_ulong; 3],
    /// How many bits of each set may be read and written.
    count: usize,
    fds: SmallVec<[pollfd; 32]>,
}

impl Selection {
    /// Reads the sets. Returns `None` if no descriptor in them is ours.
    ///
    /// A set may be longer than an `fd_set`, or shorter than `count` where the process has no such descriptors.
    /// It is therefore read a word at a time, and no further than the kernel would read it.
    unsafe fn parse(count: c_int, sets: [*mut fd_set; 3]) -> Option<Self> {
        let count = descriptor::select_limit(usize::try_from(count).ok()?)?;
        let sets = sets.map(|set| set.cast::<c_ulong>());
        let mut fds = SmallVec::<[pollfd; 32]>::new();
        for index in 0..count.div_ceil(WORD) {
            // SAFETY: the caller's contract covers the words that hold the first `count` bits of each set.
            let words = sets.map(|set| if set.is_null() { 0 } else { unsafe { *set.add(index) } });
            let mut remaining = words[0] | words[1] | words[2];
            while remaining != 0 {
                let bit = remaining.trailing_zeros() as usize;
                remaining &= remaining - 1;
                let asking = words.iter().zip(SET_EVENTS).filter(|(word, _)| *word >> bit & 1 != 0);
                let events = asking.fold(0, |all, (_, (ask, _))| all | ask);
                let fd = index * WORD + bit;
                if fd < count {
                    fds.push(pollfd { fd: fd as c_int, events, revents: 0 });
                }
            }
        }
        fds.iter().any(|fd| table::is_tracked(fd.fd)).then_some(Self { sets, count, fds })
    }

    /// Waits in the library, and leaves only the ready descriptors in the caller's sets.
    unsafe fn wait(mut self, timeout: Option<Duration>, mask: Option<&sigset_t>) -> Outcome<c_int> {
        let is_ready =
            |fd: &pollfd, (ask, ready): (i16, i16)| fd.events & ask != 0 && fd.revents & ready != 0;
        let start = timeout.filter(|timeout| !timeout.is_zero()).map(|_| Instant::now());
        let mut left = timeout;
        while readiness::poll(&mut self.fds, left, mask)? > 0 {
            if self.fds.iter().any(|fd| fd.revents & POLLNVAL != 0) {
                return Err(Errno::BADF.into());
            }
            if self.fds.iter().any(|fd| SET_EVENTS.into_iter().any(|events| is_ready(fd, events))) {
                break;
            }
            // `poll` reports hang-ups that `select` ignores, and it would report them again at once.
            self.fds.retain(|fd| fd.revents == 0);
            if let (Some(timeout), Some(start)) = (timeout, start) {
                left = Some(timeout.saturating_sub(start.elapsed()));
            }
        }
        let mut total = 0;
        for (set, events) in self.sets.into_iter().zip(SET_EVENTS).filter(|(set, _)| !set.is_null()) {
            // SAFETY: these are the words that `parse` read.
            let words = unsafe { slice_mut(set, self.count.div_ceil(WORD)) }?;
            words.fill(0);
            for fd in self.fds.iter().filter(|fd| is_ready(fd, events)).map(|fd| fd.fd as usize) {
                words[fd / WORD] |= 1 << (fd % WORD);
                total += 1;
            }
        }
        Ok(total)
    }

    /// Waits as Linux's `select` does, which leaves the time that was not slept in `timeout`.
    unsafe fn select(self, timeout: *mut timeval) -> Option<c_int> {
        // SAFETY: the caller's contract covers the time-out and the sets.
        unsafe {
            let Some(timeout) = timeout.as_mut() else { return finish(self.wait(None, None)) };
            let seconds = Duration::from_secs(timeout.tv_sec.try_into().ok()?);
            let limit = seconds.saturating_add(Duration::from_micros(timeout.tv_usec.try_into().ok()?));
            let start = Instant::now();
            let outcome = self.wait(Some(limit), None);
            let left = limit.saturating_sub(start.elapsed());
            timeout.tv_sec = left.as_secs().min(i64::MAX as u64) as _;
            timeout.tv_usec = left.subsec_micros().into();
            finish(outcome)
        }
    }
}

/// Returns the count to give the kernel's `select` in place of `count`, which the library's own descriptors may
/// have made too high.
#[inline]
pub fn select_count(count: c_int) -> c_int {
    if count > libc::FD_SETSIZE as c_int && own_fd::may_be_own(count - 1) {
        descriptor::select_limit(count as usize).map_or(count, |limit| limit as c_int)
    } else {
        count
    }
}

/// Makes the call through `real` if the kernel can answer for every descriptor, or else through `offer`.
fn choose(
    selection: Option<Selection>,
    offer: impl FnOnce(Selection) -> Option<c_int>,
    real: impl FnOnce() -> c_int,
) -> c_int {
    let Some(selection) = selection else { return real() };
    match kernel_call::begin_poll(&selection.fds) {
        Some(_kernel_call) => real(),
        None => offer(selection).unwrap_or_else(real),
    }
}

/// Makes a `select`. `real` is the C library's.
pub unsafe fn selecting(
    count: c_int,
    sets: [*mut fd_set; 3],
    timeout: *mut timeval,
    real: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: the caller's contract.
    unsafe { choose(Selection::parse(count, sets), |selection| selection.select(timeout), real) }
}

/// Makes a `pselect`. `real` is the C library's.
pub unsafe fn pselecting(
    count: c_int,
    sets: [*mut fd_set; 3],
    timeout: *const timespec,
    mask: *const sigset_t,
    real: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        let offer = |selection: Selection| finish(selection.wait(to_duration(timeout).ok()?, mask.as_ref()));
        choose(Selection::parse(count, sets), offer, real)
    }
}
