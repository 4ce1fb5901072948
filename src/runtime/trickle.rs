//! Slows a reader that keeps pace with small writes, since each of its reads takes a cache line from the writer.
//!
//! Such a reader gets more at a time if it pauses between reads, and the writer then runs several times as fast.

use std::cell::Cell;
use std::time::Duration;

use crate::config::settings;
use crate::sys::clock;

/// A read that empties the lane and gets less than this is small.
const SMALL: usize = 8 << 10;
/// After this many small reads in a row, reads are spaced out by so much.
const READS: u32 = 8;
const GAP: Duration = Duration::from_micros(2);

// A signal handler that interrupts an update of these can only misplace one pause.
thread_local! {
    /// The small reads since this thread last moved bytes in any other way.
    static SMALL_READS: Cell<u32> = const { Cell::new(0) };
    /// When the last of them began, by `clock::nanos`.
    static LAST_READ: Cell<u64> = const { Cell::new(0) };
}

#[inline(always)]
pub fn count_read(got: usize, wanted: usize) {
    SMALL_READS.set(if got < wanted && got < SMALL { SMALL_READS.get().saturating_add(1) } else { 0 });
}

#[inline(always)]
pub fn count_write() {
    SMALL_READS.set(0);
}

/// Whether the next read, if it may wait at all, should [`pause`] first.
#[inline(always)]
pub fn is_keeping_pace() -> bool {
    SMALL_READS.get() >= READS
}

#[inline(never)]
pub fn pause() {
    if !settings().spin.is_zero() {
        let due = LAST_READ.get() + GAP.as_nanos() as u64;
        LAST_READ.set(std::iter::repeat_with(clock::nanos).find(|now| *now >= due).unwrap_or(due));
    }
}
