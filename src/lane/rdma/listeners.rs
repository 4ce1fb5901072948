//! Where TCP clients wait for their servers' control connections.
//!
//! A client listens on its connection's own source port, which the server knows, and which is refused at once on a host
//! without rsock. A server asks such a host only once, so the port must be open before the server finds the connection
//! busy. Listening needs no thread, since the kernel holds the server's dial until this end is busy too.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use super::context::Context;
use super::poller::{self, CHORES};
use super::waiting;
use crate::cm::event_loop::{self, Key, Owner};
use crate::config::settings;
use crate::proto::lane::Obstacle;
use crate::proto::lane::handshake::{Ends, Pair};
use crate::proto::lane::remote_handshake::Nonce;
use crate::status::Reason;
use crate::sys::own_fd;
use crate::sys::own_tcp::OwnTcp;
use crate::sys::process::{ForkGeneration, PerProcess};
use crate::sys::{Errno, Lock, Result, kernel};

/// A short connection may be over before its server's dial comes, so the last few keep their ports for a moment.
const MAX_LINGERING: usize = 16;
const LINGER: Duration = Duration::from_secs(1);
/// A connection that cannot have a lane keeps its port this long, to tell the server why.
const LINGER_TO_DECLINE: Duration = Duration::from_secs(10);

/// A connection that a listener answers for.
#[derive(Clone, Copy)]
pub struct Client {
    pub ends: Ends,
    pub context: Context,
    pub obstacle: Option<Obstacle>,
    /// Why a handshake failed before the connection was looking for its peer.
    failure: Option<Reason>,
    holders: usize,
}

/// The address of a listener's connections. On one of `control_ports` that has no port, and their name goes with it.
type Place = (SocketAddr, Option<Nonce>);

struct Listener {
    socket: OwnTcp,
    address: Place,
    /// What it greets a server with.
    name: Nonce,
    clients: BTreeMap<Pair, Client>,
}

#[derive(Default)]
struct Listeners {
    all: BTreeMap<Key, Listener>,
    by_address: BTreeMap<Place, Key>,
    lingering: VecDeque<(Key, Pair, Instant)>,
}

static LISTENERS: PerProcess<Lock<Listeners>> = PerProcess::new();

/// Keeps a connection's port open. Dropping it closes that at once.
pub struct Listening {
    key: Key,
    pair: Pair,
    birth: ForkGeneration,
}

impl Listeners {
    fn open(&mut self, fd: RawFd, ends: &Ends, context: &Context) -> Result<Key> {
        let ports = settings().control_ports.clone();
        let name = context.client_name();
        let address = if ports.is_some() { (context.hosts.local, Some(name)) } else { (ends.local, None) };
        if let Some(key) = self.by_address.get(&address) {
            // The program may have set IP_TOS meanwhile.
            self.all.entry(*key).and_modify(|listener| listener.name = name);
            return Ok(*key);
        } else if own_fd::spare() == 0 {
            return Err(Errno::MFILE);
        }
        let at_port = |port| {
            let mut address = address.0;
            address.set_port(port);
            Some(OwnTcp::listen(address, context.binding))
                .filter(|socket| !matches!(socket, Err(Errno::ADDRINUSE)))
        };
        let socket = match ports {
            Some(mut ports) => ports.find_map(at_port).unwrap_or(Err(Errno::ADDRINUSE))?,
            None => kernel::sharing_port(fd, || OwnTcp::listen(ends.local, context.binding))?,
        };
        let key = Owner::Lane.new_key();
        // If the progress thread is not at work yet, `serve_all` follows.
        let _ = poller::watch(&socket, key);
        self.all.insert(key, Listener { socket, address, name, clients: BTreeMap::new() });
        self.by_address.insert(address, key);
        Ok(key)
    }

    fn client(&mut self, key: Key, pair: &Pair) -> Option<&mut Client> {
        self.all.get_mut(&key)?.clients.get_mut(pair)
    }

    fn release(&mut self, key: Key, pair: &Pair) {
        let Some(listener) = self.all.get_mut(&key) else { return };
        if let Some(client) = listener.clients.get_mut(pair) {
            client.holders -= 1;
            if client.holders == 0 {
                listener.clients.remove(pair);
            }
        }
        if listener.clients.is_empty() {
            self.close(key);
        }
    }

    fn close(&mut self, key: Key) {
        if let Some(listener) = self.all.remove(&key) {
            self.by_address.remove(&listener.address);
        }
    }
}

