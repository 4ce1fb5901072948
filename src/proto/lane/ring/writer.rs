//! The sending half of a shared-memory lane.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::header::{Attention, BASE, GROWN_AT, IS_GROWN, READING, SENDING, Side, TCP_START};
use super::layout::{Layout, Sizes};
use crate::proto::lane::shared::Shared;
use crate::proto::lane::status::{ReaderStatus, SenderStatus};

/// An empty ring starts again from its beginning, so that small messages touch few pages. The writer checks for that
/// each time that it has written this many bytes.
const REWIND_EVERY: u32 = 4096;
/// A long write is published in pieces, so that the reader copies out while the writer copies in.
const PIECE: usize = 16 << 10;

pub struct Writer {
    pub(super) side: Side,
    layout: Layout,
    /// The most that may be written and not consumed. It exceeds the ring's size while the lane is grown.
    window: u32,
    /// Our status, in the form that it has beside the cursor.
    status_bits: u64,
    is_on_lane: bool,
    written: u32,
    /// How much of that the peer was last seen to have consumed.
    acknowledged: u32,
    /// So many bytes can be copied to `next` in one piece, with no further check.
    run: u32,
    next: usize,
    /// The peer has published a cursor that is impossible.
    is_spoiled: bool,
}

impl Writer {
    pub fn new(side: Side, sizes: Sizes) -> Self {
        let layout = sizes.layout(side);
        Self {
            side,
            layout,
            window: layout.ring.size,
            status_bits: 0,
            is_on_lane: false,
            written: 0,
            acknowledged: 0,
            run: 0,
            next: 0,
            is_spoiled: false,
        }
    }

    #[inline]
    pub fn side(&self) -> Side {
        self.side
    }

    #[inline]
    pub fn is_spoiled(&self) -> bool {
        self.is_spoiled
    }

    /// Whether [`Self::write`] is sure to take this many bytes, in however many calls.
    #[inline]
    pub fn has_room_for(&mut self, memory: &impl Shared, len: usize) -> bool {
        // A grown lane may shrink to its ring at any write.
        len <= self.run as usize || (len <= self.layout.ring.size as usize && self.room(memory, len) >= len)
    }

    /// Copies in as much of `data` as fits. The reader sees it by the next [`Self::commit`] at the latest.
    #[inline]
    pub fn write(&mut self, memory: &impl Shared, data: &[u8]) -> usize {
        if data.len() > self.run as usize {
            return self.write_past_run(memory.clone(), data);
        }
        let at = self.next;
        self.next += data.len();
        self.run -= data.len() as u32;
        self.written = self.written.wrapping_add(data.len() as u32);
        memory.write(at, data);
        data.len()
    }

    /// Publishes what has been written, and returns what the reader has asked for, which the caller must act on.
    ///
    /// A reader that freezes or goes to sleep from now on sees those bytes. One that has done so already shows in the
    /// result.
    #[inline(always)]
    #[must_use]
    pub fn commit(&mut self, memory: &impl Shared) -> Attention {
        let side = self.side;
        self.store_cursor(memory);
        memory.fence();
        side.attention(memory)
    }

    #[inline]
    fn store_cursor(&self, memory: &impl Shared) {
        memory.store(self.side.word(SENDING), self.status_bits | u64::from(self.written), Release);
    }

    #[inline(never)]
    fn write_past_run(&mut self, memory: impl Shared, data: &[u8]) -> usize {
        let memory = &memory;
        let every = REWIND_EVERY.min(self.layout.ring.size / 2);
        let position = self.written.wrapping_sub(self.layout.base);
        if (position & (every - 1)) as usize + data.len() >= every as usize && position != 0 {
            self.rewind_if_empty(memory);
        }
        let len = data.len().min(self.room(memory, data.len()));
        for (index, piece) in data[..len].chunks(PIECE).enumerate() {
            if index > 0 {
                self.store_cursor(memory);
            }
            self.layout.spans(self.written, piece.len(), |at, from, to| memory.write(at, &piece[from..to]));
            self.written = self.written.wrapping_add(piece.len() as u32);
        }
        // The ring's size is a multiple of `every`, so a run that ends before the next check does not wrap.
        let until_check = every - 1 - (self.written.wrapping_sub(self.layout.base) & (every - 1));
        let room = self.window - self.unacknowledged() as u32;
        self.run = if self.layout.grown_at.is_none() { until_check.min(room) } else { 0 };
        self.next = self.layout.offset_in_ring(self.written);
        len
    }

