//! Transfers by RDMA read: a buffer that we have advertised for the peer to read, and one that we read from the peer.

use super::credits::is_after;
use super::unread::Unread;
use super::wire::{Header, id};
use crate::proto::queue::{Access, Block, Memory, Region, Violation};

/// The most that one advert of ours holds, and that one read fetches.
pub const MAX_ADVERT: usize = 512 << 10;
const MAX_BLOCKS: usize = 2;

/// Our advert.
pub struct SourceAdvert {
    /// How many of its bytes are in the stream, and how many are not.
    pub taken: usize,
    pub left: usize,
    /// Its SrcAvail's number, once that is posted.
    pub sequence: Option<u32>,
    /// The peer reads no more of it.
    pub is_over: bool,
    /// The program has been told that all of it was sent, so whatever the peer declines must follow as data.
    pub is_committed: bool,
}

impl SourceAdvert {
    /// The first byte travels in the advert.
    pub fn new(len: usize) -> Self {
        Self { taken: 1, left: len - 1, sequence: None, is_over: false, is_committed: false }
    }

    /// A RdmaRdCompl with its count, or a SendSm. One that was sent before the advert was seen is about another.
    pub fn handle_reply(&mut self, header: &Header, read: Option<usize>) -> Result<(), Violation> {
        if self.is_over || self.sequence.is_none_or(|sequence| is_after(sequence, header.acknowledged.get()))
        {
            return Ok(());
        }
        let count = read.unwrap_or(0);
        self.left = self.left.checked_sub(count).ok_or(Violation::BufferOverrun)?;
        self.taken += count;
        self.is_over = self.left == 0 || read.is_none();
        Ok(())
    }
}

/// The peer's advert.
pub struct Fetch<B> {
    /// What is left to read; `None` without an advert.
    rest: Option<Region>,
    reading: Option<(B, usize)>,
    unreported: Option<u32>,
    pub is_declined: bool,
    blocks: usize,
}

impl<B: Block> Fetch<B> {
    pub fn new() -> Self {
        Self { rest: None, reading: None, unreported: None, is_declined: false, blocks: 0 }
    }

    pub fn is_open(&self) -> bool {
        self.rest.is_some()
    }

    pub fn open(&mut self, rest: Region, is_declined: bool) {
        (self.rest, self.unreported, self.is_declined) =
            (Some(rest), (rest.len == 0).then_some(0), is_declined);
    }

    /// The two ends of the next read. What there is no room for now is declined, so the sender never waits for
    /// the program.
    pub fn poll_read(
        &mut self,
        memory: &mut impl Memory<Block = B>,
        unread: &mut Unread<B>,
        has_room: impl Fn(usize) -> bool,
    ) -> Option<[Region; 2]> {
        let rest = self.rest.filter(|rest| rest.len > 0 && self.reading.is_none() && !self.is_declined)?;
        let len = MAX_ADVERT.min(rest.len as usize);
        let allocate = || {
            (self.blocks < MAX_BLOCKS)
                .then(|| memory.allocate_extra(MAX_ADVERT, Access::Local))?
                .inspect(|_| self.blocks += 1)
        };
        let block = has_room(unread.len + len).then(|| unread.spare.pop().or_else(allocate)).flatten();
        self.is_declined = block.is_none();
        Some([self.reading.insert((block?, len)).0.local().slice(0, len), rest.slice(0, len)])
    }

    pub fn handle_read(&mut self, unread: &mut Unread<B>) {
        if let (Some((block, len)), Some(rest)) = (self.reading.take(), &mut self.rest) {
            unread.push_block(block, len);
            *rest = rest.slice(len, rest.len as usize - len);
            *self.unreported.get_or_insert(0) += len as u32;
        }
    }

    pub fn owes_reply(&self) -> bool {
        self.rest.is_some_and(|rest| self.reading.is_none() && (rest.len == 0 || self.is_declined))
    }

    /// A message's id, and its number if it has one.
    pub fn poll_reply(&mut self) -> Option<(u8, Option<u32>)> {
        self.owes_reply().then(|| {
            let count = self.unreported.take();
            self.rest = self.rest.filter(|rest| rest.len > 0 && count.is_some());
            (if count.is_some() { id::RDMA_RD_COMPL } else { id::SEND_SM }, count)
        })
    }
}
