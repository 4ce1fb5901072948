//! The state machine of the direction in which this end sends.
//!
//! ```text
//!   Tcp --take--> Lane --leave--> Leaving --the reader freezes--> Resending --all resent--> Tcp
//!                                    '--no answer, in the last round--> Ending --delivered--> Tcp
//! ```
//!
//! The sender also leaves when its link loses its path. A reader that freezes unasked takes the sender from `Lane` straight to `Resending`.

use std::time::{Duration, Instant};

use super::obstacle::Obstacle;
use super::status::{SenderStatus, Stage, WINDOW};
use super::timers::{Delay, FallbackTimer, Timer};
use super::view::{Action, Health, SendWindow, View};

/// Bytes that lie unread for this long go back to TCP, where a read that passes no hook finds them.
const UNREAD_LIMIT: Duration = Duration::from_secs(2);
/// How often recalled bytes are offered to a TCP socket that is full.
const RESEND_RETRY: Duration = Duration::from_millis(5);
/// How long a killed peer's kernel is given to close its socket. It closes descriptors one by one.
const FIN_LIMIT: Duration = Duration::from_millis(20);
/// A round begins only if TCP could take this many bytes back. A reader reports its cursor sooner than that.
pub const LEAST_TCP_ROOM: usize = 96 << 10;

/// Where a write goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sink {
    Tcp,
    Lane,
    /// Nowhere, until the switch to TCP is complete.
    Wait,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum State {
    Tcp,
    Lane,
    Leaving,
    Resending,
    /// The peer must have our [`Stage::Final`] before anything more goes on TCP.
    Ending,
}

/// A time by which the reader's cursor should have moved from a value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct ProgressTimer {
    timer: Timer,
    cursor: u32,
}

