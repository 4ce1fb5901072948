//! The time for the data plane, which must note when bytes last moved, since `TCP_INFO` reports that.
//!
//! Even the coarse clock costs about as much as the rest of a small write. So while a lane is busy, the progress thread
//! stores the time at each tick, and the data plane only loads it. A lane that is not busy reads the clock itself.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::time::{Duration, Instant};

use super::progress;
use crate::sys::{self, clock};

const TICK: Duration = Duration::from_millis(20);
/// A lane is busy once it has read the clock this often within a tick. The time is then shared for so many ticks.
const BUSY_READS: u32 = 64;
const TICKS: u8 = 5;

/// The middle of the current tick, on the scale of [`clock::coarse_millis`]; or 0 while the time is not being shared.
static SHARED: AtomicU64 = AtomicU64::new(0);
static TICKS_LEFT: AtomicU8 = AtomicU8::new(0);

/// One user's access to the time.
#[derive(Default)]
pub struct SharedClock {
    /// How often it has read the clock itself, and since when.
    reads: u32,
    since: u64,
}

impl SharedClock {
    /// [`clock::coarse_millis`], to within half a tick.
    #[inline(always)]
    pub fn millis(&mut self) -> u64 {
        match SHARED.load(Relaxed) {
            0 => self.read_clock(),
            shared => shared,
        }
    }

    #[cold]
    fn read_clock(&mut self) -> u64 {
        let now = clock::coarse_millis();
        if now - self.since >= TICK.as_millis() as u64 {
            *self = Self { reads: 0, since: now };
        }
        self.reads += 1;
        if self.reads == BUSY_READS && TICKS_LEFT.swap(TICKS, Relaxed) == 0 {
            // The data plane does not save errno, which waiting for a lock may change.
            let errno = sys::errno();
            progress::kick();
            sys::set_errno(errno);
        }
        now
    }
}

/// Corrects a result of [`SharedClock::millis`]. One that is still being shared counts as the present, since the
/// progress thread may be late.
pub fn corrected(millis: u64) -> u64 {
    if millis == SHARED.load(Relaxed) { clock::coarse_millis() } else { millis }
}

/// The progress thread's part.
#[derive(Default)]
pub struct Ticker {
    next: Option<Instant>,
}

impl Ticker {
    /// Returns when to call again.
    pub fn service(&mut self, now: Instant) -> Option<Instant> {
        if self.next.is_none_or(|next| next <= now) {
            let is_wanted = TICKS_LEFT.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
            SHARED.store(
                if is_wanted { clock::coarse_millis() + TICK.as_millis() as u64 / 2 } else { 0 },
                Relaxed,
            );
            self.next = is_wanted.then(|| now + TICK);
        }
        self.next
    }
}
