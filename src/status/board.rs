//! What `rsock status` reads: a row for each connection that has a fast path, or a reason to have none.
//!
//! The rows are in a memfd, which a reader opens through /proc. The kernel so decides who may see them, the
//! process does nothing for a reader, and nothing outlives it. docs/protocol.md gives the format.

use std::mem::offset_of;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Reason, field};
use crate::config::Transport;
use crate::sys::own_fd::{self, AtFork, OwnFd};
use crate::sys::process::{self, Birth, PerProcess};
use crate::sys::shared::Mapping;
use crate::sys::{Lock, kernel};

/// The memfd's name.
pub const NAME: &std::ffi::CStr = c"status.rsock";
/// The first word of the header, which takes the place of row 0. The second is the count of rows ever used.
pub const FORMAT: [u8; 8] = *b"rsock-s1";
/// The most rows, with the header.
pub const ROWS: usize = 1 << 16;
const ROW: usize = size_of::<Row>();

/// One connection. Text is padded with zeros.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Row {
    /// The kernel socket's. It is 0 in a free row, and while the text changes.
    pub inode: u64,
    /// Bytes on the fast path.
    pub received: u64,
    pub sent: u64,
    pub path: [u8; 8],
    pub local: [u8; 64],
    pub peer: [u8; 64],
    pub device: [u8; 64],
    pub reason_code: [u8; 32],
    pub reason: [u8; 128],
}

#[derive(Default)]
struct Board {
    memory: OnceLock<(Mapping, OwnFd)>,
    /// The count of rows ever used, and those that are free again.
    rows: Lock<(usize, Vec<usize>)>,
}

static BOARD: PerProcess<Board> = PerProcess::new();

impl Board {
    /// The offset of a free row.
    fn claim(&self) -> Option<usize> {
        let (used, free) = &mut *self.rows.lock();
        if self.memory.get().is_none() && own_fd::spare() > 0 {
            let (memory, fd) = Mapping::create(NAME, ROWS * ROW).ok()?;
            memory.copy_in(0, &FORMAT);
            let _ = self.memory.set((memory, OwnFd::new(fd, AtFork::Close)));
        }
        let (memory, _) = self.memory.get()?;
        if free.is_empty() && *used + 1 < ROWS {
            *used += 1;
            free.push(*used * ROW);
            memory.word(FORMAT.len()).store(*used as u64, Release);
        }
        free.pop()
    }
}

fn memory() -> Option<&'static Mapping> {
    BOARD.existing()?.memory.get().map(|(memory, _)| memory)
}

/// What to say of a connection.
pub(crate) struct Facts<'a> {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub device: &'a str,
    pub path: Result<Transport, Reason>,
}

/// A connection's counts, and its row once it has one.
#[derive(Default)]
pub(crate) struct Card {
    /// Received and sent.
    fast: [AtomicU64; 2],
    offset: AtomicUsize,
    /// The process whose board the row is on.
    owner: Lock<Option<Birth>>,
}

impl Card {
    /// Takes a row if need be. Without one the connection goes on all the same.
    pub fn show(&self, fd: RawFd, facts: &Facts<'_>) {
        let mut owner = self.owner.lock();
        if process::is_confined() {
            return;
        }
        if *owner != Some(Birth::now()) {
            let offset = BOARD.get().claim();
            self.offset.store(offset.unwrap_or(0), Relaxed);
            *owner = offset.map(|_| Birth::now());
        }
        let (Some(memory), Some(_), Ok(file)) = (memory(), *owner, rustix::fs::fstat(kernel::borrow(fd)))
        else {
            return;
        };
        let ([received, sent], offset) = (self.fast(), self.offset.load(Relaxed));
        let row = Row {
            inode: 0,
            received,
            sent,
            path: field(facts.path.unwrap_or(Transport::Tcp)),
            local: field(facts.local),
            peer: field(facts.peer),
            device: field(facts.device),
            reason_code: field(facts.path.err().map_or("", Reason::code)),
            reason: facts.path.err().map_or([0; 128], field),
        };
        memory.word(offset).store(0, Release);
        memory.copy_in(offset, row.as_bytes());
        memory.word(offset).store(file.st_ino, Release);
    }

    pub fn fast(&self) -> [u64; 2] {
        [0, 1].map(|way| self.fast[way].load(Relaxed))
    }

    /// Counts bytes on the fast path. The caller's lock keeps other threads from doing so meanwhile.
    #[inline]
    pub fn count(&self, is_sent: bool, bytes: usize) {
        let (way, offset) = (usize::from(is_sent), self.offset.load(Relaxed));
        let total = self.fast[way].load(Relaxed) + bytes as u64;
        self.fast[way].store(total, Relaxed);
        if let (Some(memory), 1..) = (memory(), offset) {
            memory.word(offset + offset_of!(Row, received) + way * size_of::<u64>()).store(total, Relaxed);
        }
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        if let (Some(memory), true) = (memory(), *self.owner.lock() == Some(Birth::now())) {
            memory.word(*self.offset.get_mut()).store(0, Release);
            BOARD.get().rows.lock().1.push(*self.offset.get_mut());
        }
    }
}
