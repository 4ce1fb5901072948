//! How one connection gets a lane in a link group. It takes no thread and no mapping, so it is done inside the
//! program's own calls.
//!
//! The client offers a slot to each process that has served that address before, and the one that has the other end
//! claims it. Each end first asks the kernel whether the group's user owns the very socket that the peer has named. If
//! the two processes have no group yet, a search sets one up. If that has only proved the site key, the slot is offered
//! in that group alone, and goes on `trial`.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Instant;

use smallvec::SmallVec;

use super::engine::SearchHandle;
use super::group::Group;
use super::groups::{self, GROUPS};
use super::link::{Owner, ShmLink};
use super::rendezvous::Found;
use super::slot::Slot;
use super::trial::SlotOnTrial;
use crate::config::settings;
use crate::lane::link::{Link, Rendezvous, Trial};
use crate::proto::lane::chain::challenge::Standing;
use crate::proto::lane::group::offer::Offer;
use crate::proto::lane::handshake::{Ends, Pair};
use crate::runtime::progress;
use crate::status::Reason;
use crate::sys::tcp::{self, Identity};

/// A connection makes no more offers than this at once, however many new servers turn up while it waits.
const MOST_OFFERS: usize = 32;
/// A busy client wakes the servers that it makes offers to, if there are no more than this.
const FEW_SERVERS: usize = 2;

/// Whether a client knows a process that serves its address, or a server has been offered a slot.
pub fn has_partner(ends: &Ends) -> bool {
    let (groups, pair) = (GROUPS.get(), ends.pair());
    if !groups::any_exists() {
        false
    } else if ends.is_client {
        groups.index().servers_of(pair[0]).len() > 0
    } else {
        groups.collect();
        groups.offers_for(pair).next().is_some()
    }
}

pub struct Join {
    ends: Ends,
    /// The name under which the connection is offered.
    pair: Pair,
    /// The group whose peer has proved the site key for this connection.
    keyed_group: Option<Arc<Group>>,
    trial: Option<SlotOnTrial>,
    /// The kernel's number for this end's socket.
    cookie: u64,
    owner: Owner,
    offers: SmallVec<[Slot; 2]>,
    /// The groups whose peers have named a socket that is not theirs.
    refused: SmallVec<[u64; 2]>,
    search: Option<SearchHandle>,
    /// This is set once a search has begun.
    deadline: Option<Instant>,
}

impl Join {
    pub fn new(fd: RawFd, ends: Ends, owner: Owner) -> Result<Self, Reason> {
        let cookie = tcp::cookie(fd).map_err(|_| Reason::NoSocketDiagnostics)?;
        let (offers, refused) = (SmallVec::new(), SmallVec::new());
        Ok(Self {
            ends,
            pair: ends.pair(),
            keyed_group: None,
            trial: None,
            cookie,
            owner,
            offers,
            refused,
            search: None,
            deadline: None,
        })
    }

    /// Whether the kernel says that the group's user owns the other end, and that this is the socket with `cookie`.
    fn is_proved(&mut self, group: &Group, cookie: u64) -> bool {
        let claimed = Identity { user: group.credentials.user, cookie };
        let is_proved = !self.refused.contains(&group.serial)
            && GROUPS.get().identify(self.ends.peer, self.ends.local) == Ok(claimed)
            && group.is_open();
        if !is_proved && !self.refused.contains(&group.serial) {
            self.refused.push(group.serial);
        }
        is_proved
    }

    /// Makes an offer in this group, unless there is one already.
    fn offer_in(&mut self, group: &Arc<Group>, is_urgent: bool) -> Option<()> {
        if self.refused.contains(&group.serial)
            || self.offers.iter().any(|slot| Arc::ptr_eq(&slot.group, group))
        {
            return Some(());
        }
        let offer = Offer { pair: self.pair, cookie: self.cookie };
        let slot = Slot::offer(group, &offer, &self.owner.observer)?;
        slot.waker.mark(is_urgent);
        self.offers.push(slot);
        Some(())
    }

    /// A first write is waiting for the lane, or this end is busy and has been waiting for its peer.
    fn is_urgent(&self) -> bool {
        settings().upgrade_after == 0 || self.deadline.is_some()
    }

    fn poll_client(&mut self) -> Option<Slot> {
        let (groups, address) = (GROUPS.get(), self.ends.pair()[0]);
        while let Some((at, cookie)) =
            self.offers.iter().enumerate().find_map(|(at, slot)| Some((at, slot.answer()?)))
        {
            let slot = self.offers.swap_remove(at);
            if self.is_proved(&slot.group, cookie) {
                groups.index().add_server(address, &slot.group);
                return Some(slot);
            }
            groups.index().add_miss(address, &slot.group);
        }
        self.offers.retain(|slot| !slot.group.is_gone());
        let servers: SmallVec<[_; 4]> = groups.index().servers_of(address).cloned().collect();
        let is_urgent = self.is_urgent() && servers.len() <= FEW_SERVERS;
        for group in servers.iter().take(MOST_OFFERS.saturating_sub(self.offers.len())) {
            self.offer_in(group, is_urgent);
        }
        None
    }

