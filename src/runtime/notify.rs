//! How a change in a socket reaches the threads and epoll sets that wait for it.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, Weak};

use crate::sys::kernel::Bell;
use crate::sys::process::PerProcess;
use crate::sys::{Lock, own_fd};

/// Readiness bits. `poll` and `epoll` give them the same values.
pub type Events = u32;

pub const READABLE: Events = (libc::EPOLLIN | libc::EPOLLRDNORM) as Events;
pub const WRITABLE: Events = (libc::EPOLLOUT | libc::EPOLLWRNORM) as Events;
pub const READ_ENDED: Events = libc::EPOLLRDHUP as Events;
pub const HUNG_UP: Events = libc::EPOLLHUP as Events;
pub const ERROR: Events = libc::EPOLLERR as Events;
pub const URGENT: Events = libc::EPOLLPRI as Events;
/// A lane's notes have changed, or been delivered. It wakes our own waits, and is no edge for a program.
pub const NOTED: Events = 1 << 20;
pub const ANY: Events = READABLE | WRITABLE | READ_ENDED | HUNG_UP | ERROR;

pub trait Watcher: Send + Sync {
    /// Some of `events` may have become true. The caller holds locks, so this only takes note.
    fn notify(self: Arc<Self>, events: Events);
}

/// The watchers of one socket or epoll set. Subscribe first, then look, and no change is missed.
#[derive(Default)]
pub struct Source {
    watchers: Lock<Vec<Arc<dyn Watcher>>>,
    is_watched: AtomicBool,
}

impl Source {
    pub fn subscribe(&self, watcher: Arc<dyn Watcher>) {
        let mut watchers = self.watchers.lock();
        watchers.push(watcher);
        self.is_watched.store(true, SeqCst);
    }

    pub fn unsubscribe<W: Watcher>(&self, watcher: &Arc<W>) {
        let mut watchers = self.watchers.lock();
        watchers.retain(|other| !std::ptr::addr_eq(Arc::as_ptr(other), Arc::as_ptr(watcher)));
        self.is_watched.store(!watchers.is_empty(), SeqCst);
    }

    pub fn clear(&self) {
        let mut watchers = self.watchers.lock();
        watchers.clear();
        self.is_watched.store(false, SeqCst);
    }

    #[inline]
    pub fn notify(&self, events: Events) {
        if self.is_watched.load(SeqCst) {
            self.watchers.lock().iter().for_each(|watcher| watcher.clone().notify(events));
        }
    }
}

const AWAKE: u8 = 0;
const NOTIFIED: u8 = 1;
const ASLEEP: u8 = 2;

/// So many threads get a wake-up descriptor even when the process has few to spare, unless it has run out.
const BELLS_IN_ANY_CASE: usize = 2;

/// The wakers that have had a descriptor.
static WAKERS: PerProcess<Lock<Vec<Weak<Waker>>>> = PerProcess::new();

/// Wakes one thread. It costs a system call only if the thread really sleeps.
#[derive(Default)]
pub struct Waker {
    state: AtomicU8,
    bell: Lock<BellSlot>,
}

#[derive(Default)]
struct BellSlot {
    /// `None` when the process is short of descriptors; the thread then naps instead.
    bell: Option<Bell>,
    /// The thread is polling the descriptor, or about to, so only it may close that.
    is_polled: bool,
    is_recalled: bool,
}

fn for_each_waker(mut visit: impl FnMut(&Waker)) {
    WAKERS.get().lock().iter().filter_map(Weak::upgrade).for_each(|waker| visit(&waker));
}

/// Closes every thread's wake-up descriptor. Threads that sleep on theirs are woken, and close it themselves.
pub fn recall_bells() {
    for_each_waker(|waker| {
        let mut slot = waker.bell.lock();
        slot.is_recalled = slot.is_polled;
        match &slot.bell {
            Some(bell) if slot.is_polled => bell.ring(),
            _ => slot.bell = None,
        }
    });
}

pub fn has_recalled_bells() -> bool {
    let mut has_any = false;
    for_each_waker(|waker| has_any |= waker.bell.lock().is_recalled);
    has_any
}

impl Waker {
    /// The descriptor for the thread to sleep on until [`Self::end_poll`], if one can be had.
    pub(super) fn begin_poll(self: &Arc<Self>) -> Option<RawFd> {
        let lend = || {
            let mut slot = self.bell.lock();
            let fd = slot.bell.as_ref().filter(|bell| bell.0.is_here())?.0.as_raw_fd();
            slot.is_polled = true;
            Some(fd)
        };
        lend().or_else(|| {
            let mut wakers = WAKERS.get().lock();
            wakers.retain(|waker| waker.upgrade().is_some_and(|waker| waker.bell.lock().bell.is_some()));
            let is_owed = wakers.len() < BELLS_IN_ANY_CASE && !own_fd::is_short();
            let bell = (is_owed || own_fd::spare() > 0).then(Bell::new)?.ok()?;
            *self.bell.lock() = BellSlot { bell: Some(bell), ..BellSlot::default() };
            wakers.push(Arc::downgrade(self));
            lend()
        })
    }

    pub(super) fn end_poll(&self, has_rung: bool) {
        let mut slot = self.bell.lock();
        if slot.is_recalled {
            *slot = BellSlot::default();
        }
        slot.is_polled = false;
        if let (Some(bell), true) = (&slot.bell, has_rung) {
            bell.silence();
        }
    }

    pub(super) fn ring(&self) {
        if let Some(bell) = &self.bell.lock().bell {
            bell.ring();
        }
    }

    pub(super) fn wake(&self) {
        if self.state.swap(NOTIFIED, SeqCst) == ASLEEP {
            self.ring();
        }
    }

    pub(super) fn reset(&self) {
        self.state.store(AWAKE, SeqCst);
    }

    /// False if the thread has been woken since `reset`.
    pub(super) fn fall_asleep(&self) -> bool {
        self.state.compare_exchange(AWAKE, ASLEEP, SeqCst, SeqCst).is_ok()
    }
}

impl Watcher for Waker {
    fn notify(self: Arc<Self>, _: Events) {
        self.wake();
    }
}
