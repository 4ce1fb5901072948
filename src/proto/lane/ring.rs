//! One end of a shared-memory lane: a byte ring for each direction, with a cursor at each of its ends.
//!
//! The peer can write all of it at any time. Every word is read once and checked, and every position is
//! reduced to the ring, so a scribbler spoils only its own connection.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::{Area, Layout};
use super::notes::OPEN;
use super::notes::{Notes, Reading, Sending, Stage};
use super::shared::Shared;
use super::view::{Health, View};

// Each side's words. Those that change at different times have cache lines, and their neighbours, apart.
const SENDING: usize = 0;
/// The cursor value that lies at the start of the ring.
const BASE: usize = 8;
const TCP_START: usize = 16;
/// When the sender last called its reader for data, on the monotonic clock.
const CALLED_AT: usize = 24;
/// The cursor value that lies at the start of the extension, with [`IS_GROWN`]; or 0.
const GROWN_AT: usize = 32;
const IS_GROWN: u64 = 1 << 32;
const READING: usize = 128;
/// Written by the other side.
const INBOX: usize = 256;
const SIDE: usize = 512;
pub const HEADER: usize = 4096;

// The bits of an inbox.
const WANTS_DATA: u64 = 1;
const WANTS_ROOM: u64 = 2;
const HAS_NOTES: u64 = 4;
const HAS_LEFT: u64 = 8;

/// An empty ring starts again from its beginning, so that small messages touch few pages.
const REWIND_EVERY: u32 = 4096;
/// A long write is published in pieces, so that the reader copies out while the writer copies in.
const PIECE: usize = 16 << 10;

/// What the peer is waiting to be told.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Calls {
    pub for_data: bool,
    pub for_attention: bool,
}

pub struct End<S> {
    memory: S,
    /// Where each side's words begin.
    mine: usize,
    theirs: usize,
    outgoing: Layout,
    incoming: Layout,
    /// The size of each ring.
    size: u32,
    /// The most that may be written and not consumed. It exceeds `size` while the lane is grown.
    window: u32,
    notes: Notes,
    written: u32,
    /// How much of that the peer was last seen to have consumed.
    acknowledged: u32,
    arrived: u32,
    consumed: u32,
    calls: Calls,
    has_news: bool,
    is_deserted: bool,
    is_spoiled: bool,
}

impl<S: Shared> End<S> {
    /// `memory` holds the header and two rings of `size`.
    pub fn new(memory: S, is_host: bool, size: usize) -> Self {
        let (me, other) = (usize::from(!is_host), usize::from(is_host));
        let layout = |side| Layout {
            ring: Area { start: HEADER + side * size, size: size as u32 },
            ..Layout::default()
        };
        Self {
            memory,
            mine: me * SIDE,
            theirs: other * SIDE,
            outgoing: layout(me),
            incoming: layout(other),
            size: size as u32,
            window: size as u32,
            notes: Notes::default(),
            written: 0,
            acknowledged: 0,
            arrived: 0,
            consumed: 0,
            calls: Calls::default(),
            has_news: true,
            is_deserted: false,
            is_spoiled: false,
        }
    }

    /// The memory also holds two extensions of `size`, a power of two, from `start` on.
    pub fn with_extensions(mut self, start: usize, size: usize) -> Self {
        let area = |words| Area { start: start + words / SIDE * size, size: size as u32 };
        (self.outgoing.extension, self.incoming.extension) = (area(self.mine), area(self.theirs));
        self
    }

    /// Where the extension that this end writes to begins, and its size.
    pub fn extension(&self) -> (usize, usize) {
        (self.outgoing.extension.start, self.outgoing.extension.size as usize)
    }

    pub fn window(&self) -> usize {
        self.window as usize
    }

    /// Lets `window` bytes be unconsumed, until the lane is next empty. The extension must be that large.
    pub fn grow(&mut self, window: usize) {
        self.window = window.min(self.outgoing.extension.size as usize).max(self.window as usize) as u32;
        if self.window > self.size && self.outgoing.grown_at.is_none() {
            self.set_grown_at(Some(self.written));
        }
    }

    /// Takes back what [`Self::grow`] allowed, as far as it is not in use.
    pub fn shrink(&mut self) {
        self.window = self.size.max(self.unacknowledged() as u32);
    }

    fn set_grown_at(&mut self, cursor: Option<u32>) {
        self.outgoing.grown_at = cursor;
        self.memory.store(
            self.mine + GROWN_AT,
            cursor.map_or(0, |cursor| u64::from(cursor) | IS_GROWN),
            Relaxed,
        );
    }

    /// Takes the calls that are due, which the owner must pass on.
    #[inline]
    pub fn poll_calls(&mut self) -> Calls {
        std::mem::take(&mut self.calls)
    }

    /// Notes the time of a call for data, by which the reader puts the calls of several lanes in order.
    #[inline]
    pub fn stamp_call(&self, nanos: u64) {
        self.memory.store(self.mine + CALLED_AT, nanos, Relaxed);
    }

    /// The word in which the peer notes the same.
    pub fn peer_stamp(&self) -> usize {
        self.theirs + CALLED_AT
    }

