//! The program's reads, writes and polls on a connection that has a lane.

use std::time::Instant;

use super::driver::{Driver, Stall};
use super::{Lane, Path, Way};
use crate::fd::readiness::Hint;
use crate::proto::lane::{Sink, Source, WINDOW};
use crate::rdma::Take;
use crate::runtime::notify::{ERROR, Events, HUNG_UP, NOTED, READ_ENDED, READABLE, URGENT, WRITABLE};
use crate::status::Reason;
use crate::sys::shared::Probe;
use crate::sys::{Errno, Result};

const INPUT: Events = READABLE | READ_ENDED | URGENT;
/// A lane is taken only when TCP could take this much of it back. A reader reports its cursor sooner.
const LEAST_ALLOWANCE: usize = 96 << 10;

/// How far one try at a read or write goes.
#[derive(Clone, Copy)]
pub struct Effort {
    /// A killed peer and a reset show only then.
    pub asks_kernel: bool,
    /// A writer that finds the lane full is notified of room.
    pub announces: bool,
    /// The call has bytes to report, so an error is kept for the next one.
    pub has_moved: bool,
}

impl Lane {
    /// Takes what it can of `data` after its first `skip` bytes, or gives EAGAIN.
    #[inline]
    pub fn send(&self, data: &[&[u8]], skip: usize, flags: i32, effort: Effort) -> Result<usize> {
        self.transfer(effort, |driver| {
            let sent = driver.send(data, skip, flags, effort);
            driver.exhaustion.writes += u64::from(sent == Err(Errno::AGAIN));
            sent
        })
    }

    /// Takes what it can of `data`, if writes go to the lane and nothing else needs doing.
    #[inline]
    pub fn send_at_once(&self, data: &[&[u8]]) -> usize {
        let is_steady = |driver: &Driver| driver.life.sink() == Sink::Lane && !driver.has_news();
        self.with(
            |driver| if is_steady(driver) && !driver.wants_to_grant() { driver.write(data, 0) } else { 0 },
        )
    }

    /// Fills what it can of `into` after its first `skip` bytes, or gives EAGAIN. 0 is the end of the stream.
    #[inline]
    pub fn receive(&self, into: &mut [&mut [u8]], skip: usize, flags: i32, effort: Effort) -> Result<usize> {
        let wanted = into.iter().map(|part| part.len()).sum::<usize>() - skip;
        self.transfer(effort, |driver| {
            let got = driver.receive(into, skip, flags, effort.asks_kernel);
            let is_short = got.is_ok_and(|got| got < wanted && flags & libc::MSG_PEEK == 0);
            driver.exhaustion.reads += u64::from(is_short || got.is_err());
            got
        })
    }

    /// A read of no bytes: 0 if a read would not have to wait, or else its error.
    pub fn receive_nothing(&self, effort: Effort) -> Result<usize> {
        self.with(|driver| {
            driver.catch_up();
            // An urgent byte counts too, though a peek would pass over it.
            if driver.life.source() == Source::Tcp && driver.tcp.error.is_none() && driver.refill.is_none() {
                return driver.tcp.receive(&mut [], 0, 0, 0);
            }
            driver.receive(&mut [&mut [0]], 0, libc::MSG_PEEK, effort.asks_kernel).map(|_| 0)
        })
    }

    /// An error is put back before the lock is released: the socket leaves an ended lane that has none.
    #[inline]
    fn transfer(&self, effort: Effort, work: impl FnOnce(&mut Driver) -> Result<usize>) -> Result<usize> {
        self.with(|driver| {
            work(driver).inspect_err(|errno| {
                if effort.has_moved && !matches!(*errno, Errno::AGAIN | Errno::PIPE) {
                    driver.tcp.error = Some(*errno);
                }
            })
        })
    }

    /// What to spin on after a try that found no data, or no room.
    #[inline]
    pub fn probe(&self, way: Way) -> Option<Probe> {
        self.driver.lock().link.as_ref()?.probe(way == Way::In)
    }

    /// Readiness. With `announces`, a later change is notified.
    #[inline]
    pub fn events(&self, wanted: Events, hint: Hint, announces: bool) -> Events {
        self.with(|driver| driver.events(wanted, hint, announces))
    }

    /// What to watch the kernel's socket for, if at all. With `announces`, as for [`Self::events`].
    pub fn watch(&self, wanted: Events, announces: bool) -> Option<i16> {
        self.with(|driver| {
            if announces {
                driver.announce(wanted);
            }
            driver.watched = (driver.life.source(), driver.life.sink());
            driver.interest(wanted).map(|events| events as i16)
        })
    }

    pub fn unread(&self) -> usize {
        self.with(|driver| {
            driver.step();
            let unread = driver.unread();
            driver.reported_readable |= unread > 0 && driver.life.source() != Source::Tcp;
            unread
        })
    }

