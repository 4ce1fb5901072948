//! Signal masks and dispositions. Everything here is safe in a signal handler.

use std::mem::zeroed;

use libc::{siginfo_t, sigset_t};

use super::{Result, check};

/// Signals 1 to 64, signal `n` as bit `n - 1`.
pub type Set = u64;

pub const fn bit(signal: i32) -> Set {
    1 << (signal - 1)
}

fn change_mask(how: i32, set: Set) -> Set {
    // SAFETY: all-zero is an empty set, whose first word holds signals 1 to 64. The C library leaves
    // out the signals that it uses itself.
    unsafe {
        let (mut new, mut old): (sigset_t, sigset_t) = (zeroed(), zeroed());
        (&raw mut new).cast::<Set>().write(set);
        libc::pthread_sigmask(how, &new, &mut old);
        (&raw const old).cast::<Set>().read()
    }
}

/// Returns the mask from before.
pub fn block(set: Set) -> Set {
    change_mask(libc::SIG_BLOCK, set)
}

pub fn unblock(set: Set) {
    change_mask(libc::SIG_UNBLOCK, set);
}

pub fn set_mask(set: Set) {
    change_mask(libc::SIG_SETMASK, set);
}

/// Sends a signal to this thread.
pub fn raise(signal: i32) {
    // SAFETY: raise has no preconditions.
    unsafe { libc::raise(signal) };
}

/// Queues a signal for this thread again, with all that came with it.
pub fn requeue(signal: i32, info: &siginfo_t) {
    // SAFETY: the kernel only reads `info`.
    unsafe { libc::syscall(libc::SYS_rt_tgsigqueueinfo, libc::getpid(), libc::gettid(), signal, info) };
}

/// The C library's `sigaction`, past the preload's hook. Returns the action from before.
///
/// # Safety
/// A new action's handler must be safe to run whenever the signal arrives.
pub unsafe fn action(signal: i32, new: Option<&libc::sigaction>) -> Result<libc::sigaction> {
    unsafe extern "C" {
        fn __sigaction(signal: i32, new: *const libc::sigaction, old: *mut libc::sigaction) -> i32;
    }
    // SAFETY: all-zero is a valid action, and both pointers are null or borrowed for the call.
    unsafe {
        let mut old = zeroed();
        check(__sigaction(signal, new.map_or(std::ptr::null(), std::ptr::from_ref), &mut old)).map(|_| old)
    }
}
