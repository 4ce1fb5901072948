//! The sending half: the ring, the peer's buffers and the peer's credits.
//!
//! A write is accepted only when the peer has already granted it both room and a credit. Whatever is
//! queued here therefore waits for the local device alone, never for the peer's CPU.

use std::collections::VecDeque;

use super::wire::Hello;
use crate::proto::queue::{Block, Memory, Region, Ring, Violation};

/// Entries in the table where the peer advertises its buffers.
pub const TABLE_ENTRIES: usize = 8;
/// The largest data message. A long write is posted in pieces, so the device starts during the copy.
pub const MAX_SEGMENT: usize = 64 << 10;
/// Stock posts no more receives than it grants credits, so our control messages need some left over.
const MAX_CREDIT_RESERVE: u16 = 8;
/// "Writable" promises room for this much, unless the peer's buffers are too small for it.
const WRITABLE_ROOM: u64 = 16 << 10;

/// Bytes that are contiguous both here and at the peer: one work request.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub source: Region,
    pub target: Region,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Bytes of the stream.
    Data,
    /// A write to one of the peer's iomap regions, from the ring.
    Copied,
    /// The same, from the program's own registered memory.
    ZeroCopy,
}

pub struct Sender<B> {
    ring: Ring<B>,
    /// The offset in the ring up to which segments have been given out for posting.
    posted: u64,
    queue: VecDeque<Segment>,
    /// The peer's buffers. The front one shrinks as it is used.
    targets: VecDeque<Region>,
    /// Whether the last queued segment ends where the front target now starts.
    tail_is_open: bool,
    /// The bytes left in all of the targets.
    window: u64,
    /// The stream counts as writable only while the window has this much.
    writable_room: u64,
    /// Data messages queued so far, and the peer's limit on that count. Both wrap.
    count: u16,
    limit: u16,
    credit_reserve: u16,
}

impl<B: Block> Sender<B> {
    pub fn new(memory: &mut impl Memory<Block = B>, max_ring: usize) -> Option<Self> {
        Some(Self {
            ring: Ring::new(memory, max_ring)?,
            posted: 0,
            queue: VecDeque::with_capacity(4),
            targets: VecDeque::with_capacity(2),
            tail_is_open: false,
            window: 0,
            writable_room: 1,
            count: 0,
            limit: 0,
            credit_reserve: 0,
        })
    }

    pub fn handle_hello(&mut self, hello: &Hello) -> Result<(), Violation> {
        self.limit = hello.credits;
        // Under half, or the peer's own rule for returning credits would never trigger.
        self.credit_reserve = (hello.credits / 4).min(MAX_CREDIT_RESERVE);
        if hello.first.len > 0 { self.handle_buffer(hello.first) } else { Ok(()) }
    }

    pub fn handle_buffer(&mut self, buffer: Region) -> Result<(), Violation> {
        if buffer.wraps() || self.targets.len() == TABLE_ENTRIES {
            return Err(Violation::BadAdvertisement);
        }
        self.targets.push_back(buffer);
        self.window += u64::from(buffer.len);
        // A receiver may hold back its next buffer until half of this one is used.
        self.writable_room = u64::from(buffer.len / 2).clamp(1, WRITABLE_ROOM);
        Ok(())
    }

    /// A limit that would take credits back is ignored: they may already be spent.
    pub fn handle_limit(&mut self, limit: u16) {
        if limit.wrapping_sub(self.count) > self.limit.wrapping_sub(self.count) {
            self.limit = limit;
        }
    }

    /// The device is done with every byte before `offset`.
    pub fn handle_completed(&mut self, offset: u64) {
        self.ring.handle_completed(offset);
    }

    /// Takes as much of `data` as fits one segment; 0 when there is no room or no credit.
    pub fn write(&mut self, memory: &mut impl Memory<Block = B>, data: &[u8]) -> usize {
        let Some(&target) = self.targets.front() else { return 0 };
        let mut len = self.ring.make_room(memory, data.len().min(target.len as usize).min(MAX_SEGMENT));
        let (has_credit, may_join) = (self.has_credit(), self.tail_is_open && self.ring.position() > 0);
        match self.queue.back_mut() {
            _ if len == 0 => return 0,
            Some(tail) if may_join && (tail.source.len as usize) < MAX_SEGMENT => {
                len = len.min(MAX_SEGMENT - tail.source.len as usize);
                tail.source.len += self.ring.put(&data[..len]).len;
                tail.target.len += len as u32;
            }
            _ if has_credit => {
                self.count = self.count.wrapping_add(1);
                let source = self.ring.put(&data[..len]);
                self.queue.push_back(Segment { source, target: target.slice(0, len), kind: Kind::Data });
            }
            _ => return 0,
        }
        self.window -= len as u64;
        self.targets[0] = target.slice(len, target.len as usize - len);
        self.tail_is_open = self.targets[0].len > 0;
        if !self.tail_is_open {
            self.targets.pop_front();
        }
        len
    }

