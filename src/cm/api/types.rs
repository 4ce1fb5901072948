//! The values that the steps of the public API take and give.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::{fmt, io};

use crate::cm::endpoints::Endpoints;
use crate::proto::route::Route;
use crate::sys::rdmacm::{self, EventKind, Id, Parameters};
use crate::sys::verbs::{Transition, device_text};
use crate::sys::{Errno, Result};

/// The most private data in a request, a reply and a reject on InfiniBand and RoCE. iWARP's length is one byte.
pub(super) const REQUEST_DATA: usize = 56;
pub(super) const REPLY_DATA: usize = 196;
pub(super) const REJECT_DATA: usize = 148;

/// A reliable connected queue pair of the program's.
pub trait QueuePair {
    /// The queue pair's number.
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
    /// The peer's address. On the side that accepts, this is only what the peer claims, unlike the path.
    pub peer: SocketAddr,
    /// The device, on which the queue pair must be.
    pub device: String,
    /// The address of a `struct ibv_context` for it, which stays open.
    pub verbs: usize,
    /// The path to the peer. It is empty on iWARP.
    pub route: Route,
    /// The peer's private data, padded with zeros to its full size on InfiniBand and RoCE. It is empty until the peer's
    /// request or reply has arrived.
    pub private_data: Vec<u8>,
    /// What the peer asked for or granted, from this end's point of view.
    pub parameters: Parameters,
    /// The number of the peer's queue pair.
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

/// Checks parameters, and up to `most` bytes of private data, before the kernel sees them. The kernel would answer a
/// mistake by rejecting the connection for good.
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
    /// The connection is over. It is up to the program to move the queue pair to its error state.
    Disconnected,
    /// The connection has failed with this errno: ETIMEDOUT for a request that was not answered in time, or ENODEV if
    /// the device has gone.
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

/// A step that was refused, and the value with which to try again.
pub struct Refused<T> {
    /// EINVAL for a mistake in the arguments.
    pub error: io::Error,
    /// The value on which the step was called, unchanged.
    pub handle: T,
}

impl<T> fmt::Debug for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T> From<Refused<T>> for io::Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}
