//! Socket addresses, to and from the bytes of a C `sockaddr`.
//!
//! Inside the library an AF_IB address is an IPv6 one with the GID for its address, the partition key for its flow
//! label, and a scope that no interface has.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};
use std::os::fd::RawFd;

use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::own_fd::opening_own_fds;
use super::{Errno, Result};

const V4_LEN: usize = size_of::<libc::sockaddr_in>();
/// A `sockaddr_in6` without its scope, which Linux still accepts.
const V6_SHORT_LEN: usize = 24;
pub const IB_LEN: usize = size_of::<RawIb>();
const IB_SCOPE: u32 = u32::MAX;
/// The service ids of the TCP port space, whose low 16 bits are the port.
const TCP_SERVICES: u64 = 0x0106_0000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
    Ib,
}

impl Family {
    pub fn of(address: SocketAddr) -> Self {
        match address {
            SocketAddr::V4(_) => Self::V4,
            SocketAddr::V6(address) if address.scope_id() == IB_SCOPE => Self::Ib,
            SocketAddr::V6(_) => Self::V6,
        }
    }
}

pub fn of_gid(gid: [u8; 16], port: u16, pkey: u16) -> SocketAddr {
    SocketAddrV6::new(gid.into(), port, pkey.into(), IB_SCOPE).into()
}

/// A `sockaddr_ib`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawIb {
    family: u16,
    pkey: U16,
    flow: U32,
    gid: [u8; 16],
    service: U64,
    service_mask: U64,
    scope: [u8; 8],
}

/// A `sockaddr_in6`, or a `sockaddr_in` whose address lies where the flow label would.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RawAddress {
    family: u16,
    port: U16,
    v4_or_flow: U32,
    v6: [u8; 16],
    scope: u32,
}

impl RawAddress {
    /// The bytes of its C structure.
    pub fn encode(&self) -> Vec<u8> {
        if self.scope != IB_SCOPE {
            return self.as_bytes()
                [..if i32::from(self.family) == libc::AF_INET { V4_LEN } else { size_of::<Self>() }]
                .into();
        }
        let (service, mask) =
            (TCP_SERVICES | u64::from(self.port.get()), if self.port == 0 { !0xFFFF } else { !0 });
        let (family, pkey) = (libc::AF_IB as u16, (self.v4_or_flow.get() as u16).into());
        RawIb {
            family,
            pkey,
            gid: self.v6,
            service: service.into(),
            service_mask: U64::new(mask),
            ..RawIb::new_zeroed()
        }
        .as_bytes()
        .into()
    }

    pub fn parse(&self) -> Result<SocketAddr> {
        parse(self.as_bytes())
    }
}

impl From<SocketAddr> for RawAddress {
    fn from(address: SocketAddr) -> Self {
        let (family, v4_or_flow, v6, scope) = match address {
            SocketAddr::V4(v4) => (libc::AF_INET, v4.ip().to_bits(), [0; 16], 0),
            SocketAddr::V6(v6) => (libc::AF_INET6, v6.flowinfo(), v6.ip().octets(), v6.scope_id()),
        };
        Self { family: family as u16, port: address.port().into(), v4_or_flow: v4_or_flow.into(), v6, scope }
    }
}

pub fn family(bytes: &[u8]) -> Option<i32> {
    bytes.first_chunk().map(|family| u16::from_ne_bytes(*family).into())
}

pub fn parse(bytes: &[u8]) -> Result<SocketAddr> {
    let mut raw = RawAddress::new_zeroed();
    let len = if bytes.len() >= size_of::<RawAddress>() {
        size_of::<RawAddress>()
    } else {
        bytes.len().min(V6_SHORT_LEN)
    };
    raw.as_mut_bytes()[..len].copy_from_slice(&bytes[..len]);
    match family(bytes) {
        Some(libc::AF_INET) if len >= V4_LEN => {
            Ok((Ipv4Addr::from(raw.v4_or_flow.get()), raw.port.get()).into())
        }
        Some(libc::AF_INET6) if len >= V6_SHORT_LEN => {
            Ok(SocketAddrV6::new(raw.v6.into(), raw.port.get(), raw.v4_or_flow.get(), raw.scope).into())
        }
        Some(libc::AF_IB) => {
            let (raw, _) = RawIb::read_from_prefix(bytes).map_err(|_| Errno::INVAL)?;
            Ok(of_gid(raw.gid, raw.service.get() as u16, raw.pkey.get()))
        }
        Some(libc::AF_INET | libc::AF_INET6) | None => Err(Errno::INVAL),
        Some(_) => Err(Errno::AFNOSUPPORT),
    }
}

