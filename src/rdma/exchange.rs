//! Datagram rsockets. A datagram goes by UDP, with a header that names our unreliable datagram (UD) queue pair, until
//! the destination has named its own. From then on it goes by UD.
//!
//! The UDP socket is read and answered only during the program's calls. Until then, a peer simply goes on with UDP.

use std::collections::{BTreeMap, VecDeque};
use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::datagram::{Recipient, UdPort, UdTarget};
use super::route::RouteQuery;
use crate::config::Sizes;
use crate::proto::datagram::{self, BUFFER, UdpHeader};
use crate::runtime::notify::{READABLE, Source};
use crate::sys::{Errno, Lock, Result, by_number, rdmacm, sockaddr};

/// Beyond this, the destination that has been silent for longest is forgotten, and starts again on UDP.
pub const MAX_DESTINATIONS: usize = 1024;
/// The most local addresses that get a queue pair.
const MAX_PORTS: usize = 16;
/// The most paths that are resolved at once.
const MAX_QUERIES: usize = 4;
/// The most datagrams that wait for the program. Later ones are dropped, as UDP's would be.
const MAX_QUEUED: usize = 1024;
/// A destination must name its queue pair again after this long. It may have restarted, and UD reports no errors.
const QUEUE_PAIR_VALID_FOR: Duration = Duration::from_secs(5);
const UDP_BATCH: usize = 64;

/// What has arrived, by either path.
pub struct Inbox {
    source: Arc<Source>,
    pub queue: Lock<VecDeque<(SocketAddr, Vec<u8>)>>,
    /// A connected socket's peer. Datagrams from others are dropped.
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
        if let Some((from, payload)) = datagram::parse_ud(message) {
            self.push(sockaddr::unmapped(from), payload);
        }
    }
}

/// How datagrams reach a destination that has named a queue pair.
enum Path {
    Unknown,
    Resolving(Box<RouteQuery>),
    Ud(UdTarget),
    UdpOnly,
}

struct Destination {
    /// Our address, as the destination sees it.
    local: SocketAddr,
    /// The number of its queue pair, or 0 if it has named none.
    queue_pair: u32,
    /// When it last sent us a UDP datagram, or else when we first wrote to it.
    last_heard: Instant,
    path: Path,
}

/// One process's side of a socket.
pub struct Exchange {
    inbox: Arc<Inbox>,
    is_v6: bool,
    pub sizes: Sizes,
    ports: BTreeMap<IpAddr, Option<Arc<UdPort>>>,
    destinations: BTreeMap<SocketAddr, Destination>,
    /// An error that the kernel has reported, and that the program has not been given yet.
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
                    .min_by_key(|(_, known)| known.last_heard)
                    .map(|(address, _)| *address);
                if let Some(oldest) = oldest {
                    self.destinations.remove(&oldest);
                }
            }
            if !self.ports.contains_key(&local.ip()) && self.ports.len() < MAX_PORTS {
                let open = || UdPort::open(local, &self.sizes, Arc::downgrade(&self.inbox) as _).ok();
                self.ports.insert(
                    local.ip(),
                    (!local.ip().is_loopback() && rdmacm::is_present()).then(open).flatten(),
                );
            }
            self.destinations.insert(
                peer,
                Destination { local, queue_pair: 0, last_heard: Instant::now(), path: Path::Unknown },
            );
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
            let (Path::Resolving(query), Some(Some(port))) =
                (&mut destination.path, self.ports.get(&destination.local.ip()))
            else {
                continue;
            };
            match query.poll().transpose() {
                None => queries += 1,
                Some(route) => {
                    let target =
                        route.and_then(|route| port.target(route.0.first().ok_or(Errno::HOSTUNREACH)?));
                    destination.path = target.map_or(Path::UdpOnly, Path::Ud);
                }
            }
        }
        let is_due = |destination: &&mut Destination| {
            matches!(destination.path, Path::Unknown) && queries < MAX_QUERIES
        };
        if let Some(destination) = self.destinations.get_mut(&peer).filter(is_due) {
            destination.path = RouteQuery::start(destination.local, peer)
                .map_or(Path::UdpOnly, |query| Path::Resolving(query.into()));
        }
    }

    /// Sends a datagram, and returns true if it went by UD. It gives EAGAIN while the kernel has no room.
    pub fn send(&mut self, fd: RawFd, peer: SocketAddr, payload: &[&[u8]]) -> Result<bool> {
        let len: usize = payload.iter().map(|part| part.len()).sum();
        if len > datagram::max_payload(peer.is_ipv6()) {
            return Err(Errno::MSGSIZE);
        }
        let is_known = |destination: &Destination| {
            destination.queue_pair != 0 && destination.last_heard.elapsed() < QUEUE_PAIR_VALID_FOR
        };
        if !is_known(self.destination(fd, peer)?.0) {
            self.pump(fd);
        }
        if let Some(errno) = self.error.take() {
            return Err(errno);
        }
        if let (destination, Some(port)) = self.destination(fd, peer)?
            && is_known(destination)
        {
            let header = datagram::ud_header(destination.local);
            match &destination.path {
                Path::Ud(target)
                    if header.len() + len <= target.mtu
                        && port.send(target, destination.queue_pair, &header, payload) =>
                {
                    return Ok(true);
                }
                Path::Unknown | Path::Resolving(_) => self.resolve(peer),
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
                Err(errno) => {
                    self.error = Some(errno);
                    return;
                }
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
                    || (destination.last_heard.elapsed() >= QUEUE_PAIR_VALID_FOR
                        && matches!(destination.path, Path::UdpOnly))
                {
                    destination.path = Path::Unknown;
                }
                destination.queue_pair = header.queue_pair;
                destination.last_heard = Instant::now();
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
