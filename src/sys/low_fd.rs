//! The moment in which a new descriptor of ours has the lowest free number, before it moves to a high one.
//!
//! The program may still write to that number, as to a closed standard error, or may count on getting it from its
//! next `open`. So the holes among 0, 1 and 2 are plugged for that moment, and the program's own calls that make
//! descriptors take turns with ours. Every wait here is short and bounded, since either side may be preempted.

use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags, fcntl_getfl, open};

use super::{Lock, clock, kernel};

/// The program's calls take their number as they enter the kernel, so they need no longer than this.
const OUR_PATIENCE: Duration = Duration::from_micros(200);
const PROGRAMS_PATIENCE: Duration = Duration::from_millis(5);

/// Calls that are making a descriptor: the library's, and the program's.
static OURS: AtomicU32 = AtomicU32::new(0);
static PROGRAMS: AtomicU32 = AtomicU32::new(0);
static PLUGS: Lock<[Option<OwnedFd>; 3]> = Lock::new([None, None, None]);

/// Runs `work`, which opens descriptors for the library and closes or moves them again. Calls may nest.
pub fn shielded<T>(work: impl FnOnce() -> T) -> T {
    struct Shield;
    impl Drop for Shield {
        fn drop(&mut self) {
            let mut plugs = PLUGS.lock();
            if OURS.load(SeqCst) == 1 {
                plugs.iter_mut().filter_map(Option::take).for_each(unplug);
            }
            OURS.fetch_sub(1, SeqCst);
        }
    }
    let _shield = Shield;
    if OURS.fetch_add(1, SeqCst) == 0 && PROGRAMS.load(SeqCst) > 0 {
        let start = Instant::now();
        while PROGRAMS.load(SeqCst) > 0 && start.elapsed() < OUR_PATIENCE {
            std::hint::spin_loop();
        }
    }
    plug_holes();
    work()
}

/// A plug is opened with `O_PATH`, so that reads and writes fail with EBADF as they do on a closed number.
fn plug_holes() {
    let (mut plugs, mut standard) = (PLUGS.lock(), [0, 1, 2].map(|fd| kernel::interest(fd, 0)));
    let _ = kernel::poll_now(&mut standard);
    for _ in standard.iter().filter(|fd| fd.revents & libc::POLLNVAL != 0) {
        let Ok(plug) = open(c"/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) else { return };
        let Some(place) = plugs.get_mut(plug.as_raw_fd() as usize) else { return };
        // An earlier plug with this number has been closed by the program.
        std::mem::forget(place.replace(plug));
    }
}

fn unplug(plug: OwnedFd) {
    // The program may have closed the plug, or put a file of its own in its place.
    if !fcntl_getfl(&plug).is_ok_and(|flags| flags.contains(OFlags::PATH)) {
        let _ = plug.into_raw_fd();
    }
}

/// Waits until the library holds no low number. It must be called outside the guard.
#[inline]
pub fn await_turn() {
    if OURS.load(SeqCst) > 0 {
        let start = Instant::now();
        while OURS.load(SeqCst) > 0 && start.elapsed() < PROGRAMS_PATIENCE {
            clock::nap(Duration::from_micros(20));
        }
    }
}

/// Runs a call of the program's that makes a descriptor, while the library makes none.
#[inline]
pub fn in_turn<T>(call: impl FnOnce() -> T) -> T {
    struct Turn;
    impl Drop for Turn {
        fn drop(&mut self) {
            let _ = PROGRAMS.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
        }
    }
    PROGRAMS.fetch_add(1, SeqCst);
    let _turn = Turn;
    await_turn();
    call()
}

/// The threads that were making descriptors do not exist in a forked child.
pub fn after_fork_in_child() {
    PROGRAMS.store(0, SeqCst);
}