    fn poll_server(&mut self) -> Option<Slot> {
        GROUPS.get().offers_for(self.pair).find_map(|offer| {
            let is_keyed = self.keyed_group.as_ref().map(|group| Arc::ptr_eq(group, &offer.group));
            is_keyed.unwrap_or_else(|| self.is_proved(&offer.group, offer.cookie)).then_some(())?;
            let slot =
                Slot::claim(&offer.group, (offer.slot, offer.tenancy), self.cookie, &self.owner.observer)?;
            GROUPS.get().index().remove_offer(self.pair, &offer.group, offer.slot);
            slot.waker.mark(self.is_urgent());
            Some(slot)
        })
    }

    /// Acts on the end of the search. The peer is in the group that it has found, and is waiting for an offer.
    fn poll_search(&mut self) -> Result<(), Reason> {
        let Some(outcome) = self.search.as_ref().and_then(SearchHandle::poll) else { return Ok(()) };
        self.search = None;
        let Found { group, connection_name } = outcome?;
        if let Some(name) = connection_name {
            self.offers.clear();
            let mut index = GROUPS.get().index();
            index.set_waiting(std::mem::replace(&mut self.pair, name), self.ends.is_client, None);
            index.set_waiting(name, self.ends.is_client, Some(self.owner.observer.clone()));
            self.keyed_group = Some(group.clone());
        }
        if self.ends.is_client {
            self.offer_in(&group, false).ok_or(Reason::GroupFull)?;
            let in_group = self.offers.iter().filter(|slot| Arc::ptr_eq(&slot.group, &group));
            in_group.for_each(|slot| slot.waker.mark(true));
        }
        Ok(())
    }

    /// Gives the slot once it has been claimed, and has passed its challenge.
    fn poll_trial(&mut self, fd: RawFd) -> Result<Option<Slot>, Reason> {
        if self.trial.is_none() {
            let is_claimed = self.offers.first().is_some_and(|slot| slot.answer().is_some());
            let slot = if self.ends.is_client {
                is_claimed.then(|| self.offers.remove(0))
            } else {
                self.poll_server()
            };
            // Questions are answered promptly only once the socket has heard of the trial.
            self.trial = slot.map(SlotOnTrial::new).inspect(|_| progress::kick());
        }
        match self.trial.as_mut().map(|trial| trial.advance(fd)) {
            Some(Standing::Passed) => Ok(self.trial.take().map(|trial| trial.slot)),
            Some(Standing::Failed) => Err(Reason::FailedChallenge),
            Some(Standing::Open) | None => Ok(None),
        }
    }
}

impl Rendezvous for Join {
    fn poll(&mut self, fd: RawFd) -> Option<Result<Box<dyn Link>, Reason>> {
        let searched = self.poll_search();
        let (slot, at_deadline) = match (&self.keyed_group, self.ends.is_client) {
            (Some(_), _) => (self.poll_trial(fd), Reason::FailedChallenge),
            (None, true) => (Ok(self.poll_client()), Reason::PeerHasNoRsock),
            (None, false) => (Ok(self.poll_server()), Reason::PeerHasNoRsock),
        };
        match (slot, searched) {
            (Ok(Some(slot)), _) => Some(Ok(Box::new(ShmLink::new(slot, &self.owner)))),
            (Err(reason), _) | (_, Err(reason)) => Some(Err(reason)),
            (Ok(None), Ok(())) => {
                self.deadline().filter(|at| *at <= Instant::now()).map(|_| Err(at_deadline))
            }
        }
    }

    fn trial(&mut self) -> Option<&mut dyn Trial> {
        Some(self.trial.as_mut()?)
    }

    fn search_until(&mut self, _: RawFd, deadline: Instant) -> Result<(), Reason> {
        if self.deadline.is_none() {
            let observer = self.owner.observer.clone();
            self.deadline = Some(deadline);
            GROUPS.get().index().set_waiting(self.ends.pair(), self.ends.is_client, Some(observer.clone()));
            self.search = Some(SearchHandle::start(self.ends, deadline, observer)?);
        }
        Ok(())
    }

    /// A search that is still going on reports its own failure.
    fn deadline(&self) -> Option<Instant> {
        self.deadline.filter(|_| self.search.is_none())
    }
}

impl Drop for Join {
    fn drop(&mut self) {
        let (mut index, pair) = (GROUPS.get().index(), self.pair);
        if self.deadline.is_some() {
            index.set_waiting(pair, self.ends.is_client, None);
        }
        for slot in self.offers.iter().filter(|slot| slot.answer().is_none()) {
            index.add_miss(pair[0], &slot.group);
        }
    }
}
