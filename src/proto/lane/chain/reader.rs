//! The reading half of a shared-memory lane.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::block::{Block, Windows};
use super::header::{FIRST_BLOCK, Header, READING, Request, SENDING};
use crate::proto::lane::shared::Shared;
use crate::proto::lane::status::{ReaderStatus, SenderStatus, Stage};

/// A position in the chain. `run` bytes lie at `at`, and the word after them names the next block.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    at: usize,
    run: usize,
}

impl Place {
    /// Fills `into` from here and moves on. That many bytes must have arrived. Fails if the chain leads out of `memory`.
    #[inline(always)]
    #[must_use]
    pub fn copy(&mut self, memory: &impl Shared, into: &mut [u8]) -> bool {
        if into.len() > self.run {
            return self.copy_across_blocks(memory.clone(), into);
        }
        let at = self.at;
        self.at += into.len();
        self.run -= into.len();
        memory.read(at, into);
        true
    }

    #[inline(never)]
    fn copy_across_blocks(&mut self, memory: impl Shared, into: &mut [u8]) -> bool {
        self.walk(&memory, into.len(), |at, from, to| memory.read(at, &mut into[from..to]))
    }

    /// As [`Self::copy`], but the bytes are passed over.
    #[must_use]
    pub fn pass(&mut self, memory: &impl Shared, len: usize) -> bool {
        self.walk(memory, len, |_, _, _| {})
    }

    /// Calls `visit` with the offset in memory, and the range among the next `len` bytes, of each span of them.
    #[inline]
    fn walk(&mut self, memory: &impl Shared, len: usize, mut visit: impl FnMut(usize, usize, usize)) -> bool {
        let mut done = 0;
        while done < len {
            if self.run == 0 {
                let Some(block) = Block::parse(memory.load(self.at, Relaxed), memory.size()) else {
                    return false;
                };
                *self = Self { at: block.start as usize, run: block.len as usize };
            }
            let span = self.run.min(len - done);
            visit(self.at, done, done + span);
            self.at += span;
            self.run -= span;
            done += span;
        }
        true
    }
}

pub struct Reader {
    header: Header,
    windows: Windows,
    status: ReaderStatus,
    /// The status, in the form that it has beside the cursor.
    status_bits: u64,
    /// The sender's cursor, as of the last look.
    arrived: u32,
    consumed: u32,
    /// Where the next byte to consume lies.
    place: Place,
    /// The sender's word for its first block, as of the last look.
    first_block: u64,
    /// This half has found out something that the control plane has not been shown.
    pub(super) has_news: bool,
    /// The peer has gone.
    pub(super) is_deserted: bool,
    /// The peer has published something that is impossible.
    pub(super) is_spoiled: bool,
}

impl Reader {
    pub fn new(header: Header, windows: Windows) -> Self {
        Self {
            header,
            windows,
            status: ReaderStatus::default(),
            status_bits: 0,
            arrived: 0,
            consumed: 0,
            place: Place { at: header.theirs(FIRST_BLOCK), run: 0 },
            first_block: 0,
            has_news: true,
            is_deserted: false,
            is_spoiled: false,
        }
    }

    /// Whether the control plane has something to look at.
    #[inline]
    pub fn has_news(&self, memory: &impl Shared) -> bool {
        self.has_news || self.header.attention(memory).has_new_status()
    }

    /// The bytes to read. It looks at the sender's cursor afresh only if fewer than `wanted` are known of.
    #[inline(always)]
    pub fn unread(&mut self, memory: &impl Shared, wanted: usize) -> usize {
        if (self.arrived.wrapping_sub(self.consumed) as usize) < wanted {
            self.look_for_data(memory);
        }
        if self.is_spoiled { 0 } else { self.arrived.wrapping_sub(self.consumed) as usize }
    }

