//! Two ends of a group between hosts, with several lanes, on the simulated fabric and under seeded schedules.
//!
//! [`Control`], [`Mux`] and the rsocket streams are the real ones. Byte vectors stand in for the anchors and for the control
//! connection, and [`Side`] calls them in the order that the lane's driver and its link do.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::super::mux::frame::{Frame, Update};
use super::super::mux::{Mux, News, Phase, Rail};
use super::super::status::Report;
use super::super::*;
use crate::proto::queue::Machine;
use crate::proto::queue::fabric::{End, Nic, Pair, SharedHost};
use crate::proto::rsocket::{Config, Endian, Mode, SPARE_RECEIVES, Stream};

const LANES: usize = 3;

struct Connection {
    end: RefCell<End<Stream<SharedHost>>>,
    written: Cell<u64>,
    mode: Mode,
}

impl Rail for Rc<Connection> {
    fn room(&self) -> usize {
        self.end.borrow().stream.window() as usize
    }

    fn is_writable(&self) -> bool {
        self.end.borrow().stream.is_writable()
    }

    fn write(&self, data: &[&[u8]]) -> usize {
        self.write_now(&data.concat(), false)
    }

    fn write_now(&self, data: &[u8], confirms: bool) -> usize {
        let mut end = self.end.borrow_mut();
        let taken = end.write_all_that_fits(data);
        self.written.set(self.written.get() + taken as u64);
        if confirms {
            end.stream.confirm(self.written.get());
        }
        taken
    }

    fn confirmed(&self) -> u64 {
        self.end.borrow().stream.confirmed()
    }

    fn read(&self, into: &mut [u8]) -> usize {
        let got = self.end.borrow_mut().read(into.len());
        into[..got.len()].copy_from_slice(&got);
        got.len()
    }
}

fn connect(mode: Mode, nic: Nic) -> [Rc<Connection>; 2] {
    let config = Config {
        mode,
        endian: Endian::HOST,
        send_depth: nic.queue_depth.min(96),
        credits: nic.queue_depth.min(384),
        send_buffer: 256 << 10,
        receive_buffer: 1 << 20,
        iomap_size: 0,
    };
    let depths = [config.send_depth, config.credits + SPARE_RECEIVES].map(usize::from);
    let [mut a, mut b] = [(); 2].map(|()| End::on(nic, depths, |host| Stream::new(host, config)));
    a.stream.handle_hello(b.stream.hello());
    b.stream.handle_hello(a.stream.hello());
    let Pair { a, b, .. } = Pair::join(a, b);
    [a, b].map(|end| Rc::new(Connection { end: RefCell::new(end), written: Cell::new(0), mode }))
}

/// How often the schedules reached the situations that they exist for.
#[derive(Debug, Default)]
struct Coverage {
    bytes_from_lanes: usize,
    resends: usize,
    /// Rounds that ended with bytes lost on a rail.
    failovers: usize,
    later_rounds: usize,
    unanswered_endings: usize,
}

/// One end of a connection, whose program sends `data` and keeps what it reads.
struct Lane {
    index: Option<usize>,
    control: Control,
    /// The group has said that something has changed. A lane that is not told does not look.
    has_news: bool,
    data: Vec<u8>,
    sent: usize,
    got: Vec<u8>,
    /// All that this end has written to TCP, and how much it has read of what the other end wrote there.
    tcp_out: Vec<u8>,
    tcp_read: usize,
}

struct Side {
    mux: Mux<Rc<Connection>, usize, Vec<u8>>,
    lanes: Vec<Lane>,
    /// The control connection's bytes that have left this side, and those that have reached it.
    in_flight: VecDeque<u8>,
    arrived: VecDeque<u8>,
    /// This side's virtual clock.
    now: Instant,
}

impl Side {
    fn finish_call(&mut self) {
        self.mux.flush();
        self.in_flight.extend(std::mem::take(self.mux.control_output()));
        self.mux.events.clear();
        for (lane, news) in std::mem::take(&mut self.mux.news) {
            self.lanes[lane].has_news |= news == News::Change;
        }
    }

    fn read_rail(&mut self) {
        if let Some(rail) = self.mux.rail() {
            rail.end.borrow_mut().reap(usize::MAX);
        }
        while self.mux.read_rail().expect("an honest peer was refused") {}
        self.finish_call();
    }

