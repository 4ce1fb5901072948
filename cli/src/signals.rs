//! Signals that one thread waits for, and those that a command must inherit as they were.

#![allow(unsafe_code)]

use std::mem::zeroed;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// What SIGPIPE did when this program started. systemd's services ignore it by default, and may count on that.
static ON_BROKEN_PIPE: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

pub fn ignore_broken_pipes() {
    // SAFETY: no handler is installed.
    ON_BROKEN_PIPE.store(unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) }, Relaxed);
}

/// The command gets SIGPIPE as this program did. Rust would set it to the default.
pub fn pass_on_broken_pipes(command: &mut Command) {
    // SAFETY: the closure makes only an async-signal-safe call, and an inherited action is never a handler.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGPIPE, ON_BROKEN_PIPE.load(Relaxed));
            Ok(())
        });
    }
}

pub struct Signals {
    set: libc::sigset_t,
    before: libc::sigset_t,
}

impl Signals {
    /// Blocks them in this thread, and in those that it starts later.
    pub fn block(signals: impl IntoIterator<Item = i32>) -> Self {
        // SAFETY: all-zero is an empty set, and both sets live for the calls.
        unsafe {
            let (mut set, mut before) = (zeroed(), zeroed());
            signals.into_iter().for_each(|signal| _ = libc::sigaddset(&mut set, signal));
            libc::pthread_sigmask(libc::SIG_BLOCK, &set, &mut before);
            Self { set, before }
        }
    }

    /// The command gets the mask from before, and its exit is reported even if SIGCHLD was ignored.
    pub fn spare(&self, command: &mut Command) {
        let before = self.before;
        // SAFETY: the closure makes only async-signal-safe calls.
        unsafe {
            let on_child = libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            command.pre_exec(move || {
                libc::signal(libc::SIGCHLD, on_child);
                libc::sigprocmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
                Ok(())
            });
        }
    }

    /// The next signal, and whether a process sent it, as against the kernel or a terminal.
    pub fn wait(&self) -> (i32, bool) {
        loop {
            // SAFETY: all-zero is a valid `siginfo_t`, and both live for the call.
            unsafe {
                let mut info: libc::siginfo_t = zeroed();
                if libc::sigwaitinfo(&self.set, &mut info) > 0 {
                    return (info.si_signo, info.si_code <= 0);
                }
            }
        }
    }
}

pub fn send(process: u32, signal: i32) {
    // SAFETY: it takes no pointer.
    unsafe { libc::kill(process as i32, signal) };
}

/// Ends this process as the signal would, without a core of its own.
pub fn die_of(signal: i32) {
    // SAFETY: the limit and the set live for the calls.
    unsafe {
        libc::setrlimit(libc::RLIMIT_CORE, &zeroed());
        libc::signal(signal, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_UNBLOCK, &Signals::block([signal]).set, std::ptr::null_mut());
        libc::raise(signal);
    }
}
