//! The send queue's places, and which requests ask for a completion.

use std::collections::VecDeque;

use super::{Operation, Post, Region};

/// At most this many work requests pass between two that ask for a completion.
const SIGNAL_EVERY: u16 = 16;
/// With this many work requests in flight the device is behind, and small writes may as well merge.
const CONGESTED: u16 = 3 * SIGNAL_EVERY;

/// What the completion of a signalled request frees, and what its owner is waiting for.
struct Mark<T> {
    requests: u16,
    offset: u64,
    tag: Option<T>,
}

pub struct Budget<T> {
    depth: u16,
    in_flight: u16,
    unsignalled: u16,
    signalled_offset: u64,
    marks: VecDeque<Mark<T>>,
}

impl<T> Budget<T> {
    pub fn new(depth: u16) -> Self {
        Self { depth, in_flight: 0, unsignalled: 0, signalled_offset: 0, marks: VecDeque::with_capacity(8) }
    }

    pub fn has_room(&self, requests: u16) -> bool {
        self.in_flight + requests <= self.depth
    }

    pub fn is_congested(&self) -> bool {
        self.in_flight >= CONGESTED
    }

    /// Whether every request that asked for a completion has had it.
    pub fn is_done(&self) -> bool {
        self.marks.is_empty()
    }

    /// Counts a request, after which the ring of this size has been posted up to `offset`. It signals one with a
    /// tag, and enough others that a full send queue or a full ring always has a completion coming.
    #[inline]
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
            || self.unsignalled >= SIGNAL_EVERY.min(self.depth / 2)
            || offset - self.signalled_offset >= ring as u64 / 4;
        if signalled {
            self.marks.push_back(Mark { requests: std::mem::take(&mut self.unsignalled), offset, tag });
            self.signalled_offset = offset;
        }
        Post { operation, source, target, signalled }
    }

    /// The ring's offset and the tag of the request that has completed.
    pub fn handle_sent(&mut self) -> Option<(u64, Option<T>)> {
        let mark = self.marks.pop_front()?;
        self.in_flight -= mark.requests;
        Some((mark.offset, mark.tag))
    }
}