    fn read_control(&mut self) {
        self.arrived.make_contiguous();
        let read = |into: &mut [u8]| std::io::Read::read(&mut self.arrived, into).unwrap();
        self.mux.read_control(read).expect("an honest peer was refused");
        self.mux.handle_control_progress(self.in_flight.len() as u64);
        self.finish_call();
    }

    fn tick(&mut self) {
        self.mux.flush_all();
        let (sent, confirmed) = self.mux.rail_progress();
        if confirmed < sent {
            self.mux.ask_for_confirmation();
        }
        self.finish_call();
    }

    /// Runs a lane's state machines until they are at rest.
    fn step(&mut self, number: usize, coverage: &mut Coverage) {
        let lane = &mut self.lanes[number];
        lane.index = lane.index.or_else(|| self.mux.claim([80, number as u16], number));
        let Some(index) = lane.index.filter(|index| self.mux.is_claimed(*index)) else { return };
        self.read_rail();
        let (lane, mux) = (&mut self.lanes[number], &mut self.mux);
        lane.has_news = false;
        lane.control.wake();
        lane.control.reader.handle_read();
        loop {
            mux.publish(index, lane.control.status());
            let window =
                SendWindow { acknowledged: mux.acknowledged(index), has_room: mux.is_writable(index) };
            let Some(action) = lane.control.poll(&mux.view(index), window, self.now) else { break };
            let Control { sender, reader, .. } = &mut lane.control;
            match action {
                Action::Publish | Action::WakeWriter => {}
                Action::Recall => {
                    let bytes = mux.recall(index);
                    coverage.resends += usize::from(!bytes.is_empty());
                    coverage.failovers += usize::from(mux.cut(index) == Some(true));
                    sender.handle_recalled(bytes.len());
                    lane.tcp_out.extend(bytes);
                }
                Action::Resend { .. } => sender.handle_resent(),
                Action::CheckReader => {
                    sender.handle_unconsumed(mux.has_unconsumed(index), window.acknowledged, self.now)
                }
                Action::OfferGrant => reader.grant(),
                Action::Skip => mux.skip(index),
                Action::CheckArrival => reader.handle_arrival(),
                // The slot is kept all the same, since the schedule goes on using the lane.
                Action::End => break,
                action => panic!("{action:?} between honest ends whose control connection works"),
            }
        }
        self.finish_call();
    }

    fn write(&mut self, number: usize, most: usize) {
        let (lane, mux) = (&mut self.lanes[number], &mut self.mux);
        if let Some(index) = lane.index.filter(|_| lane.control.can_take()) {
            lane.control.sender.take(lane.tcp_out.len() as u64, usize::MAX, mux.acknowledged(index));
            mux.publish(index, lane.control.status());
        }
        let rest = &lane.data[lane.sent..];
        let part = &rest[..most.min(rest.len())];
        let sender = &mut lane.control.sender;
        match (sender.sink(), lane.index) {
            (Sink::Tcp, _) => {
                lane.tcp_out.extend(part);
                lane.sent += part.len();
            }
            (Sink::Lane, Some(index)) => {
                let was_writable = mux.is_writable(index);
                let sent = mux.write(index, &[&[0; 3], part], 3, usize::MAX);
                assert!(sent > 0 || !was_writable || part.is_empty(), "a writable lane took nothing");
                lane.sent += sent;
                if sender.handle_written(sent) {
                    sender.expect_reading(mux.acknowledged(index), self.now);
                }
            }
            _ => {}
        }
        self.finish_call();
    }

    fn read(&mut self, number: usize, tcp_in: &[u8], most: usize, coverage: &mut Coverage) {
        if self.lanes[number].control.reader.source() == Source::Granted {
            self.step(number, coverage);
        }
        let lane = &mut self.lanes[number];
        let tcp_end = match (lane.control.reader.source(), lane.index) {
            (Source::Lane { tcp_start }, _) if tcp_start as usize > lane.tcp_read => tcp_start as usize,
            (Source::Lane { .. }, Some(index)) => {
                let mut bytes = vec![0; most.min(self.mux.unread(index))];
                assert_eq!(self.mux.peek(index, &mut [&mut bytes], 0, true), bytes.len());
                self.mux.consume(index, bytes.len());
                coverage.bytes_from_lanes += bytes.len();
                lane.got.extend(bytes);
                lane.has_news |= lane.control.reader.is_finishing();
                return self.finish_call();
            }
            (Source::Tcp | Source::Granted, _) => tcp_in.len(),
            _ => return,
        };
        let len = most.min(tcp_end - lane.tcp_read);
        lane.got.extend(&tcp_in[lane.tcp_read..][..len]);
        lane.tcp_read += len;
    }
}

