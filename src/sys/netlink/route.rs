//! The kernel's tables of interfaces, addresses, neighbours and routes, as rtnetlink(7) describes them.

use std::net::{IpAddr, SocketAddr};

use netlink_packet_core::{DefaultNla, parse_ip, parse_u32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Netlink;
use super::message::{self, attribute};
use crate::sys::{Errno, Result};

// The multicast groups that report changes to each table.
pub const LINKS: u32 = libc::RTMGRP_LINK as u32;
pub const NEIGHBOURS: u32 = libc::RTMGRP_NEIGH as u32;
pub const ADDRESSES: u32 = (libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR) as u32;
/// Rules and next-hop objects change where a packet goes, as routes do.
pub const ROUTES: u32 = (libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV6_ROUTE | libc::RTMGRP_IPV4_RULE) as u32
    | 1 << (libc::RTNLGRP_IPV6_RULE - 1)
    | 1 << (libc::RTNLGRP_NEXTHOP - 1);

// The libc crate lacks these constants of <linux/rtnetlink.h>, <linux/if_link.h> and <linux/ipv6.h>.
const RTA_VIA: u16 = 18;
const RTA_IP_PROTO: u16 = 27;
const RTA_SPORT: u16 = 28;
const RTA_DPORT: u16 = 29;
const RTAX_MTU: u16 = 2;
const RTAX_ADVMSS: u16 = 8;
const RTAX_HOPLIMIT: u16 = 10;
const IFLA_INET6_CONF: u16 = 2;
const DEVCONF_MTU6: usize = 2;

/// `struct ifinfomsg`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct LinkHeader {
    _family: [u8; 2],
    hardware_type: u16,
    index: u32,
    _flags: [u32; 2],
}

/// `struct ifaddrmsg`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct AddressHeader {
    _family: u8,
    prefix_len: u8,
    _flags_and_scope: [u8; 2],
    link: u32,
}

/// `struct ndmsg`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct NeighbourHeader {
    _family: [u8; 4],
    link: u32,
    state: u16,
    _flags_and_type: [u8; 2],
}

/// `struct rtmsg`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RouteHeader {
    family: u8,
    destination_bits: u8,
    source_bits: u8,
    _table_and_scope: [u8; 4],
    kind: u8,
    _flags: u32,
}

fn number(attributes: &[u8], kind: u16) -> Option<u32> {
    parse_u32(attribute(attributes, kind)?).ok()
}

fn ip(attributes: &[u8], kind: u16) -> Option<IpAddr> {
    parse_ip(attribute(attributes, kind)?).ok()
}

fn ip_attribute(kind: u16, ip: IpAddr) -> DefaultNla {
    match ip {
        IpAddr::V4(ip) => DefaultNla::new(kind, ip.octets().into()),
        IpAddr::V6(ip) => DefaultNla::new(kind, ip.octets().into()),
    }
}

/// A network interface.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    /// The VRF, bridge or bond that the interface belongs to.
    pub master: Option<u32>,
    pub is_ipoib: bool,
    pub hardware: Vec<u8>,
    pub broadcast: Vec<u8>,
    /// True for anything but Ethernet, InfiniBand and loopback, such as a WireGuard, xfrm, VTI or TUN interface.
    pub is_tunnel: bool,
    pub mtu: u32,
    /// A router advertisement or a sysctl can make IPv6's MTU lower than the interface's.
    pub ipv6_mtu: Option<u32>,
}

impl Link {
    pub fn get(socket: &Netlink, index: u32) -> Result<Self> {
        let request = LinkHeader { index, ..LinkHeader::default() };
        let reply = socket.get(libc::RTM_GETLINK, request.as_bytes(), &[])??;
        Self::parse(&reply).ok_or(Errno::NODEV)
    }

