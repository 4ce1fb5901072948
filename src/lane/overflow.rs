//! What a write that must not block does when it finds the lane full.
//!
//! A lane holds 256 KiB where TCP holds megabytes, and some programs drop a peer at the first EAGAIN. So a lane in
//! shared memory grows to the size of the send buffer.
//!
//! Where the lane cannot hold that much, a *burst* of writes is refused only once it has come to more than TCP would
//! have taken. Until then the write waits briefly for the reader, and if that is too slow, the burst goes on over TCP.
//! A program that has been refused and writes on evidently copes, so a long transfer stays on the lane.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::driver::Driver;
use super::{Lane, Path};
use crate::proto::lane::Sink;

/// TCP takes more than a small send buffer holds, since that grows and the peer has one too.
const LEAST_CREDIT: u64 = 1 << 20;
/// Beside a send buffer of this size, what the peer's kernel would take as well is of little account.
const LARGE_BUFFER: usize = 2 << 20;
/// A writer that has not filled the lane for this long has ended its burst.
const PAUSE: Duration = Duration::from_millis(1);
/// The same for one whose burst is on TCP.
const PAUSE_ON_TCP: Duration = Duration::from_millis(10);
/// The pause that ends the burst of a writer that was refused, and so may be waiting for its reader.
const LONG_PAUSE: Duration = Duration::from_secs(2);
/// How long a write waits for an RDMA peer to confirm the switch to TCP.
const SWITCH_LIMIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    /// Write again.
    Ready,
    /// Ask again when notified, or after this long.
    Later(Duration),
    /// TCP would not take the bytes either.
    Refused,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Course {
    OnLane,
    OnTcp,
    Refused,
}

#[derive(Clone, Copy, Debug)]
pub struct Burst {
    course: Course,
    /// The stream offset up to which TCP would have taken its bytes.
    end: u64,
    last_full: Instant,
    /// How long writes have waited for room. It fades while they do not, so that waiting takes a fifth of the
    /// program's time at most.
    waited: Duration,
    is_waiting: bool,
}

impl Burst {
    fn is_over(&self, now: Instant) -> bool {
        let pause = match self.course {
            Course::OnLane => PAUSE,
            Course::OnTcp => PAUSE_ON_TCP,
            Course::Refused => LONG_PAUSE,
        };
        !self.is_waiting && now - self.last_full >= pause
    }

    fn has_credit(&self, offset: u64) -> bool {
        self.course != Course::Refused && offset < self.end
    }

    /// The burst to which a write belongs that finds the lane full now. `end` is that of a new one.
    fn at_full_lane(last: Option<Self>, now: Instant, end: impl FnOnce() -> u64) -> Self {
        let waited = last.map_or(Duration::ZERO, |last| match now - last.last_full {
            time if last.is_waiting => last.waited + time,
            time => last.waited.saturating_sub(time / 4),
        });
        match last.filter(|last| !last.is_over(now)) {
            Some(last) => Self { last_full: now, waited, ..last },
            None => Self { course: Course::OnLane, end: end(), last_full: now, waited, is_waiting: false },
        }
    }
}

impl Path {
    /// How long the writes of a burst wait for the reader, in all.
    fn patience_with_reader(self) -> Duration {
        Duration::from_millis(if self == Self::Shm { 5 } else { 50 })
    }
}

impl Lane {
    /// Follows a write that could not block and was not taken whole.
    pub fn make_room(&self) -> Room {
        self.with(Driver::make_room)
    }
}

impl Driver {
    /// Whether a write to the full lane would be taken all the same, without blocking for long.
    pub fn may_overflow(&mut self) -> bool {
        let is_owed = |burst: Burst| burst.is_over(Instant::now()) || burst.has_credit(self.offset_sent());
        let is_owed = self.burst.is_none_or(is_owed);
        self.tcp.traffic.is_nonblocking.load(Relaxed)
            && self.grow().map_or(is_owed, |room| room == Room::Ready)
    }

    /// Comes before a write. True if it belongs to a burst that is going on over TCP, which the next round waits for.
    pub fn continues_on_tcp(&mut self) -> bool {
        let offset = self.offset_sent();
        let Some(burst) = self.burst.as_mut().filter(|burst| burst.course == Course::OnTcp) else {
            return false;
        };
        let now = Instant::now();
        let continues = !burst.is_over(now) && burst.has_credit(offset);
        if continues {
            burst.last_full = now;
        }
        continues
    }

