//! The providers that come with rsock.

use std::collections::BTreeMap;
use std::net::{IpAddr, UdpSocket};
use std::time::Duration;

use zerocopy::FromZeros;

use super::network::{self, is_link_local, scoped};
use super::{Address, Failure, Found, Lookup, Port, Provider, State, files};
use crate::cm::{Dialer, PortSpace};
use crate::config::Settings;
use crate::proto::route::{EXACTLY, Path, Route, USABLE};
use crate::runtime::guard;
use crate::sys::{Errno, sockaddr};

/// Gives names and IP addresses their GIDs, from ibacm's hosts file.
#[derive(Clone, Debug, Default)]
pub struct Hosts(BTreeMap<Address, [u8; 16]>);

impl Hosts {
    /// Parses lines of `name-or-IP GID`. Also returns the numbers of the lines that were skipped.
    pub fn parse(text: &str) -> (Self, Vec<usize>) {
        let (hosts, skipped) = files::parse_hosts_file(text);
        (Self(hosts.into_iter().rev().collect()), skipped)
    }
}

impl Provider for Hosts {
    fn name(&self) -> &str {
        "static"
    }

    fn serves(&self, _: &Port) -> bool {
        true
    }

    fn resolve(&self, _: &State, lookup: &Lookup<'_>) -> Result<Found, Failure> {
        self.0.get(lookup.destination).map(|gid| Found::Alias(Address::Gid(*gid))).ok_or(Failure::NoData)
    }
}

/// Makes RoCE paths from the routing and neighbour tables, with the traffic class and MTU that rules give them.
pub struct Roce(Settings);

/// The kernel's default hop limit.
const HOP_LIMIT: u8 = 64;
/// The kernel's default packet lifetime, which is 2^16 times 4.096 µs, or about a quarter of a second.
const LIFETIME: u8 = 16;
const DISCARD_PORT: u16 = 9;

impl Roce {
    /// Makes a provider that follows the rules of these settings.
    pub fn new(settings: &Settings) -> Self {
        Self(settings.clone())
    }
}

fn ip_of(address: &Address) -> Option<IpAddr> {
    match address {
        Address::Ip(ip) => Some(*ip),
        Address::Gid(gid) => Some(IpAddr::from(*gid).to_canonical()),
        _ => None,
    }
}

fn gid_of(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

/// Waits until the kernel knows a neighbour. If it does not yet, an empty datagram makes it send an ARP request or a
/// neighbour solicitation.
fn await_neighbour(ip: IpAddr, link: u32, timeout: Duration) -> Result<(), Failure> {
    let mut has_asked = false;
    let found = network::wait_for(timeout, |network, _| {
        let is_known =
            network.neighbours.iter().any(|neighbour| (neighbour.link, neighbour.ip) == (link, ip));
        if !is_known && !std::mem::replace(&mut has_asked, true) {
            let _ = crate::sys::own_fd::opening_own_fds(|| {
                UdpSocket::bind(sockaddr::wildcard(ip.is_ipv6(), 0))?
                    .send_to(&[], scoped(ip, DISCARD_PORT, link))
            });
        }
        Ok(is_known.then_some(()))
    });
    found.map_err(|errno| if errno == Errno::TIMEDOUT { Failure::TimedOut } else { Failure::NotConnected })
}

impl Provider for Roce {
    fn name(&self) -> &str {
        "roce"
    }

    fn serves(&self, port: &Port) -> bool {
        port.is_ethernet
    }

    fn resolve(&self, _: &State, lookup: &Lookup<'_>) -> Result<Found, Failure> {
        let (port, peer) = (&lookup.endpoint.port, ip_of(lookup.destination).ok_or(Failure::NoData)?);
        let entry_of = |ip| port.gids.iter().find(|entry| entry.gid == gid_of(ip));
        let source = lookup.source.and_then(ip_of);
        if source.is_some_and(|source| source.is_ipv4() != peer.is_ipv4())
            || peer.is_multicast()
            || peer.is_unspecified()
        {
            return Err(Failure::DestinationAddress);
        }
        let scope = source
            .map_or(port.gids.first(), entry_of)
            .filter(|_| is_link_local(peer))
            .map(|entry| entry.link);
        let route = network::route(peer, source, scope).map_err(|_| Failure::DestinationAddress)?;
        let entry = source
            .or(route.source)
            .and_then(entry_of)
            .filter(|entry| route.is_local || entry.link == route.link);
        let entry = entry.filter(|_| !peer.is_loopback()).ok_or(Failure::DestinationAddress)?;
        if !route.is_local && !lookup.timeout.is_zero() {
            await_neighbour(route.gateway.unwrap_or(peer), route.link, lookup.timeout)?;
        }
        let policy = self.0.path_policy(peer);
        let mtu = port.mtu.min(policy.mtu.unwrap_or(u32::MAX));
        Ok(Found::Path(Path {
            flags: USABLE.into(),
            dgid: gid_of(peer),
            sgid: entry.gid,
            flow_label_hop_limit: u32::from(route.hop_limit.filter(|limit| *limit > 0).unwrap_or(HOP_LIMIT))
                .into(),
            traffic_class: policy.traffic_class.unwrap_or(0),
            reversible_count: 0x81,
            pkey: lookup.endpoint.pkey.into(),
            mtu: EXACTLY | (mtu / 128).max(2).ilog2() as u8,
            rate: EXACTLY,
            lifetime: EXACTLY | LIFETIME,
            ..Path::new_zeroed()
        }))
    }
}

/// Takes InfiniBand paths from the kernel's resolver, which asks the subnet administrator.
#[derive(Clone, Copy, Debug, Default)]
pub struct Infiniband;

impl Provider for Infiniband {
    fn name(&self) -> &str {
        "kernel"
    }

    fn serves(&self, port: &Port) -> bool {
        !port.is_ethernet
    }

    fn resolve(&self, _: &State, lookup: &Lookup<'_>) -> Result<Found, Failure> {
        let (endpoint, own_gid) =
            (lookup.endpoint, lookup.endpoint.port.gids.first().ok_or(Failure::SourceAddress)?.gid);
        let by_gid =
            |gid| (sockaddr::of_gid(own_gid, 0, endpoint.pkey), sockaddr::of_gid(gid, 0, endpoint.pkey));
        let (local, peer) = match lookup.destination {
            _ if lookup.timeout.is_zero() || guard::is_inside() => return Err(Failure::NoData),
            Address::Gid(gid) => by_gid(*gid),
            Address::Lid(lid) if *lid == endpoint.port.lid => by_gid(own_gid),
            Address::Ip(peer) => {
                let own = lookup
                    .source
                    .into_iter()
                    .chain(&endpoint.addresses)
                    .filter(|own| matches!(own, Address::Ip(_)));
                let own = own
                    .filter_map(ip_of)
                    .find(|own| own.is_ipv4() == peer.is_ipv4())
                    .ok_or(Failure::SourceAddress)?;
                ((own, 0).into(), (*peer, 0).into())
            }
            _ => return Err(Failure::NoData),
        };
        match Dialer::resolve(Some(local), peer, PortSpace::Tcp, Route::default(), Some(lookup.timeout)) {
            Ok(dialer) => dialer
                .info()
                .route
                .0
                .first()
                .map(|path| Found::Path(Path { flags: USABLE.into(), ..*path }))
                .ok_or(Failure::NoData),
            Err(error) if error.kind() == std::io::ErrorKind::TimedOut => Err(Failure::TimedOut),
            Err(_) => Err(Failure::NoData),
        }
    }
}
