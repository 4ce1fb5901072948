//! How one process tells another which of their lanes to look at, in time proportional to those that have
//! news. Each side has a bit for every mark, a summary word over them, and a word that says it sleeps.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::shared::Shared;

const SUMMARY: usize = 0;
const ASLEEP: usize = 128;
const BITS: usize = 4096;
/// The words under one bit of the summary: a cache line.
const GROUP: usize = 8;
const SIDE: usize = BITS + 64 * GROUP * 8;

pub const MARKS: usize = 64 * GROUP * 64;
pub const LEN: usize = 2 * SIDE;

pub struct WakeBitmap<S> {
    memory: S,
    mine: usize,
    theirs: usize,
}

impl<S: Shared> WakeBitmap<S> {
    pub fn new(memory: S, is_host: bool) -> Self {
        Self { memory, mine: usize::from(!is_host) * SIDE, theirs: usize::from(is_host) * SIDE }
    }

    /// Sets one of the peer's marks. True if the peer must also be woken.
    #[inline]
    pub fn mark(&self, mark: usize) -> bool {
        let (word, asleep) = (mark % MARKS / 64, self.theirs + ASLEEP);
        self.memory.set_bits(self.theirs + BITS + word * 8, 1 << (mark % 64));
        self.memory.set_bits(self.theirs + SUMMARY, 1 << (word / GROUP));
        self.memory.load(asleep, Relaxed) != 0 && self.memory.clear_bits(asleep, !0) != 0
    }

    /// Asks to be woken for the next mark. Collect the earlier ones afterwards.
    pub fn fall_asleep(&self) {
        if self.memory.load(self.mine + ASLEEP, Acquire) == 0 {
            self.memory.set_bits(self.mine + ASLEEP, 1);
        }
    }

    #[inline]
    pub fn has_marks(&self) -> bool {
        self.memory.load(self.mine + SUMMARY, Acquire) != 0
    }

    /// Clears our marks, and passes each that was set to `found`.
    pub fn collect(&self, mut found: impl FnMut(usize)) {
        for group in ones(self.memory.clear_bits(self.mine + SUMMARY, !0)) {
            for word in group * GROUP..(group + 1) * GROUP {
                let at = self.mine + BITS + word * 8;
                if self.memory.load(at, Relaxed) != 0 {
                    ones(self.memory.clear_bits(at, !0)).for_each(|bit| found(word * 64 + bit));
                }
            }
        }
    }
}

fn ones(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        lowest
    })
}
