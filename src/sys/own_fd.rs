//! The library's own descriptors, kept out of the program's way.
//!
//! Each is moved to a high number at once, so that the program still gets the lowest free one, and is
//! listed, so that the hooks can hide it from `close` and `close_range`.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use rustix::event::{EventfdFlags, eventfd};
use rustix::process::{Resource, getrlimit};

use super::process::Birth;
use super::{Lock, kernel};

/// What happens to a descriptor in a forked child.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtFork {
    /// It is closed, so that what it holds open ends with the parent.
    Close,
    Keep,
}

static LISTED: Lock<BTreeMap<RawFd, AtFork>> = Lock::new(BTreeMap::new());
static LOWEST: AtomicI32 = AtomicI32::new(RawFd::MAX);

/// The listing of a descriptor that something else closes.
#[derive(Debug)]
pub struct Listing {
    fd: RawFd,
    at_fork: AtFork,
    birth: Birth,
}

/// Where our descriptors begin. The kernel's table grows to the highest in use, and fork copies all of it.
fn floor() -> RawFd {
    let ceiling = getrlimit(Resource::Nofile).current.map_or(4096, |limit| limit.min(4096)) as RawFd;
    ceiling - ceiling / 8
}

/// How many more descriptors optional work may take. Ours stay within an eighth of the limit, and take
/// no more than a quarter of what the program has left.
pub fn spare() -> usize {
    let limit = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
    let lowest_free = eventfd(0, EventfdFlags::CLOEXEC).map_or(limit, |probe| probe.as_raw_fd() as usize);
    let listed = LISTED.lock();
    let above = listed.range(lowest_free.min(RawFd::MAX as usize) as RawFd..).count();
    (limit / 8)
        .saturating_sub(listed.len())
        .min((limit.saturating_sub(lowest_free) / 4).saturating_sub(above))
}

impl Listing {
    /// Moves a descriptor that the caller owns, and updates the caller's record of it.
    pub fn relocate(fd: &mut RawFd, at_fork: AtFork) -> Self {
        let floor = floor();
        if *fd < floor
            && let Ok(high) = rustix::io::fcntl_dupfd_cloexec(kernel::borrow(*fd), floor)
        {
            kernel::close(std::mem::replace(fd, high.into_raw_fd()));
        }
        LISTED.lock().insert(*fd, at_fork);
        LOWEST.fetch_min(*fd, Relaxed);
        Self { fd: *fd, at_fork, birth: Birth::now() }
    }

    /// Whether the descriptor is open in this process.
    pub fn is_here(&self) -> bool {
        self.at_fork == AtFork::Keep || self.birth.is_here()
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        if self.is_here() {
            LISTED.lock().remove(&self.fd);
        }
    }
}

/// A descriptor of ours, closed on drop.
#[derive(Debug)]
pub struct OwnFd(Listing);

impl OwnFd {
    pub fn new(fd: OwnedFd, at_fork: AtFork) -> Self {
        Self(Listing::relocate(&mut fd.into_raw_fd(), at_fork))
    }

    /// Keeps one of the program's files open after the program has closed it.
    pub fn duplicate(fd: RawFd) -> super::Result<Self> {
        let from = |lowest| rustix::io::fcntl_dupfd_cloexec(kernel::borrow(fd), lowest);
        from(floor()).or_else(|_| from(3)).map(|fd| Self::new(fd, AtFork::Close))
    }

    pub fn is_here(&self) -> bool {
        self.0.is_here()
    }
}

impl AsFd for OwnFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        kernel::borrow(self.0.fd)
    }
}

impl AsRawFd for OwnFd {
    fn as_raw_fd(&self) -> RawFd {
        self.0.fd
    }
}

impl Drop for OwnFd {
    fn drop(&mut self) {
        if self.is_here() {
            kernel::close(self.0.fd);
        }
    }
}

/// False for most of the program's descriptors, without taking a lock.
#[inline]
pub fn may_be_own(fd: RawFd) -> bool {
    fd >= LOWEST.load(Relaxed)
}

/// Our descriptors from `first` to `last`, in order.
pub fn within(first: RawFd, last: RawFd) -> Vec<RawFd> {
    LISTED.lock().range(first..=last).map(|(fd, _)| *fd).collect()
}

pub fn close_in_child() {
    LISTED.lock().retain(|fd, at_fork| {
        if *at_fork == AtFork::Close {
            kernel::close(*fd);
        }
        *at_fork == AtFork::Keep
    });
}
