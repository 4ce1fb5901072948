//! Bytes that the program has yet to read, and the urgent mark among them.
//!
//! Messages are copied out of their receive buffers, so that many small ones hold no more than their bytes.

use std::collections::VecDeque;

use crate::proto::queue::Block;

/// Small messages share a chunk up to this size.
const CHUNK: usize = 4096;

enum Bytes<B> {
    Copied(Vec<u8>),
    /// What an RDMA read fetched.
    Fetched(B),
}

struct Chunk<B> {
    bytes: Bytes<B>,
    start: usize,
    end: usize,
}

/// The latest urgent byte, which is still in the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    /// Unread bytes before it.
    pub ahead: usize,
    /// The byte itself, or `None` once the program has read it with MSG_OOB.
    pub byte: Option<u8>,
}

pub struct Unread<B> {
    chunks: VecDeque<Chunk<B>>,
    pub len: usize,
    pub mark: Option<Mark>,
    /// Blocks that have been read to their end.
    pub spare: Vec<B>,
    /// A message's buffer that can be used again.
    pub scratch: Vec<u8>,
}

impl<B: Block> Unread<B> {
    pub fn new() -> Self {
        Self { chunks: VecDeque::new(), len: 0, mark: None, spare: Vec::new(), scratch: Vec::new() }
    }

    /// Adds a message's bytes from `start` on.
    pub fn push_copy(&mut self, message: Vec<u8>, start: usize) {
        let (added, end) = (message.len() - start, message.len());
        self.len += added;
        match self.chunks.back_mut() {
            Some(Chunk { bytes: Bytes::Copied(last), end, .. }) if *end + added <= CHUNK => {
                last.extend(&message[start..]);
                *end = last.len();
                self.scratch = message;
            }
            // A large buffer is not kept for a few bytes.
            _ if message.capacity() > CHUNK.max(2 * end) => {
                self.chunks.push_back(Chunk { bytes: Bytes::Copied(message.clone()), start, end });
                self.scratch = message;
            }
            _ => self.chunks.push_back(Chunk { bytes: Bytes::Copied(message), start, end }),
        }
    }

    pub fn push_block(&mut self, block: B, len: usize) {
        self.len += len;
        self.chunks.push_back(Chunk { bytes: Bytes::Fetched(block), start: 0, end: len });
    }

    pub fn peek(&self, mut skip: usize, mut into: &mut [u8]) -> usize {
        let wanted = into.len();
        for chunk in &self.chunks {
            let from = chunk.start + skip.min(chunk.end - chunk.start);
            let (part, rest) = into.split_at_mut(into.len().min(chunk.end - from));
            match &chunk.bytes {
                Bytes::Copied(bytes) => part.copy_from_slice(&bytes[from..from + part.len()]),
                Bytes::Fetched(block) => block.read(from, part),
            }
            skip -= from - chunk.start;
            into = rest;
            if into.is_empty() {
                break;
            }
        }
        wanted - into.len()
    }

    pub fn consume(&mut self, len: usize) -> usize {
        let len = len.min(self.len);
        self.len -= len;
        self.mark = self.mark.and_then(|mark| Some(Mark { ahead: mark.ahead.checked_sub(len)?, ..mark }));
        let mut left = len;
        while let Some(chunk) = self.chunks.pop_front_if(|chunk| chunk.end - chunk.start <= left) {
            left -= chunk.end - chunk.start;
            match chunk.bytes {
                Bytes::Copied(bytes) => self.scratch = bytes,
                Bytes::Fetched(block) => self.spare.push(block),
            }
        }
        if let Some(chunk) = self.chunks.front_mut() {
            chunk.start += left;
        }
        len
    }
}
