//! The file that `sendfile` reads.

use std::os::fd::RawFd;

use rustix::fs::{SeekFrom, seek, tell};

use crate::sys::{Errno, Result, kernel};

/// The most that Linux moves in one call.
const MAX_COUNT: usize = 0x7FFF_F000;
pub const CHUNK: usize = 64 << 10;

pub struct FileSource {
    file: RawFd,
    start: Option<u64>,
    /// No offset was given, so the file's own position is used, and moves.
    has_position: bool,
    count: usize,
}

fn unsuitable(errno: Errno) -> Errno {
    if matches!(errno, Errno::SPIPE | Errno::ISDIR) { Errno::INVAL } else { errno }
}

impl FileSource {
    pub fn new(file: RawFd, offset: Option<u64>, count: usize) -> Self {
        Self { file, start: offset, has_position: offset.is_none(), count: count.min(MAX_COUNT) }
    }

    /// Up to `limit` of the bytes after the first `sent`; none at the end.
    pub fn read(&mut self, sent: usize, limit: usize) -> Result<Vec<u8>> {
        let file = kernel::borrow(self.file);
        let start = *self.start.insert(self.start.map_or_else(|| tell(file).map_err(unsuitable), Ok)?);
        let wanted = (self.count - sent).min(limit.clamp(1, CHUNK));
        let mut chunk = Vec::with_capacity(wanted);
        rustix::io::pread(file, rustix::buffer::spare_capacity(&mut chunk), start + sent as u64)
            .map_err(unsuitable)?;
        chunk.truncate(wanted);
        Ok(chunk)
    }

    /// `sent` bytes have gone in all. Returns how many more the call asked for.
    pub fn advance(&mut self, sent: usize) -> Result<usize> {
        if let (true, Some(start)) = (self.has_position, self.start) {
            seek(kernel::borrow(self.file), SeekFrom::Start(start + sent as u64))?;
        }
        Ok(self.count - sent)
    }
}
