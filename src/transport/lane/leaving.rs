//! The program's ways off a lane: exposure, close and shutdown.

use std::time::Instant;

use super::driver::Driver;
use crate::proto::lane::Source;
use crate::runtime::notify::ANY;
use crate::status::Reason;
use crate::sys::Result;

impl Driver {
    pub fn retire(&mut self, reason: Reason) {
        self.stir(ANY);
        if self.link.is_none() {
            self.reason = Some(self.reason.filter(|_| self.is_for_good).unwrap_or(reason));
            return self.end();
        }
        self.begin_leaving(reason, true);
        self.step();
    }

    pub fn request_retirement(&mut self, reason: Reason) -> bool {
        let is_idle = self.link.is_none() && self.meeting.is_none();
        if is_idle {
            self.retire(reason);
        } else if !self.is_leaving {
            self.requested_retirement = Some(reason);
        }
        is_idle
    }

    pub fn close(&mut self, is_exiting: bool) {
        if self.link.is_some() {
            self.step();
        }
        self.stir(0);
        let is_shared = self.tcp.traffic.claim.get().is_some();
        let is_on_lane = self.life.source() != Source::Tcp;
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
        if !is_exiting && self.link.is_some() && self.tcp.keep().is_err() {
            // Another thread has taken the last descriptor since the caller looked. Bytes may now be lost.
            self.life.abandon_inbound();
            self.reset();
        }
        self.is_closed = !is_exiting;
        if self.link.is_none() {
            self.end();
        }
    }

    pub fn abort(&mut self) {
        self.is_leaving = true;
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
        self.hurry.get_or_insert_with(Instant::now);
        self.step();
        has_unread
    }

    pub fn shutdown(&mut self, read: bool, write: bool) -> Result<()> {
        self.is_read_shut |= read;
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
        self.has_sent_fin |= write && may_end;
        self.tcp.shutdown(read, write && may_end)
    }

    /// Whether it is on its way back to TCP, and has not arrived.
    pub fn is_leaving(&mut self) -> bool {
        self.step();
        self.is_leaving && self.link.is_some()
    }

    pub fn is_settled(&mut self, wholly: bool) -> bool {
        self.step();
        self.link.is_none() || (!wholly && self.life.source() == Source::Tcp && self.landing.is_none())
    }
}