    fn parse(body: &[u8]) -> Option<Self> {
        let (LinkHeader { hardware_type, index, .. }, attributes) =
            LinkHeader::read_from_prefix(body).ok()?;
        let ipv6_mtu = || {
            let ipv6 = attribute(attribute(attributes, libc::IFLA_AF_SPEC)?, libc::AF_INET6 as u16)?;
            let sysctls = attribute(ipv6, IFLA_INET6_CONF)?.as_chunks().0;
            Some(u32::from_ne_bytes(*sysctls.get(DEVCONF_MTU6)?))
        };
        Some(Self {
            index,
            master: number(attributes, libc::IFLA_MASTER),
            is_ipoib: hardware_type == libc::ARPHRD_INFINIBAND,
            hardware: attribute(attributes, libc::IFLA_ADDRESS).unwrap_or_default().into(),
            broadcast: attribute(attributes, libc::IFLA_BROADCAST).unwrap_or_default().into(),
            is_tunnel: !matches!(
                hardware_type,
                libc::ARPHRD_ETHER | libc::ARPHRD_INFINIBAND | libc::ARPHRD_LOOPBACK
            ),
            mtu: number(attributes, libc::IFLA_MTU).unwrap_or(0),
            ipv6_mtu: ipv6_mtu(),
        })
    }
}

/// One of this host's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub link: u32,
    pub ip: IpAddr,
    pub prefix_len: u8,
}

impl Address {
    pub fn list(socket: &Netlink) -> Result<Vec<Self>> {
        socket.dump(libc::RTM_GETADDR, AddressHeader::default().as_bytes(), Self::parse)
    }

    /// Whether `peer` is in this address's subnet.
    pub fn is_neighbour(&self, peer: IpAddr) -> bool {
        let common_prefix = match (self.ip, peer) {
            (IpAddr::V4(own), IpAddr::V4(peer)) => (own.to_bits() ^ peer.to_bits()).leading_zeros(),
            (IpAddr::V6(own), IpAddr::V6(peer)) => (own.to_bits() ^ peer.to_bits()).leading_zeros(),
            _ => return false,
        };
        common_prefix >= self.prefix_len.into()
    }

    fn parse(body: &[u8]) -> Option<Self> {
        let (header, attributes) = AddressHeader::read_from_prefix(body).ok()?;
        // On a point-to-point link, IFA_ADDRESS is the address of the other end.
        let ip = ip(attributes, libc::IFA_LOCAL).or_else(|| ip(attributes, libc::IFA_ADDRESS))?;
        Some(Self { link: header.link, ip, prefix_len: header.prefix_len })
    }
}

/// The interfaces that have this address, and their masters.
pub fn interfaces_with(ip: IpAddr) -> Result<Vec<u32>> {
    const LOOPBACK: u32 = 1;
    let socket = Netlink::routing(0)?;
    let with_ip =
        Address::list(&socket)?.into_iter().filter(|address| address.ip == ip).map(|address| address.link);
    let with_master = |index| [Some(index), Link::get(&socket, index).ok().and_then(|link| link.master)];
    Ok(with_ip.chain(ip.is_loopback().then_some(LOOPBACK)).flat_map(with_master).flatten().collect())
}

/// A neighbour whose hardware address is known.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Neighbour {
    pub link: u32,
    pub ip: IpAddr,
    pub hardware: Vec<u8>,
}

impl Neighbour {
    fn parse(body: &[u8]) -> Option<Self> {
        let (header, attributes) = NeighbourHeader::read_from_prefix(body).ok()?;
        if header.state & (libc::NUD_INCOMPLETE | libc::NUD_FAILED) != 0 {
            return None;
        }
        let hardware = attribute(attributes, libc::NDA_LLADDR)?.into();
        Some(Self { link: header.link, ip: ip(attributes, libc::NDA_DST)?, hardware })
    }
}

/// A copy of the kernel's tables of interfaces, addresses and neighbours.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Network {
    pub links: Vec<Link>,
    pub addresses: Vec<Address>,
    pub neighbours: Vec<Neighbour>,
}

impl Network {
    pub fn read(with_neighbours: bool) -> Result<Self> {
        let socket = Netlink::routing(0)?;
        let links = socket.dump(libc::RTM_GETLINK, LinkHeader::default().as_bytes(), Link::parse)?;
        let addresses = Address::list(&socket)?;
        let neighbours = if with_neighbours {
            socket.dump(libc::RTM_GETNEIGH, NeighbourHeader::default().as_bytes(), Neighbour::parse)?
        } else {
            Vec::new()
        };
        Ok(Self { links, addresses, neighbours })
    }

