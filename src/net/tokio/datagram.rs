//! A datagram socket.

use std::io;
use std::net::SocketAddr;

use tokio::net::{ToSocketAddrs, lookup_host};

use super::registration::{Registration, Way};
use crate::net::datagram as blocking;
use crate::net::socket::Socket;

async fn resolve(address: impl ToSocketAddrs) -> io::Result<Vec<SocketAddr>> {
    Ok(lookup_host(address).await?.collect())
}

/// A [datagram rsocket](crate::net::Datagram) for tokio.
pub struct Datagram {
    registration: Registration,
    inner: blocking::Datagram,
}

impl Datagram {
    /// Makes a socket at this address. It fails with ENODEV on a host without an RDMA device.
    pub async fn bind(address: impl ToSocketAddrs) -> io::Result<Self> {
        Self::new(blocking::Datagram::bind(&resolve(address).await?[..])?)
    }

    /// Takes over a socket, and makes it non-blocking. It must be called inside a runtime.
    pub fn new(inner: blocking::Datagram) -> io::Result<Self> {
        inner.set_nonblocking(true).map(|()| Self { registration: Registration::new(inner.0.fd), inner })
    }

    /// Chooses the peer for [`Self::send`], and drops datagrams from any other.
    pub async fn connect(&self, address: impl ToSocketAddrs) -> io::Result<()> {
        self.inner.connect(&resolve(address).await?[..])
    }

    /// Sends a datagram to the peer.
    pub async fn send(&self, data: &[u8]) -> io::Result<usize> {
        self.registration.io(Way::Out, || self.inner.send(data)).await
    }

    /// Sends a datagram to the first of the addresses.
    pub async fn send_to(&self, data: &[u8], address: impl ToSocketAddrs) -> io::Result<usize> {
        let addresses = resolve(address).await?;
        self.registration.io(Way::Out, || self.inner.send_to(data, &addresses[..])).await
    }

    /// Takes the next datagram. What does not fit is lost.
    pub async fn recv(&self, into: &mut [u8]) -> io::Result<usize> {
        self.recv_from(into).await.map(|(len, _)| len)
    }

    /// As [`Self::recv`], with the sender's address.
    pub async fn recv_from(&self, into: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.registration.io(Way::In, || self.inner.recv_from(into)).await
    }

    /// Reads the next datagram without taking it.
    pub async fn peek_from(&self, into: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.registration.io(Way::In, || self.inner.peek_from(into)).await
    }

    fn socket(&self) -> &Socket {
        &self.inner.0
    }

    socket_methods!(common peer);
}

impl std::fmt::Debug for Datagram {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.inner.fmt(f)
    }
}
