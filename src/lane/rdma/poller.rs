//! The epoll set in which the progress thread watches the TCP sockets of every group and handshake.

use std::os::fd::{AsFd, AsRawFd, RawFd};

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_MOD, epoll_event};
use rustix::event::epoll;

use crate::cm::event_loop::{Key, Owner};
use crate::sys::own_fd::OwnFd;
use crate::sys::own_tcp::OwnTcp;
use crate::sys::process::PerProcess;
use crate::sys::{Errno, Lock, Result, kernel};

/// The key under which the manager does the work that belongs to no socket. No other key has this value.
pub const CHORES: Key = Owner::Lane as Key;

static SET: PerProcess<Lock<Option<OwnFd>>> = PerProcess::new();

/// Returns true if the set was not open before.
pub fn open() -> Result<bool> {
    let mut set = SET.get().lock();
    let is_new = set.is_none();
    if is_new {
        *set = Some(OwnFd::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?);
    }
    Ok(is_new)
}

pub fn close() {
    SET.get().lock().take();
}

pub fn fd() -> Option<RawFd> {
    SET.existing()?.lock().as_ref().map(OwnFd::as_raw_fd)
}

/// Has [`ready`] give `key` after each change in the socket, until that is closed.
pub fn watch(socket: &OwnTcp, key: Key) -> Result<()> {
    let set = SET.get().lock();
    let (set, fd) = (set.as_ref().ok_or(Errno::MFILE)?.as_raw_fd(), socket.as_fd().as_raw_fd());
    let control = |operation| {
        kernel::epoll_ctl(set, operation, fd, (libc::EPOLLIN | libc::EPOLLOUT | libc::EPOLLET) as u32, key)
    };
    control(EPOLL_CTL_ADD)
        .or_else(|errno| if errno == Errno::EXIST { control(EPOLL_CTL_MOD) } else { Err(errno) })
}

/// The keys of some of the sockets that have changed.
pub fn ready() -> Vec<Key> {
    let mut events = [epoll_event { events: 0, u64: 0 }; 64];
    let count = fd().and_then(|set| kernel::epoll_now(set, &mut events).ok()).unwrap_or(0);
    events[..count].iter().map(|event| event.u64).collect()
}
