//! The operations that a shared-memory lane needs from its memory. Tests supply memory of their own.

use std::sync::atomic::Ordering;

/// Memory that another process may write at any time. Words and bytes are named by their byte offset. A clone
/// stands for the same memory.
pub trait Shared: Clone {
    fn size(&self) -> usize;
    fn load(&self, word: usize, order: Ordering) -> u64;
    fn store(&self, word: usize, value: u64, order: Ordering);
    /// The three that follow are full fences, and the first two return the value from before.
    fn set_bits(&self, word: usize, bits: u64) -> u64;
    fn clear_bits(&self, word: usize, bits: u64) -> u64;
    fn replace(&self, word: usize, old: u64, new: u64) -> bool;
    fn fence(&self);
    fn read(&self, at: usize, into: &mut [u8]);
    fn write(&self, at: usize, from: &[u8]);
}
