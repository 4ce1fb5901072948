//! The state machine of the direction in which this end reads.
//!
//! ```text
//!   Tcp --grant--> Granted --the sender takes it--> Lane --either end leaves--> Frozen --the sender resends--> Tcp
//!                                                     '--the sender has gone--> Finishing --all read--> Tcp
//! ```

use std::time::{Duration, Instant};

use super::status::{ReaderStatus, SenderStatus, Stage};
use super::timers::{Delay, FallbackTimer, Timer};
use super::view::{Action, Health, View};

/// How long resent bytes are given to reach the kernel's queue.
const RESEND_LIMIT: Duration = Duration::from_millis(500);

/// Where a read looks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Tcp,
    /// TCP, but the sender may switch at any time. Only bytes that were there before the last view are safe to read.
    Granted,
    /// TCP up to this offset, and then the lane.
    Lane {
        tcp_start: u64,
    },
    /// Nowhere, until the switch to TCP is complete.
    Wait,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum State {
    Tcp,
    Granted,
    Lane(u64),
    /// Waiting to hear whether the unconsumed bytes follow on TCP.
    Frozen,
    /// Reading the last bytes of a lane that the sender has left.
    Finishing(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reader {
    status: ReaderStatus,
    state: State,
    /// The next reader may not run rsock, so nothing may be left on the lane.
    needs_empty_lane: bool,
    /// This end was the first to say that there would be no later round.
    has_left_first: bool,
    /// The program has shut down reading.
    is_shut: bool,
    /// The program has been seen to read through rsock, since the last round if there was one.
    is_program_reading: bool,
    /// The program has been told of bytes to read, and has read none since.
    reported_readable: bool,
    /// Set while resent bytes are on their way, and until a read has found them.
    resend: Timer,
    /// The offset in TCP's stream at which the resent bytes end.
    resend_end: u64,
    has_resend_arrived: bool,
    /// The kernel is asked each of these questions only once between two calls of `wake`.
    has_offered_grant: bool,
    has_checked_arrival: bool,
    fallback: FallbackTimer,
}

impl Reader {
    pub(super) fn new() -> Self {
        Self {
            status: ReaderStatus::default(),
            state: State::Tcp,
            needs_empty_lane: false,
            has_left_first: false,
            is_shut: false,
            is_program_reading: false,
            reported_readable: false,
            resend: Timer::default(),
            resend_end: 0,
            has_resend_arrived: false,
            has_offered_grant: false,
            has_checked_arrival: false,
            fallback: FallbackTimer::default(),
        }
    }

    #[inline]
    pub fn status(&self) -> ReaderStatus {
        self.status
    }

    #[inline]
    pub(super) fn state(&self) -> (State, bool) {
        (self.state, self.needs_empty_lane)
    }

    #[inline]
    pub fn source(&self) -> Source {
        match self.state {
            State::Tcp => Source::Tcp,
            State::Granted => Source::Granted,
            State::Finishing(_) if self.needs_empty_lane => Source::Wait,
            State::Lane(tcp_start) | State::Finishing(tcp_start) => Source::Lane { tcp_start },
            State::Frozen => Source::Wait,
        }
    }

    /// Whether every byte comes from the lane until further notice, once `read_from_tcp` bytes have come from TCP.
    #[inline]
    pub fn is_steady(&self, read_from_tcp: u64) -> bool {
        self.state == State::Lane(read_from_tcp)
    }

    /// Whether bytes or a FIN may follow on TCP once the lane is empty, with no further word from the sender.
    #[inline]
    pub fn is_finishing(&self) -> bool {
        matches!(self.state, State::Finishing(_))
    }

    /// Whether the sender may still put bytes on the lane.
    pub fn is_round_open(&self) -> bool {
        matches!(self.state, State::Granted | State::Lane(_))
    }

    pub fn is_shut(&self) -> bool {
        self.is_shut
    }

    pub fn reported_readable(&self) -> bool {
        self.reported_readable
    }

    pub(super) fn has_left_first(&self) -> bool {
        self.has_left_first
    }

    /// While resent bytes are expected: how long they are waited for, and the offset at which they end on TCP.
    #[inline]
    pub fn expected_resend(&self) -> Option<(Instant, u64)> {
        self.resend.deadline().map(|deadline| (deadline, self.resend_end))
    }

    #[inline]
    pub(super) fn wants_to_grant(&self, sender: SenderStatus) -> bool {
        let is_free = self.state == State::Tcp && !self.status.is_last_round;
        let is_sender_ready =
            sender.stage == Stage::Idle && sender.round == self.status.round && !sender.is_last_round;
        is_free && self.is_program_reading && is_sender_ready
    }

    /// Opens a round. From now on nothing may read the TCP socket, or wait on it, without asking this machine.
    pub fn grant(&mut self) {
        self.status.round = self.status.round.wrapping_add(1);
        self.status.is_open = true;
        self.state = State::Granted;
    }

    /// The program is trying to read, or waiting to. That earns it the first round; a later one takes a real read.
    #[inline]
    pub fn handle_interest(&mut self) {
        self.is_program_reading |= self.status.round == 0;
    }

    #[inline]
    pub fn handle_read(&mut self) {
        self.is_program_reading = true;
        self.reported_readable = false;
    }

    /// A read or a peek has had an answer from TCP, so no resent bytes are still on their way to it.
    pub fn handle_tcp_read(&mut self) {
        self.resend.stop();
    }

    #[inline]
    pub fn set_reported_readable(&mut self, is_reported: bool) {
        self.reported_readable = is_reported;
    }

    pub fn handle_shutdown(&mut self) {
        self.is_shut = true;
    }

    /// Ends the current round, so that the sender resends what is unconsumed. Another round may follow.
    pub fn pause(&mut self) {
        if self.is_round_open() {
            self.state = State::Frozen;
            self.status.is_open = false;
        }
    }

    /// Has every unconsumed byte brought to TCP, where any reader finds it. The program waits for that.
    pub fn fall_back(&mut self, now: Instant) {
        self.freeze_for_good();
        if !self.fallback.is_started() {
            self.fallback = FallbackTimer::started_at(now);
        }
    }

    /// Nobody will read again, so the sender's answer is not needed.
    pub fn abandon(&mut self) {
        self.freeze_for_good();
        self.state = State::Tcp;
        self.resend.stop();
    }

    fn freeze_for_good(&mut self) {
        self.needs_empty_lane = true;
        self.has_left_first |= !self.status.is_last_round;
        self.status = ReaderStatus { is_open: false, is_last_round: true, ..self.status };
        if self.state != State::Tcp && !self.is_finishing() {
            self.state = State::Frozen;
        }
    }

    /// Answers [`Action::Skip`] with the number of bytes that were discarded.
    pub fn handle_skipped(&mut self, len: usize) {
        self.resend_end = self.resend_end.saturating_add(len as u64);
    }

    pub fn handle_arrival(&mut self) {
        self.has_resend_arrived = true;
    }

    /// The TCP connection is over. With `readable_from`, the lane has unread bytes that follow that offset of TCP's
    /// stream, and everything before them has arrived, so they can still be read.
    pub(super) fn handle_reset(&mut self, readable_from: Option<u64>) {
        self.status.is_last_round = true;
        self.state = readable_from.map_or(State::Tcp, State::Finishing);
    }

    pub(super) fn wake(&mut self) {
        self.has_offered_grant = false;
        self.has_checked_arrival = false;
    }

    pub(super) fn is_awaited(&self) -> bool {
        self.fallback.is_started()
    }

    pub(super) fn timers(&mut self) -> [&mut Timer; 2] {
        [&mut self.resend, &mut self.fallback.timer]
    }

    /// Makes the transition, if any, that the view or the time calls for. A refill replaces the connection, so it has
    /// to wait while this end `is_still_sending`. The peer gets longer to answer while this end `is_resending`.
    pub(super) fn advance(
        &mut self,
        view: &View,
        is_still_sending: bool,
        is_resending: bool,
        now: Instant,
    ) -> Option<Action> {
        self.resend.take_expired(now);
        let delay = self.fallback.delay(now, view.is_delivered && !is_resending);
        match self.state {
            State::Tcp => {
                self.status.is_open = false;
                self.status.is_last_round |= view.health != Health::Up || view.peer.sending.is_last_round;
                self.fallback = FallbackTimer::default();
                None
            }
            State::Finishing(_) if !view.has_pending => {
                self.state = State::Tcp;
                None
            }
            State::Finishing(tcp_start) if self.needs_empty_lane && view.has_unread && !is_still_sending => {
                Some(Action::Refill { tcp_start })
            }
            State::Finishing(_) => {
                let is_cut_off = !view.has_unread && view.health != Health::Up;
                (is_cut_off || (self.needs_empty_lane && delay == Delay::TooLong)).then_some(Action::Reset)
            }
            State::Granted | State::Lane(_) | State::Frozen => self.follow_sender(view, delay, now),
        }
    }

    fn follow_sender(&mut self, view: &View, delay: Delay, now: Instant) -> Option<Action> {
        let (sender, round) = (view.peer.sending, self.status.round);
        let is_deserted = view.health == Health::Deserted;
        // The stage is `None` while the sender has not answered the grant.
        let stage = match sender.stage {
            Stage::Taken | Stage::Leaving if sender.round == round && is_deserted => Some(Stage::Final),
            stage if sender.round == round => Some(stage),
            _ if sender.round != round.wrapping_sub(1) => return Some(Action::Reset),
            _ => (sender.is_last_round || is_deserted).then_some(Stage::Idle),
        };
        // A link without a path may be that of a killed sender, which will resend nothing.
        let may_go_unanswered = view.is_immediate || (delay >= Delay::Long && view.has_path);
        match (stage, self.state) {
            (Some(Stage::Absent), _) => return Some(Action::Reset),
            (Some(Stage::Idle), _) => {
                self.state = State::Tcp;
                self.status.is_open = false;
                self.is_program_reading = false;
                self.resend_end = sender.tcp_start;
                self.has_resend_arrived = false;
                self.resend.stop();
                if view.has_pending {
                    self.resend.set(now + RESEND_LIMIT);
                }
                return Some(Action::Skip);
            }
            (Some(Stage::Final), _) if !view.has_pending => self.state = State::Tcp,
            (Some(Stage::Final), _) => self.state = State::Finishing(sender.tcp_start),
            (Some(Stage::Taken), State::Granted) => self.state = State::Lane(sender.tcp_start),
            _ if view.health == Health::Broken => return Some(Action::Reset),
            (Some(Stage::Leaving), State::Granted | State::Lane(_)) => {
                self.state = State::Frozen;
                self.status.is_open = false;
            }
            // The sender will see our freeze before it could give up on us, and will resend whatever it writes.
            (None | Some(Stage::Taken), State::Frozen)
                if self.needs_empty_lane && view.is_delivered && !view.has_pending && may_go_unanswered =>
            {
                self.state = State::Tcp;
            }
            (_, State::Frozen) if delay == Delay::TooLong => return Some(Action::Reset),
            _ => {}
        }
        None
    }

    pub(super) fn poll_grant(&mut self, view: &View) -> Option<Action> {
        let is_due = view.has_path && self.wants_to_grant(view.peer.sending) && !self.has_offered_grant;
        self.has_offered_grant |= is_due;
        is_due.then_some(Action::OfferGrant)
    }

    /// The last step of a lane that is otherwise over. Resent bytes that are still with the peer would be lost to its
    /// reset, and would reset a socket that has been shut down, so the lane outlasts their journey.
    pub(super) fn poll_end(&mut self) -> Option<Action> {
        if !self.resend.is_set() || self.has_resend_arrived {
            return Some(Action::End);
        }
        (!std::mem::replace(&mut self.has_checked_arrival, true)).then_some(Action::CheckArrival)
    }
}
