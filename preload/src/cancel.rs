//! Lets a thread that has chosen asynchronous cancellation be cancelled in a hook, as iperf3's threads are.
//!
//! Rust code can be unwound only from a call. From any other instruction it aborts the process, unless its function has
//! nothing to clean up. So a hook switches to deferred cancellation first, through functions that have nothing. That
//! loses nothing in a call that is a cancellation point anyway.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

const DEFERRED: c_int = 0;

/// Some thread has chosen asynchronous cancellation.
static IS_CHOSEN: AtomicBool = AtomicBool::new(false);

wrappers! {
    fn pthread_cancel(thread: libc::pthread_t) -> c_int = |real| { rsock::hooks::before_cancel(); real() };
    fn pthread_setcanceltype(kind: c_int, old: *mut c_int) -> c_int = |real| {
        if kind != DEFERRED && !may_be_asynchronous() {
            IS_CHOSEN.store(true, Relaxed);
        }
        real()
    };
}

#[inline(always)]
pub fn may_be_asynchronous() -> bool {
    IS_CHOSEN.load(Relaxed)
}

/// Returns the thread's type of cancellation, for [`restore`].
pub fn defer() -> c_int {
    let mut kind = DEFERRED;
    // SAFETY: `kind` is writable.
    unsafe { pthread_setcanceltype(DEFERRED, &mut kind) };
    kind
}

pub fn restore(kind: c_int) {
    if kind != DEFERRED {
        // SAFETY: the C library accepts a null pointer for the old type.
        unsafe { pthread_setcanceltype(kind, std::ptr::null_mut()) };
    }
}
