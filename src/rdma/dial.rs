//! Outgoing connections, which the progress thread takes from step to step.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::connection::Connection;
use super::deferred::{self, outside_handlers};
use super::manager::{Control, Local, Manager, Open, Reservation};
use super::wire::Hello;
use super::{ENGINE, Key, new_key};
use crate::cm::steps::{Connector, Event, Progress};
use crate::proto::route::Route;
use crate::rdma::{Transport, Tuning};
use crate::resolve;
use crate::runtime::notify::Source;
use crate::sys::{Errno, Result};

/// How long a host that did not answer is remembered, and how many are.
const SILENCE_MEMORY: Duration = Duration::from_secs(60);
const MAX_SILENT_HOSTS: usize = 4096;

/// Called once, on the progress thread, with no lock held.
pub type Report = Box<dyn FnOnce(Result<Arc<dyn Transport>>) + Send>;

pub struct Target {
    pub local: Local,
    pub peer: SocketAddr,
    pub route: Route,
    pub tuning: Tuning,
    /// `None` leaves it to the kernel's retries, which take over a minute.
    pub timeout: Option<Duration>,
}

/// A connect in progress. Dropping it gives up, though a report that is already due still comes.
pub struct Dial {
    key: Key,
    pub local_port: u16,
}

pub(super) struct Dialing {
    pub connector: Connector,
    pub peer: SocketAddr,
    tuning: Tuning,
    source: Arc<Source>,
    connection: Option<Arc<Connection>>,
    report: Report,
}

impl Dial {
    pub fn start(
        target: Target,
        reservation: Option<&Reservation>,
        source: Arc<Source>,
        report: Report,
    ) -> Result<Self> {
        let Target { local, peer, route, tuning, timeout } = target;
        let route = if route.0.is_empty() { resolve::preferred(local.address, peer) } else { route };
        deferred::catch_up();
        let (mut manager, key) = (ENGINE.get().manager.lock(), new_key());
        let id = manager.bind(key, local, reservation)?;
        let local_port = id.local_address()?.port();
        let connector = Connector::start(id, peer, route)?;
        manager.wake()?;
        manager.timers.set(key, timeout.map(|timeout| Instant::now() + timeout));
        manager.dials.insert(key, Dialing { connector, peer, tuning, source, connection: None, report });
        Ok(Self { key, local_port })
    }
}

impl Drop for Dial {
    fn drop(&mut self) {
        let key = self.key;
        outside_handlers(move || {
            let mut manager = ENGINE.get().manager.lock();
            if let Some(dialing) = manager.dials.remove(&key) {
                manager.timers.set(key, None);
                dialing.connection.iter().for_each(|connection| connection.retire());
            }
        });
    }
}

/// Whether a dial to this host has timed out lately.
pub fn has_been_silent(host: IpAddr) -> bool {
    ENGINE.get().manager.lock().silent.get(&host).is_some_and(|until| Instant::now() < *until)
}

impl Dialing {
    /// Returns the connection once it is established.
    fn advance(&mut self, event: Event) -> Result<Option<Arc<Connection>>> {
        let key = event.key;
        match self.connector.handle(event)? {
            Progress::Wait => Ok(None),
            Progress::Routed(endpoints) => {
                resolve::remember(&endpoints);
                let (step, source) = (self.connector.first_step()?, self.source.clone());
                let connection = Connection::new(key, &endpoints, true, self.tuning, source, step)?;
                let (queue_pair, hello) = &self.connection.insert(connection).handshake;
                self.connector.request(*queue_pair, &self.tuning.protocol.parameters(), hello).map(|()| None)
            }
            Progress::Replied(data) => {
                let hello = Hello::of_reply(self.tuning.protocol, &data)?;
                let connection = self.connection.as_ref().ok_or(Errno::PROTO)?;
                connection
                    .meet(hello, &self.connector.last_steps()?)
                    .and_then(|()| self.connector.establish())?;
                connection.establish();
                Ok(Some(connection.clone()))
            }
        }
    }
}

impl Manager {
    pub(super) fn advance_dial(&mut self, event: Event) {
        let key = event.key;
        if let Some(outcome) = self.dials.get_mut(&key).and_then(|dialing| dialing.advance(event).transpose())
        {
            self.finish_dial(key, outcome);
        }
    }

    pub(super) fn expire_dial(&mut self, key: Key, now: Instant) {
        let Some(dialing) = self.dials.get(&key) else { return };
        self.remember_silence(dialing.peer.ip(), now);
        self.finish_dial(key, Err(Errno::TIMEDOUT));
    }

    pub(super) fn remember_silence(&mut self, host: IpAddr, now: Instant) {
        self.silent.retain(|_, until| *until > now);
        if self.silent.len() < MAX_SILENT_HOSTS {
            self.silent.insert(host, now + SILENCE_MEMORY);
        }
    }

    fn finish_dial(&mut self, key: Key, outcome: Result<Arc<Connection>>) {
        let Some(dialing) = self.dials.remove(&key) else { return };
        self.timers.set(key, None);
        match &outcome {
            Ok(connection) => {
                let control = Control::Own(dialing.connector.id);
                self.open.insert(key, Open { connection: connection.clone(), control, accept_queue: None });
                // It may have failed already, when there was nobody to tell.
                ENGINE.get().flag(key);
            }
            Err(errno) => {
                dialing.connection.iter().for_each(|connection| connection.retire());
                (*errno != Errno::CONNREFUSED).then(resolve::doubt);
            }
        }
        self.outcomes.push((dialing.report, outcome.map(|connection| connection as _)));
    }
}
