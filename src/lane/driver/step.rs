//! Feeds the state machines with what the link and the TCP socket show, and carries out the actions that come back.

use std::time::Instant;

use super::state::{Driver, Hold};
use crate::fd::fork_owner;
use crate::lane::link::{Link, Rendezvous, Silence};
use crate::lane::path::{Path, RENDEZVOUS_LIMIT};
use crate::lane::protection;
use crate::lane::traffic::Way;
use crate::proto::lane::{Action, Sample, SendWindow, Sink, Source, Verdict};
use crate::runtime::notify::{ANY, ERROR, Events, HUNG_UP, READ_ENDED, READABLE, STATE_CHANGED, WRITABLE};
use crate::status::Reason;
use crate::sys::Errno;

/// No honest peer makes one step take more actions than this.
const MAX_ACTIONS: usize = 32;

impl Driver {
    fn join(&mut self, link: Box<dyn Link>) -> Result<(), Reason> {
        // Over the network a join names only the addresses, which a later connection may have by now.
        if self.path == Path::Rdma && !(self.tcp.is_still_open() && self.tcp.is_connected()) {
            self.is_for_good = true;
            return Err(Reason::Closed);
        }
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
        link.want(Way::In);
        self.link = Some(link);
        self.is_for_good = true;
        Ok(())
    }

    /// Starts a rendezvous if need be, and takes it as far as it goes without waiting.
    pub fn find_peer(
        &mut self,
        may_search: bool,
        start: impl FnOnce() -> Result<Box<dyn Rendezvous>, Reason>,
    ) {
        self.start_rendezvous(start);
        self.step();
        if let (Some(rendezvous), true) = (&mut self.rendezvous, may_search)
            && let Err(reason) = rendezvous.search_until(self.tcp.fd(), Instant::now() + RENDEZVOUS_LIMIT)
        {
            self.rendezvous = None;
            self.reason = Some(reason);
        }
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
        if let Some(outcome) = self.rendezvous.as_mut().and_then(|rendezvous| rendezvous.poll(self.tcp.fd()))
        {
            self.rendezvous = None;
            if let Err(reason) = outcome.and_then(|link| self.join(link)) {
                self.reason = Some(reason);
            }
            self.notify(STATE_CHANGED);
        }
        self.is_on_trial = self.rendezvous.as_mut().is_some_and(|rendezvous| rendezvous.trial().is_some());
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
        if self.tcp.traffic.fork_owner.get().is_some() && self.has_last_bytes() {
            self.begin_leaving(Reason::PeerLeft, true);
            self.run_control();
        }
        let source = self.control.reader.source();
        if matches!(source, Source::Lane { .. }) {
            self.calls_on_tcp[Way::In as usize] = 0;
        }
        // A grant changes nothing for readers, and they would take it for an edge.
        if source != before.reader.source() && source != Source::Granted {
            self.notify(READABLE | READ_ENDED);
        }
        if let Some(link) = self.link.as_ref().filter(|link| !link.is_ending() && !self.control.is_leaving())
        {
            self.obstacle = link.obstacle();
        }
        if self.control.sender.sink() != before.sender.sink() {
            self.write_held_since = None;
            self.notify(WRITABLE);
        }
        if self.control.states() != before.states() || self.control.peer() != before.peer() {
            self.notify(STATE_CHANGED);
        }
    }

    /// Whether the peer has died, and the end of the stream is on the lane and nowhere else. Other processes that hold
    /// the socket could not get those bytes once this one had died too.
    pub fn has_last_bytes(&mut self) -> bool {
        let is_finishing = self.control.reader.is_finishing() && !self.control.is_leaving();
        is_finishing && self.path == Path::Shm && self.unread_on_lane() > 0 && !self.tcp.can_receive()
    }