    /// Grows the full lane as far as TCP could take its bytes back. `None` if that leaves it full, and short of what
    /// TCP would hold.
    fn grow(&mut self) -> Option<Room> {
        if self.life.sink() != Sink::Lane || self.allowance.is_some() {
            return None;
        }
        let buffer = self.tcp.send_buffer_size();
        let window = self.link.as_mut()?.grow(self.tcp.room().min(buffer));
        if self.is_writable() {
            return Some(Room::Ready);
        }
        (window >= LARGE_BUFFER && window >= buffer / 8 * 7).then_some(Room::Refused)
    }

    fn make_room(&mut self) -> Room {
        self.catch_up();
        if let Some(room) = self.grow() {
            self.burst = self.burst.map(|burst| Burst { is_waiting: false, ..burst });
            return room;
        } else if self.life.sink() == Sink::Tcp
            && self.refill.is_none()
            && !self.burst.is_some_and(|burst| burst.is_waiting)
        {
            let room = self.room_on_tcp();
            if let (Room::Refused, Some(burst)) = (room, &mut self.burst) {
                (burst.course, burst.last_full) = (Course::Refused, Instant::now());
            }
            return room;
        }
        let end = || self.offset_sent() + LEAST_CREDIT.max(self.tcp.send_buffer_size() as u64);
        let mut burst = Burst::at_full_lane(self.burst, Instant::now(), end);
        let room =
            if burst.has_credit(self.offset_sent()) { self.find_room(&mut burst) } else { Room::Refused };
        burst.is_waiting = matches!(room, Room::Later(_));
        if room == Room::Refused {
            (burst.course, burst.waited) =
                (Course::Refused, burst.waited.min(self.path.patience_with_reader()));
        }
        self.burst = Some(burst);
        room
    }

    /// The write may have met the lane, and not TCP, so it gets one more try.
    fn room_on_tcp(&mut self) -> Room {
        if std::mem::replace(&mut self.is_tcp_full, true) { Room::Refused } else { Room::Ready }
    }

    fn find_room(&mut self, burst: &mut Burst) -> Room {
        let patience = self.path.patience_with_reader();
        if self.link.as_ref().is_some_and(|link| link.is_down()) {
            return Room::Refused;
        }
        if self.life.sink() == Sink::Lane {
            self.block();
            if !self.is_blocked {
                return Room::Ready;
            } else if burst.waited < patience {
                return Room::Later(patience - burst.waited);
            }
            (burst.course, burst.waited) = (Course::OnTcp, patience);
            self.life.leave();
            self.step();
        }
        let is_changing = self.refill.is_some() || self.fin_deadline.is_some() || !self.life.is_resending();
        match (patience + SWITCH_LIMIT).checked_sub(burst.waited) {
            _ if self.life.sink() == Sink::Tcp && self.refill.is_none() => {
                (burst.waited, self.is_tcp_full) = (burst.waited.min(patience), true);
                Room::Ready
            }
            Some(left) if is_changing && !left.is_zero() => Room::Later(left),
            _ => Room::Refused,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_renews_the_credit_unless_the_writer_was_waiting_for_room() {
        let start = Instant::now();
        let first = Burst::at_full_lane(None, start, || 100);
        assert!(first.has_credit(99) && !first.has_credit(100));
        let end_after = |last, pause| Burst::at_full_lane(Some(last), start + pause, || 200).end;
        let (refused, waiting) =
            (Burst { course: Course::Refused, ..first }, Burst { is_waiting: true, ..first });
        assert_eq!([end_after(first, PAUSE / 2), end_after(first, PAUSE)], [100, 200]);
        assert_eq!([end_after(refused, PAUSE), end_after(refused, LONG_PAUSE)], [100, 200]);
        assert_eq!(end_after(waiting, LONG_PAUSE), 100);
    }

    #[test]
    fn waiting_counts_in_full_and_fades_slowly() {
        let (start, millis) = (Instant::now(), Duration::from_millis);
        let waiting = Burst { is_waiting: true, ..Burst::at_full_lane(None, start, || 0) };
        let served =
            Burst { is_waiting: false, ..Burst::at_full_lane(Some(waiting), start + millis(4), || 0) };
        assert_eq!(served.waited, millis(4));
        assert_eq!(Burst::at_full_lane(Some(served), start + millis(12), || 0).waited, millis(2));
    }
}
