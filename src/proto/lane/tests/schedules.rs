//! Two ends of an RDMA lane on the simulated fabric, under seeded schedules.
//!
//! [`Control`], [`ReplayState`] and the rsocket streams are the real ones. A byte vector stands in for TCP, and [`Side`] calls
//! them in the order that the lane's driver and its RDMA link do.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::super::*;
use crate::proto::queue::fabric::{End, Pair, SharedHost};
use crate::proto::queue::{Machine, Peer};
use crate::proto::rsocket::{Config, Endian, Mode, SPARE_RECEIVES, Stream};

type Connection = Rc<RefCell<End<Stream<SharedHost>>>>;

impl ReliableStream for Connection {
    fn send(&self, data: &[&[u8]], skip: usize, limit: usize) -> usize {
        let [part] = data else { panic!("these tests write one buffer at a time") };
        self.borrow_mut().write_all_that_fits(&part[skip..][..limit.min(part.len() - skip)])
    }

    fn keep(&self, len: usize) {
        self.borrow_mut().stream.ring().keep(len);
    }

    fn recall(&self, len: usize) -> Vec<u8> {
        self.borrow_mut().stream.ring().recall(len)
    }

    fn unread(&self) -> usize {
        self.borrow().stream.unread()
    }

    fn take(&self, into: &mut [u8]) {
        into.copy_from_slice(&self.borrow_mut().read(into.len()));
    }

    fn discard(&self, len: usize) -> usize {
        self.borrow_mut().stream.consume(len)
    }

    fn send_report(&self, note: [u8; REPORT_LEN]) {
        self.borrow_mut().stream.send_to_mailbox(note);
    }

    fn reports(&self) -> (bool, Option<[u8; REPORT_LEN]>) {
        let end = self.borrow();
        (end.stream.mailbox().is_delivered(), end.stream.mailbox().latest())
    }
}

/// Makes a connection with the sizes that lanes use.
fn connect(mode: Mode) -> [Connection; 2] {
    let config = Config {
        mode,
        endian: Endian::HOST,
        send_depth: 96,
        credits: 384,
        send_buffer: 256 << 10,
        receive_buffer: 1 << 20,
        iomap_size: 0,
    };
    let depths = [config.send_depth, config.credits + SPARE_RECEIVES].map(usize::from);
    let [mut a, mut b] = [(); 2].map(|()| End::new(depths, |host| Stream::new(host, config)));
    a.stream.handle_hello(b.stream.hello());
    b.stream.handle_hello(a.stream.hello());
    let Pair { a, b, .. } = Pair::join(a, b);
    [a, b].map(|end| Rc::new(RefCell::new(end)))
}

/// How often the schedules reached the situations that they exist for.
#[derive(Debug, Default)]
struct Coverage {
    bytes_from_lanes: usize,
    resends: usize,
    replays: usize,
    later_rounds: usize,
    unanswered_endings: usize,
}

/// A program that sends `data` and keeps what it reads, with its end of the lane.
struct Side {
    control: Control,
    replay: ReplayState,
    connection: Connection,
    published: LaneStatus,
    /// This side's virtual clock.
    now: Instant,
    data: Vec<u8>,
    sent: usize,
    got: Vec<u8>,
    /// All that this side has written to TCP, and how much it has read of what the other side wrote there.
    tcp_out: Vec<u8>,
    tcp_read: usize,
}

impl Side {
    fn new(connection: Connection, first_cursor: u32, data: Vec<u8>) -> Self {
        let mut replay = ReplayState::starting_at(first_cursor);
        replay.begin(&connection).unwrap();
        Self {
            control: Control::new(Duration::from_secs(1)),
            replay,
            connection,
            published: LaneStatus::default(),
            now: Instant::now(),
            data,
            sent: 0,
            got: Vec::new(),
            tcp_out: Vec::new(),
            tcp_read: 0,
        }
    }

    fn is_connected(&self) -> bool {
        self.connection.borrow().stream.peer() == Peer::Open
    }

    fn publish(&mut self) {
        if std::mem::replace(&mut self.published, self.control.status()) != self.published {
            self.replay.publish(&self.connection, self.published);
        }
    }

