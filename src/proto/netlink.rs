//! The kernel's messages about links, addresses, neighbours and routes. Integers are in host order.

use std::net::{IpAddr, SocketAddr};

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const GET_LINKS: u16 = 18;
pub const GET_ADDRESSES: u16 = 22;
pub const GET_NEIGHBOURS: u16 = 30;
const GET_ROUTE: u16 = 26;
const ERROR: u16 = 2;
const DONE: u16 = 3;
const NEW_LINK: u16 = 16;
const NEW_ADDRESS: u16 = 20;
const NEW_ROUTE: u16 = 24;
const NEW_NEIGHBOUR: u16 = 28;
const REQUEST: u16 = 1;
const DUMP: u16 = 0x300;
const DUMP_INTERRUPTED: u16 = 0x10;
const INET: u8 = 2;
const INET6: u8 = 10;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    len: u32,
    kind: u16,
    flags: u16,
    sequence_and_sender: [u32; 2],
}

/// A network interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub is_ipoib: bool,
    pub hardware: Vec<u8>,
    pub broadcast: Vec<u8>,
    /// It is not Ethernet, InfiniBand or loopback. WireGuard, xfrm, VTI and TUN interfaces are not.
    pub is_tunnel: bool,
    pub mtu: u32,
    /// A router advertisement or a sysctl can make IPv6's MTU lower than the interface's.
    pub ipv6_mtu: Option<u32>,
}

/// One of this host's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub link: u32,
    pub ip: IpAddr,
}

/// A neighbour whose hardware address is known.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Neighbour {
    pub link: u32,
    pub ip: IpAddr,
    pub hardware: Vec<u8>,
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

/// What routing rules may know of a TCP connection.
pub struct Flow {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// The interface to which the socket is bound.
    pub link: Option<u32>,
    pub mark: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    Link(Link),
    Address(Address),
    Neighbour(Neighbour),
    Route(Route),
    /// The end of an answer, with an error number or 0.
    Done(i32),
    /// The table changed during the dump, which may have missed entries.
    Interrupted,
}

fn request(kind: u16, flags: u16, body: &[u8]) -> Vec<u8> {
    let header =
        Header { len: (size_of::<Header>() + body.len()) as u32, kind, flags, sequence_and_sender: [0; 2] };
    [header.as_bytes(), body].concat()
}

pub fn dump_request(kind: u16) -> Vec<u8> {
    let body = [0; 16];
    request(
        kind,
        REQUEST | DUMP,
        &body[..if kind == GET_LINKS {
            16
        } else if kind == GET_ADDRESSES {
            8
        } else {
            12
        }],
    )
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [[4 + value.len() as u16, kind].as_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

pub fn link_request(index: u32) -> Vec<u8> {
    request(GET_LINKS, REQUEST, [0, index, 0, 0].as_bytes())
}

/// `link` narrows the search, as a link-local destination needs.
pub fn route_request(destination: IpAddr, source: Option<IpAddr>, link: Option<u32>) -> Vec<u8> {
    request(GET_ROUTE, REQUEST, &route_body(destination, source, link))
}

/// Asks for the route that a TCP connection takes before any IPsec policy is applied.
pub fn tcp_route_request(flow: &Flow) -> Vec<u8> {
    const MARK: u16 = 16;
    const IP_PROTOCOL: u16 = 27;
    const SOURCE_PORT: u16 = 28;
    const DESTINATION_PORT: u16 = 29;
    const TCP: u8 = 6;
    let body = [
        route_body(flow.destination.ip(), Some(flow.source.ip()), flow.link),
        attribute(MARK, flow.mark.as_bytes()),
        attribute(IP_PROTOCOL, &[TCP]),
        attribute(SOURCE_PORT, &flow.source.port().to_be_bytes()),
        attribute(DESTINATION_PORT, &flow.destination.port().to_be_bytes()),
    ];
    request(GET_ROUTE, REQUEST, &body.concat())
}

fn route_body(destination: IpAddr, source: Option<IpAddr>, link: Option<u32>) -> Vec<u8> {
    let (family, bits) = if destination.is_ipv4() { (INET, 32) } else { (INET6, 128) };
    let mut body = vec![family, bits, source.map_or(0, |_| bits), 0, 0, 0, 0, 0, 0, 0, 0, 0];
    body.extend(attribute(1, &octets(destination)));
    body.extend(source.into_iter().flat_map(|source| attribute(2, &octets(source))));
    body.extend(link.into_iter().flat_map(|link| attribute(4, link.as_bytes())));
    body
}

fn find(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let ([len, kind], _) = <[u16; 2]>::read_from_prefix(attributes).ok()?;
        let value = attributes.get(4..len.into())?;
        if kind & 0x3FFF == wanted {
            return Some(value);
        }
        attributes = attributes.get(usize::from(len).next_multiple_of(4)..)?;
    }
}

fn number<T: FromBytes>(bytes: &[u8], at: usize) -> Option<T> {
    T::read_from_prefix(bytes.get(at..)?).ok().map(|(number, _)| number)
}

fn ip(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes)
        .map(IpAddr::from)
        .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()
}

