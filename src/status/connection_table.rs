//! The table that `rsock status` reads. It has a row for each connection that has a fast path, or a reason to have
//! none.
//!
//! The rows are in a memfd, which a reader opens through /proc. So the kernel decides who may see them, the process
//! does no work for a reader, and nothing is left when it ends. docs/protocol.md gives the format.

use std::mem::offset_of;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Reason, field};
use crate::config::Transport;
use crate::sys::own_fd::{self, OwnFd};
use crate::sys::process::{ForkGeneration, PerProcess};
use crate::sys::shared::{self, Mapping};
use crate::sys::{Lock, files, seccomp};

/// The memfd's name.
pub const NAME: &std::ffi::CStr = c"status.rsock";
/// The first word of the header, which takes the place of row 0. The second is the count of rows ever used.
pub const FORMAT: [u8; 8] = *b"rsock-s1";
/// The most rows, with the header.
pub const ROWS: usize = 1 << 16;
/// This in place of an inode marks a row that holds one of the process's counters.
pub const COUNTER: u64 = u64::MAX;
const ROW: usize = size_of::<Row>();

/// One connection. Text is padded with zeros.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Row {
    /// The inode of the kernel's socket. It is 0 in a free row, and while the text is being changed.
    pub inode: u64,
    /// The bytes received on the fast path. `sent` counts the other direction.
    pub received: u64,
    pub sent: u64,
    pub path: [u8; 8],
    pub local: [u8; 64],
    pub peer: [u8; 64],
    pub device: [u8; 64],
    pub reason_code: [u8; 32],
    pub reason: [u8; 128],
}

/// The table is mapped in segments, as rows come into use. A segment is a whole number of 64 KiB pages.
const SEGMENT: usize = 512 * ROW;
const SEGMENTS: usize = ROWS * ROW / SEGMENT;

struct Table {
    /// A segment stays at its address for the life of the process, so a row is updated without a lock.
    segments: [OnceLock<Mapping>; SEGMENTS],
    rows: Lock<Rows>,
}

#[derive(Default)]
struct Rows {
    /// The memfd. It is `None` before the first row, and after it has been closed for a program that ran out of
    /// descriptors.
    file: Option<OwnFd>,
    ever_used: usize,
    /// The offsets of rows that are free again.
    free: Vec<usize>,
}

static TABLE: PerProcess<Table> = PerProcess::new();

impl Default for Table {
    fn default() -> Self {
        Self { segments: [const { OnceLock::new() }; SEGMENTS], rows: Lock::default() }
    }
}

impl Table {
    /// Makes a memfd if there is none and a descriptor can be spared, and moves any existing rows into it.
    fn publish(&self, rows: &mut Rows) -> Option<()> {
        if rows.file.is_none() && own_fd::spare() > 0 {
            let file = OwnFd::open(|| shared::create_file(NAME, ROWS * ROW)).ok()?;
            for (index, segment) in self.segments.iter().map_while(OnceLock::get).enumerate() {
                segment.move_to(&file, index * SEGMENT).ok()?;
            }
            rows.file = Some(file);
        }
        Some(())
    }

    /// Takes a free row, and returns its offset.
    fn allocate_row(&self) -> Option<usize> {
        let rows = &mut *self.rows.lock();
        self.publish(rows);
        if let Some(offset) = rows.free.pop() {
            return Some(offset);
        }
        let offset = (rows.ever_used + 1) * ROW;
        let segment = self.segments.get(offset / SEGMENT)?;
        if segment.get().is_none() {
            let start = offset - offset % SEGMENT;
            let _ = segment.set(Mapping::segment(rows.file.as_ref()?, start, SEGMENT).ok()?);
        }
        // Freeing a row must not need memory.
        rows.free.try_reserve(rows.ever_used + 1).ok()?;
        rows.ever_used += 1;
        let header = self.segments[0].get()?;
        header.copy_in(0, &FORMAT);
        header.word(FORMAT.len()).store(rows.ever_used as u64, Release);
        Some(offset)
    }
}

/// The segment that holds the row at this offset of the table, and the row's offset in it.
#[inline]
fn locate(offset: usize) -> Option<(&'static Mapping, usize)> {
    Some((TABLE.existing()?.segments.get(offset / SEGMENT)?.get()?, offset % SEGMENT))
}

fn inode_of(fd: RawFd) -> Option<u64> {
    files::status_of(fd).ok().map(|file| file.st_ino)
}

/// Whether this process has a table.
pub(super) fn exists() -> bool {
    TABLE.existing().is_some_and(|table| table.segments[0].get().is_some())
}

/// Closes the table's descriptor, for a program that has run out of them, and says whether there was one.
/// `rsock status` cannot see the rows until a later connection finds a descriptor to spare.
pub fn give_back_descriptor() -> bool {
    TABLE.existing().is_some_and(|table| table.rows.lock().file.take().is_some())
}

