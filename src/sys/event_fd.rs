//! An eventfd(2), with which one thread wakes another.

use rustix::event::{EventfdFlags, eventfd};

use super::Result;
use super::own_fd::OwnFd;

/// A descriptor that stays readable from the time it is signalled until it is drained.
#[derive(Debug)]
pub struct EventFd(pub OwnFd);

impl EventFd {
    pub fn new() -> Result<Self> {
        OwnFd::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)).map(Self)
    }

    /// Makes the descriptor readable. A signal handler may call this.
    pub fn signal(&self) {
        if self.0.is_here() {
            let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
        }
    }

    /// Makes the descriptor unreadable again.
    pub fn drain(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}
