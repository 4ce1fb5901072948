//! Direct data placement: the table in which the peer publishes its regions, and our entries in the peer's.

use std::collections::VecDeque;

use super::wire::{Endian, IOMAP_ENTRY_LEN, Message, Window};
use crate::proto::queue::{Access, Block, Memory, Region};

/// How many entries the staging block has. That is more than the send queue holds, so that no entry is overwritten while the device may read it.
const STAGED: usize = 170;

pub struct Iomap<B> {
    /// Where our table lies in the control block, and how many entries it has.
    start: usize,
    size: usize,
    staging: Option<B>,
    staged: usize,
    /// Entries to write to the peer's table, by slot.
    waiting: VecDeque<(usize, Window)>,
    /// The numbers of the latest fence that is wanted, has been sent, and has been answered. Only one at a time is on
    /// its way.
    fence_wanted: u64,
    fence_sent: u64,
    fence_answered: u64,
    /// The peer has sent a fence.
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
            fence_wanted: 0,
            fence_sent: 0,
            fence_answered: 0,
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

    /// Queues an entry for the peer's table. Returns false if there is no memory to send it from.
    pub fn publish(&mut self, memory: &mut impl Memory<Block = B>, slot: usize, window: Window) -> bool {
        self.staging =
            self.staging.take().or_else(|| memory.allocate(STAGED * IOMAP_ENTRY_LEN, Access::Local));
        self.waiting.retain(|(other, _)| *other != slot);
        self.waiting.extend(self.staging.is_some().then_some((slot, window)));
        self.staging.is_some()
    }

    pub fn has_waiting_entries(&self) -> bool {
        !self.waiting.is_empty()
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

    /// Asks the peer to answer once all the writes have arrived that it made before it saw our entries so far. Returns
    /// the fence's number.
    pub fn fence(&mut self) -> u64 {
        self.fence_wanted = self.fence_sent + 1;
        self.fence_wanted
    }

    pub fn has_passed(&self, fence: u64) -> bool {
        self.fence_answered >= fence
    }

    pub fn handle(&mut self, message: Message) {
        if message == Message::Fence {
            self.owes_answer = true
        } else {
            self.fence_answered = self.fence_sent
        }
    }

    /// The next fence or answer to send. Call it only once every earlier write has been posted.
    #[inline]
    pub fn poll_message(&mut self) -> Option<Message> {
        if std::mem::take(&mut self.owes_answer) {
            Some(Message::Fenced)
        } else if self.fence_wanted > self.fence_sent && self.fence_sent == self.fence_answered {
            self.fence_sent += 1;
            Some(Message::Fence)
        } else {
            None
        }
    }
}
