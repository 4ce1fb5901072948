//! At most one deadline for each key.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

type Key = u64;

#[derive(Default)]
pub struct Timers {
    by_time: BTreeSet<(Instant, Key)>,
    by_key: BTreeMap<Key, Instant>,
}

impl Timers {
    pub fn set(&mut self, key: Key, deadline: Option<Instant>) {
        if let Some(old) = self.by_key.remove(&key) {
            self.by_time.remove(&(old, key));
        }
        if let Some(deadline) = deadline {
            self.by_key.insert(key, deadline);
            self.by_time.insert((deadline, key));
        }
    }

    pub fn next(&self) -> Option<Instant> {
        self.by_time.first().map(|(deadline, _)| *deadline)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<Key> {
        let &(_, key) = self.by_time.first().filter(|(deadline, _)| *deadline <= now)?;
        self.set(key, None);
        Some(key)
    }
}
