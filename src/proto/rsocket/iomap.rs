//! Direct data placement: the table in which the peer publishes its regions, and our entries in the peer's.

use std::collections::VecDeque;

use super::wire::{Endian, IOMAP_ENTRY_LEN, Message, Window};
use crate::proto::queue::{Access, Block, Memory, Region};

/// More than the send queue holds, so that no entry is overwritten while the device may read it.
const STAGED: usize = 170;

pub struct Iomap<B> {
    /// Where our table lies in the control block, and its entries.
    start: usize,
    size: usize,
    staging: Option<B>,
    staged: usize,
    /// Entries to write to the peer's table, by slot.
    waiting: VecDeque<(usize, Window)>,
    /// Fences that we have asked for, sent, and had answered. One at a time is on its way.
    fences: [u64; 3],
    owes_answer: bool,
}

impl<B: Block> Iomap<B> {
    pub fn new(start: usize, size: usize) -> Self {
        Self {
            start,
            size,
            staging: None,
            staged: 0,
            waiting: VecDeque::new(),
            fences: [0; 3],
            owes_answer: false,
        }
    }

    /// What is left of the first region that holds `offset`. The table itself is read, as stock does.
    pub fn find(&self, control: &B, endian: Endian, offset: u64) -> Option<Region> {
        (0..self.size).find_map(|slot| {
            let mut entry = [0; IOMAP_ENTRY_LEN];
            control.read(self.start + slot * IOMAP_ENTRY_LEN, &mut entry);
            let Window { offset: first, region } = Window::parse(entry, endian);
            let skip = offset
                .checked_sub(first)
                .filter(|skip| *skip < region.len.into() && !region.wraps())? as usize;
            Some(region.slice(skip, region.len as usize - skip))
        })
    }

    /// False without memory to send it from.
    pub fn publish(&mut self, memory: &mut impl Memory<Block = B>, slot: usize, window: Window) -> bool {
        self.staging =
            self.staging.take().or_else(|| memory.allocate(STAGED * IOMAP_ENTRY_LEN, Access::Local));
        self.waiting.retain(|(other, _)| *other != slot);
        self.waiting.extend(self.staging.is_some().then_some((slot, window)));
        self.staging.is_some()
    }

    /// The source and target of the next entry. A plain write costs no credit, which stock would never return.
    #[inline]
    pub fn poll_entry(&mut self, peer_table: Region, endian: Endian) -> Option<[Region; 2]> {
        let ((slot, window), staging) = (self.waiting.pop_front()?, self.staging.as_mut()?);
        self.staged = (self.staged + 1) % STAGED;
        staging.write(self.staged * IOMAP_ENTRY_LEN, &window.to_entry(endian));
        let addr = peer_table.addr.wrapping_add((slot * IOMAP_ENTRY_LEN) as u64);
        let target = Region { addr, key: peer_table.key, len: IOMAP_ENTRY_LEN as u32 };
        Some([staging.local().slice(self.staged * IOMAP_ENTRY_LEN, IOMAP_ENTRY_LEN), target])
    }

    /// Asks the peer to say when no write is left that it made before it saw our entries so far.
    pub fn fence(&mut self) -> u64 {
        self.fences[0] = self.fences[1] + 1;
        self.fences[0]
    }

    pub fn has_passed(&self, fence: u64) -> bool {
        self.fences[2] >= fence
    }

    pub fn handle(&mut self, message: Message) {
        if message == Message::Fence { self.owes_answer = true } else { self.fences[2] = self.fences[1] }
    }

    /// Call it once every earlier write has been posted.
    #[inline]
    pub fn poll_message(&mut self) -> Option<Message> {
        let [wanted, sent, answered] = &mut self.fences;
        if std::mem::take(&mut self.owes_answer) {
            Some(Message::Fenced)
        } else {
            (*wanted > *sent && *sent == *answered).then(|| *sent += 1).map(|()| Message::Fence)
        }
    }
}