impl ProgressTimer {
    fn start(&mut self, cursor: u32, deadline: Instant) {
        self.timer.set(deadline);
        self.cursor = cursor;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sender {
    status: SenderStatus,
    state: State,
    /// The program has shut down writing.
    is_shut: bool,
    /// The kernel has sent its FIN, or the connection is over.
    has_sent_fin: bool,
    /// A writer has found the lane full, and must be woken when it has room.
    is_blocked: bool,
    /// Until the reader's cursor moves from this value, TCP has room for only this many more lane bytes.
    allowance: Option<(u32, usize)>,
    /// A lane that stays full for this long gives way to TCP.
    stall_limit: Duration,
    stall: ProgressTimer,
    unread: ProgressTimer,
    /// Until this expires, nothing is resent to a killed peer whose socket is still open.
    peer_fin: Timer,
    retry: Timer,
    fallback: FallbackTimer,
}

impl Sender {
    pub(super) fn new(stall_limit: Duration) -> Self {
        Self {
            status: SenderStatus { stage: Stage::Idle, ..SenderStatus::default() },
            state: State::Tcp,
            is_shut: false,
            has_sent_fin: false,
            is_blocked: false,
            allowance: None,
            stall_limit,
            stall: ProgressTimer::default(),
            unread: ProgressTimer::default(),
            peer_fin: Timer::default(),
            retry: Timer::default(),
            fallback: FallbackTimer::default(),
        }
    }

    #[inline]
    pub fn status(&self) -> SenderStatus {
        self.status
    }

    #[inline]
    pub(super) fn state(&self) -> State {
        self.state
    }

    #[inline]
    pub fn sink(&self) -> Sink {
        match self.state {
            State::Tcp => Sink::Tcp,
            State::Lane => Sink::Lane,
            State::Leaving | State::Resending | State::Ending => Sink::Wait,
        }
    }

    /// Whether a write that fits on the lane is none of this machine's business, so that the data plane may make it.
    #[inline]
    pub fn is_steady(&self) -> bool {
        self.state == State::Lane && self.allowance.is_none() && self.unread.timer.is_set()
    }

    pub fn is_resending(&self) -> bool {
        self.state == State::Resending
    }

    /// Whether the peer was killed with our bytes unread, and its socket may be about to close.
    pub fn awaits_peer_fin(&self) -> bool {
        self.peer_fin.is_set()
    }

    pub fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    pub fn is_shut(&self) -> bool {
        self.is_shut
    }

    pub fn has_sent_fin(&self) -> bool {
        self.has_sent_fin
    }

    /// Whether TCP's room limits writes more than the lane's does. See [`Self::allowed`].
    #[inline]
    pub fn has_allowance(&self) -> bool {
        self.allowance.is_some()
    }

    /// The most that may be written while the reader's cursor is at `acknowledged`.
    pub fn allowed(&mut self, acknowledged: u32) -> usize {
        self.allowance.take_if(|(cursor, _)| *cursor != acknowledged);
        self.allowance.map_or(usize::MAX, |(_, allowed)| allowed)
    }

    pub fn is_writable(&mut self, window: SendWindow) -> bool {
        self.allowed(window.acknowledged) >= LEAST_TCP_ROOM / 4 && window.has_room
    }

    /// Starts the round that the reader has granted. TCP has had `tcp_start` bytes, and could take `tcp_room` more.
    pub fn take(&mut self, tcp_start: u64, tcp_room: usize, acknowledged: u32) {
        let round = self.status.round.wrapping_add(1);
        self.status = SenderStatus { round, stage: Stage::Taken, tcp_start, ..SenderStatus::default() };
        self.state = State::Lane;
        self.allowance = (tcp_room < WINDOW).then_some((acknowledged, tcp_room));
    }

    /// The program has written to the lane. True if [`Self::expect_reading`] must be called as well.
    #[inline]
    #[must_use]
    pub fn handle_written(&mut self, len: usize) -> bool {
        if let Some((_, allowed)) = &mut self.allowance {
            *allowed -= len;
        }
        !self.unread.timer.is_set()
    }

    /// Gives the reader some time to move its cursor from `acknowledged`.
    pub fn expect_reading(&mut self, acknowledged: u32, now: Instant) {
        self.unread.start(acknowledged, now + UNREAD_LIMIT);
    }

    /// Answers [`Action::CheckReader`]. `has_unconsumed` is `None` while the reader has not said.
    pub fn handle_unconsumed(&mut self, has_unconsumed: Option<bool>, acknowledged: u32, now: Instant) {
        match has_unconsumed {
            Some(false) => {}
            Some(true) if acknowledged == self.unread.cursor => self.leave(),
            _ => self.expect_reading(acknowledged, now),
        }
    }

    /// A writer has found the lane full.
    pub fn handle_full(&mut self, acknowledged: u32, now: Instant) {
        self.is_blocked = true;
        if !self.stall.timer.is_set() {
            self.stall.start(acknowledged, now + self.stall_limit);
        }
    }

    pub fn handle_room(&mut self) {
        self.is_blocked = false;
    }

    /// Ends the current round. Another may follow.
    pub fn leave(&mut self) {
        if self.state == State::Lane {
            self.state = State::Leaving;
            self.status.stage = Stage::Leaving;
        }
    }

    /// Ends the current round, and takes no other.
    pub fn leave_for_good(&mut self) {
        self.status.is_last_round = true;
        self.leave();
    }

    /// Ends the last round without a resend. The reader takes what is left from the lane.
    pub fn end_on_lane(&mut self) {
        self.status.is_last_round = true;
        self.status.stage = Stage::Final;
        self.state = State::Ending;
    }

    /// Has the status say why there will be no further round.
    pub fn explain(&mut self, obstacle: Option<Obstacle>) {
        self.status.obstacle = obstacle;
    }

    /// As [`Self::leave_for_good`], for a program that waits until that is done.
    pub(super) fn fall_back(&mut self, now: Instant) {
        self.leave_for_good();
        if !self.fallback.is_started() {
            self.fallback = FallbackTimer::started_at(now);
        }
    }

    /// The program has shut down writing. [`Action::SendFin`] follows once the lane's bytes are safe.
    pub fn handle_shutdown(&mut self) {
        self.is_shut = true;
    }

    pub fn handle_fin_sent(&mut self) {
        self.has_sent_fin = true;
    }

    /// Answers [`Action::Recall`].
    pub fn handle_recalled(&mut self, len: usize) {
        if len == 0 {
            self.peer_fin.stop();
        }
    }

    /// Answers [`Action::CheckKilledPeer`]. If no FIN comes in time, then another process holds the peer's socket.
    pub fn handle_no_fin(&mut self, is_reset: bool, now: Instant) {
        if is_reset || self.peer_fin.take_expired(now) {
            self.peer_fin.stop();
            self.retry.stop();
        }
    }

    pub fn handle_resent(&mut self) {
        if self.state == State::Resending {
            self.state = State::Tcp;
            self.retry.stop();
        }
    }

    /// The TCP connection is over, so nothing is owed to the reader any more.
    pub(super) fn handle_reset(&mut self) {
        self.status.is_last_round = true;
        self.state = State::Tcp;
        self.has_sent_fin = true;
        self.peer_fin.stop();
        self.retry.stop();
    }

    /// Whether the kernel may send a FIN. A reader that has granted a round takes one that it was not told to expect
    /// for a sign that bytes are missing.
    pub fn may_send_fin(&self, view: &View) -> bool {
        let is_known = view.is_delivered || view.health != Health::Up || view.peer.reading.is_last_round;
        self.state == State::Tcp && self.status.is_last_round && is_known
    }

    /// Lets a resend be tried again before its timer expires.
    pub(super) fn wake(&mut self) {
        self.retry.stop();
    }

    pub(super) fn is_awaited(&self) -> bool {
        self.fallback.is_started()
    }

    pub(super) fn delay(&mut self, view: &View, now: Instant) -> Delay {
        self.fallback.delay(now, view.is_delivered && !self.is_resending())
    }

    /// `peer_fin` is left out, since it is looked at with each retry.
    pub(super) fn timers(&mut self) -> [&mut Timer; 4] {
        [&mut self.stall.timer, &mut self.unread.timer, &mut self.retry, &mut self.fallback.timer]
    }

    /// Makes the transition, if any, that the view or the time calls for.
    pub(super) fn advance(&mut self, view: &View, is_peer_killed: bool, now: Instant) -> Option<Action> {
        let (reader, delay) = (view.peer.reading, self.delay(view, now));
        let is_hopeless = view.health == Health::Broken || delay == Delay::TooLong;
        self.status.is_last_round |= view.health != Health::Up || reader.is_last_round;
        match self.state {
            // A round that was frozen before we took it needs its answer too.
            State::Tcp if !reader.is_open && reader.round == self.status.round.wrapping_add(1) => {
                self.status.round = reader.round;
                self.status.stage = Stage::Idle;
            }
            State::Lane | State::Leaving if reader.round != self.status.round => return Some(Action::Reset),
            State::Lane | State::Leaving if !reader.is_open || view.health == Health::Deserted => {
                self.state = State::Resending;
                self.status.stage = Stage::Idle;
                // The peer's kernel would have sent a reset, had it known of the bytes that lie unread. Bytes that
                // cross its FIN would not bring that reset, so they are held back.
                if is_peer_killed {
                    self.peer_fin.set(now + FIN_LIMIT);
                }
                return Some(Action::Recall);
            }
            // This is a failover. The reader's freeze will say where the stream goes on.
            State::Lane if !view.has_path && !is_hopeless => self.leave(),
            State::Leaving if delay >= Delay::Long && view.is_delivered && self.status.is_last_round => {
                self.end_on_lane();
            }
            State::Ending if view.is_delivered => self.state = State::Tcp,
            State::Lane | State::Leaving | State::Ending if is_hopeless => return Some(Action::Reset),
            State::Resending if delay == Delay::TooLong => return Some(Action::Reset),
            _ => {}
        }
        None
    }

    /// The work that is due in the current state. The peer has been sent the current status.
    pub(super) fn poll_work(
        &mut self,
        view: &View,
        window: SendWindow,
        is_urgent: bool,
        now: Instant,
    ) -> Option<Action> {
        if self.state == State::Lane {
            return self.poll_reader_progress(view, window, now);
        }
        self.is_blocked = false;
        self.stall = ProgressTimer::default();
        self.unread = ProgressTimer::default();
        if self.is_resending() && (!self.retry.is_set() || self.retry.take_expired(now)) {
            self.retry.set(now + RESEND_RETRY);
            return Some(if self.awaits_peer_fin() {
                Action::CheckKilledPeer
            } else {
                Action::Resend { is_urgent }
            });
        }
        (self.is_shut && !self.has_sent_fin && self.may_send_fin(view)).then_some(Action::SendFin)
    }

    fn poll_reader_progress(&mut self, view: &View, window: SendWindow, now: Instant) -> Option<Action> {
        if self.unread.timer.take_expired(now) {
            return Some(Action::CheckReader);
        }
        if self.is_blocked && self.is_writable(window) {
            self.handle_room();
            return Some(Action::WakeWriter);
        }
        if self.stall.timer.take_expired(now) && self.is_blocked {
            // A status that is not delivered means that the network is down, and TCP would do no better.
            if window.acknowledged == self.stall.cursor && view.is_delivered {
                self.leave();
                return Some(Action::Publish);
            }
            self.handle_full(window.acknowledged, now);
        }
        None
    }
}
