//! The cache of paths, and the list of lookups that are under way. The caller supplies the time.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::{Address, Failure};
use crate::proto::route::Path;

pub const LIFETIME: Duration = Duration::from_secs(60);
pub const MAX_PATHS: usize = 16384;
/// While this many lookups are under way, none is started that would need a thread of its own.
pub const MAX_PENDING: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    /// The device's GUID, the port and the partition.
    pub endpoint: (u64, u8, u16),
    pub source: Option<Address>,
    pub destination: Address,
}

/// The place where a lookup leaves its result for every thread that waits for it.
pub type Outcome = Arc<OnceLock<Result<Path, Failure>>>;

/// What the cache has for a key.
pub enum CacheEntry {
    Hit(Path),
    /// Another thread is looking the path up.
    Pending(Outcome),
    /// The caller must make the lookup, and call [`Cache::finish`].
    Started(Outcome),
}

#[derive(Default)]
pub struct Cache {
    paths: BTreeMap<Key, (Path, Instant)>,
    pending: BTreeMap<Key, Outcome>,
    /// The number of running lookups, including those that a flush has removed from `pending`.
    under_way: usize,
}

impl Cache {
    pub fn get(&self, key: &Key, now: Instant) -> Option<Path> {
        self.paths.get(key).filter(|(_, until)| now < *until).map(|(path, _)| *path)
    }

    /// Returns the cached path, or the lookup that is under way, or else registers a new lookup. A caller that `waits` for
    /// it is never refused, so that lookups of dead hosts hold up nobody else.
    pub fn get_or_start(&mut self, key: &Key, now: Instant, waits: bool) -> Result<CacheEntry, Failure> {
        if let Some(path) = self.get(key, now) {
            Ok(CacheEntry::Hit(path))
        } else if let Some(outcome) = self.pending.get(key) {
            Ok(CacheEntry::Pending(outcome.clone()))
        } else if waits || self.under_way < MAX_PENDING {
            self.under_way += 1;
            Ok(CacheEntry::Started(self.pending.entry(key.clone()).or_default().clone()))
        } else {
            Err(Failure::Busy)
        }
    }

    /// Ends a lookup. If the cache was flushed meanwhile, the waiting threads get the path, but it is not cached.
    pub fn finish(&mut self, key: &Key, outcome: &Outcome, result: Result<Path, Failure>, now: Instant) {
        self.under_way -= 1;
        if self.pending.get(key).is_some_and(|pending| Arc::ptr_eq(pending, outcome)) {
            self.pending.remove(key);
            if let Ok(path) = result {
                self.insert(key.clone(), path, now);
            }
        }
        let _ = outcome.set(result);
    }

    pub fn insert(&mut self, key: Key, path: Path, now: Instant) {
        if self.paths.len() >= MAX_PATHS {
            self.paths.retain(|_, (_, until)| now < *until);
            if self.paths.len() > MAX_PATHS / 2 {
                self.paths.clear();
            }
        }
        self.paths.insert(key, (path, now + LIFETIME));
    }

    pub fn flush(&mut self) {
        self.paths.clear();
        self.pending.clear();
    }
}
