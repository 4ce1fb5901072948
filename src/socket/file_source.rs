//! The file that `sendfile` reads.

use std::os::fd::RawFd;

use rustix::fs::{OFlags, SeekFrom};

use crate::sys::{Errno, Result, by_number};

/// The most that Linux moves in one call.
const MAX_COUNT: usize = 0x7FFF_F000;
pub const CHUNK: usize = 64 << 10;
/// With O_DIRECT, the buffer, the offset and the length of a read must be multiples of the device's block size.
const BLOCK: usize = 4096;

pub struct FileSource {
    file: RawFd,
    start: Option<u64>,
    /// The call gave no offset, so it starts at the file's own position and moves that.
    has_position: bool,
    count: usize,
}

/// Reads the whole blocks around the bytes that are wanted.
fn read_direct(file: RawFd, offset: u64, wanted: usize) -> Result<Vec<u8>> {
    let skip = offset as usize % BLOCK;
    let len = (skip + wanted).next_multiple_of(BLOCK);
    let mut bytes = vec![0; len + BLOCK];
    let start = bytes.as_ptr().addr().wrapping_neg() % BLOCK;
    let got = by_number::read_at(file, &mut bytes[start..start + len], offset - skip as u64)?;
    bytes.truncate(start + got.max(skip));
    bytes.drain(..start + skip);
    Ok(bytes)
}

impl FileSource {
    pub fn new(file: RawFd, offset: Option<u64>, count: usize) -> Self {
        Self { file, start: offset, has_position: offset.is_none(), count: count.min(MAX_COUNT) }
    }

    /// Reads up to `limit` of the bytes after the first `sent`. The result is empty at the end of the file or the
    /// count.
    pub fn read(&mut self, sent: usize, limit: usize) -> Result<Vec<u8>> {
        let file = self.file;
        let unsuitable = |errno| match errno {
            Errno::ISDIR => Errno::INVAL,
            Errno::SPIPE if self.has_position => Errno::INVAL,
            other => other,
        };
        let start =
            self.start.map_or_else(|| by_number::seek(file, SeekFrom::Current(0)).map_err(unsuitable), Ok)?;
        let (offset, wanted) = (start + sent as u64, (self.count - sent).min(limit.clamp(1, CHUNK)));
        let mut chunk = Vec::with_capacity(wanted);
        match by_number::read_at(file, rustix::buffer::spare_capacity(&mut chunk), offset) {
            Err(Errno::INVAL) if by_number::flags(file)?.contains(OFlags::DIRECT) => {
                chunk = read_direct(self.file, offset, wanted)?;
            }
            result => _ = result.map_err(unsuitable)?,
        }
        self.start = Some(start);
        chunk.truncate(wanted);
        Ok(chunk)
    }

    /// The most that the call may send.
    pub fn count(&self) -> usize {
        self.count
    }

    /// Has `copy` move some of the bytes after the first `sent`, given the file, their offset and a limit. Returns how
    /// many, unless it moved none. [`Self::read`] then finds out why.
    pub fn copy_with(
        &mut self,
        sent: usize,
        copy: impl FnOnce(RawFd, u64, usize) -> Option<Result<usize>>,
    ) -> Option<usize> {
        self.start = self.start.or_else(|| by_number::seek(self.file, SeekFrom::Current(0)).ok());
        copy(self.file, self.start? + sent as u64, (self.count - sent).min(CHUNK))?
            .ok()
            .filter(|len| *len > 0)
    }

    /// Notes that `sent` bytes have gone in all, and returns how many more the call asked for.
    pub fn advance(&mut self, sent: usize) -> Result<usize> {
        if let (true, Some(start)) = (self.has_position, self.start) {
            by_number::seek(self.file, SeekFrom::Start(start + sent as u64))?;
        }
        Ok(self.count - sent)
    }
}
