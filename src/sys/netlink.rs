//! Netlink sockets that only the kernel can speak to. No call blocks: the kernel answers as it is asked.

use std::os::fd::{AsRawFd, RawFd};

use rustix::net::netlink::{KOBJECT_UEVENT, SOCK_DIAG, SocketAddrNetlink};
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

use super::Result;
use super::own_fd::OwnFd;

pub const LINKS: u32 = 1;
pub const NEIGHBOURS: u32 = 4;
pub const ADDRESSES: u32 = 0x10 | 0x100;
pub const ROUTES: u32 = 0x40 | 0x400;

/// The kernel fills no more than this at a time.
const LARGEST: usize = 32 << 10;

pub struct Netlink(OwnFd);

impl Netlink {
    fn open(protocol: Option<Protocol>, groups: u32) -> Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            OwnFd::open(|| net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, protocol))?;
        net::bind(&socket, &SocketAddrNetlink::new(0, groups))?;
        // Once connected to the kernel, it takes nobody else's messages.
        net::connect(&socket, &SocketAddrNetlink::new(0, 0)).map(|()| Self(socket))
    }

    /// For the network's tables, and news of those in `groups`.
    pub fn routing(groups: u32) -> Result<Self> {
        Self::open(None, groups)
    }

    /// For news of devices that come and go.
    pub fn hot_plug() -> Result<Self> {
        Self::open(Some(KOBJECT_UEVENT), 1)
    }

    pub fn socket_diagnostics() -> Result<Self> {
        Self::open(Some(SOCK_DIAG), 0)
    }

    pub fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    pub fn send(&self, request: &[u8]) -> Result<()> {
        net::send(&self.0, request, SendFlags::empty()).map(drop)
    }

    /// One datagram. ENOBUFS says that news has been lost.
    pub fn receive(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(LARGEST);
        net::recv(&self.0, rustix::buffer::spare_capacity(&mut bytes), RecvFlags::empty())?;
        Ok(bytes)
    }
}
