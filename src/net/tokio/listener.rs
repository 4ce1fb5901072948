//! A listener.

use std::future::poll_fn;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::task::{Context, Poll};

use rustix::net::SocketFlags;

use super::registration::{Registration, Way};
use super::stream::Stream;
use crate::config::Transport;
use crate::net::listener as blocking;
use crate::net::socket::Socket;

/// A listener, with the methods of [`tokio::net::TcpListener`]. It must be made inside a runtime.
pub struct Listener {
    registration: Registration,
    inner: blocking::Listener,
}

impl Listener {
    /// Listens on the transport that the settings give this address. A host name blocks while it is looked up.
    pub fn bind(address: impl ToSocketAddrs) -> io::Result<Self> {
        Self::new(blocking::Listener::bind(address)?)
    }

    /// As [`Self::bind`], but it looks up a host name without blocking, as tokio's `bind` does.
    pub async fn bind_async(address: impl tokio::net::ToSocketAddrs) -> io::Result<Self> {
        Self::bind(&tokio::net::lookup_host(address).await?.collect::<Vec<_>>()[..])
    }

    /// Listens on this transport. `Rsocket` and `Sdp` then take no TCP clients.
    pub fn bind_with(address: impl ToSocketAddrs, transport: Transport) -> io::Result<Self> {
        Self::new(blocking::Listener::bind_with(address, transport)?)
    }

    /// Takes over a listener, such as one from [`Builder::listen`](crate::net::Builder::listen).
    pub fn new(inner: blocking::Listener) -> io::Result<Self> {
        inner.set_nonblocking(true).map(|()| Self { registration: Registration::new(inner.0.fd), inner })
    }

    /// As [`Self::new`], for a listener of std's too.
    pub fn from_std(listener: impl Into<blocking::Listener>) -> io::Result<Self> {
        Self::new(listener.into())
    }

    /// Takes the listener out of its runtime. It stays non-blocking.
    pub fn into_std(self) -> io::Result<blocking::Listener> {
        Ok(self.inner)
    }

    /// Returns the next connection, and its peer's address. It is safe to cancel.
    pub async fn accept(&self) -> io::Result<(Stream, SocketAddr)> {
        poll_fn(|context| self.poll_accept(context)).await
    }

    /// As [`Self::accept`], for a hand-written future.
    pub fn poll_accept(&self, context: &mut Context<'_>) -> Poll<io::Result<(Stream, SocketAddr)>> {
        let accept = || self.inner.accept_with(SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
        let accepted = self.registration.poll_io(context, Way::In, accept, |_| false);
        accepted.map_ok(|(stream, peer)| (Stream::register(stream), peer))
    }

    /// Returns the listener inside.
    pub fn get_ref(&self) -> &blocking::Listener {
        &self.inner
    }

    fn socket(&self) -> &Socket {
        &self.inner.0
    }

    socket_methods!(common);
}

impl std::fmt::Debug for Listener {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.inner.fmt(f)
    }
}
