//! The sending half of a shared-memory lane.
//!
//! The writer fills the blocks that it has been given, one after another, and uses each again once the reader has
//! passed it. It never allocates: a write that finds no spare block is short, and the caller then gives it more.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::block::{Block, Windows};
use super::header::{Attention, FIRST_BLOCK, Header, READING, SENDING, TCP_START};
use crate::proto::lane::shared::Shared;
use crate::proto::lane::status::{ReaderStatus, SenderStatus};

/// A long write is published in pieces, so that the reader copies out while the writer copies in.
const PIECE: usize = 16 << 10;

#[derive(Clone, Copy)]
struct Held {
    block: Block,
    /// The cursor value at which the block is full, while it is part of the chain.
    end: u32,
}

pub struct Writer {
    pub(super) header: Header,
    /// Our status, in the form that it has beside the cursor.
    status_bits: u64,
    written: u32,
    /// How much of that the peer was last seen to have consumed.
    acknowledged: u32,
    /// So many bytes can be copied to `next` in one piece, with no further check.
    run: u32,
    next: usize,
    windows: Windows,
    /// The most that may be written and not consumed just now.
    window: u32,
    /// The first `chained` of these are the chain, oldest first. The rest are spare, and hold `spare_len` bytes.
    blocks: VecDeque<Held>,
    chained: usize,
    spare_len: usize,
    /// The number of the latest chain, the cursor at which it began, and whether it has had a second block.
    serial: u16,
    chain_start: u32,
    has_linked: bool,
    is_on_lane: bool,
    /// The chain's bytes have been recalled, but the reader may not know that yet and may still be peeking at them.
    is_recalled: bool,
    /// The peer has published a cursor that is impossible.
    is_spoiled: bool,
}

impl Writer {
    pub fn new(header: Header, windows: Windows) -> Self {
        Self {
            header,
            status_bits: 0,
            written: 0,
            acknowledged: 0,
            run: 0,
            next: 0,
            windows,
            window: windows.usual,
            blocks: VecDeque::new(),
            chained: 0,
            spare_len: 0,
            serial: 0,
            chain_start: 0,
            has_linked: false,
            is_on_lane: false,
            is_recalled: false,
            is_spoiled: false,
        }
    }

    #[inline(always)]
    pub fn header(&self) -> Header {
        self.header
    }

    #[inline]
    pub fn is_spoiled(&self) -> bool {
        self.is_spoiled
    }

    /// Whether [`Self::write`] is sure to take this many bytes, in however many calls.
    #[inline]
    pub fn has_room_for(&mut self, memory: &impl Shared, len: usize) -> bool {
        len <= self.run as usize || self.finds_room_for(memory.clone(), len)
    }

    #[inline(never)]
    fn finds_room_for(&mut self, memory: impl Shared, len: usize) -> bool {
        self.recycle(&memory);
        // A window that has grown may shrink at any write.
        len <= self.windows.usual as usize && len <= self.window_room().min(self.block_room())
    }

    /// Copies in as much of `data` as fits. The reader sees it by the next [`Self::commit`] at the latest.
    #[inline]
    pub fn write(&mut self, memory: &impl Shared, data: &[u8]) -> usize {
        if data.len() > self.run as usize {
            return self.write_past_run(memory.clone(), data);
        }
        let at = self.next;
        self.advance(data.len());
        memory.write(at, data);
        data.len()
    }

    #[inline(never)]
    fn write_past_run(&mut self, memory: impl Shared, data: &[u8]) -> usize {
        let (mut done, mut unpublished) = (0, 0);
        self.recycle(&memory);
        while done < data.len()
            && let Some((at, run)) = self.next_run(&memory)
        {
            if unpublished >= PIECE {
                self.store_cursor(&memory);
                unpublished = 0;
            }
            let len = run.min(PIECE).min(data.len() - done);
            memory.write(at, &data[done..done + len]);
            self.advance(len);
            done += len;
            unpublished += len;
        }
        done
    }

    /// Where the next bytes go and how many fit there in one piece, if any do. [`Self::advance`] should follow.
    pub fn next_run(&mut self, memory: &impl Shared) -> Option<(usize, usize)> {
        let window_room = self.window_room();
        if self.left_in_block() == 0 && window_room > 0 {
            self.add_to_chain(memory);
        }
        self.run = self.left_in_block().min(window_room) as u32;
        (self.run > 0).then_some((self.next, self.run as usize))
    }

    /// Counts bytes that have been put at the start of the current run.
    #[inline(always)]
    pub fn advance(&mut self, len: usize) {
        self.next += len;
        self.run -= len as u32;
        self.written = self.written.wrapping_add(len as u32);
    }

    fn add_to_chain(&mut self, memory: &impl Shared) {
        let Some(held) = self.blocks.get_mut(self.chained) else { return };
        let block = held.block;
        held.end = self.written.wrapping_add(block.len);
        if let Some(last) = self.last_in_chain() {
            memory.store(last.block.link(), block.to_word(0), Relaxed);
        } else {
            // The reader never sees a chain that carries no byte, so such a chain takes no number.
            if std::mem::replace(&mut self.chain_start, self.written) != self.written || self.has_linked {
                self.serial = self.serial.wrapping_add(1);
            }
            memory.store(self.header.mine(FIRST_BLOCK), block.to_word(self.serial), Relaxed);
        }
        self.has_linked = self.chained > 0;
        self.chained += 1;
        self.spare_len -= block.len as usize;
        self.next = block.start as usize;
    }

