//! The lanes of this process that are meeting or linked, and what they do between the program's calls.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use libc::{POLLIN, pollfd};

use super::{Lane, claim};
use crate::runtime::progress::{self, Backend, Place, PollSet};
use crate::runtime::timers::Timers;
use crate::sys::packet::Port;
use crate::sys::process::PerProcess;
use crate::sys::{Lock, Result, kernel};

#[derive(Default)]
struct Keeper {
    lanes: Lock<BTreeMap<u64, Arc<Lane>>>,
    timers: Lock<Timers>,
    due: Lock<VecDeque<Arc<Lane>>>,
    has_due: AtomicBool,
    /// Dialled by processes that contest one of our sockets.
    bell: OnceLock<Port>,
}

static KEEPER: PerProcess<Keeper> = PerProcess::new();

pub(super) fn add(lane: &Arc<Lane>) -> Result<()> {
    let keeper = KEEPER.get();
    keeper.lanes.lock().insert(lane.id, lane.clone());
    progress::start(Place::Lanes, keeper)
}

pub(super) fn remove(id: u64) {
    KEEPER.get().lanes.lock().remove(&id);
}

pub(super) fn set_timer(id: u64, deadline: Option<Instant>) {
    let mut timers = KEEPER.get().timers.lock();
    timers.set(id, deadline);
    if deadline.is_some() && timers.next() == deadline {
        progress::kick();
    }
}

pub(super) fn add_due(lane: Arc<Lane>) {
    if !lane.is_due.swap(true, SeqCst) {
        let keeper = KEEPER.get();
        let mut due = keeper.due.lock();
        due.push_back(lane);
        keeper.has_due.store(true, SeqCst);
        drop(due);
        progress::nudge();
    }
}

/// Makes this process reachable by those that share its sockets.
pub fn answer_claims() -> Result<()> {
    let keeper = KEEPER.get();
    let _only_one = keeper.lanes.lock();
    if keeper.bell.get().is_none() {
        let _ = keeper.bell.set(claim::listen()?);
        progress::kick();
    }
    Ok(())
}

/// Visits every lane that is meeting or linked, those of closed sockets too. No lock is held meanwhile.
pub fn for_each(mut visit: impl FnMut(&Arc<Lane>)) {
    let Some(keeper) = KEEPER.existing() else { return };
    let from = |id| keeper.lanes.lock().range(id..).next().map(|(_, lane)| lane.clone());
    std::iter::successors(from(0), |lane| from(lane.id + 1)).for_each(|lane| visit(&lane));
}

impl Keeper {
    fn next_due(&self) -> Option<Arc<Lane>> {
        let mut due = self.due.lock();
        due.pop_front().inspect(|_| self.has_due.store(!due.is_empty(), SeqCst))
    }
}

impl Backend for Keeper {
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
        if let Some(bell) = self.bell.get() {
            if polled.iter().any(|fd| fd.fd == bell.fd() && fd.revents != 0) {
                // With no descriptor to accept on, the bell goes on ringing.
                if bell.accept().is_err() {
                    crate::sys::process::nap(std::time::Duration::from_millis(1));
                }
                for_each(|lane| lane.attend());
            }
            watch.push(kernel::interest(bell.fd(), POLLIN));
        }
        let now = Instant::now();
        let due = || self.timers.lock().pop_due(now);
        while let Some(id) = due() {
            let lane = self.lanes.lock().get(&id).cloned();
            lane.into_iter().for_each(|lane| lane.attend());
        }
        self.drive();
        if self.has_due.load(SeqCst) { Some(now) } else { self.timers.lock().next() }
    }
}
