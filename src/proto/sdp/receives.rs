//! The posted receive buffers. They start small, and are replaced once if the peer asks for larger ones.

use std::collections::VecDeque;

use super::wire::HEADER_LEN;
use crate::proto::queue::{Access, Block, Memory, Region};

const FIRST_COUNT: usize = 16;
const FIRST_SIZE: usize = 2048;
const GROWN_COUNT: usize = 24;
/// The payload that we ask for, and the most that we grant.
pub const GROWN_PAYLOAD: usize = 32 << 10;
/// Fewer buffers would leave the peer no credit for data.
const LEAST_COUNT: usize = 4;
/// However much is unread, the peer can still close and return credits.
const ALWAYS_POSTED: usize = 2;
pub const MAX_RECEIVES: u32 = (FIRST_COUNT + GROWN_COUNT) as u32;

/// Buffers of one size, which are posted and complete in turn.
struct Slab<B> {
    block: B,
    size: usize,
    /// The next to complete, how many are posted, and how many of those the device has yet to be given.
    head: usize,
    posted: usize,
    due: usize,
}

impl<B: Block> Slab<B> {
    fn new(block: B, size: usize) -> Self {
        Self { block, size, head: 0, posted: 0, due: 0 }
    }

    fn count(&self) -> usize {
        self.block.size() / self.size
    }
}

pub struct Receives<B> {
    /// Only the last slab's buffers are posted again. An older slab goes when its buffers have been used.
    slabs: VecDeque<Slab<B>>,
    limit: usize,
    has_grown: bool,
}

impl<B: Block> Receives<B> {
    /// `limit` bounds the bytes that are unread or promised, though never below the first buffers.
    pub fn new(memory: &mut impl Memory<Block = B>, limit: usize) -> Option<Self> {
        let slab = Slab::new(memory.allocate(FIRST_COUNT * FIRST_SIZE, Access::Local)?, FIRST_SIZE);
        let mut receives =
            Self { slabs: [slab].into(), limit: limit.max(FIRST_COUNT * FIRST_SIZE), has_grown: false };
        receives.replenish(0);
        Some(receives)
    }

    pub fn posted(&self) -> u32 {
        self.slabs.iter().map(|slab| slab.posted as u32).sum()
    }

    /// The size of every posted buffer, with its header; `None` while there are two sizes.
    pub fn size(&self) -> Option<usize> {
        self.slabs.front().filter(|_| self.slabs.len() == 1).map(|slab| slab.size)
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        bytes <= self.limit
    }

    pub fn grow(&mut self, memory: &mut impl Memory<Block = B>, payload: usize) {
        let size = payload.min(GROWN_PAYLOAD) + HEADER_LEN;
        let count = (self.limit / size).min(GROWN_COUNT);
        if size > FIRST_SIZE && count >= LEAST_COUNT && !std::mem::replace(&mut self.has_grown, true) {
            self.slabs.extend(
                memory.allocate_extra(count * size, Access::Local).map(|block| Slab::new(block, size)),
            );
        }
    }

    /// Marks as many buffers for posting as the unread bytes leave room for.
    pub fn replenish(&mut self, unread: usize) {
        let (promised, posted) =
            (self.slabs.iter().map(|slab| slab.posted * slab.size).sum::<usize>(), self.posted());
        let Some(slab) = self.slabs.back_mut() else { return };
        let room = self.limit.saturating_sub(unread + promised) / slab.size;
        let more = room.max(ALWAYS_POSTED.saturating_sub(posted as usize)).min(slab.count() - slab.posted);
        slab.posted += more;
        slab.due += more;
    }

    pub fn poll(&mut self) -> Option<Region> {
        let slab = self.slabs.iter_mut().find(|slab| slab.due > 0)?;
        let slot = (slab.head + slab.posted - slab.due) % slab.count();
        slab.due -= 1;
        Some(slab.block.local().slice(slot * slab.size, slab.size))
    }

    /// Copies out the message that has just arrived. False if there can be no such message.
    pub fn take(&mut self, len: usize, into: &mut Vec<u8>) -> bool {
        let Some(slab) = self.slabs.front_mut().filter(|slab| slab.posted > slab.due && len <= slab.size)
        else {
            return false;
        };
        into.resize(len, 0);
        slab.block.read(slab.head * slab.size, into);
        slab.head = (slab.head + 1) % slab.count();
        slab.posted -= 1;
        if slab.posted == 0 && self.slabs.len() > 1 {
            self.slabs.pop_front();
        }
        true
    }
}
