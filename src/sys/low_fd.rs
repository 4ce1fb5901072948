//! Protects the program while the library opens a descriptor, which has the lowest free number until it is moved.
//!
//! The program may write to that number, for example if it has closed standard error, or may count on getting it from
//! its next `open`. So while the library opens a descriptor, placeholders fill any of 0, 1 and 2 that are closed, and
//! the program's own calls that open descriptors wait. Every wait here is short and bounded, since either side may be
//! preempted.

use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags, fcntl_getfl, open};

use super::{Lock, clock, kernel};

/// How long the library waits for the program's calls. They get their number as soon as they enter the kernel.
const LIBRARY_WAIT_LIMIT: Duration = Duration::from_micros(200);
/// How long the program waits for the library's calls.
const PROGRAM_WAIT_LIMIT: Duration = Duration::from_millis(5);

/// How many of the library's calls are opening a descriptor, and how many of the program's.
static LIBRARY_OPENS: AtomicU32 = AtomicU32::new(0);
static PROGRAM_OPENS: AtomicU32 = AtomicU32::new(0);
static PLACEHOLDERS: Lock<[Option<OwnedFd>; 3]> = Lock::new([None, None, None]);

/// Runs `work`, which opens descriptors for the library and closes or moves them again. Calls may nest.
pub fn opening_own_fds<T>(work: impl FnOnce() -> T) -> T {
    struct LibraryOpen;
    impl Drop for LibraryOpen {
        fn drop(&mut self) {
            let mut placeholders = PLACEHOLDERS.lock();
            if LIBRARY_OPENS.load(SeqCst) == 1 {
                placeholders.iter_mut().filter_map(Option::take).for_each(remove_placeholder);
            }
            LIBRARY_OPENS.fetch_sub(1, SeqCst);
        }
    }
    let _open = LibraryOpen;
    if LIBRARY_OPENS.fetch_add(1, SeqCst) == 0 && PROGRAM_OPENS.load(SeqCst) > 0 {
        let start = Instant::now();
        while PROGRAM_OPENS.load(SeqCst) > 0 && start.elapsed() < LIBRARY_WAIT_LIMIT {
            std::hint::spin_loop();
        }
    }
    add_placeholders();
    work()
}

/// Fills the closed standard descriptors. A placeholder is opened with `O_PATH`, so that reads and writes fail with
/// EBADF as they do on a closed number.
fn add_placeholders() {
    let (mut placeholders, mut standard) = (PLACEHOLDERS.lock(), [0, 1, 2].map(|fd| kernel::interest(fd, 0)));
    let _ = kernel::poll_now(&mut standard);
    for _ in standard.iter().filter(|fd| fd.revents & libc::POLLNVAL != 0) {
        let Ok(placeholder) = open(c"/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) else { return };
        let Some(place) = placeholders.get_mut(placeholder.as_raw_fd() as usize) else { return };
        // If an earlier placeholder had this number, the program has closed it, so it must not be closed again.
        std::mem::forget(place.replace(placeholder));
    }
}

fn remove_placeholder(placeholder: OwnedFd) {
    // The program may have closed the placeholder, or replaced it with a file of its own.
    if !fcntl_getfl(&placeholder).is_ok_and(|flags| flags.contains(OFlags::PATH)) {
        let _ = placeholder.into_raw_fd();
    }
}

/// Waits until the library holds no low number. It must be called outside the guard.
#[inline]
pub fn wait_for_own_opens() {
    if LIBRARY_OPENS.load(SeqCst) > 0 {
        let start = Instant::now();
        while LIBRARY_OPENS.load(SeqCst) > 0 && start.elapsed() < PROGRAM_WAIT_LIMIT {
            clock::nap(Duration::from_micros(20));
        }
    }
}

/// Runs a call with which the program opens a descriptor, at a time when the library opens none.
#[inline]
pub fn opening_program_fd<T>(call: impl FnOnce() -> T) -> T {
    struct ProgramOpen;
    impl Drop for ProgramOpen {
        fn drop(&mut self) {
            let _ = PROGRAM_OPENS.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
        }
    }
    PROGRAM_OPENS.fetch_add(1, SeqCst);
    let _open = ProgramOpen;
    wait_for_own_opens();
    call()
}

/// The threads that were making descriptors do not exist in a forked child.
pub fn after_fork_in_child() {
    PROGRAM_OPENS.store(0, SeqCst);
}