    /// Adds the new entries that a datagram of notifications reports. Malformed ones are left out.
    pub fn add(&mut self, datagram: &[u8]) {
        for message in message::split(datagram) {
            match message.message_type() {
                libc::RTM_NEWLINK => self.links.extend(Link::parse(message.payload())),
                libc::RTM_NEWADDR => self.addresses.extend(Address::parse(message.payload())),
                libc::RTM_NEWNEIGH => self.neighbours.extend(Neighbour::parse(message.payload())),
                _ => {}
            }
        }
    }

    pub fn link(&self, index: u32) -> Option<&Link> {
        self.links.iter().find(|link| link.index == index)
    }

    pub fn addresses_of(&self, link: u32) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().filter(move |address| address.link == link).map(|address| address.ip)
    }
}

/// The properties of a TCP connection on which routing rules may depend.
pub struct Flow {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// The interface to which the socket is bound.
    pub link: Option<u32>,
    pub mark: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub link: u32,
    pub is_local: bool,
    pub gateway: Option<IpAddr>,
    pub source: Option<IpAddr>,
    pub hop_limit: Option<u8>,
    /// Set if the route has an MTU of its own, configured or discovered.
    pub mtu: Option<u32>,
    /// The route has an `advmss`.
    pub has_fixed_mss: bool,
}

impl Route {
    /// Looks up the route to `destination`. A link-local destination needs a `link`.
    pub fn to(
        socket: &Netlink,
        destination: IpAddr,
        source: Option<IpAddr>,
        link: Option<u32>,
    ) -> Result<Self> {
        Self::get(socket, destination, source, link, Vec::new())
    }

    /// Looks up the route that a TCP connection takes before any IPsec policy is applied.
    pub fn of_flow(socket: &Netlink, flow: &Flow) -> Result<Self> {
        let attributes = vec![
            DefaultNla::new(libc::RTA_MARK, flow.mark.to_ne_bytes().into()),
            DefaultNla::new(RTA_IP_PROTO, vec![libc::IPPROTO_TCP as u8]),
            DefaultNla::new(RTA_SPORT, flow.source.port().to_be_bytes().into()),
            DefaultNla::new(RTA_DPORT, flow.destination.port().to_be_bytes().into()),
        ];
        Self::get(socket, flow.destination.ip(), Some(flow.source.ip()), flow.link, attributes)
    }

    fn get(
        socket: &Netlink,
        destination: IpAddr,
        source: Option<IpAddr>,
        link: Option<u32>,
        mut attributes: Vec<DefaultNla>,
    ) -> Result<Self> {
        let (family, bits) = if destination.is_ipv4() { (libc::AF_INET, 32) } else { (libc::AF_INET6, 128) };
        let request = RouteHeader {
            family: family as u8,
            destination_bits: bits,
            source_bits: if source.is_some() { bits } else { 0 },
            ..RouteHeader::default()
        };
        attributes.push(ip_attribute(libc::RTA_DST, destination));
        attributes.extend(source.map(|source| ip_attribute(libc::RTA_SRC, source)));
        attributes.extend(link.map(|link| DefaultNla::new(libc::RTA_OIF, link.to_ne_bytes().into())));
        let reply = socket.get(libc::RTM_GETROUTE, request.as_bytes(), &attributes)??;
        Self::parse(&reply).ok_or(Errno::NETUNREACH)
    }

    fn parse(body: &[u8]) -> Option<Self> {
        let (header, attributes) = RouteHeader::read_from_prefix(body).ok()?;
        let metrics = attribute(attributes, libc::RTA_METRICS).unwrap_or_default();
        // A next hop of the other family, as on a fabric with unnumbered BGP, comes after two bytes that name the family.
        let via = || parse_ip(attribute(attributes, RTA_VIA)?.get(2..)?).ok();
        Some(Self {
            link: number(attributes, libc::RTA_OIF)?,
            is_local: header.kind == libc::RTN_LOCAL,
            gateway: ip(attributes, libc::RTA_GATEWAY).or_else(via),
            source: ip(attributes, libc::RTA_PREFSRC),
            hop_limit: number(metrics, RTAX_HOPLIMIT).and_then(|limit| limit.try_into().ok()),
            mtu: number(metrics, RTAX_MTU),
            has_fixed_mss: number(metrics, RTAX_ADVMSS).is_some(),
        })
    }
}

