//! Datagram rsockets. Each goes by UDP, with a header that names our UD queue pair, until the destination has
//! named its own; and then by UD.
//!
//! The UDP side moves only in the program's calls. Until it does, a peer simply goes on with UDP.

use std::collections::{BTreeMap, VecDeque};
use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::config::Sizes;
use crate::proto::datagram::{self, BUFFER, UdpHeader};
use crate::rdma::{self, Recipient, RouteQuery, UdPort, UdTarget};
use crate::runtime::notify::{READABLE, Source};
use crate::sys::{Errno, Lock, Result, by_number, sockaddr};

/// Beyond this, the destination that has been silent for longest is forgotten, and starts again on UDP.
pub const MAX_DESTINATIONS: usize = 1024;
/// Local addresses with a queue pair, and paths being resolved at once.
const MAX_PORTS: usize = 16;
const MAX_QUERIES: usize = 4;
/// Datagrams that the program has not read. Later ones are dropped, as UDP's would be.
const MAX_QUEUED: usize = 1024;
/// A destination's queue pair is believed for this long. It may have restarted, and UD would never tell.
const BELIEF: Duration = Duration::from_secs(5);
const UDP_BATCH: usize = 64;

/// What has arrived, by either path.
pub struct Inbox {
    source: Arc<Source>,
    pub queue: Lock<VecDeque<(SocketAddr, Vec<u8>)>>,
    /// A connected socket hears nobody else.
    pub peer: Lock<Option<SocketAddr>>,
}

impl Inbox {
    pub fn new(source: Arc<Source>) -> Arc<Self> {
        Arc::new(Self { source, queue: Lock::default(), peer: Lock::default() })
    }

    fn push(&self, mut from: SocketAddr, payload: &[u8]) {
        match *self.peer.lock() {
            Some(peer) if (peer.ip(), peer.port()) != (from.ip(), from.port()) => return,
            peer => from = peer.unwrap_or(from),
        }
        let mut queue = self.queue.lock();
        if queue.len() < MAX_QUEUED {
            queue.push_back((from, payload.into()));
            drop(queue);
            self.source.notify(READABLE);
        }
    }
}

impl Recipient for Inbox {
    fn deliver(&self, message: &[u8]) {
        datagram::parse_ud(message)
            .into_iter()
            .for_each(|(from, payload)| self.push(sockaddr::unmapped(from), payload));
    }
}

enum Way {
    Unknown,
    Resolving(Box<RouteQuery>),
    Ud(UdTarget),
    UdpOnly,
}

struct Destination {
    /// Our address, as it sees it.
    local: SocketAddr,
    /// Its queue pair, or 0; and when it last said so, or was first written to.
    queue_pair: u32,
    heard: Instant,
    way: Way,
}

/// One process's side of a socket.
pub struct Exchange {
    inbox: Arc<Inbox>,
    is_v6: bool,
    pub sizes: Sizes,
    ports: BTreeMap<IpAddr, Option<Arc<UdPort>>>,
    destinations: BTreeMap<SocketAddr, Destination>,
    /// What the kernel has reported, and the program has not had.
    pub error: Option<Errno>,
}

impl Exchange {
    pub fn new(inbox: Arc<Inbox>, is_v6: bool, sizes: Sizes) -> Self {
        Self { inbox, is_v6, sizes, ports: BTreeMap::new(), destinations: BTreeMap::new(), error: None }
    }

    fn own_address(&self, fd: RawFd, peer: SocketAddr) -> Result<SocketAddr> {
        if sockaddr::name_of(fd)?.port() == 0 {
            by_number::bind(fd, sockaddr::wildcard(self.is_v6, 0))?;
        }
        Ok(sockaddr::source_for(sockaddr::unmapped(sockaddr::name_of(fd)?), peer))
    }

    fn destination(&mut self, fd: RawFd, peer: SocketAddr) -> Result<(&mut Destination, Option<&UdPort>)> {
        if !self.destinations.contains_key(&peer) {
            let local = self.own_address(fd, peer)?;
            if self.destinations.len() >= MAX_DESTINATIONS {
                let oldest = self
                    .destinations
                    .iter()
                    .min_by_key(|(_, known)| known.heard)
                    .map(|(address, _)| *address);
                oldest.and_then(|oldest| self.destinations.remove(&oldest));
            }
            if !self.ports.contains_key(&local.ip()) && self.ports.len() < MAX_PORTS {
                let open = || UdPort::open(local, &self.sizes, Arc::downgrade(&self.inbox) as _).ok();
                self.ports.insert(
                    local.ip(),
                    (!local.ip().is_loopback() && rdma::is_available()).then(open).flatten(),
                );
            }
            self.destinations
                .insert(peer, Destination { local, queue_pair: 0, heard: Instant::now(), way: Way::Unknown });
        }
        let destination = self.destinations.get_mut(&peer).ok_or(Errno::IO)?;
        let port = self.ports.get(&destination.local.ip()).and_then(Option::as_deref);
        Ok((destination, port))
    }