/// The details of a connection that its row shows.
pub(crate) struct RowDetails<'a> {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub device: &'a str,
    pub path: Result<Transport, Reason>,
}

/// One connection's counts of bytes on the fast path, and its row in the table once it has one.
#[derive(Default)]
pub(crate) struct StatusRow {
    /// The bytes received and the bytes sent.
    fast: [AtomicU64; 2],
    offset: AtomicUsize,
    /// The process whose table holds the row. A forked child needs a row in a table of its own.
    owner: Lock<Option<ForkGeneration>>,
}

impl StatusRow {
    pub fn show(&self, fd: RawFd, facts: &RowDetails<'_>) {
        let [received, sent] = self.fast();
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
        self.write(|| inode_of(fd), &row);
    }

    /// A row with no path, which says that the socket is the library's own.
    pub fn of_own_socket(fd: RawFd) -> Self {
        let new = Self::default();
        new.write(|| inode_of(fd), &Row::new_zeroed());
        new
    }

    /// Writes the row, taking one first if need be. Returns false if none can be had, and the socket is just not listed.
    pub(super) fn write(&self, inode: impl FnOnce() -> Option<u64>, row: &Row) -> bool {
        let mut owner = self.owner.lock();
        if !seccomp::allows_own_calls() {
            return false;
        }
        if *owner != Some(ForkGeneration::now()) {
            let offset = TABLE.get().allocate_row();
            self.offset.store(offset.unwrap_or(0), Relaxed);
            *owner = offset.map(|_| ForkGeneration::now());
        }
        let (Some((memory, offset)), Some(_), Some(inode)) =
            (locate(self.offset.load(Relaxed)), *owner, inode())
        else {
            return false;
        };
        memory.word(offset).store(0, Release);
        memory.copy_in(offset, row.as_bytes());
        memory.word(offset).store(inode, Release);
        true
    }

    /// The bytes received and sent on the fast path.
    pub fn fast(&self) -> [u64; 2] {
        [0, 1].map(|way| self.fast[way].load(Relaxed))
    }

    /// Adds to a count of bytes on the fast path. The caller must hold a lock that keeps other threads from adding to
    /// the same count.
    #[inline]
    pub fn count(&self, is_sent: bool, bytes: usize) {
        self.count_in(self.row_count(is_sent), is_sent, bytes);
    }

    /// As [`Self::count`], for a caller that has kept the result of [`Self::row_count`].
    #[inline]
    pub fn count_in(&self, row_count: Option<&AtomicU64>, is_sent: bool, bytes: usize) {
        let count = &self.fast[usize::from(is_sent)];
        let total = count.load(Relaxed) + bytes as u64;
        count.store(total, Relaxed);
        if let Some(row_count) = row_count {
            row_count.store(total, Relaxed);
        }
    }

    /// Where the connection's row, if it has one yet, shows a count. The place is the connection's until it is dropped.
    #[inline]
    pub fn row_count(&self, is_sent: bool) -> Option<&'static AtomicU64> {
        let (memory, offset) = locate(Some(self.offset.load(Relaxed)).filter(|offset| *offset > 0)?)?;
        Some(memory.word(offset + offset_of!(Row, received) + usize::from(is_sent) * size_of::<u64>()))
    }
}

impl Drop for StatusRow {
    fn drop(&mut self) {
        let offset = *self.offset.get_mut();
        if let (Some((memory, at)), true) =
            (locate(offset), *self.owner.lock() == Some(ForkGeneration::now()))
        {
            memory.word(at).store(0, Release);
            TABLE.get().rows.lock().free.push(offset);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_grows_by_segments_and_keeps_its_rows_across_a_new_descriptor() {
        let table = Table::default();
        let mapped = || table.segments.iter().filter_map(OnceLock::get).count();
        let word_in_file = |offset: usize| {
            let mut word = [0; 8];
            rustix::io::pread(table.rows.lock().file.as_ref().unwrap(), &mut word, offset as u64).unwrap();
            u64::from_ne_bytes(word)
        };
        assert_eq!((table.allocate_row(), mapped()), (Some(ROW), 1));
        assert_eq!(((2..=600).filter_map(|_| table.allocate_row()).last(), mapped()), (Some(600 * ROW), 2));
        let last_row = table.segments[1].get().unwrap().word(600 * ROW - SEGMENT);
        last_row.store(41, Relaxed);

        table.rows.lock().file = None;
        assert_eq!(table.allocate_row(), Some(601 * ROW));
        last_row.fetch_add(1, Relaxed);
        assert_eq!([0, 8, 600 * ROW].map(word_in_file), [u64::from_ne_bytes(FORMAT), 601, 42]);
    }
}
