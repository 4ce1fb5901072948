//! The connects in progress, which the progress thread takes from step to step.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use super::open::{IdHolder, OpenConnections};
use crate::cm::connector::Progress;
use crate::cm::event_loop::{self, Key, Unlocked};
use crate::rdma::connection::Connection;
use crate::rdma::protocol::Hello;
use crate::rdma::setup::Outgoing;
use crate::rdma::silent_hosts;
use crate::rdma::stream::{Transport, Tuning};
use crate::resolve;
use crate::runtime::notify::Source;
use crate::status::IWARP_PORT;
use crate::sys::rdmacm::{Event, Id};
use crate::sys::{Errno, Result};

/// Takes the result of a connect. It is called once, on the progress thread, with no lock held.
pub type OnConnected = Box<dyn FnOnce(Result<Arc<dyn Transport>>) + Send>;

pub struct Dialling {
    pub outgoing: Outgoing,
    pub peer: SocketAddr,
    pub tuning: Tuning,
    pub may_be_tcp_port: bool,
    pub source: Arc<Source>,
    pub on_connected: OnConnected,
}

impl Dialling {
    /// Returns the connection once it is established.
    fn advance(&mut self, event: Event) -> Result<Option<Arc<Connection>>> {
        let (key, protocol) = (event.key, self.tuning.protocol);
        match self.outgoing.connector.handle(event)? {
            Progress::Wait => Ok(None),
            Progress::Routed(_) if self.may_be_tcp_port && self.outgoing.connector.id.is_iwarp() => {
                Err(IWARP_PORT)
            }
            Progress::Routed(endpoints) => {
                resolve::remember(&endpoints);
                self.outgoing.create_connection(key, &endpoints, true, self.tuning, self.source.clone())?;
                self.outgoing.send_request(&protocol.parameters(), &[])?;
                Ok(None)
            }
            Progress::Replied(data) => self.outgoing.establish(Hello::of_reply(protocol, &data)?).map(Some),
        }
    }
}

#[derive(Default)]
pub struct Dials {
    active: BTreeMap<Key, Dialling>,
    /// The calls that report finished connects. They take socket locks, which come before the manager's.
    pub results: Vec<Unlocked>,
}

impl Dials {
    pub fn insert(&mut self, key: Key, dialling: Dialling) {
        self.active.insert(key, dialling);
    }

    pub fn contains(&self, key: Key) -> bool {
        self.active.contains_key(&key)
    }

    pub fn is_empty(&self) -> bool {
        self.active.is_empty()
    }

    pub fn any_to_port(&self, port: u16) -> bool {
        self.active.values().any(|dialling| dialling.peer.port() == port)
    }

    pub fn ids(&mut self) -> impl Iterator<Item = &mut Id> {
        self.active.values_mut().map(|dialling| &mut dialling.outgoing.connector.id)
    }

    fn remove(&mut self, key: Key) -> Option<Dialling> {
        let dialling = self.active.remove(&key)?;
        event_loop::set_timer(key, None);
        Some(dialling)
    }

    pub fn cancel(&mut self, key: Key) {
        if let Some(dialling) = self.remove(key) {
            dialling.outgoing.abandon();
        }
    }

    /// Takes a connect one step further. One that is established moves to `open`.
    pub fn handle_event(&mut self, open: &mut OpenConnections, event: Event) {
        let key = event.key;
        match self.active.get_mut(&key).map(|dialling| dialling.advance(event)) {
            None | Some(Ok(None)) => {}
            Some(Ok(Some(connection))) => self.succeed(open, key, connection),
            Some(Err(errno)) => self.fail(key, errno),
        }
    }

    pub fn handle_timeout(&mut self, key: Key, now: Instant) {
        if let Some(dialling) = self.active.get(&key) {
            silent_hosts::remember(dialling.peer.ip(), now);
            self.fail(key, Errno::TIMEDOUT);
        }
    }

    fn succeed(&mut self, open: &mut OpenConnections, key: Key, connection: Arc<Connection>) {
        let Some(Dialling { outgoing, on_connected, .. }) = self.remove(key) else { return };
        open.insert(key, connection.clone(), IdHolder::Here(outgoing.connector.id), None);
        // The connection may have failed already, and its notification was ignored while it was not in the table.
        event_loop::notify(key);
        self.results.push(Box::new(move || on_connected(Ok(connection))));
    }

    fn fail(&mut self, key: Key, errno: Errno) {
        let Some(Dialling { outgoing, on_connected, .. }) = self.remove(key) else { return };
        outgoing.abandon();
        if errno != Errno::CONNREFUSED {
            resolve::doubt();
        }
        self.results.push(Box::new(move || on_connected(Err(errno))));
    }
}
