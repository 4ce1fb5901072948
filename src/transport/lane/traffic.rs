//! What goes on at a TCP socket that its lane must know of, from before there is one.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use super::Claim;
use crate::status::board::Card;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    In,
    Out,
}

#[derive(Default)]
pub struct Traffic {
    /// Bytes that hooked calls have moved through the kernel's socket.
    moved: [AtomicU64; 2],
    /// Threads that are in the kernel for it, where a lane could not wake them.
    visitors: [AtomicU32; 2],
    /// No thread can be in the kernel's `epoll_wait` for it.
    pub are_sets_clear: AtomicBool,
    /// From the first fork on.
    pub claim: OnceLock<Claim>,
    pub card: Card,
}

impl Traffic {
    #[inline]
    pub fn moved(&self, way: Way) -> u64 {
        self.moved[way as usize].load(SeqCst)
    }

    pub fn count(&self, way: Way, bytes: usize) {
        self.moved[way as usize].fetch_add(bytes as u64, SeqCst);
    }

    pub fn enter(&self, way: Way) {
        self.visitors[way as usize].fetch_add(1, SeqCst);
    }

    pub fn leave(&self, way: Way) {
        self.visitors[way as usize].fetch_sub(1, SeqCst);
    }

    pub fn has_visitors(&self, way: Way) -> bool {
        self.visitors[way as usize].load(SeqCst) > 0
    }

    /// Whether this direction may switch to the lane now.
    pub(super) fn is_clear(&self, way: Way) -> bool {
        self.are_sets_clear.load(SeqCst) && !self.has_visitors(way)
    }
}