impl Listening {
    /// `fd` is the connection's socket.
    pub fn open(fd: RawFd, ends: &Ends) -> Result<Self> {
        let (context, mut listeners) = (Context::of(fd, ends), LISTENERS.get().lock());
        let (key, pair) = (listeners.open(fd, ends, &context)?, ends.pair());
        if let Some(listener) = listeners.all.get_mut(&key) {
            let (holders, failure) =
                listener.clients.get(&pair).map_or((0, None), |client| (client.holders, client.failure));
            listener
                .clients
                .insert(pair, Client { ends: *ends, context, obstacle: None, failure, holders: holders + 1 });
        }
        Ok(Self { key, pair, birth: ForkGeneration::now() })
    }

    /// How many ports this process has open.
    pub fn count() -> usize {
        LISTENERS.existing().map_or(0, |listeners| listeners.lock().all.len())
    }

    /// Takes the reason that [`fail`] has kept.
    pub(super) fn take_failure(&self) -> Option<Reason> {
        LISTENERS.get().lock().client(self.key, &self.pair)?.failure.take()
    }

    /// Leaves the port open for a moment, if there is a thread to answer there and to close it.
    pub fn linger(self) {
        self.linger_for(LINGER);
    }

    pub(super) fn decline(self, obstacle: Obstacle) {
        if let Some(client) = LISTENERS.get().lock().client(self.key, &self.pair) {
            client.obstacle = Some(obstacle);
        }
        self.linger_for(LINGER_TO_DECLINE);
    }

    fn linger_for(self, time: Duration) {
        if !self.birth.is_here() || poller::fd().is_none() {
            return;
        }
        let mut listeners = LISTENERS.get().lock();
        if listeners.lingering.is_empty() {
            event_loop::notify(CHORES);
        }
        listeners.lingering.push_back((self.key, self.pair, Instant::now() + time));
        if listeners.lingering.len() > MAX_LINGERING
            && let Some((key, pair, _)) = listeners.lingering.pop_front()
        {
            listeners.release(key, &pair);
        }
        std::mem::forget(self);
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        if self.birth.is_here() {
            LISTENERS.get().lock().release(self.key, &self.pair);
        }
    }
}

/// Has the progress thread answer on the ports that were opened before it was at work.
pub fn serve_all() {
    for (key, listener) in &LISTENERS.get().lock().all {
        let _ = poller::watch(&listener.socket, *key);
    }
}

/// A dialler, and the name to greet it with. `None` if the key is no listener's.
pub fn accept(key: Key) -> Option<Result<(OwnTcp, Nonce)>> {
    LISTENERS.get().lock().all.get(&key).map(|listener| Ok((listener.socket.accept()?, listener.name)))
}

/// Finds the connection that a dialler has named, and keeps its port open.
pub fn find(key: Key, pair: &Pair) -> Option<(Client, Listening)> {
    let mut listeners = LISTENERS.get().lock();
    let client = listeners.client(key, pair)?;
    client.holders += 1;
    Some((*client, Listening { key, pair: *pair, birth: ForkGeneration::now() }))
}

/// Ends a connection's search, or keeps the reason for a search that has yet to begin.
pub fn fail(key: Key, ends: &Ends, reason: Reason) {
    if let Some(client) = LISTENERS.get().lock().client(key, &ends.pair()) {
        client.failure = Some(reason).filter(|_| !waiting::contains(ends));
    }
    waiting::fail(ends, reason);
}

/// The connection whose own source port this listener has, if it is the only one.
pub fn sole_client(key: Key) -> Option<Ends> {
    let listeners = LISTENERS.get().lock();
    let listener = listeners
        .all
        .get(&key)
        .filter(|listener| listener.address.0.port() != 0 && listener.clients.len() == 1)?;
    listener.clients.values().next().map(|client| client.ends)
}

/// Closes the ports that have lingered long enough, and returns when to do so again.
pub fn expire(now: Instant) -> Option<Instant> {
    let mut listeners = LISTENERS.get().lock();
    while let Some(at) = listeners.lingering.iter().position(|(.., until)| *until <= now)
        && let Some((key, pair, _)) = listeners.lingering.remove(at)
    {
        listeners.release(key, &pair);
    }
    listeners.lingering.iter().map(|(.., until)| *until).min().map(|next| next.min(now + LINGER))
}

pub fn close_port(port: u16) {
    let Some(listeners) = LISTENERS.existing() else { return };
    let mut listeners = listeners.lock();
    while let Some((&key, _)) = listeners.all.iter().find(|(_, listener)| listener.address.0.port() == port) {
        listeners.close(key);
    }
}

pub fn close_all() {
    if let Some(listeners) = LISTENERS.existing() {
        *listeners.lock() = Listeners::default();
    }
}