    fn send_udp(&mut self, fd: RawFd, peer: SocketAddr, is_reply: bool, payload: &[&[u8]]) -> Result<()> {
        let to = sockaddr::as_seen_by(self.is_v6, peer);
        let (destination, port) = self.destination(fd, peer)?;
        let header = UdpHeader { is_reply, queue_pair: port.map_or(0, UdPort::number) }
            .to_bytes(destination.local.ip());
        let parts: SmallVec<[IoSlice; 8]> =
            [&header[..]].into_iter().chain(payload.iter().copied()).map(IoSlice::new).collect();
        by_number::send_to(fd, to, &parts).map(drop)
    }

    /// Moves the paths that are being resolved along, and starts on this peer's if it has named a queue pair.
    fn resolve(&mut self, peer: SocketAddr) {
        let mut queries = 0;
        for destination in self.destinations.values_mut() {
            let (Way::Resolving(query), Some(Some(port))) =
                (&mut destination.way, self.ports.get(&destination.local.ip()))
            else {
                continue;
            };
            match query.poll().transpose() {
                None => queries += 1,
                Some(route) => {
                    let target =
                        route.and_then(|route| port.target(route.0.first().ok_or(Errno::HOSTUNREACH)?));
                    destination.way = target.map_or(Way::UdpOnly, Way::Ud);
                }
            }
        }
        let is_due =
            |destination: &&mut Destination| matches!(destination.way, Way::Unknown) && queries < MAX_QUERIES;
        if let Some(destination) = self.destinations.get_mut(&peer).filter(is_due) {
            destination.way = RouteQuery::start(destination.local, peer)
                .map_or(Way::UdpOnly, |query| Way::Resolving(query.into()));
        }
    }

    /// True if it went by UD. It gives EAGAIN while the kernel has no room.
    pub fn send(&mut self, fd: RawFd, peer: SocketAddr, payload: &[&[u8]]) -> Result<bool> {
        let len: usize = payload.iter().map(|part| part.len()).sum();
        if len > datagram::max_payload(peer.is_ipv6()) {
            return Err(Errno::MSGSIZE);
        }
        let is_known =
            |destination: &Destination| destination.queue_pair != 0 && destination.heard.elapsed() < BELIEF;
        if !is_known(self.destination(fd, peer)?.0) {
            self.pump(fd);
        }
        self.error.take().map_or(Ok(()), Err)?;
        if let (destination, Some(port)) = self.destination(fd, peer)?
            && is_known(destination)
        {
            let header = datagram::ud_header(destination.local);
            match &destination.way {
                Way::Ud(target)
                    if header.len() + len <= target.mtu
                        && port.send(target, destination.queue_pair, &header, payload) =>
                {
                    return Ok(true);
                }
                Way::Unknown | Way::Resolving(_) => self.resolve(peer),
                _ => {}
            }
        }
        self.send_udp(fd, peer, false, payload).map(|()| false)
    }

    /// Takes in what has come by UDP, and answers it.
    pub fn pump(&mut self, fd: RawFd) {
        let (mut bytes, room) = ([0; BUFFER], MAX_QUEUED - self.inbox.queue.lock().len());
        for _ in 0..UDP_BATCH.min(room) {
            let (len, from) = match by_number::receive_from(fd, &mut bytes) {
                Ok((len, from)) => (len, from.and_then(|from| SocketAddr::try_from(from).ok())),
                Err(Errno::AGAIN) => return,
                Err(errno) => return self.error = Some(errno),
            };
            let (Some(bytes), Some(seen)) = (bytes.get(..len), from) else { continue };
            let from = sockaddr::unmapped(seen);
            let Some((header, payload)) =
                UdpHeader::parse(bytes, from.is_ipv6()).or_else(|| UdpHeader::parse(bytes, seen.is_ipv6()))
            else {
                continue;
            };
            if let Ok((destination, _)) = self.destination(fd, from) {
                // A path that failed is worth another try only for a new peer, or after a while.
                if destination.queue_pair != header.queue_pair
                    || (destination.heard.elapsed() >= BELIEF && matches!(destination.way, Way::UdpOnly))
                {
                    destination.way = Way::Unknown;
                }
                (destination.queue_pair, destination.heard) = (header.queue_pair, Instant::now());
            }
            if !header.is_reply {
                self.inbox.push(from, payload);
                let _ = self.send_udp(fd, from, true, &[]);
            }
        }
    }

    /// The socket's own address has changed.
    pub fn forget_destinations(&mut self) {
        self.destinations.clear();
    }

    pub fn close(&mut self) {
        self.forget_destinations();
        std::mem::take(&mut self.ports).into_values().flatten().for_each(|port| port.close());
    }
}
