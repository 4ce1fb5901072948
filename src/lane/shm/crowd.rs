//! All the rendezvous of one process, of which only so many hold a descriptor at once.
//!
//! The rest stand in a line that both ends put in the same order, so that two crowded processes come to each
//! connection together. A name that was taken out of turn gives way to those ahead of it. A slow sweep of the
//! line finds the peers whose turn is another, since they have other connections.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::os::fd::RawFd;
use std::sync::Weak;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use libc::{POLLIN, pollfd};

use super::ENGINE;
use super::rendezvous::{Room, Search, Slot, State};
use crate::lane::link::{Link, Observer, Rendezvous, RendezvousResult};
use crate::proto::lane::handshake::{Ends, Pair};
use crate::runtime::progress::{self, Place, PollSet};
use crate::status::Reason;
use crate::sys::kernel;

/// A sweep goes on at this interval, until so many dials have found nobody.
const SWEEP_EVERY: Duration = Duration::from_millis(100);
const SWEEP_MISSES: usize = 256;
/// It pauses while so many dials await their replies, or it would outrun the names that the peer holds.
const SWEEP_DIALS: usize = 32;

type Rank = (Pair, u64);

#[derive(Default)]
pub(super) struct Crowd {
    active: BTreeMap<u64, Search>,
    /// By number, and so by deadline.
    waiting: BTreeMap<u64, Search>,
    line: BTreeSet<Rank>,
    swept_to: Option<Rank>,
    misses_left: usize,
    next_sweep: Option<Instant>,
}

struct Handle(u64, Slot);

/// Starts looking for the other end, until `deadline`.
pub fn find_peer(
    ends: Ends,
    deadline: Instant,
    observer: Weak<dyn Observer>,
) -> Result<Box<dyn Rendezvous>, Reason> {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let (engine, id, slot) = (ENGINE.get(), NEXT.fetch_add(1, Relaxed), RendezvousResult::new(observer));
    progress::start(Place::Shm, engine)?;
    engine.rendezvous.lock().active.insert(id, Search::new(ends, slot.clone(), deadline));
    progress::kick();
    Ok(Box::new(Handle(id, slot)))
}

impl Rendezvous for Handle {
    fn poll(&mut self) -> Option<Result<Box<dyn Link>, Reason>> {
        self.1.take()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // The thread's poll keeps a closed port open.
        if ENGINE.get().rendezvous.lock().take(self.0).is_some() {
            progress::kick();
        }
    }
}

impl Crowd {
    pub fn is_empty(&self) -> bool {
        self.active.is_empty() && self.waiting.is_empty()
    }

    fn take(&mut self, id: u64) -> Option<Search> {
        let waiting = self.waiting.remove(&id).inspect(|search| _ = self.line.remove(&(search.pair(), id)));
        waiting.or_else(|| self.active.remove(&id))
    }

    /// Moves one rendezvous on. True if it has to stand in line.
    fn advance(&mut self, id: u64, now: Instant, room: &mut Room) -> bool {
        let Some(search) = self.take(id).and_then(|search| search.advance(now, room)) else { return false };
        let must_wait = search.state() == State::InLine;
        if must_wait {
            self.put_in_line(id, search);
        } else {
            self.active.insert(id, search);
        }
        must_wait
    }

    fn put_in_line(&mut self, id: u64, search: Search) {
        self.line.insert((search.pair(), id));
        self.waiting.insert(id, search);
    }

    /// Gives up one name for each rendezvous in line that comes before it.
    fn give_way(&mut self) {
        let hosts = self.active.iter().filter(|(_, search)| search.holds_name());
        let held: BTreeSet<Rank> = hosts.map(|(id, search)| (search.pair(), *id)).collect();
        let count = held.iter().rev().zip(&self.line).take_while(|(held, next)| held > next).count();
        for &(_, id) in held.iter().rev().take(count) {
            if let Some(search) = self.active.remove(&id) {
                self.put_in_line(id, search.give_up_name());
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
        let mut room = Room::of(self.active.values());
        due.into_iter().for_each(|id| _ = self.advance(id, now, &mut room));
        if !self.line.is_empty() {
            self.serve_line(now);
        }

        let wake_at = |search: &Search| match search.state() {
            State::Pausing(at) => at,
            State::Watching(fd) => {
                watch.push(kernel::interest(fd, POLLIN));
                search.deadline
            }
            State::InLine => search.deadline,
        };
        self.active.values().map(wake_at).chain(self.next_sweep.filter(|_| !self.line.is_empty())).min()
    }

    fn serve_line(&mut self, now: Instant) {
        if self.next_sweep.is_none_or(|at| at <= now) {
            (self.misses_left, self.next_sweep) = (SWEEP_MISSES, Some(now + SWEEP_EVERY));
            self.give_way();
        }
        let mut room = Room::of(self.active.values());
        while let Some(&(_, id)) = self.line.first()
            && room.may_start()
            && !self.advance(id, now, &mut room)
        {}

        while self.misses_left > 0 && room.dialling < SWEEP_DIALS {
            let rest = (self.swept_to.map_or(Unbounded, Excluded), Unbounded);
            self.swept_to = self.line.range(rest).next().copied();
            match self.swept_to {
                Some((_, id)) => self.misses_left -= usize::from(self.advance(id, now, &mut room)),
                None => self.misses_left = 0,
            }
        }
    }
}
