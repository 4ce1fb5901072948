//! Two ends of a lane on a virtual clock. Each test pins one time limit, from both sides of it.
//!
//! The two [`Control`]s are the real ones. The link passes each status on at once unless it is cut, and counts bytes
//! without carrying any.

use std::time::{Duration, Instant};

use super::super::*;

const STALL_LIMIT: Duration = Duration::from_millis(100);
const SENDER: usize = 0;
const READER: usize = 1;

fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

struct Pair {
    ends: [Control; 2],
    /// The status of each end, as the other has received it.
    delivered: [LaneStatus; 2],
    is_running: [bool; 2],
    has_ended: [bool; 2],
    health: Health,
    is_cut: bool,
    is_tcp_full: bool,
    written: u32,
    consumed: u32,
    start: Instant,
    now: Instant,
    /// Each action but for `Publish`, with its end and its time.
    log: Vec<(usize, Action, Duration)>,
}

impl Pair {
    fn linked() -> Self {
        let now = Instant::now();
        let mut control = Control::new(STALL_LIMIT);
        control.handle_link(true, now);
        Self {
            ends: [control; 2],
            delivered: [LaneStatus::default(); 2],
            is_running: [true; 2],
            has_ended: [false; 2],
            health: Health::Up,
            is_cut: false,
            is_tcp_full: false,
            written: 0,
            consumed: 0,
            start: now,
            now,
            log: Vec::new(),
        }
    }

    /// A pair whose sender has put `len` bytes on the lane.
    fn with_unread(len: u32) -> Self {
        let mut pair = Self::linked();
        pair.ends[READER].reader.handle_interest();
        pair.settle();
        assert!(pair.ends[SENDER].can_take());
        pair.ends[SENDER].sender.take(0, usize::MAX, 0);
        pair.write(len);
        pair.log.clear();
        pair
    }

    fn write(&mut self, len: u32) {
        self.written += len;
        if self.ends[SENDER].sender.handle_written(len as usize) {
            self.ends[SENDER].sender.expect_reading(self.consumed, self.now);
        }
        self.settle();
    }

    /// Polls one end once. False if it was at rest.
    fn poll(&mut self, side: usize) -> bool {
        let control = &mut self.ends[side];
        let is_delivered = !self.is_cut || self.delivered[side] == control.status();
        let has_news = is_delivered
            && std::mem::replace(&mut self.delivered[side], control.status()) != control.status();
        let has_unread = side == READER && self.consumed < self.written;
        let view = View {
            is_delivered,
            peer: self.delivered[1 - side],
            health: self.health,
            has_path: true,
            has_pending: has_unread,
            has_unread,
            is_immediate: false,
        };
        let unconsumed = self.written - self.consumed;
        let window = SendWindow { acknowledged: self.consumed, has_room: unconsumed < WINDOW as u32 };
        let Some(action) = control.poll(&view, window, self.now) else { return has_news };
        match action {
            Action::Publish => return true,
            Action::Recall => control.sender.handle_recalled(unconsumed as usize),
            Action::Resend { .. } if !self.is_tcp_full => control.sender.handle_resent(),
            Action::CheckKilledPeer => control.sender.handle_no_fin(false, self.now),
            Action::CheckReader => {
                control.sender.handle_unconsumed(Some(unconsumed > 0), self.consumed, self.now)
            }
            Action::SendFin => control.sender.handle_fin_sent(),
            Action::OfferGrant => control.reader.grant(),
            Action::Skip => self.consumed = self.written,
            Action::GiveUpOnPeer => control.fall_back(true, self.now),
            Action::End | Action::Reset | Action::Refill { .. } => self.has_ended[side] = true,
            Action::Resend { .. } | Action::WakeWriter | Action::CheckArrival => {}
        }
        self.log.push((side, action, self.now - self.start));
        true
    }

    fn is_live(&self, side: usize) -> bool {
        self.is_running[side] && !self.has_ended[side]
    }

    fn settle(&mut self) {
        while [SENDER, READER].into_iter().any(|side| self.is_live(side) && self.poll(side)) {}
    }

    /// Lets time pass. The ends are polled only at the deadlines that they ask for, as the progress thread does.
    fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        loop {
            self.settle();
            let deadlines =
                [SENDER, READER].map(|side| self.ends[side].deadline().filter(|_| self.is_live(side)));
            match deadlines.into_iter().flatten().min().filter(|deadline| *deadline <= end) {
                Some(deadline) => {
                    assert!(deadline > self.now, "a timer that has expired is still set");
                    self.now = deadline;
                }
                None => break,
            }
        }
        self.now = end;
    }

    /// When an end first asked for this action.
    fn time_of(&self, side: usize, action: Action) -> Option<Duration> {
        self.log.iter().find(|entry| (entry.0, entry.1) == (side, action)).map(|entry| entry.2)
    }
}

#[test]
fn bytes_that_lie_unread_for_two_seconds_return_to_tcp() {
    let mut pair = Pair::with_unread(100);
    pair.run_for(millis(60_000));
    assert_eq!(pair.time_of(SENDER, Action::Recall), Some(millis(2000)));
    assert_eq!(pair.ends[READER].reader.source(), Source::Tcp);
    // The next round waits until the program has really read.
    assert!(!pair.ends[SENDER].can_take());
    pair.ends[READER].reader.handle_read();
    pair.ends[READER].wake();
    pair.settle();
    assert!(pair.ends[SENDER].can_take());
}

