//! The connection manager's event loop, and the connections that it has opened.
//!
//! `dial`, `accept_queue`, `prefork` and `rendezvous` add the parts for connecting, listening, sharing a listener and
//! setting up lanes.

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use libc::{POLLIN, pollfd};

use super::accept_queue::AcceptQueue;
use super::connection::Connection;
use super::datagram::UdPort;
use super::deferred::{self, outside_handlers};
use super::dial::{Dialing, Report};
use super::lane_listeners::LaneListeners;
use super::prefork::{Link, Loan};
use super::rendezvous::{Attempt, Rendezvous};
use super::{ENGINE, Key, new_key};
use crate::cm::steps::{Channel, Event, EventKind, Id, PortSpace};
use crate::rdma::{Protocol, Transport};
use crate::runtime::progress::{self, Place, PollSet};
use crate::runtime::timers::Timers;
use crate::status;
use crate::sys::sockaddr::Family;
use crate::sys::{Errno, Result, kernel};

/// Events handled in one turn, so that a flood of requests cannot keep the lock for long.
const EVENTS_PER_TURN: usize = 32;
/// The kernel gives up on a disconnect before this.
const PARTING_LIMIT: Duration = Duration::from_secs(120);

/// The local side of a listener or a connection.
#[derive(Clone, Copy, Debug)]
pub struct Local {
    pub address: SocketAddr,
    pub reuse_address: bool,
    pub v6_only: bool,
    pub type_of_service: u8,
    pub protocol: Protocol,
}

/// A port that is held until it is used or dropped.
pub struct Reservation {
    key: Key,
    pub address: SocketAddr,
}

impl Reservation {
    pub fn new(local: Local) -> Result<Self> {
        deferred::catch_up();
        let (mut manager, key) = (ENGINE.get().manager.lock(), new_key());
        let id = manager.bind(key, local, None)?;
        let address = id.local_address()?;
        manager.reserved.insert(key, id);
        Ok(Self { key, address })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let key = self.key;
        outside_handlers(move || drop(ENGINE.get().manager.lock().reserved.remove(&key)));
    }
}

/// Who holds a connection's id.
pub(super) enum Control {
    Own(Id),
    /// We do, and the peer must hear if the connection fails, so that both look for a new one.
    Lane(Id),
    /// The process that owns the listener does, at the other end of this link.
    Borrowed {
        link: Key,
        ticket: Key,
    },
}

pub(super) struct Open {
    pub connection: Arc<Connection>,
    pub control: Control,
    /// The listener that gets the connection once it is established.
    pub accept_queue: Option<Key>,
}

#[derive(Default)]
pub(super) struct Manager {
    channel: Option<Arc<Channel>>,
    pub timers: Timers,
    reserved: BTreeMap<Key, Id>,
    pub dials: BTreeMap<Key, Dialing>,
    /// Finished dials, to be reported once the lock is released.
    pub outcomes: Vec<(Report, Result<Arc<dyn Transport>>)>,
    /// Hosts that did not answer, and until when that is remembered.
    pub silent: BTreeMap<IpAddr, Instant>,
    pub open: BTreeMap<Key, Open>,
    pub accept_queues: BTreeMap<Key, AcceptQueue>,
    pub loans: BTreeMap<Key, Loan>,
    pub links: BTreeMap<Key, Link>,
    pub rendezvous: BTreeMap<Key, Rendezvous>,
    pub attempts: BTreeMap<Key, Attempt>,
    /// Rendezvous that wait for their turn to dial.
    pub line: VecDeque<Key>,
    pub lane_listeners: LaneListeners,
    /// Each id is there to hear of the device's removal.
    pub ports: BTreeMap<Key, (Id, Arc<UdPort>)>,
    /// Failed links whose peer has not confirmed the disconnect.
    parting: BTreeMap<Key, (Id, Arc<Connection>)>,
}

impl Manager {
    pub fn new_id(&mut self, key: Key, space: PortSpace) -> Result<Id> {
        let channel = self.channel.take().map_or_else(Channel::new, Ok)?;
        Id::new(self.channel.insert(channel), key, space)
    }

    pub fn is_idle(&self) -> bool {
        self.dials.is_empty()
            && self.accept_queues.is_empty()
            && self.links.is_empty()
            && self.rendezvous.is_empty()
    }

    /// An id bound to `local`: the reserved one if this process holds it, else a new one.
    pub fn bind(&mut self, key: Key, local: Local, reservation: Option<&Reservation>) -> Result<Id> {
        let mut id = match reservation.and_then(|reservation| self.reserved.remove(&reservation.key)) {
            Some(id) => id,
            None => {
                self.release_deserted_ports();
                let mut id = self.new_id(key, local.protocol.port_space())?;
                if local.reuse_address {
                    id.set_reuse_address()?;
                }
                if Family::of(local.address) == Family::V6 {
                    id.set_one_family(local.v6_only)?;
                }
                id.bind(local.address)?;
                id
            }
        };
        id.set_key(key);
        if local.type_of_service != 0 {
            id.set_type_of_service(local.type_of_service)?;
        }
        Ok(id)
    }

    /// Makes sure that the progress thread runs, and that it sees what has just changed.
    pub fn wake(&self) -> Result<()> {
        progress::start(Place::Rdma, ENGINE.get())?;
        progress::kick();
        Ok(())
    }

