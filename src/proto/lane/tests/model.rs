//! Every history of one direction of a lane, on either kind of link, with the real [`Control`] at both ends.
//!
//! No process is ever made to run, so a stopped peer is among the histories. The clock stands still, and instead any
//! timer that is set may expire at any moment.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use stateright::{Checker, Model, Property};

use super::super::*;

const BYTES: u8 = 2;
const SENDER: usize = 0;
const READER: usize = 1;
/// Places in [`Control::timers`]: those of the direction under test at each end, and the two that time a fallback.
const SENDER_TIMERS: std::ops::Range<usize> = 0..4;
const READER_TIMERS: std::ops::Range<usize> = 4..6;
const FALLBACK_TIMERS: [usize; 2] = [3, 5];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Packet {
    Data,
    /// With the cursor of the direction under test.
    Status(LaneStatus, usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Ending {
    Open,
    Fin,
    Reset,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Process {
    control: Control,
    published: LaneStatus,
    /// It has dropped the link. A reader then reads TCP without rsock.
    is_done: bool,
    outgoing: VecDeque<Packet>,
    /// What has been delivered to it.
    peer: LaneStatus,
    peer_cursor: usize,
    health: Health,
    has_path: bool,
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
    /// The rail drops the lane's bytes. Statuses still arrive, by the control connection.
    is_rail_cut: bool,
    has_lost_bytes: bool,
    is_killed: bool,
    is_refilled: bool,
    /// Something happened that excuses a reset.
    has_fault: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    Step(usize),
    Deliver(usize),
    /// The side, and the index of its timer.
    Expire(usize, usize),
    NoticeCut(usize),
    Write,
    Take,
    FindFull,
    Leave,
    SenderFallsBack,
    Close,
    Shut,
    Kill,
    Grant,
    Read,
    ReaderPauses,
    ReaderFallsBack,
    Cut,
    CutRail,
    NoticeRail(usize),
    MendRail,
}

struct Lane {
    is_shared: bool,
    with_faults: bool,
    /// The rail may fail and come back, which excuses nothing.
    with_failovers: bool,
    rounds: u16,
    /// The sender's timers on its reader's progress are set. All that they can bring about is [`Event::Leave`].
    watches_progress: bool,
    now: Instant,
}

impl Lane {
    fn view(&self, world: &World, side: usize) -> View {
        let end = &world.ends[side];
        let written = if side == READER { end.peer_cursor.max(world.arrived) } else { 0 };
        View {
            is_delivered: end.outgoing.is_empty() && !(side == SENDER && world.has_lost_bytes),
            peer: end.peer,
            health: end.health,
            has_path: end.has_path,
            has_pending: written > world.consumed,
            has_unread: side == READER && world.arrived > world.consumed,
            is_immediate: self.is_shared,
        }
    }

    fn window(&self, world: &World) -> SendWindow {
        let acknowledged = if self.is_shared { world.consumed } else { world.ends[SENDER].peer_cursor };
        SendWindow { acknowledged: acknowledged as u32, has_room: acknowledged == world.lane.len() }
    }

    fn deliver(&self, world: &mut World, from: usize) -> Option<()> {
        match world.ends[from].outgoing.pop_front()? {
            Packet::Data if world.is_rail_cut => world.has_lost_bytes = true,
            Packet::Data => world.arrived += 1,
            Packet::Status(status, cursor) => {
                world.has_lost_bytes &= from == READER || status.sending.is_on_lane();
                (world.ends[1 - from].peer, world.ends[1 - from].peer_cursor) = (status, cursor)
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
        let status = world.ends[side].control.status();
        if !world.ends[side].is_done && std::mem::replace(&mut world.ends[side].published, status) != status {
            let cursor = if side == SENDER { world.lane.len() } else { world.consumed };
            self.post(world, side, Packet::Status(status, cursor));
            if self.is_shared && side == SENDER && status.sending.stage == Stage::Leaving {
                world.ends[SENDER].peer.reading.is_open = false;
            }
        }
    }

    /// Polls until the machines ask for something that has an effect, and carries that out.
    fn step(&self, world: &mut World, side: usize) {
        let (view, window) = (self.view(world, side), self.window(world));
        let end = &mut world.ends[side];
        let control = &mut end.control;
        match control.poll(&view, window, self.now) {
            None | Some(Action::Publish | Action::WakeWriter) => {}
            Some(Action::Recall) => {
                world.owed = world.lane[window.acknowledged as usize..].iter().copied().collect();
                control.sender.handle_recalled(world.owed.len());
            }
            Some(Action::Resend { .. }) => match world.owed.pop_front() {
                Some(byte) => world.tcp.push(byte),
                None => control.sender.handle_resent(),
            },
            Some(Action::CheckReader) => {
                let has_unconsumed = world.consumed < world.lane.len();
                control.sender.handle_unconsumed(Some(has_unconsumed), window.acknowledged, self.now);
            }
            Some(Action::SendFin) => {
                control.sender.handle_fin_sent();
                if world.ending == Ending::Open {
                    world.ending = Ending::Fin;
                }
            }
            Some(Action::OfferGrant) => control.reader.grant(),
            Some(Action::Skip) => {
                let written = end.peer_cursor.max(world.arrived);
                control.reader.handle_skipped(written - world.consumed);
                (world.consumed, world.arrived) = (written, written);
            }
            Some(Action::CheckArrival) => {
                if control.reader.expected_resend().is_some_and(|(_, end)| world.tcp.len() as u64 >= end) {
                    control.reader.handle_arrival();
                }
            }
            Some(Action::End) => end.is_done = true,
            Some(Action::Refill { tcp_start })
                if view.health == Health::Deserted && world.ending == Ending::Fin =>
            {
                let at = tcp_start as usize;
                world.tcp.splice(at..at, world.lane[world.consumed..].iter().copied());
                (end.is_done, world.is_refilled) = (true, true);
            }
            // A real reset also discards what the kernel holds, which `read` allows for.
            Some(Action::Reset | Action::Refill { .. }) => {
                (end.is_done, world.ending) = (true, Ending::Reset)
            }
            Some(action @ (Action::CheckKilledPeer | Action::GiveUpOnPeer)) => {
                panic!("{action:?}, though the reader has joined and is never killed")
            }
        }
        control.wake();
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
            let mut control = world.ends[READER].control;
            control.poll(&self.view(world, READER), SendWindow::default(), self.now).is_none()
        };
        let reader = &mut world.ends[READER];
        let source = if reader.is_done { Source::Tcp } else { reader.control.reader.source() };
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
            // No status explains this end of the stream. Over RDMA the reader waits for the sender's will.
            _ if self.is_shared => reader.health = Health::Deserted,
            _ => return None,
        }
        Some(())
    }

    fn apply(&self, world: &mut World, event: Event) -> Option<()> {
        let require = |condition: bool| condition.then_some(());
        let window = self.window(world);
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
            Event::Expire(side, index) => {
                let end = &mut world.ends[side];
                // Between healthy processes, a fallback is answered in time.
                let is_fault = FALLBACK_TIMERS.contains(&index);
                require(!end.is_done && (self.with_faults || !is_fault))?;
                end.control.timers().nth(index).filter(|timer| timer.is_set())?.set(self.now);
                world.has_fault |= is_fault;
                self.step(world, side);
            }
            Event::NoticeCut(side) => {
                require(world.is_cut || world.ends[1 - side].is_done)?;
                // A will has the killed sender's last status and cursor.
                let has_will = world.is_killed && !world.is_cut && side == READER;
                let status = world.ends[SENDER].published;
                if has_will {
                    (world.ends[READER].peer, world.ends[READER].peer_cursor) = (status, world.lane.len());
                }
                let is_whole =
                    has_will && (world.arrived == world.lane.len() || !status.sending.is_on_lane());
                world.ends[side].health =
                    if self.is_shared || is_whole { Health::Deserted } else { Health::Broken };
            }
            Event::Write => {
                require(is_sending && world.sent < BYTES)?;
                match sender.control.sender.sink() {
                    Sink::Wait => return None,
                    Sink::Tcp => world.tcp.push(world.sent),
                    Sink::Lane => {
                        if self.watches_progress && sender.control.sender.handle_written(1) {
                            sender.control.sender.expect_reading(window.acknowledged, self.now);
                        }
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
                require(is_sending && !sender.is_done && sender.control.can_take())?;
                sender.control.sender.take(world.tcp.len() as u64, usize::MAX, window.acknowledged);
                self.publish(world, SENDER);
            }
            Event::FindFull => {
                require(self.watches_progress)?;
                require(!sender.is_done && sender.control.sender.sink() == Sink::Lane && !window.has_room)?;
                sender.control.sender.handle_full(window.acknowledged, self.now);
            }
            Event::Leave => {
                require(!sender.is_done)?;
                sender.control.sender.leave();
                self.publish(world, SENDER);
            }
            Event::SenderFallsBack | Event::Close => {
                require(is_sending && (event == Event::Close || !sender.is_done))?;
                sender.control.fall_back(false, self.now);
                world.is_closing = event == Event::Close;
                if world.is_closing {
                    sender.control.sender.handle_shutdown();
                }
                self.publish(world, SENDER);
            }
            Event::Shut => {
                require(world.is_closing && world.ending == Ending::Open && sender.is_done)?;
                world.ending = Ending::Fin;
            }
            Event::Kill => {
                require(self.with_faults && !sender.is_done && world.ending == Ending::Open)?;
                // A reader goes on unanswered only after a second in which the sender has not run. A sender that is killed
                // before it has run again may lose its last write, which docs/limitations.md lists.
                let is_unanswered = reader.is_done || reader.control.reader.source() == Source::Tcp;
                require(self.is_shared || !is_unanswered || sender.control.sender.sink() == Sink::Tcp)?;
                // SO_LINGER is armed while a resend is owed.
                let is_armed = sender.control.sender.is_resending();
                world.ending = if is_armed { Ending::Reset } else { Ending::Fin };
                (sender.is_done, world.is_killed, reader.has_path) = (true, !self.is_shared, self.is_shared);
                // A kill at any other moment loses nothing that had arrived.
                let has_unread = world.consumed < world.lane.len();
                world.has_fault |= is_armed
                    || world.arrived < world.lane.len()
                    || (!self.is_shared && has_unread && reader.control.is_leaving());
            }
            Event::Grant => {
                let round = reader.control.reader.status().round;
                require(!reader.is_done && round < self.rounds)?;
                reader.control.reader.handle_read();
                self.step(world, READER);
                require(world.ends[READER].control.reader.status().round > round)?;
            }
            Event::Read => {
                require(world.seen == Ending::Open)?;
                self.read(world)?;
            }
            Event::ReaderPauses => {
                require(!reader.is_done && reader.control.reader.is_round_open())?;
                reader.control.reader.pause();
                self.publish(world, READER);
            }
            Event::ReaderFallsBack => {
                require(!reader.is_done && !reader.control.sender.status().is_last_round)?;
                reader.control.fall_back(true, self.now);
                self.publish(world, READER);
            }
            Event::Cut => {
                require(self.with_faults && !self.is_shared)?;
                (world.is_cut, world.has_fault) = (true, true);
            }
            Event::CutRail => {
                require(self.with_failovers && sender.has_path && reader.has_path)?;
                world.is_rail_cut = true;
            }
            Event::NoticeRail(side) => {
                require(world.is_rail_cut)?;
                world.ends[side].has_path = false;
            }
            // A lane gets the next rail only once its round has ended.
            Event::MendRail => {
                let is_over =
                    !sender.published.sending.is_on_lane() && !sender.outgoing.contains(&Packet::Data);
                require(is_over && !sender.has_path && !reader.has_path && world.is_rail_cut)?;
                (world.is_rail_cut, sender.has_path, reader.has_path) = (false, true, true);
            }
        }
        Some(())
    }

    fn is_stuck(&self, world: &World) -> bool {
        use Event::*;
        // Only what the two programs and their threads are sure to do.
        let events = [
            Step(0),
            Step(1),
            Deliver(0),
            Deliver(1),
            NoticeCut(0),
            NoticeCut(1),
            NoticeRail(0),
            NoticeRail(1),
            Read,
        ];
        let mut due = events.into_iter().chain([Write, Shut]).chain((world.sent == BYTES).then_some(Close));
        world.seen == Ending::Open && due.all(|event| self.next_state(world, event).is_none())
    }
}

impl Model for Lane {
    type State = World;
    type Action = Event;

    fn init_states(&self) -> Vec<World> {
        let control = Control::new(Duration::from_secs(1));
        let end = Process {
            control,
            published: control.status(),
            is_done: false,
            outgoing: VecDeque::new(),
            peer: control.status(),
            peer_cursor: 0,
            health: Health::Up,
            has_path: true,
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
            is_rail_cut: false,
            has_lost_bytes: false,
            is_killed: false,
            is_refilled: false,
            has_fault: false,
        }]
    }

    fn actions(&self, world: &World, events: &mut Vec<Event>) {
        use Event::*;
        if world.seen == Ending::Open {
            events.extend([0, 1].into_iter().flat_map(|side| [Step(side), Deliver(side), NoticeCut(side)]));
            events.extend(SENDER_TIMERS.map(|index| Expire(SENDER, index)));
            events.extend(READER_TIMERS.map(|index| Expire(READER, index)));
            events.extend([Write, Take, FindFull, Leave, SenderFallsBack, Close, Shut, Kill]);
            events.extend([
                Grant,
                Read,
                ReaderPauses,
                ReaderFallsBack,
                Cut,
                CutRail,
                NoticeRail(0),
                NoticeRail(1),
                MendRail,
            ]);
        }
    }

    fn next_state(&self, world: &World, event: Event) -> Option<World> {
        let mut next = world.clone();
        self.apply(&mut next, event)?;
        // What an end knew when it dropped its link no longer matters, and would only multiply the states.
        for end in next.ends.iter_mut().filter(|end| end.is_done) {
            end.control = Control::new(Duration::ZERO);
        }
        (next != *world).then_some(next)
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
                world.ends[SENDER].control.sender.status().round == model.rounds
                    && world.lane.len() == 2
                    && world.got.len() == 2
            }),
            Property::<Self>::sometimes("fallbacks cross with bytes unread", |_, world| {
                world.ends.iter().all(|end| end.control.is_leaving()) && !world.owed.is_empty()
            }),
        ];
        if self.with_failovers {
            properties.push(Property::<Self>::sometimes(
                "a stream that lost bytes on its rail returns to the next",
                |_, world| world.has_lost_bytes && world.ends[SENDER].control.sender.status().round == 2,
            ));
        }
        if self.with_faults && self.is_shared {
            properties.push(Property::<Self>::sometimes(
                "a reader that falls back gets a killed sender's bytes",
                |_, world| world.is_refilled && world.seen == Ending::Fin,
            ));
        }
        if self.with_faults && !self.is_shared {
            properties.push(Property::<Self>::sometimes(
                "a killed sender's stream ends in good order",
                |_, world| world.is_killed && world.seen == Ending::Fin && world.consumed > 0,
            ));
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
    check_with(is_shared, with_faults, false);
}

fn check_with(is_shared: bool, with_faults: bool, with_failovers: bool) {
    // A second round would multiply the largest model's states by twenty, and the timers on progress by two.
    let is_largest = with_faults && !is_shared;
    let (rounds, watches_progress) = (if is_largest { 1 } else { 2 }, !is_largest && !with_failovers);
    let checker =
        Lane { is_shared, with_faults, with_failovers, rounds, watches_progress, now: Instant::now() }
            .checker()
            .spawn_bfs()
            .join();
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
#[ignore = "it takes a minute, and `scripts/test --full` runs it"]
fn rdma_with_timeouts_a_killed_sender_and_a_dying_queue_pair() {
    check(false, true);
}

#[test]
#[ignore = "it takes a minute, and `scripts/test --full` runs it"]
fn rdma_whose_rail_fails_and_comes_back() {
    check_with(false, false, true);
}
