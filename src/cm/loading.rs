//! Loading rdma-core outside the guard.
//!
//! `dlopen` waits for the loader's lock. A library's constructor holds that lock, and may call a hook, which waits for
//! a `fork` in progress, which waits for every thread inside the guard. A `dlopen` inside the guard would close that
//! circle. A child must not inherit a half-loaded library either, so `fork` waits for a load before it closes the
//! guard, while hooks still run.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use crate::runtime::{guard, signals};
use crate::sys::thread::Thread;
use crate::sys::{self, process, rdmacm, signal};

/// The thread that forks may hold the loader's lock itself, so its wait has a limit.
const FORK_WAIT: Duration = Duration::from_secs(5);
const NAP: Duration = Duration::from_micros(200);

/// How many threads are loading, and how many are forking.
static LOADS: AtomicU32 = AtomicU32::new(0);
static FORKS: AtomicU32 = AtomicU32::new(0);
/// A background thread has been started to do the loading.
static HAS_THREAD: AtomicBool = AtomicBool::new(false);

/// Waits for loads in progress, before `fork` closes the guard. No load begins until [`after_fork`].
pub fn before_fork() {
    FORKS.fetch_add(1, SeqCst);
    let start = Instant::now();
    while LOADS.load(SeqCst) > 0 && start.elapsed() < FORK_WAIT {
        process::nap(NAP);
    }
}

pub fn after_fork(in_child: bool) {
    if in_child {
        FORKS.store(0, SeqCst);
        LOADS.store(0, SeqCst);
        HAS_THREAD.store(false, SeqCst);
    } else {
        FORKS.fetch_sub(1, SeqCst);
    }
}

fn load_between_forks() {
    let start = Instant::now();
    // A fork that is waiting for another load will wait for this one too. The caller may be one of the fork's own
    // handlers, so this wait has a limit as well.
    while LOADS.fetch_add(1, SeqCst) == 0 && FORKS.load(SeqCst) > 0 && start.elapsed() < FORK_WAIT {
        LOADS.fetch_sub(1, SeqCst);
        process::nap(NAP);
    }
    guard::past_hooks(rdmacm::load);
    LOADS.fetch_sub(1, SeqCst);
}

/// Loads rdma-core on this thread, ahead of a call that will need it inside the guard. It does nothing on a host
/// without RDMA, inside the guard or in a signal handler.
pub fn load() {
    if rdmacm::is_loaded()
        || guard::run(|| Ok(rdmacm::is_present() && !process::skipped_fork_handlers())) != Ok(true)
        || signals::may_be_in_handler()
    {
        return;
    }
    // Neither a handler's `longjmp` nor a cancellation may leave the loader half way.
    let (errno, mask, cancel_state) = (sys::errno(), signal::block(!0), process::disable_cancel());
    load_between_forks();
    process::restore_cancel(cancel_state);
    sys::set_errno(errno);
    signal::set_mask(mask);
}

/// Has a short-lived thread load rdma-core, which also spares the program's pending `dlerror` text. True while the
/// caller should wait for that thread.
pub fn load_in_background() -> bool {
    if !rdmacm::is_loaded() && !HAS_THREAD.swap(true, SeqCst) {
        // Starting one of std's threads would call `dlsym`, which waits for the loader's lock too.
        HAS_THREAD.store(Thread::spawn(load_between_forks).map(Thread::detach).is_ok(), SeqCst);
    }
    !rdmacm::is_loaded() && HAS_THREAD.load(SeqCst)
}
