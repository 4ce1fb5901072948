//! The work that the progress thread, and threads that wait, do for all the shared-memory lanes of a process.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use libc::pollfd;

use super::link::Owner;
use super::peer::PEERS;
use super::queue::RendezvousQueue;
use super::rendezvous::{Outcome, Search};
use crate::lane::link::{Link, Rendezvous, RendezvousResult};
use crate::proto::lane::handshake::Ends;
use crate::runtime::progress::{self, Backend, Place, PollSet};
use crate::status::Reason;
use crate::sys::Lock;
use crate::sys::process::PerProcess;

#[derive(Default)]
struct Engine {
    searches: Lock<RendezvousQueue>,
}

static ENGINE: PerProcess<Engine> = PerProcess::new();

/// Starts looking for the other end, until `deadline`.
pub fn find_peer(ends: Ends, deadline: Instant, owner: Owner) -> Result<Box<dyn Rendezvous>, Reason> {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let (engine, id, outcome) =
        (ENGINE.get(), NEXT.fetch_add(1, Relaxed), RendezvousResult::new(owner.observer.clone()));
    progress::start(Place::Shm, engine)?;
    engine.searches.lock().add(id, Search::new(ends, owner, outcome.clone(), deadline));
    progress::kick();
    Ok(Box::new(SearchHandle { id, outcome }))
}

struct SearchHandle {
    id: u64,
    outcome: Outcome,
}

impl Rendezvous for SearchHandle {
    fn poll(&mut self) -> Option<Result<Box<dyn Link>, Reason>> {
        self.outcome.take()
    }
}

impl Drop for SearchHandle {
    fn drop(&mut self) {
        // The progress thread's poll would keep the search's socket open.
        if ENGINE.get().searches.lock().take(self.id).is_some() {
            progress::kick();
        }
    }
}

impl Backend for Engine {
    #[inline]
    fn drive(&self) {
        PEERS.get().collect();
    }

    fn arm(&self, wake_fds: &mut PollSet) {
        PEERS.get().arm(wake_fds);
    }

    fn acknowledge(&self, polled: &[pollfd]) {
        PEERS.get().acknowledge(polled);
    }

    fn has_connections(&self) -> bool {
        !PEERS.get().is_empty()
    }

    fn is_idle(&self) -> bool {
        PEERS.get().is_empty() && self.searches.lock().is_empty()
    }

    fn service(&self, polled: &[pollfd], watch: &mut PollSet) -> Option<Instant> {
        PEERS.get().collect();
        self.searches.lock().service(polled, watch)
    }

    fn close_idle_descriptors(&self) {
        PEERS.get().close_idle_descriptors();
    }
}