    /// Polls the state machines until they are at rest.
    fn run_control(&mut self) {
        self.control.wake();
        for _ in 0..MAX_ACTIONS {
            self.publish();
            let (Some(link), None) = (&mut self.link, &self.refill) else { return };
            let sender = &mut self.control.sender;
            if sender.is_blocked() {
                link.want(Way::Out);
            }
            let view = link.view();
            let window = if sender.sink() == Sink::Lane { link.send_window() } else { SendWindow::default() };
            if let Some(obstacle) = view.peer.sending.obstacle.filter(|_| view.peer.sending.is_last_round) {
                self.reason.get_or_insert(Reason::of_peer(obstacle));
            }
            // The link's own end limits this fallback.
            if link.is_ending() && !sender.status().is_last_round {
                self.reason.get_or_insert(Reason::PeerLeft);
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
                if self.hold == Hold::Open || !bytes.is_empty() {
                    self.keep_totals();
                }
                // The program's own time-outs must apply to what TCP now carries.
                if self.path == Path::Rdma {
                    self.tcp.stop_probing();
                }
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
    pub(super) fn publish(&mut self) {
        self.control.sender.explain(self.explanation());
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
        // TCP may know that the path has failed because the peer is dead.
        if self.link.as_ref().is_some_and(|link| link.is_cut()) {
            self.ask_kernel();
            self.check_time_out(now);
        }
    }

    /// Ends the connection as TCP would, if the program's bytes have gone unacknowledged for too long.
    fn check_time_out(&mut self, now: Instant) {
        let Some(Silence { since, has_lost_bytes }) = self.link.as_ref().and_then(|link| link.silence())
        else {
            return;
        };
        let since = if has_lost_bytes { Some(since) } else { self.write_held_since };
        if since.is_some_and(|since| now - since >= self.tcp.user_timeout()) && !self.has_lost_socket() {
            self.keep_totals();
            self.tcp.time_out();
            self.reason = Some(Reason::Other(Errno::TIMEDOUT));
            self.give_up(Reason::Reset);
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
                // An idle lane gives back its buffers, as soon as the reader is done with them.
                if !link.trim() {
                    self.heartbeat.start(now);
                }
            }
        }
        // A firewall may have answered with a reset.
        self.ask_kernel();
    }

    fn check_killed_peer(&mut self, now: Instant) {
        let events = self.tcp.events();
        // After a shutdown of reading, the kernel reports the end of the stream whether or not a FIN has come.
        let has_fin = events & READ_ENDED != 0 && !(self.control.reader.is_shut() && self.tcp.can_receive());
        // We have sent no FIN, so a hang-up is a reset. The program may have had its error already.
        let is_reset = events & (ERROR | HUNG_UP) != 0;
        if is_reset || !has_fin {
            self.control.sender.handle_no_fin(is_reset, now);
        } else if self.tcp.unread() > 0 {
            // Aborting would discard what the kernel holds. A refill puts the reset behind those bytes.
            self.tcp.error = Some(Errno::CONNRESET);
            self.begin_leaving(Reason::Reset, true);
            self.give_up(Reason::Reset);
        } else {
            self.reset();
        }
    }

    /// Returns the kernel's readiness bits for the socket, after acting on any that the peer's status does not explain.
    pub(super) fn ask_kernel(&mut self) -> Events {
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
        let is_round_open = reader.is_round_open();
        if self.has_given_up {
            // The lane is kept only for its unread bytes. Acting on the reset again would wake waiters without end.
            return events;
        } else if events & HUNG_UP != 0 && (events & ERROR != 0 || !sender.has_sent_fin()) {
            self.give_up(Reason::PeerLeft);
        } else if is_round_open && has_caught_up && events & READABLE != 0 && self.tcp.unread() > 0 {
            // The peer may have resent the bytes since the step, or have died and left its socket to another process.
            link.check_peer();
            self.step();
            if self.has_caught_up() && !self.control.reader.is_finishing() && !self.awaits_explanation() {
                self.reset();
            }
        } else if is_round_open && events & READ_ENDED != 0 {
            link.handle_fin();
        } else {
            return events;
        }
        self.step();
        match self.refill {
            Some(_) => 0,
            None if self.awaits_explanation() => self.tcp.events() & !(READ_ENDED | HUNG_UP),
            None => self.tcp.events(),
        }
    }

    /// Whether what follows on TCP must be kept from the program, until the peer has said if lane bytes come before it.
    pub(super) fn awaits_explanation(&self) -> bool {
        self.control.reader.is_round_open()
            && self.link.as_ref().is_some_and(|link| link.awaits_explanation())
    }

    /// Ends the rounds of both directions, while [`Traffic::is_lent`] keeps others from starting. Returns true once the
    /// kernel has the whole stream.
    ///
    /// [`Traffic::is_lent`]: crate::lane::Traffic::is_lent
    pub fn pause(&mut self) -> bool {
        if self.link.is_some() && !self.has_lost_socket() {
            self.step();
            self.control.sender.leave();
            self.control.reader.pause();
            self.tcp.stop_probing();
            self.step();
        }
        let is_on_tcp =
            self.control.sender.sink() == Sink::Tcp && self.control.reader.source() == Source::Tcp;
        self.refill.is_none() && self.tcp.error.is_none() && is_on_tcp && self.has_resend_arrived()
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
}