struct World {
    sides: [Side; 2],
    /// The only rail whose packets still get through. A side may not have moved to it yet.
    live: [Rc<Connection>; 2],
    nic: Nic,
}

impl World {
    fn new(rng: &mut Rng, most_bytes: usize, mode: Mode, nic: Nic) -> Self {
        let live = connect(mode, nic);
        let sides = [0, 1].map(|me| {
            let mut mux = Mux::new(me == 0, Vec::new());
            mux.attach(live[me].clone());
            let lane = |number| {
                let mut data = vec![0; rng.usize(most_bytes / 2..most_bytes)];
                rng.fill(&mut data);
                let index = (me == 0).then(|| mux.offer([80, number as u16], number).unwrap());
                let control = Control::new(Duration::from_secs(1));
                Lane {
                    index,
                    control,
                    has_news: true,
                    data,
                    sent: 0,
                    got: Vec::new(),
                    tcp_out: Vec::new(),
                    tcp_read: 0,
                }
            };
            let lanes = (0..LANES).map(lane).collect();
            Side { mux, lanes, in_flight: VecDeque::new(), arrived: VecDeque::new(), now: Instant::now() }
        });
        Self { sides, live, nic }
    }

    fn read(&mut self, me: usize, lane: usize, most: usize, coverage: &mut Coverage) {
        let [side, other] = self.sides.get_disjoint_mut([me, 1 - me]).unwrap();
        side.read(lane, &other.lanes[lane].tcp_out, most, coverage);
    }

    fn deliver(&self, from: usize) -> bool {
        self.live[from].end.borrow_mut().deliver(&mut self.live[1 - from].end.borrow_mut())
    }

    fn deliver_control(&mut self, from: usize, most: usize) -> bool {
        let [side, other] = self.sides.get_disjoint_mut([from, 1 - from]).unwrap();
        let len = most.min(side.in_flight.len());
        other.arrived.extend(side.in_flight.drain(..len));
        len > 0
    }

    fn cut(&mut self) {
        self.live = connect(self.live[0].mode, self.nic);
    }

    /// A side whose rail has been cut first learns of that. It gets the new one once both have given the old one up.
    fn recover(&mut self, me: usize) {
        let is_current =
            |side: usize| self.sides[side].mux.rail().map(|rail| Rc::ptr_eq(rail, &self.live[side]));
        let (own, other, side) = (is_current(me), is_current(1 - me), &mut self.sides[me]);
        match (own, other) {
            (Some(false), _) => {
                side.read_rail();
                side.mux.detach();
            }
            (None, None | Some(true)) => side.mux.attach(self.live[me].clone()),
            _ => {}
        }
        side.finish_call();
    }

    /// Lets the devices and the lanes run until nothing moves. The programs do nothing meanwhile.
    fn settle(&mut self, coverage: &mut Coverage) {
        let mut idle_turns = 0;
        for _ in 0..100_000 {
            idle_turns += 1;
            for me in 0..2 {
                self.recover(me);
                self.sides[me].read_rail();
                self.sides[me].read_control();
                for lane in 0..LANES {
                    if self.sides[me].lanes[lane].has_news {
                        self.sides[me].step(lane, coverage);
                    }
                }
                if idle_turns == 3 {
                    self.sides[me].tick();
                }
                let has_posted = self.live[me].end.borrow_mut().transmit(true);
                if has_posted
                    | self.deliver(me)
                    | self.deliver_control(me, usize::MAX)
                    | self.live[me].end.borrow().has_completions()
                {
                    idle_turns = 0;
                }
            }
            if idle_turns == 6 {
                return;
            }
        }
        panic!("it never comes to rest");
    }

