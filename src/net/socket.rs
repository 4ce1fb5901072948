//! What every kind of socket shares. Where the socket layer passes a call on, it goes straight to the kernel,
//! so that a preload in the same process never sees these sockets.

#![allow(unsafe_code)]

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::OnceLock;
use std::time::Duration;

use libc::SOL_SOCKET;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use zerocopy::IntoBytes;

use super::mirror::Mirror;
use super::outcome::or_kernel;
use crate::config::{Transport, settings};
use crate::socket::sockopt::{self, RSOCK_PROTOCOL, SOL_RDMA};
use crate::socket::{Policy, connect, descriptor, open, options, readiness};
use crate::sys::sockaddr::{self, RawAddress};
use crate::sys::{Errno, Result, kernel, real};

pub fn no_address() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, "could not resolve to any addresses")
}

/// Tries each address in turn, as std does.
pub fn each_address<T>(
    addresses: impl ToSocketAddrs,
    mut open: impl FnMut(SocketAddr) -> io::Result<T>,
) -> io::Result<T> {
    let mut result = Err(no_address());
    for address in addresses.to_socket_addrs()? {
        result = result.or_else(|_| open(address));
    }
    result
}

pub struct Socket {
    pub fd: RawFd,
    /// The transport that the program asked for, in place of the settings.
    pub transport: Option<Transport>,
    mirror: OnceLock<Mirror>,
}

impl Socket {
    /// # Safety
    /// The caller must own `fd`, and gives it up.
    pub unsafe fn own(fd: RawFd, transport: Option<Transport>) -> Self {
        Self { fd, transport, mirror: OnceLock::new() }
    }

    /// Makes a socket for use with `address`. A native transport that the program names never falls back to TCP.
    pub fn open(address: SocketAddr, transport: Option<Transport>) -> Result<Self> {
        let chosen = transport.unwrap_or_else(|| settings().transport_for(address.ip(), address.port()));
        let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
        if chosen.is_native() {
            let policy =
                if transport.is_some() || settings().strict { Policy::Api } else { Policy::Fallback };
            let made =
                open::native(family.as_raw().into(), libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0, policy);
            // SAFETY: the descriptor is new.
            let socket = unsafe { Self::own(or_kernel(made, || Err(Errno::DEADLK))?, transport) };
            return socket
                .set(SOL_RDMA, RSOCK_PROTOCOL, &i32::from(chosen == Transport::Sdp).to_ne_bytes())
                .map(|()| socket);
        }
        let fd = rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        open::anchor(fd.as_raw_fd(), None, transport);
        // SAFETY: the descriptor is new.
        Ok(unsafe { Self::own(kernel::release(fd), transport) })
    }

    /// Makes a datagram socket for use with `address`.
    pub fn open_datagram(address: SocketAddr) -> Result<Self> {
        let family = if address.is_ipv6() { libc::AF_INET6 } else { libc::AF_INET };
        let made = open::datagram(family, libc::SOCK_DGRAM | libc::SOCK_CLOEXEC, 0, Policy::Api);
        // SAFETY: the descriptor is new.
        Ok(unsafe { Self::own(or_kernel(made, || Err(Errno::DEADLK))?, None) })
    }

    /// Takes over a socket that the library has not followed.
    pub fn adopt(fd: OwnedFd) -> Self {
        // SAFETY: the caller has given up the descriptor.
        unsafe { Self::own(kernel::release(fd), None) }
    }

