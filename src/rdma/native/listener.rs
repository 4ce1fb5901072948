//! A listener as the socket layer holds it. It has a port to itself, or shares one under SO_REUSEPORT.
//!
//! As in Linux, each connection to a shared port belongs to one listener, so that an `accept` after a `poll` does not
//! block. The listeners that this process has waited on are dealt one connection at a time, by turns.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use super::connect::Reservation;
use super::local::Local;
use super::port::Port;
use crate::rdma::stream::{Transport, Tuning};
use crate::runtime::notify::{Events, READABLE, Source, Watcher};
use crate::sys::process::ForkGeneration;
use crate::sys::{Lock, Result};

/// The ports that were opened with SO_REUSEPORT.
static SHARED: Lock<Vec<(Arc<Port>, Arc<Sharers>)>> = Lock::new(Vec::new());

/// The listeners of a shared port, with the one whose turn it is at the front.
#[derive(Default)]
struct Sharers {
    listeners: Lock<VecDeque<Weak<Listener>>>,
    /// This is held while connections are dealt, and is taken before any other lock.
    dealing: Lock<()>,
}

impl Sharers {
    fn all(&self) -> Vec<Arc<Listener>> {
        self.listeners.lock().iter().filter_map(Weak::upgrade).collect()
    }

    fn remove(&self, listener: &Listener) {
        self.listeners.lock().retain(|other| !std::ptr::eq(other.as_ptr(), listener));
    }
}

impl Watcher for Sharers {
    fn notify(self: Arc<Self>, events: Events) {
        self.all().iter().for_each(|listener| listener.source.notify(events));
    }
}

#[derive(Default)]
struct Dealt {
    /// The last process to have waited or accepted here.
    user: Option<ForkGeneration>,
    connections: VecDeque<Arc<dyn Transport>>,
}

impl Dealt {
    /// Makes this process the user, and leaves to a parent what was dealt there.
    fn take_over(&mut self) -> &mut VecDeque<Arc<dyn Transport>> {
        if self.user.replace(ForkGeneration::now()) != self.user {
            std::mem::forget(std::mem::take(&mut self.connections));
        }
        &mut self.connections
    }
}

pub struct Listener {
    pub port: Arc<Port>,
    source: Arc<Source>,
    sharers: Option<Arc<Sharers>>,
    dealt: Lock<Dealt>,
}

impl Listener {
    /// The listener announces on `source` when there may be something to accept.
    pub fn open(
        local: Local,
        reservation: Option<&Reservation>,
        backlog: usize,
        tuning: Tuning,
        source: Arc<Source>,
    ) -> Result<Arc<Self>> {
        let open = |source| Port::open(local, reservation, backlog, tuning, source).map(Arc::new);
        if !local.shares_port {
            return Ok(Arc::new(Self {
                port: open(source.clone())?,
                source,
                sharers: None,
                dealt: Lock::default(),
            }));
        }
        let mut shared = SHARED.lock();
        let (port, sharers) = match shared.iter().find(|(port, _)| local.joins(&port.local)) {
            Some(existing) => existing.clone(),
            None => {
                let (common_source, sharers) = (Arc::new(Source::default()), Arc::new(Sharers::default()));
                common_source.subscribe(sharers.clone());
                let new = (open(common_source)?, sharers);
                shared.push(new.clone());
                new
            }
        };
        let new = Arc::new(Self { port, source, sharers: Some(sharers.clone()), dealt: Lock::default() });
        sharers.listeners.lock().push_back(Arc::downgrade(&new));
        Ok(new)
    }

    /// Whether there may be something to accept. Asking marks this process as one that accepts here.
    pub fn is_ready(&self) -> bool {
        let Some(sharers) = &self.sharers else { return self.port.is_ready() };
        let _dealing = sharers.dealing.lock();
        self.dealt.lock().take_over();
        for listener in sharers.all().iter().filter(|listener| listener.has_room()) {
            let Some(connection) = self.port.accept() else { break };
            listener.deal(connection);
            sharers.remove(listener);
            sharers.listeners.lock().push_back(Arc::downgrade(listener));
        }
        !self.dealt.lock().connections.is_empty()
    }

    fn has_room(&self) -> bool {
        let dealt = self.dealt.lock();
        dealt.user == Some(ForkGeneration::now()) && dealt.connections.is_empty()
    }

    fn deal(&self, connection: Arc<dyn Transport>) {
        self.dealt.lock().take_over().push_back(connection);
        self.source.notify(READABLE);
    }

    /// Takes a connection, after [`Self::is_ready`].
    pub fn accept(&self) -> Option<Arc<dyn Transport>> {
        if self.sharers.is_none() { self.port.accept() } else { self.dealt.lock().take_over().pop_front() }
    }

    /// This process has no descriptor for the listener any more. Another on the same port gets what was dealt to it.
    pub fn close(&self) {
        let Some(sharers) = &self.sharers else { return self.port.close() };
        let (_dealing, mut shared) = (sharers.dealing.lock(), SHARED.lock());
        sharers.remove(self);
        let left = std::mem::take(self.dealt.lock().take_over());
        if let Some(heir) = sharers.all().first() {
            return left.into_iter().for_each(|connection| heir.deal(connection));
        }
        left.iter().for_each(|connection| connection.close(true));
        shared.retain(|(port, _)| !Arc::ptr_eq(port, &self.port));
        self.port.close();
    }
}
