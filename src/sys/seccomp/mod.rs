//! Seccomp filters that were installed before the program started, as by systemd or a container runtime.
//!
//! Such a filter may kill the process for a system call that the program itself never makes, and a process
//! cannot read its own filter. So before the library first needs more than the loader did, a throw-away child
//! tries every call in [`calls`]. If the child dies, only the child does, and the program stays on TCP.

mod calls;
mod trial;

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::{files, low_fd, process};

/// The groups of system calls that the filter lets through.
#[derive(Clone, Copy)]
struct Allowed {
    logging: bool,
    lanes: bool,
    changing_files: bool,
    signalfd: bool,
}

/// The result of the trial. A forked child inherits both the filter and this result.
static ALLOWED: OnceLock<Allowed> = OnceLock::new();
/// What /proc said when it could last be read. Until then a filter must be assumed.
static MAY_BE_FILTERED: AtomicBool = AtomicBool::new(true);

/// Whether this thread is under a filter, or that cannot be ruled out. The answer is kept for a time when
/// /proc is out of reach, as after `chroot`. Asking `prctl` would not do, since the filter may kill for it.
pub fn may_be_filtered() -> bool {
    let read = || files::number_after(c"/proc/thread-self/status", "Seccomp:", 10);
    // Protecting the program's low descriptor numbers takes system calls that a filter might not allow.
    if let Ok(mode) = if MAY_BE_FILTERED.load(Relaxed) { read() } else { low_fd::opening_own_fds(read) } {
        MAY_BE_FILTERED.store(mode.is_some_and(|mode| mode != 0), Relaxed);
    }
    MAY_BE_FILTERED.load(Relaxed)
}

fn allowed() -> Allowed {
    *ALLOWED.get_or_init(|| {
        // A filter that the program has installed itself is not put to the test: it is likely to forbid `clone`.
        if process::is_confined() {
            return Allowed { logging: false, lanes: false, changing_files: false, signalfd: false };
        }
        if !may_be_filtered() {
            return Allowed { logging: true, lanes: true, changing_files: true, signalfd: true };
        }
        let passed = trial::run(&[calls::LOGGING, calls::LANES, calls::CHANGING_FILES, calls::SIGNALFD]);
        if passed < 2 {
            process::confine();
        }
        Allowed {
            logging: passed >= 1,
            lanes: passed >= 2,
            changing_files: passed >= 3,
            signalfd: passed == 4,
        }
    })
}

/// Whether the library may make system calls of its own. If not, the process is confined from then on.
/// The first call may fork, so it belongs inside the guard, and only where those calls are about to be made.
pub fn allows_own_calls() -> bool {
    allowed().lanes && !process::is_confined()
}

/// Whether the library may also keep a file in the containers' folder, and stamp a socket that is passed on.
pub fn allows_changing_files() -> bool {
    allows_own_calls() && allowed().changing_files
}

/// Whether the library may also watch for signals.
pub fn allows_signalfd() -> bool {
    allows_own_calls() && allowed().signalfd
}

/// Whether [`allows_own_calls`] has been asked, and would say yes.
pub fn has_allowed_own_calls() -> bool {
    ALLOWED.get().is_some() && allows_own_calls()
}

/// Whether the library may make the calls that writing a line to standard error takes.
pub fn allows_logging() -> bool {
    let allowed = allowed();
    // If lanes passed and the process is confined all the same, it has added a filter that was never tried.
    allowed.logging && !(allowed.lanes && process::is_confined())
}

/// Whether `rsock run` may write a new key file.
pub fn allows_making_a_key() -> bool {
    // A key is of no use without RDMA, so a host without it skips the trial.
    !may_be_filtered()
        || (files::status(c"/dev/infiniband/rdma_cm").is_ok() && trial::run(&[calls::MAKING_A_KEY]) == 1)
}
