//! The words that the two ends of a shared-memory lane publish. Each end has its own set.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use crate::proto::lane::shared::Shared;

pub const HEADER_LEN: usize = 2 * SIDE_LEN;
const SIDE_LEN: usize = 256;

// Words that different processes read at different times are on different cache lines.
/// The sender's status and cursor.
pub(super) const SENDING: usize = 0;
/// The block in which the sender's bytes begin again, after its chain was empty.
pub(super) const FIRST_BLOCK: usize = 8;
pub(super) const TCP_START: usize = 16;
/// When the sender last marked the lane for data, on the monotonic clock.
const WOKEN_AT: usize = 24;
/// These four serve a challenge, before the lane carries anything. See `challenge`.
pub(super) const QUESTION: usize = 32;
pub(super) const ANSWERED: usize = 40;
pub(super) const ANSWER: usize = 48;
pub(super) const VERDICT: usize = 56;
/// The cache line that names the connection. It is used only to join the lane.
pub const OFFER: usize = 64;
/// The reader's status and cursor.
pub(super) const READING: usize = 128;
/// What the other end wants this one to attend to, as the bits below.
pub(super) const ATTENTION: usize = 192;

pub(super) const HAS_NEW_STATUS: u64 = 4;
pub(super) const HAS_LEFT: u64 = 8;

/// Ways in which one end asks the other to wake it. Each holds for one wake-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request(pub u64);

impl Request {
    /// These two ask for a mark in the group's wake bitmap, which reaches a thread that waits for many things.
    pub const MARK_FOR_DATA: Self = Self(1);
    pub const MARK_FOR_ROOM: Self = Self(2);
    /// These two say that a thread sleeps on the attention word itself, as on a futex.
    pub const FUTEX_FOR_DATA: Self = Self(16);
    pub const FUTEX_FOR_ROOM: Self = Self(32);

    pub const FOR_DATA: Self = Self::MARK_FOR_DATA.or(Self::FUTEX_FOR_DATA);
    pub const FOR_ROOM: Self = Self::MARK_FOR_ROOM.or(Self::FUTEX_FOR_ROOM);
    pub const MARKS: Self = Self::MARK_FOR_DATA.or(Self::MARK_FOR_ROOM);
    pub const FUTEXES: Self = Self::FUTEX_FOR_DATA.or(Self::FUTEX_FOR_ROOM);

    pub const fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    #[inline(always)]
    pub fn has_any_of(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

/// One of a group's two processes. The host is the one that made the memory.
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
}

/// Where one end of a lane has its words, and where its peer has them.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    /// These count words and not bytes, which saves the data plane a division at each access.
    mine: u32,
    theirs: u32,
}

impl Header {
    /// The header that begins at `start`, as `side` uses it.
    pub fn new(start: usize, side: Side) -> Self {
        let [mine, theirs] = [side, side.other()].map(|side| ((start + side as usize * SIDE_LEN) / 8) as u32);
        Self { mine, theirs }
    }

    #[inline(always)]
    pub(super) fn mine(self, word: usize) -> usize {
        self.mine as usize * 8 + word
    }

    #[inline(always)]
    pub(super) fn theirs(self, word: usize) -> usize {
        self.theirs as usize * 8 + word
    }

    /// The words in which this end and its peer note when they marked the lane for data. A reader puts the arrivals
    /// of several lanes in that order.
    #[inline]
    pub fn woken_at(self) -> [usize; 2] {
        [self.mine(WOKEN_AT), self.theirs(WOKEN_AT)]
    }

    /// The word on which the peer's threads sleep, and the one on which ours do.
    #[inline]
    pub fn futexes(self) -> [usize; 2] {
        [self.mine(ATTENTION), self.theirs(ATTENTION)]
    }

    #[inline(always)]
    pub fn attention(self, memory: &impl Shared) -> Attention {
        Attention(memory.load(self.mine(ATTENTION), Relaxed))
    }

    /// Asks the peer for a wake-up, and returns the word that now says so. The caller must look again afterwards.
    #[inline]
    pub fn request(self, memory: &impl Shared, Request(bits): Request) -> u64 {
        match memory.load(self.theirs(ATTENTION), Acquire) {
            word if word & bits == bits => word,
            _ => memory.set_bits(self.theirs(ATTENTION), bits) | bits,
        }
    }

    /// Clears those of the peer's requests that are among `kinds`, and returns them. The caller must carry them out.
    #[inline(always)]
    pub fn take_requests(self, memory: &impl Shared, seen: Attention, kinds: Request) -> Option<Request> {
        let requests = seen.0 & kinds.0;
        (requests != 0).then(|| {
            memory.clear_bits(self.mine(ATTENTION), requests);
            Request(requests)
        })
    }
}

/// The word in which the peer asks for attention, as it was at one moment.
#[derive(Clone, Copy)]
pub struct Attention(u64);

impl Attention {
    /// Whether the peer has published a status that this end has not looked at.
    #[inline(always)]
    pub fn has_new_status(self) -> bool {
        self.0 & HAS_NEW_STATUS != 0
    }

    #[inline(always)]
    pub(super) fn has_any_of(self, kinds: Request) -> bool {
        self.0 & kinds.0 != 0
    }
}
