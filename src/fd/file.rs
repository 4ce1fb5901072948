//! What stands behind a descriptor: the state that every kind of file has, and the operations that differ.

use std::any::Any;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};

use libc::pollfd;
use smallvec::SmallVec;

use super::readiness::{Hint, Reported};
use crate::runtime::notify::{Events, READABLE, Source};
use crate::runtime::wait::Turn;
use crate::sys::{Lock, kernel};

/// How a hook must route a call on a descriptor. A hook can read this without entering the library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// The descriptor is not in the table.
    Foreign,
    /// The library is offered every call. Native sockets and epoll sets are of this kind.
    Native,
    /// The kernel may make the call, but it must be announced first. The announcement may change the kind.
    Watched,
    /// The library makes the calls on a file that was watched.
    Managed,
    /// The kernel makes the calls, for good, on a file that was watched.
    Plain,
    /// The library is offered every call, together with its addresses.
    Datagram,
    /// A managed file has left the table, and the kernel is about to close the number. Until then a read or write
    /// must wait, since it would reach the kernel's socket and overtake the bytes of its lane.
    Closing,
}

/// Who knows whether a file is ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    Kernel,
    Library,
    /// An event may come from either, and the library combines them.
    Both,
}

/// A file as the table holds it. Duplicates of a descriptor share one.
pub type Entry = Arc<dyn FileOps>;

pub fn downcast<T: FileOps>(entry: Entry) -> Option<Arc<T>> {
    (entry as Arc<dyn Any + Send + Sync>).downcast().ok()
}

/// What the table, `poll` and `epoll` need from a file. All of it is called inside the guard, and none of it waits.
pub trait FileOps: Any + Send + Sync {
    fn file(&self) -> &File;

    /// The kind that a new descriptor for this file starts with.
    fn kind(&self) -> Kind;

    /// After this changes, the file must call [`File::backing_changed`].
    fn backing(&self) -> Backing;

    /// Whether somebody must reap completions for the file to become ready.
    fn needs_completions(&self) -> bool;

    /// The file's readiness, leaving out what only the kernel knows.
    fn events(&self) -> Events;

    /// The events for which `poll` should ask the kernel, or `None` to leave the descriptor out.
    fn kernel_interest(&self, fd: &pollfd) -> Option<i16> {
        (self.backing() != Backing::Library).then_some(fd.events)
    }

    /// The file's readiness for `poll`. `asked` has the question that the kernel was asked and its answer, if it was.
    fn poll(&self, _fd: &pollfd, asked: Option<&pollfd>, turn: &mut Turn) -> Events {
        if self.needs_completions() {
            turn.needs_completions();
        }
        self.events() | asked.map_or(0, |asked| Events::from(asked.revents as u16))
    }

    /// The readiness of a file with [`Backing::Both`], for `epoll`. An edge-triggered item passes its record.
    fn epoll(&self, _wanted: Events, _hint: Hint, _edge: Option<&mut Reported>) -> Events {
        self.events() | self.file().kernel_events(READABLE)
    }

    /// Whether the file can have [`Backing::Library`]. An epoll set that gets such a file never again waits in the
    /// kernel.
    fn may_leave_kernel(&self) -> bool {
        false
    }

    /// Whether the kernel's file carries the same stream as ours, and the two take turns. The kernel can then
    /// report any event for it, and its backing can change while it is in use.
    fn is_switchable(&self) -> bool {
        false
    }

    /// Whether another process may hold this switchable file because of a fork.
    fn is_shared(&self) -> bool {
        false
    }

    /// Whether two processes have used this switchable file.
    fn is_contested(&self) -> bool {
        false
    }

    /// Whether another process managed this switchable file, and has since put it back in the kernel's epoll sets.
    fn was_handed_back(&self) -> bool {
        false
    }

    /// Starts giving this switchable file back to the kernel for good, since another process needs its events.
    fn return_to_kernel(&self) {}

    /// Notes that `fd` was closed where no hook saw it, and may be another file's by now. [`Self::release`] follows.
    fn lose(&self, _fd: RawFd) {}

    /// Notes that `fd` no longer stands for this file. Unless it was lost, it is still open and in [`File::fds`].
    fn release(&self, _fd: RawFd) {}

    /// Ends the file after its last descriptor in this process has been released.
    fn close(&self) {}
}

