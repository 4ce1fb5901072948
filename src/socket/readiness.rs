//! What sockets need before the program polls them or adds them to an epoll set. `fd` does the rest.

use std::os::fd::RawFd;
use std::time::Duration;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, pollfd, sigset_t};

use super::anchored::{self, kernel_call};
use super::lifecycle;
use super::native::fork_scheme;
use crate::fd::table::{self, Kind};
use crate::fd::{self, epoll};
use crate::runtime::notify::Events;
use crate::runtime::{Outcome, Stop, guard};
use crate::status::Reason;
use crate::sys::heap;

pub fn poll(fds: &mut [pollfd], timeout: Option<Duration>, mask: Option<&sigset_t>) -> Outcome<usize> {
    fork_scheme::before_wait(fds.iter().map(|fd| fd.fd));
    fd::poll::poll(fds, timeout, mask)
}

pub fn epoll_create(flags: i32) -> Outcome<RawFd> {
    lifecycle::on_use();
    epoll::create(flags, anchored::is_enabled())
}

/// Makes a set that the kernel's `poll` and `epoll` can watch.
pub fn repoll_create(flags: i32) -> Outcome<RawFd> {
    lifecycle::on_use();
    epoll::create_exposed(flags)
}

pub fn epoll_control(set: RawFd, operation: i32, fd: RawFd, events: Events, data: u64) -> Outcome<()> {
    if set == fd || !matches!(operation, EPOLL_CTL_ADD | EPOLL_CTL_MOD | EPOLL_CTL_DEL) {
        return Err(Stop::Pass);
    }
    if operation == EPOLL_CTL_ADD && !heap::has_room() {
        // A socket that stays on TCP needs no item, and so no memory.
        anchored::fall_back::socket(fd, Reason::OutOfMemory);
        if matches!(table::kind(fd), Kind::Watched | Kind::Managed | Kind::Plain) {
            return Err(Stop::Pass);
        }
    }
    // Removing a socket does not count as using it, unless that changes the set of a parent that may have its lane.
    let is_inherited = || guard::run(|| Ok(epoll::is_inherited(set))) == Ok(true);
    if operation != EPOLL_CTL_DEL || (table::kind(fd) == Kind::Watched && is_inherited()) {
        kernel_call::note_use(fd);
        fork_scheme::before_wait([fd].into_iter());
    }
    epoll::control(set, operation, fd, (events, data), anchored::is_enabled)
}

/// Announces an `epoll_wait` in the kernel. Returns `None` if the library must carry out the wait.
#[inline]
pub fn begin_epoll_wait(set: RawFd) -> Option<epoll::KernelCall> {
    epoll::KernelCall::begin(set, kernel_call::note_use)
}
