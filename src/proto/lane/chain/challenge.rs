//! How two processes that share a slot find out whether they have the two ends of one TCP connection.
//!
//! Addresses cannot show that between network namespaces: NAT rewrites them, and two private networks can have the same.
//! But only the true peer's kernel gets this end's bytes. So at each of the program's writes a coin decides whether the
//! writer asks, just before the write or just after it, how many bytes have arrived. Another connection cannot know the
//! coin, even if it carries the same bytes at the same moments. Whichever end first has enough right answers in a row
//! says so for both.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::header::{ANSWER, ANSWERED, Header, QUESTION, VERDICT};
use crate::proto::lane::shared::Shared;

/// Another connection gives this many right answers in a row with a chance of two to the minus this.
const RIGHT_NEEDED: u32 = 32;
/// A true peer may answer before the last bytes have reached it.
const MOST_WRONG: u32 = 3;
/// A question that gets no answer in time has held up a write for nothing.
const MOST_UNANSWERED: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Open,
    Passed,
    Failed,
}

pub struct Challenge {
    header: Header,
    /// The number of this end's last question, and of the peer's last that it has answered.
    asked: u64,
    answered: u64,
    /// The right answer to a question that is open.
    expected: Option<u64>,
    /// The bytes that had been written when a coin was last tossed.
    tossed_at: Option<u64>,
    right: u32,
    wrong: u32,
    unanswered: u32,
}

impl Challenge {
    pub fn new(header: Header) -> Self {
        Self {
            header,
            asked: 0,
            answered: 0,
            expected: None,
            tossed_at: None,
            right: 0,
            wrong: 0,
            unanswered: 0,
        }
    }

    /// Whether a write that follows `written` bytes should have a question. One that repeats a failed write would
    /// show nothing new.
    pub fn may_toss(&mut self, written: u64) -> bool {
        self.expected.is_none() && self.tossed_at.replace(written) != Some(written)
    }

    /// Asks how many bytes have arrived. The kernel has sent all of the `written`. The caller must then wake the peer.
    pub fn ask(&mut self, memory: &impl Shared, written: u64) {
        self.asked += 1;
        self.expected = Some(written);
        memory.store(self.header.mine(QUESTION), self.asked, Release);
    }

    pub fn awaits_answer(&self) -> bool {
        self.expected.is_some()
    }

    /// The write goes on without an answer, so one that comes later shows nothing.
    pub fn give_up_question(&mut self) {
        self.expected = None;
        self.unanswered += 1;
    }

    /// Answers the peer's question, if it has a new one. The caller must then wake the peer.
    pub fn answer(&mut self, memory: &impl Shared, arrived: impl FnOnce() -> u64) -> bool {
        let question = memory.load(self.header.theirs(QUESTION), Acquire);
        let is_new = std::mem::replace(&mut self.answered, question) != question;
        if is_new {
            memory.store(self.header.mine(ANSWER), arrived(), Relaxed);
            memory.store(self.header.mine(ANSWERED), question, Release);
        }
        is_new
    }

    /// Takes the answer to this end's question, if it has come. On [`Standing::Passed`] the caller must wake the peer.
    pub fn judge(&mut self, memory: &impl Shared) -> Standing {
        let has_answer = memory.load(self.header.theirs(ANSWERED), Acquire) == self.asked;
        if let Some(written) = self.expected.take_if(|_| has_answer) {
            let is_right = memory.load(self.header.theirs(ANSWER), Relaxed) == written;
            self.right = if is_right { self.right + 1 } else { 0 };
            self.wrong += u32::from(!is_right);
        }
        if self.right >= RIGHT_NEEDED || memory.load(self.header.theirs(VERDICT), Acquire) != 0 {
            memory.store(self.header.mine(VERDICT), 1, Release);
            Standing::Passed
        } else if self.wrong > MOST_WRONG || self.unanswered > MOST_UNANSWERED {
            Standing::Failed
        } else {
            Standing::Open
        }
    }
}
