//! Work that a signal handler hands to the progress thread.
//!
//! rdma-core uses the program's `malloc` and `free` whenever it makes or destroys an object. A handler may have
//! interrupted `malloc`, and may still call `close`, `send` or `_exit`, so it must not reach those functions.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};

use crate::runtime::{progress, signals};
use crate::sys::Lock;
use crate::sys::process::PerProcess;

type Work = Box<dyn FnOnce() + Send>;

static WAITING: PerProcess<Lock<VecDeque<Work>>> = PerProcess::new();

/// Runs `work` now, or soon on another thread if this one may be in a signal handler.
pub fn outside_handlers(work: impl FnOnce() + Send + 'static) {
    if signals::may_be_in_handler() {
        WAITING.get().lock().push_back(Box::new(work));
        progress::kick();
    } else {
        work();
    }
}

/// Runs the work that signal handlers have left. The caller must hold no lock.
pub fn catch_up() {
    let Some(waiting) = WAITING.existing() else { return };
    if !waiting.lock().is_empty() && !signals::may_be_in_handler() {
        // The lock is not held during the work, which may defer more.
        let next = || waiting.lock().pop_front();
        while let Some(work) = next() {
            work();
        }
    }
}

/// A value that may own rdma-core's objects, and is therefore never dropped in a signal handler.
pub struct Deferred<T: Send + 'static>(Option<T>);

impl<T: Send> Deferred<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for Deferred<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_ref().expect("only the drop takes it")
    }
}

impl<T: Send> DerefMut for Deferred<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("only the drop takes it")
    }
}

impl<T: Send> Drop for Deferred<T> {
    fn drop(&mut self) {
        let value = self.0.take();
        outside_handlers(move || drop(value));
    }
}
