//! What a lane's driver holds, and the news that it has for its owner.

use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use crate::lane::link::{Link, Rendezvous};
use crate::lane::path::Path;
use crate::lane::refill::Refill;
use crate::lane::tcp::{Orphan, Tcp};
use crate::lane::traffic::{LaneCounter, Way};
use crate::proto::lane::handshake::Ends;
use crate::proto::lane::{Burst, Control, Heartbeat, LaneStatus, Obstacle, Sink, Source};
use crate::runtime::notify::{ERROR, Events, READ_ENDED, READABLE};
use crate::status::{Hindrance, Reason};

/// How often the progress thread comes back to a refill or an orphan, and to a round whose path has failed.
const KERNEL_RETRY: Duration = Duration::from_millis(1);
const LINK_RETRY: Duration = Duration::from_millis(250);
/// A switch to the lane takes a few calls. After this many, the user is told that the bytes are on TCP.
const CALLS_HELD_BACK: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaneState {
    Rendezvous,
    /// A process has been found, and the program's writes must show whether it has the other end.
    OnTrial,
    /// The peer was not found, and may be looked for again.
    Missed(Reason),
    Linked,
    /// The bytes take TCP for now, because the link has no path or something keeps them from it.
    Paused(Reason),
    /// The connection is on TCP for good, and its calls no longer need the lane.
    Over(Reason),
}

/// What the driver's owner must pass on once it has released the lock.
pub struct News {
    pub events: Events,
    /// The next deadline, if that has changed.
    pub deadline: Option<Option<Instant>>,
    pub has_new_state: bool,
}

/// What has been passed on so far, and what has not.
struct Outbox {
    has_news: bool,
    events: Events,
    deadline: Option<Instant>,
    state: LaneState,
}

/// How often the program has been shown an empty socket, and a full one. After either it may wait for an edge.
#[derive(Clone, Copy, Default)]
pub(super) struct Exhaustion {
    pub(super) reads: u64,
    pub(super) writes: u64,
}

/// How far the program has come in giving up the socket.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Hold {
    Open,
    /// The descriptor stays open until the process has ended.
    Exiting,
    Closed,
}

pub struct Driver {
    pub tcp: Tcp,
    pub(super) ends: Ends,
    pub(super) path: Path,
    pub(super) rendezvous: Option<Box<dyn Rendezvous>>,
    pub link: Option<Box<dyn Link>>,
    pub(super) has_had_link: bool,
    pub(super) control: Control,
    pub(super) published: LaneStatus,
    pub(super) heartbeat: Heartbeat,
    pub(super) burst: Option<Burst>,
    /// Why there is no link, or soon will be none.
    pub(super) reason: Option<Reason>,
    /// Why the link has no path.
    pub(super) obstacle: Option<Reason>,
    pub(super) is_on_trial: bool,
    /// The calls in a row that have taken TCP although there was a link, in each direction.
    pub(super) calls_on_tcp: [u32; 2],
    /// What has last kept a direction from the lane for long.
    pub hindrance: Option<Reason>,
    /// When a write first had to wait for the current switch to TCP.
    pub(super) write_held_since: Option<Instant>,
    /// There will be no further rendezvous.
    pub(super) is_for_good: bool,
    /// The TCP connection is over, and the state machines have been told.
    pub(super) has_given_up: bool,
    /// The descriptor has been found to be the socket's since the lane's lock was last taken.
    pub(super) has_checked_socket: bool,
    /// A large write has waited for the first round.
    pub(super) has_awaited_start: bool,
    pub(super) hold: Hold,
    /// A child of `vfork` has asked for a fallback, for this reason.
    pub(super) requested_fallback: Option<Reason>,
    /// While a refill goes on, the socket is neither read nor written.
    pub(super) refill: Option<Refill>,
    pub(super) orphan: Option<Orphan>,
    /// Where reads and writes went when a waiter last asked what to watch the kernel for.
    pub(super) watched: (Source, Sink),
    pub(super) exhaustion: Exhaustion,
    pub(super) bytes_read: LaneCounter,
    pub(super) bytes_written: LaneCounter,
    outbox: Outbox,
}