/// A file's membership of one epoll set, as the file sees it.
pub trait Registration: Any + Send + Sync {
    /// Moves the item into or out of the kernel's set, to match the file's backing.
    fn follow_backing(self: Arc<Self>);

    /// Records that this process manages a file in the item's set. False if it must not.
    fn take_set_ownership(&self) -> bool;
    /// Drops every reference to the item, and leaves the kernel's set as it is.
    fn forget(self: Arc<Self>);

    /// Whether every thread that waits for the item would hear of an event that only the library knows.
    fn is_managed(&self) -> bool;

    /// Whether the item is a one-shot entry of the kernel's that can report neither data nor room until the program
    /// arms it again, which moves it. Asking may take a while, so the answer can stay false for a time after that is so.
    fn is_spent(&self) -> bool;

    /// False once the program has removed the item from its set.
    fn is_registered(&self) -> bool;

    /// Whether the kernel's set has the item under one of our tokens and the number `fd`.
    fn has_token_at(&self, fd: RawFd) -> bool;
}

/// The state that every kind of file has.
pub struct File {
    /// Tells this file from a later one with the same descriptor number.
    pub serial: u64,
    pub source: Arc<Source>,
    /// The file's descriptors. Each stays open for as long as this lock is held.
    pub fds: Lock<SmallVec<[RawFd; 2]>>,
    pub items: Lock<Vec<Arc<dyn Registration>>>,
    sleepers: Lock<Sleepers>,
}

/// The calls that sleep on a file share one of these. If the program closes a descriptor under them, it gets a
/// duplicate to own, which keeps the file open until the last of the calls ends.
pub(super) type Hold = OnceLock<Box<dyn Send + Sync>>;

#[derive(Default)]
struct Sleepers {
    current: Weak<Hold>,
    /// The file keeps the hold between sleeps, which saves allocating it each time.
    kept: Option<Arc<Hold>>,
    /// The descriptor whose close last looked for sleepers. A call that comes to sleep on it now is too late.
    closed: Option<RawFd>,
}

impl File {
    pub fn new(source: Arc<Source>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self {
            serial: NEXT.fetch_add(1, Relaxed),
            source,
            fds: Lock::default(),
            items: Lock::default(),
            sleepers: Lock::default(),
        }
    }

    /// Runs `work` on one of the file's descriptors, which stays open meanwhile. `None` if it has none left.
    pub fn with_fd<T>(&self, work: impl FnOnce(RawFd) -> T) -> Option<T> {
        self.fds.lock().first().map(|fd| work(*fd))
    }

    /// Asks the kernel which of `wanted` hold now.
    pub fn kernel_events(&self, wanted: Events) -> Events {
        let fd = self.fds.lock().first().copied();
        fd.map_or(0, |fd| Events::from(kernel::events_now(fd, wanted as i16) as u16))
    }

    /// Brings the file's epoll items into line with its new [`FileOps::backing`].
    pub fn backing_changed(&self) {
        let items = self.items.lock().clone();
        for item in items {
            item.follow_backing();
        }
    }

    /// Whether calls sleep on the file, and so would keep it open after a `close`.
    pub fn has_sleepers(&self) -> bool {
        let sleepers = self.sleepers.lock();
        sleepers.current.strong_count() > usize::from(sleepers.kept.is_some())
    }

    /// Gives a hold to a call that is about to sleep on `fd`, and says whether a close of `fd` will still find it.
    pub(super) fn share_hold(&self, fd: RawFd) -> (Arc<Hold>, bool) {
        let mut sleepers = self.sleepers.lock();
        let hold = sleepers.current.upgrade().unwrap_or_else(|| {
            let hold = Arc::default();
            sleepers.current = Arc::downgrade(&hold);
            sleepers.kept = Some(Arc::clone(&hold));
            hold
        });
        (hold, sleepers.closed != Some(fd))
    }

    /// Runs as `fd` is closed. Returns the hold if calls sleep on the file. From now on it ends with the last of them.
    pub(super) fn give_up_hold(&self, fd: RawFd) -> Option<Arc<Hold>> {
        let mut sleepers = self.sleepers.lock();
        sleepers.kept = None;
        sleepers.closed = Some(fd);
        sleepers.current.upgrade()
    }

    pub(super) fn add_fd(&self, fd: RawFd) {
        self.fds.lock().push(fd);
        self.sleepers.lock().closed.take_if(|closed| *closed == fd);
    }
}