    pub fn service(&mut self, polled: &[pollfd], watch: &mut PollSet) -> Option<Instant> {
        let is_ready = |fd| polled.iter().any(|other| other.fd == fd && other.revents != 0);
        if let Some(channel) = self.channel.clone().filter(|channel| is_ready(channel.fd())) {
            self.read_events(&channel);
        }
        self.serve_workers(is_ready);
        let now = Instant::now();
        let flagged: Vec<Key> = ENGINE.get().flagged.lock().drain(..).collect();
        flagged.into_iter().for_each(|key| self.review(key, now));
        while let Some(key) = self.timers.pop_due(now) {
            self.review(key, now);
            self.expire_dial(key, now);
            self.expire_loan(key);
            self.run_accept_queue(key);
            self.run_rendezvous(key, now);
            self.parting.remove(&key);
        }
        self.serve_line(now);
        watch.extend(self.channel.as_ref().map(|channel| kernel::interest(channel.fd(), POLLIN)));
        self.watch_workers(watch);
        self.timers.next()
    }

    fn read_events(&mut self, channel: &Arc<Channel>) {
        for _ in 0..EVENTS_PER_TURN {
            match channel.next_event() {
                Ok(event) => self.handle(event),
                // Credentials changed in a way that no hook saw.
                Err(Errno::ACCESS) => return self.replace_channel(),
                Err(_) => return,
            }
        }
    }

    fn handle(&mut self, event: Event) {
        let key = event.key;
        if self.dials.contains_key(&key) {
            return self.advance_dial(event);
        }
        if self.attempts.get(&key).is_some_and(|attempt| attempt.connector.is_some()) {
            return self.advance_attempt(event);
        }
        match event.kind {
            EventKind::Request(_) if self.lane_listeners.has(key) => self.take_dial(event),
            EventKind::Request(_) => self.take_request(event),
            EventKind::Established => self.established(key),
            EventKind::DeviceRemoved => {
                self.open.get(&key).into_iter().for_each(|open| open.connection.device.lose());
                self.ports.get(&key).into_iter().for_each(|(_, port)| port.device.lose());
                self.lane_listeners.lose(key);
                self.reserved.remove(&key);
                self.close_port(key);
                self.lose_port(key);
                self.end(key);
                self.parting.remove(&key);
            }
            EventKind::Disconnected | EventKind::Rejected | EventKind::Failed => {
                self.end(key);
                if let Some((_, connection)) = self.parting.remove(&key) {
                    self.timers.set(key, None);
                    // After a time-out the status says so.
                    (event.status == 0).then(|| connection.handle_disconnect());
                }
            }
            _ => {}
        }
    }

    pub fn close_port(&mut self, key: Key) {
        self.ports.remove(&key).into_iter().for_each(|(_, port)| port.retire());
        ENGINE.get().close_retired_devices();
    }

    pub fn established(&mut self, key: Key) {
        if let Some(open) = self.open.get(&key) {
            open.connection.establish();
            self.hand_over(key);
        }
        self.loan_established(key);
    }

    /// Looks at a connection that has flagged itself, or whose deadline has come.
    fn review(&mut self, key: Key, now: Instant) {
        let Some(open) = self.open.get(&key) else { return };
        match open.connection.review(now) {
            Ok(deadline) => {
                self.timers.set(key, deadline);
                self.hand_over(key);
                self.review_attempt(key);
            }
            Err(()) => self.end(key),
        }
    }

    /// The connection is over, as far as the wire goes.
    pub fn end(&mut self, key: Key) {
        self.end_loan(key);
        let Some(open) = self.open.get(&key) else { return };
        open.connection.retire();
        // A client may connect, send and leave before its confirmation is seen.
        self.hand_over(key);
        self.timers.set(key, None);
        if let Some(open) = self.open.remove(&key) {
            match open.control {
                Control::Borrowed { link, ticket } => self.give_back(link, ticket),
                Control::Lane(mut id) if open.connection.was_cut() => {
                    let _ = id.disconnect();
                    self.parting.insert(key, (id, open.connection));
                    self.timers.set(key, Some(Instant::now() + PARTING_LIMIT));
                }
                Control::Own(_) | Control::Lane(_) => {}
            }
            open.accept_queue.into_iter().for_each(|accept_queue| self.free_place(accept_queue));
        }
        self.review_attempt(key);
        ENGINE.get().close_retired_devices();
    }

    /// Moves every id to a new channel, since the kernel refuses the old one to new credentials.
    pub fn replace_channel(&mut self) {
        let Some(_old) = self.channel.take() else { return };
        self.parting.clear();
        let moved = Channel::new().and_then(|channel| {
            let open = self.open.values_mut().filter_map(|open| match &mut open.control {
                Control::Own(id) | Control::Lane(id) => Some(id),
                Control::Borrowed { .. } => None,
            });
            (self.reserved.values_mut())
                .chain(open)
                .chain(self.ports.values_mut().map(|(id, _)| id))
                .chain(self.dials.values_mut().map(|dial| &mut dial.connector.id))
                .chain(self.accept_queues.values_mut().flat_map(AcceptQueue::ids))
                .chain(self.loans.values_mut().filter_map(Loan::id))
                .chain(self.lane_listeners.ids())
                .chain(
                    self.attempts
                        .values_mut()
                        .filter_map(|attempt| Some(&mut attempt.connector.as_mut()?.id)),
                )
                .try_for_each(|id| id.migrate(&channel))
                .map(|()| channel)
        });
        self.channel = moved
            .inspect_err(|errno| status::warn(format_args!("lost RDMA in a change of credentials: {errno}")))
            .ok();
    }
}
