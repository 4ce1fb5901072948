//! Which descriptor numbers are ours, and which file stands behind each.
//!
//! [`kind`], [`is_tracked`], [`finish_closing`] and [`await_close`] may be called anywhere. Everything else must be
//! called inside the guard.

use std::any::Any;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::time::{Duration, Instant};

pub use super::file::Kind;
use super::file::{Backing, Entry, File, FileOps, downcast};
use super::slot::{self, Slot};
use crate::runtime::notify::ANY;
use crate::runtime::{Outcome, Stop, sleeper};
use crate::sys::own_fd::{self, OwnFd};
use crate::sys::{Errno, Result, clock, kernel};

const CLOSING_LIMIT: Duration = Duration::from_millis(500);
const PAGE_LEN: usize = 256;
/// The table ends at Linux's default ceiling on descriptor numbers.
const PAGE_COUNT: usize = (1 << 20) / PAGE_LEN;

/// Each pointer is null, or leads to `PAGE_LEN` slots that are never freed.
static PAGES: [AtomicPtr<Slot<Entry>>; PAGE_COUNT] =
    [const { AtomicPtr::new(std::ptr::null_mut()) }; PAGE_COUNT];
/// No page from this one on has been made.
static PAGES_USED: AtomicUsize = AtomicUsize::new(0);

/// A borrow of a file from the table. It stays valid if the descriptor is closed, and must not be kept over a sleep.
pub type Ref<T = Entry> = slot::Ref<'static, Entry, T>;

#[inline(always)]
fn slot(fd: RawFd) -> Option<&'static Slot<Entry>> {
    let index = fd as u32 as usize;
    let page = PAGES.get(index / PAGE_LEN)?.load(Acquire);
    // SAFETY: a page that is not null has `PAGE_LEN` slots, and is never freed.
    Some(unsafe { NonNull::new(page)?.add(index % PAGE_LEN).as_ref() })
}

fn make_slot(fd: RawFd) -> Option<&'static Slot<Entry>> {
    let number = fd as u32 as usize / PAGE_LEN;
    let page = PAGES.get(number)?;
    if page.load(Acquire).is_null() {
        let slots: *mut [Slot<Entry>] = Box::into_raw((0..PAGE_LEN).map(|_| Slot::new()).collect());
        PAGES_USED.fetch_max(number + 1, Release);
        if page.compare_exchange(std::ptr::null_mut(), slots.cast(), AcqRel, Acquire).is_err() {
            // SAFETY: another thread's page was stored first, so nobody else has seen this one.
            drop(unsafe { Box::from_raw(slots) });
        }
    }
    slot(fd)
}

/// Says how to route a call. For a descriptor that is not ours, this is the whole cost of a hook.
#[inline(always)]
pub fn kind(fd: RawFd) -> Kind {
    // SAFETY: a tag is 0, which is `Kind::Foreign`, or was made from a `Kind` in this file.
    unsafe { std::mem::transmute::<u8, Kind>(slot(fd).map_or(0, Slot::tag)) }
}

/// Whether the descriptor is a socket or an epoll set that we know.
#[inline(always)]
pub fn is_tracked(fd: RawFd) -> bool {
    kind(fd) != Kind::Foreign
}

/// Changes the kind of `fd`, if the number still stands for `file`.
pub fn set_kind(fd: RawFd, file: &File, kind: Kind) {
    if let Some(slot) = slot(fd).filter(|slot| slot.tag() != kind as u8) {
        slot.retag(kind as u8, |entry| entry.file().serial == file.serial);
    }
}

/// Borrows the file behind `fd`, without taking a lock.
#[inline(always)]
pub fn lookup(fd: RawFd) -> Option<Ref> {
    slot(fd)?.read()
}

/// Narrows a borrow to the file's own type. A call on a file of another type is the kernel's.
#[inline(always)]
pub fn narrow<T: FileOps>(entry: Ref) -> Outcome<Ref<T>> {
    entry.narrow(|entry| (&**entry as &dyn Any).downcast_ref()).ok_or(Stop::Pass)
}

/// Borrows the file behind `fd`, if it is a `T`.
#[inline(always)]
pub fn find<T: FileOps>(fd: RawFd) -> Outcome<Ref<T>> {
    narrow(lookup(fd).ok_or(Stop::Pass)?)
}

/// Returns the file behind `fd`, for a caller that will keep it.
pub fn get(fd: RawFd) -> Option<Entry> {
    lookup(fd).as_deref().cloned()
}

/// Lists our descriptors from `first` to `last`.
pub fn within(first: RawFd, last: RawFd) -> impl Iterator<Item = RawFd> {
    let pages = (0..PAGES_USED.load(Acquire)).filter(|number| !PAGES[*number].load(Acquire).is_null());
    let fds = pages.flat_map(|number| (number * PAGE_LEN) as RawFd..((number + 1) * PAGE_LEN) as RawFd);
    fds.filter(move |fd| (first..=last).contains(fd) && is_tracked(*fd))
}

