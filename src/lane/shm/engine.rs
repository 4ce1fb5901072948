//! The work that the progress thread, and threads that wait, do for all the shared-memory lanes of a process.

use std::sync::Weak;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use libc::pollfd;

use super::groups::{self, GROUPS};
use super::queue::RendezvousQueue;
use super::rendezvous::{Found, Outcome, Search};
use crate::lane::link::{Observer, RendezvousResult};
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

/// A search for the process that has a connection's other end. Dropping it gives up.
pub struct SearchHandle {
    id: u64,
    outcome: Outcome,
}

impl SearchHandle {
    /// The search goes on until `deadline`.
    pub fn start(ends: Ends, deadline: Instant, observer: Weak<dyn Observer>) -> Result<Self, Reason> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let (engine, id, outcome) =
            (ENGINE.get(), NEXT.fetch_add(1, Relaxed), RendezvousResult::new(observer));
        progress::start(Place::Shm, engine)?;
        GROUPS.get().forget_ended();
        engine.searches.lock().add(id, Search::new(ends, outcome.clone(), deadline));
        progress::kick();
        Ok(Self { id, outcome })
    }

    /// Gives the group that this process has with that one, once it is known.
    pub(super) fn poll(&self) -> Option<Result<Found, Reason>> {
        self.outcome.take()
    }
}

impl Drop for SearchHandle {
    fn drop(&mut self) {
        // The progress thread's poll would keep the search's socket open.
        if ENGINE.get().searches.lock().give_up(self.id) {
            progress::kick();
        }
    }
}

impl Backend for Engine {
    #[inline]
    fn drive(&self) {
        GROUPS.get().collect();
    }

    fn arm(&self, wake_fds: &mut PollSet) {
        GROUPS.get().arm(wake_fds);
    }

    fn acknowledge(&self, polled: &[pollfd]) {
        GROUPS.get().acknowledge(polled);
    }

    fn disarm(&self) {
        GROUPS.get().disarm();
    }

    fn has_connections(&self) -> bool {
        groups::any_exists()
    }

    fn end_lingering(&self) {
        self.searches.lock().end_abandoned();
        GROUPS.get().end_unused();
    }

    fn is_idle(&self) -> bool {
        self.searches.lock().is_empty() && !groups::any_exists()
    }

    fn service(&self, polled: &[pollfd], watch: &mut PollSet) -> Option<Instant> {
        GROUPS.get().look_for_hang_ups();
        GROUPS.get().collect();
        let next_step = self.searches.lock().service(polled, watch);
        next_step.into_iter().chain(GROUPS.get().tend(Instant::now())).min()
    }

    fn credentials_changed(&self) {
        GROUPS.get().follow_credentials();
    }

    fn close_idle_descriptors(&self) {
        GROUPS.get().close_idle_descriptors();
    }
}
