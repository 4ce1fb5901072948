//! Waits for signals, and lets a child process inherit the signal state with which this program started.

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

/// Gives the command the action for SIGPIPE that this program inherited. Rust would reset it to the default.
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
    /// Blocks these signals in this thread, and in the threads that it starts later.
    pub fn block(signals: impl IntoIterator<Item = i32>) -> Self {
        // SAFETY: all-zero is an empty set, and both sets live for the calls.
        unsafe {
            let (mut set, mut before) = (zeroed(), zeroed());
            for signal in signals {
                libc::sigaddset(&mut set, signal);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &set, &mut before);
            Self { set, before }
        }
    }

    /// Makes the command start with the original signal mask and action for SIGCHLD. This process stops ignoring
    /// SIGCHLD, so that it learns of the command's exit.
    pub fn restore_in(&self, command: &mut Command) {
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

    /// Waits for the next signal. Returns it, and whether a process sent it rather than the kernel or a terminal.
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

/// Ends this process as the signal would, but without a core dump.
pub fn die_of(signal: i32) {
    // SAFETY: the limit and the set live for the calls.
    unsafe {
        libc::setrlimit(libc::RLIMIT_CORE, &zeroed());
        libc::signal(signal, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_UNBLOCK, &Signals::block([signal]).set, std::ptr::null_mut());
        libc::raise(signal);
    }
}