    fn unread(&mut self) -> usize {
        if self.replay.align(&self.connection) { self.connection.unread() } else { 0 }
    }

    fn view(&mut self) -> View {
        let is_delivered = self.replay.is_delivered(&self.connection) && self.is_connected();
        self.replay.take_report(&self.connection).expect("an honest peer was refused");
        self.replay.replay(&self.connection);
        let has_unread = self.unread() > 0;
        self.replay.view(is_delivered, Health::Up, has_unread)
    }

    fn window(&self) -> SendWindow {
        SendWindow { acknowledged: self.replay.acknowledged(), has_room: self.replay.has_room() }
    }

    /// Runs the state machines until they are at rest.
    fn step(&mut self, coverage: &mut Coverage) {
        self.control.wake();
        self.control.reader.handle_read();
        loop {
            self.publish();
            let (view, window) = (self.view(), self.window());
            let Some(action) = self.control.poll(&view, window, self.now) else { return };
            let Control { sender, reader, .. } = &mut self.control;
            match action {
                Action::Publish | Action::WakeWriter => {}
                Action::Recall => {
                    let bytes = self.replay.recall(&self.connection);
                    coverage.resends += usize::from(!bytes.is_empty());
                    sender.handle_recalled(bytes.len());
                    self.tcp_out.extend(bytes);
                }
                Action::Resend { .. } => sender.handle_resent(),
                Action::CheckReader => {
                    let has_unconsumed = self.replay.has_unconsumed(&self.connection);
                    sender.handle_unconsumed(has_unconsumed, window.acknowledged, self.now);
                }
                Action::OfferGrant => reader.grant(),
                Action::Skip => self.replay.skip(),
                Action::CheckArrival => reader.handle_arrival(),
                // The link is kept all the same, since the schedule goes on cutting it.
                Action::End => return,
                action => panic!("{action:?} between honest ends whose link always comes back"),
            }
        }
    }

    fn write(&mut self, most: usize) {
        let (acknowledged, before) = (self.replay.acknowledged(), self.sent);
        if self.control.can_take() {
            self.control.sender.take(self.tcp_out.len() as u64, usize::MAX, acknowledged);
            self.publish();
        }
        let rest = &self.data[self.sent..];
        let part = &rest[..most.min(rest.len())];
        self.sent += match self.control.sender.sink() {
            Sink::Tcp => {
                self.tcp_out.extend(part);
                part.len()
            }
            Sink::Lane if self.replay.has_room() => self.replay.write(&self.connection, &[part], 0, most),
            Sink::Lane | Sink::Wait => 0,
        };
        let sender = &mut self.control.sender;
        if sender.sink() == Sink::Lane && sender.handle_written(self.sent - before) {
            sender.expect_reading(acknowledged, self.now);
        }
        assert!(self.replay.unacknowledged() <= WINDOW);
    }

    fn read(&mut self, tcp_in: &[u8], most: usize, coverage: &mut Coverage) {
        let tcp_end = match self.control.reader.source() {
            Source::Wait => return,
            Source::Tcp | Source::Granted => tcp_in.len(),
            Source::Lane { tcp_start } if tcp_start as usize > self.tcp_read => tcp_start as usize,
            Source::Lane { .. } => {
                let len = most.min(self.unread());
                if len > 0 {
                    self.got.extend(self.connection.borrow_mut().read(len));
                    self.replay.handle_consumed(&self.connection, len);
                    coverage.bytes_from_lanes += len;
                }
                return;
            }
        };
        let len = most.min(tcp_end - self.tcp_read);
        self.got.extend(&tcp_in[self.tcp_read..][..len]);
        self.tcp_read += len;
    }
}

struct World {
    sides: [Side; 2],
    /// The only connection whose packets still get through. A side may not have moved to it yet.
    live: [Connection; 2],
    mode: Mode,
}

