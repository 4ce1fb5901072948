//! The ways in which a lane ends: in good order, with a reset, with a refill, or with the loss of its descriptor.

use std::time::Instant;

use super::state::{Driver, Hold};
use crate::lane::path::Path;
use crate::lane::refill::{Peer, Refill};
use crate::lane::traffic::Way;
use crate::proto::lane::{Health, Source, Stage};
use crate::rdma::Take;
use crate::runtime::notify::{ANY, ERROR, READ_ENDED};
use crate::status::Reason;
use crate::sys::Errno;

impl Driver {
    /// Keeps the byte counts of `TCP_INFO` from falling in what comes next.
    pub(super) fn keep_totals(&mut self) {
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

    /// Finds out whether the socket was closed where no hook saw it, and if so leaves the lane without touching the
    /// descriptor again. The peer then does as if this process had been killed, which in shared memory loses nothing.
    pub fn has_lost_socket(&mut self) -> bool {
        let is_due = self.is_active() && !std::mem::replace(&mut self.has_checked_socket, true);
        let is_lost = is_due && !self.tcp.is_still_open();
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

    pub(super) fn begin_leaving(&mut self, reason: Reason, has_next_reader: bool) {
        self.reason.get_or_insert(reason);
        self.tcp.stop_probing();
        self.control.fall_back(has_next_reader, Instant::now());
    }

    pub(super) fn send_fin(&mut self) {
        self.control.sender.handle_fin_sent();
        let _ = self.tcp.shutdown(false, true);
    }

    /// Resets the connection. What has arrived on the lane can still be read.
    pub(super) fn reset(&mut self) {
        self.keep_totals();
        self.tcp.abort();
        self.reason = Some(Reason::Reset);
        self.give_up(Reason::Reset);
    }

    /// Resets the connection, and gives up on what is unread.
    pub(super) fn fail(&mut self) {
        self.refill = None;
        self.control.abort();
        self.tcp.abort();
        self.reason = Some(Reason::Reset);
        self.give_up(Reason::Reset);
    }

    /// The TCP connection is over. Only the bytes that have already arrived are of any use.
    pub(super) fn give_up(&mut self, reason: Reason) {
        self.reason.get_or_insert(reason);
        self.has_given_up = true;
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
    pub(super) fn end(&mut self) {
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
    pub(super) fn start_refill(&mut self, tcp_start: u64) {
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
        let peer = match self.link.as_mut().map(|link| link.view().health) {
            _ if self.path == Path::Shm => Peer::OnThisHost,
            health => Peer::Remote { has_left: health == Some(Health::Deserted) },
        };
        self.refill = Some(Refill::new(self.ends, peer, bytes, ahead, self.tcp.error.take().is_some()));
        self.advance_refill();
    }

    pub(super) fn advance_refill(&mut self) {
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
