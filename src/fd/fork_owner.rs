//! Decides which of the processes that hold a socket after a fork may give it a lane.
//!
//! The first process to use the socket becomes its owner. A use by any other *contests* it: the lane, if there is one,
//! falls back, and the socket stays on TCP. A process that merely holds the socket, or closes it, changes nothing.
//!
//! An epoll set has the same record, in which "a lane" stands for a lane of any socket in the set.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use libc::{POLLIN, pollfd};

use crate::runtime::progress::{self, PollSet};
use crate::sys::packet::Port;
use crate::sys::process::PerProcess;
use crate::sys::shared::Mapping;
use crate::sys::{self, Errno, Lock, Result, files, kernel, low_fd};

/// Each socket has two words of shared memory. The first holds the owner's token, or 0, and the flags below. The
/// second counts changes to the socket's flags and options.
const RECORD_LEN: usize = 16;
const LINKED: u64 = 1;
const CONTESTED: u64 = 2;
const FLAGS: u64 = LINKED | CONTESTED;
/// The top bit of the second word says that the owner has put the socket's epoll items back in the kernel.
const HANDED_BACK: u64 = 1 << 63;
/// The next bit says that the owner has the other end's lane too, so that its death may lose bytes.
const HAS_BOTH_ENDS: u64 = 1 << 62;
/// The third says that a process has kept the epoll set across `exec`.
const HAS_SEEN_EXEC: u64 = 1 << 61;

const LISTENER_PREFIX: &str = "rsock/1/holder/";

/// A listener that has no descriptor to accept on stays readable. It is then left alone for this long.
const LISTENER_PAUSE: Duration = Duration::from_millis(10);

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

fn listener_name(token: u64) -> String {
    format!("{LISTENER_PREFIX}{token:x}")
}

/// A process that contests one of our sockets dials this, to have us look at them.
#[derive(Default)]
struct Listener {
    port: Option<Port>,
    paused_until: Option<Instant>,
}

static LISTENER: PerProcess<Lock<Listener>> = PerProcess::new();

/// Makes this process reachable by those that share its sockets.
pub fn listen_for_contests() -> Result<()> {
    let mut listener = LISTENER.get().lock();
    if listener.port.is_none() {
        listener.port = Some(Port::listen(&listener_name(token()))?);
        progress::kick();
    }
    Ok(())
}

/// Asks every process that shares sockets to look at them, for a caller that cannot tell which one is the owner.
pub fn ask_every_holder() {
    let mut names = BTreeSet::new();
    let collect = |line: &[u8]| {
        let name = str::from_utf8(line).ok().and_then(|line| line.trim_end().split_once(" @"));
        names.extend(
            name.filter(|(_, name)| name.starts_with(LISTENER_PREFIX)).map(|(_, name)| name.to_owned()),
        );
    };
    let _ = low_fd::opening_own_fds(|| files::for_each_line("/proc/thread-self/net/unix", collect));
    for name in names {
        let _ = Port::dial(&name);
    }
}

pub fn stop_listening() {
    LISTENER.get().lock().port = None;
}

/// The progress thread's turn. Returns whether a process has dialled, and when to come back in any case.
pub fn poll_contests(polled: &[pollfd], watch: &mut PollSet, now: Instant) -> (bool, Option<Instant>) {
    let Listener { port: Some(port), paused_until } = &mut *LISTENER.get().lock() else {
        return (false, None);
    };
    let is_dialled = polled.iter().any(|fd| fd.fd == port.fd() && fd.revents != 0);
    if is_dialled && port.accept().is_err() {
        *paused_until = Some(now + LISTENER_PAUSE);
    }
    paused_until.take_if(|until| *until <= now);
    if paused_until.is_none() {
        watch.push(kernel::interest(port.fd(), POLLIN));
    }
    (is_dialled, *paused_until)
}

/// The records that are made at one fork.
pub struct ForkOwners {
    memory: Arc<Mapping>,
    next: usize,
}

impl ForkOwners {
    pub fn new(count: usize) -> Result<Self> {
        Ok(Self { memory: Arc::new(Mapping::for_children(count * RECORD_LEN)?), next: 0 })
    }

    /// A record that names this process as the owner.
    pub fn next(&mut self, is_linked: bool) -> ForkOwner {
        let owner = ForkOwner { memory: self.memory.clone(), at: self.next };
        owner.word().store(token() | if is_linked { LINKED } else { 0 }, SeqCst);
        self.next += RECORD_LEN;
        owner
    }
}

/// One socket's record, which every process that holds the socket sees.
pub struct ForkOwner {
    memory: Arc<Mapping>,
    at: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Mine,
    /// The socket is on TCP for good.
    Shared,
    /// Another process has a lane, which has yet to fall back.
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
    pub fn note_use(&self) -> Use {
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

    /// Asks the process that has the lane to fall back. False if that process has ended without doing so.
    pub fn ask_to_fall_back(&self) -> bool {
        let word = self.word().load(SeqCst);
        let is_gone = Port::dial(&listener_name(word & !FLAGS)).err() == Some(Errno::CONNREFUSED);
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

    pub fn note_both_ends(&self) {
        self.memory.word(self.at + 8).fetch_or(HAS_BOTH_ENDS, SeqCst);
    }

    pub fn has_both_ends(&self) -> bool {
        self.changes() & HAS_BOTH_ENDS != 0
    }

    pub fn note_exec(&self) {
        self.memory.word(self.at + 8).fetch_or(HAS_SEEN_EXEC, SeqCst);
    }

    pub fn has_seen_exec(&self) -> bool {
        self.changes() & HAS_SEEN_EXEC != 0
    }

    /// The lane is gone without a word to the peer. To other processes that looks as if this one had been killed.
    pub fn abandon(&self) {
        // The other end's lane is still there, to make up for this one.
        self.memory.word(self.at + 8).fetch_and(!HAS_BOTH_ENDS, SeqCst);
        self.word().store(LINKED | CONTESTED, SeqCst);
    }

    pub fn is_contested(&self) -> bool {
        self.word().load(SeqCst) & CONTESTED != 0
    }

    /// False if another process has used the socket.
    pub fn link(&self) -> bool {
        self.word().compare_exchange(token(), token() | LINKED, SeqCst, SeqCst).is_ok()
    }
}
