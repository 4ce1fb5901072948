//! A list of what has news, which any thread may add to and work off. Looking at an empty one takes no lock.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use crate::sys::Lock;

pub struct DueList<T> {
    entries: Lock<VecDeque<T>>,
    has_any: AtomicBool,
}

impl<T> Default for DueList<T> {
    fn default() -> Self {
        Self { entries: Lock::default(), has_any: false.into() }
    }
}

impl<T> DueList<T> {
    #[inline]
    pub fn has_any(&self) -> bool {
        self.has_any.load(SeqCst)
    }

    #[inline]
    pub fn push(&self, entry: T) {
        let mut entries = self.entries.lock();
        entries.push_back(entry);
        self.has_any.store(true, SeqCst);
    }

    /// Takes entries off the list and calls `visit` with each, while no lock is held. Peers may keep adding to the list,
    /// so it takes no more than `rounds` times as many as there were at the start.
    #[inline]
    pub fn work_off(&self, rounds: usize, mut visit: impl FnMut(T)) {
        let mut left = None;
        while left != Some(0) && self.has_any() {
            let mut entries = self.entries.lock();
            let allowed = left.unwrap_or(rounds * entries.len());
            let Some(entry) = entries.pop_front() else { return };
            self.has_any.store(!entries.is_empty(), SeqCst);
            drop(entries);
            left = Some(allowed - 1);
            visit(entry);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::DueList;

    #[test]
    fn an_entry_that_keeps_coming_back_does_not_hold_the_thread() {
        let (list, mut seen) = (DueList::default(), Vec::new());
        list.push('a');
        list.push('b');
        list.work_off(2, |entry| {
            seen.push(entry);
            list.push(entry);
        });
        assert_eq!(seen, ['a', 'b', 'a', 'b']);
        assert!(list.has_any());
        list.work_off(1, drop);
        assert!(!list.has_any());
    }
}
