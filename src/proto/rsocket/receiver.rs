//! The receiving half: buffers that the peer fills, and the credits that we grant.

use std::collections::VecDeque;

use crate::proto::queue::{Access, Block, Memory, Region, Violation};

const FIRST_BUFFER: usize = 8 << 10;
/// Buffers grow to half of the capacity. Past this size they grow only to an eighth.
const LARGE_BUFFER: usize = 256 << 10;
/// The most buffers that the peer holds at once. Stock's table has room for no more.
const MAX_OPEN: usize = 2;
/// A buffer filled by this few messages was too small; by more than `MANY_MESSAGES`, too large.
const FEW_MESSAGES: u32 = 16;
const MANY_MESSAGES: u32 = 1024;

struct Buffer<B> {
    block: B,
    filled: usize,
    messages: u32,
}

pub struct Receiver<B> {
    /// Advertised buffers that are not wholly read, oldest first. The last `open` are not full.
    buffers: VecDeque<Buffer<B>>,
    open: usize,
    /// Bytes already read from the front buffer.
    cursor: usize,
    /// With `buffers` this always holds at least two blocks, so progress never depends on an allocation.
    spare: Vec<B>,
    next_size: usize,
    /// Most bytes that are unread or promised to the peer, beyond the first two buffers.
    capacity: usize,
    unread: usize,
    /// The bytes that the peer may still write to the open buffers.
    window: usize,
    /// Credits in a full grant, and how many of them the peer has used since.
    credits: u16,
    used: u16,
    /// Credits are returned once so many are used: in a message of their own, and beside data.
    grant_after: [u16; 2],
    /// Data messages received. It wraps.
    count: u16,
}

impl<B: Block> Receiver<B> {
    /// Also returns the first buffer, which travels in the hello.
    pub fn new(memory: &mut impl Memory<Block = B>, credits: u16, capacity: usize) -> Option<(Self, Region)> {
        let first = memory.allocate(FIRST_BUFFER, Access::RemoteWrite)?;
        let mut receiver = Self {
            buffers: VecDeque::with_capacity(4),
            open: 0,
            cursor: 0,
            spare: vec![memory.allocate(FIRST_BUFFER, Access::RemoteWrite)?],
            next_size: FIRST_BUFFER,
            capacity,
            unread: 0,
            window: 0,
            credits,
            used: 0,
            grant_after: [(credits / 2).max(1), (credits / 3).max(1)],
            count: 0,
        };
        let region = receiver.open_buffer(first);
        Some((receiver, region))
    }

    /// A message that cost the peer a credit, and put `len` bytes in its current buffer.
    pub fn handle_data(&mut self, len: usize) -> Result<(), Violation> {
        if self.used == self.credits {
            return Err(Violation::CreditOverrun);
        }
        self.used += 1;
        self.count = self.count.wrapping_add(1);
        if len == 0 {
            return Ok(());
        }
        let current = self.buffers.len() - self.open;
        let buffer = self.buffers.get_mut(current).ok_or(Violation::BufferOverrun)?;
        let size = buffer.block.size();
        if len > size - buffer.filled {
            return Err(Violation::BufferOverrun);
        }
        buffer.filled += len;
        buffer.messages += 1;
        self.unread += len;
        self.window -= len;
        if buffer.filled == size {
            self.open -= 1;
            let messages = buffer.messages;
            self.resize(size, messages);
        }
        Ok(())
    }

    /// As [`Self::handle_data`], but only for a valid message that leaves room in its buffer. Otherwise it changes
    /// nothing, and returns false.
    #[inline]
    pub fn try_handle_data(&mut self, len: usize) -> bool {
        let current = self.buffers.len() - self.open;
        let Some(buffer) = self.buffers.get_mut(current) else { return false };
        if self.used == self.credits || len == 0 || buffer.filled + len >= buffer.block.size() {
            return false;
        }
        buffer.filled += len;
        buffer.messages += 1;
        self.used += 1;
        self.count = self.count.wrapping_add(1);
        self.unread += len;
        self.window -= len;
        true
    }

