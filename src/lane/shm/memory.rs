//! Gives a group's formats their memory.

use std::sync::atomic::Ordering::{self, SeqCst};
use std::sync::atomic::{compiler_fence, fence};

use crate::proto::lane::Shared;
use crate::sys::shared::Pages;

impl Shared for Pages<'_> {
    #[inline(always)]
    fn size(&self) -> usize {
        Pages::size(self)
    }

    #[inline(always)]
    fn load(&self, word: usize, order: Ordering) -> u64 {
        self.word(word).load(order)
    }

    #[inline(always)]
    fn store(&self, word: usize, value: u64, order: Ordering) {
        self.word(word).store(value, order);
    }

    #[inline(always)]
    fn set_bits(&self, word: usize, bits: u64) -> u64 {
        let _fence = FullFence::new();
        self.word(word).fetch_or(bits, SeqCst)
    }

    #[inline(always)]
    fn clear_bits(&self, word: usize, bits: u64) -> u64 {
        let _fence = FullFence::new();
        self.word(word).fetch_and(!bits, SeqCst)
    }

    #[inline(always)]
    fn replace(&self, word: usize, old: u64, new: u64) -> bool {
        let _fence = FullFence::new();
        self.word(word).compare_exchange(old, new, SeqCst, SeqCst).is_ok()
    }

    #[inline(always)]
    fn fence(&self) {
        fence(SeqCst);
    }

    #[inline(always)]
    fn read(&self, at: usize, into: &mut [u8]) {
        self.copy_out(at, into);
    }

    #[inline(always)]
    fn write(&self, at: usize, from: &[u8]) {
        self.copy_in(at, from);
    }
}

/// Makes the atomic change in its scope into a full fence, which on x86 it is already.
struct FullFence;

impl FullFence {
    #[inline(always)]
    fn new() -> Self {
        Self::fence();
        Self
    }

    #[inline(always)]
    fn fence() {
        if cfg!(target_arch = "x86_64") { compiler_fence(SeqCst) } else { fence(SeqCst) }
    }
}

impl Drop for FullFence {
    #[inline(always)]
    fn drop(&mut self) {
        Self::fence();
    }
}
