//! The framing that all netlink protocols share: a header, a structure of fixed size, and then attributes.

use netlink_packet_core::{
    DefaultMessage, DefaultNla, Emitable, NetlinkBuffer, NetlinkHeader, NetlinkMessage, NetlinkPayload,
    NlasIterator,
};

use crate::sys::{Errno, Result};

/// Builds one message.
pub fn encode(kind: u16, flags: u16, fixed: &[u8], attributes: &[DefaultNla]) -> Result<Vec<u8>> {
    let mut body = fixed.to_vec();
    attributes.emit(&mut body).map_err(|_| Errno::MSGSIZE)?;
    let payload = NetlinkPayload::InnerMessage(DefaultMessage::new(kind, body));
    let mut bytes = Vec::new();
    NetlinkMessage::new(NetlinkHeader::new(flags, 0, 0), payload)
        .emit(&mut bytes)
        .map_err(|_| Errno::MSGSIZE)?;
    Ok(bytes)
}

/// The messages in one datagram, up to the first that is malformed.
pub fn split(mut datagram: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
    std::iter::from_fn(move || {
        let message = NetlinkBuffer::new(datagram).ok()?;
        datagram = datagram.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

/// The value of the first attribute of this kind.
pub fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    Some(NlasIterator::new(attributes).ok()?.find(|found| found.kind_bare() == kind)?.value())
}
