//! The headers of datagram rsockets: one before each UDP datagram, and one before each UD send.

use std::net::{IpAddr, SocketAddr};

use smallvec::SmallVec;

/// The size of stock rsocket's buffers, header included.
pub const BUFFER: usize = 2048;
const TAG: [u8; 4] = [0x55; 4];
const DATA: u8 = 0;
const REPLY: u8 = 7;

pub type Bytes = SmallVec<[u8; 28]>;

fn octets(ip: IpAddr) -> Bytes {
    match ip {
        IpAddr::V4(ip) => ip.octets()[..].into(),
        IpAddr::V6(ip) => ip.octets()[..].into(),
    }
}

const fn version(is_v6: bool) -> u8 {
    if is_v6 { 6 } else { 4 }
}

const fn udp_header_len(is_v6: bool) -> usize {
    if is_v6 { 28 } else { 16 }
}

/// The largest payload that every peer takes whole, by either path.
pub const fn max_payload(is_v6: bool) -> usize {
    BUFFER - udp_header_len(is_v6)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UdpHeader {
    /// The datagram carries no data, and answers a datagram that did.
    pub is_reply: bool,
    /// The sender's UD queue pair; from rsock, 0 if it has none.
    pub queue_pair: u32,
}

impl UdpHeader {
    pub fn to_bytes(self, sender: IpAddr) -> Bytes {
        let kind = [
            version(sender.is_ipv6()),
            if self.is_reply { REPLY } else { DATA },
            udp_header_len(sender.is_ipv6()) as u8,
            0,
        ];
        [TAG, kind, self.queue_pair.to_be_bytes()].into_iter().flatten().chain(octets(sender)).collect()
    }

    /// Returns the header and the payload. `is_v6` is the family of the source, as the receiving socket reports it.
    pub fn parse(bytes: &[u8], is_v6: bool) -> Option<(Self, &[u8])> {
        let (header, payload) = bytes.split_at_checked(udp_header_len(is_v6))?;
        let is_ours =
            header[..4] == TAG && header[4] == version(is_v6) && usize::from(header[6]) == header.len();
        let queue_pair = u32::from_be_bytes([0, header[9], header[10], header[11]]);
        is_ours.then_some((Self { is_reply: header[5] != DATA, queue_pair }, payload))
    }
}

pub fn ud_header(source: SocketAddr) -> Bytes {
    let (is_v6, port) = (source.is_ipv6(), source.port().to_be_bytes());
    let flow = if is_v6 { &[0; 4][..] } else { &[] };
    [version(is_v6), if is_v6 { 24 } else { 8 }]
        .into_iter()
        .chain(port)
        .chain(flow.iter().copied())
        .chain(octets(source.ip()))
        .collect()
}

/// The source that a UD message claims, and its payload.
pub fn parse_ud(bytes: &[u8]) -> Option<(SocketAddr, &[u8])> {
    let ([version, len, port @ ..], rest) = bytes.split_first_chunk::<4>()?;
    let (ip, payload) = match (version, len) {
        (4, 8) => rest.split_first_chunk::<4>().map(|(ip, payload)| (IpAddr::from(*ip), payload))?,
        (6, 24) => {
            rest.get(4..)?.split_first_chunk::<16>().map(|(ip, payload)| (IpAddr::from(*ip), payload))?
        }
        _ => return None,
    };
    Some((SocketAddr::new(ip, u16::from_be_bytes(*port)), payload))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_have_stocks_layout() {
        let (v4, v6): (SocketAddr, SocketAddr) =
            ("192.0.2.1:258".parse().unwrap(), "[2001:db8::1]:258".parse().unwrap());
        let header = UdpHeader { is_reply: true, queue_pair: 0x0A0B0C };
        let mut bytes = [0x55, 0x55, 0x55, 0x55, 4, 7, 16, 0, 0, 10, 11, 12, 192, 0, 2, 1, 99];
        assert_eq!(header.to_bytes(v4.ip())[..], bytes[..16]);
        bytes[8] = 0xFF;
        assert_eq!(UdpHeader::parse(&bytes, false), Some((header, &[99][..])));
        assert_eq!(UdpHeader::parse(&header.to_bytes(v6.ip()), true), Some((header, &[][..])));
        assert_eq!(
            [UdpHeader::parse(&bytes[..15], false), UdpHeader::parse(&header.to_bytes(v6.ip()), false)],
            [None; 2]
        );
        assert_eq!(ud_header(v4)[..], [4, 8, 1, 2, 192, 0, 2, 1]);
        assert_eq!(ud_header(v6)[..12], [6, 24, 1, 2, 0, 0, 0, 0, 0x20, 1, 0x0D, 0xB8]);
        for source in [v4, v6] {
            assert_eq!(parse_ud(&[&ud_header(source)[..], b"x"].concat()), Some((source, &b"x"[..])));
            assert_eq!(parse_ud(&ud_header(source)[..7]), None);
        }
    }
}
