//! Questions about this thread's signal handlers. `handlers` keeps the records that answer them.

use std::sync::atomic::Ordering::Relaxed;

use libc::{SA_NODEFER, SA_RESTART};

use super::guard::THREAD;
use crate::sys::signal::{self, Set, bit};

/// The signals of faults cannot be deferred, so their handlers are not wrapped.
pub(super) const FAULTS: Set = bit(libc::SIGSEGV)
    | bit(libc::SIGBUS)
    | bit(libc::SIGFPE)
    | bit(libc::SIGILL)
    | bit(libc::SIGTRAP)
    | bit(libc::SIGSYS)
    | bit(libc::SIGABRT);

/// Whether this thread may be in a signal handler, which may have interrupted `malloc`. Starting a thread and
/// calling rdma-core both use `malloc`, and must then wait for a later call.
pub fn may_be_in_handler() -> bool {
    let blocked = signal::block(0);
    // A handler that has jumped away never said that it ended, but the jump has unblocked its signal.
    let is_running = |signal: &i32| {
        blocked & bit(*signal) != 0
            || signal::current_action(*signal).is_ok_and(|action| action.sa_flags & SA_NODEFER != 0)
    };
    let running = THREAD.with(|thread| {
        let noted = thread.running_handlers.load(Relaxed);
        let running = (1..=64).filter(|signal| noted & bit(*signal) != 0).filter(is_running);
        thread.running_handlers.store(running.fold(0, |set, signal| set | bit(signal)), Relaxed);
        thread.running_handlers.load(Relaxed)
    });
    // The handlers of faults are not wrapped. A program has no other reason to block just one of those signals.
    running != 0 || (blocked & FAULTS).count_ones() == 1
}

/// Those of the signals whose handlers ask for interrupted calls to be restarted.
pub(super) fn restarting(set: Set) -> Set {
    let restarts =
        |signal: &i32| signal::current_action(*signal).is_ok_and(|action| action.sa_flags & SA_RESTART != 0);
    (1..=64)
        .filter(|signal| set & bit(*signal) != 0)
        .filter(restarts)
        .fold(0, |set, signal| set | bit(signal))
}
