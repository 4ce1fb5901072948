//! What `poll`, `epoll` and FIONREAD report for a connection that has a lane.

use super::state::Driver;
use crate::fd::readiness::{Hint, Reported};
use crate::lane::refill::Refill;
use crate::lane::traffic::Way;
use crate::proto::lane::{Sink, Source};
use crate::runtime::notify::{ERROR, Events, HUNG_UP, READ_ENDED, READABLE, URGENT, WRITABLE};
use crate::sys::futex::Futex;

const INPUT: Events = READABLE | READ_ENDED | URGENT;

fn when(condition: bool, events: Events) -> Events {
    if condition { events } else { 0 }
}

impl Driver {
    /// Readiness. With `announces`, a later change is notified.
    #[inline]
    pub fn events(&mut self, wanted: Events, hint: Hint, announces: bool) -> Events {
        if wanted & READABLE != 0 {
            self.control.reader.handle_interest();
        }
        if announces {
            self.ask_for_wake_up(wanted);
        }
        self.catch_up();
        let asks_kernel = match hint {
            Hint::Ready => true,
            Hint::Unchanged => self.depends_on_kernel(wanted),
            // The kernel's silence may be the answer to an outdated question.
            Hint::Quiet => self.watched != self.route() && self.depends_on_kernel(wanted),
        };
        let kernel = if asks_kernel { self.ask_kernel() } else { 0 };
        let input = self.input_events(wanted, kernel);
        if input & wanted & READABLE != 0 {
            self.control.reader.set_reported_readable(true);
        }
        let output = match self.control.sender.sink() {
            _ if self.control.sender.is_shut() => WRITABLE | when(input & READ_ENDED != 0, HUNG_UP),
            Sink::Tcp => kernel & WRITABLE,
            Sink::Lane if wanted & WRITABLE == 0 => 0,
            Sink::Lane => when(self.is_writable() || self.may_overflow() || self.await_room(), WRITABLE),
            // Whether or not a killed peer's socket closes, a write will not have to wait for long.
            Sink::Wait if self.control.sender.awaits_peer_fin() => WRITABLE,
            Sink::Wait => when(!self.control.sender.is_resending() && self.may_overflow(), WRITABLE),
        };
        self.exhaustion.writes += u64::from(wanted & WRITABLE != 0 && output == 0);
        // A refill takes the reset from the socket for a moment.
        let reset = when(self.refill.as_ref().is_some_and(Refill::has_error), ERROR | HUNG_UP | READ_ENDED);
        input | output | reset | kernel & ERROR | when(self.tcp.error.is_some(), ERROR)
    }

    #[inline]
    fn route(&self) -> (Source, Sink) {
        (self.control.reader.source(), self.control.sender.sink())
    }

    #[inline]
    fn reads_only_lane(&self) -> bool {
        self.control.reader.is_steady(self.tcp.traffic.moved(Way::In))
    }

    #[inline]
    fn depends_on_kernel(&self, wanted: Events) -> bool {
        // A hang-up is reported whatever is wanted. It can come only once our own direction has ended.
        let is_about_input = wanted & INPUT != 0 || self.control.sender.has_sent_fin();
        self.link.is_none()
            || (is_about_input && !self.reads_only_lane())
            || (wanted & WRITABLE != 0 && self.control.sender.sink() == Sink::Tcp)
    }

    #[inline]
    fn input_events(&mut self, wanted: Events, kernel: Events) -> Events {
        let (source, wants_bytes) = (self.control.reader.source(), wanted & READABLE != 0);
        let events = match source {
            Source::Wait => when(self.control.reader.is_shut(), READABLE | READ_ENDED),
            Source::Lane { .. } if self.has_caught_up() => {
                when(wants_bytes && self.unread_on_lane() > 0, READABLE) | kernel & (READ_ENDED | HUNG_UP)
            }
            Source::Granted if self.awaits_explanation() && self.tcp.unread() == 0 => 0,
            Source::Tcp | Source::Granted | Source::Lane { .. } => kernel & (INPUT | HUNG_UP),
        };
        // Resent bytes are readable whether or not they have arrived, and until a read has found them.
        let is_resent = source == Source::Tcp && self.control.reader.expected_resend().is_some();
        events | when(wants_bytes && (is_resent || self.has_bytes_in_transit()), READABLE)
    }

    #[inline]
    fn ask_for_wake_up(&mut self, wanted: Events) {
        if let (Some(link), true) = (&self.link, wanted & READABLE != 0) {
            link.want(Way::In);
        }
    }

    /// Has the peer wake the calling thread through a futex, if this direction is steadily on the lane.
    pub fn futex(&mut self, way: Way) -> Option<Futex> {
        let is_steady =
            if way == Way::In { self.reads_only_lane() } else { self.control.sender.sink() == Sink::Lane };
        self.link.as_ref().filter(|_| is_steady && self.refill.is_none())?.futex(way)
    }

