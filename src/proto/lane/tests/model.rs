//! Every history of one direction of a lane, on either kind of link.
//!
//! No process is ever made to run, so a stopped peer is among the histories, and so is every timeout.

use std::collections::VecDeque;

use stateright::{Checker, Model, Property};

use super::super::*;

const BYTES: u8 = 2;
const SENDER: usize = 0;
const READER: usize = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Packet {
    Data,
    /// With the cursor of the direction under test.
    Notes(Notes, usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Ending {
    Open,
    Fin,
    Reset,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Process {
    life: Life,
    published: Notes,
    patience: Patience,
    is_hurried: bool,
    /// It has let go of the link. A reader then reads TCP with no shim.
    is_done: bool,
    outgoing: VecDeque<Packet>,
    /// What has been delivered to it.
    peer: Notes,
    peer_cursor: usize,
    health: Health,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct World {
    ends: [Process; 2],
    sent: u8,
    lane: Vec<u8>,
    arrived: usize,
    consumed: usize,
    owed: VecDeque<u8>,
    tcp: Vec<u8>,
    tcp_read: usize,
    ending: Ending,
    is_closing: bool,
    got: Vec<u8>,
    seen: Ending,
    is_cut: bool,
    is_refilled: bool,
    /// Something happened that excuses a reset.
    has_fault: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    Step(usize),
    Deliver(usize),
    Tire(usize),
    NoticeCut(usize),
    Write,
    Take,
    Stall,
    Resend,
    ExposeSender,
    Close,
    Shut,
    Kill,
    Grant,
    Read,
    ExposeReader,
    Cut,
}

struct Lane {
    is_shared: bool,
    with_faults: bool,
    rounds: u16,
}

impl Lane {
    fn view(&self, world: &World, side: usize) -> View {
        let end = &world.ends[side];
        let written = if side == READER { end.peer_cursor.max(world.arrived) } else { 0 };
        View {
            is_delivered: end.outgoing.is_empty(),
            peer: end.peer,
            health: end.health,
            has_pending: written > world.consumed,
            has_unread: side == READER && world.arrived > world.consumed,
            is_immediate: self.is_shared,
            patience: end.patience,
        }
    }

    fn deliver(&self, world: &mut World, from: usize) -> Option<()> {
        match world.ends[from].outgoing.pop_front()? {
            Packet::Data => world.arrived += 1,
            Packet::Notes(notes, cursor) => {
                (world.ends[1 - from].peer, world.ends[1 - from].peer_cursor) = (notes, cursor)
            }
        }
        Some(())
    }

    fn post(&self, world: &mut World, from: usize, packet: Packet) {
        world.ends[from].outgoing.push_back(packet);
        if self.is_shared {
            self.deliver(world, from);
        }
    }

    fn publish(&self, world: &mut World, side: usize) {
        let notes = world.ends[side].life.notes();
        if std::mem::replace(&mut world.ends[side].published, notes) != notes {
            let cursor = if side == SENDER { world.lane.len() } else { world.consumed };
            self.post(world, side, Packet::Notes(notes, cursor));
            if self.is_shared && side == SENDER && notes.sending.stage == Stage::Leaving {
                world.ends[SENDER].peer.reading.is_open = false;
            }
        }
    }

    fn step(&self, world: &mut World, side: usize) {
        let view = self.view(world, side);
        let end = &mut world.ends[side];
        if end.life.is_over(&view) {
            end.is_done = true;
            return;
        }
        match end.life.step(&view) {
            Some(Action::Resend) => {
                let from = if self.is_shared { world.consumed } else { end.peer_cursor };
                world.owed = world.lane[from..].iter().copied().collect();
            }
            Some(Action::Skip) => world.consumed = end.peer_cursor.max(world.arrived),
            Some(Action::Refill { tcp_start }) if self.is_shared && world.ending == Ending::Fin => {
                let at = tcp_start as usize;
                world.tcp.splice(at..at, world.lane[world.consumed..].iter().copied());
                (end.is_done, world.is_refilled) = (true, true);
                return;
            }
            Some(Action::Reset | Action::Refill { .. }) => {
                // A real reset also discards what the kernel holds, which `read` allows for.
                (end.is_done, world.ending) = (true, Ending::Reset);
                return;
            }
            None => {}
        }
        self.publish(world, side);
    }

    fn read(&self, world: &mut World) -> Option<()> {
        let reader = &mut world.ends[READER];
        if reader.is_done && world.ending == Ending::Reset {
            world.seen = Ending::Reset;
            return Some(());
        }
        // A read follows a step that changed nothing, except on a lane, where it needs none.
        let is_settled = {
            let (mut life, view) = (world.ends[READER].life, self.view(world, READER));
            life.step(&view).is_none() && life == world.ends[READER].life
        };
        let reader = &mut world.ends[READER];
        let source = if reader.is_done { Source::Tcp } else { reader.life.source() };
        match source {
            Source::Wait => return None,
            Source::Granted if !is_settled => return None,
            Source::Lane { tcp_start } if world.tcp_read as u64 >= tcp_start => {
                let stage = reader.peer.sending.stage;
                let is_frozen = self.is_shared
                    && (stage == Stage::Idle || (stage == Stage::Leaving && reader.health == Health::Up));
                if world.consumed >= world.arrived || is_frozen {
                    return None;
                }
                world.got.push(world.lane[world.consumed]);
                world.consumed += 1;
            }
            _ if world.tcp_read < world.tcp.len() => {
                world.got.push(world.tcp[world.tcp_read]);
                world.tcp_read += 1;
            }
            _ if world.ending == Ending::Open => return None,
            Source::Tcp => world.seen = world.ending,
            // An end that no note explains.
            _ => reader.health = if self.is_shared { Health::Deserted } else { Health::Broken },
        }
        Some(())
    }

    fn apply(&self, world: &mut World, event: Event) -> Option<()> {
        let require = |condition: bool| condition.then_some(());
        let sender_view = self.view(world, SENDER);
        let is_sending = !world.is_closing && world.ending == Ending::Open;
        let [sender, reader] = &mut world.ends;
        match event {
            Event::Step(side) => {
                require(!world.ends[side].is_done)?;
                self.step(world, side);
            }
            Event::Deliver(from) => {
                require(!world.is_cut && !world.ends[from].is_done)?;
                self.deliver(world, from)?;
            }
            Event::Tire(side) => {
                let end = &mut world.ends[side];
                require(self.with_faults && end.is_hurried && !end.is_done)?;
                end.patience = if end.patience == Patience::Fresh { Patience::Late } else { Patience::Over };
                world.has_fault = true;
            }
            Event::NoticeCut(side) => {
                require(world.is_cut || world.ends[1 - side].is_done)?;
                world.ends[side].health = if self.is_shared { Health::Deserted } else { Health::Broken };
            }
            Event::Write => {
                require(is_sending && world.sent < BYTES)?;
                match sender.life.sink() {
                    Sink::Wait => return None,
                    Sink::Tcp => world.tcp.push(world.sent),
                    Sink::Lane => {
                        world.lane.push(world.sent);
                        self.post(world, SENDER, Packet::Data);
                        // In shared memory the same call sees a freeze.
                        if self.is_shared {
                            self.step(world, SENDER);
                        }
                    }
                }
                world.sent += 1;
            }
            Event::Take => {
                require(is_sending && !sender.is_done && sender.life.can_take(&sender.peer))?;
                sender.life.take(world.tcp.len() as u64);
                self.publish(world, SENDER);
            }
            Event::Resend => {
                require(!sender.is_done && sender.life.is_resending())?;
                match world.owed.pop_front() {
                    Some(byte) => world.tcp.push(byte),
                    None => sender.life.handle_resent(),
                }
            }
            Event::Stall => {
                require(!sender.is_done)?;
                sender.life.leave();
                self.publish(world, SENDER);
            }
            Event::ExposeSender | Event::Close => {
                require(is_sending && (event == Event::Close || !sender.is_done))?;
                sender.life.retire_outbound();
                sender.life.abandon_inbound();
                sender.is_hurried = true;
                world.is_closing = event == Event::Close;
                if !sender.is_done {
                    self.publish(world, SENDER);
                }
            }
            Event::Shut => {
                require(world.is_closing && world.ending == Ending::Open)?;
                require(sender.is_done || sender.life.may_end_stream(&sender_view))?;
                world.ending = Ending::Fin;
            }
            Event::Kill => {
                require(self.with_faults && !sender.is_done && world.ending == Ending::Open)?;
                // SO_LINGER is armed while a resend is owed, and over RDMA throughout a round.
                let is_armed =
                    sender.life.is_resending() || (!self.is_shared && sender.life.sink() != Sink::Tcp);
                world.ending = if is_armed { Ending::Reset } else { Ending::Fin };
                sender.is_done = true;
                // In shared memory, a kill at any other moment loses nothing.
                world.has_fault |= is_armed || !self.is_shared;
            }
            Event::Grant => {
                require(!reader.is_done && reader.life.can_grant(&reader.peer))?;
                require(reader.life.notes().reading.round < self.rounds)?;
                reader.life.grant();
                self.publish(world, READER);
            }
            Event::Read => {
                require(world.seen == Ending::Open)?;
                self.read(world)?;
            }
            Event::ExposeReader => {
                require(!reader.is_done && !reader.life.notes().sending.is_retired)?;
                reader.life.retire_outbound();
                reader.life.retire_inbound();
                reader.is_hurried = true;
                self.publish(world, READER);
            }
            Event::Cut => {
                require(self.with_faults && !self.is_shared)?;
                (world.is_cut, world.has_fault) = (true, true);
            }
        }
        Some(())
    }

    fn is_stuck(&self, world: &World) -> bool {
        use Event::*;
        // Only what the two programs and their threads are sure to do.
        let events = [Step(0), Step(1), Deliver(0), Deliver(1), NoticeCut(0), NoticeCut(1), Resend, Read];
        let mut due = events.into_iter().chain([Write, Shut]).chain((world.sent == BYTES).then_some(Close));
        world.seen == Ending::Open && due.all(|event| self.next_state(world, event).is_none())
    }
}

impl Model for Lane {
    type State = World;
    type Action = Event;

    fn init_states(&self) -> Vec<World> {
        let life = Life::default();
        let end = Process {
            life,
            published: life.notes(),
            patience: Patience::Fresh,
            is_hurried: false,
            is_done: false,
            outgoing: VecDeque::new(),
            peer: life.notes(),
            peer_cursor: 0,
            health: Health::Up,
        };
        vec![World {
            ends: [end.clone(), end],
            sent: 0,
            lane: Vec::new(),
            arrived: 0,
            consumed: 0,
            owed: VecDeque::new(),
            tcp: Vec::new(),
            tcp_read: 0,
            ending: Ending::Open,
            is_closing: false,
            got: Vec::new(),
            seen: Ending::Open,
            is_cut: false,
            is_refilled: false,
            has_fault: false,
        }]
    }

    fn actions(&self, world: &World, events: &mut Vec<Event>) {
        use Event::*;
        if world.seen == Ending::Open {
            events.extend(
                [0, 1].into_iter().flat_map(|side| [Step(side), Deliver(side), Tire(side), NoticeCut(side)]),
            );
            events.extend([Write, Take, Stall, Resend, ExposeSender, Close, Shut, Kill]);
            events.extend([Grant, Read, ExposeReader, Cut]);
        }
    }

    fn next_state(&self, world: &World, event: Event) -> Option<World> {
        let mut next = world.clone();
        self.apply(&mut next, event).map(|()| next).filter(|next| next != world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        let mut properties = vec![
            Property::<Self>::always("nothing is lost, repeated or reordered", |_, world| {
                world.got.iter().copied().eq(0..world.got.len() as u8)
            }),
            Property::<Self>::always("the stream ends only when it is whole", |_, world| {
                world.seen != Ending::Fin || world.got.len() == usize::from(world.sent)
            }),
            Property::<Self>::always("only a fault resets", |_, world| {
                world.ending != Ending::Reset || world.has_fault
            }),
            Property::<Self>::always("nothing hangs", |model, world| !model.is_stuck(world)),
            Property::<Self>::sometimes("the last round carries data", |model, world| {
                world.ends[SENDER].life.notes().sending.round == model.rounds
                    && world.lane.len() == 2
                    && world.got.len() == 2
            }),
            Property::<Self>::sometimes("retires cross with bytes unread", |_, world| {
                world.ends.iter().all(|end| end.is_hurried) && !world.owed.is_empty()
            }),
        ];
        if self.with_faults && self.is_shared {
            properties.push(Property::<Self>::sometimes(
                "an exposed reader gets a killed sender's bytes",
                |_, world| world.is_refilled && world.seen == Ending::Fin,
            ));
        }
        if self.with_faults && !self.is_shared {
            properties.push(Property::<Self>::sometimes(
                "a stopped reader gets a closed lane's bytes",
                |_, world| {
                    world.ends[READER].peer.sending.stage == Stage::Final
                        && world.seen == Ending::Fin
                        && world.consumed > 0
                },
            ));
        }
        properties
    }
}

fn check(is_shared: bool, with_faults: bool) {
    // A second round would multiply the largest model's states by twenty.
    let rounds = if with_faults && !is_shared { 1 } else { 2 };
    let checker = Lane { is_shared, with_faults, rounds }.checker().spawn_bfs().join();
    eprintln!("{} states", checker.unique_state_count());
    checker.assert_properties();
}

#[test]
fn shared_memory_in_good_health() {
    check(true, false);
}

#[test]
fn shared_memory_with_timeouts_and_a_killed_sender() {
    check(true, true);
}

#[test]
fn rdma_in_good_health() {
    check(false, false);
}

#[test]
fn rdma_with_timeouts_a_killed_sender_and_a_dying_queue_pair() {
    check(false, true);
}