impl Driver {
    pub fn new(tcp: Tcp, ends: Ends, path: Path) -> Self {
        Self {
            bytes_read: LaneCounter::new(tcp.traffic.clone()),
            bytes_written: LaneCounter::new(tcp.traffic.clone()),
            tcp,
            ends,
            path,
            rendezvous: None,
            link: None,
            has_had_link: false,
            control: Control::new(path.stall_limit()),
            published: LaneStatus::default(),
            heartbeat: Heartbeat::default(),
            burst: None,
            reason: None,
            obstacle: None,
            is_on_trial: false,
            calls_on_tcp: [0; 2],
            hindrance: None,
            write_held_since: None,
            is_for_good: false,
            has_given_up: false,
            has_checked_socket: false,
            has_awaited_start: false,
            hold: Hold::Open,
            requested_fallback: None,
            refill: None,
            orphan: None,
            watched: (Source::Tcp, Sink::Tcp),
            exhaustion: Exhaustion::default(),
            outbox: Outbox { has_news: false, events: 0, deadline: None, state: LaneState::Rendezvous },
        }
    }

    pub fn state(&self) -> LaneState {
        let holds_error = self.tcp.error.is_some() && self.hold != Hold::Closed && self.is_for_good;
        match self.reason {
            _ if self.is_active() || holds_error => {
                self.obstacle.or_else(|| self.held_back()).map_or(LaneState::Linked, LaneState::Paused)
            }
            Some(reason) if self.is_for_good => LaneState::Over(reason),
            Some(reason) => LaneState::Missed(reason),
            None if self.is_on_trial => LaneState::OnTrial,
            None => LaneState::Rendezvous,
        }
    }

    /// Why the program's calls keep taking TCP, if they do and neither direction is on the lane.
    fn held_back(&self) -> Option<Reason> {
        let is_on_lane = self.control.sender.sink() == Sink::Lane
            || matches!(self.control.reader.source(), Source::Lane { .. });
        let is_lasting = self.calls_on_tcp.iter().any(|calls| *calls >= CALLS_HELD_BACK);
        self.hindrance.filter(|_| is_lasting && !is_on_lane)
    }

    /// Notes a call of the program's that has moved bytes over TCP. Returns true if the status should be published.
    #[must_use]
    pub(super) fn count_call_on_tcp(&mut self, way: Way) -> bool {
        if self.link.is_none() || self.control.is_leaving() || self.obstacle.is_some() {
            return false;
        }
        let (calls, traffic) = (&mut self.calls_on_tcp[way as usize], &self.tcp.traffic);
        *calls = calls.saturating_add(1);
        if calls.is_multiple_of(CALLS_HELD_BACK) {
            let own = traffic.hindrance(way).or(traffic.hindrance(Way::In)).map(Reason::HeldBack);
            let theirs = self.control.peer().sending.obstacle.map(Reason::of_peer);
            self.hindrance = own.or(theirs).or(Some(Reason::HeldBack(Hindrance::SlowReader)));
            self.notify(0);
        }
        // The peer must have heard by the time that it has counted as many calls.
        self.calls_on_tcp[way as usize].is_multiple_of(CALLS_HELD_BACK / 2)
    }

    /// What the peer is told of why this end's bytes are on TCP.
    pub(super) fn explanation(&self) -> Option<Obstacle> {
        let is_counted = self.calls_on_tcp.iter().any(|calls| *calls >= CALLS_HELD_BACK / 2);
        let hindrance = || [Way::In, Way::Out].into_iter().find_map(|way| self.tcp.traffic.hindrance(way));
        self.reason.or_else(|| is_counted.then(hindrance)?.map(Reason::HeldBack))?.told()
    }

    /// Whether any of the program's bytes may still be outside the kernel's socket.
    pub fn is_active(&self) -> bool {
        self.link.is_some() || self.refill.is_some()
    }

    /// Whether the progress thread has nothing more to do for this lane.
    pub fn is_idle(&self) -> bool {
        matches!(self.state(), LaneState::Missed(_) | LaneState::Over(_)) && self.orphan.is_none()
    }

    pub fn take_state_change(&mut self) -> bool {
        let state = self.state();
        std::mem::replace(&mut self.outbox.state, state) != state
    }

    /// Has the owner wake the threads that wait for `events`, and look at the deadline and the state.
    pub(super) fn notify(&mut self, events: Events) {
        self.outbox.has_news = true;
        self.outbox.events |= events;
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        self.outbox.has_news
    }

