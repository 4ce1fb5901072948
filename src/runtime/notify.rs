//! How a change in a socket reaches the threads and epoll sets that wait for it.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, Weak};

use crate::sys::event_fd::EventFd;
use crate::sys::futex::Futex;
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
/// Something has changed that only the library's own waits care about, such as a lane's control state. Programs never
/// see this event.
pub const STATE_CHANGED: Events = 1 << 20;
pub const ANY: Events = READABLE | WRITABLE | READ_ENDED | HUNG_UP | ERROR;

pub trait Watcher: Send + Sync {
    /// Some of `events` may have become true. The caller holds locks, so this only takes note.
    fn notify(self: Arc<Self>, events: Events);
}

/// The watchers of one socket or epoll set. A watcher that subscribes before it looks misses no change.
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
    pub fn is_watched(&self) -> bool {
        self.is_watched.load(SeqCst)
    }

    #[inline]
    pub fn notify(&self, events: Events) {
        if self.is_watched() {
            for watcher in self.watchers.lock().iter() {
                watcher.clone().notify(events);
            }
        }
    }
}

const AWAKE: u8 = 0;
const NOTIFIED: u8 = 1;
const ASLEEP: u8 = 2;

/// This many threads get a wake-up descriptor even when the process has few to spare, unless it has run out.
const WAKE_FDS_IN_ANY_CASE: usize = 2;

/// The wakers that have had a descriptor.
static WAKERS: PerProcess<Lock<Vec<Weak<Waker>>>> = PerProcess::new();

/// Wakes one thread. It costs a system call only if the thread really sleeps.
#[derive(Default)]
pub struct Waker {
    state: AtomicU8,
    wake_fd: Lock<WakeFd>,
}

#[derive(Default)]
struct WakeFd {
    /// This is `None` when the process is short of descriptors. The thread then sleeps only briefly at a time.
    eventfd: Option<EventFd>,
    /// The thread is polling the descriptor, or about to, so only it may close that.
    is_polled: bool,
    /// The thread must close the descriptor when it wakes.
    must_close: bool,
    /// The thread is sleeping on this instead, or about to.
    futex: Option<Futex>,
}

fn for_each_waker(mut work: impl FnMut(&Waker)) {
    WAKERS.get().lock().iter().filter_map(Weak::upgrade).for_each(|waker| work(&waker));
}

/// Closes every thread's wake-up descriptor. Threads that sleep on theirs are woken, and close it themselves.
pub fn close_wake_fds() {
    for_each_waker(|waker| {
        let mut slot = waker.wake_fd.lock();
        slot.must_close = slot.is_polled;
        match &slot.eventfd {
            Some(eventfd) if slot.is_polled => {
                slot.futex.as_ref().map_or_else(|| eventfd.signal(), Futex::signal)
            }
            _ => slot.eventfd = None,
        }
    });
}

/// Ends the sleeps on futexes, which are not cancellation points.
pub fn wake_futex_sleepers() {
    for_each_waker(Waker::signal_futex);
}

/// Whether a thread has still to close its wake-up descriptor.
pub fn is_closing_wake_fds() -> bool {
    let mut has_any = false;
    for_each_waker(|waker| has_any |= waker.wake_fd.lock().must_close);
    has_any
}

impl Waker {
    /// Returns the descriptor for the thread to sleep on until [`Self::end_poll`], if one can be had.
    pub(super) fn begin_poll(self: &Arc<Self>) -> Option<RawFd> {
        let lend = || {
            let mut slot = self.wake_fd.lock();
            let fd = slot.eventfd.as_ref().filter(|eventfd| eventfd.0.is_here())?.0.as_raw_fd();
            slot.is_polled = true;
            Some(fd)
        };
        lend().or_else(|| {
            let mut wakers = WAKERS.get().lock();
            wakers
                .retain(|waker| waker.upgrade().is_some_and(|waker| waker.wake_fd.lock().eventfd.is_some()));
            let is_owed = wakers.len() < WAKE_FDS_IN_ANY_CASE && !own_fd::is_short();
            let eventfd = (is_owed || own_fd::spare() > 0).then(EventFd::new)?.ok()?;
            *self.wake_fd.lock() = WakeFd { eventfd: Some(eventfd), ..WakeFd::default() };
            wakers.push(Arc::downgrade(self));
            lend()
        })
    }

    pub(super) fn end_poll(&self, was_signalled: bool) {
        let mut slot = self.wake_fd.lock();
        if slot.must_close {
            *slot = WakeFd::default();
        }
        slot.is_polled = false;
        slot.futex = None;
        if let (Some(eventfd), true) = (&slot.eventfd, was_signalled) {
            eventfd.drain();
        }
    }

    /// Until [`Self::end_poll`], the thread is woken through this futex.
    pub(super) fn use_futex(&self, futex: Futex) {
        self.wake_fd.lock().futex = Some(futex);
    }

    pub(super) fn signal_futex(&self) {
        if let Some(futex) = &self.wake_fd.lock().futex {
            futex.signal();
        }
    }

    /// Ends the thread's sleep or its next one, whatever state the thread is in.
    pub(super) fn signal(&self) {
        match &*self.wake_fd.lock() {
            WakeFd { futex: Some(futex), .. } => futex.signal(),
            WakeFd { eventfd: Some(eventfd), .. } => eventfd.signal(),
            _ => {}
        }
    }

    pub(super) fn wake(&self) {
        if self.state.swap(NOTIFIED, SeqCst) == ASLEEP {
            self.signal();
        }
    }

    pub(super) fn reset(&self) {
        self.state.store(AWAKE, SeqCst);
    }

    /// Notes that the thread is about to sleep. Returns false if it has been woken since `reset`.
    pub(super) fn fall_asleep(&self) -> bool {
        self.state.compare_exchange(AWAKE, ASLEEP, SeqCst, SeqCst).is_ok()
    }
}

impl Watcher for Waker {
    fn notify(self: Arc<Self>, _: Events) {
        self.wake();
    }
}
