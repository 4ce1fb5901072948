//! Stock rsocket's scheme for servers that accept and then fork. Both ends must have turned it on.
//!
//! The connection is made on TCP. At its first use, the server listens on the same port over RDMA and sends four
//! zeros. The client then connects there, and each end puts its new native socket in the place of the TCP one.
//!
//! The rest of the library only calls [`begin`] when the rules choose the scheme, [`adopt`] after an accept, and
//! [`before_use`] or [`before_wait`] ahead of a call. Below those calls, no code knows of the scheme.

use std::io::{IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::{POLLIN, POLLRDHUP};

use super::socket::{ForkRole, Mode, Socket, create};
use super::{connect, listen};
use crate::cm::loading;
use crate::config::settings;
use crate::fd::{epoll, poll, table};
use crate::runtime::{Outcome, Stop, guard};
use crate::socket::plan::Policy;
use crate::status::{self, Reason};
use crate::sys::sockaddr::{self, RawAddress};
use crate::sys::{Errno, Result, by_number, kernel, process, real, tcp};

/// What the server sends over TCP once it is listening over RDMA.
const MARKER: [u8; 4] = [0; 4];
const RETRY: Duration = Duration::from_millis(2);

/// Some socket of this process has taken part in the scheme.
static IS_IN_USE: AtomicBool = AtomicBool::new(false);

/// Leaves a socket that is about to connect or listen to TCP, for now.
pub(super) fn begin(socket: &Socket, is_client: bool) {
    IS_IN_USE.store(true, Relaxed);
    socket.control.lock().fork_role = Some(if is_client { ForkRole::Client } else { ForkRole::Listener });
    socket.set_mode(Mode::Tcp);
}

/// Takes on `fd`, which the kernel has accepted from `listener`. Returns false if that listener has no part in the
/// scheme.
pub fn adopt(listener: RawFd, fd: RawFd) -> bool {
    let adopt = || {
        let listener = table::find::<Socket>(listener)?;
        if listener.control.lock().fork_role != Some(ForkRole::Listener) {
            return Err(Stop::Pass);
        }
        let options = listener.options.lock().clone();
        let socket = Socket::new(listener.family, listener.policy, false, Arc::default(), options);
        socket.control.lock().fork_role = Some(ForkRole::Server);
        socket.set_mode(Mode::Tcp);
        Ok(table::insert(fd, socket)?)
    };
    IS_IN_USE.load(Relaxed) && guard::run(adopt).is_ok()
}

/// Moves the connection to RDMA before the program reads, writes or duplicates it. This blocks, as stock does.
#[inline]
pub fn before_use(fd: RawFd) {
    if IS_IN_USE.load(Relaxed) {
        switch(fd, &[ForkRole::Client, ForkRole::Server]);
    }
}

/// Moves a server's connections to RDMA before it polls them, since a client sends nothing until it has the marker.
#[inline]
pub fn before_wait(fds: impl Iterator<Item = RawFd>) {
    if IS_IN_USE.load(Relaxed) {
        for fd in fds {
            switch(fd, &[ForkRole::Server]);
        }
    }
}

/// Moves the connection to RDMA if it has one of `roles`, or waits for the thread that is doing so.
#[cold]
fn switch(fd: RawFd, roles: &[ForkRole]) {
    let take_role = || {
        let socket = table::find::<Socket>(fd)?;
        let mut control = socket.control.lock();
        match control.fork_role {
            Some(ForkRole::Switching) => Ok(None),
            Some(role) if roles.contains(&role) => {
                let (peer, local) = (sockaddr::peer_of(fd)?, sockaddr::name_of(fd)?);
                control.fork_role = Some(ForkRole::Switching);
                Ok(Some((role, local, peer)))
            }
            _ => Err(Stop::Pass),
        }
    };
    let (role, local, peer) = loop {
        match guard::run(take_role) {
            Ok(Some(taken)) => break taken,
            Ok(None) => process::nap(RETRY),
            Err(_) => return,
        }
    };
    let native = if role == ForkRole::Server { serve(fd, local, peer) } else { dial(fd, peer) };
    guard::enter(|| {
        if let Ok(socket) = table::find::<Socket>(fd) {
            socket.control.lock().fork_role = None;
            if let Err(reason) = native.and_then(|native| Ok(replace(&socket, fd, native)?)) {
                status::log(format_args!("{local} to {peer}: tcp ({reason})"));
                socket.fall_back(fd, Some(peer), reason);
            }
        }
        if let Ok(native) = native {
            discard(native);
        }
    });
}

/// Closes a socket that this module made.
#[allow(unsafe_code)]
fn discard(fd: RawFd) {
    let _ = guard::within(|| {
        table::close(fd);
        // SAFETY: the descriptor is a native socket that this module made, and that the program never saw.
        unsafe { kernel::close(fd) };
        Ok(())
    });
}

fn reason(stop: Stop) -> Reason {
    if let Stop::Fail(errno) = stop { errno.into() } else { Reason::NoDevice }
}

fn without_interruption<T>(mut call: impl FnMut() -> Outcome<T>) -> Outcome<T> {
    loop {
        match call() {
            Err(Stop::Fail(Errno::INTR)) => {}
            outcome => return outcome,
        }
    }
}

/// Makes a native socket of the same family as `address`.
fn new_socket(address: SocketAddr, flags: i32) -> Outcome<RawFd> {
    loading::load();
    let family = if address.is_ipv6() { libc::AF_INET6 } else { libc::AF_INET };
    create(family, libc::SOCK_CLOEXEC | flags, Policy::Api)
}

/// Listens over RDMA on the port of `local`. Stock takes a semaphore for that port. We need none, since only one
/// process can bind the port, and a process that is killed cannot keep it.
fn open_listener(local: SocketAddr) -> Outcome<RawFd> {
    let listener = new_socket(local, libc::SOCK_NONBLOCK)?;
    let address = sockaddr::wildcard(local.is_ipv6(), local.port());
    let bound = connect::bind(listener, &RawAddress::from(address).encode());
    bound.and_then(|()| listen::listen(listener, 1)).map(|()| listener).inspect_err(|_| discard(listener))
}

/// Plays the server's part, and returns the native socket.
fn serve(fd: RawFd, local: SocketAddr, peer: SocketAddr) -> std::result::Result<RawFd, Reason> {
    // A client that writes or closes before it has switched does not follow the scheme. The TCP socket is watched
    // for that through a duplicate that the table does not know.
    let duplicate = by_number::duplicate(fd, 3)?;
    let watch_tcp = kernel::interest(duplicate.as_raw_fd(), POLLIN | POLLRDHUP);
    let listener = loop {
        if guard::run(|| Ok(kernel::events_now(fd, watch_tcp.events))) != Ok(0) {
            return Err(Reason::ClientUsedTcp);
        }
        match open_listener(local) {
            Err(Stop::Fail(Errno::ADDRINUSE)) => process::nap(RETRY),
            opened => break opened.map_err(reason)?,
        }
    };
    let accept = || {
        tcp::send(fd, &[IoSlice::new(&MARKER)], 0)?;
        let mut fds = [kernel::interest(listener, POLLIN), watch_tcp];
        let mut timeout = None;
        loop {
            if without_interruption(|| poll::poll(&mut fds, timeout, None)).map_err(reason)? == 0 {
                return Err(Reason::ClientUsedTcp);
            }
            match listen::accept(listener, libc::SOCK_CLOEXEC) {
                Ok((native, from)) if from.ip() == peer.ip() => return Ok(native),
                Ok((stranger, _)) => discard(stranger),
                Err(Stop::Fail(Errno::AGAIN)) => {}
                Err(stop) => return Err(reason(stop)),
            }
            // The client closes TCP as soon as it has connected, and that news can overtake the connection itself.
            if fds[1].revents != 0 {
                fds[1].fd = -1;
                timeout = Some(settings().connect_timeout);
            }
        }
    };
    let accepted = accept();
    discard(listener);
    accepted
}

/// Plays the client's part, and returns the native socket.
fn dial(fd: RawFd, peer: SocketAddr) -> std::result::Result<RawFd, Reason> {
    let mut first = [1; MARKER.len()];
    let _ = without_interruption(|| Ok(real::ppoll(&mut [kernel::interest(fd, POLLIN)], None, None)?));
    tcp::receive(fd, &mut [IoSliceMut::new(&mut first)], libc::MSG_PEEK)?;
    if first != MARKER {
        return Err(Reason::PeerHasNoRsock);
    }
    let connected = new_socket(peer, 0).and_then(|native| {
        let outcome = without_interruption(|| connect::connect(native, &RawAddress::from(peer).encode()));
        outcome.map(|()| native).inspect_err(|_| discard(native))
    });
    // Unlike stock, take the marker even if the connect failed, so that it does not stay in a stream that is on TCP.
    let _ = tcp::receive(fd, &mut [IoSliceMut::new(&mut first)], 0);
    connected.map_err(reason)
}

/// Puts the socket behind `native` in the place of `old`, with its flags, options and epoll sets.
#[allow(unsafe_code)]
fn replace(old: &Socket, fd: RawFd, native: RawFd) -> Result<()> {
    let new = table::find::<Socket>(native).ok().and_then(|new| new.me.upgrade()).ok_or(Errno::BADF)?;
    let is_nonblocking = kernel::is_nonblocking(fd)?;
    kernel::set_nonblocking(native, is_nonblocking)?;
    new.is_nonblocking.store(is_nonblocking, Relaxed);
    *new.options.lock() = old.options.lock().inherit(native);
    // Closing the TCP socket would not end its connection, since a parent may still hold it.
    let _ = tcp::shutdown(fd, true, true);
    epoll::carry_over(old.me.upgrade().ok_or(Errno::BADF)?, |fd| {
        let is_close_on_exec = kernel::is_close_on_exec(fd) == Ok(true);
        // SAFETY: the table lists `fd` as the program's socket, which the fork scheme asks us to replace.
        unsafe { kernel::duplicate_onto(native, fd) }?;
        by_number::set_close_on_exec(fd, is_close_on_exec)?;
        table::insert(fd, new.clone())
    });
    Ok(())
}