    pub fn take_news(&mut self) -> News {
        self.outbox.has_news = false;
        let deadline = self.next_deadline();
        News {
            events: std::mem::take(&mut self.outbox.events),
            deadline: (std::mem::replace(&mut self.outbox.deadline, deadline) != deadline)
                .then_some(deadline),
            has_new_state: self.state() != self.outbox.state,
        }
    }

    fn next_deadline(&mut self) -> Option<Instant> {
        if self.refill.is_some() || self.orphan.is_some() {
            return Some(Instant::now() + KERNEL_RETRY);
        }
        if let Some(rendezvous) = &self.rendezvous {
            return rendezvous.deadline();
        }
        let link_retry = self.link.as_ref()?.is_cut().then(|| {
            let now = Instant::now();
            self.outbox
                .deadline
                .filter(|at| *at > now)
                .map_or(now + LINK_RETRY, |at| at.min(now + LINK_RETRY))
        });
        [self.control.deadline(), self.heartbeat.timer.deadline(), link_retry].into_iter().flatten().min()
    }

    /// Starts a rendezvous, unless one is under way or would be of no use.
    pub(super) fn start_rendezvous(&mut self, start: impl FnOnce() -> Result<Box<dyn Rendezvous>, Reason>) {
        if self.rendezvous.is_none() && self.link.is_none() && !self.is_for_good {
            let started = start();
            self.reason = started.as_ref().err().copied();
            self.rendezvous = started.ok();
            self.outbox.state = LaneState::Rendezvous;
        }
    }

    /// Takes both directions back from the data plane, and tells the state machine what that has done.
    #[inline]
    pub fn reclaim(&mut self) {
        self.has_checked_socket = false;
        let (Some(link), Path::Shm) = (&mut self.link, self.path) else { return };
        let reads = link.reclaim();
        if reads.has_any {
            self.control.reader.handle_read();
        }
        self.exhaustion.reads += u64::from(reads.has_short);
    }

    /// Lends each direction to the data plane, on the descriptor given for it, if nothing but bytes is going on there.
    /// An RDMA link has no data plane, and sends its status now.
    #[inline]
    pub fn lend(&mut self, [reads_at, writes_at]: [RawFd; 2]) {
        let Some(link) = &mut self.link else { return };
        if self.path == Path::Rdma {
            return link.flush();
        }
        let is_usable = self.hold == Hold::Open
            && self.refill.is_none()
            && self.tcp.fd() >= 0
            && self.tcp.error.is_none();
        let may_read = is_usable && self.control.reader.is_steady(self.tcp.traffic.moved(Way::In));
        let may_write = is_usable && self.control.sender.is_steady();
        link.lend([may_read.then_some(reads_at), may_write.then_some(writes_at)]);
    }

    pub(super) fn is_contested(&self) -> bool {
        self.tcp.traffic.fork_owner.get().is_some_and(|owner| owner.is_contested())
    }

    /// Whether resent bytes are expected, and none of them can be read yet.
    pub(super) fn is_resend_in_transit(&self) -> bool {
        self.control.reader.expected_resend().is_some_and(|(deadline, _)| Instant::now() < deadline)
            && self.tcp.events() & READABLE == 0
    }

    /// Whether the kernel has all the resent bytes that it would have had by now without a lane.
    pub(super) fn has_resend_arrived(&self) -> bool {
        let Some((deadline, end)) = self.control.reader.expected_resend() else { return true };
        let events = self.tcp.events();
        let has_all =
            || events & (READ_ENDED | ERROR) != 0 || self.tcp.received() >= end || self.tcp.is_filling_up();
        Instant::now() >= deadline || (events & READABLE != 0 && has_all())
    }

    pub fn unread_on_lane(&mut self) -> usize {
        let is_on_lane = self.control.reader.source() != Source::Tcp;
        self.link.as_mut().filter(|_| is_on_lane).map_or(0, |link| link.unread())
    }

    /// Whether the next byte to read is the lane's.
    #[inline]
    pub(super) fn has_caught_up(&self) -> bool {
        self.control.reader.source() == Source::Lane { tcp_start: self.tcp.traffic.moved(Way::In) }
    }
}
