//! A number that a socket carries with it from one process to another. It is the modification time of the socket's inode,
//! which the kernel leaves at 0 and no program has a use for.

use std::os::fd::RawFd;

use rustix::fs::{Timespec, Timestamps, UTIME_OMIT, futimens};

use super::{Result, files};

/// `None` if the descriptor is no socket.
pub fn read(fd: RawFd) -> Option<i64> {
    files::status_of(fd)
        .ok()
        .filter(|file| file.st_mode & libc::S_IFMT == libc::S_IFSOCK)
        .map(|file| file.st_mtime)
}

/// Only the socket's owner, or root, may do this.
pub fn write(fd: RawFd, value: i64) -> Result<()> {
    let last_access = Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT };
    futimens(
        borrowed!(fd),
        &Timestamps { last_access, last_modification: Timespec { tv_sec: value, tv_nsec: 0 } },
    )
}
