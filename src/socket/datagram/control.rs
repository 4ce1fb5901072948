//! Making a datagram socket, giving it addresses, and its options.

use std::os::fd::RawFd;
use std::sync::Arc;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use super::socket::{Datagram, find_ours};
use crate::config::Sizes;
use crate::fd::{FileOps, table};
use crate::proto::route::Route;
use crate::rdma::{self, Tuning};
use crate::runtime::{Outcome, Stop, guard, progress};
use crate::socket::plan::{CREATION_FLAGS, Policy};
use crate::socket::sockopt::{SOL_RDMA, copy_out, get_rdma};
use crate::sys::{Errno, Result, by_number, process, sockaddr};

pub fn create(domain: i32, kind: i32, policy: Policy) -> Outcome<RawFd> {
    guard::run(|| {
        if process::skipped_fork_handlers() {
            return Err(Stop::Pass);
        } else if policy == Policy::Api && !rdma::is_available() {
            return Err(Errno::NODEV.into());
        }
        let flags = SocketFlags::from_bits_retain((kind & CREATION_FLAGS) as u32);
        let fd = socket_with(AddressFamily::from_raw(domain as _), SocketType::DGRAM, flags, None)?;
        Ok(table::adopt(fd, Arc::new(Datagram::new(domain == libc::AF_INET6, policy == Policy::Api)))?)
    })
}

pub fn bind(fd: RawFd, address: &[u8]) -> Outcome<()> {
    guard::run(|| {
        let socket = table::find::<Datagram>(fd)?;
        let address = sockaddr::parse(address).map_err(|_| Stop::Pass)?;
        by_number::bind(fd, address)?;
        socket.apply_rules(address, false);
        Ok(())
    })
}

pub fn connect(fd: RawFd, address: &[u8]) -> Outcome<()> {
    guard::run(|| {
        let socket = table::find::<Datagram>(fd)?;
        if sockaddr::family(address) == Some(libc::AF_UNSPEC) {
            by_number::disconnect(fd)?;
        } else {
            by_number::connect(fd, sockaddr::parse(address).map_err(|_| Stop::Pass)?)?;
        }
        let peer = sockaddr::peer_of(fd).ok().map(sockaddr::unmapped);
        if let Some(peer) = peer {
            socket.apply_rules(peer, true);
        }
        socket.exchange().1.forget_destinations();
        *socket.inbox.peer.lock() = peer;
        Ok(())
    })
}

/// Carries out FIONREAD, which gives the length of the next datagram.
pub fn next_len(fd: RawFd) -> Outcome<usize> {
    guard::run(|| {
        let socket = find_ours(fd)?;
        progress::drive();
        // This moves what the UDP socket has to the inbox.
        socket.events();
        Ok(socket.inbox.queue.lock().front().map_or(0, |(_, payload)| payload.len()))
    })
}

/// Reads or changes the sizes that the socket's queue pairs are made with.
pub fn with_sizes<T>(fd: RawFd, work: impl FnOnce(&mut Sizes) -> Result<T>) -> Outcome<T> {
    guard::run(|| Ok(work(&mut table::find::<Datagram>(fd)?.exchange().1.sizes)?))
}

/// Returns the length of the value.
pub fn get_option(fd: RawFd, level: i32, name: i32, into: &mut [u8]) -> Outcome<usize> {
    match (level, name) {
        (SOL_RDMA, _) => with_sizes(fd, |sizes| {
            get_rdma(name, &Tuning { sizes: *sizes, ..Tuning::DEFAULT }, &Route::default(), into)
        }),
        (libc::SOL_SOCKET, libc::SO_ERROR) => {
            let errno = guard::run(|| find_ours(fd)?.exchange().1.error.take().ok_or(Stop::Pass))?;
            Ok(copy_out(&errno.raw_os_error().to_ne_bytes(), into))
        }
        _ => Err(Stop::Pass),
    }
}

/// Makes `errno` the socket's pending error.
pub fn keep_error(fd: RawFd, errno: Errno) {
    if let Ok(socket) = find_ours(fd) {
        socket.exchange().1.error = Some(errno);
    }
}