    pub fn borrow(&self) -> BorrowedFd<'_> {
        // SAFETY: this socket owns the descriptor, and closes it only when dropped.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }

    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        or_kernel(connect::bind(self.fd, &RawAddress::from(address).encode()), || {
            rustix::net::bind(self.borrow(), &address)
        })
    }

    /// Connects, or only begins to if the socket is non-blocking.
    pub fn connect(&self, address: SocketAddr) -> Result<()> {
        let attempt = || {
            or_kernel(connect::connect(self.fd, &RawAddress::from(address).encode()), || {
                rustix::net::connect(self.borrow(), &address)
            })
        };
        match rustix::io::retry_on_intr(attempt) {
            Err(Errno::ISCONN | Errno::INPROGRESS) => Ok(()),
            result => result,
        }
    }

    /// Gives the result of a connect that has been begun, or `WouldBlock` if there is none within `timeout`.
    pub fn finish_connect(&self, timeout: Duration) -> io::Result<()> {
        let mut fds = [kernel::interest(self.fd, libc::POLLOUT)];
        let outcome = readiness::poll(&mut fds, Some(timeout), None);
        match or_kernel(outcome, || real::ppoll(&mut fds, Some(timeout), None)) {
            Ok(0) | Err(Errno::INTR) => Err(Errno::AGAIN.into()),
            ready => ready.map_err(io::Error::from).and_then(|_| self.take_error()?.map_or(Ok(()), Err)),
        }
    }

    pub fn set(&self, level: i32, name: i32, value: &[u8]) -> Result<()> {
        or_kernel(options::set(self.fd, level, name, value), || {
            kernel::set_option(self.fd, level, name, value)
        })
    }

    pub fn get(&self, level: i32, name: i32, into: &mut [u8]) -> Result<usize> {
        or_kernel(options::get(self.fd, level, name, into), || kernel::get_option(self.fd, level, name, into))
    }

    pub fn get_int(&self, level: i32, name: i32) -> io::Result<i32> {
        let mut value = [0; 4];
        self.get(level, name, &mut value)?;
        Ok(i32::from_ne_bytes(value))
    }

    pub fn set_int(&self, level: i32, name: i32, value: i32) -> io::Result<()> {
        Ok(self.set(level, name, value.as_bytes())?)
    }

    pub fn take_error(&self) -> io::Result<Option<io::Error>> {
        let code = self.get_int(SOL_SOCKET, libc::SO_ERROR)?;
        Ok((code != 0).then(|| io::Error::from_raw_os_error(code)))
    }

    pub fn set_timeout(&self, name: i32, timeout: Option<Duration>) -> io::Result<()> {
        if timeout == Some(Duration::ZERO) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "cannot set a 0 duration timeout"));
        }
        let time = timeout.map_or(Duration::ZERO, |time| time.max(Duration::from_micros(1)));
        Ok(self.set(
            SOL_SOCKET,
            name,
            [time.as_secs().min(i32::MAX as u64), time.subsec_micros().into()].as_bytes(),
        )?)
    }

    pub fn timeout(&self, name: i32) -> io::Result<Option<Duration>> {
        Ok(sockopt::timeout(self.fd, name)?)
    }

    pub fn set_linger(&self, linger: Option<Duration>) -> io::Result<()> {
        let value =
            [linger.is_some().into(), linger.unwrap_or_default().as_secs().min(i32::MAX as u64) as i32];
        Ok(self.set(SOL_SOCKET, libc::SO_LINGER, value.as_bytes())?)
    }

    pub fn linger(&self) -> io::Result<Option<Duration>> {
        let mut value = [0_u32; 2];
        self.get(SOL_SOCKET, libc::SO_LINGER, value.as_mut_bytes())?;
        Ok((value[0] != 0).then(|| Duration::from_secs(value[1].into())))
    }

    pub fn set_nonblocking(&self, on: bool) -> io::Result<()> {
        let set = || kernel::set_nonblocking(self.fd, on).map(|()| 0);
        Ok(or_kernel(options::change_flags(self.fd, set), set).map(drop)?)
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(or_kernel(connect::local_name(self.fd), || sockaddr::name_of(self.fd))?)
    }

    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        Ok(or_kernel(connect::peer_name(self.fd), || sockaddr::peer_of(self.fd))?)
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        let duplicate = || rustix::io::fcntl_dupfd_cloexec(self.borrow(), 3).map(kernel::release);
        let new = or_kernel(descriptor::duplicate(self.fd, None, duplicate), duplicate)?;
        // SAFETY: the descriptor is new.
        Ok(unsafe { Self::own(new, self.transport) })
    }

    pub fn poll_fd(&self) -> io::Result<BorrowedFd<'_>> {
        if self.mirror.get().is_none() {
            let _ = self.mirror.set(Mirror::new(self.fd)?);
        }
        Ok(self.mirror.get().ok_or(Errno::IO)?.fd())
    }

    /// Updates the mirror after a call that may have changed what is ready. `events` is what the call needed.
    pub fn finish_call<T>(&self, result: Result<T>, events: i16) -> io::Result<T> {
        if let Some(mirror) = self.mirror.get() {
            mirror.refresh(if matches!(result, Err(Errno::AGAIN)) { events } else { 0 });
        }
        Ok(result?)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.mirror.take();
        let _ = descriptor::close(self.fd);
        // SAFETY: this socket owns the descriptor.
        unsafe { kernel::close(self.fd) };
        crate::fd::table::finish_closing(self.fd);
    }
}