#[test]
fn a_slow_reader_keeps_its_lane_and_an_idle_lane_has_no_timer() {
    let mut pair = Pair::with_unread(10);
    while pair.consumed < pair.written {
        pair.consumed += 1;
        pair.run_for(millis(1900));
    }
    pair.run_for(millis(2000));
    assert_eq!((pair.time_of(SENDER, Action::Recall), pair.ends[SENDER].sender.sink()), (None, Sink::Lane));
    assert_eq!(pair.ends.each_mut().map(Control::deadline), [None, None]);
    // So the next write must go through the machine, which then sets the timer again.
    assert!(!pair.ends[SENDER].sender.is_steady());
    pair.write(1);
    assert!(pair.ends[SENDER].sender.is_steady());
}

#[test]
fn a_lane_that_stays_full_gives_way_to_tcp() {
    let mut pair = Pair::with_unread(WINDOW as u32);
    pair.ends[SENDER].sender.handle_full(0, pair.now);
    pair.run_for(millis(1000));
    assert_eq!(pair.time_of(SENDER, Action::Recall), Some(STALL_LIMIT));
}

#[test]
fn a_blocked_writer_is_woken_by_room_and_stays_on_the_lane() {
    let mut pair = Pair::with_unread(WINDOW as u32);
    pair.ends[SENDER].sender.handle_full(0, pair.now);
    pair.run_for(millis(99));
    pair.consumed = pair.written;
    pair.run_for(millis(10_000));
    assert_eq!(
        [Action::WakeWriter, Action::Recall].map(|action| pair.time_of(SENDER, action)),
        [Some(millis(99)), None]
    );
}

#[test]
fn a_close_leaves_its_bytes_on_the_lane_of_a_stopped_reader_after_one_second() {
    let mut pair = Pair::with_unread(100);
    pair.is_running[READER] = false;
    pair.ends[SENDER].fall_back(false, pair.now);
    pair.ends[SENDER].sender.handle_shutdown();
    pair.run_for(millis(60_000));
    assert_eq!(
        [Action::SendFin, Action::End].map(|action| pair.time_of(SENDER, action)),
        [Some(millis(1000)); 2]
    );
    pair.is_running[READER] = true;
    pair.settle();
    assert_eq!(pair.ends[READER].reader.source(), Source::Lane { tcp_start: 0 });
}

#[test]
fn unread_bytes_that_can_reach_nobody_reset_after_five_seconds_or_thirty_if_the_peer_was_not_told() {
    for (is_cut, limit) in [(false, 5000), (true, 30_000)] {
        let mut pair = Pair::with_unread(100);
        (pair.is_running[SENDER], pair.is_cut) = (false, is_cut);
        pair.ends[READER].fall_back(true, pair.now);
        pair.run_for(millis(60_000));
        assert_eq!(pair.time_of(READER, Action::Reset), Some(millis(limit)));
    }
}

#[test]
fn a_resend_is_retried_until_tcp_takes_it_or_for_thirty_seconds() {
    for (full_for, outcome) in [(29_990, Action::End), (40_000, Action::Reset)] {
        let mut pair = Pair::with_unread(100);
        pair.is_tcp_full = true;
        pair.ends[SENDER].fall_back(false, pair.now);
        pair.run_for(millis(full_for));
        pair.is_tcp_full = false;
        pair.run_for(millis(1000));
        assert_eq!(pair.time_of(SENDER, outcome), Some(millis((full_for + 5).min(30_000))));
    }
}

#[test]
fn a_reader_waits_half_a_second_for_resent_bytes_before_it_drops_the_link() {
    let mut pair = Pair::with_unread(100);
    pair.ends[READER].fall_back(true, pair.now);
    pair.run_for(millis(1000));
    assert_eq!(pair.time_of(READER, Action::End), Some(millis(500)));
}

#[test]
fn nothing_is_resent_to_a_killed_reader_until_its_socket_has_had_time_to_close() {
    for has_shut_reading in [false, true] {
        let mut pair = Pair::with_unread(100);
        if has_shut_reading {
            // The peer answers by giving up its own sending, which must not make its death look like a close.
            pair.ends[SENDER].reader.fall_back(pair.now);
            pair.settle();
            assert!(pair.delivered[READER].sending.is_last_round);
        }
        (pair.is_running[READER], pair.health) = (false, Health::Deserted);
        pair.run_for(millis(1000));
        assert_eq!(pair.time_of(SENDER, Action::Resend { is_urgent: false }), Some(millis(20)));
    }
}

#[test]
fn a_peer_that_never_joins_is_given_up_after_ten_seconds() {
    let mut pair = Pair::linked();
    pair.is_running[READER] = false;
    pair.run_for(millis(60_000));
    assert_eq!(
        [Action::GiveUpOnPeer, Action::End].map(|action| pair.time_of(SENDER, action)),
        [Some(millis(10_000)); 2]
    );
}
