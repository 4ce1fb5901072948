//! Transfers by RDMA read: a buffer that we have advertised for the peer to read, and one that we read from the peer.

use super::credits::is_after;
use super::unread::Unread;
use super::wire::{Header, id};
use crate::proto::queue::{Access, Block, Memory, Region, Violation};

/// The most that one advert of ours holds, and that one read fetches.
pub const MAX_ADVERT: usize = 512 << 10;
const MAX_BLOCKS: usize = 2;

/// A buffer that we have advertised in a SrcAvail message.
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

    /// Takes in a RdmaRdCompl with its count, or a SendSm. One that the peer sent before it saw this advert concerns an
    /// earlier one, and is ignored.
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

/// Our reading of a buffer that the peer has advertised.
pub struct Fetch<B> {
    /// What is left to read; `None` without an advert.
    rest: Option<Region>,
    /// The block and the length of the read in flight.
    reading: Option<(B, usize)>,
    /// The bytes that have been read, and that the peer has not been told of.
    unreported: Option<u32>,
    pub is_declined: bool,
    /// How many blocks have been allocated for reads.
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
        self.rest = Some(rest);
        self.unreported = (rest.len == 0).then_some(0);
        self.is_declined = is_declined;
    }

    /// The local and remote regions of the next read. If there is no room for it now, the rest of the advert is declined,
    /// so that the sender never waits for our program.
    pub fn poll_read(
        &mut self,
        memory: &mut impl Memory<Block = B>,
        unread: &mut Unread<B>,
        has_room: impl Fn(usize) -> bool,
    ) -> Option<[Region; 2]> {
        let rest = self.rest.filter(|rest| rest.len > 0 && self.reading.is_none() && !self.is_declined)?;
        let len = MAX_ADVERT.min(rest.len as usize);
        let allocate = || {
            if self.blocks == MAX_BLOCKS {
                return None;
            }
            let block = memory.allocate_extra(MAX_ADVERT, Access::Local)?;
            self.blocks += 1;
            Some(block)
        };
        let block = if has_room(unread.len + len) { unread.spare.pop().or_else(allocate) } else { None };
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

    /// The next reply to the advert: its message id, and for a RdmaRdCompl the count of bytes read.
    pub fn poll_reply(&mut self) -> Option<(u8, Option<u32>)> {
        if !self.owes_reply() {
            return None;
        }
        let count = self.unreported.take();
        self.rest = self.rest.filter(|rest| rest.len > 0 && count.is_some());
        Some((if count.is_some() { id::RDMA_RD_COMPL } else { id::SEND_SM }, count))
    }
}
