//! The shared-memory link, between two processes of one host.
//!
//! Each lane has a mapping of its own. Two processes also share a board and a Unix socket, through which
//! they wake each other. Locks are taken in this order: rendezvous, peers, one peer's seats.

mod crowd;
mod link;
mod peer;
mod rendezvous;

use std::sync::Arc;
use std::sync::atomic::Ordering::{self, SeqCst};
use std::time::Instant;

use libc::pollfd;

pub use crowd::find_peer;

use crate::proto::lane::Shared;
use crate::runtime::progress::{Backend, PollSet};
use crate::sys::Lock;
use crate::sys::process::PerProcess;
use crate::sys::shared::Mapping;

#[derive(Default)]
struct Engine {
    rendezvous: Lock<crowd::Crowd>,
    peers: peer::Peers,
}

static ENGINE: PerProcess<Engine> = PerProcess::new();

impl Backend for Engine {
    #[inline]
    fn drive(&self) {
        self.peers.collect();
    }

    fn arm(&self, wake_fds: &mut PollSet) {
        self.peers.arm(wake_fds);
    }

    fn acknowledge(&self, polled: &[pollfd]) {
        self.peers.acknowledge(polled);
    }

    fn has_connections(&self) -> bool {
        !self.peers.is_empty()
    }

    fn is_idle(&self) -> bool {
        self.peers.is_empty() && self.rendezvous.lock().is_empty()
    }

    fn service(&self, polled: &[pollfd], watch: &mut PollSet) -> Option<Instant> {
        self.peers.collect();
        self.rendezvous.lock().service(polled, watch)
    }

    fn close_idle_descriptors(&self) {
        self.peers.close_idle_descriptors();
    }
}

impl Shared for Arc<Mapping> {
    #[inline]
    fn load(&self, word: usize, order: Ordering) -> u64 {
        self.word(word).load(order)
    }

    #[inline]
    fn store(&self, word: usize, value: u64, order: Ordering) {
        self.word(word).store(value, order);
    }

    #[inline]
    fn set_bits(&self, word: usize, bits: u64) -> u64 {
        fenced(|| self.word(word).fetch_or(bits, SeqCst))
    }

    #[inline]
    fn clear_bits(&self, word: usize, bits: u64) -> u64 {
        fenced(|| self.word(word).fetch_and(!bits, SeqCst))
    }

    #[inline]
    fn replace(&self, word: usize, old: u64, new: u64) -> bool {
        fenced(|| self.word(word).compare_exchange(old, new, SeqCst, SeqCst).is_ok())
    }

    #[inline]
    fn fence(&self) {
        std::sync::atomic::fence(SeqCst);
    }

    #[inline]
    fn read(&self, at: usize, into: &mut [u8]) {
        self.copy_out(at, into);
    }

    #[inline]
    fn write(&self, at: usize, from: &[u8]) {
        self.copy_in(at, from);
    }
}

/// On x86 an atomic change is a full fence already.
#[inline]
fn fenced<T>(change: impl FnOnce() -> T) -> T {
    let fence = if cfg!(target_arch = "x86_64") {
        std::sync::atomic::compiler_fence
    } else {
        std::sync::atomic::fence
    };
    fence(SeqCst);
    let result = change();
    fence(SeqCst);
    result
}