    #[cfg(test)]
    pub fn is_spoiled(&self) -> bool {
        self.is_spoiled
    }

    pub fn view(&mut self) -> View {
        let (peer, has_pending) = (self.peer(), self.unread(0) > 0);
        let health = match (self.is_spoiled, self.is_deserted) {
            (true, _) => Health::Broken,
            (false, true) => Health::Deserted,
            (false, false) => Health::Up,
        };
        View { is_delivered: true, peer, health, has_pending, has_unread: has_pending, is_immediate: true }
    }

    pub fn handle_desertion(&mut self) {
        (self.is_deserted, self.has_news) = (true, true);
    }

    fn spoil(&mut self) {
        (self.is_spoiled, self.has_news) = (true, true);
    }

    /// Whether [`Self::peer`] may have changed.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.has_news || self.memory.load(self.mine + INBOX, Relaxed) & HAS_NOTES != 0
    }

    pub fn peer(&mut self) -> Notes {
        if self.memory.load(self.mine + INBOX, Acquire) & HAS_NOTES != 0 {
            self.is_deserted |= self.memory.clear_bits(self.mine + INBOX, HAS_NOTES) & HAS_LEFT != 0;
        }
        let word = self.look_for_data();
        let sending = Sending::parse(word, self.memory.load(self.theirs + TCP_START, Relaxed));
        self.is_spoiled |= sending.is_none();
        let reading = self.look_for_room();
        self.has_news = false;
        Notes { sending: sending.unwrap_or_default(), reading }
    }

    pub fn publish(&mut self, notes: Notes) {
        let old = std::mem::replace(&mut self.notes, notes);
        if !notes.sending.is_on_lane() {
            (self.acknowledged, self.window) = (self.written, self.size);
        }
        self.memory.store(self.mine + TCP_START, notes.sending.tcp_start, Relaxed);
        self.memory.store(self.mine + SENDING, notes.sending.to_word(self.written), Release);
        // The peer may have frozen this round, and that must stand.
        if notes.reading.round != old.reading.round || !notes.reading.is_open {
            self.memory.store(self.mine + READING, notes.reading.to_word(self.consumed), Release);
        } else {
            self.notes.reading = old.reading;
        }
        // Here a sender needs no answer: it freezes the reader itself.
        if notes.sending.stage == Stage::Leaving {
            self.memory.clear_bits(self.theirs + READING, OPEN);
        }
        self.tell(HAS_NOTES);
    }

    /// This end is about to unmap the lane.
    pub fn leave(&mut self) {
        self.tell(HAS_NOTES | HAS_LEFT);
    }

    fn tell(&mut self, news: u64) {
        self.memory.set_bits(self.theirs + INBOX, news);
        self.calls.for_attention = true;
    }

    /// Asks to be called once there is more data, or room. Look again afterwards.
    #[inline]
    pub fn want(&self, data: bool, room: bool) {
        let bits = if data { WANTS_DATA } else { 0 } | if room { WANTS_ROOM } else { 0 };
        if self.memory.load(self.theirs + INBOX, Acquire) & bits != bits {
            self.memory.set_bits(self.theirs + INBOX, bits);
        }
    }

    /// After a full fence: whether the peer wanted this, which it now no longer does.
    #[inline]
    fn take_wish(&self, wish: u64) -> bool {
        let inbox = self.mine + INBOX;
        self.memory.load(inbox, Relaxed) & wish != 0 && self.memory.clear_bits(inbox, wish) & wish != 0
    }

    #[inline]
    fn look_for_data(&mut self) -> u64 {
        let word = self.memory.load(self.theirs + SENDING, Acquire);
        if word as u32 != self.arrived {
            let unread = (word as u32).wrapping_sub(self.consumed);
            let mut layout =
                Layout { base: self.memory.load(self.theirs + BASE, Relaxed) as u32, ..self.incoming };
            if layout.extension.size > 0 {
                let grown_at = self.memory.load(self.theirs + GROWN_AT, Relaxed);
                layout.grown_at = (grown_at & IS_GROWN != 0).then_some(grown_at as u32);
            }
            if !layout.holds(self.consumed, unread as usize)
                || unread < self.arrived.wrapping_sub(self.consumed)
            {
                self.spoil();
            } else {
                (self.arrived, self.incoming) = (word as u32, layout);
            }
        }
        word
    }

    fn look_for_room(&mut self) -> Reading {
        let word = self.memory.load(self.theirs + READING, Acquire);
        let reading = Reading::parse(word);
        if self.notes.sending.is_on_lane() {
            if (word as u32).wrapping_sub(self.acknowledged) as usize > self.unacknowledged() {
                self.spoil();
            } else {
                self.acknowledged = word as u32;
            }
        }
        reading
    }

    /// As of the last look.
    #[inline]
    pub fn unacknowledged(&self) -> usize {
        self.written.wrapping_sub(self.acknowledged) as usize
    }

    pub fn acknowledged(&self) -> u32 {
        self.acknowledged
    }

    /// Room to write. It looks afresh only if less than `wanted` is known of.
    #[inline]
    pub fn room(&mut self, wanted: usize) -> usize {
        if self.window as usize - self.unacknowledged() < wanted {
            self.look_for_room();
        }
        self.window as usize - self.unacknowledged()
    }

    pub fn memory(&self) -> &S {
        &self.memory
    }

    /// The word that will show more data, its cursor as of the last look, and where that data will be.
    pub fn next_data(&self) -> (usize, u32, usize) {
        (self.theirs + SENDING, self.arrived, self.incoming.offset_in_ring(self.arrived))
    }

    /// Likewise for room.
    pub fn next_room(&self) -> (usize, u32, usize) {
        (self.theirs + READING, self.acknowledged, self.theirs + READING)
    }

    /// A writer is woken when it has this much room.
    pub fn writable_room(&self) -> usize {
        (self.size as usize / 4).max(1)
    }

    /// Bytes to read. It looks afresh only if fewer than `wanted` are known of.
    #[inline]
    pub fn unread(&mut self, wanted: usize) -> usize {
        if (self.arrived.wrapping_sub(self.consumed) as usize) < wanted {
            self.look_for_data();
        }
        if self.is_spoiled { 0 } else { self.arrived.wrapping_sub(self.consumed) as usize }
    }

    /// Copies in as much of `data` as fits. The reader sees it by the next [`Self::commit`] at the latest.
    #[inline]
    pub fn write(&mut self, data: &[u8]) -> usize {
        let position = self.written.wrapping_sub(self.outgoing.base);
        let every = REWIND_EVERY.min(self.size / 2);
        if (position % every) as usize + data.len() >= every as usize && position != 0 {
            self.look_for_room();
            if self.unacknowledged() == 0 {
                self.outgoing.base = self.written;
                self.memory.store(self.mine + BASE, self.written.into(), Relaxed);
            }
            if let Some(grown_at) = self.outgoing.grown_at {
                self.follow_extension(grown_at);
            }
        }
        let len = data.len().min(self.room(data.len()));
        for (index, piece) in data[..len].chunks(PIECE).enumerate() {
            if index > 0 {
                self.memory.store(self.mine + SENDING, self.notes.sending.to_word(self.written), Release);
            }
            self.outgoing
                .spans(self.written, piece.len(), |at, from, to| self.memory.write(at, &piece[from..to]));
            self.written = self.written.wrapping_add(piece.len() as u32);
        }
        len
    }

    /// Returns to the ring once the lane is empty. Until then the extension's start follows the reader by whole turns,
    /// which moves no byte and keeps it from falling half the cursor's range behind.
    #[cold]
    fn follow_extension(&mut self, grown_at: u32) {
        let turn = self.outgoing.extension.size;
        let behind = (self.acknowledged.wrapping_sub(grown_at) as i32).max(0) as u32;
        if self.unacknowledged() == 0 {
            self.window = self.size;
            self.set_grown_at(None);
        } else if behind >= turn {
            self.set_grown_at(Some(grown_at.wrapping_add(behind / turn * turn)));
        }
    }

    /// A reader that freezes from now on sees what was written; one that has, shows in `has_news`.
    #[inline]
    pub fn commit(&mut self) {
        self.memory.store(self.mine + SENDING, self.notes.sending.to_word(self.written), Release);
        self.memory.fence();
        self.calls.for_data |= self.take_wish(WANTS_DATA);
    }

    /// Copies out the bytes that [`Self::unacknowledged`] counts.
    pub fn recall(&self, into: &mut [u8]) {
        self.outgoing
            .spans(self.acknowledged, into.len(), |at, from, to| self.memory.read(at, &mut into[from..to]));
    }

    /// Fills `into` from `skip` bytes on. All of that must be within [`Self::unread`].
    #[inline]
    pub fn peek(&self, skip: usize, into: &mut [u8]) {
        self.incoming.spans(self.consumed.wrapping_add(skip as u32), into.len(), |at, from, to| {
            self.memory.read(at, &mut into[from..to])
        });
    }

    /// False if the sender has frozen the lane. The bytes then follow on TCP, and a copy of them is void.
    #[inline]
    pub fn consume(&mut self, len: usize) -> bool {
        let (reading, consumed) = (self.notes.reading, self.consumed.wrapping_add(len as u32));
        let (old, new) = (reading.to_word(self.consumed), reading.to_word(consumed));
        if !self.memory.replace(self.mine + READING, old, new) && !self.may_read_frozen() {
            return false;
        }
        self.consumed = consumed;
        if self.arrived.wrapping_sub(consumed) as usize + self.writable_room() <= self.size as usize {
            self.calls.for_attention |= self.take_wish(WANTS_ROOM);
        }
        true
    }

    /// Only a sender that died between freezing the lane and resending leaves its bytes to be read here.
    #[cold]
    fn may_read_frozen(&mut self) -> bool {
        let stage = Sending::parse(self.look_for_data(), 0).map(|sending| sending.stage);
        self.has_news = true;
        self.is_spoiled |= !matches!(stage, Some(Stage::Leaving | Stage::Idle));
        self.is_deserted && stage == Some(Stage::Leaving)
    }

    pub fn skip(&mut self) {
        self.consumed = self.arrived;
    }
}
