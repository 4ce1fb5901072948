//! The connecting side: a state machine that moves one step for each event.

use std::net::SocketAddr;

use super::endpoints::Endpoints;
use crate::proto::route::Route;
use crate::sys::netlink::Netlink;
use crate::sys::netlink::route::{Link, Route as IpRoute};
use crate::sys::rdmacm::{Event, EventKind, Id, Parameters, QpState};
use crate::sys::verbs::Transition;
use crate::sys::{Errno, Result, to_errno};

/// This is long enough for the kernel's three neighbour probes.
const RESOLVE_TIMEOUT_MS: i32 = 4000;
/// A subnet administrator can be slow, so a step that asks it is tried again, each time for twice as long, up to this.
const LONGEST_RESOLVE_TIMEOUT_MS: i32 = 64_000;

/// The time-out for another try at a resolution that has failed with `status`, if it deserves one.
fn retry_timeout(last: i32, status: i32) -> Option<i32> {
    Some(last * 2).filter(|next| status == -libc::ETIMEDOUT && *next <= LONGEST_RESOLVE_TIMEOUT_MS)
}

/// On Ethernet, a host that does not answer its neighbour probes is down, and TCP too would say so at once.
fn is_behind_subnet_administrator(peer: SocketAddr) -> bool {
    let is_ipoib =
        |socket: Netlink| Ok(Link::get(&socket, IpRoute::to(&socket, peer.ip(), None, None)?.link)?.is_ipoib);
    Netlink::routing(0).and_then(is_ipoib) == Ok(true)
}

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
    peer: SocketAddr,
    /// The time-out of the latest resolution.
    timeout_ms: i32,
    /// This takes the place of route resolution, unless it is empty.
    route: Route,
    asked: Parameters,
}

impl Connector {
    pub fn start(mut id: Id, peer: SocketAddr, route: Route) -> Result<Self> {
        id.resolve_address(peer, RESOLVE_TIMEOUT_MS)?;
        Ok(Self {
            id,
            state: State::ResolvingAddress,
            peer,
            timeout_ms: RESOLVE_TIMEOUT_MS,
            route,
            asked: Parameters::NO_READS,
        })
    }

    /// Starts from any port of a local address.
    pub fn from_address(mut id: Id, mut local: SocketAddr, peer: SocketAddr, route: Route) -> Result<Self> {
        local.set_port(0);
        id.bind(local)?;
        Self::start(id, peer, route)
    }

    /// Takes in one of the id's events. An error ends the connect, and is the one that `connect` should give.
    pub fn handle(&mut self, event: Event) -> Result<Progress> {
        if matches!(event.kind, EventKind::Failed) && self.resolve_again(event.status) {
            return Ok(Progress::Wait);
        }
        match (self.state, event.kind) {
            (State::ResolvingAddress, EventKind::AddressResolved) => {
                self.state = State::ResolvingRoute;
                self.timeout_ms = RESOLVE_TIMEOUT_MS;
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

    /// Starts another try at a resolution that has failed, if it deserves one.
    fn resolve_again(&mut self, status: i32) -> bool {
        let Some(timeout_ms) = retry_timeout(self.timeout_ms, status) else { return false };
        self.timeout_ms = timeout_ms;
        match self.state {
            State::ResolvingAddress if is_behind_subnet_administrator(self.peer) => {
                self.id.resolve_address(self.peer, timeout_ms).is_ok()
            }
            State::ResolvingRoute => self.id.resolve_route(timeout_ms).is_ok(),
            _ => false,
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_time_out_is_tried_again_and_for_two_minutes_in_all() {
        let tries = |status| {
            std::iter::successors(Some(RESOLVE_TIMEOUT_MS), |last| retry_timeout(*last, status))
                .collect::<Vec<_>>()
        };
        assert_eq!(tries(-libc::ETIMEDOUT), [4000, 8000, 16_000, 32_000, 64_000]);
        assert_eq!(tries(-libc::ENODEV), [4000]);
    }
}
