//! SA_RESTART where no hook wraps the program's signal handlers, as with `librsock.so` alone.
//!
//! `ppoll` ends with EINTR after any handler, and does not say whose it was. That matters only in a process that has
//! handlers of both kinds. There a sleep blocks the signals whose handlers have SA_RESTART, and watches a signalfd for
//! them. Such a signal then ends the sleep without EINTR, and its handler runs as the sleep returns.

use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use super::{handlers, signals};
use crate::sys::own_fd::OwnFd;
use crate::sys::process::PerProcess;
use crate::sys::signal::{self, Set};
use crate::sys::{Lock, seccomp};

/// Reading every handler takes 64 system calls. So a call relies on an earlier reading until it has slept this long.
pub const TRUSTED_FOR: Duration = Duration::from_millis(10);

#[derive(Default)]
struct Reading {
    time: Option<Instant>,
    restarting: Set,
    is_mixed: bool,
    /// It is made once, since other threads may be sleeping on it.
    signal_fd: Option<OwnFd>,
}

static READING: PerProcess<Lock<Reading>> = PerProcess::new();

/// How a call sleeps.
#[derive(Clone, Copy, Default)]
pub struct Plan {
    /// The signals whose handlers were known to restart calls.
    restarting: Set,
    /// If it exists, the sleep blocks those signals and watches this.
    pub signal_fd: Option<RawFd>,
    /// The handlers may have changed since they were read, so the sleep must be a short one.
    pub is_stale: bool,
}

impl Plan {
    /// Few handlers escape the wrapper. If one of those may have run, the call goes on only if all of them restart.
    pub const WITH_WRAPPER: Self = Self { restarting: !0, signal_fd: None, is_stale: false };

    /// Plans the next sleep of a call that began to wait at `start`.
    pub fn new(start: Instant) -> Self {
        let reading = &mut *READING.get().lock();
        if reading.time.is_none_or(|time| time < start && start.elapsed() >= TRUSTED_FOR) {
            let (time, handled) = (Instant::now(), handlers::unwrapped());
            let restarting = signals::restarting(handled);
            (reading.time, reading.restarting) = (Some(time), restarting);
            reading.is_mixed = restarting != 0 && restarting != handled && seccomp::allows_signalfd();
            if reading.is_mixed {
                match &reading.signal_fd {
                    Some(fd) => signal::redirect(fd.as_raw_fd(), restarting),
                    None => reading.signal_fd = OwnFd::open(|| signal::descriptor_for(restarting)).ok(),
                }
            }
        }
        let signal_fd = reading.signal_fd.as_ref().filter(|_| reading.is_mixed).map(AsRawFd::as_raw_fd);
        Self { restarting: reading.restarting, signal_fd, is_stale: reading.time < Some(start) }
    }

    /// The thread's mask during the sleep, unless that stays as it is. It is `None` too if the thread has blocked one of
    /// the signals itself and that is pending, since the signalfd would then end every sleep at once.
    pub fn mask(&self) -> Option<Set> {
        let own = self.signal_fd.map(|_| signal::block(0))?;
        (own & self.restarting == 0 || signal::pending() & self.restarting == 0)
            .then_some(own | self.restarting)
    }

    /// Whether the call goes on after a handler has ended a sleep. `was_masked` says that it had [`Self::mask`].
    pub fn restarts(&self, was_masked: bool) -> bool {
        let masked = if was_masked { self.restarting } else { 0 };
        let suspects = handlers::unwrapped() & !signal::block(0) & !masked;
        let restarting = signals::restarting(suspects);
        // A handler that has only just been installed is the likeliest to have run.
        restarting == suspects || restarting & !self.restarting != 0
    }
}
