//! What the two ends of a TCP connection say to each other to set up a lane, and how they prove who they are.

use std::net::{IpAddr, SocketAddr};

use hmac::{Hmac, Mac};
use sha2::Sha256;
use zerocopy::network_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const VERSION: u8 = 1;
const SHM_MAGIC: [u8; 3] = *b"rkM";
const RDMA_MAGIC: [u8; 3] = *b"rkL";

pub type Nonce = [u8; 10];
pub type Proof = [u8; 32];
/// A TCP connection's two addresses, as both ends give them.
pub type Pair = [[u8; 18]; 2];

/// A TCP connection as one end sees it. IPv4 addresses are never in their mapped form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ends {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    /// This end connected, and the other accepted.
    pub is_client: bool,
}

fn address_bytes(address: SocketAddr) -> [u8; 18] {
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
    pub fn pair(&self) -> Pair {
        let mut both = [self.local, self.peer].map(address_bytes);
        both.sort_unstable();
        both
    }

    /// The abstract Unix name at which the two ends find each other on one host.
    pub fn rendezvous_name(&self) -> String {
        let both = self.pair();
        let hex = |bytes: [u8; 18]| bytes.map(|byte| format!("{byte:02x}")).concat();
        format!("rsock/{VERSION}/{}/{}", hex(both[0]), hex(both[1]))
    }
}

/// The request and the reply on one host. The reply carries the lane's memory, and that of a new wake bitmap.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ShmHandshake {
    magic: [u8; 3],
    version: u8,
    /// The sender's end of the TCP connection.
    from: [u8; 18],
    /// The slot of the wake bitmap in which the sender is to be told of this lane.
    pub slot: U16,
    /// The host's name for a wake bitmap that the two share; 0 in a request if there is none, and in a reply for a new one.
    pub wake_bitmap: U64,
    /// In a reply, the host's name for the new wake bitmap. In a request, 1 if the lane may have extensions.
    pub new_bitmap: U64,
}

impl ShmHandshake {
    pub fn new(ends: &Ends, wake_bitmap: u64, slot: u16, new_bitmap: u64) -> Self {
        let (from, slot) = (address_bytes(ends.local), slot.into());
        Self {
            magic: SHM_MAGIC,
            version: VERSION,
            from,
            slot,
            wake_bitmap: wake_bitmap.into(),
            new_bitmap: new_bitmap.into(),
        }
    }

    pub fn is_from_peer(&self, ends: &Ends) -> bool {
        self.magic == SHM_MAGIC && self.version == VERSION && self.from == address_bytes(ends.peer)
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
        Self { magic: RDMA_MAGIC, version: VERSION, server_port: server_port.into(), nonce }
    }

    /// Also returns what follows it.
    pub fn parse(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (handshake, rest) = Self::read_from_prefix(bytes).ok()?;
        (handshake.magic == RDMA_MAGIC && handshake.version == VERSION).then_some((handshake, rest))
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
        mac.update(&[VERSION, u8::from(is_mine == self.ends.is_client)]);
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
