//! Decides what becomes of a write that must not block, when it finds the lane full and the lane cannot grow.
//!
//! A lane holds 256 KiB where TCP holds megabytes, and some programs drop a peer at the first EAGAIN. So a *burst* of
//! writes is refused only once it has come to more than TCP would have taken. Until then the write waits briefly for
//! the reader, and if the reader is too slow, the burst goes on over TCP. A program that has been refused and writes
//! on evidently copes with EAGAIN, so a long transfer stays on the lane.

use std::time::{Duration, Instant};

/// TCP takes more than a small send buffer holds, since that buffer grows and the peer has one too.
const LEAST_CREDIT: u64 = 1 << 20;
/// A writer that has not filled the lane for this long has ended its burst.
const PAUSE: Duration = Duration::from_millis(1);
/// The same pause, for a writer whose burst is on TCP.
const PAUSE_ON_TCP: Duration = Duration::from_millis(10);
/// The same pause, for a writer that was refused and so may be waiting for its reader.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(2);
/// How long a write waits for an RDMA peer to confirm the switch to TCP.
const SWITCH_LIMIT: Duration = Duration::from_secs(1);

/// The answer to a write that was not taken whole.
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
    /// The stream offset up to which TCP would have taken the burst's bytes.
    end: u64,
    last_full: Instant,
    /// How long writes have waited for room. It fades while they do not wait, so that waiting takes a fifth of the
    /// program's time at most.
    waited: Duration,
    /// The most that writes wait for the reader, in all.
    wait_limit: Duration,
    is_waiting: bool,
}

impl Burst {
    /// The burst to which a write belongs that finds the lane full at this `offset` of the stream.
    pub fn at_full_lane(
        last: Option<Self>,
        offset: u64,
        send_buffer: impl FnOnce() -> usize,
        wait_limit: Duration,
        now: Instant,
    ) -> Self {
        let waited = last.map_or(Duration::ZERO, |last| match now - last.last_full {
            time if last.is_waiting => last.waited + time,
            time => last.waited.saturating_sub(time / 4),
        });
        if let Some(last) = last.filter(|last| !last.is_over(now)) {
            return Self { last_full: now, waited, ..last };
        }
        let end = offset + LEAST_CREDIT.max(send_buffer() as u64);
        Self { course: Course::OnLane, end, last_full: now, waited, wait_limit, is_waiting: false }
    }

    pub fn is_over(&self, now: Instant) -> bool {
        let pause = match self.course {
            Course::OnLane => PAUSE,
            Course::OnTcp => PAUSE_ON_TCP,
            Course::Refused => PAUSE_AFTER_REFUSAL,
        };
        !self.is_waiting && now - self.last_full >= pause
    }

    /// Whether TCP would have taken a byte at this offset of the stream.
    pub fn has_credit(&self, offset: u64) -> bool {
        self.course != Course::Refused && offset < self.end
    }

    /// Whether a write at this offset belongs to a burst that is going on over TCP. The next round waits for that.
    pub fn continues_on_tcp(&mut self, offset: u64, now: Instant) -> bool {
        let continues = self.course == Course::OnTcp && !self.is_over(now) && self.has_credit(offset);
        if continues {
            self.last_full = now;
        }
        continues
    }

    /// How much longer to wait for the reader. With `None` the round must end, and the burst moves to TCP.
    pub fn wait_for_reader(&mut self) -> Option<Duration> {
        if self.waited < self.wait_limit {
            return Some(self.wait_limit - self.waited);
        }
        self.course = Course::OnTcp;
        self.waited = self.wait_limit;
        None
    }

    /// How much longer to wait for the switch to TCP, if at all.
    pub fn wait_for_switch(&self) -> Option<Duration> {
        (self.wait_limit + SWITCH_LIMIT).checked_sub(self.waited).filter(|left| !left.is_zero())
    }

    /// The time that the switch to TCP took is not held against later writes.
    pub fn handle_switched(&mut self) {
        self.waited = self.waited.min(self.wait_limit);
    }

    /// Records what the write was told.
    pub fn handle_answer(&mut self, room: Room, now: Instant) {
        self.is_waiting = matches!(room, Room::Later(_));
        if room == Room::Refused {
            self.course = Course::Refused;
            self.last_full = now;
            self.waited = self.waited.min(self.wait_limit);
        }
    }

    /// The burst after a write that needed nothing of it, since the lane could grow.
    pub fn served(self) -> Self {
        Self { is_waiting: false, ..self }
    }

    pub fn is_waiting(&self) -> bool {
        self.is_waiting
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: Duration = Duration::from_millis(5);

    fn full(last: Option<Burst>, offset: u64, now: Instant) -> Burst {
        Burst::at_full_lane(last, offset, || 0, LIMIT, now)
    }

    #[test]
    fn a_pause_renews_the_credit_unless_the_writer_was_waiting_for_room() {
        let start = Instant::now();
        let first = full(None, 0, start);
        assert!(first.has_credit(LEAST_CREDIT - 1) && !first.has_credit(LEAST_CREDIT));
        let is_renewed = |last, pause| full(Some(last), 1, start + pause).has_credit(LEAST_CREDIT);
        let refused = Burst { course: Course::Refused, ..first };
        assert_eq!([is_renewed(first, PAUSE / 2), is_renewed(first, PAUSE)], [false, true]);
        assert_eq!([is_renewed(refused, PAUSE), is_renewed(refused, PAUSE_AFTER_REFUSAL)], [false, true]);
        assert!(!is_renewed(Burst { is_waiting: true, ..first }, PAUSE_AFTER_REFUSAL));
    }

    #[test]
    fn waiting_counts_in_full_and_fades_slowly() {
        let (start, millis) = (Instant::now(), Duration::from_millis);
        let waiting = Burst { is_waiting: true, ..full(None, 0, start) };
        let mut served = Burst { is_waiting: false, ..full(Some(waiting), 0, start + millis(4)) };
        assert_eq!(served.wait_for_reader(), Some(millis(1)));
        assert_eq!(full(Some(served), 0, start + millis(12)).wait_for_reader(), Some(millis(3)));
    }

    #[test]
    fn a_burst_whose_reader_is_too_slow_stays_on_tcp_until_it_pauses() {
        let start = Instant::now();
        let mut burst = full(Some(Burst { is_waiting: true, ..full(None, 0, start) }), 0, start + LIMIT);
        assert_eq!(burst.wait_for_reader(), None);
        burst.is_waiting = false;
        assert!(burst.continues_on_tcp(1, start + LIMIT + PAUSE));
        assert!(!burst.continues_on_tcp(1, start + LIMIT + PAUSE + PAUSE_ON_TCP));
    }
}
