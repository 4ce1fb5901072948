//! Socket and file operations on a descriptor that is known only by its number, as the program's are.
//!
//! It is up to the program to keep the descriptor open, as it would be without rsock. None of these functions closes,
//! replaces or lends out a descriptor, and each fails with EBADF if the number is not open.

use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::fd::{OwnedFd, RawFd};
use std::time::Duration;

use rustix::fs::{self, FlockOperation, OFlags, SeekFrom};
use rustix::io::{self, FdFlags};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, RecvFlags, SendFlags, SocketAddrAny, SocketFlags};

use super::Result;

pub fn bind(fd: RawFd, address: SocketAddr) -> Result<()> {
    net::bind(borrowed!(fd), &address)
}

pub fn listen(fd: RawFd, backlog: i32) -> Result<()> {
    net::listen(borrowed!(fd), backlog)
}

pub fn accept(fd: RawFd, flags: SocketFlags) -> Result<(OwnedFd, Option<SocketAddrAny>)> {
    net::acceptfrom_with(borrowed!(fd), flags)
}

pub fn connect(fd: RawFd, address: SocketAddr) -> Result<()> {
    net::connect(borrowed!(fd), &address)
}

/// `connect` with AF_UNSPEC.
pub fn disconnect(fd: RawFd) -> Result<()> {
    net::connect_unspec(borrowed!(fd))
}

/// Sends one datagram without waiting.
pub fn send_to(fd: RawFd, to: SocketAddr, parts: &[IoSlice<'_>]) -> Result<usize> {
    net::sendmsg_addr(borrowed!(fd), &to, parts, &mut Default::default(), SendFlags::DONTWAIT)
}

/// Takes one datagram without waiting. Returns its whole length, even if that did not fit.
pub fn receive_from(fd: RawFd, into: &mut [u8]) -> Result<(usize, Option<SocketAddrAny>)> {
    net::recvfrom(borrowed!(fd), into, RecvFlags::DONTWAIT | RecvFlags::TRUNC)
        .map(|(_, len, from)| (len, from))
}

pub fn linger(fd: RawFd) -> Result<Option<Duration>> {
    sockopt::socket_linger(borrowed!(fd))
}

pub fn set_linger(fd: RawFd, time: Option<Duration>) -> Result<()> {
    sockopt::set_socket_linger(borrowed!(fd), time)
}

pub fn timeout(fd: RawFd, which: Timeout) -> Result<Option<Duration>> {
    sockopt::socket_timeout(borrowed!(fd), which)
}

/// The flags of the open file, such as O_ASYNC.
pub fn flags(fd: RawFd) -> Result<OFlags> {
    fs::fcntl_getfl(borrowed!(fd))
}

pub fn set_close_on_exec(fd: RawFd, is_on: bool) -> Result<()> {
    io::fcntl_setfd(borrowed!(fd), if is_on { FdFlags::CLOEXEC } else { FdFlags::empty() })
}

/// A close-on-exec copy, at the first free number from `lowest` on.
pub fn duplicate(fd: RawFd, lowest: RawFd) -> Result<OwnedFd> {
    io::fcntl_dupfd_cloexec(borrowed!(fd), lowest)
}

pub fn lock(fd: RawFd, operation: FlockOperation) -> Result<()> {
    fs::fcntl_lock(borrowed!(fd), operation)
}

pub fn read_at<B: rustix::buffer::Buffer<u8>>(fd: RawFd, into: B, offset: u64) -> Result<B::Output> {
    io::pread(borrowed!(fd), into, offset)
}

pub fn seek(fd: RawFd, to: SeekFrom) -> Result<u64> {
    fs::seek(borrowed!(fd), to)
}
