//! Where TCP clients wait to be dialled for a lane: one CM listener for each local address and port.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::cm::event_loop::{self, Key, Owner};
use crate::proto::lane::handshake::Ends;
use crate::sys::Result;
use crate::sys::rdmacm::{Id, PortSpace};

/// A server that has set a lane up this recently may still be working through a queue of them.
const SERVER_BUSY_FOR: Duration = Duration::from_secs(10);

struct LaneListener {
    id: Id,
    /// Each rendezvous that waits here, with its server. Connections to different servers can have one source port.
    waiting: SmallVec<[(Key, SocketAddr); 1]>,
}

#[derive(Default)]
pub struct LaneListeners {
    all: BTreeMap<Key, LaneListener>,
    by_address: BTreeMap<SocketAddr, Key>,
    /// Until when each server counts as busy setting up lanes.
    busy_servers: BTreeMap<SocketAddr, Instant>,
}

impl LaneListeners {
    /// Lets a rendezvous wait at the listener for its local address, which is opened if there is none.
    pub fn join(&mut self, rendezvous: Key, ends: &Ends) -> Result<()> {
        let entry = (rendezvous, ends.peer);
        if let Some(listener) = self.by_address.get(&ends.local).and_then(|key| self.all.get_mut(key)) {
            if !listener.waiting.contains(&entry) {
                listener.waiting.push(entry);
            }
            return Ok(());
        }
        let key = Owner::Lane.new_key();
        let mut id = event_loop::new_id(key, PortSpace::Ib)?;
        id.bind(ends.local)?;
        id.listen()?;
        self.by_address.insert(ends.local, key);
        self.all.insert(key, LaneListener { id, waiting: [entry].into() });
        Ok(())
    }

    /// The last rendezvous to leave closes the listener.
    pub fn leave(&mut self, rendezvous: Key, ends: &Ends) {
        let Some(&key) = self.by_address.get(&ends.local) else { return };
        if let Some(listener) = self.all.get_mut(&key) {
            listener.waiting.retain(|(other, _)| *other != rendezvous);
            if !listener.waiting.is_empty() {
                return;
            }
        }
        self.by_address.remove(&ends.local);
        self.all.remove(&key);
    }

    pub fn handle_device_removal(&mut self, key: Key) {
        self.all.remove(&key);
    }

    /// The rendezvous that waits at this listener for this server.
    pub fn find_rendezvous(&self, listener: Key, server: SocketAddr) -> Option<Key> {
        let is_server = |peer: &SocketAddr| (peer.ip(), peer.port()) == (server.ip(), server.port());
        self.all
            .get(&listener)?
            .waiting
            .iter()
            .find(|(_, peer)| is_server(peer))
            .map(|(rendezvous, _)| *rendezvous)
    }

    /// This server has just set up a lane with us.
    pub fn mark_busy(&mut self, server: SocketAddr, now: Instant) {
        if self.busy_servers.insert(server, now + SERVER_BUSY_FOR).is_none() {
            self.busy_servers.retain(|_, until| now < *until);
        }
    }

    pub fn busy_until(&self, server: SocketAddr) -> Option<Instant> {
        self.busy_servers.get(&server).copied()
    }

    pub fn ids(&mut self) -> impl Iterator<Item = &mut Id> {
        self.all.values_mut().map(|listener| &mut listener.id)
    }
}
