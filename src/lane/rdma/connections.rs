//! The lanes' connections with their CM ids, from the reply until the disconnect.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::cm::event_loop::{self, Key};
use crate::rdma::{self, Connection};
use crate::sys::rdmacm::Id;

/// The kernel gives up on a disconnect before this.
const DISCONNECT_LIMIT: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Connections {
    open: BTreeMap<Key, (Arc<Connection>, Id)>,
    /// Connections that have failed, and whose peer has not confirmed the disconnect. The kernel repeats that message
    /// only while the id exists, and the peer must get it, so that both ends look for a new connection.
    disconnecting: BTreeMap<Key, (Arc<Connection>, Id)>,
}

impl Connections {
    pub fn insert(&mut self, key: Key, connection: Arc<Connection>, id: Id) {
        self.open.insert(key, (connection, id));
    }

    pub fn get(&self, key: Key) -> Option<&Connection> {
        self.open.get(&key).map(|(connection, _)| &**connection)
    }

    /// Destroys the id of a connection that never became a lane's.
    pub fn remove(&mut self, key: Key) {
        self.open.remove(&key);
    }

    /// Destroys a connection's queue pair. Its id goes too, unless the peer has yet to hear of a failure.
    pub fn end(&mut self, key: Key) {
        let Some((connection, mut id)) = self.open.remove(&key) else { return };
        connection.destroy_queue_pair();
        if connection.was_cut() {
            let _ = id.disconnect();
            self.disconnecting.insert(key, (connection, id));
            event_loop::set_timer(key, Some(Instant::now() + DISCONNECT_LIMIT));
        } else {
            event_loop::set_timer(key, None);
        }
        rdma::close_obsolete_devices();
    }

    /// Stops waiting for the peer to confirm a disconnect. `is_confirmed` says whether it did.
    pub fn finish_disconnect(&mut self, key: Key, is_confirmed: bool) {
        if let Some((connection, _id)) = self.disconnecting.remove(&key) {
            event_loop::set_timer(key, None);
            if is_confirmed {
                connection.handle_disconnect_confirmed();
            }
        }
    }

    /// The ids that move to a new channel. Those that only wait for a confirmation are given up.
    pub fn ids_to_migrate(&mut self) -> impl Iterator<Item = &mut Id> {
        self.disconnecting.clear();
        self.open.values_mut().map(|(_, id)| id)
    }
}