    /// What to watch the kernel's socket for, if at all. With `announces`, a change on the lane is notified.
    pub fn watch(&mut self, wanted: Events, announces: bool) -> Option<Events> {
        if announces {
            self.ask_for_wake_up(wanted);
        }
        self.watched = self.route();
        let input = match self.control.reader.source() {
            _ if self.refill.is_some() => return None,
            // The kernel would end every sleep at once, with the FIN that is not the program's yet.
            _ if self.awaits_explanation()
                && self.tcp.events() & READ_ENDED != 0
                && (self.has_caught_up() || self.tcp.unread() == 0) =>
            {
                return None;
            }
            Source::Wait if self.control.sender.has_sent_fin() => return None,
            Source::Wait => 0,
            Source::Tcp => wanted & INPUT,
            Source::Lane { .. } if self.control.reader.is_finishing() => {
                wanted & if self.has_caught_up() { READ_ENDED } else { INPUT }
            }
            // Whatever comes on TCP now is news, even to a writer.
            Source::Lane { .. } if self.has_caught_up() => READABLE,
            Source::Lane { .. } | Source::Granted => wanted & INPUT | READ_ENDED,
        };
        Some(input | when(self.control.sender.sink() == Sink::Tcp, wanted & WRITABLE))
    }

    /// [`Self::events`] for an edge-triggered item, or none if nothing is new since `reported`.
    ///
    /// A lane notifies whenever something may have changed, as when unread bytes move to TCP. The kernel gives an edge
    /// only for new bytes, for room after a refusal, and for a new end or error.
    pub fn edge(&mut self, wanted: Events, hint: Hint, reported: &mut Reported) -> Events {
        let events = self.events(wanted, hint, true);
        let has = |bits: Events| events & wanted & bits != 0;
        let unread = if has(READABLE) { self.count_unread() as u64 } else { 0 };
        let arrived = self.tcp.traffic.moved(Way::In) + self.tcp.traffic.on_lane(Way::In) + unread;
        // The end of the stream is an edge of its own for a reader, whenever that comes to it.
        let endings = events & (READ_ENDED | HUNG_UP | ERROR)
            | when(has(READABLE) && events & READ_ENDED != 0, READABLE);
        let (now, last) = (self.exhaustion, *reported);
        let is_new = endings & !last.endings != 0
            || has(URGENT)
            // New bytes wake the item even if they have been read since, and it then reports what else is true.
            || (wanted & READABLE != 0 && arrived > last.arrived)
            || (has(READABLE) && last.bytes.is_none_or(|reads| unread > 0 && reads != now.reads))
            || (has(WRITABLE) && last.room != Some(now.writes));
        if has(!0) {
            reported.endings |= endings;
        }
        reported.arrived = last.arrived.max(arrived);
        if has(READABLE) {
            reported.bytes = Some(now.reads);
        }
        if has(WRITABLE) {
            reported.room = Some(now.writes);
        }
        when(is_new, events)
    }

    /// Gives edge-triggered items another edge for the bytes that are unread.
    pub fn repeat_read_edge(&mut self) {
        self.exhaustion.reads += 1;
        self.notify(READABLE);
    }

    /// FIONREAD.
    pub fn unread(&mut self) -> usize {
        self.step();
        let unread = self.count_unread();
        if unread > 0 && self.control.reader.source() != Source::Tcp {
            self.control.reader.set_reported_readable(true);
        }
        unread
    }

    /// What TCP_INQ tells a program after a read: the bytes that are left, or 1 if only the end of the stream is.
    pub fn left_after_read(&mut self) -> usize {
        let left = self.count_unread();
        if left > 0 {
            return left;
        }
        // The program will now wait for an edge.
        self.exhaustion.reads += 1;
        let has_ended = || self.tcp.events() & READ_ENDED != 0;
        usize::from(!self.reads_only_lane() && has_ended() || self.has_bytes_in_transit())
    }

    /// The bytes that reads would get now.
    fn count_unread(&mut self) -> usize {
        match self.control.reader.source() {
            _ if self.refill.is_some() => 0,
            Source::Lane { .. } if self.link.is_some() && self.reads_only_lane() => self.unread_on_lane(),
            Source::Lane { tcp_start } if self.link.is_some() => {
                let in_kernel = self.tcp.unread();
                let ahead = tcp_start.wrapping_sub(self.tcp.traffic.moved(Way::In)) as usize;
                // Until the sender has left, anything more on TCP is the lane's own bytes, resent just now.
                let on_tcp = if self.control.reader.is_finishing() { in_kernel } else { ahead };
                if in_kernel >= ahead { on_tcp + self.unread_on_lane() } else { in_kernel }
            }
            _ => self.tcp.unread(),
        }
    }

    /// Whether bytes that had arrived on the lane are being moved to TCP, and cannot be read just now.
    #[inline]
    fn has_bytes_in_transit(&mut self) -> bool {
        match self.control.reader.source() {
            _ if self.refill.is_some() => true,
            Source::Wait => {
                let sending = self.control.peer().sending;
                (sending.is_on_lane() && self.tcp.traffic.moved(Way::In) < sending.tcp_start)
                    || self.unread_on_lane() > 0
            }
            Source::Tcp => self.is_resend_in_transit(),
            Source::Granted | Source::Lane { .. } => false,
        }
    }

    /// Whether a read should find bytes. Either the program has been told of some and has read none since, or some
    /// are on their way back to TCP.
    pub fn owes_bytes(&mut self) -> bool {
        self.control.reader.reported_readable() || self.has_bytes_in_transit()
    }

    /// Whether the bytes that [`Self::owes_bytes`] meant can be read now. If so, or if the caller `is_late` and will
    /// wait no longer, they are no longer owed.
    pub fn has_owed_bytes(&mut self, is_late: bool) -> bool {
        self.catch_up();
        let is_there = !self.has_bytes_in_transit()
            && (!self.control.reader.reported_readable()
                || self.events(READABLE, Hint::Unchanged, false) & (READABLE | ERROR) != 0);
        if is_there || is_late {
            self.control.reader.set_reported_readable(false);
        }
        is_there
    }
}
