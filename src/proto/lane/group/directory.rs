//! The words after the wake bitmap, in which each side says how much of the memory it has mapped, and where the headers
//! of its slots are.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::arena::CHUNK;
use super::wake_bitmap::{self, MARKS};
use crate::proto::lane::chain::{HEADER_LEN, Side};
use crate::proto::lane::shared::Shared;

/// Each side has this many slots to offer. A slot has two marks, and there are two sides.
pub const SLOTS: usize = MARKS / 4;
pub const SLOTS_PER_CHUNK: usize = CHUNK / HEADER_LEN;

const SIDE_LEN: usize = 2048;
const MAPPED: usize = 0;
/// The offsets of the chunks that hold the headers.
const HEADER_CHUNKS: usize = 64;

/// The place of one lane in a group. It belongs to the side that has the connection's client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotId {
    pub owner: Side,
    pub index: u16,
}

/// What a mark in the wake bitmap says about a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum News {
    Data,
    /// Anything else: an offer, its answer, a status, or room.
    Other,
}

impl SlotId {
    /// No lane has a slot 0. This one's marks say that the peer has mapped more of the memory.
    pub const GROUP: Self = Self { owner: Side::Host, index: 0 };

    pub fn mark(self, news: News) -> usize {
        (self.owner as usize * SLOTS + usize::from(self.index)) * 2 + news as usize
    }

    pub fn of_mark(mark: usize) -> (Self, News) {
        let owner = if mark / 2 < SLOTS { Side::Host } else { Side::Guest };
        let news = if mark.is_multiple_of(2) { News::Data } else { News::Other };
        (Self { owner, index: (mark / 2 % SLOTS) as u16 }, news)
    }
}

fn word(side: Side, offset: usize) -> usize {
    wake_bitmap::LEN + side as usize * SIDE_LEN + offset
}

pub fn publish_mapped(memory: &impl Shared, side: Side, len: usize) {
    memory.store(word(side, MAPPED), len as u64, Release);
}

/// How much `side` says that it has mapped. It is 0 until that side has grown the memory.
pub fn mapped(memory: &impl Shared, side: Side) -> usize {
    memory.load(word(side, MAPPED), Acquire) as usize
}

fn chunk_word(slot: SlotId) -> usize {
    word(slot.owner, HEADER_CHUNKS + usize::from(slot.index) / SLOTS_PER_CHUNK * size_of::<u64>())
}

/// Says which chunk holds the headers of this slot and its neighbours.
pub fn publish_chunk(memory: &impl Shared, slot: SlotId, chunk: usize) {
    memory.store(chunk_word(slot), chunk as u64, Release);
}

pub fn header_in(chunk: usize, slot: SlotId) -> usize {
    chunk + usize::from(slot.index) % SLOTS_PER_CHUNK * HEADER_LEN
}

/// Where the peer says that one of its slots has its header, if that is in a chunk of the memory.
pub fn find_header(memory: &impl Shared, slot: SlotId) -> Option<usize> {
    let chunk = memory.load(chunk_word(slot), Acquire) as usize;
    (chunk > 0 && chunk.is_multiple_of(CHUNK) && chunk / CHUNK < memory.size() / CHUNK)
        .then(|| header_in(chunk, slot))
}