impl World {
    fn new(rng: &mut Rng, most_bytes: usize) -> Self {
        let mode = if rng.u8(..4) == 0 { Mode::Message } else { Mode::Immediate };
        let live = connect(mode);
        // In half of the runs the cursors wrap.
        let first_cursor = if rng.bool() { 0 } else { u32::MAX - rng.u32(..most_bytes as u32 / 4) };
        let sides = live.clone().map(|connection| {
            let mut data = vec![0; rng.usize(most_bytes / 2..most_bytes)];
            rng.fill(&mut data);
            Side::new(connection, first_cursor, data)
        });
        Self { sides, live, mode }
    }

    fn read(&mut self, me: usize, most: usize, coverage: &mut Coverage) {
        let [side, other] = self.sides.get_disjoint_mut([me, 1 - me]).unwrap();
        side.read(&other.tcp_out, most, coverage);
    }

    fn deliver(&self, from: usize) -> bool {
        self.live[from].borrow_mut().deliver(&mut self.live[1 - from].borrow_mut())
    }

    /// A side whose connection has been cut first learns of that, and on a later call gets the new one.
    fn recover(&mut self, me: usize, coverage: &mut Coverage) {
        let side = &mut self.sides[me];
        if Rc::ptr_eq(&side.connection, &self.live[me]) {
            return;
        }
        if side.is_connected() {
            side.connection.borrow_mut().reap(usize::MAX);
            side.connection.borrow_mut().stream.handle_loss();
            return;
        }
        coverage.replays += usize::from(side.replay.unacknowledged() > 0);
        side.replay.take_report(&side.connection).unwrap();
        side.replay.resume(&side.connection, &self.live[me]).unwrap();
        side.connection = self.live[me].clone();
    }

    /// Lets the devices and the lanes run until nothing moves. The programs do nothing meanwhile.
    fn settle(&mut self, coverage: &mut Coverage) {
        let mut idle_turns = 0;
        for _ in 0..100_000 {
            idle_turns += 1;
            for me in 0..2 {
                self.recover(me, coverage);
                self.sides[me].step(coverage);
                let has_posted = self.live[me].borrow_mut().transmit(true);
                if has_posted | self.deliver(me) | self.live[me].borrow_mut().reap(usize::MAX) {
                    idle_turns = 0;
                }
            }
            if idle_turns == 3 {
                return;
            }
        }
        panic!("it never comes to rest");
    }

    /// Two ends whose first side has put `len` bytes on the lane, where they have arrived and lie unread.
    fn with_unread(len: usize) -> Self {
        let mut world = Self::new(&mut Rng::with_seed(0), 4 * WINDOW);
        world.settle(&mut Coverage::default());
        while world.sides[0].sent < len {
            world.sides[0].write(len - world.sides[0].sent);
            world.settle(&mut Coverage::default());
        }
        assert_eq!(world.sides[1].unread(), len);
        world
    }
}

fn run_schedule(seed: u64, coverage: &mut Coverage) {
    let rng = &mut Rng::with_seed(seed);
    let largest = 1 << rng.u32(4..19);
    let mut world = World::new(rng, (largest * 200).min(6 * WINDOW));
    // A sender that stops waiting for an answer resets a reader that has left for TCP, so a run has one or the other.
    let senders_give_up = rng.bool();
    for _ in 0..rng.usize(50..300) {
        // One side runs alone for a while, as when the other is stopped.
        let me = rng.usize(..2);
        for _ in 0..1 << rng.u32(0..7) {
            let side = &mut world.sides[me];
            match rng.u32(..4000) {
                0..700 => side.write(rng.usize(1..=largest)),
                700..1100 => world.read(me, rng.usize(1..=largest), coverage),
                1100..1700 => side.step(coverage),
                1700..2200 => _ = side.connection.borrow_mut().transmit(true),
                2200..2600 => _ = side.connection.borrow_mut().reap(rng.usize(1..20)),
                2600..3800 => _ = world.deliver(me),
                3800..3950 => world.recover(me, coverage),
                3950..3975 => {
                    // Time passes until the next deadline, unless a fallback would then give up and reset.
                    let is_waiting = side.control.sender.is_awaited() || side.control.reader.is_awaited();
                    side.now = side
                        .control
                        .deadline()
                        .filter(|_| !is_waiting)
                        .map_or(side.now, |at| at.max(side.now));
                }
                3975..3990 => side.control.sender.leave(),
                3990..3999 => world.live = connect(world.mode),
                _ if senders_give_up => {
                    side.control.sender.fall_back(side.now - Duration::from_secs(1));
                }
                _ => side.control.reader.fall_back(side.now),
            }
        }
    }
    let progress = |world: &World| world.sides.each_ref().map(|side| (side.sent, side.got.len()));
    loop {
        world.settle(coverage);
        let before = progress(&world);
        for me in 0..2 {
            world.sides[me].write(usize::MAX);
            world.read(me, usize::MAX, coverage);
        }
        if progress(&world) == before {
            break;
        }
    }
    for (side, other) in [(0, 1), (1, 0)].map(|(me, other)| (&world.sides[me], &world.sides[other])) {
        let (got, wanted) = (side.got.len(), other.data.len());
        assert!(other.data.starts_with(&side.got), "seed {seed}: wrong bytes");
        assert_eq!(got, wanted, "seed {seed}: the stream is stuck");
        coverage.later_rounds += usize::from(side.control.sender.status().round > 1);
        coverage.unanswered_endings += usize::from(side.control.sender.status().stage == Stage::Final);
    }
}

