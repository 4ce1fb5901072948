//! What a stream and a listener share. Where the socket layer passes a call on, it goes straight to the kernel,
//! so that a preload in the same process never sees these sockets.

#![allow(unsafe_code)]

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::OnceLock;

use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::mirror::Mirror;
use super::outcome::or_kernel;
use crate::config::{Transport, settings};
use crate::socket::sockopt::{RSOCK_PROTOCOL, SOL_RDMA};
use crate::socket::{Policy, connect, descriptor, open, options};
use crate::sys::sockaddr::{self, RawAddress};
use crate::sys::{Errno, Result, kernel};

/// Tries each address in turn, as std does.
pub fn each_address<T>(
    addresses: impl ToSocketAddrs,
    mut open: impl FnMut(SocketAddr) -> Result<T>,
) -> io::Result<T> {
    let mut result = Err(io::Error::new(io::ErrorKind::InvalidInput, "could not resolve to any addresses"));
    for address in addresses.to_socket_addrs()? {
        result = result.or_else(|_| Ok(open(address)?));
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

    pub fn borrow(&self) -> BorrowedFd<'_> {
        // SAFETY: this socket owns the descriptor, and closes it only when dropped.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }

    pub fn connect(&self, address: SocketAddr) -> Result<()> {
        let attempt = || {
            or_kernel(connect::connect(self.fd, &RawAddress::from(address).encode()), || {
                rustix::net::connect(self.borrow(), &address)
            })
        };
        rustix::io::retry_on_intr(attempt)
            .or_else(|errno| if errno == Errno::ISCONN { Ok(()) } else { Err(errno) })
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

    pub fn set_nonblocking(&self, on: bool) -> io::Result<()> {
        let set = || kernel::set_nonblocking(self.fd, on).map(|()| 0);
        Ok(or_kernel(options::change_flags(self.fd, set), set).map(drop)?)
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(or_kernel(connect::local_name(self.fd), || sockaddr::name_of(self.fd))?)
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
