//! Which peers may get an RDMA lane, and which connections may share a group.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use crate::config::{PathPolicy, settings, site_key};
use crate::proto::lane::handshake::Ends;
use crate::proto::lane::remote_handshake::{Credentials, Nonce};
use crate::sys::netlink::Netlink;
use crate::sys::netlink::route::Address;
use crate::sys::own_tcp::Binding;
use crate::sys::process::PerProcess;
use crate::sys::{self, Lock, kernel};

/// How long the list of this host's addresses is used.
const ADDRESSES_KEPT: Duration = Duration::from_secs(10);

/// The first bytes of a client's name are random, and the same throughout its process.
const PROCESS_NAME_LEN: usize = 8;

struct ProcessName([u8; PROCESS_NAME_LEN]);

impl Default for ProcessName {
    fn default() -> Self {
        Self(sys::random().unwrap_or(sys::clock::nanos().to_ne_bytes()))
    }
}

static PROCESS_NAME: PerProcess<ProcessName> = PerProcess::new();

pub fn is_own_name(name: &Nonce) -> bool {
    name.starts_with(&PROCESS_NAME.get().0)
}

/// What all the connections of a group have in common. The ports of the addresses are 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Context {
    pub hosts: Ends,
    pub binding: Binding,
    /// IP_TOS or IPV6_TCLASS, without its congestion bits.
    type_of_service: u8,
}

impl Context {
    pub fn of(fd: RawFd, ends: &Ends) -> Self {
        let host = |address| match address {
            SocketAddr::V4(address) => (*address.ip(), 0).into(),
            SocketAddr::V6(address) => {
                std::net::SocketAddrV6::new(*address.ip(), 0, 0, address.scope_id()).into()
            }
        };
        let (level, name) = match ends.peer {
            SocketAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_TOS),
            SocketAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_TCLASS),
        };
        Self {
            hosts: Ends { local: host(ends.local), peer: host(ends.peer), ..*ends },
            binding: Binding::of(fd),
            type_of_service: kernel::get_int(fd, level, name).unwrap_or(0) as u8 & !3,
        }
    }

    /// The name by which a server knows whether it has a group for a client's connection. It differs for connections that
    /// this end keeps apart, since the server cannot see what sets them apart.
    pub fn client_name(&self) -> Nonce {
        let (mut hasher, process) = (DefaultHasher::new(), PROCESS_NAME.get().0);
        (process, self.binding.interface, self.binding.mark, self.type_of_service).hash(&mut hasher);
        zerocopy::transmute!([process, hasher.finish().to_ne_bytes()])
    }

    pub fn credentials(&self) -> Credentials<'static> {
        credentials_for(self.hosts.peer.ip())
    }

    /// What this end's rules say of the path to one of the peer's RDMA addresses. A rule may name that, or its TCP address.
    pub fn rules(&self, peer: IpAddr) -> PathPolicy {
        let [first, second] = [peer, self.hosts.peer.ip()].map(|ip| settings().path_policy(ip));
        PathPolicy {
            traffic_class: first.traffic_class.or(second.traffic_class),
            mtu: first.mtu.or(second.mtu),
        }
    }

    /// The traffic class that the program has chosen. Without one, the fabric's default applies.
    pub fn programs_class(&self) -> Option<u8> {
        Some(self.type_of_service).filter(|class| *class != 0)
    }
}

pub fn credentials_for(peer: IpAddr) -> Credentials<'static> {
    Credentials { key: site_key().map(|key| key.bytes()), trusts_peer: settings().trusts(peer) }
}

fn is_private(peer: IpAddr) -> bool {
    match peer {
        // The second range is RFC 6598's, which clusters use too.
        IpAddr::V4(ip) => ip.is_private() || ip.is_link_local() || ip.to_bits() >> 22 == 0x6440_0000 >> 22,
        IpAddr::V6(ip) => ip.is_unique_local() || ip.is_unicast_link_local(),
    }
}

fn is_on_link(peer: IpAddr) -> bool {
    static ADDRESSES: Lock<Option<(Instant, Vec<Address>)>> = Lock::new(None);
    let mut kept = ADDRESSES.lock();
    kept.take_if(|(read_at, _)| read_at.elapsed() >= ADDRESSES_KEPT);
    let read = || Netlink::routing(0).and_then(|socket| Address::list(&socket)).unwrap_or_default();
    kept.get_or_insert_with(|| (Instant::now(), read())).1.iter().any(|own| own.is_neighbour(peer))
}

/// Whether a control connection may go to this peer, or come from it. A public server must never dial its visitors.
pub fn may_reach(peer: IpAddr) -> bool {
    let is_named =
        || settings().trusts(peer) || settings().rdma_subnets.iter().any(|subnet| subnet.contains(peer));
    is_private(peer) || is_named() || is_on_link(peer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_private_and_on_link_peers_are_dialled_by_default() {
        let is_dialled = |text: &str| text.parse().map(|ip| is_private(ip) || is_on_link(ip)).unwrap();
        let near =
            ["10.1.2.3", "172.31.0.1", "192.168.0.1", "100.127.0.1", "fd00::1", "fe80::1", "127.9.9.9"];
        assert_eq!(near.map(is_dialled), [true; 7]);
        assert_eq!(
            ["172.32.0.1", "100.128.0.1", "203.0.113.77", "2001:db8:f::1"].map(is_dialled),
            [false; 4]
        );
    }
}
