//! What both sides have: a connection's facts, its events, and the connection itself.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use super::endpoints::Endpoints;
use super::event_loop::{Stage, Ticket};
use super::{Parameters, Transition};
use crate::proto::route::Route;
use crate::sys::rdmacm::{self, EventKind, Id};
use crate::sys::verbs::device_text;
use crate::sys::{Errno, Result};

/// The most private data in a request, a reply and a reject on InfiniBand and RoCE. iWARP's length is one byte.
pub(super) const REQUEST_DATA: usize = 56;
pub(super) const REPLY_DATA: usize = 196;
pub(super) const REJECT_DATA: usize = 148;

/// A reliable connected queue pair of the program's.
pub trait QueuePair {
    /// Its number.
    fn number(&self) -> u32;
    /// Does what `ibv_modify_qp` does.
    fn modify(&mut self, step: &Transition) -> io::Result<()>;
}

/// Where a connection runs, and what the peer has said.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Info {
    /// This end's address.
    pub local: SocketAddr,
    /// On the side that accepts, this is the peer's claim. The path is not.
    pub peer: SocketAddr,
    /// The device, on which the queue pair must be.
    pub device: String,
    /// The address of a `struct ibv_context` for it, which stays open.
    pub verbs: usize,
    /// The path to the peer. It is empty on iWARP.
    pub route: Route,
    /// The peer's, padded with zeros to its full size on InfiniBand and RoCE. Empty before it has spoken.
    pub private_data: Vec<u8>,
    /// What it asked for or granted, from this end's point of view.
    pub parameters: Parameters,
    /// The number of its queue pair.
    pub queue_pair: u32,
    /// Set while a lookup of the peer is under way.
    pub(crate) is_looking_up: Arc<AtomicBool>,
}

impl Info {
    pub(super) fn new(endpoints: &Endpoints, id: &Id) -> Self {
        Self {
            local: endpoints.local(),
            peer: endpoints.peer(),
            device: device_text(&endpoints.device).into(),
            verbs: id.verbs(),
            route: endpoints.route(),
            private_data: Vec::new(),
            parameters: Parameters::NO_READS,
            queue_pair: 0,
            is_looking_up: Arc::default(),
        }
    }
}

/// The kernel would answer a mistake by rejecting the connection for good.
pub(super) fn check(id: &Id, parameters: &Parameters, data: &[u8], most: usize) -> Result<()> {
    let Parameters { responder_resources, initiator_depth, retry_count, rnr_retry_count, .. } = *parameters;
    let [for_peer, for_us] =
        if responder_resources | initiator_depth == 0 { [0; 2] } else { id.read_limits()? };
    let fits = data.len() <= if id.is_iwarp() { u8::MAX.into() } else { most };
    let is_possible =
        responder_resources <= for_peer && initiator_depth <= for_us && retry_count.max(rnr_retry_count) <= 7;
    if fits && is_possible { Ok(()) } else { Err(Errno::INVAL) }
}

/// What has happened to a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// Both ends are ready. The side that accepts should not send before this, or before its first receive.
    Established,
    /// The peer has refused the reply, with this private data.
    Rejected(Vec<u8>),
    /// It is over. Moving the queue pair to its error state is the program's affair.
    Disconnected,
    /// With this errno: ETIMEDOUT for a request that was not answered in time, ENODEV if the device has gone.
    Failed(i32),
}

impl Event {
    pub(super) fn of(event: rdmacm::Event) -> Option<Self> {
        Some(match event.kind {
            EventKind::Established => Self::Established,
            EventKind::Rejected => Self::Rejected(event.data),
            EventKind::Disconnected => Self::Disconnected,
            EventKind::Failed => {
                Self::Failed(if event.status < 0 { -event.status } else { libc::EHOSTUNREACH })
            }
            EventKind::DeviceRemoved => Self::Failed(libc::ENODEV),
            _ => return None,
        })
    }
}

/// A connection that has been accepted or established. Dropping it disconnects.
pub struct Connection {
    pub(super) ticket: Ticket,
    pub(super) info: Info,
}

impl Connection {
    /// Its addresses and path.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// As [`super::Request::on_event`]. Events that have not been read come first.
    pub fn on_event(&self, callback: impl FnMut(Event) + Send + 'static) -> io::Result<()> {
        Ok(self.ticket.set_callback(callback)?)
    }

    /// The next event. EINVAL if a callback takes them.
    pub fn next_event(&self, timeout: Option<Duration>) -> io::Result<Event> {
        let next = self.ticket.wait(timeout, |event_loop| {
            let slot = event_loop
                .slot(self.ticket.key)
                .ok()
                .filter(|slot| slot.callback.is_none())
                .ok_or(Errno::INVAL)?;
            Ok(std::iter::from_fn(|| slot.events.pop_front()).find_map(Event::of))
        });
        Ok(next?)
    }

    /// Tells the peer. Both ends then get [`Event::Disconnected`].
    pub fn disconnect(&self) -> io::Result<()> {
        let disconnected =
            self.ticket.with(|event_loop| match &mut event_loop.slot(self.ticket.key)?.stage {
                Stage::Open(id) => id.disconnect(),
                _ => Err(Errno::NOTCONN),
            });
        Ok(disconnected?)
    }
}
