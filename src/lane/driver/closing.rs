//! The program's ways off a lane: `close`, `shutdown`, and waiting for a fallback.

use std::time::{Duration, Instant};

use super::state::{Driver, Hold};
use crate::config::settings;
use crate::lane::path::Path;
use crate::proto::lane::{Sink, Source};
use crate::runtime::notify::ANY;
use crate::runtime::spin_budget;
use crate::status::Reason;
use crate::sys::Result;

/// About what it takes to send bytes again over TCP and to read them there: a fixed time, and then a rate.
const RESEND_TIME: Duration = Duration::from_micros(5);
const RESENT_PER_NANOSECOND: u64 = 2;
/// A reader that takes nothing for this long is not at work.
const READER_PAUSE: Duration = Duration::from_micros(20);

impl Driver {
    /// Leaves a fallback to the progress thread. True if there is no need, since the lane is over.
    pub fn request_fallback(&mut self, reason: Reason) -> bool {
        let is_idle = !self.is_active() && self.rendezvous.is_none() && self.tcp.error.is_none();
        if is_idle {
            self.fall_back(reason);
        } else {
            self.requested_fallback = Some(reason);
        }
        is_idle
    }

    pub fn close(&mut self, is_exiting: bool) {
        // Until the end of this call, the descriptor is open in either case.
        if self.hold == Hold::Open {
            self.hold = Hold::Exiting;
        }
        if self.is_active() && !self.has_lost_socket() {
            self.await_reader();
            self.step();
        }
        self.notify(0);
        let is_shared = self.tcp.traffic.fork_owner.get().is_some();
        if !is_shared {
            // Nobody is left to be told.
            self.tcp.error = None;
        }
        if self.link.is_some() {
            if !is_shared && self.unread_on_lane() > 0 {
                self.tcp.reset_at_close();
            } else if let Some(link) = self.link.as_mut().filter(|_| !is_shared && !is_exiting) {
                link.handle_close();
            }
            if !is_shared && self.is_resend_doomed() {
                self.control.sender.end_on_lane();
            }
            self.begin_leaving(Reason::Closed, is_shared);
            self.step();
        } else {
            self.reason.get_or_insert(Reason::PeerHasNoRsock);
        }
        if !is_exiting {
            self.hold = Hold::Closed;
            if self.is_active() && self.tcp.keep().is_err() {
                // Another thread has taken the last descriptor since the caller looked. Bytes may now be lost.
                self.fail();
            }
        }
        if !self.is_active() {
            self.end();
        }
    }

    /// Whether the peer can already read bytes that a close would resend just ahead of a reset. TCP does not
    /// retransmit after a reset, so one late or dropped packet would lose them.
    fn is_resend_doomed(&mut self) -> bool {
        // Over RDMA the reader's cursor is not known without asking.
        let may_be_unread =
            self.path == Path::Rdma || self.link.as_mut().is_some_and(|link| link.unconsumed() > 0);
        self.control.sender.sink() == Sink::Lane && may_be_unread && self.tcp.would_reset_at_close()
    }

    /// Whether [`Self::close`] would need nothing more of the socket afterwards.
    pub fn would_end_at_once(&mut self) -> bool {
        let is_plain =
            self.path == Path::Shm && self.tcp.traffic.fork_owner.get().is_none() && self.refill.is_none();
        let is_sent =
            self.control.sender.sink() != Sink::Wait && self.control.reader.expected_resend().is_none();
        is_plain && is_sent && self.link.as_mut().is_some_and(|link| link.unconsumed() == 0)
    }

    /// Gives a reader that is at work a moment to take the lane's last bytes, which must otherwise be sent again over
    /// TCP. It waits no longer than that would take.
    fn await_reader(&mut self) {
        let Some(link) = self.link.as_mut().filter(|_| !settings().spin.is_zero()) else { return };
        let (mut left, start) = (link.unconsumed(), Instant::now());
        let resend_time = RESEND_TIME + Duration::from_nanos(left as u64 / RESENT_PER_NANOSECOND);
        if spin_budget::has_woken_peer() && resend_time < READER_PAUSE {
            return;
        }
        let (mut now, mut last_progress) = (start, start);
        while left > 0 && now < start + resend_time && now < last_progress + READER_PAUSE {
            std::hint::spin_loop();
            now = Instant::now();
            if std::mem::replace(&mut left, link.unconsumed()) != left {
                last_progress = now;
            }
        }
    }

    /// `connect` with AF_UNSPEC is about to reset the connection.
    pub fn abort(&mut self) {
        self.refill = None;
        self.tcp.error = None;
        self.control.abort();
        if self.link.is_some() {
            // The reset goes first, so that the peer does not take the end of the link for the end of the stream.
            self.tcp.abort();
        }
        self.give_up(Reason::Closed);
    }

    /// Starts bringing unread bytes to TCP. True if there are any.
    pub fn stop_reading(&mut self) -> bool {
        self.step();
        if self.link.is_none() {
            return false;
        }
        let has_unread = self.unread_on_lane() > 0;
        self.control.reader.fall_back(Instant::now());
        self.step();
        has_unread
    }

    pub fn shutdown(&mut self, read: bool, write: bool) -> Result<()> {
        // The kernel gives an edge to both readers and writers, whichever direction is shut.
        self.exhaustion.reads += 1;
        self.exhaustion.writes += 1;
        if read {
            self.control.reader.handle_shutdown();
            if self.link.is_some() && !self.control.reader.status().is_last_round {
                self.stop_reading();
            }
        }
        if write && self.link.is_some() {
            self.await_reader();
            self.control.sender.leave_for_good();
            self.step();
        }
        self.notify(ANY);
        let sender = &mut self.control.sender;
        let sends_fin = write && self.link.as_mut().is_none_or(|link| sender.may_send_fin(&link.view()));
        if write {
            sender.handle_shutdown();
        }
        if self.refill.is_some() {
            return Ok(());
        } else if sends_fin {
            sender.handle_fin_sent();
        }
        self.tcp.shutdown(read, sends_fin)
    }

    /// Whether bytes are on their way back to TCP, and have not arrived.
    pub fn is_leaving(&mut self) -> bool {
        self.step();
        self.refill.is_some() || self.orphan.is_some() || (self.control.is_leaving() && self.link.is_some())
    }

    /// Whether the kernel has all that [`Self::stop_reading`] asked for, or with `wholly`, all of both directions.
    pub fn is_settled(&mut self, wholly: bool) -> bool {
        if let Some(link) = &mut self.link {
            link.check_peer();
        }
        self.step();
        let reads_tcp = self.refill.is_none() && self.control.reader.source() == Source::Tcp;
        !self.is_active() || (!wholly && reads_tcp && self.has_resend_arrived())
    }
}