    /// Takes in the sender's cursor, and returns the word that holds it.
    #[inline(always)]
    pub(super) fn look_for_data(&mut self, memory: &impl Shared) -> u64 {
        let word = memory.load(self.header.theirs(SENDING), Acquire);
        let (known, added) =
            (self.arrived.wrapping_sub(self.consumed), (word as u32).wrapping_sub(self.arrived));
        if added > self.windows.largest - known {
            self.spoil();
        } else if added > 0 {
            self.arrived = word as u32;
            // The sender starts a new chain only when it has seen every byte of the last one consumed.
            let first_block = memory.load(self.header.theirs(FIRST_BLOCK), Relaxed);
            if first_block != self.first_block {
                self.first_block = first_block;
                self.place = Place { at: self.header.theirs(FIRST_BLOCK), run: 0 };
            }
        }
        word
    }

    /// The peer has published something that is impossible, such as a block outside the memory.
    #[cold]
    pub fn spoil(&mut self) {
        self.is_spoiled = true;
        self.has_news = true;
    }

    /// Where the bytes that [`Self::unread`] has counted begin.
    #[inline(always)]
    pub fn place(&self) -> Place {
        self.place
    }

    /// Moves the cursor past `len` bytes, which end at `place`. Returns false if the sender has frozen the lane. The
    /// bytes then follow on TCP, and a copy of them is void.
    ///
    /// This compare-and-swap is what settles the race between a read and a fallback.
    #[inline(always)]
    #[must_use]
    pub fn consume(&mut self, memory: &impl Shared, len: usize, place: Place) -> bool {
        let consumed = self.consumed.wrapping_add(len as u32);
        let [old, new] = [self.consumed, consumed].map(|cursor| self.status_bits | u64::from(cursor));
        if !memory.replace(self.header.mine(READING), old, new) && !self.may_read_frozen(memory.clone()) {
            return false;
        }
        self.consumed = consumed;
        self.place = place;
        true
    }

    /// After [`Self::consume`], takes the sender's requests to be woken if it has room enough now.
    #[inline(always)]
    pub fn take_room_requests(&self, memory: &impl Shared) -> Option<Request> {
        let attention = self.header.attention(memory);
        let unread = || self.arrived.wrapping_sub(self.consumed) as usize;
        let has_room = || unread() + self.windows.writable_room() <= self.windows.usual as usize;
        (attention.has_any_of(Request::FOR_ROOM) && has_room())
            .then(|| self.header.take_requests(memory, attention, Request::FOR_ROOM))?
    }

    /// Only a sender that died between freezing the lane and resending leaves its bytes to be read here.
    #[cold]
    fn may_read_frozen(&mut self, memory: impl Shared) -> bool {
        let stage = SenderStatus::parse(self.look_for_data(&memory), 0).map(|sending| sending.stage);
        self.has_news = true;
        self.is_spoiled |= !matches!(stage, Some(Stage::Leaving | Stage::Idle));
        self.is_deserted && stage == Some(Stage::Leaving)
    }

    /// Discards all that had arrived by the last look. The sender may use those blocks again once it sees the cursor.
    pub fn skip(&mut self, memory: &impl Shared) {
        self.consumed = self.arrived;
        if !self.status.is_open {
            self.publish(memory, self.status);
        }
    }

    pub fn handle_desertion(&mut self) {
        self.is_deserted = true;
        self.has_news = true;
    }

    /// The word that will show more data, its cursor as of the last look, and where that data is likely to be.
    #[inline]
    pub fn next_data(&self) -> (usize, u32, usize) {
        (self.header.theirs(SENDING), self.arrived, self.place.at)
    }

    pub(super) fn publish(&mut self, memory: &impl Shared, status: ReaderStatus) {
        // The peer may have frozen this round, and that must stand.
        if status.round != self.status.round || !status.is_open {
            self.status = status;
            self.status_bits = status.to_word(0);
            memory.store(self.header.mine(READING), status.to_word(self.consumed), Release);
        }
    }
}