/// Lists every descriptor whose file is a `T`.
pub fn all<T: FileOps>() -> impl Iterator<Item = (RawFd, Arc<T>)> {
    within(0, RawFd::MAX).filter_map(|fd| Some((fd, downcast(get(fd)?)?)))
}

/// Makes `fd` one of the file's descriptors.
pub fn insert(fd: RawFd, entry: Entry) -> Result<()> {
    let slot = make_slot(fd).ok_or(Errno::MFILE)?;
    // The number's last file may have been closed in a way that no hook sees.
    remove_closed(fd);
    entry.file().add_fd(fd);
    let kind = entry.kind();
    slot.replace(Some(entry), kind as u8);
    Ok(())
}

/// Enters a new descriptor, and hands it to the program.
pub fn adopt(fd: OwnedFd, entry: Entry) -> Result<RawFd> {
    insert(fd.as_raw_fd(), entry).map(|()| kernel::release(fd))
}

/// Forgets a descriptor that was closed where no hook saw it. Its number may be another file's by now.
pub fn remove_closed(fd: RawFd) {
    if let Some(entry) = get(fd) {
        entry.lose(fd);
        remove(fd);
    }
    finish_closing(fd);
}

/// Forgets a descriptor that the program is about to close. As in the kernel, calls that sleep on it go on.
/// [`finish_closing`] should follow once the kernel has closed it.
pub fn close(fd: RawFd) {
    if let Some(entry) = get(fd) {
        keep_open_for_sleepers(fd, &entry);
        let is_managed = entry.is_switchable() && entry.backing() != Backing::Kernel;
        remove_as(fd, if is_managed { Kind::Closing } else { Kind::Foreign });
    }
}

/// The kernel has closed a descriptor that [`close`] was told of.
#[inline]
pub fn finish_closing(fd: RawFd) {
    if let Some(slot) = slot(fd).filter(|slot| slot.tag() == Kind::Closing as u8) {
        slot.clear_tag(Kind::Closing as u8);
    }
}

/// Waits while `fd` is [`Kind::Closing`]. The wait has a limit, since the thread that closes may be this very one,
/// interrupted by a signal, or may never come back.
#[cold]
pub fn await_close(fd: RawFd) {
    let start = Instant::now();
    while kind(fd) == Kind::Closing && start.elapsed() < CLOSING_LIMIT {
        clock::nap(Duration::from_micros(20));
    }
    finish_closing(fd);
}

fn remove(fd: RawFd) {
    remove_as(fd, Kind::Foreign);
}

/// Forgets a descriptor, and closes its file if it was the last. Every way of losing a descriptor ends here.
fn remove_as(fd: RawFd, kind: Kind) {
    let Some(entry) = slot(fd).and_then(|slot| slot.replace(None, kind as u8)) else { return };
    entry.release(fd);
    let file = entry.file();
    let mut fds = file.fds.lock();
    fds.retain(|other| *other != fd);
    let is_last = fds.is_empty();
    drop(fds);
    if is_last {
        let items = std::mem::take(&mut *file.items.lock());
        for item in items {
            item.forget();
        }
        entry.close();
        file.source.notify(ANY);
    }
}

/// A duplicate that keeps a closed file open for the calls that sleep on it. The table lists it like the program's.
struct KeptFd(OwnFd);

impl Drop for KeptFd {
    fn drop(&mut self) {
        if self.0.is_here() {
            remove(self.0.as_raw_fd());
        }
    }
}

fn keep_open_for_sleepers(fd: RawFd, entry: &Entry) {
    // This thread is not asleep, though it may have jumped out of a sleep on the file.
    sleeper::release_held();
    if let Some(hold) = entry.file().give_up_hold(fd).filter(|hold| hold.get().is_none())
        && let Ok(duplicate) = OwnFd::duplicate(fd)
    {
        let number = duplicate.as_raw_fd();
        if hold.set(Box::new(KeptFd(duplicate))).is_ok() {
            let _ = insert(number, entry.clone());
        }
        // The calls sleep on the old number, which may soon be another file's.
        entry.file().source.notify(ANY);
    }
}

/// Lists the duplicates that keep closed files open for sleeping calls.
pub(super) fn kept() -> impl Iterator<Item = RawFd> {
    own_fd::within(0, RawFd::MAX).into_iter().filter(|fd| is_tracked(*fd))
}

/// Forgets the files that only the parent's sleeping threads kept open.
pub fn after_fork_in_child() {
    kept().for_each(remove);
}
