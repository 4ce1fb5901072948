//! Bytes by path and reason, which every process under `rsock run --summary` adds to as its connections end.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::{Reason, field, text_of};
use crate::config::Transport;
use crate::sys::shared::Mapping;
use crate::sys::{process, seccomp};

/// Holds the path of the tally. Its name has the format's version.
pub const VARIABLE: &str = "RSOCK_TALLY_1";

// A slot: a hash of its words, or 0 if it is free; bytes; connections; and the words.
const BYTES: usize = 8;
const CONNECTIONS: usize = 16;
const WORDS: usize = 32;
const SLOT: usize = 128;
const LEN: usize = 128 * SLOT;

static JOINED: OnceLock<Mapping> = OnceLock::new();

/// One path, or one reason for TCP.
pub struct Line {
    /// A transport's name, or a reason.
    pub words: String,
    /// Both ways, as each end counts them.
    pub bytes: u64,
    /// Ends of connections.
    pub connections: u64,
}

/// The launcher's side.
pub struct Tally(Mapping, OwnedFd);

impl Tally {
    /// An empty tally.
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
        (0..LEN).step_by(SLOT).map(line).filter(|line| line.bytes > 0).collect()
    }
}

/// Joins the launcher's tally, if there is one. It must come before the program can lose the right to.
pub(crate) fn join() {
    let open = |path| std::fs::OpenOptions::new().read(true).write(true).open(path).ok();
    let file = std::env::var_os(VARIABLE)
        .filter(|_| !process::is_privileged() && seccomp::allows_own_calls())
        .and_then(open);
    file.and_then(|file| Mapping::adopt_for_children(file, LEN).ok()).map(|memory| JOINED.set(memory));
}

pub(crate) fn is_kept() -> bool {
    JOINED.get().is_some()
}

/// It does not allocate.
pub(crate) fn add(path: Result<Transport, Reason>, bytes: u64) {
    let (Some(memory), 1..) = (JOINED.get(), bytes) else { return };
    let words: [u8; SLOT - WORDS] = path.map_or_else(field, field);
    let hash =
        words.iter().fold(0_u64, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01B3)) | 1;
    let is_ours = |at: &usize| {
        memory.word(*at).compare_exchange(0, hash, SeqCst, SeqCst).map_or_else(|own| own == hash, |_| true)
    };
    if let Some(at) = (0..LEN).step_by(SLOT).find(is_ours) {
        memory.copy_in(at + WORDS, &words);
        memory.word(at + BYTES).fetch_add(bytes, Relaxed);
        memory.word(at + CONNECTIONS).fetch_add(1, Relaxed);
    }
}
