//! Which of the processes that hold a socket after a fork may give it a lane.
//!
//! The first to use it does. A use by any other contests it: the lane, if there is one, is retired, and
//! the socket stays on TCP. A process that merely holds the socket, or closes it, changes nothing.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::sys::packet::Port;
use crate::sys::process::PerProcess;
use crate::sys::shared::Mapping;
use crate::sys::{self, Errno, Result};

// The rest of the word is the user's token, or 0.
const LINKED: u64 = 1;
const CONTESTED: u64 = 2;
const FLAGS: u64 = LINKED | CONTESTED;

/// A claim has two words. The second counts changes to the socket's flags and options.
const CLAIM_LEN: usize = 16;

/// The top bit of the second word says that the lane's owner has put the socket's epoll items back in the kernel.
const HANDED_BACK: u64 = 1 << 63;

/// Names this process. Unlike its id, it holds across PID namespaces and is never reused.
struct Token(u64);

impl Default for Token {
    fn default() -> Self {
        let random = sys::random().map_or(sys::process::pid() as u64, u64::from_ne_bytes);
        Self(random << 3 | 4)
    }
}

fn token() -> u64 {
    static TOKEN: PerProcess<Token> = PerProcess::new();
    TOKEN.get().0
}

fn bell_name(token: u64) -> String {
    format!("rsock/1/holder/{token:x}")
}

/// Whoever dials it asks this process to look at its claims.
pub(super) fn listen() -> Result<Port> {
    Port::listen(&bell_name(token()))
}

/// The claims that are made at one fork.
pub struct ForkOwners {
    memory: Arc<Mapping>,
    next: usize,
}

impl ForkOwners {
    pub fn new(count: usize) -> Result<Self> {
        Ok(Self { memory: Arc::new(Mapping::for_children(count * CLAIM_LEN)?), next: 0 })
    }

    pub fn next(&mut self, is_linked: bool) -> ForkOwner {
        let fork_owner = ForkOwner { memory: self.memory.clone(), at: self.next };
        fork_owner.word().store(token() | if is_linked { LINKED } else { 0 }, SeqCst);
        self.next += CLAIM_LEN;
        fork_owner
    }
}

pub struct ForkOwner {
    memory: Arc<Mapping>,
    at: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Mine,
    /// On TCP for good.
    Shared,
    /// Another process has still to retire its lane.
    Wait,
}

impl ForkOwner {
    fn word(&self) -> &AtomicU64 {
        self.memory.word(self.at)
    }

    /// This process has changed how the socket's calls behave, for every process that holds it.
    pub fn note_change(&self) {
        self.memory.word(self.at + 8).fetch_add(1, SeqCst);
    }

    #[inline]
    pub fn changes(&self) -> u64 {
        self.memory.word(self.at + 8).load(SeqCst)
    }

    pub fn is_linked_elsewhere(&self) -> bool {
        self.word().load(SeqCst) & LINKED != 0 && !self.is_mine()
    }

    /// This process is about to use the socket.
    pub fn assert(&self) -> Use {
        let mine = token();
        let update = |word| match word & !FLAGS {
            0 if word == 0 => Some(mine),
            user if user == mine || word & CONTESTED != 0 => None,
            _ => Some(word | CONTESTED),
        };
        let _ = self.word().fetch_update(SeqCst, SeqCst, update);
        match self.word().load(SeqCst) {
            word if word == mine || word & !CONTESTED == mine | LINKED => Use::Mine,
            word if word & LINKED != 0 => Use::Wait,
            _ => Use::Shared,
        }
    }

    /// Asks the process that has the lane to retire it. False if that process has ended without doing so.
    pub fn ring(&self) -> bool {
        let word = self.word().load(SeqCst);
        let is_gone = Port::dial(&bell_name(word & !FLAGS)).err() == Some(Errno::CONNREFUSED);
        !is_gone || self.word().load(SeqCst) & LINKED == 0
    }

    pub fn is_mine(&self) -> bool {
        self.word().load(SeqCst) & !FLAGS == token()
    }

    /// Lets the next process to use the socket have it, unless it has a lane or is contested.
    pub fn release(&self) {
        let _ = self.word().compare_exchange(token(), 0, SeqCst, SeqCst);
    }

    /// No process may give the socket a lane from now on.
    pub fn contest(&self) {
        self.word().fetch_or(CONTESTED, SeqCst);
    }

    /// The lane is gone for good.
    pub fn end(&self) {
        self.word().store(CONTESTED, SeqCst);
    }

    /// [`Self::end`] for the owner, once the kernel's epoll sets have the socket as the program last registered it.
    pub fn hand_back(&self) {
        if self.is_mine() {
            self.memory.word(self.at + 8).fetch_or(HANDED_BACK, SeqCst);
            self.end();
        }
    }

    pub fn is_handed_back(&self) -> bool {
        self.changes() & HANDED_BACK != 0
    }

    /// The lane is gone without a word to the peer. To other processes that looks as if this one had been killed.
    pub(super) fn abandon(&self) {
        self.word().store(LINKED | CONTESTED, SeqCst);
    }

    pub fn is_contested(&self) -> bool {
        self.word().load(SeqCst) & CONTESTED != 0
    }

    /// False if another process has used the socket.
    pub(super) fn link(&self) -> bool {
        self.word().compare_exchange(token(), token() | LINKED, SeqCst, SeqCst).is_ok()
    }
}