fn parse_one(kind: u16, body: &[u8]) -> Option<Message> {
    const ETHERNET: u16 = 1;
    const INFINIBAND: u16 = 32;
    const LOOPBACK: u16 = 772;
    const INCOMPLETE_OR_FAILED: u16 = 0x21;
    const LOCAL: u8 = 2;
    let get = |fixed: usize, wanted| find(body.get(fixed..)?, wanted);
    let metric = |wanted| number::<u32>(find(get(12, 8)?, wanted)?, 0);
    Some(match kind {
        ERROR | DONE => Message::Done(number::<i32>(body, 0).unwrap_or(0).wrapping_neg()),
        NEW_LINK => Message::Link(Link {
            index: number(body, 4)?,
            is_ipoib: number(body, 2) == Some(INFINIBAND),
            hardware: get(16, 1).unwrap_or_default().into(),
            broadcast: get(16, 2).unwrap_or_default().into(),
            is_tunnel: !matches!(number(body, 2)?, ETHERNET | INFINIBAND | LOOPBACK),
            mtu: get(16, 4).and_then(|mtu| number(mtu, 0)).unwrap_or(0),
            // It is entry DEVCONF_MTU6 of IFLA_INET6_CONF, within IFLA_AF_SPEC.
            ipv6_mtu: get(16, 26).and_then(|families| number(find(find(families, INET6.into())?, 2)?, 8)),
        }),
        NEW_ADDRESS => {
            Message::Address(Address { link: number(body, 4)?, ip: ip(get(8, 2).or_else(|| get(8, 1))?)? })
        }
        NEW_NEIGHBOUR if number::<u16>(body, 8)? & INCOMPLETE_OR_FAILED == 0 => {
            Message::Neighbour(Neighbour {
                link: number(body, 4)?,
                ip: ip(get(12, 1)?)?,
                hardware: get(12, 2)?.into(),
            })
        }
        NEW_ROUTE => Message::Route(Route {
            link: number(get(12, 4)?, 0)?,
            is_local: body[7] == LOCAL,
            gateway: get(12, 5).and_then(ip),
            source: get(12, 7).and_then(ip),
            hop_limit: metric(10).and_then(|limit| limit.try_into().ok()),
            mtu: metric(2),
            has_fixed_mss: metric(8).is_some(),
        }),
        _ => return None,
    })
}

/// The messages of one datagram. Those of other kinds, and malformed ones, are left out.
pub fn parse(mut bytes: &[u8]) -> Vec<Message> {
    let mut messages = Vec::new();
    while let Ok((header, _)) = Header::read_from_prefix(bytes)
        && let Some(body) = bytes.get(size_of::<Header>()..header.len as usize)
    {
        messages.extend((header.flags & DUMP_INTERRUPTED != 0).then_some(Message::Interrupted));
        messages.extend(parse_one(header.kind, body));
        bytes = bytes.get((header.len as usize).next_multiple_of(4)..).unwrap_or_default();
    }
    messages
}

/// Messages as the kernel would write them.
#[cfg(test)]
pub mod made_up {
    use super::*;

    pub fn link(index: u32, kind: u16, hardware: &[u8]) -> Vec<u8> {
        let attributes = [attribute(3, b"net\0"), attribute(1, hardware)].concat();
        request(NEW_LINK, 0, &[[0, kind].as_bytes(), [index, 0, 0].as_bytes(), &attributes].concat())
    }

    pub fn address(link: u32, ip: &str) -> Vec<u8> {
        request(NEW_ADDRESS, 0, &[[0, link].as_bytes(), &attribute(1, &octets(ip.parse().unwrap()))].concat())
    }

    pub fn neighbour(link: u32, state: u16, ip: &str, hardware: &[u8]) -> Vec<u8> {
        let attributes = [attribute(1, &octets(ip.parse().unwrap())), attribute(2, hardware)].concat();
        request(NEW_NEIGHBOUR, 0, &[[0, link].as_bytes(), [state, 0].as_bytes(), &attributes].concat())
    }
}
