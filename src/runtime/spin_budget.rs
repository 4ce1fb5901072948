//! Decides whether a wait on shared memory spins first, so that spinning never costs more than it saves.
//!
//! A spin that finds something saves a sleep and a wake-up, whose cost is measured as the thread goes along. The thread
//! keeps an account of what it has saved and spent, and may spin for long only while that is in credit. Two ends that
//! have both fallen asleep must be able to find their way back, though:
//!
//! - Every wait earns a little, which now and then pays for a spin that outlasts the peer's wake-up.
//! - A thread whose peer needed no waking may spin briefly without credit, since that peer may be spinning too.

use std::cell::Cell;
use std::time::Duration;

/// Until it has been measured, a sleep is taken to cost this many nanoseconds of CPU time.
const USUAL_SLEEP: u64 = 4000;
/// The account starts with enough for one full spin, and holds enough for this many.
const MOST_SPINS: i64 = 8;
/// Sleeps are brief if they last no longer than this many times their cost.
const BRIEF_SLEEP: u64 = 32;
/// A read or write of this many bytes is part of a bulk transfer.
const BULK: usize = 32 << 10;
/// Each wait earns this part of what a spin could save. Each long spin that does not pay halves that, this many times.
const INCOME_SHIFT: u32 = 4;
const MOST_HALVINGS: u32 = 4;
const MOST_SKIPS: u32 = 255;
/// The cost of one sleep in this many is measured.
const MEASURE_EVERY: u32 = 32;

// A signal handler that interrupts an update of these can only misjudge one spin.
thread_local! {
    /// This thread has had to wake a peer since it last waited.
    static HAS_WOKEN_PEER: Cell<bool> = const { Cell::new(false) };
    /// The answers that the data plane's short spins have found since then.
    static QUICK_ANSWERS: Cell<u32> = const { Cell::new(0) };
    /// The length of this thread's last read or write on a lane.
    static LAST_TRANSFER: Cell<usize> = const { Cell::new(0) };
}

#[inline(always)]
pub fn note_transfer(len: usize) {
    LAST_TRANSFER.set(len);
}

#[inline]
pub fn note_peer_woken() {
    HAS_WOKEN_PEER.set(true);
}

/// Whether an answer has to wait for a peer to wake up.
#[inline]
pub fn has_woken_peer() -> bool {
    HAS_WOKEN_PEER.get()
}

#[inline]
pub fn note_quick_answer() {
    QUICK_ANSWERS.set(QUICK_ANSWERS.get().saturating_add(1));
}

/// One thread's account. All its times are in nanoseconds.
pub(super) struct SpinBudget {
    /// The thread may spin for long while this is not negative.
    credit: i64,
    /// A moving average of the CPU time that this thread's sleeps take.
    sleep_cost: u64,
    /// The same for how long they last.
    sleep_length: u64,
    sleeps: u32,
    halvings: u32,
    /// How many more waits may not spin without credit, and how many that was after the last such spin failed.
    skips: u32,
    penalty: u32,
    had_woken_peer: bool,
}

impl SpinBudget {
    pub const NEW: Self = Self {
        credit: 0,
        sleep_cost: USUAL_SLEEP,
        sleep_length: 2 * BRIEF_SLEEP * USUAL_SLEEP,
        sleeps: 0,
        halvings: 0,
        skips: 0,
        penalty: 0,
        had_woken_peer: false,
    };

    /// What a spin saves if it finds something. Waking a thread costs the peer about as much as the sleep costs here.
    pub fn saving(&self) -> Duration {
        Duration::from_nanos(self.gain())
    }

    fn gain(&self) -> u64 {
        2 * self.sleep_cost
    }

    /// The most that one try of a spin is charged.
    ///
    /// While a yield lets others run, this thread spends only the switch. Threads that move bulk, or whose answers come
    /// soon, do better to take turns so than to wake each other. Any other is charged the whole time, because a sleeper
    /// would have been woken sooner and loses little by it.
    pub fn dearest_try(&self) -> Duration {
        let takes_turns = LAST_TRANSFER.get() >= BULK || self.sleep_length <= BRIEF_SLEEP * self.sleep_cost;
        if takes_turns { Duration::from_nanos(self.sleep_cost / 2) } else { Duration::MAX }
    }

    /// How long a new wait may spin, if at all. `limit` is the most that the settings allow.
    pub fn allowance(&mut self, limit: Duration) -> Option<Duration> {
        let income =
            (self.gain() >> (INCOME_SHIFT + self.halvings)) + u64::from(QUICK_ANSWERS.take()) * self.gain();
        self.add_credit(income as i64, limit);
        self.skips = self.skips.saturating_sub(1);
        self.had_woken_peer = HAS_WOKEN_PEER.take();
        if self.credit >= 0 {
            Some(limit)
        } else {
            (!self.had_woken_peer && self.skips == 0).then(|| limit.min(self.saving()))
        }
    }

