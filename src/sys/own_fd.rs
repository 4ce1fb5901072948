//! The library's own descriptors, kept out of the program's way.
//!
//! Each is moved to a high number at once, so that the program still gets the lowest free one, and is
//! listed, so that the hooks can hide it from `close` and `close_range`.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64};

use rustix::fs::{Mode, OFlags};
use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{Resource, getrlimit};

pub use super::low_fd::opening_own_fds;
use super::process::ForkGeneration;
use super::{Lock, Result, clock, kernel};

/// What happens to a descriptor in a forked child.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtFork {
    /// The child closes it, so that whatever it holds open ends with the parent.
    Close,
    Keep,
}

/// The C library uses the numbers below this for standard input, output and error.
const FIRST_UNRESERVED: RawFd = 3;

type List = BTreeMap<RawFd, (AtFork, ForkGeneration)>;

/// The library's descriptors. The lock is held while one moves to its high number, so none is ever there unlisted.
static LISTED: Lock<List> = Lock::new(BTreeMap::new());
const SHORTAGE_MILLIS: u64 = 1000;
static SHORT_UNTIL: AtomicU64 = AtomicU64::new(0);
static LOWEST: AtomicI32 = AtomicI32::new(RawFd::MAX);

/// An entry in the list of the library's descriptors. Dropping it removes the entry, but does not close the
/// descriptor.
#[derive(Debug)]
pub struct Listing {
    fd: RawFd,
    at_fork: AtFork,
    generation: ForkGeneration,
}

pub fn limit() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

/// The number at which the library's descriptors begin. It stays under 4096, because the kernel's table grows to the
/// highest number in use, and fork copies all of it.
fn floor() -> RawFd {
    let ceiling = limit().min(4096) as RawFd;
    (ceiling - ceiling / 8).max(FIRST_UNRESERVED)
}

/// The number that the program's next descriptor would get, or `None` if it can open no more.
fn lowest_free() -> Option<RawFd> {
    // Reads and writes on such a descriptor fail as on a closed number.
    opening_own_fds(|| {
        rustix::fs::open(c"/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok().map(|fd| fd.as_raw_fd())
    })
}

/// Records that the program has run out of descriptors. For the next second, optional work opens none, so that the
/// numbers which the library closes are left to the program.
pub fn note_shortage() {
    SHORT_UNTIL.store(clock::coarse_millis() + SHORTAGE_MILLIS, Relaxed);
}

pub fn is_short() -> bool {
    clock::coarse_millis() < SHORT_UNTIL.load(Relaxed)
}

pub fn is_any_free() -> bool {
    lowest_free().is_some()
}

pub fn count() -> usize {
    LISTED.lock().len()
}

/// Whether our descriptors leave fewer than `wanted` numbers free, in a process that uses every number up to `fd`.
pub fn leaves_too_few(fd: RawFd, wanted: usize) -> bool {
    let (limit, listed) = (limit(), LISTED.lock());
    let left = limit.saturating_sub(fd as usize + 1);
    let is_in_the_way = |own: &&RawFd| (**own as usize) < limit;
    left < wanted + listed.len()
        && listed.keys().any(|own| is_in_the_way(&own))
        && left < wanted + listed.range(fd..).map(|(own, _)| own).filter(is_in_the_way).count()
}

/// How many more descriptors optional work may take. Ours stay within an eighth of the limit, and take
/// no more than a quarter of what the program has left.
pub fn spare() -> usize {
    if is_short() {
        return 0;
    }
    let limit = limit();
    let lowest_free = lowest_free().map_or(limit, |fd| fd as usize);
    let listed = LISTED.lock();
    let above = listed.range(lowest_free.min(RawFd::MAX as usize) as RawFd..).count();
    (limit / 8)
        .saturating_sub(listed.len())
        .min((limit.saturating_sub(lowest_free) / 4).saturating_sub(above))
}

impl Listing {
    /// Moves a descriptor to a high number, and updates the caller's record of it.
    ///
    /// # Safety
    /// The caller must own the descriptor, and `fd` must be the only record of its number.
    pub unsafe fn relocate(fd: &mut RawFd, at_fork: AtFork) -> Self {
        let mut listed = LISTED.lock();
        let from =
            |lowest| if *fd < lowest { fcntl_dupfd_cloexec(borrowed!(*fd), lowest).ok() } else { None };
        if let Some(high) = from(floor()).or_else(|| from(FIRST_UNRESERVED)) {
            // SAFETY: the caller's contract.
            unsafe { kernel::close(std::mem::replace(fd, high.into_raw_fd())) };
        }
        Self::enter(&mut listed, *fd, at_fork)
    }

    fn enter(listed: &mut List, fd: RawFd, at_fork: AtFork) -> Self {
        listed.insert(fd, (at_fork, ForkGeneration::now()));
        LOWEST.fetch_min(fd, Relaxed);
        Self { fd, at_fork, generation: ForkGeneration::now() }
    }

    /// Whether the descriptor is open in this process.
    pub fn is_here(&self) -> bool {
        self.at_fork == AtFork::Keep || self.generation.is_here()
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
    /// Takes over a descriptor, which should have been opened inside [`opening_own_fds`], as [`Self::open`] does.
    pub fn new(fd: OwnedFd, at_fork: AtFork) -> Self {
        // SAFETY: the descriptor is ours, and the listing becomes its only record.
        Self(unsafe { Listing::relocate(&mut fd.into_raw_fd(), at_fork) })
    }

    /// Makes a descriptor that a forked child closes.
    pub fn open(make: impl FnOnce() -> Result<OwnedFd>) -> Result<Self> {
        opening_own_fds(|| Ok(Self::new(make()?, AtFork::Close)))
    }

    /// Keeps one of the program's files open after the program has closed it.
    pub fn duplicate(fd: RawFd) -> Result<Self> {
        let from = |lowest| fcntl_dupfd_cloexec(borrowed!(fd), lowest);
        let mut listed = LISTED.lock();
        let copy = from(floor()).or_else(|_| from(FIRST_UNRESERVED))?;
        Ok(Self(Listing::enter(&mut listed, copy.into_raw_fd(), AtFork::Close)))
    }

    pub fn is_here(&self) -> bool {
        self.0.is_here()
    }
}

impl AsFd for OwnFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        borrowed!(self.0.fd)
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
            // SAFETY: the descriptor is ours, and this is its only record.
            unsafe { kernel::close(self.0.fd) };
        }
    }
}

/// A quick test without a lock. It is true for all of the library's descriptors, and false for most of the program's.
#[inline]
pub fn may_be_own(fd: RawFd) -> bool {
    fd >= LOWEST.load(Relaxed)
}

/// Whether `fd` is open, and is not one of ours.
pub fn is_programs(fd: RawFd) -> bool {
    let listed = LISTED.lock();
    !listed.contains_key(&fd) && kernel::is_close_on_exec(fd).is_ok()
}

/// Our descriptors from `first` to `last`, in order.
pub fn within(first: RawFd, last: RawFd) -> Vec<RawFd> {
    LISTED.lock().range(first..=last).map(|(fd, _)| *fd).collect()
}

/// Closes the descriptors that a parent process made and that its children do not keep.
pub fn close_in_child() {
    LISTED.lock().retain(|fd, (at_fork, generation)| {
        let stays = *at_fork == AtFork::Keep || generation.is_here();
        if !stays {
            // SAFETY: the descriptor is ours, and its owner will not close it in this process.
            unsafe { kernel::close(*fd) };
        }
        stays
    });
}
