//! A write that the data plane did not take. It goes to the lane or to TCP, or it has to wait.

use std::os::fd::RawFd;
use std::time::Instant;

use super::state::Driver;
use crate::lane::link::Link;
use crate::lane::path::Path;
use crate::lane::traffic::Way;
use crate::proto::lane::{Burst, LEAST_TCP_ROOM, Room, Sink};
use crate::runtime::notify::{STATE_CHANGED, WRITABLE};
use crate::runtime::trickle;
use crate::status::Reason;
use crate::sys::{Errno, Result};

/// Beside a send buffer of this size, what the peer's kernel would take as well is of little account.
const LARGE_BUFFER: usize = 2 << 20;

/// How far one try at a read or a write goes.
#[derive(Clone, Copy)]
pub struct Effort {
    /// Ask the kernel about the socket before giving up. Only that shows a killed peer, or a reset.
    pub asks_kernel: bool,
    /// A writer that finds the lane full is notified when there is room.
    pub announces: bool,
    /// The call has bytes to report, so an error is kept for the next call.
    pub has_moved: bool,
}

impl Driver {
    pub fn take_error(&mut self) -> Option<Errno> {
        self.tcp.error.take().inspect(|_| self.notify(0))
    }

    /// Takes what it can of `data`, if writes go to the lane and nothing else needs doing.
    #[inline]
    pub fn send_at_once(&mut self, data: &[&[u8]]) -> usize {
        self.catch_up();
        if self.control.sender.sink() == Sink::Lane { self.write(data, 0) } else { 0 }
    }

    /// Takes what it can of `data` after its first `skip` bytes, or gives EAGAIN.
    #[inline]
    pub fn send(&mut self, data: &[&[u8]], skip: usize, flags: i32, effort: Effort) -> Result<usize> {
        let sent = self.try_send(data, skip, flags, effort);
        self.exhaustion.writes += u64::from(sent == Err(Errno::AGAIN));
        sent
    }

    #[inline]
    fn try_send(&mut self, data: &[&[u8]], skip: usize, flags: i32, mut effort: Effort) -> Result<usize> {
        let left = data.iter().map(|part| part.len()).sum::<usize>() - skip;
        loop {
            self.catch_up();
            if self.refill.is_some() {
                return Err(Errno::AGAIN);
            } else if self.control.can_take() && self.link.is_some() && !self.continues_on_tcp() {
                self.take_round();
            }
            let sender = &self.control.sender;
            match sender.sink() {
                Sink::Lane => {
                    let sent = self.write(data, skip);
                    if sent == 0 && left > 0 && self.link.as_mut().is_some_and(|link| !link.has_buffer()) {
                        // A connection never waits for the readers of others.
                        self.control.sender.leave();
                        self.step();
                        continue;
                    }
                    if sent < left && effort.announces && self.control.sender.sink() == Sink::Lane {
                        self.await_room();
                    }
                    if sent > 0 || left == 0 {
                        return Ok(sent);
                    }
                }
                _ if self.tcp.error.is_some() => return Err(self.take_error().unwrap_or(Errno::PIPE)),
                _ if sender.is_shut() && !sender.has_sent_fin() => return Err(Errno::PIPE),
                Sink::Tcp => {
                    let sent = self.tcp.send(data, skip, flags);
                    self.tcp.has_refused = sent == Err(Errno::AGAIN);
                    if sent.is_ok() && self.count_call_on_tcp(Way::Out) {
                        self.publish();
                    }
                    return sent;
                }
                Sink::Wait => _ = self.write_held_since.get_or_insert_with(Instant::now),
            }
            let before = self.control.sender.sink();
            if std::mem::take(&mut effort.asks_kernel) {
                self.ask_kernel();
            }
            if self.control.sender.sink() == before && before != Sink::Tcp {
                return Err(Errno::AGAIN);
            }
        }
    }

    #[inline]
    fn write(&mut self, data: &[&[u8]], skip: usize) -> usize {
        self.write_with(|link, limit| link.write(data, skip, limit))
    }