#[test]
fn every_byte_arrives_once_through_switches_and_cut_connections() {
    let mut coverage = Coverage::default();
    for seed in 0..500 {
        // The harness shows this only if the test fails.
        eprintln!("seed {seed}");
        run_schedule(seed, &mut coverage);
    }
    let Coverage { bytes_from_lanes, resends, replays, later_rounds, unanswered_endings } = coverage;
    assert!(bytes_from_lanes > 50 << 20 && unanswered_endings > 20, "{coverage:?}");
    assert!(resends > 200 && replays > 200 && later_rounds > 200, "{coverage:?}");
}

#[test]
fn a_sender_learns_whether_its_bytes_were_read() {
    let (mut world, coverage) = (World::with_unread(100), &mut Coverage::default());
    for (read, expected) in [(99, true), (1, false)] {
        world.read(1, read, coverage);
        let sender = &mut world.sides[0];
        assert_eq!(sender.replay.has_unconsumed(&sender.connection), None);
        world.settle(coverage);
        let sender = &mut world.sides[0];
        assert_eq!(sender.replay.has_unconsumed(&sender.connection), Some(expected));
    }
}

#[test]
fn a_status_is_not_delivered_before_the_bytes_that_a_cut_lost() {
    let (mut world, coverage) = (World::with_unread(WINDOW / 2), &mut Coverage::default());
    world.live = connect(world.mode);
    for me in [0, 0, 1, 1] {
        world.recover(me, coverage);
    }
    for _ in 0..10_000 {
        for me in 0..2 {
            world.live[me].borrow_mut().transmit(true);
            world.deliver(me);
        }
        for end in &world.live {
            end.borrow_mut().reap(usize::MAX);
        }
        if world.sides[0].view().is_delivered {
            assert_eq!(world.sides[1].unread(), WINDOW / 2);
            return;
        }
    }
    panic!("the status was never delivered");
}

#[test]
fn a_report_with_an_impossible_cursor_is_refused() {
    // How far the reported cursors are from where they began, and whether that can be.
    let cases = [(0, 100, true), (0, 101, false), (0, -1, false), (WINDOW, 0, true), (WINDOW + 1, 0, false)];
    for (written, consumed, is_possible) in cases {
        let mut world = World::with_unread(100);
        let first = world.sides[0].replay.acknowledged();
        let report = Report {
            status: world.sides[1].control.status(),
            written: first.wrapping_add(written as u32),
            consumed: first.wrapping_add_signed(consumed),
            ..Report::default()
        };
        world.live[1].send_report(report.to_bytes());
        world.live[1].borrow_mut().transmit(true);
        while world.deliver(1) {}
        world.live[0].borrow_mut().reap(usize::MAX);
        assert_eq!(world.sides[0].replay.take_report(&world.live[0]).is_ok(), is_possible, "{report:?}");
    }
}
