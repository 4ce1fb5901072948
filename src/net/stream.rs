//! A connection.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{Shutdown, SocketAddr, ToSocketAddrs};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use libc::{IPPROTO_TCP, MSG_NOSIGNAL, MSG_PEEK, POLLIN, POLLOUT, SOL_SOCKET};
use rustix::net::{self, RecvFlags, SendFlags};
use smallvec::SmallVec;
use zerocopy::IntoBytes;

use super::outcome::or_kernel;
use super::socket::{Socket, each_address};
use crate::config::Transport;
use crate::proto::route::{MAX_PATHS, PATH_LEN, Route};
use crate::runtime::Outcome;
use crate::socket::anchored::kernel_call::{self, Way};
use crate::socket::sockopt::{self, RDMA_ROUTE, SOL_RDMA};
use crate::socket::{self, connect, options};
use crate::sys::{Result, sockaddr, tcp};

/// A connection, with the methods of [`std::net::TcpStream`].
///
/// It has no `AsRawFd`, since the kernel does not see the bytes of a fast path. See [`Self::poll_fd`].
pub struct Stream(pub(super) Socket);

impl Stream {
    /// Connects on the transport that the settings give this address.
    pub fn connect(address: impl ToSocketAddrs) -> io::Result<Self> {
        Self::open(address, None)
    }

    /// Connects on this transport. `Rsocket` and `Sdp` then fail where RDMA cannot be had.
    pub fn connect_with(address: impl ToSocketAddrs, transport: Transport) -> io::Result<Self> {
        Self::open(address, Some(transport))
    }

    pub(super) fn open(address: impl ToSocketAddrs, transport: Option<Transport>) -> io::Result<Self> {
        each_address(address, |address| {
            Socket::open(address, transport).and_then(|socket| socket.connect(address).map(|()| Self(socket)))
        })
    }

    /// Says what carries the stream's bytes now: `Shm`, `Rdma`, `Rsocket`, `Sdp` or `Tcp`.
    pub fn transport(&self) -> Transport {
        socket::transport_of(self.0.fd)
    }

    /// The RDMA path to the peer: the connection's, or the one that a lane would get. It is empty if there is none.
    pub fn route(&self) -> io::Result<Route> {
        let mut bytes = [0; MAX_PATHS * PATH_LEN];
        let len = or_kernel(options::get(self.0.fd, SOL_RDMA, RDMA_ROUTE, &mut bytes), || Ok(0))?;
        Ok(Route(
            bytes[..len].as_chunks::<PATH_LEN>().0.iter().map(|path| zerocopy::transmute!(*path)).collect(),
        ))
    }

    /// A descriptor that `poll`, `epoll` and the like find readable and writable when the stream is. Only watch
    /// it: reading and writing go through the stream. The first call starts a thread that all streams share.
    pub fn poll_fd(&self) -> io::Result<BorrowedFd<'_>> {
        self.0.poll_fd()
    }

    /// Returns this end's address.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    /// Returns the other end's address.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        Ok(or_kernel(connect::peer_name(self.0.fd), || sockaddr::peer_of(self.0.fd))?)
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

    /// Returns another handle on the same connection.
    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    /// Makes calls fail with `WouldBlock` rather than wait.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.0.set_nonblocking(nonblocking)
    }

    /// Sets `TCP_NODELAY`, which matters while the bytes are on TCP.
    pub fn set_nodelay(&self, nodelay: bool) -> io::Result<()> {
        Ok(self.0.set(IPPROTO_TCP, libc::TCP_NODELAY, i32::from(nodelay).as_bytes())?)
    }

    /// Returns the value of `TCP_NODELAY`.
    pub fn nodelay(&self) -> io::Result<bool> {
        Ok(self.0.get_int(IPPROTO_TCP, libc::TCP_NODELAY)? != 0)
    }

    fn set_timeout(&self, name: i32, timeout: Option<Duration>) -> io::Result<()> {
        if timeout == Some(Duration::ZERO) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "cannot set a 0 duration timeout"));
        }
        let time = timeout.map_or(Duration::ZERO, |time| time.max(Duration::from_micros(1)));
        Ok(self.0.set(
            SOL_SOCKET,
            name,
            [time.as_secs().min(i32::MAX as u64), time.subsec_micros().into()].as_bytes(),
        )?)
    }

    /// Sets how long a read waits before it fails with `WouldBlock`.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.set_timeout(libc::SO_RCVTIMEO, timeout)
    }

    /// Sets how long a write waits before it fails with `WouldBlock`.
    pub fn set_write_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.set_timeout(libc::SO_SNDTIMEO, timeout)
    }

    /// Returns the time-out for reads.
    pub fn read_timeout(&self) -> io::Result<Option<Duration>> {
        Ok(sockopt::timeout(self.0.fd, libc::SO_RCVTIMEO)?)
    }

    /// Returns the time-out for writes.
    pub fn write_timeout(&self) -> io::Result<Option<Duration>> {
        Ok(sockopt::timeout(self.0.fd, libc::SO_SNDTIMEO)?)
    }

    /// Takes the pending error, if any.
    pub fn take_error(&self) -> io::Result<Option<io::Error>> {
        Ok(Some(self.0.get_int(SOL_SOCKET, libc::SO_ERROR)?)
            .filter(|code| *code != 0)
            .map(io::Error::from_raw_os_error))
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
            |data| net::sendmsg(self.0.borrow(), data, &mut Default::default(), SendFlags::NOSIGNAL),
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
