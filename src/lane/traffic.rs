//! What goes on at a TCP socket that its lane must know of, from before there is one.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use super::ForkOwner;
use crate::status::board::Card;
use crate::sys::clock;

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
    pub fork_owner: OnceLock<ForkOwner>,
    pub card: Card,
    /// Bytes that were written to the lane, and then again to TCP.
    pub resent: AtomicU64,
    /// The bytes that had been received and sent in all, when the kernel's counts last became unreliable: it does not
    /// count what is resent to a dead peer, and starts again when the socket is reset or refilled.
    pub least_totals: [AtomicU64; 2],
    /// When bytes last took the lane, by [`clock::coarse_millis`]; or 0.
    last_on_lane: [AtomicU64; 2],
    /// O_NONBLOCK, as the kernel last said.
    pub is_nonblocking: AtomicBool,
    /// The socket has been connected anew to take the lane's last bytes, so the kernel no longer has its addresses.
    pub is_refilled: AtomicBool,
}

impl Traffic {
    #[inline]
    pub fn moved(&self, way: Way) -> u64 {
        self.moved[way as usize].load(SeqCst)
    }

    pub fn count(&self, way: Way, bytes: usize) {
        self.moved[way as usize].fetch_add(bytes as u64, SeqCst);
    }

    /// The caller holds the lane's lock.
    #[inline]
    pub(super) fn count_on_lane(&self, way: Way, bytes: usize) {
        if bytes > 0 {
            self.card.count(way == Way::Out, bytes);
            self.last_on_lane[way as usize].store(clock::coarse_millis(), Relaxed);
        }
    }

    pub fn last_on_lane(&self, way: Way) -> Option<u64> {
        Some(self.last_on_lane[way as usize].load(Relaxed)).filter(|time| *time > 0)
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
