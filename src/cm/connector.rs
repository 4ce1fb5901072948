//! The connecting side: a state machine that moves one step for each event.

use std::net::SocketAddr;

use super::Endpoints;
use crate::proto::route::Route;
use crate::sys::rdmacm::{Event, EventKind, Id, QpState};
use crate::sys::verbs::QueuePair;
use crate::sys::{Errno, Result, to_errno};

/// Long enough for the kernel's three neighbour probes.
const RESOLVE_TIMEOUT_MS: i32 = 4000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    ResolvingAddress,
    ResolvingRoute,
    Routed,
    Requested,
    Replied,
}

/// What the owner must do next.
pub enum Progress {
    Wait,
    /// Make a queue pair on this device, then call `initialise`, post receives, and call `request`.
    Routed(Box<Endpoints>),
    /// Check the peer's private data, then call `establish` or drop the connector.
    Replied(Vec<u8>),
}

pub struct Connector {
    pub id: Id,
    state: State,
    /// Used in place of route resolution, unless it is empty.
    route: Route,
}

impl Connector {
    pub fn start(mut id: Id, peer: SocketAddr, route: Route) -> Result<Self> {
        id.resolve_address(peer, RESOLVE_TIMEOUT_MS)?;
        Ok(Self { id, state: State::ResolvingAddress, route })
    }

    /// Starts from any port of a local address.
    pub fn from_address(mut id: Id, mut local: SocketAddr, peer: SocketAddr) -> Result<Self> {
        local.set_port(0);
        id.bind(local)?;
        Self::start(id, peer, Route::default())
    }

    /// An error is the one that `connect` should give.
    pub fn handle(&mut self, event: Event) -> Result<Progress> {
        match (self.state, event.kind) {
            (State::ResolvingAddress, EventKind::AddressResolved) => {
                self.state = State::ResolvingRoute;
                match self.route.as_bytes() {
                    [] => self.id.resolve_route(RESOLVE_TIMEOUT_MS)?,
                    records => self.id.set_route(records)?,
                }
                Ok(Progress::Wait)
            }
            (State::ResolvingRoute, EventKind::RouteResolved) => {
                self.state = State::Routed;
                Ok(Progress::Routed(Box::new(Endpoints::of(&self.id)?)))
            }
            // iWARP has no separate reply.
            (State::Requested, EventKind::Reply | EventKind::Established) => {
                self.state = State::Replied;
                Ok(Progress::Replied(event.data))
            }
            (_, EventKind::Rejected) => Err(Errno::CONNREFUSED),
            (State::ResolvingAddress, EventKind::Failed) if event.status == -libc::ETIMEDOUT => {
                Err(Errno::HOSTUNREACH)
            }
            (_, EventKind::Failed) if event.status < 0 => Err(to_errno(-event.status)),
            (_, EventKind::Failed) => Err(Errno::HOSTUNREACH),
            (_, EventKind::DeviceRemoved) => Err(Errno::NODEV),
            (_, EventKind::Disconnected) => Err(Errno::CONNRESET),
            _ => Ok(Progress::Wait),
        }
    }

    /// Takes a new queue pair to the state in which receives can be posted.
    pub fn initialise(&mut self, queue_pair: &QueuePair) -> Result<()> {
        queue_pair.modify(self.id.transition(QpState::Init)?)
    }

    pub fn request(&mut self, queue_pair: u32, data: &[u8]) -> Result<()> {
        self.state = State::Requested;
        self.id.connect(queue_pair, data)
    }

    /// Activates the queue pair and confirms the connection. No further event follows on this side.
    pub fn establish(&mut self, queue_pair: &QueuePair) -> Result<()> {
        if self.id.is_iwarp() {
            return Ok(());
        }
        // Only this second `Init` grants the peer write access.
        for state in [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend] {
            queue_pair.modify(self.id.transition(state)?)?;
        }
        self.id.establish()
    }
}
