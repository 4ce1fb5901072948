//! Whether the process has used the library yet, whether it has made children, and whether it is exiting.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use crate::runtime::guard;
use crate::sys::process;

/// How long other threads are kept from seeing that `exit` has closed their connections.
const EXIT_GRACE: Duration = Duration::from_secs(1);

static IS_IN_USE: AtomicBool = AtomicBool::new(false);
static IS_EXITING: AtomicBool = AtomicBool::new(false);
/// The exiting thread is still waiting for what its connections have sent.
static IS_DRAINING: AtomicBool = AtomicBool::new(false);

static CHILDREN: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// This thread is the one that exits, or has already waited for that one.
    static SEES_EXIT: Cell<bool> = const { Cell::new(false) };
}

/// Whether any descriptor has ever been ours.
#[inline]
pub fn is_in_use() -> bool {
    IS_IN_USE.load(Relaxed)
}

/// Notes that a descriptor is about to be ours. Returns true for the first one.
pub fn note_use() -> bool {
    !is_in_use() && !IS_IN_USE.swap(true, SeqCst)
}

/// Notes that the process is about to make a child, in whatever way.
pub fn note_child() {
    CHILDREN.fetch_add(1, SeqCst);
}

/// How often that has happened. While this stays the same, no other process has got a copy of a descriptor by birth.
pub fn children() -> u64 {
    CHILDREN.load(SeqCst)
}

pub fn begin_exit() {
    SEES_EXIT.set(true);
    IS_DRAINING.store(true, Relaxed);
    IS_EXITING.store(true, SeqCst);
}

pub fn note_drained() {
    IS_DRAINING.store(false, Relaxed);
}

/// Holds this thread back if another is exiting.
///
/// On TCP, a thread that reads or writes during `exit` simply ends with the process. It must not get to act on the
/// close that our exit handler has made. The wait is bounded, since the exiting thread may be joining this one.
pub fn wait_out_exit() {
    if IS_EXITING.load(SeqCst) && !SEES_EXIT.replace(true) && !guard::is_inside() {
        while IS_DRAINING.load(Relaxed) {
            process::nap(Duration::from_millis(1));
        }
        process::nap(EXIT_GRACE);
    }
}
