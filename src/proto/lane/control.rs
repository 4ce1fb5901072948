//! One end's control plane: a state machine for each direction, and the little that the two share.
//!
//! The machines take events, which are the methods named `handle_*` and the program's requests, and they take the
//! time. Their driver runs this loop after an event, after news from the link, and at [`Control::deadline`]:
//!
//! 1. Call [`Control::wake`].
//! 2. Publish [`Control::status`], and take a new [`View`] of the link.
//! 3. If [`Control::poll`] returns an action, carry that out and go back to step 2.

use std::time::{Duration, Instant};

use super::reader::{self, Reader, Source};
use super::sender::{self, Sender, Sink};
use super::status::{LaneStatus, Stage};
use super::timers::{Delay, Timer};
use super::view::{Action, Health, SendWindow, View};

/// How long the peer has to join a link that it has set up.
const JOIN_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Control {
    pub sender: Sender,
    pub reader: Reader,
    /// The peer's status, and whether the link could carry bytes, as of the last poll.
    peer: LaneStatus,
    has_path: bool,
    join: Timer,
    /// Both directions are on their way back to TCP for good.
    is_leaving: bool,
}

/// The states of both machines without their timers. Compare two to learn whether a transition lay between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct States(LaneStatus, sender::State, (reader::State, bool));

impl Control {
    /// A lane that stays full for `stall_limit` gives way to TCP.
    pub fn new(stall_limit: Duration) -> Self {
        Self {
            sender: Sender::new(stall_limit),
            reader: Reader::new(),
            peer: LaneStatus::default(),
            has_path: true,
            join: Timer::default(),
            is_leaving: false,
        }
    }

    /// What the peer must be told.
    #[inline]
    pub fn status(&self) -> LaneStatus {
        LaneStatus { sending: self.sender.status(), reading: self.reader.status() }
    }

    pub fn peer(&self) -> LaneStatus {
        self.peer
    }

    #[inline]
    pub fn states(&self) -> States {
        States(self.status(), self.sender.state(), self.reader.state())
    }

    pub fn is_leaving(&self) -> bool {
        self.is_leaving
    }

    /// Whether a poll would offer a grant.
    #[inline]
    pub fn wants_to_grant(&self) -> bool {
        self.has_path && self.reader.wants_to_grant(self.peer.sending)
    }

    /// Whether the peer has granted a round that the sender could take.
    #[inline]
    pub fn can_take(&self) -> bool {
        let (mine, reader) = (self.sender.status(), self.peer.reading);
        self.sender.sink() == Sink::Tcp
            && self.has_path
            && !mine.is_last_round
            && reader.is_open
            && reader.round == mine.round.wrapping_add(1)
    }

    /// The rendezvous has produced a link. Without `can_send`, the kernel has sent its FIN already.
    pub fn handle_link(&mut self, can_send: bool, now: Instant) {
        self.join.set(now + JOIN_LIMIT);
        if !can_send {
            self.sender.handle_fin_sent();
            self.sender.leave_for_good();
        }
        if self.reader.is_shut() {
            self.reader.abandon();
        }
    }

    /// Starts returning both directions to TCP for good. Unread bytes go there too if the socket `has_next_reader`.
    pub fn fall_back(&mut self, has_next_reader: bool, now: Instant) {
        self.sender.fall_back(now);
        if !has_next_reader {
            self.reader.abandon();
        } else if !self.is_leaving {
            self.reader.fall_back(now);
        }
        self.is_leaving = true;
        self.join.stop();
    }

    /// The connection is being reset, and nobody will read what is left on the lane.
    pub fn abort(&mut self) {
        self.reader.abandon();
        self.is_leaving = false;
    }

    /// The TCP connection is over. With `readable_from`, the lane has unread bytes that follow that offset of TCP's
    /// stream, and everything before them has arrived.
    pub fn handle_reset(&mut self, readable_from: Option<u64>) {
        self.sender.handle_reset();
        self.reader.handle_reset(readable_from);
    }

    /// The kernel's socket may have changed, so the next polls ask about it again.
    pub fn wake(&mut self) {
        self.sender.wake();
        self.reader.wake();
    }

    /// The next thing to do, or `None` once the machines are at rest.
    pub fn poll(&mut self, view: &View, window: SendWindow, now: Instant) -> Option<Action> {
        self.peer = view.peer;
        self.has_path = view.has_path;
        let before = self.states();
        let is_still_sending = self.sender.sink() != Sink::Tcp;
        let action = self
            .reader
            .advance(view, is_still_sending, self.sender.is_resending(), now)
            .or_else(|| self.sender.advance(view, self.is_peer_killed(view), now));
        if action.is_some() || self.states() != before {
            return action.or(Some(Action::Publish));
        }
        if view.peer.sending.stage != Stage::Absent {
            self.join.stop();
        } else if self.join.take_expired(now) {
            return Some(Action::GiveUpOnPeer);
        }
        let is_urgent = self.sender.is_awaited() || self.reader.is_awaited();
        self.sender
            .poll_work(view, window, is_urgent, now)
            .or_else(|| self.reader.poll_grant(view))
            .or_else(|| if self.is_over(view, now) { self.reader.poll_end() } else { None })
    }

    /// A peer that leaves in good order first ends both directions. One that has only stopped sending counts as
    /// orderly too, since its FIN is older than its death, unless it stopped because we had stopped reading.
    fn is_peer_killed(&self, view: &View) -> bool {
        let has_only_followed = self.reader.has_left_first() && !view.peer.reading.is_last_round;
        view.health == Health::Deserted && (!view.peer.sending.is_last_round || has_only_followed)
    }

    fn is_over(&mut self, view: &View, now: Instant) -> bool {
        let LaneStatus { sending, reading } = self.status();
        let is_on_tcp = self.sender.sink() == Sink::Tcp && self.reader.source() == Source::Tcp;
        // A status that cannot be delivered is not waited for for ever.
        let is_known =
            view.is_delivered || view.health != Health::Up || self.sender.delay(view, now) == Delay::TooLong;
        is_on_tcp && sending.is_last_round && reading.is_last_round && is_known
    }

    /// When the machines must next be polled, if nothing happens before then.
    pub fn deadline(&mut self) -> Option<Instant> {
        self.timers().filter_map(|timer| timer.deadline()).min()
    }

    pub(super) fn timers(&mut self) -> impl Iterator<Item = &mut Timer> {
        self.sender.timers().into_iter().chain(self.reader.timers()).chain([&mut self.join])
    }
}
