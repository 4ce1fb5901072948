//! A slot that two processes have taken on the strength of the site key. It carries nothing until they have shown by a
//! challenge that they have the two ends of one connection.

use std::os::fd::RawFd;

use super::slot::Slot;
use crate::lane::link::Trial;
use crate::proto::lane::chain::challenge::{Challenge, Standing};
use crate::sys::tcp;

pub struct SlotOnTrial {
    pub slot: Slot,
    challenge: Challenge,
}

impl SlotOnTrial {
    pub fn new(slot: Slot) -> Self {
        Self { challenge: Challenge::new(slot.header), slot }
    }

    /// Answers the peer, and takes its answer. `fd` is the connection's socket.
    pub fn advance(&mut self, fd: RawFd) -> Standing {
        // This is read first, so that a verdict is not missed which the peer gave just before it left.
        let (has_peer_left, memory) = (self.slot.has_peer_left(), self.slot.memory.get());
        let arrived = || tcp::Info::of(fd).map_or(u64::MAX, |info| info.bytes_received);
        let (has_answered, standing) =
            (self.challenge.answer(&memory, arrived), self.challenge.judge(&memory));
        if has_answered || standing == Standing::Passed {
            self.slot.waker.mark(true);
        }
        if standing == Standing::Open && has_peer_left { Standing::Failed } else { standing }
    }
}

impl Trial for SlotOnTrial {
    fn may_toss(&mut self, written: u64) -> bool {
        self.challenge.may_toss(written)
    }

    fn ask(&mut self, written: u64) {
        self.challenge.ask(&self.slot.memory.get(), written);
        self.slot.waker.mark(true);
    }

    fn awaits_answer(&self) -> bool {
        self.challenge.awaits_answer()
    }

    fn give_up_question(&mut self) {
        self.challenge.give_up_question();
    }
}