    /// Two ends whose first side has put `len` bytes on its first lane, where they have arrived and lie unread.
    fn with_unread(len: usize) -> Self {
        let mut world = Self::new(&mut Rng::with_seed(0), 4 * WINDOW, Mode::Immediate, Nic::ROOMY);
        world.settle(&mut Coverage::default());
        world.write_all(0, len);
        assert_eq!(world.sides[1].mux.unread(0), len);
        world
    }

    fn write_all(&mut self, lane: usize, len: usize) {
        let end = self.sides[0].lanes[lane].sent + len;
        while self.sides[0].lanes[lane].sent < end {
            let before = self.sides[0].lanes[lane].sent;
            self.sides[0].write(lane, end - before);
            self.settle(&mut Coverage::default());
            assert!(self.sides[0].lanes[lane].sent > before, "the lane is stuck");
        }
    }
}

fn run_schedule(seed: u64, coverage: &mut Coverage) {
    let rng = &mut Rng::with_seed(seed);
    let largest = 1 << rng.u32(4..19);
    let mode = if rng.u8(..4) == 0 { Mode::Message } else { Mode::Immediate };
    let nic = if rng.bool() { Nic::ROOMY } else { Nic::TIGHT };
    let mut world = World::new(rng, (largest * 200).min(3 * WINDOW), mode, nic);
    world.settle(coverage);
    // A sender that stops waiting for an answer resets a reader that has left for TCP, so a run has one or the other.
    let senders_give_up = rng.bool();
    for _ in 0..rng.usize(50..400) {
        // One side runs alone for a while, as when the other is stopped.
        let me = rng.usize(..2);
        for _ in 0..1 << rng.u32(0..7) {
            let (side, lane) = (&mut world.sides[me], rng.usize(..LANES));
            let control = &mut side.lanes[lane].control;
            match rng.u32(..4000) {
                0..600 => side.write(lane, rng.usize(1..=largest)),
                600..1000 => world.read(me, lane, rng.usize(1..=largest), coverage),
                1000..1400 => side.step(lane, coverage),
                1400..1600 => side.read_rail(),
                1600..1800 => side.read_control(),
                1800..1850 => side.tick(),
                1850..2300 => _ = world.live[me].end.borrow_mut().transmit(true),
                2300..3600 => _ = world.deliver(me),
                3600..3800 => _ = world.deliver_control(me, rng.usize(..200)),
                3800..3950 => world.recover(me),
                3950..3975 => {
                    // Time passes until the next deadline, unless a fallback would then give up and reset.
                    let deadline = control.deadline();
                    let is_waiting = side
                        .lanes
                        .iter()
                        .any(|lane| lane.control.sender.is_awaited() || lane.control.reader.is_awaited());
                    side.now = deadline.filter(|_| !is_waiting).map_or(side.now, |at| at.max(side.now));
                }
                3975..3994 => control.sender.leave(),
                3994..3998 => world.cut(),
                _ if senders_give_up => control.sender.fall_back(side.now - Duration::from_secs(1)),
                _ => control.reader.fall_back(side.now),
            }
            // The driver steps after each request of its own.
            world.sides[me].lanes[lane].has_news = true;
        }
    }
    let progress = |world: &World| -> Vec<_> {
        world.sides.iter().flat_map(|side| &side.lanes).map(|lane| (lane.sent, lane.got.len())).collect()
    };
    loop {
        world.settle(coverage);
        let before = progress(&world);
        for (me, lane) in (0..2 * LANES).map(|number| (number % 2, number / 2)) {
            world.sides[me].write(lane, usize::MAX);
            world.read(me, lane, usize::MAX, coverage);
        }
        if progress(&world) == before {
            break;
        }
    }
    for (me, number) in (0..2 * LANES).map(|number| (number % 2, number / 2)) {
        let (lane, other) = (&world.sides[me].lanes[number], &world.sides[1 - me].lanes[number]);
        assert!(other.data.starts_with(&lane.got), "seed {seed}: wrong bytes");
        assert_eq!(lane.got.len(), other.data.len(), "seed {seed}: the stream is stuck");
        coverage.later_rounds += usize::from(lane.control.sender.status().round > 1);
        coverage.unanswered_endings += usize::from(lane.control.sender.status().stage == Stage::Final);
    }
}