    /// The unread bytes that the kernel has not seen.
    pub fn unread_on_lane(&self) -> usize {
        self.with(|driver| {
            driver.catch_up();
            driver.unread_on_lane()
        })
    }

    /// Whether a read should find bytes: the program has been told of some and has read none since, or some are on
    /// their way back to TCP.
    pub fn reported_readable(&self) -> bool {
        self.with(|driver| driver.reported_readable || driver.has_bytes_in_transit())
    }

    /// Whether those can be read now. The promise lapses if so, or if it `is_late`.
    pub fn keep_promise(&self, is_late: bool) -> bool {
        self.with(|driver| {
            driver.catch_up();
            let is_kept = !driver.has_bytes_in_transit()
                && (!driver.reported_readable
                    || driver.events(READABLE, Hint::Unchanged, false) & (READABLE | ERROR) != 0);
            driver.reported_readable &= !is_kept && !is_late;
            is_kept
        })
    }

    pub fn take_error(&self) -> Option<Errno> {
        self.with(Driver::take_error)
    }

    /// Whether a first write would do well to wait. A change is notified.
    pub fn is_worth_waiting_for(&self) -> bool {
        self.with(Driver::is_worth_waiting_for)
    }
}

impl Driver {
    #[inline]
    fn has_news(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.has_news())
    }

    #[inline]
    pub(super) fn catch_up(&mut self) {
        if self.has_news() || self.wants_to_grant() {
            self.step();
        }
    }

    /// Whether bytes that had arrived on the lane are being moved to TCP, and cannot be read just now.
    fn has_bytes_in_transit(&mut self) -> bool {
        match self.life.source() {
            _ if self.refill.is_some() => true,
            Source::Wait => {
                let sending = self.peer.sending;
                (sending.is_on_lane() && self.tcp.traffic.moved(Way::In) < sending.tcp_start)
                    || self.link.as_mut().is_some_and(|link| link.unread() > 0)
            }
            Source::Tcp => self.is_landing(),
            Source::Granted | Source::Lane { .. } => false,
        }
    }

    /// The bytes that reads would get now.
    pub(super) fn unread(&mut self) -> usize {
        let is_steady = self.has_caught_up() && !self.life.is_finishing();
        match (self.life.source(), &mut self.link) {
            _ if self.refill.is_some() => 0,
            (Source::Lane { .. }, Some(link)) if is_steady => link.unread(),
            (Source::Lane { tcp_start }, Some(link)) => {
                let (in_kernel, ahead) =
                    (self.tcp.unread(), tcp_start.wrapping_sub(self.tcp.traffic.moved(Way::In)) as usize);
                // Until the sender has left, anything more on TCP is the lane's own bytes, resent just now.
                let on_tcp = if self.life.is_finishing() { in_kernel } else { ahead };
                if in_kernel >= ahead { on_tcp + link.unread() } else { in_kernel }
            }
            _ => self.tcp.unread(),
        }
    }

    fn take_error(&mut self) -> Option<Errno> {
        self.tcp.error.take().inspect(|_| self.stir(0))
    }

    #[inline]
    fn send(&mut self, data: &[&[u8]], skip: usize, flags: i32, mut effort: Effort) -> Result<usize> {
        let left = data.iter().map(|part| part.len()).sum::<usize>() - skip;
        loop {
            self.catch_up();
            if self.refill.is_some() {
                return Err(Errno::AGAIN);
            } else if self.life.can_take(&self.peer) && self.link.is_some() && !self.continues_on_tcp() {
                self.take();
            }
            match self.life.sink() {
                Sink::Lane => {
                    let sent = self.write(data, skip);
                    if sent < left && effort.announces && self.life.sink() == Sink::Lane {
                        self.block();
                    }
                    if sent > 0 || left == 0 {
                        return Ok(sent);
                    }
                }
                _ if self.tcp.error.is_some() => return Err(self.take_error().unwrap_or(Errno::PIPE)),
                _ if self.is_write_shut && !self.has_sent_fin => return Err(Errno::PIPE),
                Sink::Tcp => {
                    let sent = self.tcp.send(data, skip, flags);
                    self.is_tcp_full = sent == Err(Errno::AGAIN);
                    return sent;
                }
                Sink::Wait => {}
            }
            let before = self.life.sink();
            if std::mem::take(&mut effort.asks_kernel) {
                self.ask_kernel();
            }
            if self.life.sink() == before && before != Sink::Tcp {
                return Err(Errno::AGAIN);
            }
        }
    }

    #[inline]
    fn write(&mut self, data: &[&[u8]], skip: usize) -> usize {
        let limit = self.allowed();
        let sent = self.link.as_mut().map_or(0, |link| link.write(data, skip, limit));
        if let Some((_, allowed)) = &mut self.allowance {
            *allowed -= sent;
        }
        self.tcp.traffic.count_on_lane(Way::Out, sent);
        if self.unread_deadline.is_none() {
            self.expect_reading();
        }
        // The reader may have frozen meanwhile, and counts on this call to see it.
        if self.has_news() {
            self.step();
        }
        sent
    }

    #[inline]
    fn allowed(&mut self) -> usize {
        let (Some((cursor, allowed)), Some(link)) = (self.allowance, &mut self.link) else {
            return usize::MAX;
        };
        if link.acknowledged() == cursor {
            return allowed;
        }
        self.allowance = None;
        usize::MAX
    }

    #[cold]
    fn take(&mut self) {
        let room = if self.tcp.traffic.is_clear(Way::Out) { self.tcp.room() } else { 0 };
        match (room >= LEAST_ALLOWANCE).then(|| self.tcp.has_seen_all(Way::Out)).flatten() {
            None => {}
            Some(false) => self.fall_back(Reason::Bypassed),
            Some(true) => {
                self.is_tcp_full = false;
                self.tcp.push();
                // What this process has written may die with it, and the reader may by then have no shim.
                if self.path == Path::Rdma {
                    self.tcp.arm();
                }
                self.life.take(self.tcp.traffic.moved(Way::Out));
                self.publish();
                self.allowance =
                    self.link.as_mut().filter(|_| room < WINDOW).map(|link| (link.acknowledged(), room));
                // Others may be waiting for the kernel's socket to have room.
                self.stir(if self.tcp.events() & WRITABLE == 0 { WRITABLE } else { NOTED });
            }
        }
    }

    pub(super) fn is_writable(&mut self) -> bool {
        self.allowed() >= LEAST_ALLOWANCE / 4 && self.link.as_mut().is_some_and(|link| link.is_writable())
    }

    /// A writer has found the lane full, and is owed word of room.
    pub(super) fn block(&mut self) {
        self.link.iter().for_each(|link| link.want(false, true));
        self.is_blocked = !self.is_writable();
        if !self.is_blocked {
            self.stir(WRITABLE);
        } else if let (None, Some(link)) = (self.stall, &mut self.link) {
            self.stall = Some(Stall {
                until: Instant::now() + self.path.stall_limit(),
                acknowledged: link.acknowledged(),
            });
            self.stir(0);
        }
    }

    #[inline]
    fn receive(
        &mut self,
        into: &mut [&mut [u8]],
        skip: usize,
        flags: i32,
        mut asks_kernel: bool,
    ) -> Result<usize> {
        self.has_reader |= self.life.notes().reading.round == 0;
        loop {
            self.catch_up();
            let before = self.life;
            match self.read(into, skip, flags) {
                // This end of stream may have to be a reset.
                Ok(0) if self.fin_deadline.is_some() && !self.is_read_shut => {
                    self.step();
                    continue;
                }
                Ok(0) | Err(Errno::AGAIN) if self.tcp.error.is_some() => {
                    return Err(self.take_error().unwrap_or(Errno::CONNRESET));
                }
                Err(Errno::AGAIN) => {}
                result => {
                    let is_peek = flags & libc::MSG_PEEK != 0;
                    self.has_reader |= result.is_ok() && !is_peek;
                    self.reported_readable = is_peek && result.is_ok_and(|got| got > 0);
                    return result;
                }
            }
            if self.life.source() != Source::Tcp && std::mem::take(&mut asks_kernel) {
                self.ask_kernel();
            }
            self.catch_up();
            if self.life == before {
                return Err(Errno::AGAIN);
            }
        }
    }

    #[inline]
    fn read(&mut self, into: &mut [&mut [u8]], skip: usize, flags: i32) -> Result<usize> {
        match self.life.source() {
            _ if self.refill.is_some() => Err(Errno::AGAIN),
            Source::Lane { tcp_start } => self.read_up_to_and_from_lane(tcp_start, into, skip, flags),
            Source::Tcp => {
                self.tcp.receive(into, skip, usize::MAX, flags).inspect(|_| self.resend_deadline = None)
            }
            Source::Granted => {
                let safe = self.tcp.unread();
                if safe > 0 {
                    self.step();
                }
                let is_safe = safe > 0 && self.life.source() == Source::Granted;
                if is_safe { self.tcp.receive(into, skip, safe, flags) } else { Err(Errno::AGAIN) }
            }
            Source::Wait if self.is_read_shut => Ok(0),
            Source::Wait => Err(Errno::AGAIN),
        }
    }

    /// One call crosses the switch, since a program may take a short read for an empty socket.
    #[inline]
    fn read_up_to_and_from_lane(
        &mut self,
        tcp_start: u64,
        into: &mut [&mut [u8]],
        skip: usize,
        flags: i32,
    ) -> Result<usize> {
        let take = Take { copy: flags & libc::MSG_TRUNC == 0, consume: flags & libc::MSG_PEEK == 0 };
        let ahead = tcp_start.wrapping_sub(self.tcp.traffic.moved(Way::In)) as usize;
        let mut got = if ahead == 0 { 0 } else { self.tcp.receive(into, skip, ahead, flags)? };
        if ahead > isize::MAX as usize || (ahead > 0 && got == 0) {
            // The peer's count of its own bytes is wrong.
            self.reset();
            return Err(Errno::AGAIN);
        }
        if got == ahead {
            let from_lane = self.link.as_mut().map_or(0, |link| link.read(into, skip + got, take));
            if take.consume {
                self.tcp.traffic.count_on_lane(Way::In, from_lane);
            }
            got += from_lane;
        }
        if self.life.is_finishing() {
            self.step();
            if !take.consume && ahead == 0 && got > 0 && self.tcp.unread() > 0 {
                got += self.tcp.receive(into, skip + got, usize::MAX, flags).unwrap_or(0);
            }
        }
        if got > 0 { Ok(got) } else { Err(Errno::AGAIN) }
    }

    #[inline]
    fn announce(&mut self, wanted: Events) {
        if let (Some(link), true) = (&self.link, wanted & READABLE != 0) {
            link.want(true, false);
        }
    }

    fn interest(&self, wanted: Events) -> Option<Events> {
        let input = match self.life.source() {
            _ if self.refill.is_some() => return None,
            Source::Wait if self.has_sent_fin => return None,
            Source::Wait => 0,
            Source::Tcp => wanted & INPUT,
            Source::Lane { .. } if self.life.is_finishing() => {
                wanted & if self.has_caught_up() { READ_ENDED } else { INPUT }
            }
            // Whatever comes is news, even to a writer.
            Source::Lane { .. } if self.has_caught_up() => READABLE,
            Source::Lane { .. } | Source::Granted => wanted & INPUT | READ_ENDED,
        };
        Some(input | if self.life.sink() == Sink::Tcp { wanted & WRITABLE } else { 0 })
    }

    #[inline]
    pub(super) fn events(&mut self, wanted: Events, hint: Hint, announces: bool) -> Events {
        self.has_reader |= wanted & READABLE != 0 && self.life.notes().reading.round == 0;
        if announces {
            self.announce(wanted);
        }
        self.catch_up();
        let depends_on_kernel = || {
            let reads_lane = self.has_caught_up() && !self.life.is_finishing();
            self.link.is_none()
                || (wanted & INPUT != 0 && !reads_lane)
                || (wanted & WRITABLE != 0 && self.life.sink() == Sink::Tcp)
        };
        let asks = match hint {
            Hint::Ready => true,
            Hint::Unchanged => depends_on_kernel(),
            // Its silence may be the answer to an outdated question.
            Hint::Quiet => self.watched != (self.life.source(), self.life.sink()) && depends_on_kernel(),
        };
        let kernel = if asks { self.ask_kernel() } else { 0 };
        let when = |condition: bool, events: Events| if condition { events } else { 0 };
        let input = match self.life.source() {
            Source::Tcp | Source::Granted => kernel & (INPUT | HUNG_UP),
            Source::Wait => when(self.is_read_shut, READABLE | READ_ENDED),
            Source::Lane { .. } if self.has_caught_up() => {
                let has_unread =
                    wanted & READABLE != 0 && self.link.as_mut().is_some_and(|link| link.unread() > 0);
                when(has_unread, READABLE) | kernel & (READ_ENDED | HUNG_UP)
            }
            Source::Lane { .. } => kernel & (INPUT | HUNG_UP),
        };
        // Resent bytes are readable whether or not they have landed, and until a read has found them.
        let is_resent = self.life.source() == Source::Tcp && self.resend_deadline.is_some();
        let input =
            input | when(wanted & READABLE != 0 && (is_resent || self.has_bytes_in_transit()), READABLE);
        self.reported_readable |= input & wanted & READABLE != 0;
        let output = match self.life.sink() {
            _ if self.is_write_shut => WRITABLE | when(input & READ_ENDED != 0, HUNG_UP),
            Sink::Tcp => kernel & WRITABLE,
            Sink::Lane if wanted & WRITABLE == 0 => 0,
            Sink::Lane if self.is_writable() => WRITABLE,
            Sink::Lane if self.may_overflow() => WRITABLE,
            Sink::Lane => {
                self.block();
                when(!self.is_blocked, WRITABLE)
            }
            Sink::Wait => when(!self.life.is_resending() && self.may_overflow(), WRITABLE),
        };
        self.exhaustion.writes += u64::from(wanted & WRITABLE != 0 && output == 0);
        input | output | kernel & ERROR | when(self.tcp.error.is_some(), ERROR)
    }
}
