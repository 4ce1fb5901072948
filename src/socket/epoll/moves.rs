//! An item that changes places in the kernel's set is in neither for a moment. A wait that may have
//! missed it there, or may see it in both, finds out here.

use std::sync::MutexGuard;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use crate::sys::Lock;

#[derive(Default)]
pub(super) struct Moves {
    /// Odd during a move.
    count: AtomicU32,
    /// It comes after an item's lock.
    mover: Lock<()>,
}

/// A move, which ends when dropped.
pub(super) struct Move<'a> {
    count: &'a AtomicU32,
    _only_one: MutexGuard<'a, ()>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Mark(u32);

impl Moves {
    pub fn begin(&self) -> Move<'_> {
        let only_one = self.mover.lock();
        self.count.fetch_add(1, SeqCst);
        Move { count: &self.count, _only_one: only_one }
    }

    #[inline]
    pub fn mark(&self) -> Mark {
        Mark(self.count.load(SeqCst))
    }

    /// Whether an item was on the move at any time since `mark`. If so, it has arrived.
    #[inline]
    pub fn any_since(&self, mark: Mark) -> bool {
        let has_moved = mark.0 % 2 == 1 || self.mark() != mark;
        if has_moved {
            drop(self.mover.lock());
        }
        has_moved
    }
}

impl Drop for Move<'_> {
    fn drop(&mut self) {
        self.count.fetch_add(1, SeqCst);
    }
}
