//! The one door into the library.
//!
//! Inside it, a thread's own hooks pass every call through, its signal handlers wait until it leaves, it
//! cannot be cancelled, and a panic or a change to errno goes no further. Every lock is taken inside and
//! nothing sleeps there, so `fork` can close the door and find the process at rest.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, AtomicUsize, compiler_fence};
use std::time::Duration;

use super::{Outcome, Stop};
use crate::sys::{self, Errno, process, signal};

/// Per-thread state. Signal handlers may touch all of it.
pub(super) struct Thread {
    inside: AtomicBool,
    /// Index into `OCCUPANTS` plus one, or 0 before the first entry.
    counter: AtomicUsize,
    cancel_state: AtomicI32,
    /// Signals that arrived inside. They are queued again, and blocked until the thread leaves.
    pub deferred: AtomicU64,
    /// Signals whose handlers have run during the current wait.
    pub handled: AtomicU64,
    /// The thread is asleep in a wait, or about to be.
    pub sleeping: AtomicBool,
}

thread_local! {
    pub(super) static THREAD: Thread = const {
        Thread {
            inside: AtomicBool::new(false),
            counter: AtomicUsize::new(0),
            cancel_state: AtomicI32::new(0),
            deferred: AtomicU64::new(0),
            handled: AtomicU64::new(0),
            sleeping: AtomicBool::new(false),
        }
    };
}

/// Threads inside, counted on several cache lines so that they do not contend.
#[repr(align(128))]
struct Counter(AtomicU32);

static OCCUPANTS: [Counter; 32] = [const { Counter(AtomicU32::new(0)) }; 32];
static NEXT_COUNTER: AtomicUsize = AtomicUsize::new(0);
static CLOSED: AtomicBool = AtomicBool::new(false);
/// No thread has been cancelled, and [`before_cancel`] will say when one is.
static IS_CANCEL_UNUSED: AtomicBool = AtomicBool::new(false);
static HAS_CANCELLED: AtomicBool = AtomicBool::new(false);
const CANCEL_UNTOUCHED: i32 = -1;

impl Thread {
    pub fn is_inside(&self) -> bool {
        self.inside.load(Relaxed)
    }

    fn step_in(&self) {
        self.inside.store(true, Relaxed);
        compiler_fence(SeqCst);
    }

    #[inline]
    fn bar_cancel(&self) {
        let state = if IS_CANCEL_UNUSED.load(SeqCst) { CANCEL_UNTOUCHED } else { process::disable_cancel() };
        self.cancel_state.store(state, Relaxed);
    }

    /// Deferred handlers run here, and may never return.
    fn step_out(&self) {
        if let state @ 0.. = self.cancel_state.load(Relaxed) {
            process::restore_cancel(state);
        }
        compiler_fence(SeqCst);
        self.inside.store(false, Relaxed);
        compiler_fence(SeqCst);
        if self.deferred.load(Relaxed) != 0 {
            signal::unblock(self.deferred.swap(0, Relaxed));
        }
    }

    fn occupy(&self) -> &'static AtomicU32 {
        if self.counter.load(Relaxed) == 0 {
            self.counter.store(NEXT_COUNTER.fetch_add(1, Relaxed) % OCCUPANTS.len() + 1, Relaxed);
        }
        let counter = &OCCUPANTS[self.counter.load(Relaxed) - 1].0;
        loop {
            counter.fetch_add(1, SeqCst);
            if !CLOSED.load(SeqCst) {
                return counter;
            }
            counter.fetch_sub(1, Release);
            wait_until(|| !CLOSED.load(Relaxed));
        }
    }
}

fn wait_until(done: impl Fn() -> bool) {
    while !done() {
        process::nap(Duration::from_micros(50));
    }
}

pub fn is_inside() -> bool {
    THREAD.with(Thread::is_inside)
}

