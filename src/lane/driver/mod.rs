//! Does the I/O of a lane's control plane. It feeds [`Control`] with what the link and the TCP socket show, and
//! carries out the actions that come back.
//!
//! This file has that loop, and the ways in which a lane can end. The program's calls build on it, in `send`,
//! `receive`, `readiness` and `closing`.

mod closing;
mod readiness;
mod receive;
pub mod send;

use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use super::link::{Link, Rendezvous};
use super::path::Path;
use super::protection;
use super::refill::Refill;
use super::tcp::{Orphan, Tcp};
use super::traffic::Way;
use crate::fd::fork_owner;
use crate::proto::lane::handshake::Ends;
use crate::proto::lane::{
    Action, Burst, Control, Heartbeat, Notes, Sample, SendWindow, Sink, Source, Stage, Verdict,
};
use crate::rdma::Take;
use crate::runtime::notify::{ANY, ERROR, Events, HUNG_UP, NOTED, READ_ENDED, READABLE, WRITABLE};
use crate::status::Reason;
use crate::sys::Errno;

/// How often the progress thread comes back to a refill or an orphan, and to a link that is being dialled again.
const KERNEL_RETRY: Duration = Duration::from_millis(1);
const LINK_RETRY: Duration = Duration::from_millis(250);
/// No honest peer makes one step take more actions than this.
const MAX_ACTIONS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaneState {
    Rendezvous,
    /// The peer was not found, and may be looked for again.
    Missed(Reason),
    Linked,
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
struct Exhaustion {
    reads: u64,
    writes: u64,
}

/// How far the program has come in giving up the socket.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Hold {
    Open,
    /// The descriptor stays open until the process has ended.
    Exiting,
    Closed,
}

pub struct Driver {
    pub tcp: Tcp,
    ends: Ends,
    path: Path,
    rendezvous: Option<Box<dyn Rendezvous>>,
    pub link: Option<Box<dyn Link>>,
    has_had_link: bool,
    control: Control,
    published: Notes,
    heartbeat: Heartbeat,
    burst: Option<Burst>,
    /// Why there is no link, or soon will be none.
    reason: Option<Reason>,
    /// There will be no further rendezvous.
    is_for_good: bool,
    hold: Hold,
    /// A child of `vfork` has asked for a fallback, for this reason.
    requested_fallback: Option<Reason>,
    /// While a refill goes on, the socket is neither read nor written.
    refill: Option<Refill>,
    orphan: Option<Orphan>,
    /// Where reads and writes went when a waiter last asked what to watch the kernel for.
    watched: (Source, Sink),
    exhaustion: Exhaustion,
    outbox: Outbox,
}

