//! The one way into the library.
//!
//! While a thread is inside, its own hooks pass every call through, its signal handlers are put off, it cannot be
//! cancelled, and neither a panic nor a change to errno reaches the program. Every lock is taken inside, and nothing
//! sleeps there. So `fork` can keep new threads out, wait for those inside to leave, and find the library at rest.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, compiler_fence};
use std::time::Duration;

use super::deferred::Deferred;
use super::{Outcome, Stop};
use crate::sys::{self, Errno, process};

// These say where a thread is.
const OUTSIDE: u8 = 0;
const INSIDE: u8 = 1;
/// The thread is outside, and has called `vfork`. The child runs on this thread's memory, thread-local variables included, but
/// has descriptors of its own, so it must not act for the library.
const VFORKED: u8 = 2;

/// Per-thread state. Signal handlers may touch all of it.
pub(super) struct Thread {
    place: AtomicU8,
    /// The thread's number, which picks its counter in `THREADS_INSIDE`. It is 0 until the thread first enters.
    counter: AtomicUsize,
    cancel_state: AtomicI32,
    pub deferred: Deferred,
    /// Signals whose handlers have begun on this thread, and have not returned.
    pub running_handlers: AtomicU64,
    /// Signals whose handlers have run during the current wait.
    pub handled: AtomicU64,
    /// The thread is asleep in a wait, or about to be.
    pub sleeping: AtomicBool,
}

thread_local! {
    pub(super) static THREAD: Thread = const {
        Thread {
            place: AtomicU8::new(OUTSIDE),
            counter: AtomicUsize::new(0),
            cancel_state: AtomicI32::new(0),
            deferred: Deferred::new(),
            running_handlers: AtomicU64::new(0),
            handled: AtomicU64::new(0),
            sleeping: AtomicBool::new(false),
        }
    };
}

/// The threads that are inside are counted on several cache lines so that they do not contend.
#[repr(align(128))]
struct Counter(AtomicU32);

static THREADS_INSIDE: [Counter; 32] = [const { Counter(AtomicU32::new(0)) }; 32];
static NEXT_COUNTER: AtomicUsize = AtomicUsize::new(1);
static CLOSED: AtomicBool = AtomicBool::new(false);
/// Threads that are in [`uninterrupted`] from outside, and whether `fork` keeps more from coming.
static THREADS_UNINTERRUPTED: AtomicU32 = AtomicU32::new(0);
static CLOSED_TO_UNINTERRUPTED: AtomicBool = AtomicBool::new(false);
/// No thread has been cancelled, and [`before_cancel`] will say when one is.
static IS_CANCEL_UNUSED: AtomicBool = AtomicBool::new(false);
static HAS_CANCELLED: AtomicBool = AtomicBool::new(false);
const CANCEL_UNTOUCHED: i32 = -1;

impl Thread {
    pub fn is_inside(&self) -> bool {
        self.place.load(Relaxed) == INSIDE
    }

    /// This is also where the parent finds out that its child has left.
    #[cold]
    fn is_vfork_child(&self) -> bool {
        let has_vforked = self.place.load(Relaxed) == VFORKED;
        let is_child = has_vforked && process::skipped_fork_handlers();
        if has_vforked && !is_child {
            self.place.store(OUTSIDE, Relaxed);
        }
        is_child
    }

    /// Marks the thread as inside, and returns where it was.
    #[inline]
    fn step_in(&self) -> u8 {
        let before = self.place.load(Relaxed);
        self.place.store(INSIDE, Relaxed);
        compiler_fence(SeqCst);
        before
    }

    #[inline]
    fn disable_cancel(&self) {
        let state = if IS_CANCEL_UNUSED.load(SeqCst) { CANCEL_UNTOUCHED } else { process::disable_cancel() };
        self.cancel_state.store(state, Relaxed);
    }

    #[inline]
    fn restore_cancel(&self) {
        if let state @ 0.. = self.cancel_state.load(Relaxed) {
            process::restore_cancel(state);
        }
    }

    /// Deferred handlers run here, and may never return.
    #[inline]
    fn step_out(&self, place: u8) {
        compiler_fence(SeqCst);
        self.place.store(place, Relaxed);
        compiler_fence(SeqCst);
        if !self.deferred.is_empty() {
            self.deferred.release();
        }
    }

    #[inline]
    fn count_in(&self) -> &'static AtomicU32 {
        if self.counter.load(Relaxed) == 0 {
            self.counter.store(NEXT_COUNTER.fetch_add(1, Relaxed), Relaxed);
        }
        let counter = &THREADS_INSIDE[self.counter.load(Relaxed) % THREADS_INSIDE.len()].0;
        join(counter, &CLOSED);
        counter
    }

    /// Enters the library, and returns what [`Self::leave`] needs.
    #[inline]
    fn enter(&self) -> Stay {
        let errno = sys::errno();
        let place = self.step_in();
        let counter = self.count_in();
        self.disable_cancel();
        Stay { errno, place, counter }
    }

    #[inline]
    fn leave(&self, stay: Stay) {
        stay.counter.fetch_sub(1, Release);
        sys::set_errno(stay.errno);
        self.restore_cancel();
        self.step_out(stay.place);
    }
}

struct Stay {
    errno: i32,
    place: u8,
    counter: &'static AtomicU32,
}

/// The operation is kept out of the closures of `THREAD.with`, which the compiler would then not inline.
#[inline(always)]
fn run_inside<T>(operation: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    let stay = THREAD.with(Thread::enter);
    let outcome = catch_unwind(AssertUnwindSafe(operation)).unwrap_or_else(|_| Err(Errno::IO.into()));
    THREAD.with(|thread| thread.leave(stay));
    outcome
}

