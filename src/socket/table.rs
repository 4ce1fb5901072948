//! Which descriptor numbers are ours, and what stands behind each.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

use super::anchored::{Anchor, Phase};
use super::datagram::Datagram;
use super::epoll::{Epoll, Item};
use super::handle::{Pin, PinSlot};
use super::{Mode, Socket};
use crate::runtime::notify::{ANY, Events, Source};
use crate::runtime::{Outcome, Stop};
use crate::sys::{Errno, Lock, Result, kernel};

const PAGE: usize = 1024;
/// With `PAGE`, Linux's default ceiling on descriptor numbers.
const PAGES: usize = 1024;

/// What a hook can tell of a descriptor without the guard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// Not ours.
    Foreign,
    /// A native socket, or an epoll set.
    Native,
    /// An anchored socket in any phase. A call must go through `anchored::visit`, which may refine this.
    Watched,
    /// An anchored socket that this process has a lane for, or had.
    Managed,
    /// An anchored socket that is the kernel's for good.
    Plain,
    Datagram,
}

#[derive(Default)]
struct Slot {
    kind: AtomicU8,
    entry: Lock<Option<Entry>>,
}

type Page = OnceLock<Box<[Slot]>>;

/// Made on first use, so that it adds nothing to the library's size.
static TABLE: OnceLock<Box<[Page]>> = OnceLock::new();

/// Who knows whether a descriptor is ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Backing {
    Kernel,
    Library,
    Both,
}

/// What sockets and epoll sets have in common. Like a kernel file, it is shared by duplicates.
pub(super) struct File {
    /// Tells this file from a later one with the same descriptor number.
    pub serial: u64,
    pub source: Arc<Source>,
    /// Its descriptors. Each stays open for as long as this lock is held.
    pub fds: Lock<SmallVec<[RawFd; 2]>>,
    /// Its places in epoll sets.
    pub items: Lock<Vec<Arc<Item>>>,
    pub pin: Lock<PinSlot>,
}

impl File {
    pub fn new(source: Arc<Source>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self {
            serial: NEXT.fetch_add(1, Relaxed),
            source,
            fds: Lock::default(),
            items: Lock::default(),
            pin: Lock::default(),
        }
    }

    pub fn backing_changed(&self) {
        let items = self.items.lock().clone();
        items.iter().for_each(Item::follow_backing);
    }
}

#[derive(Clone)]
pub(super) enum Entry {
    Socket(Arc<Socket>),
    Anchor(Arc<Anchor>),
    Datagram(Arc<Datagram>),
    Epoll(Arc<Epoll>),
}

impl Entry {
    pub fn file(&self) -> &File {
        match self {
            Self::Socket(socket) => &socket.file,
            Self::Anchor(anchor) => &anchor.file,
            Self::Datagram(socket) => &socket.file,
            Self::Epoll(set) => &set.file,
        }
    }

    pub fn backing(&self) -> Backing {
        match self {
            Self::Socket(socket) => socket.backing(),
            Self::Datagram(socket) => socket.backing(),
            Self::Anchor(anchor) if anchor.phase() != Phase::Managed => Backing::Kernel,
            Self::Anchor(_) | Self::Epoll(_) => Backing::Both,
        }
    }

    /// Readiness, without the kernel's part. A lane's cannot be told apart from that.
    pub fn events(&self) -> Events {
        match self {
            Self::Socket(socket) => socket.events(),
            Self::Datagram(socket) if socket.backing() == Backing::Both => socket.events(),
            Self::Anchor(_) | Self::Datagram(_) => 0,
            Self::Epoll(set) => set.events(),
        }
    }

    /// Whether its readiness may depend on completions.
    pub fn needs_completions(&self) -> bool {
        match self {
            Self::Socket(socket) => socket.mode() == Mode::Connected,
            Self::Anchor(anchor) => anchor.phase() == Phase::Managed,
            Self::Datagram(socket) => socket.backing() == Backing::Both,
            Self::Epoll(_) => true,
        }
    }
}

#[inline]
fn slot(fd: RawFd) -> Option<&'static Slot> {
    let index = usize::try_from(fd).ok()?;
    TABLE.get()?.get(index / PAGE)?.get()?.get(index % PAGE)
}

/// The whole cost of a hook for a descriptor that is not ours. It needs no guard.
#[inline]
pub fn kind(fd: RawFd) -> Kind {
    match slot(fd).map_or(0, |slot| slot.kind.load(Acquire)) {
        0 => Kind::Foreign,
        1 => Kind::Native,
        2 => Kind::Watched,
        3 => Kind::Managed,
        4 => Kind::Plain,
        _ => Kind::Datagram,
    }
}

