//! All the rendezvous of one process, of which only so many hold a descriptor at once.
//!
//! The rest wait in a queue that both ends put in the same order, so that two processes with many connections come to
//! each of them together. A search that took a name out of turn gives way to those ahead of it. The peer's turn for a
//! connection may come at another time if it has other peers, so a slow sweep dials the names of the whole queue.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use libc::{POLLIN, pollfd};

use super::rendezvous::{Descriptors, Search, State};
use crate::proto::lane::handshake::Pair;
use crate::runtime::progress::PollSet;
use crate::sys::kernel;

/// A sweep goes on at this interval, until so many dials have found nobody.
const SWEEP_EVERY: Duration = Duration::from_millis(100);
const SWEEP_MISSES: usize = 256;
/// A sweep pauses while so many dials await their replies, or it would outrun the names that the peer holds.
const SWEEP_DIALS: usize = 32;

type Rank = (Pair, u64);

#[derive(Default)]
pub(super) struct RendezvousQueue {
    active: BTreeMap<u64, Search>,
    /// The queued searches by number, and so by deadline.
    waiting: BTreeMap<u64, Search>,
    queue: BTreeSet<Rank>,
    swept_to: Option<Rank>,
    misses_left: usize,
    next_sweep: Option<Instant>,
}

impl RendezvousQueue {
    pub fn is_empty(&self) -> bool {
        self.active.is_empty() && self.waiting.is_empty()
    }

    /// Takes the search's first step at once if it can, since the connection may not last long.
    pub fn add(&mut self, id: u64, search: Search) {
        self.active.insert(id, search);
        if self.queue.is_empty() {
            self.advance(id, Instant::now(), &mut Descriptors::of(self.active.values()));
        }
    }

    /// The search's connection has no more use for it. One that has found its peer goes on, so that later connections
    /// have a group. Returns whether a search has ended.
    pub fn give_up(&mut self, id: u64) -> bool {
        match self.active.get_mut(&id) {
            Some(search) if search.has_found_peer() => {
                search.is_abandoned = true;
                false
            }
            _ => self.take(id).is_some(),
        }
    }

    pub fn end_abandoned(&mut self) {
        self.active.retain(|_, search| !search.is_abandoned);
    }

    fn take(&mut self, id: u64) -> Option<Search> {
        let waiting = self.waiting.remove(&id).inspect(|search| _ = self.queue.remove(&(search.pair(), id)));
        waiting.or_else(|| self.active.remove(&id))
    }

    /// Moves one rendezvous on. True if it has to wait in the queue.
    fn advance(&mut self, id: u64, now: Instant, descriptors: &mut Descriptors) -> bool {
        let Some(search) = self.take(id).and_then(|search| search.advance(now, descriptors)) else {
            return false;
        };
        let must_wait = search.state() == State::Queued;
        if must_wait {
            self.enqueue(id, search);
        } else {
            self.active.insert(id, search);
        }
        must_wait
    }

    fn enqueue(&mut self, id: u64, search: Search) {
        self.queue.insert((search.pair(), id));
        self.waiting.insert(id, search);
    }

    /// Gives up one name for each queued rendezvous that comes before it.
    fn give_way(&mut self) {
        let hosts = self.active.iter().filter(|(_, search)| search.holds_name());
        let held: BTreeSet<Rank> = hosts.map(|(id, search)| (search.pair(), *id)).collect();
        let count = held.iter().rev().zip(&self.queue).take_while(|(held, next)| held > next).count();
        for &(_, id) in held.iter().rev().take(count) {
            if let Some(search) = self.active.remove(&id) {
                self.enqueue(id, search.give_up_name());
            }
        }
    }

    pub fn service(&mut self, polled: &[pollfd], watch: &mut PollSet) -> Option<Instant> {
        if self.is_empty() {
            return None;
        }
        let now = Instant::now();
        let ready: BTreeSet<RawFd> = polled.iter().filter(|fd| fd.revents != 0).map(|fd| fd.fd).collect();
        let is_due = |search: &Search| match search.state() {
            State::Watching(fd) if ready.contains(&fd) => true,
            State::Pausing(at) if at <= now => true,
            _ => search.deadline <= now,
        };
        let active = self.active.iter().filter(|(_, search)| is_due(search));
        let expired = self.waiting.iter().take_while(|(_, search)| search.deadline <= now);
        let due: Vec<u64> = active.chain(expired).map(|(id, _)| *id).collect();
        let mut descriptors = Descriptors::of(self.active.values());
        for id in due {
            self.advance(id, now, &mut descriptors);
        }
        if !self.queue.is_empty() {
            self.serve_queue(now);
        }

        let wake_at = |search: &Search| match search.state() {
            State::Pausing(at) => at,
            State::Watching(fd) => {
                watch.push(kernel::interest(fd, POLLIN));
                search.deadline
            }
            State::Queued => search.deadline,
        };
        self.active.values().map(wake_at).chain(self.next_sweep.filter(|_| !self.queue.is_empty())).min()
    }

    fn serve_queue(&mut self, now: Instant) {
        if self.next_sweep.is_none_or(|at| at <= now) {
            self.misses_left = SWEEP_MISSES;
            self.next_sweep = Some(now + SWEEP_EVERY);
            self.give_way();
        }
        let mut descriptors = Descriptors::of(self.active.values());
        while let Some(&(_, id)) = self.queue.first()
            && descriptors.may_start()
            && !self.advance(id, now, &mut descriptors)
        {}

        while self.misses_left > 0 && descriptors.dialling < SWEEP_DIALS {
            let rest = (self.swept_to.map_or(Unbounded, Excluded), Unbounded);
            self.swept_to = self.queue.range(rest).next().copied();
            match self.swept_to {
                Some((_, id)) => self.misses_left -= usize::from(self.advance(id, now, &mut descriptors)),
                None => self.misses_left = 0,
            }
        }
    }
}
