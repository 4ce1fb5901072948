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

    #[inline(always)]
    pub fn attention(self, memory: &impl Shared) -> Attention {
        Attention(memory.load(self.word(ATTENTION), Relaxed))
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
    fn request(self, memory: &impl Shared, bits: u64) {
        let word = self.other().word(ATTENTION);
        if memory.load(word, Acquire) & bits != bits {
            memory.set_bits(word, bits);
        }
    }
}

/// The word in which the peer asks for attention, as it was at one moment.
#[derive(Clone, Copy)]
pub struct Attention(u64);

impl Attention {
    /// Whether the peer has published a status that this side has not looked at.
    #[inline(always)]
    pub fn has_new_status(self) -> bool {
        self.0 & HAS_NEW_STATUS != 0
    }

    #[inline(always)]
    pub fn wants_times(self) -> bool {
        self.0 & WANTS_TIMES != 0
    }

    /// Whether the peer must be woken for new data. If so, this clears its request.
    #[inline(always)]
    pub fn takes_wake_up(self, memory: &impl Shared, side: Side) -> bool {
        self.take_request(memory, side, WANTS_DATA)
    }

    /// Only this side clears a request, so one that was seen is still there.
    #[inline(always)]
    pub(super) fn take_request(self, memory: &impl Shared, side: Side, request: u64) -> bool {
        let is_requested = self.0 & request != 0;
        if is_requested {
            memory.clear_bits(side.word(ATTENTION), request);
        }
        is_requested
    }
}
