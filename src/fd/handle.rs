//! A blocking call's reference to its file. Like the kernel's, it outlasts a `close` by another thread.

use std::os::fd::RawFd;

use super::file::{File, FileOps};
use super::table::{self, Ref};
use crate::runtime::wait::Turn;
use crate::runtime::{Outcome, Stop};
use crate::sys::Errno;

/// A handle owns nothing, so nothing leaks if a signal handler jumps out of the call.
pub struct Handle {
    /// The descriptor to use. It changes to a duplicate if the program closes the one that the call began with.
    pub fd: RawFd,
    /// The serial number of the file that the first try found.
    serial: Option<u64>,
    /// The call went to sleep before any close of its descriptor began, so the program may know that it has this file.
    pub is_bound: bool,
}

impl Handle {
    #[inline]
    pub fn new(fd: RawFd) -> Self {
        Self { fd, serial: None, is_bound: false }
    }

    /// Borrows the file for one try, and has a change in it end the coming sleep. The call is the kernel's if the
    /// file is not a `T`. It fails with EBADF if another thread closed the file before the call first slept.
    #[inline(always)]
    pub fn get<T: FileOps>(&mut self, turn: &mut Turn) -> Outcome<Ref<T>> {
        let found = match self.serial {
            None => table::find::<T>(self.fd)?,
            Some(serial) => table::narrow(self.find_again(serial)?)?,
        };
        let file = found.file();
        self.serial = Some(file.serial);
        if turn.is_before_sleep() {
            self.prepare_sleep(file, turn);
        }
        Ok(found)
    }

    #[inline(never)]
    fn find_again(&mut self, serial: u64) -> Outcome<Ref> {
        let same_file = |fd| table::lookup(fd).filter(|entry| entry.file().serial == serial);
        if let Some(entry) = same_file(self.fd) {
            return Ok(entry);
        }
        let (fd, entry) =
            table::kept().find_map(|fd| Some((fd, same_file(fd)?))).ok_or(Stop::Fail(Errno::BADF))?;
        self.fd = fd;
        Ok(entry)
    }

    #[inline(never)]
    fn prepare_sleep(&mut self, file: &File, turn: &mut Turn) {
        turn.watch(&file.source);
        let (hold, is_in_time) = file.share_hold(self.fd);
        self.is_bound |= is_in_time;
        turn.hold(hold);
    }
}
