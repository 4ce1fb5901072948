//! The totals that `rsock run --summary` prints. They are in shared memory, where every process under the command
//! adds a connection's bytes when the connection ends.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::{Reason, field, text_of};
use crate::config::Transport;
use crate::sys::shared::Mapping;
use crate::sys::{process, seccomp};

/// The environment variable that holds the path of the totals. Its name has the format's version.
pub const VARIABLE: &str = "RSOCK_TALLY_2";

// Each slot holds a hash of its label (0 if the slot is free), a count of bytes, a count of connections, and the
// label.
const BYTES: usize = 8;
const CONNECTIONS: usize = 16;
const WORDS: usize = 32;
const SLOT: usize = WORDS + 128;
const SLOTS_LEN: usize = 128 * SLOT;
/// After the slots, each of this many records holds a socket's inode and how many of its bytes on TCP have been counted.
/// The kernel gives out inodes in order, so recent sockets do not displace each other.
const SOCKETS: usize = 4096;
const LEN: usize = SLOTS_LEN + SOCKETS * 16;

static SHARED: OnceLock<Mapping> = OnceLock::new();

/// The totals for one fast path, or for one reason to be on TCP.
pub struct Line {
    /// A transport's name, or a reason.
    pub words: String,
    /// The bytes in both directions. Each end of a connection counts them.
    pub bytes: u64,
    /// The number of connections, counting each end separately.
    pub connections: u64,
}

/// The totals as `rsock run` holds them.
pub struct Totals(Mapping, OwnedFd);

impl Totals {
    /// Makes the shared memory, with no totals in it.
    pub fn new() -> io::Result<Self> {
        if !seccomp::allows_own_calls() {
            return Err(io::Error::other("a seccomp filter forbids the system calls that a summary needs"));
        }
        Ok(Mapping::create(c"tally.rsock", LEN).map(|(memory, fd)| Self(memory, fd))?)
    }

    /// The value for [`VARIABLE`].
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", process::pid(), self.1.as_raw_fd())
    }

    /// What has been counted so far.
    pub fn lines(&self) -> Vec<Line> {
        let number = |at| self.0.word(at).load(SeqCst);
        let line = |at| {
            let mut words = [0; SLOT - WORDS];
            self.0.copy_out(at + WORDS, &mut words);
            Line { words: text_of(&words), bytes: number(at + BYTES), connections: number(at + CONNECTIONS) }
        };
        (0..SLOTS_LEN).step_by(SLOT).map(line).filter(|line| line.bytes > 0).collect()
    }
}

/// Maps the totals of `rsock run --summary`, if there are any. Call this before the program can drop its privileges.
pub(crate) fn join() {
    let open = |path| std::fs::OpenOptions::new().read(true).write(true).open(path).ok();
    let file = std::env::var_os(VARIABLE)
        .filter(|_| !process::is_privileged() && seccomp::allows_own_calls())
        .and_then(open);
    if let Some(file) = file
        && let Ok(memory) = Mapping::adopt_for_children(file, LEN)
    {
        let _ = SHARED.set(memory);
    }
}

pub(crate) fn are_kept() -> bool {
    SHARED.get().is_some()
}

/// Notes that a socket's first `bytes` on TCP are being counted, and returns how many another process that holds it has
/// counted already.
pub(crate) fn note_counted(inode: u64, bytes: u64) -> u64 {
    let Some(memory) = SHARED.get() else { return 0 };
    let at = SLOTS_LEN + inode as usize % SOCKETS * 16;
    if memory.word(at).swap(inode, SeqCst) != inode {
        memory.word(at + 8).store(0, SeqCst);
    }
    memory.word(at + 8).fetch_max(bytes, SeqCst)
}

/// Adds one connection's bytes to the totals for a fast path, or for a reason to be on TCP. It does not allocate.
pub(crate) fn add(path: Result<Transport, Reason>, bytes: u64) {
    let (Some(memory), 1..) = (SHARED.get(), bytes) else { return };
    let words: [u8; SLOT - WORDS] = path.map_or_else(field, field);
    let hash =
        words.iter().fold(0_u64, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01B3)) | 1;
    let is_ours = |at: &usize| {
        memory.word(*at).compare_exchange(0, hash, SeqCst, SeqCst).map_or_else(|own| own == hash, |_| true)
    };
    if let Some(at) = (0..SLOTS_LEN).step_by(SLOT).find(is_ours) {
        memory.copy_in(at + WORDS, &words);
        memory.word(at + BYTES).fetch_add(bytes, Relaxed);
        memory.word(at + CONNECTIONS).fetch_add(1, Relaxed);
    }
}
