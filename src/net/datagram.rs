//! A datagram socket.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};

use super::outcome::or_kernel;
use super::socket::{Socket, each_address, no_address};
use crate::socket::datagram;
use crate::sys::Errno;
use crate::sys::sockaddr::RawAddress;

/// A datagram rsocket, with the unicast methods of [`std::net::UdpSocket`].
///
/// The first datagrams to a destination go by UDP and the rest by RDMA. Its peers must be datagram rsockets too. A
/// datagram has at most 2,032 bytes, or 2,020 over IPv6.
pub struct Datagram(pub(super) Socket);

impl Datagram {
    /// Makes a socket at this address. It fails with ENODEV on a host without an RDMA device.
    pub fn bind(address: impl ToSocketAddrs) -> io::Result<Self> {
        each_address(address, |address| {
            let socket = Socket::open_datagram(address)?;
            socket.bind(address)?;
            Ok(Self(socket))
        })
    }

    fn socket(&self) -> &Socket {
        &self.0
    }

    socket_methods!(common peer blocking timeouts);

    /// Chooses the peer for [`Self::send`], and drops datagrams from any other.
    pub fn connect(&self, address: impl ToSocketAddrs) -> io::Result<()> {
        each_address(address, |address| Ok(self.0.connect(address)?))
    }

    /// Sends a datagram to the peer.
    pub fn send(&self, data: &[u8]) -> io::Result<usize> {
        self.transmit(data, &[])
    }

    /// Sends a datagram to the first of the addresses.
    pub fn send_to(&self, data: &[u8], address: impl ToSocketAddrs) -> io::Result<usize> {
        self.transmit(
            data,
            &RawAddress::from(address.to_socket_addrs()?.next().ok_or_else(no_address)?).encode(),
        )
    }

    /// Takes the next datagram. What does not fit is lost.
    pub fn recv(&self, into: &mut [u8]) -> io::Result<usize> {
        self.recv_from(into).map(|(len, _)| len)
    }

    /// As [`Self::recv`], with the sender's address.
    pub fn recv_from(&self, into: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.receive(into, 0)
    }

    /// Reads the next datagram without taking it.
    pub fn peek(&self, into: &mut [u8]) -> io::Result<usize> {
        self.peek_from(into).map(|(len, _)| len)
    }

    /// As [`Self::peek`], with the sender's address.
    pub fn peek_from(&self, into: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.receive(into, libc::MSG_PEEK)
    }

    fn transmit(&self, data: &[u8], address: &[u8]) -> io::Result<usize> {
        let sent = or_kernel(datagram::send(self.0.fd, &[data], 0, address), || Err(Errno::DEADLK));
        self.0.finish_call(sent, libc::POLLOUT)
    }

    fn receive(&self, into: &mut [u8], flags: i32) -> io::Result<(usize, SocketAddr)> {
        let got = or_kernel(datagram::receive(self.0.fd, &mut [into], flags), || Err(Errno::DEADLK));
        self.0.finish_call(got.map(|got| (got.len, got.from)), libc::POLLIN)
    }
}

impl std::fmt::Debug for Datagram {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Datagram").field("local", &self.local_addr().ok()).finish()
    }
}
