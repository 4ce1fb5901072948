//! Model-checks the use of one slot by a series of connections that all have the same addresses.
//!
//! The model runs [`Tenancy`] on a real header. Either end may leave at any time, the server may act on an offer that it
//! read long before, and the server's process may be killed.

use stateright::{Checker, Model, Property};

use super::super::Shared;
use super::super::chain::{HEADER_LEN, Side};
use super::super::group::offer::{Offer, Tenancy};
use crate::proto::fuzz::Plain;

const CONNECTIONS: u64 = 3;

/// Connection `n` has the generation and the client's cookie `n`, and its server's cookie is this much more.
const SERVER_COOKIE: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Client {
    Free,
    Offering,
    Joined,
    Vacating,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct State {
    header: Vec<u8>,
    client: Client,
    generation: u64,
    /// The offers that the server has read, each as its generation and its cookie.
    seen: Vec<(u64, u64)>,
    /// The connection whose lane the server has, and the one whose blocks it has yet to free.
    served: Option<u64>,
    server_vacating: Option<u64>,
    is_killed: bool,
    joins: u8,
    fault: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    Offer,
    ReadAnswer,
    ClientLeaves,
    ClientReaps,
    ReadOffer,
    Claim(usize),
    ServerLeaves,
    ServerReaps,
    Kill,
}

fn tenancy(generation: u64) -> Tenancy {
    Tenancy { header: 0, generation }
}

impl State {
    /// Returns `None` if the event cannot happen now.
    fn apply(&mut self, event: Event, memory: &Plain) -> Option<()> {
        let current = tenancy(self.generation);
        let is_server =
            matches!(event, Event::ReadOffer | Event::Claim(_) | Event::ServerLeaves | Event::ServerReaps);
        match (event, self.client) {
            _ if is_server && self.is_killed => return None,
            (Event::Offer, Client::Free) if self.generation < CONNECTIONS => {
                self.fault = self.fault.or(self.served.map(|_| "a header was cleared under its server"));
                self.generation += 1;
                let offer = Offer { pair: [[1; 18]; 2], cookie: self.generation };
                tenancy(self.generation).offer(memory, Side::Host, &offer);
                self.client = Client::Offering;
            }
            (Event::ReadAnswer, Client::Offering) => {
                if current.answer(memory)? != self.generation + SERVER_COOKIE {
                    self.fault = Some("a client was answered for another connection");
                }
                self.client = Client::Joined;
                self.joins += 1;
            }
            (Event::ClientLeaves, Client::Offering | Client::Joined) if current.withdraw(memory) => {
                self.client = Client::Free;
            }
            (Event::ClientLeaves, Client::Offering | Client::Joined) => {
                current.leave(memory, true);
                self.client = Client::Vacating;
            }
            (Event::ClientReaps, Client::Vacating) if current.has_peer_left(memory, true) => {
                self.client = Client::Free
            }
            (Event::ReadOffer, _) => {
                let (tenancy, offer) = Tenancy::read(memory, 0)?;
                let seen =
                    Some((tenancy.generation, offer.cookie)).filter(|seen| !self.seen.contains(seen))?;
                self.seen.push(seen);
            }
            (Event::Claim(index), _) => {
                let (generation, cookie) = *self.seen.get(index)?;
                tenancy(generation).claim(memory, cookie + SERVER_COOKIE).then_some(())?;
                if self.served.replace(cookie).is_some()
                    || cookie != self.generation
                    || self.client != Client::Offering
                {
                    self.fault = Some("a server joined another connection's slot");
                }
            }
            (Event::ServerLeaves, _) => {
                self.server_vacating = Some(self.served.take()?);
                tenancy(self.server_vacating?).leave(memory, false);
            }
            (Event::ServerReaps, _) => {
                let left =
                    self.server_vacating.take_if(|left| tenancy(*left).has_peer_left(memory, false))?;
                if left == self.generation && matches!(self.client, Client::Offering | Client::Joined) {
                    self.fault = Some("blocks were freed under their reader");
                }
            }
            (Event::Kill, _) if !self.is_killed => self.is_killed = true,
            _ => return None,
        }
        Some(())
    }
}

struct Slot;

impl Model for Slot {
    type State = State;
    type Action = Event;

    fn init_states(&self) -> Vec<State> {
        vec![State {
            header: vec![0; HEADER_LEN],
            client: Client::Free,
            generation: 0,
            seen: Vec::new(),
            served: None,
            server_vacating: None,
            is_killed: false,
            joins: 0,
            fault: None,
        }]
    }

    fn actions(&self, _: &State, actions: &mut Vec<Event>) {
        use Event::*;
        actions.extend([
            Offer,
            ReadAnswer,
            ClientLeaves,
            ClientReaps,
            ReadOffer,
            ServerLeaves,
            ServerReaps,
            Kill,
        ]);
        actions.extend((0..CONNECTIONS as usize).map(Claim));
    }

    fn next_state(&self, state: &State, event: Event) -> Option<State> {
        let (mut next, memory) = (state.clone(), Plain::new(HEADER_LEN));
        memory.write(0, &state.header);
        next.apply(event, &memory)?;
        memory.read(0, &mut next.header);
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        let can_be_freed = |model: &Self, state: &State| {
            let events = [Event::ClientLeaves, Event::ServerLeaves, Event::ClientReaps, Event::ServerReaps];
            let end = events
                .into_iter()
                .fold(state.clone(), |state, event| model.next_state(&state, event).unwrap_or(state));
            state.is_killed || (end.client == Client::Free && end.server_vacating.is_none())
        };
        vec![
            Property::always("no two connections meet in the slot", |_, state: &State| state.fault.is_none()),
            Property::always("the slot is free once both ends have left", can_be_freed),
            Property::sometimes("every connection joins", |_, state: &State| {
                u64::from(state.joins) == CONNECTIONS
            }),
            Property::sometimes("a stale offer is tried", |_, state: &State| {
                state.seen.len() == 2 && state.joins == 0
            }),
        ]
    }
}

#[test]
fn a_slot_is_reused_without_joining_the_wrong_ends() {
    Slot.checker().spawn_bfs().join().assert_properties();
}
