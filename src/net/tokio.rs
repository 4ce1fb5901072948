//! The stream and the listener for tokio.
//!
//! ```
//! use rsock::net::tokio::{Listener, Stream};
//! use tokio::io::{AsyncReadExt, AsyncWriteExt};
//!
//! # tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
//! let listener = Listener::bind("127.0.0.1:0")?;
//! let mut client = Stream::connect(listener.get_ref().local_addr()?).await?;
//! let (mut server, _) = listener.accept().await?;
//! client.write_u32(7).await?;
//! assert_eq!(server.read_u32().await?, 7);
//! # Ok::<(), std::io::Error>(()) })?;
//! # Ok::<(), std::io::Error>(())
//! ```

use std::io::{self, IoSlice, Read, Write};
use std::net::{Shutdown, SocketAddr, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};

use super::socket::Socket;

// The replacement for `AsyncFd::new` is unsafe, and older releases lack it. It only asks for an owned descriptor.
#[allow(deprecated)]
fn register(socket: &Socket) -> io::Result<AsyncFd<OwnedFd>> {
    socket.set_nonblocking(true)?;
    AsyncFd::new(socket.poll_fd()?.try_clone_to_owned()?)
}

/// A connection.
#[derive(Debug)]
pub struct Stream(AsyncFd<OwnedFd>, super::Stream);

impl Stream {
    /// Connects on the transport that the settings give this address. The connect runs on tokio's blocking pool.
    pub async fn connect(address: impl ToSocketAddrs + Send + 'static) -> io::Result<Self> {
        Self::new(tokio::task::spawn_blocking(|| super::Stream::connect(address)).await??)
    }

    /// Takes over a stream. It must be called inside a runtime.
    pub fn new(stream: super::Stream) -> io::Result<Self> {
        Ok(Self(register(&stream.0)?, stream))
    }

    /// Returns the stream, for its addresses, options and route.
    pub fn get_ref(&self) -> &super::Stream {
        &self.1
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            if let Ok(result) = ready!(self.0.poll_read_ready(context))?
                .try_io(|_| (&self.1).read(into.initialize_unfilled()))
            {
                return Poll::Ready(result.map(|len| into.advance(len)));
            }
        }
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        loop {
            if let Ok(result) =
                ready!(self.0.poll_write_ready(context))?.try_io(|_| (&self.1).write_vectored(data))
            {
                return Poll::Ready(result);
            }
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.1.shutdown(Shutdown::Write))
    }
}

/// A listener.
#[derive(Debug)]
pub struct Listener(AsyncFd<OwnedFd>, super::Listener);

impl Listener {
    /// Listens on the transport that the settings give this address. A host name blocks while it is looked up.
    pub fn bind(address: impl ToSocketAddrs) -> io::Result<Self> {
        Self::new(super::Listener::bind(address)?)
    }

    /// Takes over a listener. It must be called inside a runtime.
    pub fn new(listener: super::Listener) -> io::Result<Self> {
        Ok(Self(register(&listener.0)?, listener))
    }

    /// Returns the next connection, and its peer's address.
    pub async fn accept(&self) -> io::Result<(Stream, SocketAddr)> {
        let (stream, peer) = self.0.async_io(Interest::READABLE, |_| self.1.accept()).await?;
        Ok((Stream::new(stream)?, peer))
    }

    /// Returns the listener, for its address.
    pub fn get_ref(&self) -> &super::Listener {
        &self.1
    }
}
