//! A function of the program's that another thread calls, and the threads that do so.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::sync::{Mutex, PoisonError};
use std::thread::{Builder, JoinHandle};

use crate::sys::{Errno, Result, process, signal};

/// Starts a thread that has every signal blocked, and so never takes a signal meant for the program.
pub fn spawn<T: Send + 'static>(
    builder: Builder,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    let mask = signal::block(!0);
    let spawned = builder.spawn(work);
    signal::set_mask(mask);
    spawned.map_err(|_| Errno::NOMEM)
}

/// A function of the program's. It is called and cancelled outside the guard, so it may use the library.
pub struct Callback<T> {
    function: Mutex<Box<dyn FnMut(T) + Send>>,
    /// The thread that is in the function.
    caller: AtomicI32,
    is_cancelled: AtomicBool,
    has_run: AtomicBool,
}

impl<T> Callback<T> {
    pub fn new(function: impl FnMut(T) + Send + 'static) -> Self {
        let (caller, is_cancelled, has_run) = Default::default();
        Self { function: Mutex::new(Box::new(function)), caller, is_cancelled, has_run }
    }

    pub fn call(&self, value: T) {
        let mut function = self.function.lock().unwrap_or_else(PoisonError::into_inner);
        if !self.is_cancelled.load(SeqCst) {
            self.has_run.store(true, SeqCst);
            self.caller.store(process::thread_id(), SeqCst);
            let _ = catch_unwind(AssertUnwindSafe(|| function(value)));
            self.caller.store(0, SeqCst);
        }
    }

    /// Makes sure that no call begins after this, and that none is under way on another thread. Returns true if there
    /// never was one.
    pub fn cancel(&self) -> bool {
        self.is_cancelled.store(true, SeqCst);
        if self.caller.load(SeqCst) != process::thread_id() {
            drop(self.function.lock());
        }
        !self.has_run.load(SeqCst)
    }
}
