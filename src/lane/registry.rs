//! The lanes of this process that are rendezvous or linked, and what they do between the program's calls.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use libc::{POLLIN, pollfd};

use super::{Lane, fork_owner};
use crate::runtime::progress::{self, Backend, Place, PollSet};
use crate::runtime::timers::Timers;
use crate::sys::packet::Port;
use crate::sys::process::PerProcess;
use crate::sys::{Lock, Result, kernel};

const BELL_REST: Duration = Duration::from_millis(10);

#[derive(Default)]
struct LaneRegistry {
    lanes: Lock<BTreeMap<u64, Arc<Lane>>>,
    timers: Lock<Timers>,
    due: Lock<VecDeque<Arc<Lane>>>,
    has_due: AtomicBool,
    /// Dialled by processes that contest one of our sockets.
    bell: Lock<Option<Port>>,
    /// With no descriptor to accept on, the bell goes on ringing. It is then not polled until this time.
    bell_rests_until: Lock<Option<Instant>>,
}

static REGISTRY: PerProcess<LaneRegistry> = PerProcess::new();

pub(super) fn add(lane: &Arc<Lane>) -> Result<()> {
    let registry = REGISTRY.get();
    registry.lanes.lock().insert(lane.id, lane.clone());
    progress::start(Place::Lanes, registry)
}

pub(super) fn remove(id: u64) {
    REGISTRY.get().lanes.lock().remove(&id);
}

pub(super) fn set_timer(id: u64, deadline: Option<Instant>) {
    let mut timers = REGISTRY.get().timers.lock();
    timers.set(id, deadline);
    if deadline.is_some() && timers.next() == deadline {
        progress::kick();
    }
}

pub(super) fn add_due(lane: Arc<Lane>) {
    if !lane.is_due.swap(true, SeqCst) {
        let registry = REGISTRY.get();
        let mut due = registry.due.lock();
        due.push_back(lane);
        registry.has_due.store(true, SeqCst);
        drop(due);
        progress::nudge();
    }
}

/// Makes this process reachable by those that share its sockets.
pub fn answer_other_owners() -> Result<()> {
    let mut bell = REGISTRY.get().bell.lock();
    if bell.is_none() {
        *bell = Some(fork_owner::listen()?);
        progress::kick();
    }
    Ok(())
}

/// Whether any lane is rendezvous or linked.
pub fn any_is_active() -> bool {
    REGISTRY.existing().is_some_and(|registry| !registry.is_idle())
}

/// Visits every lane that is rendezvous or linked, those of closed sockets too. No lock is held meanwhile.
pub fn for_each(mut visit: impl FnMut(&Arc<Lane>)) {
    let Some(registry) = REGISTRY.existing() else { return };
    let from = |id| registry.lanes.lock().range(id..).next().map(|(_, lane)| lane.clone());
    std::iter::successors(from(0), |lane| from(lane.id + 1)).for_each(|lane| visit(&lane));
}

impl LaneRegistry {
    /// Looks at every claim if another process has asked for that. Returns when to come back to the bell.
    fn answer_bell(&self, polled: &[pollfd], watch: &mut PollSet, now: Instant) -> Option<Instant> {
        let (bell, mut rests_until) = (self.bell.lock(), self.bell_rests_until.lock());
        let port = bell.as_ref()?;
        let has_rung = polled.iter().any(|fd| fd.fd == port.fd() && fd.revents != 0);
        if has_rung && port.accept().is_err() {
            *rests_until = Some(now + BELL_REST);
        }
        rests_until.take_if(|until| *until <= now);
        if rests_until.is_none() {
            watch.push(kernel::interest(port.fd(), POLLIN));
        }
        drop(bell);
        if has_rung {
            for_each(|lane| lane.attend());
        }
        *rests_until
    }

    fn next_due(&self) -> Option<Arc<Lane>> {
        let mut due = self.due.lock();
        due.pop_front().inspect(|_| self.has_due.store(!due.is_empty(), SeqCst))
    }
}

impl Backend for LaneRegistry {
    #[inline]
    fn drive(&self) {
        if self.has_due.load(SeqCst) {
            // Bounded, since peers may keep adding. Attending to a lane may add it once more.
            let count = 2 * self.due.lock().len();
            std::iter::from_fn(|| self.next_due()).take(count).for_each(|lane| lane.attend());
        }
    }

    fn arm(&self, _: &mut PollSet) {
        self.drive();
        if self.has_due.load(SeqCst) {
            progress::kick();
        }
    }

    fn has_connections(&self) -> bool {
        false
    }

    fn is_idle(&self) -> bool {
        self.lanes.lock().is_empty()
    }

    fn service(&self, polled: &[pollfd], watch: &mut PollSet) -> Option<Instant> {
        let now = Instant::now();
        let bell_due = self.answer_bell(polled, watch, now);
        let due = || self.timers.lock().pop_due(now);
        while let Some(id) = due() {
            let lane = self.lanes.lock().get(&id).cloned();
            lane.into_iter().for_each(|lane| lane.attend());
        }
        self.drive();
        if self.has_due.load(SeqCst) {
            Some(now)
        } else {
            self.timers.lock().next().into_iter().chain(bell_due).min()
        }
    }

    fn close_idle_descriptors(&self) {
        let lanes = self.lanes.lock();
        self.bell.lock().take_if(|_| lanes.is_empty());
    }
}