    fn add_credit(&mut self, change: i64, limit: Duration) {
        let spin = limit.as_nanos() as i64;
        self.credit = (self.credit + change).clamp(-spin, (MOST_SPINS - 1) * spin);
    }

    /// Records a spin that took this long.
    pub fn record(&mut self, time: Duration, has_found: bool, limit: Duration) {
        // A thread that was preempted has not been spinning all that time.
        let (cost, saved) = (time.min(2 * limit).as_nanos() as u64, if has_found { self.gain() } else { 0 });
        self.add_credit(saved as i64 - cost as i64, limit);
        if cost <= saved {
            self.halvings = 0;
            self.penalty /= 2;
        } else if self.had_woken_peer || cost > 2 * self.gain() {
            self.halvings = (self.halvings + 1).min(MOST_HALVINGS);
        }
        if cost > saved && !self.had_woken_peer {
            self.penalty = (2 * self.penalty + 1).min(MOST_SKIPS);
            self.skips = self.penalty;
        }
    }

    /// Whether the coming sleep should be measured for [`Self::record_sleep`].
    pub fn wants_measurement(&mut self) -> bool {
        self.sleeps = self.sleeps.wrapping_add(1);
        self.sleeps.is_multiple_of(MEASURE_EVERY)
    }

    pub fn record_sleep(&mut self, cpu_time: u64, length: u64) {
        // A signal handler or an interrupt may have been counted in.
        self.sleep_cost = (3 * self.sleep_cost + cpu_time.min(2 * self.sleep_cost)).div_ceil(4);
        self.sleep_length = (3 * self.sleep_length + length.min(4 * self.sleep_length)).div_ceil(4);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: Duration = Duration::from_micros(50);
    const WAKING: Duration = Duration::from_micros(30);

    /// Makes one wait whose answer takes this long, and returns the time spun and whether that found it.
    fn wait(budget: &mut SpinBudget, answer: Duration, has_woken_peer: bool) -> (Duration, bool) {
        HAS_WOKEN_PEER.set(has_woken_peer);
        let Some(allowed) = budget.allowance(LIMIT) else { return (Duration::ZERO, false) };
        budget.record(allowed.min(answer), answer <= allowed, LIMIT);
        (allowed.min(answer), answer <= allowed)
    }

    #[test]
    fn spinning_costs_little_more_than_it_saves_whatever_the_answers_take() {
        const WAITS: u64 = 20_000;
        for seed in 0..200 {
            let (mut rng, mut budget) = (fastrand::Rng::with_seed(seed), SpinBudget::NEW);
            let (slowest, wakes) = (1 << rng.u32(8..20), rng.u8(..=4));
            let (mut spun, mut saved) = (0, 0);
            for _ in 0..WAITS {
                let (time, has_found) =
                    wait(&mut budget, Duration::from_nanos(rng.u64(..slowest)), rng.u8(..4) < wakes);
                spun += time.as_nanos() as u64;
                saved += u64::from(has_found) * budget.gain();
            }
            assert!(spun <= saved + WAITS * budget.gain() / 8, "seed {seed}: {spun} for {saved}");
        }
    }

    #[test]
    fn only_threads_with_brief_sleeps_or_with_bulk_take_turns() {
        let mut budget = SpinBudget::NEW;
        let mut takes_turns_after = |length: u64| {
            (0..20).for_each(|_| budget.record_sleep(USUAL_SLEEP, length));
            budget.dearest_try() < LIMIT
        };
        assert_eq!([1_000_000, 60_000, 1_000_000].map(&mut takes_turns_after), [false, true, false]);
        note_transfer(BULK);
        assert!(takes_turns_after(1_000_000));
    }

    #[test]
    fn two_ends_that_sleep_come_back_to_spinning_when_the_pauses_stop() {
        let mut ends = [SpinBudget::NEW, SpinBudget::NEW];
        let mut is_asleep = [true; 2];
        let mut exchange = |pause: Duration| {
            for me in 0..2 {
                let is_peer_asleep = is_asleep[1 - me];
                let answer = pause + if is_peer_asleep { WAKING } else { Duration::from_micros(1) };
                is_asleep[me] = !wait(&mut ends[me], answer, is_peer_asleep).1;
            }
            is_asleep == [false; 2]
        };
        assert!((0..5000).all(|_| !exchange(Duration::from_millis(1))));
        assert!((0..2000).any(|_| exchange(Duration::ZERO)));
        assert!((0..5000).all(|_| exchange(Duration::ZERO)));
    }
}
