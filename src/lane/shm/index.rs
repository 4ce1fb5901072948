//! Leads from a connection to the groups in which its other end may be.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use smallvec::SmallVec;

use super::group::Group;
use crate::lane::link::{Observer, tell_change};
use crate::proto::lane::group::directory::SlotId;
use crate::proto::lane::group::offer::Tenancy;
use crate::proto::lane::handshake::{Address, Pair};

/// A connection is offered to this many of the processes that serve its address, the most recently useful first.
const MOST_OFFERS: usize = 16;
/// A server is forgotten once it has let this many times its share of the offers pass, in a row.
const MOST_MISSES: usize = 16;

/// An offer of a peer's, which may since have been withdrawn.
#[derive(Clone)]
pub struct PeerOffer {
    pub group: Arc<Group>,
    pub slot: SlotId,
    pub tenancy: Tenancy,
    pub cookie: u64,
}

struct Server {
    group: Arc<Group>,
    misses: usize,
}

#[derive(Default)]
pub struct Index {
    /// The offers for each connection. A group has at most one for each of its slots, and cannot displace another's.
    offers: BTreeMap<(Pair, u64, u16), PeerOffer>,
    /// The processes that have accepted this one's connections to each address.
    servers: BTreeMap<Address, Vec<Server>>,
    /// The ends that are looking for their peers, each under its connection and whether it is the client.
    waiting: BTreeMap<(Pair, bool), Weak<dyn Observer>>,
}

impl Index {
    pub fn add_offer(&mut self, pair: Pair, offer: PeerOffer) {
        self.offers.insert((pair, offer.group.serial, offer.slot.index), offer);
        if let Some(server) = self.waiting.get(&(pair, false)) {
            tell_change(server);
        }
    }

    pub fn remove_offer(&mut self, pair: Pair, group: &Group, slot: SlotId) {
        self.offers.remove(&(pair, group.serial, slot.index));
    }

    /// Lists one offer from each group that has made any for this connection.
    pub fn offers_for(&self, pair: Pair) -> SmallVec<[PeerOffer; 2]> {
        let mut found = SmallVec::new();
        let mut from = Some(0);
        // A client makes one offer at a time, so only its latest can still stand.
        while let Some(serial) = from
            && let Some((&(_, serial, _), _)) =
                self.offers.range((pair, serial, 0)..=(pair, u64::MAX, u16::MAX)).next()
        {
            let of_group = self.offers.range((pair, serial, 0)..=(pair, serial, u16::MAX)).take(MOST_OFFERS);
            found.extend(
                of_group.map(|(_, offer)| offer).max_by_key(|offer| offer.tenancy.generation).cloned(),
            );
            from = serial.checked_add(1);
        }
        found
    }

    /// Notes that the group's peer has just been shown to serve this address.
    pub fn add_server(&mut self, address: Address, group: &Arc<Group>) {
        let servers = self.servers.entry(address).or_default();
        let known = servers.iter().position(|server| Arc::ptr_eq(&server.group, group));
        let server = known.map_or_else(|| group.clone(), |at| servers.remove(at).group);
        servers.push(Server { group: server, misses: 0 });
        if known.is_none() {
            let to_address = self.waiting.range(([address, [0; 18]], false)..=([address, [0xFF; 18]], true));
            to_address.filter(|((_, is_client), _)| *is_client).for_each(|(_, client)| tell_change(client));
        }
    }

    /// Notes that the group's peer has not taken an offer for this address.
    pub fn add_miss(&mut self, address: Address, group: &Arc<Group>) {
        let Some(servers) = self.servers.get_mut(&address) else { return };
        let most = MOST_MISSES * servers.len().min(MOST_OFFERS);
        if let Some(at) = servers.iter().rposition(|server| Arc::ptr_eq(&server.group, group)) {
            servers[at].misses += 1;
            if servers[at].misses > most {
                servers.remove(at);
            }
        }
    }

    pub fn servers_of(&self, address: Address) -> impl ExactSizeIterator<Item = &Arc<Group>> {
        let servers = self.servers.get(&address).map_or(&[][..], Vec::as_slice);
        servers.iter().rev().take(MOST_OFFERS).map(|server| &server.group)
    }

    pub fn set_waiting(&mut self, pair: Pair, is_client: bool, observer: Option<Weak<dyn Observer>>) {
        match observer {
            Some(observer) => self.waiting.insert((pair, is_client), observer),
            None => self.waiting.remove(&(pair, is_client)),
        };
    }

    pub fn remove_group(&mut self, group: &Arc<Group>) {
        self.offers.retain(|_, offer| !Arc::ptr_eq(&offer.group, group));
        self.servers.retain(|_, servers| {
            servers.retain(|server| !Arc::ptr_eq(&server.group, group));
            !servers.is_empty()
        });
    }
}
