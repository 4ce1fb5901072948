//! One lane of a group: its cursors, the bytes that it keeps and has yet to read, and what the peer has heard of it.
//!
//! A *cursor* is a position in one direction's bytes, and wraps at 2^32.

use super::bytes::ByteQueue;
use super::frame::{Frame, Ports, Update};
use crate::proto::lane::status::{LaneStatus, Report, SenderStatus, Stage, WINDOW};
use crate::proto::lane::view::Health;

/// The most that a sender may have unconsumed, however much its TCP could take back.
pub const LARGEST_WINDOW: usize = 4 << 20;
/// A reader that sends nothing else reports its cursor after this many bytes.
const REPORT_EVERY: usize = WINDOW / 4;

/// How far `cursor` is past `other`, or 0 if it is not.
#[inline]
pub fn past(cursor: u32, other: u32) -> usize {
    (cursor.wrapping_sub(other) as i32).max(0) as usize
}

/// Where the lane's latest status ends, on each carrier that has been given it.
#[derive(Clone, Copy, Default)]
pub struct Delivery {
    pub on_rail: Option<u64>,
    pub on_control: Option<u64>,
    pub is_done: bool,
}

pub struct Slot<O> {
    pub id: u32,
    /// `None` once this end has left. The slot stays until the peer knows.
    pub observer: Option<O>,
    /// The connection that a client has offered, until the server claims it.
    pub offer: Option<Ports>,
    pub mine: Update,
    pub peer: Update,
    /// The peer has broken the protocol, or what it did last cannot be known.
    pub is_broken: bool,

    /// The bytes from `acknowledged` on, which a fallback would have to send again.
    pub kept: ByteQueue,
    pub acknowledged: u32,
    pub window: usize,
    /// Where the lane's last bytes end on the rail.
    pub data_end: u64,
    /// The round's rail has failed, so the round must end. Bytes that were on their way may be lost.
    pub is_cut: bool,
    pub has_lost_bytes: bool,
    /// The program has closed the lane with all its bytes consumed.
    pub is_closed_clean: bool,
    /// Our write cursor when we last asked for the peer's cursor.
    pub written_when_asked: Option<u32>,

    /// The bytes from our cursor on. The last may belong to a frame that is not whole yet.
    pub unread: ByteQueue,
    /// The cursor at the end of the last whole frame.
    pub arrived: u32,
    reported_consumed: u32,
    /// Bytes of the peer's round that have not arrived never will.
    pub has_gap: bool,

    /// The rail must carry an update before it carries more of the lane's bytes.
    pub is_dirty: bool,
    /// The update must not wait for room on the rail.
    pub is_urgent: bool,
    pub delivery: Delivery,
    pub wants_delivery: bool,
    pub wants_room: bool,
    /// Bytes have moved since buffers were last given back.
    pub is_busy: bool,
}

impl<O> Slot<O> {
    /// Each end takes the other to have joined. That saves a round trip, and an end that never joins leaves instead.
    pub fn new(id: u32, observer: O, offer: Option<Ports>) -> Self {
        let status = LaneStatus {
            sending: SenderStatus { stage: Stage::Idle, ..Default::default() },
            ..Default::default()
        };
        let joined = Update { report: Report { status, ..Report::default() }, ..Update::default() };
        Self {
            id,
            observer: Some(observer),
            offer,
            mine: joined,
            peer: joined,
            is_broken: false,
            kept: ByteQueue::default(),
            acknowledged: 0,
            window: WINDOW,
            data_end: 0,
            is_cut: false,
            has_lost_bytes: false,
            is_closed_clean: false,
            written_when_asked: None,
            unread: ByteQueue::default(),
            arrived: 0,
            reported_consumed: 0,
            has_gap: false,
            is_dirty: false,
            is_urgent: false,
            delivery: Delivery::default(),
            wants_delivery: false,
            wants_room: false,
            is_busy: false,
        }
    }

    pub fn next_update(&mut self) -> Update {
        self.mine.sequence = self.mine.sequence.wrapping_add(1);
        self.note_reported();
        self.mine
    }

    pub fn next_frame(&mut self) -> Frame {
        match self.offer.filter(|_| !self.mine.has_left) {
            Some(ports) => Frame::Offer { id: self.id, ports },
            None => Frame::Update { id: self.id, update: self.next_update() },
        }
    }

    /// Our cursor is on its way to the peer.
    #[inline]
    pub fn note_reported(&mut self) {
        self.reported_consumed = self.mine.report.consumed;
    }