    /// Has the kernel copy up to `limit` bytes from `offset` in a file, if writes go to a lane that can take them so.
    pub fn send_file_at_once(&mut self, file: RawFd, offset: u64, limit: usize) -> Option<Result<usize>> {
        self.catch_up();
        let mut result = None;
        if self.control.sender.sink() == Sink::Lane && self.refill.is_none() {
            self.write_with(|link, allowed| {
                result = link.write_file(file, offset, limit.min(allowed));
                result.and_then(Result::ok).unwrap_or(0)
            });
        }
        result
    }

    /// Has `write` put up to so many bytes on the link, and tells the state machine how many it has.
    #[inline]
    fn write_with(&mut self, write: impl FnOnce(&mut dyn Link, usize) -> usize) -> usize {
        let (Some(link), sender) = (&mut self.link, &mut self.control.sender) else { return 0 };
        trickle::count_write();
        let limit = if sender.has_allowance() { sender.allowed(link.acknowledged()) } else { usize::MAX };
        let sent = write(&mut **link, limit);
        // The reader may have frozen meanwhile, and counts on this very call to see that.
        let has_news = link.has_news();
        self.bytes_written.count(Way::Out, sent);
        if sender.handle_written(sent) {
            let now = Instant::now();
            sender.expect_reading(link.acknowledged(), now);
            self.heartbeat.start(now);
            self.notify(0);
        }
        if has_news {
            self.step();
        }
        sent
    }

    /// Starts the round that the reader has granted, if TCP could take its bytes back.
    #[cold]
    fn take_round(&mut self) {
        let has_buffer = self.link.as_mut().is_some_and(|link| link.has_buffer());
        let is_clear = has_buffer && self.tcp.traffic.is_clear(Way::Out);
        let (room, has_backlog) = if is_clear { self.tcp.room_and_backlog() } else { (0, false) };
        let has_seen_all = if room >= LEAST_TCP_ROOM { self.tcp.has_seen_all(Way::Out) } else { None };
        let (Some(link), Some(has_seen_all)) = (&mut self.link, has_seen_all) else { return };
        if !has_seen_all {
            return self.fall_back(Reason::Bypassed);
        }
        self.tcp.has_refused = false;
        self.calls_on_tcp[Way::Out as usize] = 0;
        if has_backlog {
            self.tcp.push();
        }
        // Over a network, the window must cover the bytes in flight as well as those unread.
        if self.path == Path::Rdma {
            link.grow(room);
        }
        self.control.sender.take(self.tcp.traffic.moved(Way::Out), room, link.acknowledged());
        self.publish();
        // Other threads may be waiting for the kernel's socket to have room.
        self.notify(if has_backlog && self.tcp.events() & WRITABLE == 0 { WRITABLE } else { STATE_CHANGED });
    }

    pub(super) fn is_writable(&mut self) -> bool {
        self.link.as_mut().is_some_and(|link| self.control.sender.is_writable(link.send_window()))
    }

    /// A writer has found the lane full. Asks the reader for a wake-up, and returns true if there is room after all.
    pub(super) fn await_room(&mut self) -> bool {
        let (Some(link), sender) = (&mut self.link, &mut self.control.sender) else { return false };
        link.want(Way::Out);
        let window = link.send_window();
        let has_room = sender.is_writable(window);
        if has_room {
            sender.handle_room();
        } else {
            sender.handle_full(window.acknowledged, Instant::now());
        }
        self.notify(if has_room { WRITABLE } else { 0 });
        has_room
    }

    /// Whether the first write should go on waiting for the lane. With `announces`, a change is notified.
    pub fn is_worth_waiting_for(&mut self, announces: bool) -> bool {
        self.step();
        if let (Some(link), true) = (&self.link, announces) {
            link.want(Way::Out);
            self.step();
        }
        let status = self.control.sender.status();
        let may_come = self.rendezvous.is_some()
            || (self.link.is_some() && self.obstacle.is_none() && !status.is_last_round);
        may_come && status.round == 0 && !self.control.can_take()
    }

