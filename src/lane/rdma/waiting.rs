//! The connections that are searching for their peers, and so must hear of a new group, an offer or a failure.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use crate::lane::link::{RendezvousResult, tell_change};
use crate::proto::lane::handshake::{Ends, Pair};
use crate::status::Reason;
use crate::sys::Lock;
use crate::sys::process::PerProcess;

/// A search ends well with a slot in a group, which is not reported here.
pub type Failure = Arc<RendezvousResult<Infallible>>;

/// The first part of a key says whether the connection is a client.
type Searches = BTreeMap<(bool, Pair), (Ends, Failure)>;

static WAITING: PerProcess<Lock<Searches>> = PerProcess::new();

pub fn add(ends: &Ends, failure: Failure) {
    WAITING.get().lock().insert((ends.is_client, ends.pair()), (*ends, failure));
}

pub fn remove(ends: &Ends, failure: &Failure) {
    let (mut waiting, key) = (WAITING.get().lock(), (ends.is_client, ends.pair()));
    // A later connection may have the same addresses.
    if waiting.get(&key).is_some_and(|(_, listed)| Arc::ptr_eq(listed, failure)) {
        waiting.remove(&key);
    }
}

fn find(ends: &Ends) -> Option<Failure> {
    WAITING.get().lock().get(&(ends.is_client, ends.pair())).map(|(_, failure)| failure.clone())
}

pub fn contains(ends: &Ends) -> bool {
    find(ends).is_some()
}

pub fn wake(ends: &Ends) {
    if let Some(failure) = find(ends) {
        tell_change(&failure.observer);
    }
}

pub fn fail(ends: &Ends, reason: Reason) {
    if let Some(failure) = find(ends) {
        failure.put(Err(reason));
    }
}

/// Wakes every connection between these two hosts.
pub fn wake_all(hosts: &Ends) {
    let waiting = WAITING.get().lock();
    let found = waiting.values().filter(|(ends, _)| ends.hosts() == hosts.hosts());
    let failures: Vec<_> = found.map(|(_, failure)| failure.clone()).collect();
    drop(waiting);
    failures.iter().for_each(|failure| tell_change(&failure.observer));
}
