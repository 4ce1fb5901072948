//! TCP sockets of the library's own, between the processes of a link group. No call blocks.

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use libc::{IPPROTO_TCP, SOL_SOCKET};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::own_fd::OwnFd;
use super::{Errno, Result, kernel, sockaddr, tcp};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// The receive buffer at first. A smaller one would drop packets that its window has room for, and their sender would then
/// wait out a growing time-out after the window has opened.
pub const FIRST_BUFFER: usize = 8 << 10;

/// The options that decide which network a socket's addresses belong to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Binding {
    pub interface: i32,
    pub mark: i32,
}

impl Binding {
    pub fn of(fd: RawFd) -> Self {
        let option = |name| kernel::get_int(fd, SOL_SOCKET, name).unwrap_or(0);
        Self { interface: option(libc::SO_BINDTOIFINDEX), mark: option(libc::SO_MARK) }
    }
}

/// A socket starts with a small receive window, which [`Self::widen`] opens. A window cannot be taken back once it
/// has been offered.
pub struct OwnTcp(OwnFd);

impl OwnTcp {
    fn bound(address: SocketAddr, binding: Binding) -> Result<Self> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = Self(OwnFd::open(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))?);
        let options = [
            (libc::SO_BINDTOIFINDEX, binding.interface),
            (libc::SO_MARK, binding.mark),
            (libc::SO_RCVBUF, FIRST_BUFFER as i32 / 2),
            (libc::SO_REUSEADDR, (address.port() != 0).into()),
        ];
        for (name, value) in options.into_iter().filter(|(_, value)| *value != 0) {
            socket.set(SOL_SOCKET, name, value)?;
        }
        net::bind(&socket, &address).map(|()| socket)
    }

    /// The address may be that of a connection, while that has SO_REUSEADDR.
    pub fn listen(address: SocketAddr, binding: Binding) -> Result<Self> {
        let socket = Self::bound(address, binding)?;
        net::listen(&socket, 64).map(|()| socket)
    }

    /// Starts to connect from any port of a local address. A failure shows at the first read.
    pub fn dial(mut from: SocketAddr, to: SocketAddr, binding: Binding) -> Result<Self> {
        from.set_port(0);
        let socket = Self::bound(from, binding)?;
        match net::connect(&socket, &to) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
            Err(errno) => Err(errno),
        }
    }

    pub fn accept(&self) -> Result<Self> {
        OwnFd::open(|| net::accept_with(self, FLAGS)).map(Self)
    }

    /// ENOTCONN until the connection is established.
    pub fn peer(&self) -> Result<SocketAddr> {
        sockaddr::peer_of(self.0.as_raw_fd())
    }

    pub fn set(&self, level: i32, name: i32, value: i32) -> Result<()> {
        kernel::set_int(self.0.as_raw_fd(), level, name, value)
    }

    pub fn widen(&self) {
        let _ = self.set(SOL_SOCKET, libc::SO_RCVBUF, 128 << 10);
        let _ = self.set(IPPROTO_TCP, libc::TCP_WINDOW_CLAMP, u16::MAX.into());
    }

    /// Makes the close a reset, which leaves nothing behind on the socket's port.
    pub fn reset_at_close(&self) {
        let _ = net::sockopt::set_socket_linger(self, Some(Duration::ZERO));
    }

    pub fn send(&self, bytes: &[u8], flags: i32) -> Result<usize> {
        net::send(self, bytes, SendFlags::from_bits_retain(flags as u32) | SendFlags::NOSIGNAL)
    }

    /// Sends a small record on a socket that has room for it.
    pub fn send_record(&self, record: &(impl IntoBytes + Immutable)) -> Result<()> {
        if self.send(record.as_bytes(), 0)? == size_of_val(record) { Ok(()) } else { Err(Errno::NOBUFS) }
    }

    pub fn receive(&self, into: &mut [u8]) -> Result<usize> {
        net::recv(self, into, RecvFlags::empty()).map(|(len, _)| len)
    }

    /// Takes a record once all of it is there. The end of the stream gives ECONNRESET.
    pub fn receive_record<T: FromBytes + IntoBytes>(&self) -> Result<Option<T>> {
        let mut record = T::new_zeroed();
        match net::recv(self, record.as_mut_bytes(), RecvFlags::PEEK) {
            Ok((0, _)) => Err(Errno::CONNRESET),
            Ok((len, _)) if len == size_of::<T>() => {
                self.receive(record.as_mut_bytes()).map(|_| Some(record))
            }
            Ok(_) | Err(Errno::AGAIN) => Ok(None),
            Err(errno) => Err(errno),
        }
    }

    /// The bytes that have been sent, and that the peer's kernel has not acknowledged.
    pub fn in_flight(&self) -> Result<u64> {
        tcp::unacknowledged(self.0.as_raw_fd())
    }
}

impl AsFd for OwnTcp {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
