//! The connecting side: a state machine that moves one step for each event.

use std::net::SocketAddr;

use super::endpoints::Endpoints;
use crate::proto::route::Route;
use crate::sys::rdmacm::{Event, EventKind, Id, Parameters, QpState};
use crate::sys::verbs::Transition;
use crate::sys::{Errno, Result, to_errno};

/// This is long enough for the kernel's three neighbour probes.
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
    /// Make a queue pair on this device, take it through `first_step`, post receives, and call `request`.
    Routed(Box<Endpoints>),
    /// Check the peer's private data, take the queue pair through `last_steps` and call `establish`; or drop the connector.
    Replied(Vec<u8>),
}

pub struct Connector {
    pub id: Id,
    state: State,
    /// This takes the place of route resolution, unless it is empty.
    route: Route,
    asked: Parameters,
}

impl Connector {
    pub fn start(mut id: Id, peer: SocketAddr, route: Route) -> Result<Self> {
        id.resolve_address(peer, RESOLVE_TIMEOUT_MS)?;
        Ok(Self { id, state: State::ResolvingAddress, route, asked: Parameters::NO_READS })
    }

    /// Starts from any port of a local address.
    pub fn from_address(mut id: Id, mut local: SocketAddr, peer: SocketAddr, route: Route) -> Result<Self> {
        local.set_port(0);
        id.bind(local)?;
        Self::start(id, peer, route)
    }

    /// Takes in one of the id's events. An error ends the connect, and is the one that `connect` should give.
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

    fn step(&mut self, state: QpState) -> Result<Transition> {
        Ok(self.id.transition(state)?.limited(self.asked.responder_resources, self.asked.initiator_depth))
    }

    /// The step that takes a new queue pair to the state in which receives can be posted.
    pub fn first_step(&mut self) -> Result<Transition> {
        self.step(QpState::Init)
    }

    pub fn request(&mut self, queue_pair: u32, asked: &Parameters, data: &[u8]) -> Result<()> {
        self.state = State::Requested;
        self.asked = *asked;
        self.id.connect(queue_pair, asked, data)
    }

    /// The steps that activate the queue pair after the reply. They begin with a second INIT, since only that grants the
    /// peer any access. iWARP needs no steps.
    pub fn last_steps(&mut self) -> Result<Vec<Transition>> {
        let states = [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend];
        states[..if self.id.is_iwarp() { 0 } else { 3 }].iter().map(|state| self.step(*state)).collect()
    }

    /// Confirms the connection. No further event follows on this side.
    pub fn establish(&mut self) -> Result<()> {
        if self.id.is_iwarp() { Ok(()) } else { self.id.establish() }
    }
}
