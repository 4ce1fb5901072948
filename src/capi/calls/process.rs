//! Calls about the process: signal handlers, credentials and exit.

use std::ffi::c_int;

use libc::sighandler_t;

use super::convert::finish;
use super::environment::remember_environment;
pub use crate::runtime::guard::rely_on_cancel_hook;
pub use crate::runtime::progress::forking;
use crate::runtime::{guard, handlers, notify, progress};
pub use crate::socket::lifecycle::before_new_root;
pub use crate::socket::limits::{before_locking_memory, before_new_limit};
use crate::socket::plan::Plan;
use crate::socket::{lifecycle, open, process_state};
use crate::sys;

/// Whether the preload takes any interest in this process. The first call reads the settings.
pub fn is_active() -> bool {
    Plan::get().is_active()
}

/// Runs when the preload has been loaded. It reads the settings before the program can change its environment.
pub fn start() {
    if is_active() {
        handlers::rely_on_hooks();
        remember_environment();
        open::inherited();
    }
}

pub unsafe fn sigaction(
    signal: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
) -> Option<c_int> {
    if !is_active() {
        return None;
    }
    // SAFETY: the caller's contract.
    unsafe {
        finish(handlers::install(signal, new.as_ref().copied()).map(|before| {
            if let Some(old) = old.as_mut() {
                *old = before;
            }
            0
        }))
    }
}

/// Completes `signal` or a similar function, which has returned `old`.
pub fn after_signal(signal: c_int, old: sighandler_t) -> sighandler_t {
    if is_active() { handlers::adopt(signal, old) } else { old }
}

/// Makes a call that changes the process's credentials.
pub fn set_credentials(real: impl FnOnce() -> c_int) -> c_int {
    if sys::process::skipped_fork_handlers() {
        return real();
    }
    lifecycle::before_new_credentials();
    let before = sys::errno();
    let (result, errno) = progress::across_credentials(|| (real(), sys::errno()));
    lifecycle::after_new_credentials();
    sys::set_errno(if result < 0 { errno } else { before });
    result
}

/// Runs before `pthread_cancel`. From now on threads sleep only at cancellation points.
pub fn before_cancel() {
    guard::before_cancel();
    if lifecycle::is_in_use() {
        guard::enter(notify::wake_futex_sleepers);
    }
}

/// Runs before `vfork`, whose child will run our hooks on this thread's memory.
pub fn before_vfork() {
    if !sys::process::is_confined() {
        process_state::note_child();
        guard::note_vfork();
    }
}

pub fn before_exit() {
    lifecycle::before_exit();
}
