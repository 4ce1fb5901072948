//! How one connection gets a lane in a group with another host. It is done inside the program's own calls.
//!
//! The client offers a slot to each process that has served that address before, and the one that has the other end
//! claims it. If the two processes have no group yet, a search has the progress thread set one up.

use std::cmp::Reverse;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::context::Context;
use super::dial::Wish;
use super::group::Notifier;
use super::link::RdmaLink;
use super::listeners::{self, Listening};
use super::waiting::{self, Failure};
use super::{groups, manager};
use crate::lane::link::{Link, Observer, Rendezvous, RendezvousResult};
use crate::lane::traffic::{Traffic, Way};
use crate::proto::lane::Obstacle;
use crate::proto::lane::handshake::Ends;
use crate::status::Reason;
use crate::sys::clock;

/// A connection is offered to this many of the servers that were last heard from, and to twice as many in all.
const MOST_SERVERS: usize = 16;
/// A server that has become busy by writing this much waits before it dials, since its client has yet to read it. So does
/// one that may be about to get an offer.
const BULK: u64 = 64 << 10;
const GRACE: Duration = Duration::from_millis(10);

pub struct Join {
    ends: Ends,
    context: Context,
    observer: Weak<dyn Observer>,
    traffic: Arc<Traffic>,
    offers: SmallVec<[RdmaLink; 2]>,
    search: Option<Search>,
}

struct Search {
    failure: Failure,
    deadline: Instant,
    listening: Option<Listening>,
}

impl Join {
    pub fn new(fd: RawFd, ends: Ends, observer: Weak<dyn Observer>, traffic: Arc<Traffic>) -> Self {
        Self {
            ends,
            context: Context::of(fd, &ends),
            observer,
            traffic,
            offers: SmallVec::new(),
            search: None,
        }
    }

    fn poll_client(&mut self) -> Option<RdmaLink> {
        self.offers.retain(|offer| offer.is_claimed().is_some());
        if let Some(at) = self.offers.iter().position(|offer| offer.is_claimed() == Some(true)) {
            return Some(self.offers.swap_remove(at));
        }
        let mut servers = groups::partners(&self.ends);
        servers.sort_by_cached_key(|group| Reverse(group.last_joined.load(Relaxed)));
        for group in servers.iter().filter(|group| group.context == self.context).take(MOST_SERVERS) {
            if self.offers.len() >= 2 * MOST_SERVERS
                || self.offers.iter().any(|offer| Arc::ptr_eq(&offer.group, group))
            {
                continue;
            }
            // A busy connection also joins a group whose rail is down, to move there when that comes back.
            let offer = RdmaLink::new(group, Notifier::new(self.observer.clone()), |state, notifier| {
                let is_useful =
                    state.obstacle.is_none_or(|reason| self.search.is_some() && reason != Reason::Rendezvous);
                is_useful.then(|| state.mux.offer(self.ends.ports(), notifier))?
            });
            self.offers.extend(offer);
        }
        self.offers.iter_mut().for_each(RdmaLink::flush);
        None
    }

    fn poll_server(&self) -> Option<RdmaLink> {
        groups::partners(&self.ends).iter().filter(|group| group.context == self.context).find_map(|group| {
            let notifier = Notifier::new(self.observer.clone());
            RdmaLink::new(group, notifier, |state, notifier| state.mux.claim(self.ends.ports(), notifier))
        })
    }

    /// Why a search has come to its deadline with no word from anybody.
    fn reason_for_silence(&self) -> Reason {
        let groups = groups::between(&self.ends, |group| group.context == self.context);
        let is_connecting =
            groups.iter().any(|group| group.look(|state| state.obstacle == Some(Reason::Rendezvous)));
        if is_connecting { Reason::NoAnswer } else { Reason::PeerHasNoRsock }
    }
}

impl Rendezvous for Join {
    fn poll(&mut self, _: RawFd) -> Option<Result<Box<dyn Link>, Reason>> {
        if let Some(link) = if self.ends.is_client { self.poll_client() } else { self.poll_server() } {
            link.group.last_joined.store(clock::coarse_millis(), Relaxed);
            if let Some(search) = &mut self.search {
                search.listening = None;
            }
            return Some(Ok(Box::new(link)));
        }
        let search = self.search.as_ref()?;
        let failure = search.failure.take().map(|Err(reason)| reason);
        failure.or_else(|| (search.deadline <= Instant::now()).then(|| self.reason_for_silence())).map(Err)
    }

    fn search_until(&mut self, fd: RawFd, deadline: Instant) -> Result<(), Reason> {
        if self.search.is_some() {
            return Ok(());
        }
        let listening = self.ends.is_client.then(|| Listening::open(fd, &self.ends));
        // An offer needs no port of ours, so the lack of one ends only a search that has made none.
        let listening = match listening.transpose() {
            Err(_) if groups::has_group_with(&self.ends) => None,
            listening => listening?,
        };
        let failure = RendezvousResult::new(self.observer.clone());
        waiting::add(&self.ends, failure.clone());
        if let Some(reason) = listening.as_ref().and_then(Listening::take_failure) {
            failure.put(Err(reason));
        }
        self.search = Some(Search { failure, deadline, listening });
        if self.ends.is_client {
            manager::start()?;
            waiting::wake(&self.ends);
            return Ok(());
        }
        let waits = self.traffic.moved(Way::Out) >= BULK || groups::has_group_with(&self.ends);
        manager::wish(Wish::new(self.ends, self.context, None, if waits { GRACE } else { Duration::ZERO }))
    }

    fn deadline(&self) -> Option<Instant> {
        self.search.as_ref().map(|search| search.deadline)
    }
}

impl Drop for Join {
    fn drop(&mut self) {
        if let Some(search) = self.search.take() {
            waiting::remove(&self.ends, &search.failure);
            if let Some(listening) = search.listening {
                listening.linger();
            }
        }
    }
}

/// Lets the peer know why the connection `fd` gets no lane, where the peer could not tell by itself.
pub fn decline(fd: RawFd, ends: &Ends, obstacle: Obstacle) {
    /// A server says so at most once a second, since that takes a connection.
    static LAST_SAID: AtomicU64 = AtomicU64::new(0);
    let second = clock::coarse_millis() / 1000;
    if ends.is_client {
        if let (Ok(listening), Ok(())) = (Listening::open(fd, ends), manager::start()) {
            listening.decline(obstacle);
        }
    } else if obstacle != Obstacle::PROTECTED && LAST_SAID.swap(second, Relaxed) != second {
        let _ = manager::wish(Wish::new(*ends, Context::of(fd, ends), Some(obstacle), GRACE));
    }
}

/// Gives up what this process has on a client's port, which the program is about to bind.
pub fn release_port(port: u16) {
    listeners::close_port(port);
    groups::end_idle_groups_if(|group| group.context.hosts.is_client && group.port == port);
}
