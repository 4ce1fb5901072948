//! The bytes on the wire. Every integer is big-endian.

use std::net::{IpAddr, Ipv4Addr};

use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const HEADER_LEN: usize = size_of::<Header>();
pub const HELLO_LEN: usize = 92;
pub const HELLO_ACK_LEN: usize = 196;
/// What is left for a Hello once the kernel has put its own addresses in front.
pub const SHORT_HELLO_LEN: usize = size_of::<RawHello>();

const VERSION: u8 = 0x22;

/// Message ids.
pub mod id {
    pub const HELLO: u8 = 0;
    pub const HELLO_ACK: u8 = 1;
    pub const DISCONN: u8 = 2;
    pub const ABORT_CONN: u8 = 3;
    pub const SEND_SM: u8 = 4;
    pub const RDMA_RD_COMPL: u8 = 6;
    pub const SRC_AVAIL_CANCEL: u8 = 8;
    pub const CH_RCV_BUF: u8 = 0x0B;
    pub const CH_RCV_BUF_ACK: u8 = 0x0C;
    pub const SRC_AVAIL: u8 = 0xFE;
    pub const DATA: u8 = 0xFF;
}

/// The last byte of the message is urgent.
pub const OOB_PRESENT: u8 = 1;
pub const OOB_PENDING: u8 = 2;

/// The base header, with which every message starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub id: u8,
    pub flags: u8,
    /// Receives that the sender has posted.
    pub buffers: U16,
    /// The message's length, with the header.
    pub len: U32,
    pub sequence: U32,
    pub acknowledged: U32,
}

/// What follows the header of a SrcAvail, before the first bytes of the buffer.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Advert {
    pub len: U32,
    pub key: U32,
    pub addr: U64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawHello {
    header: Header,
    version: u8,
    ip_version: u8,
    reserved: u8,
    max_adverts: u8,
    /// In a HelloAck, the sender's own receive size.
    desired_size: U32,
    receive_size: U32,
    port: U16,
    padding: U16,
}

/// What a Hello says about the end that connects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caller {
    pub is_v6: bool,
    pub port: u16,
    /// The source and the destination, which only the full Hello has.
    pub addresses: Option<[IpAddr; 2]>,
}

/// A Hello, or without a caller a HelloAck.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    pub credits: u16,
    /// The size of the sender's receive buffers, with the header.
    pub receive_size: u32,
    pub caller: Option<Caller>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HelloError {
    NotAHello,
    Version,
    /// Its IP version, its adverts, its credits or its receive size could not work.
    BadField,
}

impl Hello {
    /// Parses the private data of a request or of a reply, which may be padded.
    pub fn parse(bytes: &[u8], is_request: bool) -> Result<Self, HelloError> {
        let (raw, rest) = RawHello::read_from_prefix(bytes).map_err(|_| HelloError::NotAHello)?;
        if raw.header.id != if is_request { id::HELLO } else { id::HELLO_ACK } {
            return Err(HelloError::NotAHello);
        } else if raw.version >> 4 != VERSION >> 4 {
            return Err(HelloError::Version);
        }
        let (credits, is_v6) = (raw.header.buffers.get(), raw.ip_version >> 4 == 6);
        let receive_size = if is_request { raw.receive_size } else { raw.desired_size }.get();
        let is_caller_bad = raw.max_adverts == 0 || !(is_v6 || raw.ip_version >> 4 == 4);
        if credits < 2 || receive_size as usize <= HEADER_LEN || (is_request && is_caller_bad) {
            return Err(HelloError::BadField);
        }
        let address = |bytes: [u8; 16]| match is_v6 {
            true => IpAddr::from(bytes),
            false => Ipv4Addr::from_bits(u128::from_be_bytes(bytes) as u32).into(),
        };
        let addresses = <[[u8; 16]; 2]>::read_from_prefix(rest).ok().map(|(both, _)| both.map(address));
        let caller = is_request.then_some(Caller { is_v6, port: raw.port.get(), addresses });
        Ok(Self { credits, receive_size, caller })
    }

    /// A Hello without addresses ends before them, though its length field counts the whole.
    pub fn to_bytes(self) -> Vec<u8> {
        let (kind, len) =
            if self.caller.is_some() { (id::HELLO, HELLO_LEN) } else { (id::HELLO_ACK, HELLO_ACK_LEN) };
        let raw = RawHello {
            header: Header {
                id: kind,
                buffers: self.credits.into(),
                len: (len as u32).into(),
                ..Header::default()
            },
            version: VERSION,
            ip_version: self.caller.map_or(0, |caller| if caller.is_v6 { 0x60 } else { 0x40 }),
            reserved: 0,
            max_adverts: 1,
            desired_size: self.receive_size.into(),
            receive_size: self.caller.map_or(0, |_| self.receive_size).into(),
            port: self.caller.map_or(0, |caller| caller.port).into(),
            padding: U16::ZERO,
        };
        let mut bytes = raw.as_bytes().to_vec();
        for address in self.caller.and_then(|caller| caller.addresses).into_iter().flatten() {
            bytes.extend(match address {
                IpAddr::V4(ip) => u128::from(ip.to_bits()).to_be_bytes(),
                IpAddr::V6(ip) => ip.octets(),
            });
        }
        bytes.resize(
            if self.caller.is_some_and(|caller| caller.addresses.is_none()) { SHORT_HELLO_LEN } else { len },
            0,
        );
        bytes
    }
}
