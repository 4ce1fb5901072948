//! A netlink socket. No call blocks, because the kernel queues its reply before `send` returns.

use std::os::fd::{AsRawFd, RawFd};

use netlink_packet_core::{DefaultNla, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST};
use rustix::net::netlink::{KOBJECT_UEVENT, SOCK_DIAG, SocketAddrNetlink, XFRM};
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

use super::message;
use crate::sys::own_fd::OwnFd;
use crate::sys::{Errno, Result, to_errno};

/// The kernel sends no larger datagram than this.
const MAX_DATAGRAM: usize = 32 << 10;
/// A dump may miss entries if its table changes meanwhile, so it is tried up to this many times.
const DUMP_TRIES: usize = 8;

pub struct Netlink(OwnFd);

impl Netlink {
    fn open(protocol: Option<Protocol>, groups: u32) -> Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            OwnFd::open(|| net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, protocol))?;
        net::bind(&socket, &SocketAddrNetlink::new(0, groups))?;
        // A socket that is connected to the kernel accepts no messages from other processes.
        net::connect(&socket, &SocketAddrNetlink::new(0, 0)).map(|()| Self(socket))
    }

    /// Opens a routing socket, which also receives the notifications of these multicast groups.
    pub fn routing(groups: u32) -> Result<Self> {
        Self::open(None, groups)
    }

    /// Opens a socket that receives an event whenever a device is added or removed.
    pub fn hot_plug() -> Result<Self> {
        Self::open(Some(KOBJECT_UEVENT), 1)
    }

    /// Opens a socket for sock_diag(7).
    pub fn socket_diagnostics() -> Result<Self> {
        Self::open(Some(SOCK_DIAG), 0)
    }

    /// Opens a socket for the IPsec tables.
    pub fn xfrm() -> Result<Self> {
        Self::open(Some(XFRM), 0)
    }

    pub fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    /// Receives one datagram. ENOBUFS means that the kernel has dropped some notifications.
    pub fn receive(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(MAX_DATAGRAM);
        net::recv(&self.0, rustix::buffer::spare_capacity(&mut bytes), RecvFlags::empty())?;
        Ok(bytes)
    }

    fn send(&self, kind: u16, flags: u16, fixed: &[u8], attributes: &[DefaultNla]) -> Result<()> {
        let request = message::encode(kind, NLM_F_REQUEST | flags, fixed, attributes)?;
        net::send(&self.0, &request, SendFlags::empty()).map(drop)
    }

    /// Asks for one object, and returns the body of the reply. The inner error is the one that the kernel has replied with.
    pub fn get(&self, kind: u16, fixed: &[u8], attributes: &[DefaultNla]) -> Result<Result<Vec<u8>>> {
        self.send(kind, 0, fixed, attributes)?;
        let datagram = self.receive()?;
        let reply = message::split(&datagram).next().ok_or(Errno::PROTO)?;
        if is_last(reply.message_type()) {
            return Ok(Err(error_in(reply.payload()).unwrap_or(Errno::NOENT)));
        }
        Ok(Ok(reply.payload().into()))
    }

    /// Asks for a whole table, and returns what `parse` makes of the body of each entry. EBUSY if the table keeps changing.
    pub fn dump<T>(&self, kind: u16, fixed: &[u8], parse: impl Fn(&[u8]) -> Option<T>) -> Result<Vec<T>> {
        until_consistent(|entries| {
            self.send(kind, NLM_F_DUMP, fixed, &[])?;
            self.receive_dump(&mut |body| entries.extend(parse(body)))
        })
    }

    /// Passes each entry of a dump to `add`. Returns false if the table changed during the dump.
    fn receive_dump(&self, add: &mut dyn FnMut(&[u8])) -> Result<bool> {
        let mut is_consistent = true;
        loop {
            for reply in message::split(&self.receive()?) {
                is_consistent &= reply.flags() & NLM_F_DUMP_INTR == 0;
                if is_last(reply.message_type()) {
                    return error_in(reply.payload()).map_or(Ok(is_consistent), Err);
                }
                add(reply.payload());
            }
        }
    }
}

/// Whether a message of this kind ends a reply. Its body starts with zero or a negative errno.
fn is_last(kind: u16) -> bool {
    matches!(kind.into(), libc::NLMSG_DONE | libc::NLMSG_ERROR)
}

fn error_in(body: &[u8]) -> Option<Errno> {
    let code = i32::from_ne_bytes(*body.first_chunk()?);
    (code < 0).then(|| to_errno(code.wrapping_neg()))
}

/// Repeats a dump until `dump` says that its entries are the whole table.
fn until_consistent<T>(mut dump: impl FnMut(&mut Vec<T>) -> Result<bool>) -> Result<Vec<T>> {
    for _ in 0..DUMP_TRIES {
        let mut entries = Vec::new();
        if dump(&mut entries)? {
            return Ok(entries);
        }
    }
    Err(Errno::BUSY)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interrupted_dump_is_never_taken_for_the_whole_table() {
        let settles_at = |last| {
            let mut tries = 0;
            until_consistent(|entries| {
                tries += 1;
                entries.push(tries);
                Ok(tries == last)
            })
        };
        assert_eq!(
            [settles_at(DUMP_TRIES), settles_at(DUMP_TRIES + 1)],
            [Ok(vec![DUMP_TRIES]), Err(Errno::BUSY)]
        );
    }
}
