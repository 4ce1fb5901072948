//! A mailbox beside the stream, for a lane's reports. A message to it needs no credit and no room in the stream, so it
//! reaches the peer's memory even while the peer is stopped. Only the latest message counts.

use crate::proto::queue::{Block, Region};

const MESSAGE_LEN: usize = 24;
pub type MailboxMessage = [u8; MESSAGE_LEN];

/// This is more than a lane can send without hearing from its peer, so no slot is overwritten before it is read.
const SLOTS: usize = 32;
/// The mailbox's bytes in the control block: the slots that the peer writes, and then the message that we are sending.
pub const LEN: usize = (SLOTS + 1) * MESSAGE_LEN;

pub struct Mailbox {
    /// Where the mailbox lies in the control block, which is the same at both ends.
    start: usize,
    waiting: Option<MailboxMessage>,
    is_in_flight: bool,
    /// The slots for the next message each way.
    sent: usize,
    received: usize,
    latest: Option<MailboxMessage>,
    changes: u32,
}

impl Mailbox {
    pub fn new(start: usize) -> Self {
        Self { start, waiting: None, is_in_flight: false, sent: 0, received: 0, latest: None, changes: 0 }
    }

    pub fn set(&mut self, message: MailboxMessage) {
        self.waiting = Some(message);
    }

    /// Whether our last message has reached the peer's device.
    pub fn is_delivered(&self) -> bool {
        self.waiting.is_none() && !self.is_in_flight
    }

    /// The peer's latest message.
    pub fn latest(&self) -> Option<MailboxMessage> {
        self.latest
    }

    /// A count that moves when our last message has been delivered, and when the peer's latest changes.
    pub fn changes(&self) -> u32 {
        self.changes
    }

    /// The source and target of the next write. `peer` is where the peer's control block begins.
    #[inline]
    pub fn poll_post(&mut self, control: &mut impl Block, peer: Region) -> Option<(Region, Region)> {
        let message = self.waiting.take_if(|_| !self.is_in_flight)?;
        let (staged, slot) = (self.start + SLOTS * MESSAGE_LEN, self.start + self.sent * MESSAGE_LEN);
        self.is_in_flight = true;
        self.sent = (self.sent + 1) % SLOTS;
        control.write(staged, &message);
        // An address that wraps is the peer's mistake, and its device will refuse the write.
        let target =
            Region { addr: peer.addr.wrapping_add(slot as u64), key: peer.key, len: MESSAGE_LEN as u32 };
        Some((control.local().slice(staged, MESSAGE_LEN), target))
    }

    pub fn handle_delivered(&mut self) {
        self.is_in_flight = false;
        self.changes = self.changes.wrapping_add(self.is_delivered().into());
    }

    pub fn handle_arrival(&mut self, control: &impl Block) {
        let mut message = [0; MESSAGE_LEN];
        control.read(self.start + self.received * MESSAGE_LEN, &mut message);
        self.changes = self.changes.wrapping_add((self.latest != Some(message)).into());
        self.latest = Some(message);
        self.received = (self.received + 1) % SLOTS;
    }
}