    /// Takes all of `data` as one segment, which counts as posted, and returns its source and target. It does so only if
    /// nothing is queued, and neither the ring nor the peer's buffer ends within the segment.
    ///
    /// Up to `inline` bytes travel in the work request itself. They are not copied to the ring, and the source has only a length.
    #[inline(always)]
    pub fn try_write_segment(&mut self, data: &[u8], inline: usize) -> Option<[Region; 2]> {
        let len = data.len();
        if !self.queue.is_empty() || !self.has_credit() || !(1..=MAX_SEGMENT).contains(&len) {
            return None;
        }
        let front = self.targets.front_mut().filter(|front| len < front.len as usize)?;
        let needs_copy = len > inline;
        if needs_copy && !self.ring.fits(len) {
            return None;
        }
        let target = front.slice(0, len);
        *front = front.slice(len, front.len as usize - len);
        self.count = self.count.wrapping_add(1);
        self.window -= len as u64;
        if !needs_copy {
            return Some([Region::default().slice(0, len), target]);
        }
        self.posted += len as u64;
        Some([self.ring.put(data), target])
    }

    /// Adds all of `data` to the last segment, if that leaves less than `limit` unposted and room to be writable.
    #[inline(always)]
    pub fn try_append(&mut self, data: &[u8], limit: usize) -> bool {
        let (len, size) = (data.len(), self.ring.size());
        let fits = self.tail_is_open
            && self.unposted() + len < limit.min(MAX_SEGMENT)
            && (1..=size.saturating_sub(len)).contains(&self.ring.position())
            && self.ring.free() >= size / 4 + len
            && self.window >= self.writable_room + len as u64;
        match (self.queue.back_mut(), self.targets.front_mut()) {
            (Some(tail), Some(target)) if fits && len < target.len as usize => {
                tail.source.len += self.ring.put(data).len;
                tail.target.len += len as u32;
                *target = target.slice(len, target.len as usize - len);
                self.window -= len as u64;
                true
            }
            _ => false,
        }
    }

    /// Queues as much of `data` as fits the ring and `target`, outside the stream. It needs no credit.
    pub fn place(&mut self, memory: &mut impl Memory<Block = B>, data: &[u8], target: Region) -> usize {
        let len = self.ring.make_room(memory, data.len().min(target.len as usize).min(MAX_SEGMENT));
        if len > 0 {
            let source = self.ring.put(&data[..len]);
            self.queue_placement(source, target, Kind::Copied);
        }
        len
    }

    pub fn queue_placement(&mut self, source: Region, target: Region, kind: Kind) {
        self.queue.push_back(Segment { source, target: target.slice(0, source.len as usize), kind });
        self.tail_is_open = false;
    }

    pub fn poll_segment(&mut self) -> Option<Segment> {
        let segment = self.queue.pop_front()?;
        self.posted += if segment.kind == Kind::ZeroCopy { 0 } else { segment.source.len.into() };
        Some(segment)
    }

    pub fn is_drained(&self) -> bool {
        self.queue.is_empty()
    }

    /// Forgets what is queued, for a peer that will never read it.
    pub fn discard(&mut self) {
        self.queue.clear();
        self.posted = self.ring.written;
        self.targets.clear();
        self.window = 0;
    }

    #[inline(always)]
    pub fn is_writable(&self) -> bool {
        self.window >= self.writable_room && self.has_credit() && self.ring.free() >= self.ring.size() / 4
    }

    pub fn window(&self) -> u64 {
        self.window
    }

    /// How far the ring has been posted, and its size.
    pub fn progress(&self) -> (u64, usize) {
        (self.posted, self.ring.size())
    }

    pub fn unposted(&self) -> usize {
        (self.ring.written - self.posted) as usize
    }

    fn has_credit(&self) -> bool {
        self.limit.wrapping_sub(self.count) > self.credit_reserve
    }
}
