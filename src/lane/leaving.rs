//! The program's ways off a lane: exposure, close and shutdown.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::Way;
use super::driver::Driver;
use super::refill::Refill;
use crate::proto::lane::Source;
use crate::rdma::Take;
use crate::runtime::notify::ANY;
use crate::status::Reason;
use crate::sys::Result;

impl Driver {
    pub fn fall_back(&mut self, reason: Reason) {
        self.stir(ANY);
        if self.has_lost_socket() || self.refill.is_some() {
            return;
        } else if self.link.is_none() {
            self.reason = Some(self.reason.filter(|_| self.is_for_good).unwrap_or(reason));
            self.is_leaving = true;
            return self.end();
        }
        self.begin_leaving(reason, true);
        self.step();
    }

    pub fn request_fallback(&mut self, reason: Reason) -> bool {
        let is_idle = !self.is_active() && self.rendezvous.is_none() && self.tcp.error.is_none();
        if is_idle {
            self.fall_back(reason);
        } else {
            self.requested_fallback = Some(reason);
        }
        is_idle
    }

    /// Whether the lane still has bytes or work.
    pub fn is_active(&self) -> bool {
        self.link.is_some() || self.refill.is_some()
    }

    pub fn close(&mut self, is_exiting: bool) {
        self.is_released = true;
        if self.is_active() && !self.has_lost_socket() {
            self.step();
        }
        self.stir(0);
        let is_shared = self.tcp.traffic.fork_owner.get().is_some();
        let is_on_lane = self.life.source() != Source::Tcp;
        if !is_shared {
            // Nobody is left to be told.
            self.tcp.error = None;
        }
        match &mut self.link {
            None => _ = self.reason.get_or_insert(Reason::PeerHasNoRsock),
            Some(link) => {
                if !is_shared && is_on_lane && link.unread() > 0 {
                    self.tcp.reset_at_close();
                }
                self.begin_leaving(Reason::Closed, is_shared);
                self.step();
            }
        }
        if !is_exiting && self.is_active() && self.tcp.keep().is_err() {
            // Another thread has taken the last descriptor since the caller looked. Bytes may now be lost.
            self.is_closed = true;
            self.fail();
        }
        self.is_closed = !is_exiting;
        if !self.is_active() {
            self.end();
        }
    }

    /// Resets the connection, and gives up on what is unread.
    fn fail(&mut self) {
        self.refill = None;
        self.life.abandon_inbound();
        self.tcp.abort();
        (self.reason, self.is_leaving) = (Some(Reason::Reset), false);
        self.give_up(Reason::Reset);
    }

    /// Starts moving the lane's unread bytes, which follow `tcp_start`, into the kernel's socket.
    pub fn start_refill(&mut self, tcp_start: u64) {
        let (mut bytes, unread) = (Vec::new(), self.link.as_mut().map_or(0, |link| link.unread()));
        if bytes.try_reserve_exact(unread).is_err() {
            return self.fail();
        }
        bytes.resize(unread, 0);
        let len = self
            .link
            .as_mut()
            .map_or(0, |link| link.read(&mut [&mut bytes], 0, Take { copy: true, consume: false }));
        bytes.truncate(len);
        let ahead = tcp_start.wrapping_sub(self.tcp.traffic.moved(Way::In)) as usize;
        self.note_totals();
        self.tcp.stop_probing();
        self.refill = Some(Refill::new(self.ends, self.path, bytes, ahead, self.tcp.error.take().is_some()));
        self.advance_refill();
    }

    pub fn advance_refill(&mut self) {
        self.stir(0);
        match self.refill.as_mut().map(|refill| refill.advance(self.tcp.fd())) {
            Some(Ok(true)) => {
                self.refill = None;
                self.tcp.traffic.is_refilled.store(true, Relaxed);
                let _ = self.tcp.shutdown(self.is_read_shut, self.is_write_shut);
                self.life.abandon_inbound();
                self.give_up(Reason::PeerLeft);
            }
            Some(Err(_)) => self.fail(),
            Some(Ok(false)) | None => {}
        }
    }

    pub fn abort(&mut self) {
        (self.is_leaving, self.refill, self.tcp.error) = (false, None, None);
        self.life.abandon_inbound();
        if self.link.is_some() {
            // First, so that the peer does not take the end of the link for the end of the stream.
            self.tcp.abort();
        }
        self.give_up(Reason::Closed);
    }

    pub fn stop_reading(&mut self) -> bool {
        self.step();
        let Some(link) = &mut self.link else { return false };
        let has_unread = self.life.source() != Source::Tcp && link.unread() > 0;
        self.life.retire_inbound();
        self.fallback_requested_at.get_or_insert_with(Instant::now);
        self.step();
        has_unread
    }

    pub fn shutdown(&mut self, read: bool, write: bool) -> Result<()> {
        self.is_read_shut |= read;
        // The kernel gives an edge to writers too.
        self.exhaustion.writes += 1;
        if read && self.link.is_some() && !self.life.notes().reading.is_retired {
            self.stop_reading();
        }
        if write && self.link.is_some() {
            self.life.retire_outbound();
            self.step();
        }
        self.stir(ANY);
        let may_end = self.link.as_mut().is_none_or(|link| self.life.may_end_stream(&link.view()));
        self.is_write_shut |= write;
        if self.refill.is_some() {
            return Ok(());
        }
        self.has_sent_fin |= write && may_end;
        self.tcp.shutdown(read, write && may_end)
    }

    /// Whether it is on its way back to TCP, and has not arrived.
    pub fn is_leaving(&mut self) -> bool {
        self.step();
        self.refill.is_some() || (self.is_leaving && self.link.is_some())
    }

    pub fn is_settled(&mut self, wholly: bool) -> bool {
        self.step();
        !self.is_active()
            || (!wholly && self.refill.is_none() && self.life.source() == Source::Tcp && self.has_landed())
    }
}
