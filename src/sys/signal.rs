//! Signal masks and dispositions. Everything here is safe in a signal handler.

use std::mem::zeroed;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use libc::{siginfo_t, sigset_t};

use super::{Result, check};

/// Signals 1 to 64, signal `n` as bit `n - 1`.
pub type Set = u64;

pub const fn bit(signal: i32) -> Set {
    1 << (signal - 1)
}

pub fn bits_of(set: &sigset_t) -> Set {
    // SAFETY: the first word of a set holds signals 1 to 64.
    unsafe { std::ptr::from_ref(set).cast::<Set>().read() }
}

pub fn set_of(bits: Set) -> sigset_t {
    // SAFETY: all-zero is an empty set, whose first word holds signals 1 to 64.
    unsafe {
        let mut set: sigset_t = zeroed();
        (&raw mut set).cast::<Set>().write(bits);
        set
    }
}

/// Returns the previous mask. The C library never blocks the signals that it uses itself.
fn change_mask(how: i32, bits: Set) -> Set {
    let mut old = set_of(0);
    // SAFETY: both sets live for the call.
    unsafe { libc::pthread_sigmask(how, &set_of(bits), &mut old) };
    bits_of(&old)
}

/// Blocks these signals in this thread, and returns the previous mask.
pub fn block(set: Set) -> Set {
    change_mask(libc::SIG_BLOCK, set)
}

pub fn unblock(set: Set) {
    change_mask(libc::SIG_UNBLOCK, set);
}

pub fn set_mask(set: Set) {
    change_mask(libc::SIG_SETMASK, set);
}

/// The signals that wait for this thread to unblock them.
pub fn pending() -> Set {
    let mut set = set_of(0);
    // SAFETY: the set lives for the call.
    unsafe { libc::sigpending(&mut set) };
    bits_of(&set)
}

/// Makes a signalfd(2), which a thread finds readable while one of these signals is pending for it.
pub fn descriptor_for(set: Set) -> Result<OwnedFd> {
    // SAFETY: the set lives for the call, and the descriptor is new.
    unsafe { check(libc::signalfd(-1, &set_of(set), libc::SFD_CLOEXEC)).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

/// Gives a signalfd other signals.
pub fn redirect(signal_fd: RawFd, set: Set) {
    // SAFETY: the set lives for the call.
    unsafe { libc::signalfd(signal_fd, &set_of(set), 0) };
}

/// Sends a signal to this thread.
pub fn raise(signal: i32) {
    // SAFETY: raise has no preconditions.
    unsafe { libc::raise(signal) };
}

/// Queues a signal for this thread again, with its original `siginfo_t`.
pub fn requeue(signal: i32, info: &siginfo_t) {
    // SAFETY: the kernel only reads `info`.
    unsafe {
        libc::syscall(libc::SYS_rt_tgsigqueueinfo, libc::getpid(), super::process::thread_id(), signal, info)
    };
}

pub fn current_action(signal: i32) -> Result<libc::sigaction> {
    // SAFETY: no handler is installed.
    unsafe { action(signal, None) }
}

/// The C library's `sigaction`, past the preload's hook. Returns the action from before.
///
/// # Safety
/// A new action's handler must be safe to run whenever the signal arrives.
pub unsafe fn action(signal: i32, new: Option<&libc::sigaction>) -> Result<libc::sigaction> {
    type Function = unsafe extern "C" fn(i32, *const libc::sigaction, *mut libc::sigaction) -> i32;
    static NEXT: super::real::Next = super::real::Next::new("sigaction");
    // SAFETY: the symbol has this type. It is missing only in a static program, where nothing is hooked.
    let next = unsafe { std::mem::transmute::<*mut libc::c_void, Option<Function>>(NEXT.address()) };
    let sigaction = next.unwrap_or(libc::sigaction);
    // SAFETY: all-zero is a valid action, and both pointers are null or borrowed for the call.
    unsafe {
        let mut old = zeroed();
        check(sigaction(signal, new.map_or(std::ptr::null(), std::ptr::from_ref), &mut old)).map(|_| old)
    }
}
