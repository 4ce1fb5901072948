//! Passes `bind`, `connect`, `listen`, `accept`, `shutdown` and the questions about a connection to the kind of
//! socket that they are for.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use super::anchored::{self, Anchor};
use super::datagram;
use super::native::{self, Socket};
use super::plan::CREATION_FLAGS;
use crate::config::Transport;
use crate::fd::table::{self, Kind};
use crate::runtime::{Outcome, Stop, guard};
use crate::status::Reason;
use crate::sys::sockaddr;

pub fn bind(fd: RawFd, address: &[u8]) -> Outcome<()> {
    if table::kind(fd) == Kind::Datagram {
        return datagram::bind(fd, address);
    } else if let Ok(address) = sockaddr::parse(address) {
        anchored::before_bind(address);
    }
    native::bind(fd, address)
}

pub fn connect(fd: RawFd, address: &[u8]) -> Outcome<()> {
    let is_disconnect = sockaddr::family(address) == Some(libc::AF_UNSPEC);
    // This may turn the socket into an anchored one.
    native::apply_rules(fd, true, || sockaddr::parse(address).ok());
    match table::kind(fd) {
        Kind::Datagram => datagram::connect(fd, address),
        Kind::Native if is_disconnect => native::disconnect(fd),
        Kind::Native => native::connect(fd, address),
        _ => {
            if is_disconnect {
                anchored::before_disconnect(fd);
            } else if let Ok(server) = sockaddr::parse(address) {
                anchored::before_connect(fd, server);
            }
            Err(Stop::Pass)
        }
    }
}

pub fn listen(fd: RawFd, backlog: i32) -> Outcome<()> {
    native::apply_rules(fd, false, || sockaddr::name_of(fd).ok());
    if table::kind(fd) == Kind::Native {
        return native::listen(fd, backlog);
    }
    anchored::stop_watching(fd);
    Err(Stop::Pass)
}

/// Returns the new descriptor and its peer's address.
pub fn accept(fd: RawFd, flags: i32) -> Outcome<(RawFd, SocketAddr)> {
    if flags & !CREATION_FLAGS != 0 || table::kind(fd) != Kind::Native {
        return Err(Stop::Pass);
    }
    native::accept(fd, flags)
}

pub fn shutdown(fd: RawFd, how: i32) -> Outcome<()> {
    if !matches!(how, libc::SHUT_RD | libc::SHUT_WR | libc::SHUT_RDWR) {
        return Err(Stop::Pass);
    }
    let (read, write) = (how != libc::SHUT_WR, how != libc::SHUT_RD);
    if table::kind(fd) == Kind::Native {
        native::shutdown(fd, read, write)
    } else {
        anchored::shutdown(fd, read, write)
    }
}

/// Carries out `getsockname`.
pub fn local_name(fd: RawFd) -> Outcome<SocketAddr> {
    guard::run(|| match table::find::<Socket>(fd) {
        Ok(socket) => socket.local_name(fd),
        Err(_) => anchored::name(fd, false),
    })
}

/// Carries out `getpeername`.
pub fn peer_name(fd: RawFd) -> Outcome<SocketAddr> {
    guard::run(|| match table::find::<Socket>(fd) {
        Ok(socket) => socket.peer_name(),
        Err(_) => anchored::name(fd, true),
    })
}

/// Says what carries the bytes of `fd`, or why that is TCP, and how many it has received and sent on a fast path.
pub fn path_of(fd: RawFd) -> (Result<Transport, Reason>, [u64; 2]) {
    let find = || match table::find::<Socket>(fd) {
        Ok(socket) => Ok((socket.path(), socket.fast_bytes())),
        Err(_) => table::find::<Anchor>(fd).map(|anchor| (anchor.path(), anchor.fast_bytes())),
    };
    guard::run(find).unwrap_or((Err(Reason::Unseen), [0; 2]))
}

/// Whether `fd` is a TCP socket that may get a lane, has one, or once could have.
pub fn is_anchored(fd: RawFd) -> bool {
    matches!(table::kind(fd), Kind::Watched | Kind::Managed | Kind::Plain)
}

/// Whether the library carries the bytes of `fd`, so that the kernel would not know of them.
pub fn is_connected(fd: RawFd) -> bool {
    matches!(table::kind(fd), Kind::Managed | Kind::Datagram)
        || guard::run(|| Ok(table::find::<Socket>(fd)?.is_connected())) == Ok(true)
}
