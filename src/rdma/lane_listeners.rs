//! Where TCP clients wait to be dialled for a lane: one listener for each local address and port.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::Key;
use crate::cm::steps::Id;
use crate::proto::lane::handshake::Ends;

/// A server that has set a lane up this recently may still be working through a line of them.
const LIVELY: Duration = Duration::from_secs(10);

struct LaneListener {
    id: Id,
    /// Rendezvous, and their servers. Connections to different servers can have one source port.
    guests: SmallVec<[(Key, SocketAddr); 1]>,
}

#[derive(Default)]
pub(super) struct LaneListeners {
    all: BTreeMap<Key, LaneListener>,
    by_address: BTreeMap<SocketAddr, Key>,
    /// Until when each server counts as lively.
    lively: BTreeMap<SocketAddr, Instant>,
}

impl LaneListeners {
    /// Lets a rendezvous wait at the door of its address. False if there is none yet.
    pub fn join(&mut self, rendezvous: Key, ends: &Ends) -> bool {
        let Some(door) = self.by_address.get(&ends.local).and_then(|key| self.all.get_mut(key)) else {
            return false;
        };
        if !door.guests.contains(&(rendezvous, ends.peer)) {
            door.guests.push((rendezvous, ends.peer));
        }
        true
    }

    /// `id` listens on the rendezvous's address, and its events carry `key`.
    pub fn open(&mut self, key: Key, id: Id, rendezvous: Key, ends: &Ends) {
        self.by_address.insert(ends.local, key);
        self.all.insert(key, LaneListener { id, guests: [(rendezvous, ends.peer)].into() });
    }

    /// The last to leave closes the door.
    pub fn leave(&mut self, rendezvous: Key, ends: &Ends) {
        let Some(key) = self.by_address.get(&ends.local).copied() else { return };
        let is_deserted = self.all.get_mut(&key).is_none_or(|door| {
            door.guests.retain(|(guest, _)| *guest != rendezvous);
            door.guests.is_empty()
        });
        if is_deserted {
            self.by_address.remove(&ends.local);
            self.all.remove(&key);
        }
    }

    /// Its device has been removed.
    pub fn lose(&mut self, key: Key) {
        self.all.remove(&key);
    }

    pub fn has(&self, key: Key) -> bool {
        self.all.contains_key(&key)
    }

    /// The rendezvous that waits at this door for this server.
    pub fn guest(&self, key: Key, server: SocketAddr) -> Option<Key> {
        let is_meant = |peer: &SocketAddr| (peer.ip(), peer.port()) == (server.ip(), server.port());
        self.all.get(&key)?.guests.iter().find(|(_, peer)| is_meant(peer)).map(|(rendezvous, _)| *rendezvous)
    }

    pub fn handle_lane(&mut self, server: SocketAddr, now: Instant) {
        if self.lively.insert(server, now + LIVELY).is_none() {
            self.lively.retain(|_, until| now < *until);
        }
    }

    pub fn lively_until(&self, server: SocketAddr) -> Option<Instant> {
        self.lively.get(&server).copied()
    }

    pub fn ids(&mut self) -> impl Iterator<Item = &mut Id> {
        self.all.values_mut().map(|door| &mut door.id)
    }
}
