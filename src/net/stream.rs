//! A connection.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{Shutdown, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use libc::{MSG_NOSIGNAL, MSG_PEEK, POLLIN, POLLOUT};
use rustix::net::{self, RecvFlags, SendFlags};
use smallvec::SmallVec;

use super::builder::Builder;
use super::outcome::or_kernel;
use super::socket::{Socket, each_address};
use crate::config::Transport;
use crate::proto::route::{MAX_PATHS, PATH_LEN, Route};
use crate::runtime::Outcome;
use crate::socket::anchored::kernel_call::{self, Way};
use crate::socket::sockopt::{RDMA_ROUTE, SOL_RDMA};
use crate::socket::{self, connect, options};
use crate::sys::{Result, tcp};

/// A connection, with the methods of [`std::net::TcpStream`].
///
/// It has no `AsRawFd`, since the kernel does not see the bytes of a fast path. See [`Self::poll_fd`].
pub struct Stream(pub(super) Socket);

impl Builder {
    /// Connects to the first of the addresses that answers.
    pub fn connect(&self, address: impl ToSocketAddrs) -> io::Result<Stream> {
        each_address(address, |address| self.dial(address, false).map(Stream))
    }

    /// Connects, or fails with `TimedOut`.
    pub fn connect_timeout(&self, address: &SocketAddr, timeout: Duration) -> io::Result<Stream> {
        self.dial_within(*address, timeout).map(Stream)
    }

    /// Begins to connect, and returns a non-blocking stream at once. When [`Stream::poll_fd`] is writable,
    /// [`Stream::take_error`] has the result.
    pub fn start_connect(&self, address: SocketAddr) -> io::Result<Stream> {
        self.dial(address, true).map(Stream)
    }
}

/// The stream stays on TCP, since the library has not seen its start.
impl From<std::net::TcpStream> for Stream {
    fn from(stream: std::net::TcpStream) -> Self {
        Self(Socket::adopt(stream.into()))
    }
}

impl Stream {
    /// Connects on the transport that the settings give this address.
    pub fn connect(address: impl ToSocketAddrs) -> io::Result<Self> {
        Builder::new().connect(address)
    }

    /// Connects on this transport. `Rsocket` and `Sdp` then fail where RDMA cannot be had.
    pub fn connect_with(address: impl ToSocketAddrs, transport: Transport) -> io::Result<Self> {
        Builder::new().transport(transport).connect(address)
    }

    /// Connects, or fails with `TimedOut`.
    pub fn connect_timeout(address: &SocketAddr, timeout: Duration) -> io::Result<Self> {
        Builder::new().connect_timeout(address, timeout)
    }

    fn socket(&self) -> &Socket {
        &self.0
    }

    socket_methods!(common peer blocking timeouts stream);

    /// The RDMA path to the peer: the connection's, or the one that a lane would get. It is empty if there is none.
    pub fn route(&self) -> io::Result<Route> {
        let mut bytes = [0; MAX_PATHS * PATH_LEN];
        let len = or_kernel(options::get(self.0.fd, SOL_RDMA, RDMA_ROUTE, &mut bytes), || Ok(0))?;
        Ok(Route(
            bytes[..len].as_chunks::<PATH_LEN>().0.iter().map(|path| zerocopy::transmute!(*path)).collect(),
        ))
    }

    /// Ends one direction, or both.
    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        let (read, write) = (how != Shutdown::Write, how != Shutdown::Read);
        let code = if !write {
            libc::SHUT_RD
        } else if read {
            libc::SHUT_RDWR
        } else {
            libc::SHUT_WR
        };
        self.0.finish_call(
            or_kernel(connect::shutdown(self.0.fd, code), || tcp::shutdown(self.0.fd, read, write)),
            0,
        )
    }

    /// Reads without consuming.
    pub fn peek(&self, into: &mut [u8]) -> io::Result<usize> {
        self.receive(&mut [IoSliceMut::new(into)], MSG_PEEK)
    }

    /// Makes a read or write through `ours` or through `kernel`, choosing between them as the preload's hooks do.
    fn transfer<B>(
        &self,
        way: &'static [Way],
        counts: bool,
        mut buffers: B,
        ours: impl FnOnce(&mut B) -> Outcome<usize>,
        kernel: impl FnOnce(&mut B) -> Result<usize>,
    ) -> Result<usize> {
        let Some(kernel_call) = kernel_call::begin([(self.0.fd, way)].into_iter()) else {
            return or_kernel(ours(&mut buffers), || kernel(&mut buffers));
        };
        kernel(&mut buffers).inspect(|len| kernel_call.count(if counts { *len } else { 0 }))
    }

    fn receive(&self, into: &mut [IoSliceMut<'_>], flags: i32) -> io::Result<usize> {
        if into.iter().all(|part| part.is_empty()) {
            return Ok(0);
        }
        let got = self.transfer(
            &[Way::In],
            flags == 0,
            into,
            |into| {
                socket::io::receive(
                    self.0.fd,
                    &mut into.iter_mut().map(|part| &mut **part).collect::<SmallVec<[_; 8]>>(),
                    flags,
                )
            },
            |into| {
                if let [only] = into {
                    let flags = RecvFlags::from_bits_retain(flags as u32);
                    return net::recv(self.0.borrow(), &mut **only, flags).map(|(got, _)| got);
                }
                net::recvmsg(
                    self.0.borrow(),
                    into,
                    &mut Default::default(),
                    RecvFlags::from_bits_retain(flags as u32),
                )
                .map(|got| got.bytes)
            },
        );
        self.0.finish_call(got, POLLIN)
    }
}

impl Read for &Stream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.receive(&mut [IoSliceMut::new(into)], 0)
    }

    fn read_vectored(&mut self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let count = into.len().min(libc::UIO_MAXIOV as usize);
        self.receive(&mut into[..count], 0)
    }
}

impl Write for &Stream {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(data)])
    }

    fn write_vectored(&mut self, data: &[IoSlice<'_>]) -> io::Result<usize> {
        let sent = self.transfer(
            &[Way::Out],
            true,
            &data[..data.len().min(libc::UIO_MAXIOV as usize)],
            |data| {
                socket::io::send(
                    self.0.fd,
                    &data.iter().map(|part| &**part).collect::<SmallVec<[_; 8]>>(),
                    MSG_NOSIGNAL,
                )
            },
            |data| match data {
                [only] => net::send(self.0.borrow(), only, SendFlags::NOSIGNAL),
                _ => net::sendmsg(self.0.borrow(), data, &mut Default::default(), SendFlags::NOSIGNAL),
            },
        );
        self.0.finish_call(sent, POLLOUT)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for Stream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        (&*self).read(into)
    }

    fn read_vectored(&mut self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        (&*self).read_vectored(into)
    }
}

impl Write for Stream {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        (&*self).write(data)
    }

    fn write_vectored(&mut self, data: &[IoSlice<'_>]) -> io::Result<usize> {
        (&*self).write_vectored(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Stream")
            .field("local", &self.local_addr().ok())
            .field("peer", &self.peer_addr().ok())
            .finish()
    }
}