    /// Chooses the size of later buffers from how one of `size` bytes was filled.
    fn resize(&mut self, size: usize, messages: u32) {
        let largest =
            1 << (self.capacity / MAX_OPEN).clamp(FIRST_BUFFER, LARGE_BUFFER).max(self.capacity / 8).ilog2();
        if messages <= FEW_MESSAGES || self.unread >= size {
            self.next_size = self.next_size.max(size * 4).min(largest);
        } else if messages > MANY_MESSAGES {
            self.next_size = (size / 2).max(FIRST_BUFFER);
        }
    }

    /// Copies unread bytes from `skip` onwards, consuming nothing.
    pub fn peek(&self, skip: usize, mut into: &mut [u8]) -> usize {
        let (mut at, wanted) = (self.cursor + skip, into.len());
        for buffer in &self.buffers {
            let len = buffer.filled.saturating_sub(at).min(into.len());
            if len > 0 {
                let (part, rest) = into.split_at_mut(len);
                buffer.block.read(at, part);
                into = rest;
            }
            if into.is_empty() {
                break;
            }
            at = at.saturating_sub(buffer.filled);
        }
        wanted - into.len()
    }

    /// Copies and consumes as much as `into` takes, but only if that stops short of the end of the oldest buffer.
    #[inline]
    pub fn try_read(&mut self, into: &mut [u8]) -> Option<usize> {
        let (at, len) = (self.cursor, into.len().min(self.unread));
        let front = self.buffers.front().filter(|front| len > 0 && at + len < front.block.size())?;
        front.block.read(at, &mut into[..len]);
        self.cursor += len;
        self.unread -= len;
        Some(len)
    }

    pub fn consume(&mut self, len: usize) -> usize {
        let len = len.min(self.unread);
        self.unread -= len;
        self.cursor += len;
        while self.buffers.front().is_some_and(|front| self.cursor >= front.block.size()) {
            if let Some(Buffer { block, filled, .. }) = self.buffers.pop_front() {
                self.cursor -= filled;
                self.spare.push(block);
            }
        }
        len
    }

    /// Whether the peer needs another buffer, and the bound on unread bytes allows one.
    #[inline]
    pub fn owes_buffer(&self) -> bool {
        // A quiet connection gets its second buffer late, so a short one never needs the message.
        let is_quiet = || self.next_size == FIRST_BUFFER && self.window > FIRST_BUFFER / 2;
        let is_full =
            || self.unread + self.window + self.next_size > self.capacity && self.buffers.len() >= MAX_OPEN;
        self.open < MAX_OPEN && !is_quiet() && !is_full()
    }

    /// The next buffer to advertise, if one is owed and there is memory for it.
    pub fn poll_buffer(&mut self, memory: &mut impl Memory<Block = B>) -> Option<Region> {
        if !self.owes_buffer() {
            return None;
        }
        let block = match self.spare.iter().position(|block| block.size() == self.next_size) {
            Some(index) => self.spare.swap_remove(index),
            None => {
                memory.allocate_extra(self.next_size, Access::RemoteWrite).or_else(|| self.spare.pop())?
            }
        };
        let (size, region) = (block.size(), self.open_buffer(block));
        while self.buffers.len() + self.spare.len() > MAX_OPEN
            && let Some(misfit) = self.spare.iter().position(|block| block.size() != size)
        {
            self.spare.swap_remove(misfit);
        }
        Some(region)
    }

    fn open_buffer(&mut self, block: B) -> Region {
        let region = block.remote();
        self.open += 1;
        self.window += block.size();
        self.buffers.push_back(Buffer { block, filled: 0, messages: 0 });
        region
    }

    /// Whether credits are worth a message. The bar is lower when it can share a doorbell with data.
    #[inline]
    pub fn owes_credit(&self, with_data: bool) -> bool {
        self.used >= self.grant_after[usize::from(with_data)]
    }

    /// Renews the full grant, and returns the limit that says so.
    pub fn grant(&mut self) -> u16 {
        self.used = 0;
        self.count.wrapping_add(self.credits)
    }

    pub fn unread(&self) -> usize {
        self.unread
    }
}