#[test]
fn every_byte_arrives_once_through_switches_and_cut_rails() {
    let mut coverage = Coverage::default();
    for seed in 0..400 {
        // The harness shows this only if the test fails.
        eprintln!("seed {seed}");
        run_schedule(seed, &mut coverage);
    }
    let Coverage { bytes_from_lanes, resends, failovers, later_rounds, unanswered_endings } = coverage;
    assert!(bytes_from_lanes > 50 << 20 && unanswered_endings > 10, "{coverage:?}");
    assert!(resends > 200 && failovers > 200 && later_rounds > 200, "{coverage:?}");
}

#[test]
fn a_lane_that_is_not_read_holds_up_no_other_and_registers_nothing() {
    let mut world = World::with_unread(WINDOW);
    world.write_all(1, WINDOW);
    assert!(!world.sides[0].mux.is_writable(0));
    let registrations =
        |world: &World| world.live.each_ref().map(|rail| rail.end.borrow().host.borrow().registrations);
    let before = registrations(&world);
    world.write_all(2, WINDOW);
    assert_eq!((world.sides[1].mux.unread(2), registrations(&world)), (WINDOW, before));
}

#[test]
fn a_sender_learns_whether_its_bytes_were_read() {
    let (mut world, coverage) = (World::with_unread(100), &mut Coverage::default());
    for (read, expected) in [(99, true), (1, false)] {
        world.read(1, 0, read, coverage);
        assert_eq!(world.sides[0].mux.has_unconsumed(0), None);
        world.settle(coverage);
        assert_eq!(world.sides[0].mux.has_unconsumed(0), Some(expected));
    }
}

#[test]
fn a_will_tells_a_whole_stream_from_one_that_lost_bytes() {
    let (mut world, coverage) = (World::with_unread(100), &mut Coverage::default());
    world.sides[1].write(0, 50);
    world.write_all(1, 100);
    let early_copy = world.sides[0].mux.will().clone();
    world.sides[0].lanes[2].control.sender.fall_back(world.sides[0].now);
    world.write_all(0, 1);
    // Neither this read nor this write is heard of before the kill.
    world.read(0, 0, 20, coverage);
    world.sides[0].write(1, 10);
    let [killed, survivor] = &mut world.sides;
    survivor.mux.handle_will(killed.mux.will());
    survivor.mux.enter(Phase::Gone);
    assert_eq!([0, 1].map(|index| survivor.mux.view(index).health), [Health::Deserted, Health::Broken]);
    assert_eq!(survivor.mux.recall(0).len(), 30);

    let mut world = World::with_unread(100);
    world.write_all(0, 1);
    world.sides[1].mux.handle_will(&early_copy);
    world.sides[1].mux.enter(Phase::Gone);
    assert_eq!(world.sides[1].mux.view(0).health, Health::Broken);
}

#[test]
fn slots_are_free_once_the_peer_knows_that_they_were_left() {
    let mut world = World::with_unread(100);
    let withdrawn = world.sides[0].mux.offer([80, 9], 0).unwrap();
    world.settle(&mut Coverage::default());
    assert!(world.sides[1].mux.has_offer([80, 9]));
    world.sides[0].mux.leave(withdrawn);
    for side in &mut world.sides {
        side.lanes.iter_mut().filter_map(|lane| lane.index.take()).for_each(|index| side.mux.leave(index));
    }
    world.settle(&mut Coverage::default());
    assert!(world.sides.iter().all(|side| side.mux.is_empty() && side.mux.offer_count() == 0));
    assert!(world.sides.iter_mut().all(|side| super::super::mux::will::parse(side.mux.will()).count() == 0));
}

#[test]
fn an_impossible_cursor_breaks_only_its_own_lane() {
    for (consumed, is_possible) in [(100, true), (101, false)] {
        let mut world = World::with_unread(100);
        let report = Report { status: world.sides[1].lanes[0].control.status(), written: 0, consumed };
        let mut bytes = Vec::new();
        Frame::Update { id: 1, update: Update { sequence: 1000, report, ..Update::default() } }
            .encode(&mut bytes);
        world.sides[0].arrived.extend(bytes);
        world.sides[0].read_control();
        assert_eq!(
            [0, 1].map(|index| world.sides[0].mux.view(index).health == Health::Up),
            [is_possible, true]
        );
    }
}