    /// Whether the lane has a link and has yet to carry a byte out, for want of a grant. It says so only once.
    pub fn is_about_to_start(&mut self) -> bool {
        self.catch_up();
        let status = self.control.sender.status();
        let is_waiting =
            self.link.is_some() && status.round == 0 && !status.is_last_round && !self.control.can_take();
        is_waiting && self.path == Path::Shm && !std::mem::replace(&mut self.has_awaited_start, true)
    }

    /// Whether a write to the full lane would be taken all the same, without blocking for long.
    pub(super) fn may_overflow(&mut self) -> bool {
        let offset = self.tcp.traffic.sent();
        let has_credit =
            self.burst.is_none_or(|burst| burst.is_over(Instant::now()) || burst.has_credit(offset));
        self.tcp.traffic.is_nonblocking() && self.grow().map_or(has_credit, |room| room == Room::Ready)
    }

    fn continues_on_tcp(&mut self) -> bool {
        self.burst
            .as_mut()
            .is_some_and(|burst| burst.continues_on_tcp(self.tcp.traffic.sent(), Instant::now()))
    }

    /// Grows the full lane as far as TCP could take its bytes back. `None` if that leaves it full, and short of what
    /// TCP would hold.
    fn grow(&mut self) -> Option<Room> {
        if self.control.sender.sink() != Sink::Lane || self.control.sender.has_allowance() {
            return None;
        }
        let buffer = self.tcp.send_buffer_size();
        let window = self.link.as_mut()?.grow(self.tcp.room().min(buffer));
        if self.is_writable() {
            return Some(Room::Ready);
        }
        (window >= LARGE_BUFFER && window >= buffer / 8 * 7).then_some(Room::Refused)
    }

    /// Follows a write that could not block and was not taken whole.
    pub fn make_room(&mut self) -> Room {
        self.catch_up();
        let now = Instant::now();
        if let Some(room) = self.grow() {
            self.burst = self.burst.map(Burst::served);
            return room;
        } else if self.writes_to_tcp() && !self.burst.is_some_and(|burst| burst.is_waiting()) {
            // The write may have met the lane and not TCP, so it gets one more try.
            if !std::mem::replace(&mut self.tcp.has_refused, true) {
                return Room::Ready;
            } else if let Some(burst) = &mut self.burst {
                burst.handle_answer(Room::Refused, now);
            }
            return Room::Refused;
        }
        let (offset, limit) = (self.tcp.traffic.sent(), self.path.burst_wait_limit());
        let mut burst = Burst::at_full_lane(self.burst, offset, || self.tcp.send_buffer_size(), limit, now);
        let room = if burst.has_credit(offset) { self.find_room(&mut burst) } else { Room::Refused };
        burst.handle_answer(room, now);
        self.burst = Some(burst);
        room
    }

    pub fn sent_before_round(&self) -> Option<u64> {
        let sender = &self.control.sender;
        (sender.sink() == Sink::Lane).then(|| sender.status().tcp_start)
    }

    fn writes_to_tcp(&self) -> bool {
        self.control.sender.sink() == Sink::Tcp && self.refill.is_none()
    }

    fn find_room(&mut self, burst: &mut Burst) -> Room {
        if self.control.sender.sink() == Sink::Lane {
            if self.await_room() {
                return Room::Ready;
            } else if let Some(left) = burst.wait_for_reader() {
                return Room::Later(left);
            }
            self.control.sender.leave();
            self.step();
        }
        if self.writes_to_tcp() {
            burst.handle_switched();
            self.tcp.has_refused = true;
            return Room::Ready;
        }
        // A resend that is waiting for room shows that TCP is full.
        let sender = &self.control.sender;
        let is_tcp_full = sender.is_resending() && !sender.awaits_peer_fin() && self.refill.is_none();
        burst.wait_for_switch().filter(|_| !is_tcp_full).map_or(Room::Refused, Room::Later)
    }
}