    fn last_in_chain(&self) -> Option<Held> {
        self.blocks.get(self.chained.checked_sub(1)?).copied()
    }

    fn left_in_block(&self) -> usize {
        self.last_in_chain().map_or(0, |last| last.end.wrapping_sub(self.written) as usize)
    }

    /// Publishes what has been written, and returns what the reader has asked for, which the caller must act on.
    ///
    /// A reader that freezes or goes to sleep from now on sees those bytes. One that has done so already shows in the
    /// result.
    #[inline(always)]
    #[must_use]
    pub fn commit(&mut self, memory: &impl Shared) -> Attention {
        let header = self.header;
        self.store_cursor(memory);
        memory.fence();
        header.attention(memory)
    }

    #[inline]
    fn store_cursor(&self, memory: &impl Shared) {
        memory.store(self.header.mine(SENDING), self.status_bits | u64::from(self.written), Release);
    }

    /// Makes spares of the blocks that the reader has finished with. An empty chain ends, so that the next write
    /// starts a new one and small messages keep to one block.
    pub fn recycle(&mut self, memory: &impl Shared) {
        self.look_for_room(memory);
        let is_empty = self.unacknowledged() == 0;
        // A reader that stands at the end of a block has yet to read its link.
        let is_passed =
            |held: &Held, acknowledged: u32| is_empty || acknowledged.wrapping_sub(held.end) as i32 > 0;
        while self.chained > 0 && !self.is_recalled && is_passed(&self.blocks[0], self.acknowledged) {
            self.spare_len += self.blocks[0].block.len as usize;
            self.blocks.rotate_left(1);
            self.chained -= 1;
            if self.chained == 0 {
                self.run = 0;
                self.window = self.windows.usual;
            }
        }
    }

    pub fn add_block(&mut self, block: Block) {
        self.blocks.push_back(Held { block, end: 0 });
        self.spare_len += block.len as usize;
    }

    /// Every block that the writer has, spare or not.
    pub fn blocks(&self) -> impl ExactSizeIterator<Item = Block> {
        self.blocks.iter().map(|held| held.block)
    }

    /// Gives up the spare blocks for which `take` returns true. Call [`Self::recycle`] first.
    pub fn release_spares(&mut self, mut take: impl FnMut(Block) -> bool) {
        let mut chained = self.chained;
        self.blocks.retain(|held| {
            let is_taken = chained == 0 && take(held.block);
            chained = chained.saturating_sub(1);
            self.spare_len -= if is_taken { held.block.len as usize } else { 0 };
            !is_taken
        });
    }

    pub fn window(&self) -> usize {
        self.window as usize
    }

    /// Lets `window` bytes be unconsumed, up to the largest window, until the lane is next empty.
    pub fn grow(&mut self, window: usize) {
        self.window = self.window.max(window.min(self.windows.largest as usize) as u32);
    }

    /// The bytes that the window lets be written, as of the last look.
    #[inline]
    pub fn window_room(&self) -> usize {
        self.window() - self.unacknowledged()
    }

    /// The bytes for which the blocks have room, as of the last [`Self::recycle`].
    #[inline]
    pub fn block_room(&self) -> usize {
        self.left_in_block() + self.spare_len
    }

    /// Whether the window has enough room to be worth waking a writer for.
    pub fn is_window_open(&mut self, memory: &impl Shared) -> bool {
        if self.window_room() < self.windows.writable_room() {
            self.look_for_room(memory);
        }
        self.window_room() >= self.windows.writable_room()
    }

    /// Takes in the reader's cursor, and returns the reader's status.
    pub fn look_for_room(&mut self, memory: &impl Shared) -> ReaderStatus {
        let word = memory.load(self.header.theirs(READING), Acquire);
        if !self.is_on_lane {
            self.is_recalled &= word as u32 != self.written;
        } else if (word as u32).wrapping_sub(self.acknowledged) as usize > self.unacknowledged() {
            self.is_spoiled = true;
        } else {
            self.acknowledged = word as u32;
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
        let mut done = 0;
        for Held { block, end } in self.blocks.iter().take(self.chained) {
            let left = (end.wrapping_sub(self.acknowledged) as i32).max(0) as usize - done;
            let len = left.min(into.len() - done);
            memory.read(block.link() - left, &mut into[done..done + len]);
            done += len;
        }
    }

    /// The word that will show more room.
    pub fn room_word(&self) -> usize {
        self.header.theirs(READING)
    }

    pub(super) fn publish(&mut self, memory: &impl Shared, status: SenderStatus) {
        self.status_bits = status.to_word(0);
        self.is_on_lane = status.is_on_lane();
        if !self.is_on_lane {
            self.is_recalled |= self.unacknowledged() > 0;
            self.acknowledged = self.written;
            self.run = 0;
        } else if std::mem::take(&mut self.is_recalled) {
            // A reader grants a round only after it has skipped the last one's bytes. It then needs a new chain.
            self.recycle(memory);
        }
        memory.store(self.header.mine(TCP_START), status.tcp_start, Relaxed);
        self.store_cursor(memory);
    }
}