    /// An empty lane starts again at the beginning of its ring. Until then the start of the extension follows the reader
    /// by whole turns, which moves no byte and keeps it from falling half the cursor's range behind.
    fn rewind_if_empty(&mut self, memory: &impl Shared) {
        self.look_for_room(memory);
        let is_empty = self.unacknowledged() == 0;
        if is_empty {
            self.layout.base = self.written;
            memory.store(self.side.word(BASE), self.written.into(), Relaxed);
        }
        let Some(grown_at) = self.layout.grown_at else { return };
        let turn = self.layout.extension.size;
        let behind = (self.acknowledged.wrapping_sub(grown_at) as i32).max(0) as u32;
        if is_empty {
            self.window = self.layout.ring.size;
            self.set_grown_at(memory, None);
        } else if behind >= turn {
            self.set_grown_at(memory, Some(grown_at.wrapping_add(behind / turn * turn)));
        }
    }

    fn set_grown_at(&mut self, memory: &impl Shared, cursor: Option<u32>) {
        self.layout.grown_at = cursor;
        self.run = 0;
        memory.store(
            self.side.word(GROWN_AT),
            cursor.map_or(0, |cursor| u64::from(cursor) | IS_GROWN),
            Relaxed,
        );
    }

    /// Where this side's extension begins, and its size.
    pub fn extension(&self) -> (usize, usize) {
        (self.layout.extension.start, self.layout.extension.size as usize)
    }

    pub fn window(&self) -> usize {
        self.window as usize
    }

    /// Lets `window` bytes be unconsumed, as far as the extension holds them, until the lane is next empty.
    pub fn grow(&mut self, memory: &impl Shared, window: usize) {
        self.window = window.min(self.layout.extension.size as usize).max(self.window as usize) as u32;
        if self.window > self.layout.ring.size && self.layout.grown_at.is_none() {
            self.set_grown_at(memory, Some(self.written));
        }
    }

    /// Takes back what [`Self::grow`] allowed, as far as it is not in use.
    pub fn shrink(&mut self) {
        self.window = self.layout.ring.size.max(self.unacknowledged() as u32);
    }

    /// The room to write. It looks at the reader's cursor afresh only if less than `wanted` is known of.
    #[inline]
    pub fn room(&mut self, memory: &impl Shared, wanted: usize) -> usize {
        if self.window() - self.unacknowledged() < wanted {
            self.look_for_room(memory);
        }
        self.window() - self.unacknowledged()
    }

    pub fn is_writable(&mut self, memory: &impl Shared) -> bool {
        let enough = self.layout.writable_room();
        self.room(memory, enough) >= enough
    }

    /// Takes in the reader's cursor, and returns the reader's status.
    pub fn look_for_room(&mut self, memory: &impl Shared) -> ReaderStatus {
        let word = memory.load(self.side.other().word(READING), Acquire);
        if self.is_on_lane {
            if (word as u32).wrapping_sub(self.acknowledged) as usize > self.unacknowledged() {
                self.is_spoiled = true;
            } else {
                self.acknowledged = word as u32;
            }
        }
        ReaderStatus::parse(word)
    }

    /// The reader's cursor, as of the last look.
    pub fn acknowledged(&self) -> u32 {
        self.acknowledged
    }

    #[inline]
    pub fn unacknowledged(&self) -> usize {
        self.written.wrapping_sub(self.acknowledged) as usize
    }

    /// Copies out the bytes that [`Self::unacknowledged`] counts.
    pub fn recall(&self, memory: &impl Shared, into: &mut [u8]) {
        self.layout.read_spans(memory.clone(), self.acknowledged, into);
    }

    /// The word that will show more room.
    pub fn room_word(&self) -> usize {
        self.side.other().word(READING)
    }

    pub(super) fn publish(&mut self, memory: &impl Shared, status: SenderStatus) {
        self.status_bits = status.to_word(0);
        self.is_on_lane = status.is_on_lane();
        if !self.is_on_lane {
            self.acknowledged = self.written;
            self.window = self.layout.ring.size;
        }
        memory.store(self.side.word(TCP_START), status.tcp_start, Relaxed);
        self.store_cursor(memory);
    }
}
