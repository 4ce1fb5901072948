//! The first microseconds of a wait on shared memory, which need no clock and no lock.
//!
//! A peer that is running on another CPU often answers that soon. One that does not makes the later waits skip this
//! spin, for longer after each failure.

use std::sync::atomic::Ordering::Relaxed;

use super::spin_budget;
use crate::config::settings;
use crate::sys::shared::Pages;

/// How often a spin looks. That takes from one to a few microseconds, depending on the CPU.
const LOOKS: u32 = 96;

pub struct ShortSpin {
    is_enabled: bool,
    /// The waits that are still to be skipped, and how many there were after the last failure.
    skips: u8,
    penalty: u8,
}

impl ShortSpin {
    pub fn new() -> Self {
        Self { is_enabled: !settings().spin.is_zero(), skips: 0, penalty: 0 }
    }

    /// Spins until the cursor in `word` is no longer `seen`, and says whether that happened. `next` is where the bytes
    /// will be, so that they can cross between the cores beside the cursor.
    #[inline(never)]
    pub fn until_moved(&mut self, memory: Pages<'_>, (word, seen, next): (usize, u32, usize)) -> bool {
        if !self.is_enabled || self.skips > 0 || spin_budget::has_woken_peer() {
            self.skips = self.skips.saturating_sub(1);
            return false;
        }
        for _ in 0..LOOKS {
            std::hint::spin_loop();
            memory.prefetch(next);
            if memory.word(word).load(Relaxed) as u32 != seen {
                self.penalty = 0;
                spin_budget::note_quick_answer();
                return true;
            }
        }
        self.penalty = self.penalty << 1 | 1;
        self.skips = self.penalty;
        false
    }
}
