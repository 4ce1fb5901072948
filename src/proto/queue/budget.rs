//! Counts the work requests in a send queue, and chooses which of them are signalled, that is, ask for a completion.
//!
//! A request leaves the queue only when it, or a later one, has completed.

use std::collections::VecDeque;

use super::{Operation, Post, Region};

/// At most this many work requests pass between two that ask for a completion.
const SIGNAL_EVERY: u16 = 16;
/// With this many work requests in flight the device is behind, and small writes may as well merge.
const CONGESTED: u16 = 3 * SIGNAL_EVERY;
/// Soft-iWARP gives TCP the very pages of an unsignalled request of this size. TCP may still be using them when a later
/// request completes, so such a request must be signalled, which has it copied.
const LENT_BY_IWARP: u32 = 4096;

/// What the completion of a signalled request frees, and what its owner is waiting for.
struct Signalled<T> {
    requests: u16,
    offset: u64,
    tag: Option<T>,
}

/// `T` is a tag by which the owner recognises the completion of a request that it is waiting for.
pub struct Budget<T> {
    depth: u16,
    signal_every: u16,
    is_iwarp: bool,
    in_flight: u16,
    unsignalled: u16,
    signalled_offset: u64,
    signalled_requests: VecDeque<Signalled<T>>,
}

impl<T> Budget<T> {
    pub fn new(depth: u16, is_iwarp: bool) -> Self {
        Self {
            depth,
            signal_every: SIGNAL_EVERY.min(depth / 2),
            is_iwarp,
            in_flight: 0,
            unsignalled: 0,
            signalled_offset: 0,
            signalled_requests: VecDeque::with_capacity(8),
        }
    }

    pub fn has_room(&self, requests: u16) -> bool {
        self.in_flight + requests <= self.depth
    }

    pub fn is_congested(&self) -> bool {
        self.in_flight >= CONGESTED
    }

    /// Whether every request that asked for a completion has had it.
    pub fn is_done(&self) -> bool {
        self.signalled_requests.is_empty()
    }

    /// Counts a request. With it, the send ring, whose size is `ring`, has been posted up to `offset`. A request with a
    /// tag is signalled, and so are enough others that a full send queue or a full ring always has a completion coming.
    #[inline(always)]
    pub fn post(
        &mut self,
        operation: Operation,
        [source, target]: [Region; 2],
        (offset, ring): (u64, usize),
        tag: Option<T>,
    ) -> Post {
        self.in_flight += 1;
        self.unsignalled += 1;
        let signalled = tag.is_some()
            || (self.is_iwarp && source.len >= LENT_BY_IWARP)
            || self.unsignalled >= self.signal_every
            || offset - self.signalled_offset >= ring as u64 / 4;
        if signalled {
            self.signalled_requests.push_back(Signalled {
                requests: std::mem::take(&mut self.unsignalled),
                offset,
                tag,
            });
            self.signalled_offset = offset;
        }
        Post { operation, source, target, signalled }
    }

    /// The oldest signalled request has completed. Returns its offset in the ring, and its tag.
    pub fn handle_sent(&mut self) -> Option<(u64, Option<T>)> {
        let done = self.signalled_requests.pop_front()?;
        self.in_flight -= done.requests;
        Some((done.offset, done.tag))
    }
}
