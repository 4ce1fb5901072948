//! A lane beside a TCP connection: it drives the state machine of `proto::lane` over a link, and sends
//! each call to the link or to the kernel.
//!
//! Ends of stream and errors come from the kernel, since every way out leads back to TCP. A lane's lock
//! comes before those of its link.

mod data;
mod driver;
mod edges;
mod fork_owner;
mod heartbeat;
mod kernel;
mod leaving;
pub mod link;
mod overflow;
mod path;
pub mod protection;
mod rdma;
mod refill;
mod registry;
mod shm;
mod traffic;

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, MutexGuard, Weak};
use std::time::{Duration, Instant};

pub use data::Effort;
pub use fork_owner::{ForkOwner, ForkOwners, Use};
pub use overflow::Room;
pub use path::{Path, prepare};
pub use registry::{answer_other_owners, any_is_active, for_each};
pub use traffic::{Traffic, Way};

use crate::proto::lane::handshake::Ends;
use crate::rdma::Description;
use crate::runtime::notify::{READABLE, Source};
use crate::runtime::progress;
use crate::status::Reason;
use crate::sys::process::Birth;
use crate::sys::{Lock, Result};
use driver::Driver;
use link::Observer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaneState {
    Rendezvous,
    /// The peer was not found, and may be looked for again.
    Missed(Reason),
    Linked,
    /// On TCP for good, with nothing left to do.
    Over(Reason),
}

/// The socket that a lane belongs to.
pub trait Holder: Send + Sync {
    /// [`Lane::state`] has changed. No lock is held.
    fn follow(self: Arc<Self>);
}

pub struct Lane {
    id: u64,
    me: Weak<Self>,
    birth: Birth,
    made_at: Instant,
    pub ends: Ends,
    pub path: Path,
    source: Arc<Source>,
    holder: Weak<dyn Holder>,
    /// It is on the registry's list of lanes to look at.
    is_due: AtomicBool,
    driver: Lock<Driver>,
}

impl Lane {
    /// `fd` must stay open until it is replaced, or the lane is closed.
    pub fn new(
        fd: RawFd,
        ends: Ends,
        path: Path,
        traffic: Arc<Traffic>,
        source: Arc<Source>,
        holder: Weak<dyn Holder>,
    ) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Arc::new_cyclic(|me| Self {
            id: NEXT.fetch_add(1, Relaxed),
            me: me.clone(),
            birth: Birth::now(),
            made_at: Instant::now(),
            ends,
            path,
            source,
            holder,
            is_due: AtomicBool::new(false),
            driver: Lock::new(Driver::new(kernel::Tcp::new(fd, ends.is_client, traffic), ends, path)),
        })
    }

    /// False in a forked child, which must not call anything else.
    #[inline]
    pub fn is_here(&self) -> bool {
        self.birth.is_here()
    }

    /// Runs `work` on the driver, and then tells whoever should know.
    #[inline]
    fn with<T>(&self, work: impl FnOnce(&mut Driver) -> T) -> T {
        let mut driver = self.driver.lock();
        let result = work(&mut driver);
        if driver.has_stirred {
            self.spread_news(driver);
        }
        result
    }

    #[cold]
    fn spread_news(&self, mut driver: MutexGuard<'_, Driver>) {
        let news = driver.take_news();
        if let Some(deadline) = news.deadline {
            registry::set_timer(self.id, deadline);
        }
        drop(driver);
        if news.events != 0 {
            self.source.notify(news.events);
        }
        if news.has_new_state {
            self.me.upgrade().into_iter().for_each(registry::add_due);
        }
    }

    /// The registry's visit, with no lock held.
    fn attend(&self) {
        self.is_due.store(false, SeqCst);
        let has_changed = self.with(|driver| {
            driver.review();
            if matches!(driver.state(), LaneState::Missed(_) | LaneState::Over(_)) {
                registry::remove(self.id);
            }
            driver.take_state_change()
        });
        if has_changed {
            self.holder.upgrade().into_iter().for_each(Holder::follow);
        }
    }

    pub fn state(&self) -> LaneState {
        self.driver.lock().state()
    }

    /// Starts looking for the peer, unless that is under way or of no use.
    pub fn find_peer(self: &Arc<Self>) {
        self.with(|driver| {
            driver.find_peer(|| {
                registry::add(self)?;
                self.path.find_peer(self.ends, self.me.clone())
            })
        });
    }

    /// Another descriptor stands for the socket from now on.
    pub fn set_fd(&self, fd: RawFd) {
        self.driver.lock().tcp.set_fd(fd);
    }

    /// Starts returning both directions to TCP for good, unread bytes included.
    pub fn fall_back(&self, reason: Reason) {
        self.with(|driver| driver.fall_back(reason));
    }

    /// Has the progress thread do [`Self::fall_back`], for a caller that must not use the lane's descriptors. True once
    /// the lane is over.
    pub fn request_fallback(self: &Arc<Self>, reason: Reason) -> bool {
        let is_over = self.driver.lock().request_fallback(reason);
        if !is_over {
            registry::add_due(self.clone());
            progress::kick();
        }
        is_over
    }

    /// This process is about to close the socket, or to exit. Otherwise the lane keeps the socket open
    /// for as long as it needs to.
    pub fn close(&self, is_exiting: bool) {
        self.with(|driver| driver.close(is_exiting));
    }

    /// `connect` with AF_UNSPEC is about to reset the connection.
    pub fn abort(&self) {
        self.with(Driver::abort);
    }

    /// Starts bringing unread bytes to TCP, as `shutdown` of reading needs. True if there are any.
    pub fn stop_reading(&self) -> bool {
        self.with(Driver::stop_reading)
    }

    pub fn shutdown(&self, read: bool, write: bool) -> Result<()> {
        self.with(|driver| driver.shutdown(read, write))
    }

    /// Whether the kernel has all that [`Self::stop_reading`], or with `wholly` any retirement, asked for.
    pub fn is_settled(&self, wholly: bool) -> bool {
        self.with(|driver| driver.is_settled(wholly))
    }

    pub fn has_link(&self) -> bool {
        self.driver.lock().is_active()
    }

    /// Whether it is on its way back to TCP, and has not arrived.
    pub fn is_leaving(&self) -> bool {
        self.with(Driver::is_leaving)
    }

    /// How much longer a first write may wait for the lane.
    pub fn wait_left(&self) -> Duration {
        self.path.first_wait().saturating_sub(self.made_at.elapsed())
    }

    /// Whether a lane may give this option a value of its own for a time.
    pub fn borrows_option(level: i32, name: i32) -> bool {
        (level, name) == (libc::SOL_SOCKET, libc::SO_LINGER)
            || kernel::PROBING.iter().any(|borrowed| (borrowed.0, borrowed.1) == (level, name))
    }

    /// Runs a call of the program's that reads or sets such an option.
    pub fn with_own_options<T>(&self, call: impl FnOnce() -> T) -> T {
        self.driver.lock().tcp.with_own_options(call)
    }

    /// Whether the socket's descriptor was found closed, and may be another file's.
    pub fn has_lost_socket(&self) -> bool {
        self.with(|driver| driver.has_lost_socket() || !driver.tcp.is_still_open())
    }

    pub fn description(&self) -> Option<Description> {
        self.driver.lock().link.as_ref()?.description().cloned()
    }
}

impl Observer for Lane {
    fn handle_data(&self) {
        self.source.notify(READABLE);
    }

    fn handle_change(self: Arc<Self>) {
        registry::add_due(self);
    }
}
