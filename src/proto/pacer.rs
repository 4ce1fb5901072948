//! Decides when a small write should be held back, so that later ones can join it.
//!
//! A program that writes faster than the device can be told about it spends its time ringing the
//! doorbell. The pacer compares the two: while the gaps between writes are shorter than one post
//! takes, writes are held and go out together. A slower writer is never delayed.

use std::time::{Duration, Instant};

/// So many writes in a row are always sent at once, so that a header and a body cost no clock reading.
const FREE_WRITES: u32 = 3;
/// A burst is held for this many times the cost of a post, which bounds posting's share of the time.
const HOLD_FACTOR: u32 = 16;
/// Within a burst the clock is read about once in the time of a post, and at least at one write in this many.
const MAX_SPAN: u32 = 64;
/// No write is held longer than this, however slow the device.
const MAX_HOLD: Duration = Duration::from_millis(1);

#[derive(Debug, Default)]
pub struct Pacer {
    /// The writes since the program last read from this connection, up to [`FREE_WRITES`].
    streak: u32,
    /// How many more writes may join the burst before the clock is read again.
    untimed: u32,
    /// The writes between two readings of the clock.
    span: u32,
    /// An estimate of how long one post takes.
    post_cost: Duration,
    /// When the last timed post ended, and when the program was last handed back control.
    times: Option<(Instant, Instant)>,
}

impl Pacer {
    /// Whether the next write is to be posted at once, with no need to read the clock.
    #[inline]
    pub fn must_post(&self) -> bool {
        self.streak < FREE_WRITES
    }

    #[inline]
    pub fn count_write(&mut self) {
        if self.must_post() {
            self.streak += 1;
        }
    }

    /// Whether this write joins a burst with no look at the clock.
    pub fn joins_burst(&mut self) -> bool {
        let joins = self.untimed > 0;
        if joins {
            self.untimed -= 1;
        }
        joins
    }

    /// Whether the write made at `now` belongs to a burst that is still being collected.
    pub fn should_hold(&mut self, now: Instant) -> bool {
        let limit = self.hold_time();
        let Some((posted, returned)) = &mut self.times else { return false };
        let gap = now.saturating_duration_since(std::mem::replace(returned, now));
        let left = limit.saturating_sub(now.saturating_duration_since(*posted));
        let holds = gap < self.post_cost * self.span && !left.is_zero();
        let writes = self.post_cost.min(left).subsec_nanos() * self.span / gap.subsec_nanos().max(1);
        self.span = if holds { writes.clamp(1, MAX_SPAN) } else { 1 };
        self.untimed = self.span - 1;
        holds
    }

    /// A post has taken from `start` until `end`.
    pub fn handle_post(&mut self, start: Instant, end: Instant) {
        // A post that was preempted says little about the next, so the estimate at most doubles.
        let sample = end.saturating_duration_since(start);
        self.post_cost = if self.post_cost.is_zero() { sample } else { sample.min(self.post_cost * 2) };
        self.times = Some((end, end));
        self.untimed = 0;
        self.span = 1;
    }

    /// The program has turned to something else; its next write starts afresh.
    pub fn handle_pause(&mut self) {
        self.streak = 0;
        self.untimed = 0;
        self.times = None;
    }

    /// How long a burst is collected.
    pub fn hold_time(&self) -> Duration {
        self.post_cost.saturating_mul(HOLD_FACTOR).min(MAX_HOLD)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1,000 writes, `gap` apart, are posted on a device whose posts take `cost`.
    fn posts(gap: Duration, cost: Duration, pause_every: u32) -> u32 {
        let (mut pacer, mut now, mut posts) = (Pacer::default(), Instant::now(), 0);
        for write in 1..=1000 {
            now += gap;
            let timed = !pacer.must_post();
            pacer.count_write();
            if !(timed && (pacer.joins_burst() || pacer.should_hold(now))) {
                posts += 1;
                if timed {
                    pacer.handle_post(now, now + cost);
                }
                now += cost;
            }
            if write % pause_every == 0 {
                pacer.handle_pause();
            }
        }
        posts
    }

    const US: Duration = Duration::from_micros(1);

    #[test]
    fn a_fast_writer_is_merged() {
        assert_eq!(posts(US, 10 * US, u32::MAX), 10);
        assert_eq!(posts(US, 50 * US, u32::MAX), 5);
    }

    #[test]
    fn a_writer_slower_than_the_device_is_never_held() {
        assert_eq!(posts(11 * US, 10 * US, u32::MAX), 1000);
    }

    #[test]
    fn short_requests_are_never_held() {
        assert_eq!(posts(US, 10 * US, 4), 1000);
    }

    #[test]
    fn the_hold_is_bounded_on_a_slow_device() {
        assert_eq!(posts(100 * US, 5000 * US, u32::MAX), 103);
    }
}
