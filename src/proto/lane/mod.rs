//! Lanes: fast paths beside a TCP connection. docs/lanes.md describes the protocol.
//!
//! Each direction of the stream moves from TCP to the lane and back in *rounds*. [`Life`] decides when,
//! from the [`Notes`] that the two ends publish. `ring` and `wake_bitmap` are the shared-memory lane's layout,
//! [`ReplayState`] is the RDMA lane's bookkeeping, and `handshake` is how two ends meet.

pub mod handshake;
mod layout;
mod life;
mod notes;
mod replay;
pub mod ring;
#[cfg(test)]
mod tests;
pub mod wake_bitmap;

use std::sync::atomic::Ordering;

pub use life::{Action, Health, Life, Patience, Sink, Source, View};
pub use notes::{NOTES_LEN, Notes, Reading, Report, Sending, Stage};
pub use replay::{ReliableStream, ReplayState};

/// The most that a sender may have on a lane unconsumed. The kernel must be able to take it all at once.
pub const WINDOW: usize = 256 << 10;

/// Memory that another process may write at any time. Words and bytes are named by their byte offset.
pub trait Shared {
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
