//! Sequence numbers, and the credits of both ends.
//!
//! Every message takes one credit, and says how many receives its sender has posted. An *update* is a data message with no
//! bytes, which is sent only for that count.

use super::wire::Header;
use crate::proto::queue::Violation;

/// The credits that an end must have to send each kind of message. Data thus always leaves a credit for closing, and
/// closing leaves one for an update.
pub const FOR_DATA: u32 = 3;
pub const FOR_CONTROL: u32 = 2;

#[derive(Default)]
pub struct Credits {
    /// How many messages we may send.
    pub ours: u32,
    /// The peer's credits, once it has all that we have sent.
    theirs: u32,
    /// The credits that our last message gave the peer.
    given: u32,
    /// The sequence numbers of the last message sent, the last received, and the last that the peer has acknowledged.
    pub sent: u32,
    received: u32,
    pub acknowledged: u32,
    /// Something other than an update has come since our last message.
    pub owes_ack: bool,
    /// We have spent our last credit to ask for more, and have had no answer.
    has_asked_for_credit: bool,
}

/// Whether a sequence number comes after another.
pub fn is_after(number: u32, other: u32) -> bool {
    (number.wrapping_sub(other) as i32) > 0
}

impl Credits {
    pub fn new(posted: u32) -> Self {
        Self { theirs: posted, given: posted, ..Self::default() }
    }

    /// Checks a header and takes it in. `needed` is how many credits the peer had to have for a message of this kind.
    pub fn handle_header(&mut self, header: &Header, needed: u32, is_update: bool) -> Result<(), Violation> {
        let acknowledged = header.acknowledged.get();
        let is_new = |from| acknowledged.wrapping_sub(from) <= self.sent.wrapping_sub(from);
        if header.sequence.get() != self.received.wrapping_add(1) || !is_new(self.acknowledged) {
            return Err(Violation::BadSequence);
        } else if self.theirs < needed {
            return Err(Violation::CreditOverrun);
        }
        self.received = header.sequence.get();
        self.acknowledged = acknowledged;
        // The peer cannot take credits back, since they may be spent already.
        self.ours = u32::from(header.buffers.get())
            .saturating_sub(self.sent.wrapping_sub(acknowledged))
            .max(self.ours);
        self.theirs -= 1;
        self.owes_ack |= !is_update;
        self.has_asked_for_credit = false;
        Ok(())
    }

    /// Spends a credit on a message, with this many receives posted.
    pub fn stamp(&mut self, id: u8, flags: u8, len: u32, posted: u32) -> Header {
        self.ours -= 1;
        self.sent = self.sent.wrapping_add(1);
        self.theirs = posted;
        self.given = posted;
        self.owes_ack = false;
        let (buffers, sequence, acknowledged) =
            ((posted as u16).into(), self.sent.into(), self.received.into());
        Header { id, flags, buffers, len: len.into(), sequence, acknowledged }
    }

    /// Whether to send a message only for its credits. `is_stuck` says that a control message waits for one more.
    ///
    /// Two ends that are both short of buffers would answer each other's updates for ever. So an end that is
    /// short sends one only after a message that was no update, when it has more room, or when the peer has no credit
    /// left. A stuck end spends its last credit to bring that last case about.
    pub fn poll_update(&mut self, posted: u32, is_stuck: bool) -> bool {
        let theirs = self.theirs;
        let is_short = theirs < posted && (theirs + theirs / 2 < posted || theirs <= 2);
        let is_no_echo = self.owes_ack || posted > self.given || theirs == 0 || self.ours > FOR_DATA;
        let asks_for_credit =
            is_stuck && self.ours == 1 && !std::mem::replace(&mut self.has_asked_for_credit, true);
        self.ours > 0 && ((is_short && is_no_echo) || asks_for_credit)
    }
}
