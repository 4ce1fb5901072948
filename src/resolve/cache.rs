//! Paths that have been found, and lookups that are under way. It reads no clock.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::{Address, Failure};
use crate::proto::route::Path;

pub const LIFETIME: Duration = Duration::from_secs(60);
pub const MAX_PATHS: usize = 16384;
pub const MAX_PENDING: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    /// The device's GUID, the port and the partition.
    pub endpoint: (u64, u8, u16),
    pub source: Option<Address>,
    pub destination: Address,
}

/// Where a lookup leaves its result for all that have joined it.
pub type Outcome = Arc<OnceLock<Result<Path, Failure>>>;

pub enum Claim {
    Hit(Path),
    Joined(Outcome),
    /// The caller must make the lookup, and call [`Cache::finish`].
    Yours(Outcome),
}

#[derive(Default)]
pub struct Cache {
    paths: BTreeMap<Key, (Path, Instant)>,
    pending: BTreeMap<Key, Outcome>,
    /// With those that a flush has made moot.
    under_way: usize,
}

impl Cache {
    pub fn get(&self, key: &Key, now: Instant) -> Option<Path> {
        self.paths.get(key).filter(|(_, until)| now < *until).map(|(path, _)| *path)
    }

    pub fn claim(&mut self, key: &Key, now: Instant) -> Result<Claim, Failure> {
        if let Some(path) = self.get(key, now) {
            Ok(Claim::Hit(path))
        } else if let Some(outcome) = self.pending.get(key) {
            Ok(Claim::Joined(outcome.clone()))
        } else if self.under_way < MAX_PENDING {
            self.under_way += 1;
            Ok(Claim::Yours(self.pending.entry(key.clone()).or_default().clone()))
        } else {
            Err(Failure::Busy)
        }
    }

    /// A path that was looked up before a flush is given to those that wait, and not kept.
    pub fn finish(&mut self, key: &Key, outcome: &Outcome, result: Result<Path, Failure>, now: Instant) {
        self.under_way -= 1;
        if self.pending.get(key).is_some_and(|pending| Arc::ptr_eq(pending, outcome)) {
            self.pending.remove(key);
            result.into_iter().for_each(|path| self.insert(key.clone(), path, now));
        }
        let _ = outcome.set(result);
    }

    pub fn insert(&mut self, key: Key, path: Path, now: Instant) {
        if self.paths.len() >= MAX_PATHS {
            self.paths.retain(|_, (_, until)| now < *until);
            (self.paths.len() > MAX_PATHS / 2).then(|| self.paths.clear());
        }
        self.paths.insert(key, (path, now + LIFETIME));
    }

    pub fn flush(&mut self) {
        self.paths.clear();
        self.pending.clear();
    }
}