impl Driver {
    pub fn new(tcp: Tcp, ends: Ends, path: Path) -> Self {
        Self {
            tcp,
            ends,
            path,
            rendezvous: None,
            link: None,
            has_had_link: false,
            control: Control::new(path.stall_limit()),
            published: Notes::default(),
            heartbeat: Heartbeat::default(),
            burst: None,
            reason: None,
            is_for_good: false,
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
            _ if self.is_active() || holds_error => LaneState::Linked,
            Some(reason) if self.is_for_good => LaneState::Over(reason),
            Some(reason) => LaneState::Missed(reason),
            None => LaneState::Rendezvous,
        }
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
    fn notify(&mut self, events: Events) {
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
        let link_retry = self.link.as_ref()?.is_down().then(|| {
            let now = Instant::now();
            self.outbox
                .deadline
                .filter(|at| *at > now)
                .map_or(now + LINK_RETRY, |at| at.min(now + LINK_RETRY))
        });
        [self.control.deadline(), self.heartbeat.timer.deadline(), link_retry].into_iter().flatten().min()
    }

    /// Starts a rendezvous, unless one is under way or would be of no use.
    pub fn find_peer(&mut self, start: impl FnOnce() -> Result<Box<dyn Rendezvous>, Reason>) {
        if self.rendezvous.is_none() && self.link.is_none() && !self.is_for_good {
            let started = start();
            self.reason = started.as_ref().err().copied();
            self.rendezvous = started.ok();
            self.outbox.state = LaneState::Rendezvous;
            self.notify(0);
        }
    }

    fn join(&mut self, link: Box<dyn Link>) -> Result<(), Reason> {
        if let Some(owner) = self.tcp.traffic.fork_owner.get() {
            fork_owner::listen_for_contests()?;
            if !owner.link() {
                self.is_for_good = true;
                return Err(Reason::SharedWithAnotherProcess);
            } else if link.is_within_process() {
                owner.note_both_ends();
            }
        }
        self.control.handle_link(self.tcp.can_send(), Instant::now());
        // An epoll set may have looked at the socket before there was a link to ask for a wake-up.
        link.want(true, false);
        self.link = Some(link);
        self.is_for_good = true;
        Ok(())
    }

    /// Takes both directions back from the data plane, and tells the state machine what that has done.
    #[inline]
    pub fn reclaim(&mut self) {
        let (Some(link), Path::Shm) = (&mut self.link, self.path) else { return };
        let reads = link.reclaim();
        if reads.has_any {
            self.control.reader.handle_read();
        }
        self.exhaustion.reads += u64::from(reads.has_short);
    }

    /// Lends each direction to the data plane, on the descriptor given for it, if nothing but bytes is going on there.
    #[inline]
    pub fn lend(&mut self, [reads_at, writes_at]: [RawFd; 2]) {
        let (Some(link), Path::Shm) = (&mut self.link, self.path) else { return };
        let is_usable = self.hold == Hold::Open
            && self.refill.is_none()
            && self.tcp.fd() >= 0
            && self.tcp.error.is_none();
        let may_read = is_usable && self.control.reader.is_steady(self.tcp.traffic.moved(Way::In));
        let may_write = is_usable && self.control.sender.is_steady();
        link.lend([may_read.then_some(reads_at), may_write.then_some(writes_at)]);
    }

    /// Takes a step if the peer has news, or a round could be granted.
    #[inline]
    pub fn catch_up(&mut self) {
        let may_grant = || self.control.wants_to_grant() && self.tcp.traffic.is_clear(Way::In);
        if self.link.as_ref().is_some_and(|link| link.has_news()) || may_grant() {
            self.step();
        }
    }

    /// Brings everything up to date.
    pub fn step(&mut self) {
        self.notify(0);
        self.orphan.take_if(|orphan| orphan.finish());
        if let Some(outcome) = self.rendezvous.as_mut().and_then(|rendezvous| rendezvous.poll()) {
            self.rendezvous = None;
            if let Err(reason) = outcome.and_then(|link| self.join(link)) {
                self.reason = Some(reason);
            }
            self.notify(NOTED);
        }
        if self.refill.is_some() {
            return self.advance_refill();
        } else if self.link.is_none() {
            return;
        }
        if self.is_contested() {
            self.begin_leaving(Reason::SharedWithAnotherProcess, true);
        }
        let before = self.control;
        self.run_control();
        let source = self.control.reader.source();
        // A grant changes nothing for readers, and they would take it for an edge.
        if source != before.reader.source() && source != Source::Granted {
            self.notify(READABLE | READ_ENDED);
        }
        if self.control.sender.sink() != before.sender.sink() {
            self.notify(WRITABLE);
        }
        if self.control.states() != before.states() || self.control.peer() != before.peer() {
            self.notify(NOTED);
        }
    }

    fn is_contested(&self) -> bool {
        self.tcp.traffic.fork_owner.get().is_some_and(|owner| owner.is_contested())
    }

    /// Polls the state machines until they are at rest.
    fn run_control(&mut self) {
        self.control.wake();
        for _ in 0..MAX_ACTIONS {
            self.publish();
            let (Some(link), None) = (&mut self.link, &self.refill) else { return };
            let sender = &mut self.control.sender;
            if sender.is_blocked() {
                link.want(false, true);
            }
            let view = link.view();
            let window = if sender.sink() == Sink::Lane { link.send_window() } else { SendWindow::default() };
            // This fallback has no time limit, which such a link might miss.
            if link.is_unreliable() && !sender.status().is_retired {
                self.reason.get_or_insert(Reason::Unreliable);
                sender.leave_for_good();
                continue;
            }
            let now = Instant::now();
            let Some(action) = self.control.poll(&view, window, now) else { return };
            self.carry_out(action, now);
        }
        self.publish();
    }

    fn carry_out(&mut self, action: Action, now: Instant) {
        use Action::*;
        if matches!(action, Reset | Recall | Resend { .. } | Skip | Refill { .. }) && self.has_lost_socket() {
            return;
        }
        let Some(link) = &mut self.link else { return };
        match action {
            Publish => {}
            Reset => self.reset(),
            GiveUpOnPeer => self.begin_leaving(Reason::PeerHasNoRsock, true),
            End => self.end(),
            Recall => {
                let bytes = link.recall();
                self.control.sender.handle_recalled(bytes.len());
                self.keep_totals();
                self.tcp.owe(bytes);
            }
            Resend { is_urgent } => {
                if self.tcp.resend(is_urgent) {
                    self.control.sender.handle_resent();
                }
            }
            CheckKilledPeer => self.check_killed_peer(now),
            CheckReader => {
                let has_unconsumed = link.has_unconsumed();
                self.control.sender.handle_unconsumed(has_unconsumed, link.acknowledged(), now);
                if self.control.sender.is_steady() {
                    self.heartbeat.start(now);
                }
            }
            WakeWriter => self.notify(WRITABLE),
            SendFin => self.send_fin(),
            OfferGrant if !self.tcp.traffic.is_clear(Way::In) => {}
            OfferGrant => match self.tcp.has_seen_all(Way::In) {
                Some(true) => self.control.reader.grant(),
                Some(false) => self.begin_leaving(Reason::Bypassed, true),
                None => {}
            },
            Skip => {
                self.control.reader.handle_skipped(link.unread());
                link.skip();
            }
            CheckArrival if self.has_resend_arrived() => self.control.reader.handle_arrival(),
            CheckArrival => {}
            Refill { tcp_start } => self.start_refill(tcp_start),
        }
    }

    /// Tells the peer of a new status.
    fn publish(&mut self) {
        let status = self.control.status();
        if let Some(link) = &mut self.link
            && std::mem::replace(&mut self.published, status) != status
        {
            link.publish(status);
        }
        if self.control.sender.sink() == Sink::Tcp {
            self.tcp.forgive();
        }
    }

    /// A step for the progress thread, which also does the work that no call of the program's waits for.
    pub fn review(&mut self) {
        if let Some(reason) = self.requested_fallback.take() {
            self.fall_back(reason);
        } else if self.link.is_none() && self.is_contested() {
            self.fall_back(Reason::SharedWithAnotherProcess);
        }
        self.step();
        let now = Instant::now();
        if self.heartbeat.timer.take_expired(now) && !self.has_lost_socket() {
            self.beat(now);
        }
        // TCP may know that the link is down because the peer is dead.
        if self.link.as_ref().is_some_and(|link| link.is_down()) {
            self.ask_kernel();
        }
    }

    fn beat(&mut self, now: Instant) {
        let (Some(link), false) = (&mut self.link, self.control.is_leaving()) else { return };
        let sample = Sample {
            written: self.tcp.traffic.on_lane(Way::Out),
            peer_progress: (link.acknowledged(), self.tcp.traffic.on_lane(Way::In)),
            unanswered_probes: self.tcp.unanswered_probes(),
        };
        match self.heartbeat.beat(sample, now) {
            Verdict::FallBack => return self.fall_back(Reason::AnchorSilent),
            // The kernel applies a new IPsec policy to a connection when that next sends, as a probe has just done.
            Verdict::Probe { is_flowing: true }
                if self.path == Path::Rdma && protection::applies(self.tcp.fd(), &self.ends) =>
            {
                return self.fall_back(Reason::Protected);
            }
            Verdict::Probe { .. } => self.tcp.start_probing(),
            Verdict::Rest => {
                self.tcp.stop_probing();
                // An idle lane gives back the memory that a burst took, as soon as the reader is done with it.
                if !link.trim() {
                    self.heartbeat.start(now);
                }
            }
        }
        // A firewall may have answered with a reset.
        self.ask_kernel();
    }

    /// Whether resent bytes are expected, and none of them can be read yet.
    fn is_resend_in_transit(&self) -> bool {
        self.control.reader.expected_resend().is_some_and(|(deadline, _)| Instant::now() < deadline)
            && self.tcp.events() & READABLE == 0
    }

    /// Whether the kernel has all the resent bytes that it would have had by now without a lane.
    fn has_resend_arrived(&self) -> bool {
        let Some((deadline, end)) = self.control.reader.expected_resend() else { return true };
        let events = self.tcp.events();
        let has_all =
            || events & (READ_ENDED | ERROR) != 0 || self.tcp.received() >= end || self.tcp.is_filling_up();
        Instant::now() >= deadline || (events & READABLE != 0 && has_all())
    }

    fn check_killed_peer(&mut self, now: Instant) {
        let events = self.tcp.events();
        // After a shutdown of reading, the kernel reports the end of the stream whether or not a FIN has come.
        let has_fin = events & READ_ENDED != 0 && !(self.control.reader.is_shut() && self.tcp.can_receive());
        if events & ERROR != 0 || !has_fin {
            self.control.sender.handle_no_fin(events & ERROR != 0, now);
        } else if self.tcp.unread() > 0 {
            // Aborting would discard what the kernel holds. A refill puts the reset behind those bytes.
            self.tcp.error = Some(Errno::CONNRESET);
            self.begin_leaving(Reason::Reset, true);
            self.give_up(Reason::Reset);
        } else {
            self.reset();
        }
    }

    /// Keeps the byte counts of `TCP_INFO` from falling in what comes next.
    fn keep_totals(&mut self) {
        let received = self.tcp.received();
        // A peer that is leaving may already have resent what is unread on the lane.
        let sending = self.link.as_mut().map(|link| link.view().peer.sending);
        let resent = sending
            .filter(|sending| matches!(sending.stage, Stage::Leaving | Stage::Idle))
            .map_or(0, |sending| received.saturating_sub(sending.tcp_start));
        let unread = (self.unread_on_lane() as u64).saturating_sub(resent);
        // The kernel counts a FIN as a byte, but one that is about to become a reset was never sent on Linux.
        let is_resetting = self.control.sender.awaits_peer_fin() || self.tcp.error.is_some();
        let has_false_fin =
            is_resetting && self.tcp.events() & (READ_ENDED | ERROR) == READ_ENDED && !self.tcp.can_receive();
        self.tcp.traffic.keep_totals(received.saturating_sub(has_false_fin.into()) + unread);
    }

    pub fn unread_on_lane(&mut self) -> usize {
        let is_on_lane = self.control.reader.source() != Source::Tcp;
        self.link.as_mut().filter(|_| is_on_lane).map_or(0, |link| link.unread())
    }

    /// Whether the next byte to read is the lane's.
    #[inline]
    fn has_caught_up(&self) -> bool {
        self.control.reader.source() == Source::Lane { tcp_start: self.tcp.traffic.moved(Way::In) }
    }

    /// Finds out whether the socket was closed where no hook saw it, and if so leaves the lane without touching the
    /// descriptor again. The peer then does as if this process had been killed, which in shared memory loses nothing.
    pub fn has_lost_socket(&mut self) -> bool {
        let is_lost = self.is_active() && !self.tcp.is_still_open();
        if is_lost {
            self.orphan = self.tcp.take_orphan();
            self.tcp.let_go();
            self.reason = Some(Reason::Bypassed);
            self.refill = None;
            self.tcp.error = None;
            self.control.reader.abandon();
            self.give_up(Reason::Bypassed);
            if let Some(owner) = self.tcp.traffic.fork_owner.get() {
                owner.abandon();
            }
        }
        is_lost
    }

    /// Returns the kernel's readiness bits for the socket, after acting on any that the peer's status does not explain.
    fn ask_kernel(&mut self) -> Events {
        const NOT_OPEN: Events = libc::POLLNVAL as Events;
        if self.refill.is_some() {
            return 0;
        }
        let events = self.tcp.events();
        if self.link.is_none() || events & (READABLE | HUNG_UP | NOT_OPEN) == 0 {
            return events;
        } else if self.has_lost_socket() {
            return 0;
        }
        let sink = self.control.sender.sink();
        self.step();
        let (sender, reader) = (self.control.sender, self.control.reader);
        let has_caught_up = self.has_caught_up();
        let (Some(link), None, true) = (&mut self.link, &self.refill, sender.sink() == sink) else {
            return self.ask_kernel();
        };
        let is_round_open =
            matches!(reader.source(), Source::Granted | Source::Lane { .. }) && !reader.is_finishing();
        if events & HUNG_UP != 0 && (events & ERROR != 0 || !sender.has_sent_fin()) {
            self.give_up(Reason::PeerLeft);
        } else if is_round_open && has_caught_up && events & READABLE != 0 && self.tcp.unread() > 0 {
            // The peer may have resent the bytes since the step, or have died and left its socket to another process.
            link.check_peer();
            self.step();
            if self.has_caught_up() && !self.control.reader.is_finishing() {
                self.reset();
            }
        } else if is_round_open && events & READ_ENDED != 0 {
            link.lose();
        } else {
            return events;
        }
        self.step();
        if self.refill.is_some() { 0 } else { self.tcp.events() }
    }

    /// Starts returning both directions to TCP for good, unread bytes included.
    pub fn fall_back(&mut self, reason: Reason) {
        self.notify(ANY);
        if self.has_lost_socket() || self.refill.is_some() {
            return;
        }
        if self.link.is_none() && !self.is_for_good {
            // The reason for which an earlier rendezvous failed is no longer why the connection is on TCP.
            self.reason = None;
        }
        self.begin_leaving(reason, true);
        if self.link.is_some() { self.step() } else { self.end() }
    }

    fn begin_leaving(&mut self, reason: Reason, has_next_reader: bool) {
        self.reason.get_or_insert(reason);
        self.tcp.stop_probing();
        self.control.fall_back(has_next_reader, Instant::now());
    }

    fn send_fin(&mut self) {
        self.control.sender.handle_fin_sent();
        let _ = self.tcp.shutdown(false, true);
    }

    /// Resets the connection. What has arrived on the lane can still be read.
    fn reset(&mut self) {
        self.keep_totals();
        self.tcp.abort();
        self.reason = Some(Reason::Reset);
        self.give_up(Reason::Reset);
    }

    /// Resets the connection, and gives up on what is unread.
    fn fail(&mut self) {
        self.refill = None;
        self.control.abort();
        self.tcp.abort();
        self.reason = Some(Reason::Reset);
        self.give_up(Reason::Reset);
    }

    /// The TCP connection is over. Only the bytes that have already arrived are of any use.
    fn give_up(&mut self, reason: Reason) {
        self.reason.get_or_insert(reason);
        self.tcp.forgive();
        let (reader, peer) = (&self.control.reader, self.control.peer().sending);
        let tcp_start = match reader.source() {
            Source::Lane { tcp_start } => Some(tcp_start),
            // Over RDMA the sender may have begun to resend, and its status may not have arrived.
            Source::Wait if reader.is_finishing() || self.path == Path::Shm => {
                peer.is_on_lane().then_some(peer.tcp_start)
            }
            _ => None,
        };
        let has_unread = self.link.as_mut().is_some_and(|link| link.unread() > 0);
        let read = self.tcp.traffic.moved(Way::In);
        let has_arrived = |start: &u64| (read..=read + self.tcp.unread() as u64).contains(start);
        self.control.handle_reset(tcp_start.filter(|start| has_unread && has_arrived(start)));
        self.notify(ANY);
        match &mut self.link {
            Some(link) if self.control.reader.is_finishing() => link.lose(),
            _ => self.end(),
        }
    }

    /// Drops the link, and leaves the connection on TCP for good.
    fn end(&mut self) {
        // The next reader may pass no hook, and must find the error in the kernel.
        let has_next_reader = self.control.is_leaving() && self.hold != Hold::Closed;
        if has_next_reader && self.tcp.error == Some(Errno::CONNRESET) && self.refill.is_none() {
            if let Some(link) = &mut self.link {
                link.skip();
            }
            return self.start_refill(self.tcp.traffic.moved(Way::In));
        }
        self.tcp.stop_probing();
        if self.link.take().is_some() {
            if self.control.sender.is_shut() && !self.control.sender.has_sent_fin() {
                self.send_fin();
            }
            self.has_had_link = true;
        }
        // While the program holds the socket, its anchor ends the ownership, after it has seen to the epoll sets.
        if let Some(owner) = self.tcp.traffic.fork_owner.get()
            && self.hold != Hold::Open
            && self.has_had_link
            && owner.is_mine()
        {
            owner.end();
        }
        self.reason.get_or_insert(Reason::PeerLeft);
        self.rendezvous = None;
        self.is_for_good = true;
        if self.hold == Hold::Closed {
            self.tcp.let_go();
        }
    }

    /// Starts moving the lane's unread bytes, which follow `tcp_start`, into the kernel's socket.
    fn start_refill(&mut self, tcp_start: u64) {
        let mut bytes = Vec::new();
        if let Some(link) = &mut self.link {
            let unread = link.unread();
            if bytes.try_reserve_exact(unread).is_err() {
                return self.fail();
            }
            bytes.resize(unread, 0);
            let len = link.read(&mut [&mut bytes], 0, Take { copy: true, consume: false });
            bytes.truncate(len);
        }
        let ahead = tcp_start.wrapping_sub(self.tcp.traffic.moved(Way::In)) as usize;
        self.keep_totals();
        self.tcp.stop_probing();
        self.refill = Some(Refill::new(self.ends, self.path, bytes, ahead, self.tcp.error.take().is_some()));
        self.advance_refill();
    }

    fn advance_refill(&mut self) {
        self.notify(0);
        match self.refill.as_mut().map(|refill| refill.advance(self.tcp.fd())) {
            Some(Ok(true)) => {
                self.refill = None;
                self.tcp.traffic.handle_refill(self.tcp.can_send());
                let _ = self.tcp.shutdown(self.control.reader.is_shut(), self.control.sender.is_shut());
                self.control.reader.abandon();
                self.give_up(Reason::PeerLeft);
            }
            Some(Err(_)) => self.fail(),
            Some(Ok(false)) | None => {}
        }
    }
}
