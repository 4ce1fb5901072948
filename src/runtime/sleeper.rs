//! What a thread leaves behind while it sleeps in a wait.
//!
//! This is thread-local and not on the stack, because a signal handler may jump out of the sleep. The handler's
//! wrapper, the thread's next wait or the thread's exit then cleans up.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use super::guard::{self, THREAD};
use super::notify::{Source, Waker};
use super::progress;
use super::spin::Spinner;
use crate::sys::process::ThreadExitHook;

pub type Held = Arc<dyn Any + Send + Sync>;

pub(super) struct Sleeper {
    waker: Option<Arc<Waker>>,
    /// The sources that the waker is subscribed to.
    pub sources: Vec<Arc<Source>>,
    /// What the call needs for as long as it goes on.
    pub held: Option<Held>,
    /// The thread is one of those that `progress` knows to be waiting for completions.
    pub awaits_completions: bool,
    pub spinner: Spinner,
    /// How long the thread's next wait may sleep on a futex.
    pub futex_limit: Duration,
}

thread_local! {
    /// This is borrowed only inside the guard, so a signal handler never finds it in use.
    static SLEEPER: RefCell<ManuallyDrop<Sleeper>> = const { RefCell::new(ManuallyDrop::new(Sleeper::NEW)) };
}

pub(super) fn with_sleeper<T>(work: impl FnOnce(&mut Sleeper) -> T) -> T {
    SLEEPER.with_borrow_mut(|sleeper| work(sleeper))
}

static EXIT_HOOK: LazyLock<Option<ThreadExitHook>> = LazyLock::new(|| ThreadExitHook::new(on_thread_exit));

extern "C" fn on_thread_exit(_: *mut c_void) {
    guard::enter(|| with_sleeper(|sleeper| std::mem::replace(sleeper, Sleeper::NEW).unsubscribe(&[])));
}

/// Takes a thread key while low ones are free. The C library calls `malloc` when a thread first uses a high one.
pub fn on_load() {
    LazyLock::force(&EXIT_HOOK);
}

impl Sleeper {
    const NEW: Self = Self {
        waker: None,
        sources: Vec::new(),
        held: None,
        awaits_completions: false,
        spinner: Spinner::NEW,
        futex_limit: Duration::ZERO,
    };

    pub fn waker(&mut self) -> Arc<Waker> {
        let new = || {
            if let Some(hook) = &*EXIT_HOOK {
                hook.enable_for_this_thread();
            }
            Arc::default()
        };
        self.waker.get_or_insert_with(new).clone()
    }

    /// Withdraws the thread from everything that could wake it. `polled` is what the sleep saw, and starts with the
    /// thread's own wake-up descriptor.
    pub fn unsubscribe(&mut self, polled: &[libc::pollfd]) {
        THREAD.with(|thread| thread.sleeping.store(false, Relaxed));
        let Some(waker) = &self.waker else { return };
        waker.reset();
        waker.end_poll(polled.first().is_some_and(|fd| fd.revents != 0));
        for source in self.sources.drain(..) {
            source.unsubscribe(waker);
        }
        if std::mem::take(&mut self.awaits_completions) {
            progress::remove_sleeper(waker, polled);
        }
    }
}

/// Cleans up after a sleep that may never return, as when a signal handler is about to run.
pub(super) fn stop_sleeping() {
    guard::enter(|| {
        with_sleeper(|sleeper| {
            if let Some(waker) = &sleeper.waker {
                waker.signal_futex();
            }
            sleeper.unsubscribe(&[]);
        });
        release_held();
    });
}

/// Drops what this thread's last wait held. That wait is over, even if it never returned.
pub fn release_held() {
    // The value's destructor may use the sleeper, so it runs after the borrow.
    drop(with_sleeper(|sleeper| sleeper.held.take()));
}

/// Runs when a signal handler has returned. If the handler ran just before the sleep began, nothing else would end it.
pub(super) fn cut_sleep_short() {
    guard::enter(|| {
        with_sleeper(|sleeper| {
            if let Some(waker) = &sleeper.waker {
                waker.signal();
            }
        });
    });
}
