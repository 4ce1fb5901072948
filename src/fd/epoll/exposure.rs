//! Makes a set readable for the kernel's own `poll` and `epoll` while its ready list has something, so that an event loop
//! which knows nothing of rsock can watch it. Only the sets of `repoll_create` need that.
//!
//! The set is *raised* by arming its recall event, which the next wait on the set takes again. Such a loop sleeps where
//! it reaps no completions, so the progress thread must do that at once, and not only when the program has gone quiet.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use crate::runtime::progress;

/// A program that finds nothing this many times in a row is polling the set, and does not sleep elsewhere.
const POLLS_IN_A_ROW: u32 = 64;

#[derive(Default)]
pub struct Exposure {
    is_raised: AtomicBool,
    /// How many threads are looking at the set. Each decides afterwards whether to raise it.
    lookers: AtomicU32,
    empty_polls: AtomicU32,
    /// The program may be sleeping on the set in the kernel.
    is_watched: AtomicBool,
    has_been_waited_on: AtomicBool,
}

impl Exposure {
    /// Whether the caller must raise the set, which has something on its ready list.
    pub fn must_raise(&self) -> bool {
        self.lookers.load(SeqCst) == 0 && !self.is_raised.swap(true, SeqCst)
    }

    /// Says whether the set was raised, and takes it that it no longer is.
    pub fn lower(&self) -> bool {
        self.is_raised.swap(false, SeqCst)
    }

    /// Runs `look`, during which nothing raises the set.
    pub fn during<T>(&self, look: impl FnOnce() -> T) -> T {
        self.lookers.fetch_add(1, SeqCst);
        let result = look();
        self.lookers.fetch_sub(1, SeqCst);
        result
    }

    /// Learns from a wait that has ended where the program sleeps.
    pub fn note_wait(&self, timeout: Option<Duration>, count: usize) {
        self.has_been_waited_on.store(true, Relaxed);
        let empty_polls = if count == 0 { self.empty_polls.load(Relaxed).saturating_add(1) } else { 0 };
        self.empty_polls.store(empty_polls, Relaxed);
        self.set_watched(timeout == Some(Duration::ZERO) && empty_polls < POLLS_IN_A_ROW);
    }

    /// Whether the program has yet to wait on the set. It may be a master that fills the set for its workers.
    pub fn is_unused(&self) -> bool {
        !self.has_been_waited_on.load(Relaxed)
    }

    pub fn set_watched(&self, is_watched: bool) {
        if self.is_watched.load(Relaxed) != is_watched
            && self.is_watched.swap(is_watched, SeqCst) != is_watched
        {
            progress::count_foreign_loop(is_watched);
        }
    }
}
