//! A listener.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::AsRawFd;

use rustix::net::{self, SocketFlags};

use super::builder::Builder;
use super::outcome::or_kernel;
use super::socket::Socket;
use super::stream::Stream;
use crate::config::Transport;
use crate::socket::{connect, open};
use crate::sys::{Errno, kernel};

/// A listener, with the methods of [`std::net::TcpListener`].
pub struct Listener(pub(super) Socket);

impl Builder {
    /// Listens on the first of the addresses that is free.
    pub fn listen(&self, address: impl ToSocketAddrs) -> io::Result<Listener> {
        self.listening(address).map(Listener)
    }
}

/// The streams that it accepts from now on can get lanes.
impl From<std::net::TcpListener> for Listener {
    fn from(listener: std::net::TcpListener) -> Self {
        Self(Socket::adopt(listener.into()))
    }
}

impl Listener {
    /// Listens on the transport that the settings give this address.
    pub fn bind(address: impl ToSocketAddrs) -> io::Result<Self> {
        Builder::new().listen(address)
    }

    /// Listens on this transport. `Rsocket` and `Sdp` then take no TCP clients.
    pub fn bind_with(address: impl ToSocketAddrs, transport: Transport) -> io::Result<Self> {
        Builder::new().transport(transport).listen(address)
    }

    fn socket(&self) -> &Socket {
        &self.0
    }

    socket_methods!(common blocking);

    /// Returns the next connection, and its peer's address.
    pub fn accept(&self) -> io::Result<(Stream, SocketAddr)> {
        self.accept_with(SocketFlags::CLOEXEC)
    }

    #[allow(unsafe_code)]
    pub(super) fn accept_with(&self, flags: SocketFlags) -> io::Result<(Stream, SocketAddr)> {
        let from_kernel = || {
            let (fd, peer) = net::acceptfrom_with(self.0.borrow(), flags)?;
            let peer = peer.ok_or(Errno::CONNABORTED)?.try_into()?;
            open::anchor(fd.as_raw_fd(), Some(self.0.fd), self.0.transport);
            Ok((kernel::release(fd), peer))
        };
        let accepted = rustix::io::retry_on_intr(|| {
            or_kernel(connect::accept(self.0.fd, flags.bits() as i32), from_kernel)
        });
        let (fd, peer) = self.0.finish_call(accepted, libc::POLLIN)?;
        // SAFETY: the descriptor is new.
        Ok((Stream(unsafe { Socket::own(fd, self.0.transport) }), peer))
    }

    /// Returns an endless iterator over the connections.
    pub fn incoming(&self) -> impl Iterator<Item = io::Result<Stream>> {
        std::iter::repeat_with(|| self.accept().map(|(stream, _)| stream))
    }
}

impl std::fmt::Debug for Listener {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Listener").field("local", &self.local_addr().ok()).finish()
    }
}
