//! A connection.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf, Ready};
use tokio::net::{ToSocketAddrs, lookup_host};

use super::registration::{Registration, Way, ways_of};
use crate::config::Transport;
use crate::net::builder::Builder;
use crate::net::socket::{Socket, no_address};
use crate::net::stream as blocking;

/// A connection, with the methods of [`tokio::net::TcpStream`].
pub struct Stream {
    pub(super) registration: Registration,
    pub(super) inner: blocking::Stream,
}

impl Builder {
    /// Connects to the first of the addresses that answers. Dropping the future gives up, and leaves nothing behind.
    pub async fn connect_async(&self, address: impl ToSocketAddrs) -> io::Result<Stream> {
        let mut error = no_address();
        for address in lookup_host(address).await?.collect::<Vec<_>>() {
            let connected = async {
                let stream = Stream::register(self.start_connect(address)?);
                stream.registration.io(Way::Out, || stream.socket().finish_connect(Duration::ZERO)).await?;
                Ok(stream)
            };
            match connected.await {
                Ok(stream) => return Ok(stream),
                Err(latest) => error = latest,
            }
        }
        Err(error)
    }
}

impl Stream {
    /// Connects on the transport that the settings give this address. It is safe to cancel.
    pub async fn connect(address: impl ToSocketAddrs) -> io::Result<Self> {
        Builder::new().connect_async(address).await
    }

    /// Connects on this transport. `Rsocket` and `Sdp` then fail where RDMA cannot be had.
    pub async fn connect_with(address: impl ToSocketAddrs, transport: Transport) -> io::Result<Self> {
        Builder::new().transport(transport).connect_async(address).await
    }

    /// Takes over a stream, and makes it non-blocking. It must be called inside a runtime.
    pub fn new(stream: blocking::Stream) -> io::Result<Self> {
        stream.set_nonblocking(true).map(|()| Self::register(stream))
    }

    /// As [`Self::new`]. A stream of std's stays on TCP.
    pub fn from_std(stream: impl Into<blocking::Stream>) -> io::Result<Self> {
        Self::new(stream.into())
    }

    /// Takes the stream out of its runtime. It stays non-blocking.
    pub fn into_std(self) -> io::Result<blocking::Stream> {
        Ok(self.inner)
    }

    pub(super) fn register(inner: blocking::Stream) -> Self {
        Self { registration: Registration::new(inner.0.fd), inner }
    }

    /// Returns the stream, for its route and for direct placement.
    pub fn get_ref(&self) -> &blocking::Stream {
        &self.inner
    }

    /// Makes a call on [`Self::get_ref`]. If that gives `WouldBlock`, the next wait for this interest really waits.
    pub fn try_io<T>(&self, interest: Interest, call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        self.registration.try_io(ways_of(interest)[0], call, |_| false)
    }

    /// Repeats such a call whenever the stream is ready, until it gives something other than `WouldBlock`.
    pub async fn async_io<T>(
        &self,
        interest: Interest,
        call: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        self.registration.io(ways_of(interest)[0], call).await
    }

    fn socket(&self) -> &Socket {
        &self.inner.0
    }

    fn stream(&self) -> &Self {
        self
    }

    socket_methods!(common peer stream);
}

stream_methods!(Stream: ready read write);

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.inner.fmt(f)
    }
}
