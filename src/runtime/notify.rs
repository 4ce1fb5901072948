//! How a change in a socket reaches the threads and epoll sets that wait for it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8};

use crate::sys::Lock;
use crate::sys::kernel::Bell;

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

/// Wakes one thread. It costs a system call only if the thread really sleeps.
pub struct Waker {
    state: AtomicU8,
    /// `None` when the process is out of descriptors; the thread then naps instead.
    pub(super) bell: Option<Bell>,
}

impl Waker {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self { state: AtomicU8::new(AWAKE), bell: Bell::new().ok() })
    }

    pub(super) fn wake(&self) {
        if self.state.swap(NOTIFIED, SeqCst) == ASLEEP
            && let Some(bell) = &self.bell
        {
            bell.ring();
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
