//! How a TCP connection is named, and what its two ends say to each other to set up a link group on one host.

use std::net::{IpAddr, SocketAddr};

use zerocopy::network_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::obstacle::Obstacle;

const SHM_VERSION: u8 = 2;
const SHM_MAGIC: [u8; 3] = *b"rkM";

/// An IPv6 or v4-mapped address, and then a port.
pub type Address = [u8; 18];
/// A TCP connection's two addresses, in an order on which both ends agree.
pub type Pair = [Address; 2];

/// This end's address and the peer's, and whether this end is the client.
pub type Hosts = (IpAddr, IpAddr, bool);

/// A TCP connection as one end sees it. IPv4 addresses are never in their mapped form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ends {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    /// This end connected, and the other accepted.
    pub is_client: bool,
}

pub(super) fn address_bytes(address: SocketAddr) -> Address {
    let ip = match address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    let mut bytes = [0; 18];
    bytes[..16].copy_from_slice(&ip.octets());
    bytes[16..].copy_from_slice(&address.port().to_be_bytes());
    bytes
}

pub fn parse_address(bytes: Address) -> SocketAddr {
    let [ip @ .., high, low] = bytes;
    (IpAddr::from(ip).to_canonical(), u16::from_be_bytes([high, low])).into()
}

impl Ends {
    pub fn server(&self) -> SocketAddr {
        if self.is_client { self.peer } else { self.local }
    }

    /// Whether the addresses alone say that the other end is in this network namespace.
    pub fn is_surely_local(&self) -> bool {
        let (local, peer) = (self.local.ip(), self.peer.ip());
        local.is_loopback() || peer.is_loopback() || local == peer
    }

    pub fn hosts(&self) -> Hosts {
        (self.local.ip(), self.peer.ip(), self.is_client)
    }

    /// The server's port, and then the client's.
    pub fn ports(&self) -> [u16; 2] {
        [self.server().port(), self.client().port()]
    }

    pub fn client(&self) -> SocketAddr {
        if self.is_client { self.local } else { self.peer }
    }

    /// The server's address, and then the client's.
    pub fn pair(&self) -> Pair {
        if self.is_client { [self.peer, self.local] } else { [self.local, self.peer] }.map(address_bytes)
    }

    /// The abstract Unix name at which the two ends find each other on one host.
    pub fn rendezvous_name(&self) -> String {
        let both = self.pair();
        let hex = |bytes: Address| bytes.map(|byte| format!("{byte:02x}")).concat();
        format!("rsock/{SHM_VERSION}/{}/{}", hex(both[0]), hex(both[1]))
    }
}

/// The request and the reply on one host. A reply that makes a new group carries the group's memory.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ShmHandshake {
    magic: [u8; 3],
    version: u8,
    /// The sender's end of the TCP connection.
    from: Address,
    /// In a request, 1 if pages that are never touched cost the sender nothing. In a reply, 1 if that is so for both.
    pub is_sparse: u8,
    /// In a reply, 1 if the group is a new one. In a request, the [`Obstacle`] of a sender that has come only to decline.
    pub is_new: u8,
    /// The host's name for a group. A request has 0 here if its sender knows of none that the two share.
    pub group: U64,
}

impl ShmHandshake {
    pub fn new(ends: &Ends, group: u64, is_sparse: bool, is_new: bool) -> Self {
        Self {
            magic: SHM_MAGIC,
            version: SHM_VERSION,
            from: address_bytes(ends.local),
            is_sparse: is_sparse.into(),
            is_new: is_new.into(),
            group: group.into(),
        }
    }

    pub fn declining(ends: &Ends, obstacle: Obstacle) -> Self {
        Self { is_new: obstacle.0, ..Self::new(ends, 0, false, false) }
    }

    /// Why the sender of this request wants no lane.
    pub fn obstacle(&self) -> Option<Obstacle> {
        Obstacle::parse(self.is_new)
    }

    pub fn has_our_version(&self) -> bool {
        self.magic == SHM_MAGIC && self.version == SHM_VERSION
    }

    pub fn is_from_peer(&self, ends: &Ends) -> bool {
        self.has_our_version() && self.from == address_bytes(ends.peer)
    }
}
