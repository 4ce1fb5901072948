//! Lets an event loop that sleeps in an epoll set of its own reap completions, with no other thread in between.
//!
//! A lookout is an epoll set of the back ends' wake-up descriptors. The loop watches it edge-triggered, and calls
//! [`Lookout::arm`] after each edge. Unlike a leader it may be kept from that for any time, so nobody relies on it.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use libc::{EPOLL_CTL_ADD, EPOLLIN, POLLIN};
use rustix::event::epoll;

use super::notify::{Events, Watcher};
use super::progress::{self, PollSet};
use crate::sys::own_fd::OwnFd;
use crate::sys::{Result, kernel};

/// One `arm` in this many makes sure that no wake-up is left over.
const CHECK_EVERY: u32 = 16;
/// A peer may keep a descriptor readable for ever, so one `arm` goes round no more often than this.
const MOST_ROUNDS: u32 = 16;

struct Changes {
    has_any: AtomicBool,
    tell: Box<dyn Fn() + Send + Sync>,
}

impl Watcher for Changes {
    fn notify(self: Arc<Self>, _: Events) {
        self.has_any.store(true, SeqCst);
        (self.tell)();
    }
}

/// All its methods are called inside the guard.
pub struct Lookout {
    set: OwnFd,
    wake_fds: PollSet,
    changes: Arc<Changes>,
    calls: u32,
}

impl Lookout {
    /// `tell` says that `arm` is due, though the set has had no edge. It is called with locks held.
    pub fn new(tell: impl Fn() + Send + Sync + 'static) -> Result<Self> {
        let set = OwnFd::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))?;
        let changes = Arc::new(Changes { has_any: AtomicBool::new(true), tell: Box::new(tell) });
        progress::lookouts().subscribe(changes.clone());
        Ok(Self { set, wake_fds: PollSet::new(), changes, calls: 0 })
    }

    pub fn fd(&self) -> RawFd {
        self.set.as_raw_fd()
    }

    /// Reaps completions, and has the next one give the set an edge. Returns false if it must be called again even so.
    pub fn arm(&mut self) -> bool {
        self.calls = self.calls.wrapping_add(1);
        // A lone descriptor for shared memory must be the one that is readable, and one read usually empties it.
        let is_simple =
            self.wake_fds.len() == 1 && !progress::has_rdma() && !self.calls.is_multiple_of(CHECK_EVERY);
        if let [only] = &mut self.wake_fds[..] {
            only.revents = POLLIN;
        }
        for _ in 0..MOST_ROUNDS {
            let has_changed = self.changes.has_any.swap(false, SeqCst);
            self.wake_fds = progress::arm_for_lookout(&self.wake_fds);
            // The kernel has taken out those that were closed, and refuses those that it has already.
            for wake_fd in self.wake_fds.iter().filter(|_| has_changed) {
                let _ = kernel::epoll_ctl(self.fd(), EPOLL_CTL_ADD, wake_fd.fd, EPOLLIN as u32, 0);
            }
            if (is_simple && !has_changed) || kernel::poll_now(&mut self.wake_fds).unwrap_or(0) == 0 {
                return true;
            }
        }
        false
    }

    /// Ends it. Dropping it alone would leave peers waking this process when nobody sleeps.
    pub fn close(self) {
        progress::lookouts().unsubscribe(&self.changes);
    }
}
