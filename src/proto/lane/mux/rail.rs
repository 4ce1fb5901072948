//! What has been sent on a rail, and how much of that is known to have arrived.

use super::frame::Frame;
use crate::proto::parts::window;

/// A reliable stream on a queue pair. No call blocks.
pub trait Rail {
    /// The bytes for which the peer has granted room.
    fn room(&self) -> usize;
    /// Whether a write of a few KiB would be taken. If not, the owner hears when it would.
    fn is_writable(&self) -> bool;
    /// Takes what it can, and may hold that back for a moment, so that later writes can join it.
    fn write(&self, data: &[&[u8]]) -> usize;
    /// Takes what it can, and sends that at once. With `confirms`, [`Self::confirmed`] will count all bytes so far.
    fn write_now(&self, data: &[u8], confirms: bool) -> usize;
    /// How many bytes are known to be in the peer's memory, whether or not its process runs.
    fn confirmed(&self) -> u64;
    fn read(&self, into: &mut [u8]) -> usize;
}

/// Positions count the bytes of the rail's stream.
pub struct Outgoing<R> {
    pub rail: R,
    /// The frames, or the end of one, that the rail has yet to take.
    backlog: Vec<u8>,
    pub taken: u64,
    /// The peer has at least this much room.
    room: usize,
    /// The position whose confirmation has been asked for, and the one that has been confirmed.
    asked: u64,
    pub confirmed: u64,
    /// A confirmation must be asked for once the backlog has left.
    owes_request: bool,
    /// Where the small probe ends, and the large one.
    probe_ends: [u64; 2],
    pub has_peers_probe: bool,
}

impl<R: Rail> Outgoing<R> {
    /// Sends a small probe and then a large one, since a path with the wrong MTU drops only that.
    pub fn new(rail: R) -> Self {
        let mut new = Self {
            rail,
            backlog: Vec::new(),
            taken: 0,
            room: 0,
            asked: 0,
            confirmed: 0,
            owes_request: false,
            probe_ends: [0; 2],
            has_peers_probe: false,
        };
        new.probe_ends = [false, true].map(|is_large| {
            let end = new.queue(&Frame::Probe { is_large });
            new.push(true);
            end
        });
        new
    }

    pub fn has_passed_probe(&self, is_large: bool) -> bool {
        self.confirmed >= self.probe_ends[usize::from(is_large)]
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    fn end(&self) -> u64 {
        self.taken + self.backlog.len() as u64
    }

    /// Adds a frame for the next [`Self::push`], and returns where it ends.
    pub fn queue(&mut self, frame: &Frame) -> u64 {
        frame.encode(&mut self.backlog);
        self.end()
    }

    /// Offers the backlog to the rail. With `confirms`, it asks for a confirmation of all frames so far.
    pub fn push(&mut self, confirms: bool) {
        self.owes_request |= confirms;
        if self.has_backlog() || self.owes_request {
            let taken = self.rail.write_now(&self.backlog, self.owes_request);
            self.backlog.drain(..taken);
            self.count(taken);
            if self.owes_request {
                self.asked = self.taken;
            }
            self.owes_request &= self.has_backlog();
        }
    }

    #[inline]
    fn count(&mut self, taken: usize) {
        self.taken += taken as u64;
        self.room = self.room.saturating_sub(taken);
    }

    /// How much of `wanted` the peer has room for. A frame that it had no room for would wait for its CPU.
    #[inline]
    pub fn room_for(&mut self, wanted: usize) -> usize {
        if self.room < wanted {
            self.room = self.rail.room();
        }
        self.room.min(wanted)
    }

    /// Sends frames of `len` bytes in all while there is no backlog, and returns where they end. `None` if the rail
    /// has taken nothing.
    #[inline]
    pub fn send(&mut self, parts: &[&[u8]], len: usize) -> Option<u64> {
        let taken = Some(self.rail.write(parts)).filter(|taken| *taken > 0)?;
        self.count(taken);
        if taken < len {
            window(parts, taken, usize::MAX).for_each(|part| self.backlog.extend(part));
        }
        Some(self.end())
    }

    /// Looks for a new confirmation from the device, and says whether there is one.
    #[inline]
    pub fn poll_confirmed(&mut self) -> bool {
        let before = self.confirmed;
        if self.asked > before {
            self.confirmed = self.rail.confirmed();
        }
        self.confirmed > before
    }
}