/// Gives arbitrary bytes to each parser, none of which may panic.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    let mut network = Network::default();
    network.add(bytes);
    assert!(network.links.len() + network.addresses.len() + network.neighbours.len() <= bytes.len() / 16);
    let _ = (Link::parse(bytes), Address::parse(bytes), Neighbour::parse(bytes), Route::parse(bytes));
}

/// Builds notifications as the kernel would write them.
#[cfg(test)]
pub mod made_up {
    use super::*;

    pub fn link(index: u32, hardware_type: u16, hardware: &[u8]) -> Vec<u8> {
        let attributes = [DefaultNla::new(3, b"net\0".into()), DefaultNla::new(1, hardware.into())];
        message::encode(
            16,
            0,
            &[[0, hardware_type].as_bytes(), [index, 0, 0].as_bytes()].concat(),
            &attributes,
        )
        .unwrap()
    }

    pub fn address(link: u32, ip: &str) -> Vec<u8> {
        message::encode(20, 0, [0, link].as_bytes(), &[ip_attribute(1, ip.parse().unwrap())]).unwrap()
    }

    pub fn neighbour(link: u32, state: u16, ip: &str, hardware: &[u8]) -> Vec<u8> {
        let attributes = [ip_attribute(1, ip.parse().unwrap()), DefaultNla::new(2, hardware.into())];
        message::encode(28, 0, &[[0, link].as_bytes(), [state, 0].as_bytes()].concat(), &attributes).unwrap()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_describes_loopback() {
        let (socket, address) = (Netlink::routing(0).unwrap(), SocketAddr::from(([127, 0, 0, 1], 80)));
        let flow = Flow { source: address, destination: address, link: None, mark: 0 };
        let route = Route::of_flow(&socket, &flow).unwrap();
        assert_eq!((route.link, route.is_local, route.gateway), (1, true, None));
        assert_eq!(Route::to(&socket, address.ip(), None, None).unwrap().source, Some(address.ip()));
        let link = Link::get(&socket, 1).unwrap();
        assert!(!link.is_tunnel && link.mtu >= 1280 && link.ipv6_mtu.is_none_or(|mtu| mtu == link.mtu));
        assert_eq!(Link::get(&socket, i32::MAX as u32), Err(Errno::NODEV));
        let network = Network::read(true).unwrap();
        assert_eq!(network.link(1), Some(&link));
        assert!(network.addresses_of(1).any(|ip| ip == address.ip()));
    }

    #[test]
    fn an_ipv4_route_may_have_an_ipv6_next_hop() {
        let next_hop: std::net::Ipv6Addr = "fe80::1".parse().unwrap();
        let via = [&(libc::AF_INET6 as u16).to_ne_bytes()[..], &next_hop.octets()].concat();
        let attributes =
            [DefaultNla::new(libc::RTA_OIF, 2_u32.to_ne_bytes().into()), DefaultNla::new(18, via)];
        let reply = message::encode(24, 0, RouteHeader::default().as_bytes(), &attributes).unwrap();
        let route = Route::parse(message::split(&reply).next().unwrap().payload()).unwrap();
        assert_eq!(route.gateway, Some(next_hop.into()));
    }

    #[test]
    fn a_route_lookup_fails_with_the_kernels_own_error() {
        let (socket, address) = (Netlink::routing(0).unwrap(), [127, 0, 0, 1].into());
        assert_eq!(Route::to(&socket, address, None, Some(i32::MAX as u32)), Err(Errno::NODEV));
    }

    #[test]
    fn damaged_messages_are_left_out() {
        let sample = [
            made_up::link(2, 1, &[1; 6]),
            made_up::address(2, "::1"),
            made_up::neighbour(2, 2, "::2", &[2; 6]),
        ];
        for seed in 0..3000 {
            let (mut rng, mut bytes) = (fastrand::Rng::with_seed(seed), sample.concat());
            for _ in 0..3 {
                let at = rng.usize(..bytes.len());
                bytes[at] = rng.u8(..);
            }
            fuzz(&bytes[..rng.usize(..=bytes.len())]);
        }
    }
}
