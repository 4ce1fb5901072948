//! A wrapper around the program's signal handlers.
//!
//! It holds a handler back while its thread is inside the library, so that the handler may use sockets
//! or jump away. And it notes that the handler ran, since a spinning wait would not notice.

use std::ffi::c_void;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use libc::{SA_RESETHAND, SA_SIGINFO, SIG_DFL, SIG_IGN, sigaction, sighandler_t, siginfo_t};

use super::deferred::{Handler, is_real_time};
use super::guard::THREAD;
use super::signals::FAULTS;
use super::{Outcome, Stop, sleeper};
use crate::sys::signal::{self, Set, bit};
use crate::sys::{self, process};

struct Wrapped {
    handler: AtomicUsize,
    wants_info: AtomicBool,
}

static WRAPPED: [Wrapped; 64] =
    [const { Wrapped { handler: AtomicUsize::new(SIG_DFL), wants_info: AtomicBool::new(false) } }; 64];

static HAS_HOOKS: AtomicBool = AtomicBool::new(false);

fn wrapper_address() -> sighandler_t {
    wrapper as Handler as sighandler_t
}

fn slot(signal: i32) -> Option<&'static Wrapped> {
    WRAPPED.get(usize::try_from(signal).ok()?.checked_sub(1)?).filter(|_| FAULTS & bit(signal) == 0)
}

/// # Safety
/// Only the kernel calls this, or a program that chains to it with the kernel's arguments.
unsafe extern "C-unwind" fn wrapper(signal: i32, info: *mut siginfo_t, context: *mut c_void) {
    let Some(wrapped) = slot(signal) else { return };
    let (is_inside, was_sleeping) = THREAD.with(|thread| (thread.is_inside(), thread.sleeping.load(Relaxed)));
    if is_inside {
        // SAFETY: the kernel passes both, since the wrapper is installed with SA_SIGINFO.
        return unsafe { defer(signal, &*info, &mut *context.cast()) };
    }
    if was_sleeping {
        sleeper::stop_sleeping();
    }
    // A wait inside the handler starts its own record.
    let handled = THREAD.with(|thread| thread.handled.load(Relaxed)) | bit(signal);
    let running = THREAD.with(|thread| thread.running_handlers.fetch_or(bit(signal), Relaxed));
    // SAFETY: the program installed this handler. One that takes a single argument ignores the others.
    unsafe { std::mem::transmute::<usize, Handler>(wrapped.handler.load(SeqCst))(signal, info, context) };
    THREAD.with(|thread| {
        thread.running_handlers.store(running, Relaxed);
        thread.handled.fetch_or(handled, Relaxed);
    });
    if was_sleeping {
        sleeper::cut_sleep_short();
    }
}

fn defer(signal: i32, info: &siginfo_t, context: &mut libc::ucontext_t) {
    let errno = sys::errno();
    if !is_real_time(signal)
        && let Ok(mut action) = signal::current_action(signal)
        && action.sa_flags & SA_RESETHAND != 0
        && action.sa_sigaction == SIG_DFL
    {
        // This delivery used up a one-shot handler that has not run yet.
        action.sa_sigaction = wrapper_address();
        // SAFETY: it was installed until a moment ago.
        let _ = unsafe { signal::action(signal, Some(&action)) };
    }
    // SAFETY: the wrapper is this signal's handler.
    THREAD.with(|thread| unsafe { thread.deferred.add(signal, info, context, wrapper) });
    sys::set_errno(errno);
}

/// Carries out `sigaction`. It installs the wrapper, and hides that from the program. Returns the action from before.
///
/// # Safety
/// As for `sigaction`.
pub unsafe fn install(signal: i32, new: Option<sigaction>) -> Outcome<sigaction> {
    let wrapped = slot(signal).ok_or(Stop::Pass)?;
    let before = (wrapped.handler.load(SeqCst), wrapped.wants_info.load(Relaxed));
    let new = new.map(|mut action| {
        if ![SIG_DFL, SIG_IGN, wrapper_address()].contains(&action.sa_sigaction)
            && !process::skipped_fork_handlers()
        {
            wrapped.handler.store(std::mem::replace(&mut action.sa_sigaction, wrapper_address()), SeqCst);
            wrapped.wants_info.store(action.sa_flags & SA_SIGINFO != 0, Relaxed);
            action.sa_flags |= SA_SIGINFO;
        }
        action
    });
    // SAFETY: the handler is the caller's, or the wrapper that calls it.
    let mut old = unsafe { signal::action(signal, new.as_ref()) }?;
    if old.sa_sigaction == wrapper_address() {
        old.sa_sigaction = before.0;
        old.sa_flags &= if before.1 { !0 } else { !SA_SIGINFO };
    }
    Ok(old)
}

/// Wraps the handler that `signal` or a similar function has just installed. Returns what that function's
/// result, `old`, would have been without us.
pub fn adopt(signal: i32, old: sighandler_t) -> sighandler_t {
    let Some(wrapped) = slot(signal).filter(|_| old != libc::SIG_ERR) else { return old };
    let old = if old == wrapper_address() { wrapped.handler.load(SeqCst) } else { old };
    if let Ok(action) = signal::current_action(signal)
        && ![SIG_DFL, SIG_IGN].contains(&action.sa_sigaction)
    {
        // SAFETY: the handler is already installed.
        let _ = unsafe { install(signal, Some(action)) };
    }
    old
}

/// From now on the preload's hooks wrap each handler that the program installs.
pub fn rely_on_hooks() {
    HAS_HOOKS.store(true, Relaxed);
}

pub(super) fn are_wrapped() -> bool {
    HAS_HOOKS.load(Relaxed)
}

/// Lists the signals whose handlers run without the wrapper seeing them.
pub(super) fn unwrapped() -> Set {
    let is_unwrapped =
        |action: sigaction| ![SIG_DFL, SIG_IGN, wrapper_address()].contains(&action.sa_sigaction);
    let handled = (1..=64).filter(|signal| signal::current_action(*signal).is_ok_and(is_unwrapped));
    handled.fold(0, |set, signal| set | bit(signal)) & !FAULTS
}