/// Runs `operation` inside the library. A thread that is already inside gets [`Stop::Pass`].
#[inline]
pub fn run<T>(operation: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    THREAD.with(|thread| {
        if thread.is_inside() {
            return Err(Stop::Pass);
        }
        let errno = sys::errno();
        thread.step_in();
        let counter = thread.occupy();
        thread.bar_cancel();
        let outcome = catch_unwind(AssertUnwindSafe(operation)).unwrap_or_else(|_| Err(Errno::IO.into()));
        counter.fetch_sub(1, Release);
        sys::set_errno(errno);
        thread.step_out();
        outcome
    })
}

/// [`run`], for work that is ours to do wherever the thread is.
pub fn within<T>(operation: impl FnOnce() -> sys::Result<T>) -> sys::Result<T> {
    if is_inside() {
        return operation();
    }
    run(|| Ok(operation()?)).map_err(|stop| if let Stop::Fail(errno) = stop { errno } else { Errno::IO })
}

/// Whether a signal handler or a fork is waiting for this thread to leave.
pub fn is_awaited() -> bool {
    CLOSED.load(Relaxed) || THREAD.with(|thread| thread.deferred.load(Relaxed)) != 0
}

/// A value that takes the library's locks when it is dropped, and that a program may drop anywhere.
pub struct Guarded<T>(Option<T>);

impl<T> Guarded<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T> std::ops::Deref for Guarded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only the drop takes it")
    }
}

impl<T> Drop for Guarded<T> {
    fn drop(&mut self) {
        let _ = within(|| Ok(self.0.take().map(drop)));
    }
}

/// [`run`], for work that has no result.
pub fn visit(work: impl FnOnce()) {
    let _ = run(|| {
        work();
        Ok(())
    });
}

/// Enters, and waits until no other thread is inside. None gets in until [`reopen`].
pub fn close(work: impl FnOnce()) {
    THREAD.with(Thread::step_in);
    wait_until(|| !CLOSED.swap(true, SeqCst));
    THREAD.with(Thread::bar_cancel);
    wait_until(|| OCCUPANTS.iter().all(|counter| counter.0.load(SeqCst) == 0));
    contain(work);
}

/// Undoes [`close`]. In a forked child the other threads are gone, and so are their counts.
pub fn reopen(in_child: bool, work: impl FnOnce()) {
    contain(work);
    if in_child {
        OCCUPANTS.iter().for_each(|counter| counter.0.store(0, Relaxed));
    }
    CLOSED.store(false, SeqCst);
    THREAD.with(Thread::step_out);
}

/// The preload sees every `pthread_cancel`, so until the first one the door need not turn it off.
pub fn expect_word_of_cancel() {
    IS_CANCEL_UNUSED.store(!HAS_CANCELLED.load(SeqCst), SeqCst);
}

/// Waits until every thread inside has cancellation turned off.
pub fn before_cancel() {
    if !HAS_CANCELLED.load(SeqCst) && !is_inside() {
        close(|| IS_CANCEL_UNUSED.store(false, SeqCst));
        reopen(false, || HAS_CANCELLED.store(true, SeqCst));
    }
}

/// A cancellation point.
#[inline]
pub fn test_cancel() {
    if !IS_CANCEL_UNUSED.load(Relaxed) {
        process::test_cancel();
    }
}

fn contain(work: impl FnOnce()) {
    let errno = sys::errno();
    let _ = catch_unwind(AssertUnwindSafe(work));
    sys::set_errno(errno);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_a_panic_nor_errno_gets_out() {
        sys::set_errno(libc::EDOM);
        let outcome = run::<()>(|| {
            sys::set_errno(libc::EPERM);
            panic!("contained");
        });
        assert_eq!((outcome, sys::errno(), is_inside()), (Err(Errno::IO.into()), libc::EDOM, false));
    }

    #[test]
    fn a_nested_call_is_the_kernels() {
        assert_eq!(run(|| Ok(run(|| Ok(())))), Ok(Err(Stop::Pass)));
    }
}