    #[inline]
    pub fn owes_report(&self) -> bool {
        past(self.mine.report.consumed, self.reported_consumed) >= REPORT_EVERY
    }

    pub fn set_status(&mut self, status: LaneStatus, has_rail: bool) {
        let before = std::mem::replace(&mut self.mine.report.status, status);
        self.delivery = Delivery::default();
        if status.reading.round != before.reading.round {
            self.has_gap = !has_rail;
        }
        if status.sending.is_on_lane() {
            self.is_cut |= !has_rail;
            return;
        }
        // Whatever the reader had not consumed is now TCP's business.
        self.kept.discard(self.kept.len());
        self.acknowledged = self.mine.report.written;
        self.window = WINDOW;
        self.data_end = 0;
        self.is_cut = false;
        self.has_lost_bytes = false;
    }

    /// Whether the state machines are waiting for our status to arrive.
    pub fn awaits_delivery(&self) -> bool {
        let LaneStatus { sending, reading } = self.mine.report.status;
        let is_ending = sending.is_last_round || reading.is_last_round || sending.stage == Stage::Leaving;
        is_ending && !self.mine.has_left
    }

    /// Whether our status and all bytes before it have arrived, if each carrier has delivered up to these positions.
    pub fn is_delivered(&mut self, on_rail: u64, on_control: u64) -> bool {
        let delivery = &mut self.delivery;
        delivery.is_done |= delivery.on_rail.is_some_and(|end| end <= on_rail)
            || delivery.on_control.is_some_and(|end| end <= on_control);
        delivery.is_done && self.data_end <= on_rail && !self.has_lost_bytes
    }

    /// The rail has failed, after delivering up to `confirmed`.
    pub fn handle_cut(&mut self, confirmed: u64) {
        self.is_delivered(confirmed, 0);
        self.delivery.on_rail = None;
        self.has_lost_bytes |= std::mem::take(&mut self.data_end) > confirmed;
        self.is_cut = self.mine.report.status.sending.is_on_lane();
        self.has_gap = true;
    }

    /// Whether the window has enough room to be worth waking a writer for.
    #[inline]
    pub fn is_window_open(&self) -> bool {
        self.kept.len() + WINDOW / 4 <= self.window
    }

    /// The peer has consumed our bytes up to `cursor`, or had when it said so.
    #[inline]
    pub fn acknowledge(&mut self, cursor: u32) {
        match past(cursor, self.acknowledged) {
            0 => {}
            len if len > self.kept.len() => self.is_broken = true,
            len => {
                self.kept.discard(len);
                self.acknowledged = cursor;
            }
        }
    }

    #[inline]
    pub fn readable(&self) -> usize {
        self.arrived.wrapping_sub(self.mine.report.consumed) as usize
    }

    /// Whether the peer has written bytes that have not arrived.
    pub fn is_incomplete(&self) -> bool {
        past(self.peer.report.written, self.arrived) > 0
    }

    /// Takes in what the peer's will says. An entry that is older than the peer's last update was copied too soon, and
    /// says nothing of what came after.
    pub fn handle_will(&mut self, report: Report) {
        let progress = |report: Report| {
            let SenderStatus { round, stage, .. } = report.status.sending;
            let rounds = round.wrapping_sub(self.peer.report.status.sending.round) as i16;
            (rounds, [Stage::Taken, Stage::Leaving].iter().position(|early| *early == stage).unwrap_or(2))
        };
        let is_stale = progress(report) < progress(self.peer.report)
            || [self.peer.report.written, self.arrived].iter().any(|known| past(*known, report.written) > 0);
        if !is_stale {
            self.acknowledge(report.consumed);
            self.peer.report = report;
            self.peer.has_left = true;
        }
    }

    /// `is_gone` says that the group will hear no more from the peer.
    pub fn health(&self, is_gone: bool) -> Health {
        let sending = self.peer.report.status.sending;
        let is_missing_bytes = sending.is_on_lane() && self.is_incomplete();
        let is_last_word = self.peer.has_left || sending.stage == Stage::Final;
        match (self.peer.has_left, is_missing_bytes) {
            _ if self.is_broken => Health::Broken,
            (true, false) => Health::Deserted,
            (_, true) if is_last_word && self.has_gap => Health::Broken,
            _ if is_gone => Health::Broken,
            _ => Health::Up,
        }
    }
}
