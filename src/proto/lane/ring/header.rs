//! The words at the start of a shared-memory lane. Each side has its own set.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use crate::proto::lane::shared::Shared;

pub const HEADER: usize = 4096;
const SIDE_LEN: usize = 512;

// Words that change at different times are two cache lines apart.
/// The sender's status and cursor.
pub(super) const SENDING: usize = 0;
/// The cursor value that lies at the start of the ring.
pub(super) const BASE: usize = 8;
pub(super) const TCP_START: usize = 16;
/// When the sender last woke its reader for data, on the monotonic clock.
const WOKEN_AT: usize = 24;
/// The cursor value that lies at the start of the extension, with [`IS_GROWN`]; or 0.
pub(super) const GROWN_AT: usize = 32;
pub(super) const IS_GROWN: u64 = 1 << 32;
/// The reader's status and cursor.
pub(super) const READING: usize = 128;
/// What the other side wants this one to attend to, as the bits below.
pub(super) const ATTENTION: usize = 256;

pub(super) const WANTS_DATA: u64 = 1;
pub(super) const WANTS_ROOM: u64 = 2;
pub(super) const HAS_NEW_STATUS: u64 = 4;
pub(super) const HAS_LEFT: u64 = 8;
/// This one is never cleared.
const WANTS_TIMES: u64 = 16;

/// One of a lane's two processes. The host is the one that made the memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Host,
    Guest,
}

impl Side {
    #[inline]
    pub fn other(self) -> Self {
        if self == Self::Host { Self::Guest } else { Self::Host }
    }

    /// Where this side has one of the words above.
    #[inline]
    pub(super) fn word(self, word: usize) -> usize {
        self as usize * SIDE_LEN + word
    }

    /// The word in which this side notes when it woke its reader, who puts the arrivals of several lanes in that order.
    #[inline]
    pub fn woken_at(self) -> usize {
        self.word(WOKEN_AT)
    }

    /// Whether the peer has published a status that this side has not looked at.
    #[inline]
    pub fn has_new_status(self, memory: &impl Shared) -> bool {
        memory.load(self.word(ATTENTION), Relaxed) & HAS_NEW_STATUS != 0
    }

    /// Asks the peer for a wake-up once there is more data, or room. The caller must look again afterwards.
    #[inline]
    pub fn want(self, memory: &impl Shared, data: bool, room: bool) {
        self.request(memory, if data { WANTS_DATA } else { 0 } | if room { WANTS_ROOM } else { 0 });
    }

    /// Asks the peer to fill in [`Self::woken_at`] from now on.
    #[inline]
    pub fn want_times(self, memory: &impl Shared) {
        self.request(memory, WANTS_TIMES);
    }

    #[inline]
    pub fn is_asked_for_times(self, memory: &impl Shared) -> bool {
        memory.load(self.word(ATTENTION), Relaxed) & WANTS_TIMES != 0
    }

    #[inline]
    fn request(self, memory: &impl Shared, bits: u64) {
        let word = self.other().word(ATTENTION);
        if memory.load(word, Acquire) & bits != bits {
            memory.set_bits(word, bits);
        }
    }

    /// Clears a request for a wake-up, and says whether the peer had made it. A full fence must come first.
    #[inline(always)]
    pub(super) fn take_request(self, memory: &impl Shared, request: u64) -> bool {
        let word = self.word(ATTENTION);
        memory.load(word, Relaxed) & request != 0 && memory.clear_bits(word, request) & request != 0
    }
}
