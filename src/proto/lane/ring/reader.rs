//! The reading half of a shared-memory lane.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::header::{BASE, GROWN_AT, IS_GROWN, READING, SENDING, Side, WANTS_ROOM};
use super::layout::{Layout, Sizes};
use crate::proto::lane::shared::Shared;
use crate::proto::lane::status::{ReaderStatus, SenderStatus, Stage};

pub struct Reader {
    side: Side,
    layout: Layout,
    status: ReaderStatus,
    /// The status, in the form that it has beside the cursor.
    status_bits: u64,
    /// The sender's cursor, as of the last look.
    arrived: u32,
    consumed: u32,
    /// This half has found out something that the control plane has not been shown.
    pub(super) has_news: bool,
    /// The peer has gone.
    pub(super) is_deserted: bool,
    /// The peer has published something that is impossible.
    pub(super) is_spoiled: bool,
}

impl Reader {
    pub fn new(side: Side, sizes: Sizes) -> Self {
        Self {
            side,
            layout: sizes.layout(side.other()),
            status: ReaderStatus::default(),
            status_bits: 0,
            arrived: 0,
            consumed: 0,
            has_news: true,
            is_deserted: false,
            is_spoiled: false,
        }
    }

    /// Whether the control plane has something to look at.
    #[inline]
    pub fn has_news(&self, memory: &impl Shared) -> bool {
        self.has_news || self.side.attention(memory).has_new_status()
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
        let sender = self.side.other();
        let word = memory.load(sender.word(SENDING), Acquire);
        if word as u32 != self.arrived {
            let base = memory.load(sender.word(BASE), Relaxed) as u32;
            let grown_at = memory.load(sender.word(GROWN_AT), Relaxed);
            let room =
                self.layout.ring.size - self.arrived.wrapping_sub(self.consumed).min(self.layout.ring.size);
            // In the usual case the new bytes are in the ring, and fit there.
            if grown_at == 0 && (word as u32).wrapping_sub(self.arrived) <= room {
                self.arrived = word as u32;
                self.layout.base = base;
                self.layout.grown_at = None;
            } else {
                self.follow_extension(word as u32, base, grown_at);
            }
        }
        word
    }

    #[cold]
    fn follow_extension(&mut self, written: u32, base: u32, grown_at: u64) {
        let is_grown = grown_at & IS_GROWN != 0 && self.layout.extension.size > 0;
        let layout = Layout { base, grown_at: is_grown.then_some(grown_at as u32), ..self.layout };
        let unread = written.wrapping_sub(self.consumed);
        if layout.holds(self.consumed, unread as usize) && unread >= self.arrived.wrapping_sub(self.consumed)
        {
            self.arrived = written;
            self.layout = layout;
        } else {
            self.is_spoiled = true;
            self.has_news = true;
        }
    }

    /// Fills `into` from `skip` bytes on. All of that must be within [`Self::unread`].
    #[inline]
    pub fn peek(&self, memory: &impl Shared, skip: usize, into: &mut [u8]) {
        let cursor = self.consumed.wrapping_add(skip as u32);
        match self.layout.one_span(cursor, into.len()) {
            Some(at) => memory.read(at, into),
            None => self.layout.read_spans(memory.clone(), cursor, into),
        }
    }

    /// Moves the cursor past `len` bytes, and returns whether the sender must be woken for the room.
    ///
    /// It gives `None` if the sender has frozen the lane. The bytes then follow on TCP, and a copy of them is void.
    /// This compare-and-swap is what settles the race between a read and a fallback.
    #[inline]
    #[must_use]
    pub fn consume(&mut self, memory: &impl Shared, len: usize) -> Option<bool> {
        let consumed = self.consumed.wrapping_add(len as u32);
        let [old, new] = [self.consumed, consumed].map(|cursor| self.status_bits | u64::from(cursor));
        if !memory.replace(self.side.word(READING), old, new) && !self.may_read_frozen(memory.clone()) {
            return None;
        }
        self.consumed = consumed;
        let unread = self.arrived.wrapping_sub(consumed) as usize;
        let has_room = unread + self.layout.writable_room() <= self.layout.ring.size as usize;
        Some(has_room && self.side.attention(memory).take_request(memory, self.side, WANTS_ROOM))
    }

    /// Only a sender that died between freezing the lane and resending leaves its bytes to be read here.
    #[cold]
    fn may_read_frozen(&mut self, memory: impl Shared) -> bool {
        let stage = SenderStatus::parse(self.look_for_data(&memory), 0).map(|sending| sending.stage);
        self.has_news = true;
        self.is_spoiled |= !matches!(stage, Some(Stage::Leaving | Stage::Idle));
        self.is_deserted && stage == Some(Stage::Leaving)
    }

    /// Discards all that had arrived by the last look.
    pub fn skip(&mut self) {
        self.consumed = self.arrived;
    }

    pub fn handle_desertion(&mut self) {
        self.is_deserted = true;
        self.has_news = true;
    }

    /// The word that will show more data, its cursor as of the last look, and where that data will be.
    #[inline]
    pub fn next_data(&self) -> (usize, u32, usize) {
        (self.side.other().word(SENDING), self.arrived, self.layout.offset_in_ring(self.arrived))
    }

    pub(super) fn publish(&mut self, memory: &impl Shared, status: ReaderStatus) {
        // The peer may have frozen this round, and that must stand.
        if status.round != self.status.round || !status.is_open {
            self.status = status;
            self.status_bits = status.to_word(0);
            memory.store(self.side.word(READING), status.to_word(self.consumed), Release);
        }
    }
}