/// Whether the descriptor is a socket or an epoll set that we know.
#[inline]
pub fn is_tracked(fd: RawFd) -> bool {
    kind(fd) != Kind::Foreign
}

#[inline]
pub(super) fn get(fd: RawFd) -> Option<Entry> {
    slot(fd).filter(|slot| slot.kind.load(Acquire) != 0)?.entry.lock().clone()
}

/// Sets the kind of `fd`, if it is still this anchor's.
pub(super) fn follow_phase(fd: RawFd, anchor: &Anchor, phase: Phase) {
    let kind = [Kind::Watched, Kind::Managed, Kind::Plain][phase as usize] as u8;
    if let Some(slot) = slot(fd).filter(|slot| slot.kind.load(Relaxed) != kind)
        && let Some(Entry::Anchor(own)) = &*slot.entry.lock()
        && std::ptr::eq(&**own, anchor)
    {
        slot.kind.store(kind, Release);
    }
}

/// Every descriptor that is an anchored socket.
pub(super) fn anchors() -> impl Iterator<Item = (RawFd, Arc<Anchor>)> {
    within(0, RawFd::MAX).filter_map(|fd| match get(fd)? {
        Entry::Anchor(anchor) => Some((fd, anchor)),
        _ => None,
    })
}

#[inline]
pub(super) fn socket(fd: RawFd) -> Outcome<Arc<Socket>> {
    match get(fd) {
        Some(Entry::Socket(socket)) => Ok(socket),
        _ => Err(Stop::Pass),
    }
}

/// Makes `fd` one of the entry's descriptors.
pub(super) fn insert(fd: RawFd, entry: Entry) -> Result<()> {
    let pages = TABLE.get_or_init(|| (0..PAGES).map(|_| Page::new()).collect());
    let page = pages.get(fd as usize / PAGE).ok_or(Errno::MFILE)?;
    let slot = &page.get_or_init(|| (0..PAGE).map(|_| Slot::default()).collect())[fd as usize % PAGE];
    // The number may have been closed in a way that no hook sees.
    remove_closed(fd);
    let kind = match entry {
        Entry::Anchor(_) => Kind::Watched,
        Entry::Datagram(_) => Kind::Datagram,
        Entry::Socket(_) | Entry::Epoll(_) => Kind::Native,
    };
    entry.file().fds.lock().push(fd);
    *slot.entry.lock() = Some(entry);
    slot.kind.store(kind as u8, Release);
    Ok(())
}

/// Enters a new descriptor, and hands it to the program.
pub(super) fn adopt(fd: OwnedFd, entry: Entry) -> Result<RawFd> {
    insert(fd.as_raw_fd(), entry).map(|()| kernel::release(fd))
}

/// Forgets a descriptor that has been closed out of our sight. Its number may be another file's by now.
pub(super) fn remove_closed(fd: RawFd) {
    if let Some(Entry::Anchor(anchor)) = get(fd) {
        anchor.lose(fd);
    }
    remove(fd);
}

/// Forgets a descriptor that the program is about to close. Calls that sleep on it go on.
pub(super) fn close(fd: RawFd) {
    get(fd).into_iter().for_each(|entry| Pin::keep_open(fd, entry));
    remove(fd);
}

/// Forgets a descriptor that is about to be closed, and closes its file if it was the last.
pub(super) fn remove(fd: RawFd) {
    let Some(slot) = slot(fd) else { return };
    let Some(entry) = slot.entry.lock().take() else { return };
    slot.kind.store(Kind::Foreign as u8, Release);
    match &entry {
        Entry::Anchor(anchor) => anchor.release(fd),
        Entry::Socket(socket) if socket.file.fds.lock().len() == 1 => socket.tally(fd),
        _ => {}
    }
    let file = entry.file();
    let mut fds = file.fds.lock();
    fds.retain(|other| *other != fd);
    let is_last = fds.is_empty();
    drop(fds);
    if is_last {
        let items = std::mem::take(&mut *file.items.lock());
        items.iter().for_each(Item::forget);
        match &entry {
            Entry::Socket(socket) => socket.close(),
            Entry::Anchor(_) => {}
            Entry::Datagram(socket) => socket.close(),
            Entry::Epoll(set) => set.close(),
        }
        file.source.notify(ANY);
    }
}

/// The descriptors from `first` to `last` that are ours.
pub(super) fn within(first: RawFd, last: RawFd) -> impl Iterator<Item = RawFd> {
    let pages = TABLE.get().into_iter().flatten().enumerate().filter(|(_, page)| page.get().is_some());
    let fds = pages.flat_map(|(number, _)| (number * PAGE) as RawFd..((number + 1) * PAGE) as RawFd);
    fds.filter(move |fd| (first..=last).contains(fd) && is_tracked(*fd))
}
