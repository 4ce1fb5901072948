//! Short notes beside the stream, for lanes. A note needs no credit and no room, so it reaches the peer's
//! memory even while the peer is stopped. Only the latest counts.

use crate::proto::lane::NOTES_LEN;
use crate::proto::queue::{Block, Region};

pub type Note = [u8; NOTES_LEN];

/// More than a lane can send without hearing from its peer, so no slot is overwritten before it is read.
const SLOTS: usize = 32;
/// The slots that the peer writes, and then the note that we are sending.
pub const LEN: usize = (SLOTS + 1) * NOTES_LEN;

pub struct Mailbox {
    /// Where it lies in the control block, ours and the peer's.
    start: usize,
    waiting: Option<Note>,
    is_in_flight: bool,
    sent: usize,
    received: usize,
    latest: Option<Note>,
}

impl Mailbox {
    pub fn new(start: usize) -> Self {
        Self { start, waiting: None, is_in_flight: false, sent: 0, received: 0, latest: None }
    }

    pub fn set(&mut self, note: Note) {
        self.waiting = Some(note);
    }

    pub fn state(&self) -> (bool, Option<Note>) {
        (self.waiting.is_none() && !self.is_in_flight, self.latest)
    }

    /// The source and target of the next write. `peer` is where the peer's control block begins.
    #[inline]
    pub fn poll_post(&mut self, control: &mut impl Block, peer: Region) -> Option<(Region, Region)> {
        let note = self.waiting.take_if(|_| !self.is_in_flight)?;
        let (staged, slot) = (self.start + SLOTS * NOTES_LEN, self.start + self.sent * NOTES_LEN);
        (self.is_in_flight, self.sent) = (true, (self.sent + 1) % SLOTS);
        control.write(staged, &note);
        // An address that wraps is the peer's mistake, and its device will refuse the write.
        let target =
            Region { addr: peer.addr.wrapping_add(slot as u64), key: peer.key, len: NOTES_LEN as u32 };
        Some((control.local().slice(staged, NOTES_LEN), target))
    }

    pub fn handle_delivered(&mut self) {
        self.is_in_flight = false;
    }

    pub fn handle_arrival(&mut self, control: &impl Block) {
        control.read(self.start + self.received * NOTES_LEN, self.latest.insert([0; NOTES_LEN]));
        self.received = (self.received + 1) % SLOTS;
    }
}
