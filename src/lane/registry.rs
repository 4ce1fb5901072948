//! The lanes of this process that are linked or looking for a peer. It has them attended to between the program's
//! calls: when their timers expire, when their links have news, and when another process contests a socket.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use libc::pollfd;

use crate::fd::{epoll, fork_owner};
use crate::runtime::due::DueList;
use crate::runtime::progress::{self, Backend, Place, PollSet};
use crate::runtime::shared_clock::Ticker;
use crate::runtime::timers::Timers;
use crate::sys::{Lock, Result};

pub trait Member: Send + Sync + 'static {
    /// Does whatever is due. The caller holds no lock.
    fn attend(&self);
}

pub struct LaneRegistry<L> {
    lanes: Lock<BTreeMap<u64, Arc<L>>>,
    timers: Lock<Timers>,
    /// The progress thread will look at the timers by this time. It changes only under their lock.
    next_look: Lock<Option<Instant>>,
    due: DueList<Arc<L>>,
    ticker: Lock<Ticker>,
}

impl<L> Default for LaneRegistry<L> {
    fn default() -> Self {
        Self {
            lanes: Lock::default(),
            timers: Lock::default(),
            next_look: Lock::default(),
            due: DueList::default(),
            ticker: Lock::default(),
        }
    }
}

impl<L: Member> LaneRegistry<L> {
    pub fn add(&'static self, id: u64, lane: Arc<L>) -> Result<()> {
        self.lanes.lock().insert(id, lane);
        progress::start(Place::Lanes, self)
    }

    pub fn remove(&self, id: u64) {
        self.lanes.lock().remove(&id);
    }

    pub fn get(&self, id: u64) -> Option<Arc<L>> {
        self.lanes.lock().get(&id).cloned()
    }

    pub fn is_empty(&self) -> bool {
        self.lanes.lock().is_empty()
    }

    /// Calls `visit` with each lane in turn, while no lock is held.
    pub fn for_each(&self, mut visit: impl FnMut(&Arc<L>)) {
        let first_from = |id| self.lanes.lock().range(id..).next().map(|(id, lane)| (*id, lane.clone()));
        let mut next = 0;
        while let Some((id, lane)) = first_from(next) {
            visit(&lane);
            next = id + 1;
        }
    }

    pub fn set_timer(&self, id: u64, deadline: Option<Instant>) {
        let mut timers = self.timers.lock();
        timers.set(id, deadline);
        let mut next_look = self.next_look.lock();
        if deadline.is_some_and(|deadline| next_look.is_none_or(|look| deadline < look)) {
            *next_look = deadline;
            progress::kick();
        }
    }

    pub fn add_due(&self, lane: Arc<L>) {
        self.due.push(lane);
        progress::nudge();
    }
}

impl<L: Member> Backend for LaneRegistry<L> {
    #[inline]
    fn drive(&self) {
        // Attending to a lane may add that lane once more.
        self.due.work_off(2, |lane| lane.attend());
    }

    fn arm(&self, _: &mut PollSet) {
        self.drive();
        if self.due.has_any() {
            progress::kick();
        }
    }

    fn has_connections(&self) -> bool {
        false
    }

    fn is_idle(&self) -> bool {
        self.is_empty()
    }

    fn service(&self, polled: &[pollfd], watch: &mut PollSet) -> Option<Instant> {
        let now = Instant::now();
        let next_tick = self.ticker.lock().service(now);
        let (is_contested, listener_deadline) = fork_owner::poll_contests(polled, watch, now);
        if is_contested {
            epoll::answer_contests();
            self.for_each(|lane| lane.attend());
        }
        let next_expired = || self.timers.lock().pop_due(now);
        while let Some(id) = next_expired() {
            if let Some(lane) = self.get(id) {
                lane.attend();
            }
        }
        self.drive();
        if self.due.has_any() {
            return Some(now);
        }
        // A look is kept even if its timer has gone, or each of many short connections would wake this thread.
        let (timers, mut next_look) = (self.timers.lock(), self.next_look.lock());
        *next_look = next_look.filter(|look| *look > now).into_iter().chain(timers.next()).min();
        [*next_look, listener_deadline, next_tick].into_iter().flatten().min()
    }

    fn close_idle_descriptors(&self) {
        let lanes = self.lanes.lock();
        if lanes.is_empty() {
            fork_owner::stop_listening();
        }
    }
}