/// The address as the network sees it: a v4-mapped one becomes IPv4.
pub fn unmapped(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        IpAddr::V4(ip) if Family::of(address) != Family::Ib => (ip, address.port()).into(),
        _ => address,
    }
}

/// The address as a socket of this kind reports it.
pub fn as_seen_by(is_v6: bool, address: SocketAddr) -> SocketAddr {
    match address {
        SocketAddr::V4(v4) if is_v6 => (v4.ip().to_ipv6_mapped(), v4.port()).into(),
        _ => address,
    }
}

pub fn wildcard(is_v6: bool, port: u16) -> SocketAddr {
    if is_v6 { (Ipv6Addr::UNSPECIFIED, port).into() } else { (Ipv4Addr::UNSPECIFIED, port).into() }
}

/// `getsockname`.
pub fn name_of(fd: RawFd) -> Result<SocketAddr> {
    rustix::net::getsockname(borrowed!(fd))?.try_into()
}

/// `getpeername`.
pub fn peer_of(fd: RawFd) -> Result<SocketAddr> {
    rustix::net::getpeername(borrowed!(fd))?.ok_or(Errno::NOTCONN)?.try_into()
}

/// Fills in a wildcard with the address that routing picks. Connecting a UDP socket sends nothing.
pub fn source_for(local: SocketAddr, peer: SocketAddr) -> SocketAddr {
    let probe = || {
        let socket = UdpSocket::bind(wildcard(peer.is_ipv6(), 0))?;
        socket.connect(peer).and_then(|()| socket.local_addr())
    };
    let needs_routing = local.ip().is_unspecified() && Family::of(peer) != Family::Ib;
    let mut routed = if needs_routing { opening_own_fds(probe).unwrap_or(local) } else { local };
    routed.set_port(local.port());
    routed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ib_address_has_its_gid_partition_and_service() {
        let gid = Ipv4Addr::new(192, 0, 2, 1).to_ipv6_mapped().octets();
        let bytes = [
            &27_u16.to_ne_bytes()[..],
            &[0x80, 1, 0, 0, 0, 0],
            &gid,
            &[0, 0, 0, 0, 1, 6, 1, 2],
            &[0xFF; 8],
            &[0; 8],
        ]
        .concat();
        let address = unmapped(parse(&bytes).unwrap());
        assert_eq!((Family::of(address), address), (Family::Ib, of_gid(gid, 0x0102, 0x8001)));
        assert_eq!(RawAddress::from(RawAddress::from(address).parse().unwrap()).encode(), bytes);
        assert_eq!(parse(&bytes[..47]), Err(Errno::INVAL));
    }

    #[test]
    fn addresses_match_the_kernels_layout() {
        for text in ["192.0.2.1:258", "[fe80::1%3]:80"] {
            let address: SocketAddr = text.parse().unwrap();
            let theirs = rustix::net::SocketAddrAny::from(address);
            // SAFETY: the pointer and the length describe `theirs`.
            let bytes =
                unsafe { std::slice::from_raw_parts(theirs.as_ptr().cast(), theirs.addr_len() as usize) };
            assert_eq!(RawAddress::from(address).encode(), bytes);
            assert_eq!(parse(bytes), Ok(address));
            assert_eq!(parse(&bytes[..15]), Err(Errno::INVAL));
        }
        assert_eq!(parse(&[libc::AF_UNIX as u8; 1]), Err(Errno::INVAL));
        assert_eq!(parse(&(libc::AF_UNIX as u16).to_ne_bytes()), Err(Errno::AFNOSUPPORT));
    }
}
