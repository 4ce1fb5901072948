//! A listener.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::net::{self, SocketFlags};

use super::outcome::or_kernel;
use super::socket::{Socket, each_address};
use super::stream::Stream;
use crate::config::Transport;
use crate::socket::{connect, open};
use crate::sys::sockaddr::RawAddress;
use crate::sys::{Errno, kernel};

const BACKLOG: i32 = 1024;

/// A listener, with the methods of [`std::net::TcpListener`].
pub struct Listener(pub(super) Socket);

impl Listener {
    /// Listens on the transport that the settings give this address.
    pub fn bind(address: impl ToSocketAddrs) -> io::Result<Self> {
        Self::open(address, None)
    }

    /// Listens on this transport. `Rsocket` and `Sdp` then take no TCP clients.
    pub fn bind_with(address: impl ToSocketAddrs, transport: Transport) -> io::Result<Self> {
        Self::open(address, Some(transport))
    }

    fn open(address: impl ToSocketAddrs, transport: Option<Transport>) -> io::Result<Self> {
        each_address(address, |address| {
            let socket = Socket::open(address, transport)?;
            socket.set(libc::SOL_SOCKET, libc::SO_REUSEADDR, &1_i32.to_ne_bytes())?;
            or_kernel(connect::bind(socket.fd, &RawAddress::from(address).encode()), || {
                net::bind(socket.borrow(), &address)
            })?;
            or_kernel(connect::listen(socket.fd, BACKLOG), || net::listen(socket.borrow(), BACKLOG))?;
            Ok(Self(socket))
        })
    }

    /// Returns the next connection, and its peer's address.
    #[allow(unsafe_code)]
    pub fn accept(&self) -> io::Result<(Stream, SocketAddr)> {
        let from_kernel = || {
            let (fd, peer) = net::acceptfrom_with(self.0.borrow(), SocketFlags::CLOEXEC)?;
            let peer = peer.ok_or(Errno::CONNABORTED)?.try_into()?;
            open::anchor(fd.as_raw_fd(), Some(self.0.fd), self.0.transport);
            Ok((kernel::release(fd), peer))
        };
        let accepted = rustix::io::retry_on_intr(|| {
            or_kernel(connect::accept(self.0.fd, libc::SOCK_CLOEXEC), from_kernel)
        });
        let (fd, peer) = self.0.finish_call(accepted, libc::POLLIN)?;
        // SAFETY: the descriptor is new.
        Ok((Stream(unsafe { Socket::own(fd, self.0.transport) }), peer))
    }

    /// Returns an endless iterator over the connections.
    pub fn incoming(&self) -> impl Iterator<Item = io::Result<Stream>> {
        std::iter::repeat_with(|| self.accept().map(|(stream, _)| stream))
    }

    /// Returns the listener's address, with the port filled in.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    /// Returns another handle on the same listener.
    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    /// Makes `accept` fail with `WouldBlock` rather than wait.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.0.set_nonblocking(nonblocking)
    }

    /// Returns a descriptor like that of [`Stream::poll_fd`], which is readable while a connection waits.
    pub fn poll_fd(&self) -> io::Result<BorrowedFd<'_>> {
        self.0.poll_fd()
    }
}

impl std::fmt::Debug for Listener {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Listener").field("local", &self.local_addr().ok()).finish()
    }
}
