//! The native connections that have been answered or established, from then until their queue pairs are destroyed.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::accept_queue::AcceptQueues;
use super::prefork::{Prefork, RemoteId};
use crate::cm::event_loop::{self, Key};
use crate::rdma::connection::Connection;
use crate::rdma::engine;
use crate::rdma::stream::Transport;
use crate::sys::rdmacm::Id;

/// Which process has a connection's id. Destroying the id disconnects.
pub enum IdHolder {
    Here(Id),
    ListenerOwner(RemoteId),
}

struct Open {
    connection: Arc<Connection>,
    id: IdHolder,
    /// The listener that gets the connection once it is established.
    listener: Option<Key>,
}

#[derive(Default)]
pub struct OpenConnections(BTreeMap<Key, Open>);

impl OpenConnections {
    pub fn insert(&mut self, key: Key, connection: Arc<Connection>, id: IdHolder, listener: Option<Key>) {
        self.0.insert(key, Open { connection, id, listener });
    }

    pub fn get(&self, key: Key) -> Option<&Connection> {
        self.0.get(&key).map(|open| &*open.connection)
    }

    /// Passes a connection to its listener's accept queue, if it has become established.
    pub fn pass_to_listener(&mut self, queues: &mut AcceptQueues, key: Key) {
        let Some(open) = self.0.get_mut(&key) else { return };
        let Some(listener) = open.listener.take_if(|_| open.connection.is_established()) else { return };
        match queues.get(listener) {
            Some(queue) if !queue.is_closed => queue.push_ready(open.connection.clone()),
            _ => open.connection.close(true),
        }
        queues.finish_request(listener);
    }

    /// Destroys a connection's queue pair and its id.
    pub fn end(&mut self, queues: &mut AcceptQueues, prefork: &mut Prefork, key: Key) {
        let Some(connection) = self.get(key) else { return };
        connection.destroy_queue_pair();
        // A client may connect, send and leave before its confirmation is seen.
        self.pass_to_listener(queues, key);
        event_loop::set_timer(key, None);
        if let Some(open) = self.0.remove(&key) {
            if let IdHolder::ListenerOwner(id) = open.id {
                prefork.destroy_remote_id(queues, id);
            }
            if let Some(listener) = open.listener {
                queues.finish_request(listener);
            }
        }
        engine::close_obsolete_devices();
    }

    pub fn ids(&mut self) -> impl Iterator<Item = &mut Id> {
        self.0.values_mut().filter_map(|open| match &mut open.id {
            IdHolder::Here(id) => Some(id),
            IdHolder::ListenerOwner(_) => None,
        })
    }
}