/// Adds this thread to `counter`, at a moment when the way in is not closed.
#[inline]
fn join(counter: &AtomicU32, is_closed: &AtomicBool) {
    #[cold]
    fn wait_outside(counter: &AtomicU32, is_closed: &AtomicBool) {
        counter.fetch_sub(1, Release);
        wait_until(|| !is_closed.load(Relaxed));
    }
    loop {
        counter.fetch_add(1, SeqCst);
        if !is_closed.load(SeqCst) {
            return;
        }
        wait_outside(counter, is_closed);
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

/// The thread is about to call `vfork`.
pub fn note_vfork() {
    THREAD.with(|thread| _ = thread.place.compare_exchange(OUTSIDE, VFORKED, Relaxed, Relaxed));
}

/// Whether this is a child of `vfork`, running on its parent's memory.
#[inline]
pub fn is_vfork_child() -> bool {
    THREAD.with(|thread| thread.place.load(Relaxed) == VFORKED && thread.is_vfork_child())
}

/// Runs `operation` inside the library. A thread that is already inside gets [`Stop::Pass`], and so does a child of
/// `vfork`.
#[inline(always)]
pub fn run<T>(operation: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    let is_barred = |thread: &Thread| {
        thread.place.load(Relaxed) != OUTSIDE && (thread.is_inside() || thread.is_vfork_child())
    };
    if THREAD.with(is_barred) { Err(Stop::Pass) } else { run_inside(operation) }
}

/// As [`run`], for the data plane and at a fraction of the cost. It gives `None` where [`run`] would not run the work.
///
/// `fork` does not wait for such work, which must therefore take no lock and leave nothing half done that a child would
/// use. It must leave errno alone, and reach no cancellation point.
#[inline(always)]
pub fn briefly<T>(work: impl FnOnce() -> Option<T>) -> Option<T> {
    if THREAD.with(|thread| thread.place.load(Relaxed)) != OUTSIDE {
        return None;
    }
    test_cancel();
    THREAD.with(|thread| thread.place.store(INSIDE, Relaxed));
    compiler_fence(SeqCst);
    let result = catch_unwind(AssertUnwindSafe(work)).unwrap_or(None);
    THREAD.with(|thread| thread.step_out(OUTSIDE));
    result
}

/// As [`run`], but the work is done even if the thread is inside already, or is a child of `vfork`.
pub fn within<T>(operation: impl FnOnce() -> sys::Result<T>) -> sys::Result<T> {
    if is_inside() {
        return operation();
    }
    let outcome = run_inside(|| Ok(operation()?));
    outcome.map_err(|stop| if let Stop::Fail(errno) = stop { errno } else { Errno::IO })
}

/// Runs a short piece of work, from anywhere, with signal handlers and `fork` held off. The work may take one lock,
/// and must neither panic nor reach a cancellation point.
///
/// Unlike [`within`], it goes on while `fork` waits for threads to leave, since one of those may be waiting for it.
#[inline]
pub fn uninterrupted<T>(work: impl FnOnce() -> T) -> T {
    THREAD.with(|thread| {
        if thread.is_inside() {
            return work();
        }
        let place = thread.step_in();
        join(&THREADS_UNINTERRUPTED, &CLOSED_TO_UNINTERRUPTED);
        let result = work();
        THREADS_UNINTERRUPTED.fetch_sub(1, Release);
        thread.step_out(place);
        result
    })
}

/// Runs `work` with this thread's hooks passing every call through, but without holding `fork` off. The caller must be
/// outside, and must keep `fork` away by its own means.
pub fn past_hooks(work: impl FnOnce()) {
    THREAD.with(|thread| {
        let place = thread.step_in();
        contain(work);
        thread.step_out(place);
    });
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

/// As [`run`], for work that has no result.
pub fn enter(work: impl FnOnce()) {
    let _ = run(|| {
        work();
        Ok(())
    });
}

/// Enters, and waits until no other thread is inside. None gets in until [`reopen`].
pub fn close(work: impl FnOnce()) {
    THREAD.with(Thread::step_in);
    wait_until(|| !CLOSED.swap(true, SeqCst));
    THREAD.with(Thread::disable_cancel);
    wait_until(|| THREADS_INSIDE.iter().all(|counter| counter.0.load(SeqCst) == 0));
    contain(work);
    CLOSED_TO_UNINTERRUPTED.store(true, SeqCst);
    wait_until(|| THREADS_UNINTERRUPTED.load(SeqCst) == 0);
}

/// Undoes [`close`]. In a forked child the other threads are gone, and so are their counts.
pub fn reopen(in_child: bool, work: impl FnOnce()) {
    if in_child {
        THREADS_INSIDE.iter().for_each(|counter| counter.0.store(0, Relaxed));
        THREADS_UNINTERRUPTED.store(0, Relaxed);
    }
    CLOSED_TO_UNINTERRUPTED.store(false, SeqCst);
    contain(work);
    CLOSED.store(false, SeqCst);
    THREAD.with(|thread| {
        thread.restore_cancel();
        thread.step_out(OUTSIDE);
    });
}

/// The preload sees every `pthread_cancel`, so until the first one, a thread that enters need not disable cancellation.
pub fn rely_on_cancel_hook() {
    IS_CANCEL_UNUSED.store(!HAS_CANCELLED.load(SeqCst), SeqCst);
}

/// Waits until every thread inside has cancellation turned off.
pub fn before_cancel() {
    if !HAS_CANCELLED.load(SeqCst) && !is_inside() {
        close(|| IS_CANCEL_UNUSED.store(false, SeqCst));
        reopen(false, || HAS_CANCELLED.store(true, SeqCst));
    }
}

/// Whether the program is known never to have cancelled a thread.
#[inline]
pub(super) fn is_cancel_unused() -> bool {
    IS_CANCEL_UNUSED.load(Relaxed)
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
