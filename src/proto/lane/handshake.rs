//! What the two ends of a TCP connection say to each other to set up a lane, and how they prove who they are.

use std::net::{IpAddr, SocketAddr};

use hmac::{Hmac, Mac};
use sha2::Sha256;
use zerocopy::network_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const SHM_VERSION: u8 = 2;
const RDMA_VERSION: u8 = 1;
const SHM_MAGIC: [u8; 3] = *b"rkM";
const RDMA_MAGIC: [u8; 3] = *b"rkL";

pub type Nonce = [u8; 10];
pub type Proof = [u8; 32];
/// An IPv6 or v4-mapped address, and then a port.
pub type Address = [u8; 18];
/// A TCP connection's two addresses, in an order on which both ends agree.
pub type Pair = [Address; 2];

/// A TCP connection as one end sees it. IPv4 addresses are never in their mapped form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ends {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    /// This end connected, and the other accepted.
    pub is_client: bool,
}

fn address_bytes(address: SocketAddr) -> Address {
    let ip = match address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    let mut bytes = [0; 18];
    bytes[..16].copy_from_slice(&ip.octets());
    bytes[16..].copy_from_slice(&address.port().to_be_bytes());
    bytes
}

impl Ends {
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
    /// In a reply, 1 if the group is a new one.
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

    pub fn is_from_peer(&self, ends: &Ends) -> bool {
        self.magic == SHM_MAGIC && self.version == SHM_VERSION && self.from == address_bytes(ends.peer)
    }
}

/// Follows the rsocket hello in a request from the TCP server, and in the client's reply. The connection
/// manager's own header holds the rest of the two addresses.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RdmaHandshake {
    magic: [u8; 3],
    version: u8,
    pub server_port: U16,
    pub nonce: Nonce,
}

impl RdmaHandshake {
    pub fn new(server_port: u16, nonce: Nonce) -> Self {
        Self { magic: RDMA_MAGIC, version: RDMA_VERSION, server_port: server_port.into(), nonce }
    }

    /// Also returns what follows it.
    pub fn parse(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (handshake, rest) = Self::read_from_prefix(bytes).ok()?;
        (handshake.magic == RDMA_MAGIC && handshake.version == RDMA_VERSION).then_some((handshake, rest))
    }
}

/// What one end has put into an RDMA rendezvous.
#[derive(Clone, Copy, Debug, Default)]
pub struct Party {
    pub nonce: Nonce,
    pub queue_pair: u32,
}

/// One RDMA rendezvous, as one end saw it. A proof is of no use in any other, or to the other end.
#[derive(Clone, Copy, Debug)]
pub struct Transcript {
    pub ends: Ends,
    pub mine: Party,
    pub theirs: Party,
}

impl Transcript {
    fn mac(&self, key: &[u8], is_mine: bool) -> Option<Hmac<Sha256>> {
        let mut mac = Hmac::new_from_slice(key).ok()?;
        let mut parties = [(self.ends.local, self.mine), (self.ends.peer, self.theirs)];
        parties.rotate_left(usize::from(!self.ends.is_client));
        mac.update(&RDMA_MAGIC);
        mac.update(&[RDMA_VERSION, u8::from(is_mine == self.ends.is_client)]);
        for (address, party) in parties {
            mac.update(&address_bytes(address));
            mac.update(&party.nonce);
            mac.update(&party.queue_pair.to_be_bytes());
        }
        Some(mac)
    }

    /// All zeros without a key.
    pub fn proof(&self, key: Option<&[u8]>) -> Proof {
        key.and_then(|key| self.mac(key, true)).map_or([0; 32], |mac| mac.finalize().into_bytes().into())
    }

    pub fn is_proved(&self, key: Option<&[u8]>, proof: &Proof) -> bool {
        key.and_then(|key| self.mac(key, false)).is_some_and(|mac| mac.verify_slice(proof).is_ok())
    }
}
