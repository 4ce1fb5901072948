//! How one process tells another which of their lanes to look at, in time proportional to those that have news.
//!
//! Each side has a bit for every *mark*, a summary word over those bits, and a word that says that it is asleep.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use crate::proto::lane::chain::Side;
use crate::proto::lane::shared::Shared;

const SUMMARY: usize = 0;
const ASLEEP: usize = 128;
const BITS: usize = 4096;
/// The number of words under one bit of the summary. They fill two cache lines.
const GROUP: usize = 16;
const SIDE_LEN: usize = BITS + 64 * GROUP * 8;

pub const MARKS: usize = 64 * GROUP * 64;
pub const LEN: usize = 2 * SIDE_LEN;

/// Where one mark lies.
#[derive(Clone, Copy)]
pub struct Mark {
    side: Side,
    word: usize,
    bit: u64,
    summary_bit: u64,
}

impl Mark {
    pub fn new(side: Side, number: usize) -> Self {
        let word = number % MARKS / 64;
        Self {
            side,
            word: side as usize * SIDE_LEN + BITS + word * 8,
            bit: 1 << (number % 64),
            summary_bit: 1 << (word / GROUP),
        }
    }
}

/// One side's use of the bitmap.
pub struct WakeBitmap<S> {
    pub memory: S,
    pub side: Side,
}

impl<S: Shared> WakeBitmap<S> {
    #[inline]
    fn mine(&self, word: usize) -> usize {
        self.side as usize * SIDE_LEN + word
    }

    /// Sets one of the peer's marks, for it to find when it next looks.
    #[inline(always)]
    pub fn set_quietly(&self, mark: &Mark) {
        self.memory.set_bits(mark.word, mark.bit);
        self.memory.set_bits(mark.side as usize * SIDE_LEN + SUMMARY, mark.summary_bit);
    }

    /// Sets one of the peer's marks. True if the peer must also be woken.
    #[inline(always)]
    pub fn set(&self, mark: &Mark) -> bool {
        let theirs = mark.side as usize * SIDE_LEN;
        self.set_quietly(mark);
        self.memory.load(theirs + ASLEEP, Relaxed) != 0 && self.memory.clear_bits(theirs + ASLEEP, !0) != 0
    }

    /// Asks to be woken for the next mark. The caller must collect the earlier ones afterwards.
    pub fn fall_asleep(&self) {
        if self.memory.load(self.mine(ASLEEP), Acquire) == 0 {
            self.memory.set_bits(self.mine(ASLEEP), 1);
        }
    }

    /// Withdraws that request.
    pub fn wake_up(&self) {
        if self.memory.load(self.mine(ASLEEP), Relaxed) != 0 {
            self.memory.store(self.mine(ASLEEP), 0, Relaxed);
        }
    }

    #[inline]
    pub fn has_marks(&self) -> bool {
        self.memory.load(self.mine(SUMMARY), Acquire) != 0
    }

    /// Clears our marks, and passes each that was set to `found`.
    pub fn collect(&self, mut found: impl FnMut(usize)) {
        for group in ones(self.memory.clear_bits(self.mine(SUMMARY), !0)) {
            for word in group * GROUP..(group + 1) * GROUP {
                let at = self.mine(BITS + word * 8);
                if self.memory.load(at, Relaxed) != 0 {
                    ones(self.memory.clear_bits(at, !0)).for_each(|bit| found(word * 64 + bit));
                }
            }
        }
    }
}

/// The positions of the bits that are set.
fn ones(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        lowest
    })
}
