//! An io_uring as a file in the descriptor table. The kernel does all its work. It is there so that rsock's view of the
//! ring ends with the ring's last descriptor, since a mapping would keep the ring alive.

use std::os::fd::RawFd;
use std::sync::Arc;

use super::lifecycle;
use crate::fd::{Backing, File, FileOps, Kind, table};
use crate::runtime::guard;
use crate::runtime::notify::Events;
use crate::sys::io_uring::{Parameters, Request, Ring};
use crate::sys::{heap, process, seccomp};

struct RingFile {
    file: File,
    ring: Ring,
}

impl FileOps for RingFile {
    fn file(&self) -> &File {
        &self.file
    }

    fn kind(&self) -> Kind {
        Kind::Plain
    }

    fn backing(&self) -> Backing {
        Backing::Kernel
    }

    fn needs_completions(&self) -> bool {
        false
    }

    fn events(&self) -> Events {
        0
    }
}

/// Starts watching a ring that the kernel has just made. False if its requests cannot be seen in time.
pub fn watch(fd: RawFd, parameters: &Parameters) -> bool {
    lifecycle::on_use();
    let insert = || {
        let is_possible =
            seccomp::allows_own_calls() && heap::has_room() && !process::skipped_fork_handlers();
        let ring = is_possible.then(|| Ring::map(fd, parameters)).flatten();
        Ok(ring.is_some_and(|ring| {
            table::insert(fd, Arc::new(RingFile { file: File::new(Arc::default()), ring })).is_ok()
        }))
    };
    guard::run(insert) == Ok(true)
}

/// See [`Ring::pending`]. The outer `None` means that `fd` is no ring that is being watched.
pub fn pending(fd: RawFd, index: u32) -> Option<Option<*mut Request>> {
    guard::run(|| Ok(table::find::<RingFile>(fd)?.ring.pending(index))).ok()
}
