//! Stock's scheme for servers that accept and then fork, which both ends must have turned on.
//!
//! The connection is made on TCP. At its first use the server listens on the same port over RDMA and sends four
//! zeros, the client connects there, and each puts its native socket in the place of the kernel's.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use libc::{POLLIN, POLLRDHUP};

use super::options::Options;
use super::table::{self, Entry};
use super::{Mode, Policy, Socket, connect, epoll, listen, poll};
use crate::runtime::{Outcome, Stop, guard};
use crate::status::Reason;
use crate::sys::sockaddr::{self, RawAddress};
use crate::sys::{Errno, Result, by_number, kernel, process, tcp};

const MARKER: [u8; 4] = [0; 4];
const RETRY: Duration = Duration::from_millis(2);

static IS_IN_USE: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Step {
    #[default]
    None,
    Listener,
    Client,
    Server,
    /// Another thread is switching it.
    Switching,
}

pub(super) fn begin(socket: &Socket, is_client: bool) {
    IS_IN_USE.store(true, Relaxed);
    socket.control.lock().switch = if is_client { Step::Client } else { Step::Listener };
    socket.set_mode(Mode::Tcp);
}

/// Takes on what the kernel has accepted from such a listener. False if it is not one.
pub fn adopt(listener: RawFd, fd: RawFd) -> bool {
    let adopt = || {
        let listener = table::socket(listener)?;
        (listener.control.lock().switch == Step::Listener).then_some(()).ok_or(Stop::Pass)?;
        let socket = Socket::new(
            listener.family,
            listener.policy,
            false,
            Arc::default(),
            listener.options.lock().clone(),
        );
        socket.control.lock().switch = Step::Server;
        socket.mode.store(Mode::Tcp as u8, SeqCst);
        Ok(table::insert(fd, Entry::Socket(socket))?)
    };
    IS_IN_USE.load(Relaxed) && guard::run(adopt).is_ok()
}

/// Comes before the program reads, writes or duplicates a socket. It blocks, as stock does.
#[inline]
pub fn before_use(fd: RawFd) {
    if IS_IN_USE.load(Relaxed) {
        switch(fd, &[Step::Client, Step::Server]);
    }
}

/// A client sends nothing until it has the marker, so a server that polls first must not wait for it.
#[inline]
pub fn before_wait(fds: impl Iterator<Item = RawFd>) {
    if IS_IN_USE.load(Relaxed) {
        fds.for_each(|fd| switch(fd, &[Step::Server]));
    }
}

#[cold]
fn switch(fd: RawFd, due: &[Step]) {
    let claim = || {
        let socket = table::socket(fd)?;
        let step = &mut socket.control.lock().switch;
        if *step == Step::Switching {
            return Ok(None);
        }
        let peer = due.contains(step).then(|| sockaddr::peer_of(fd).ok()).flatten().ok_or(Stop::Pass)?;
        let ends = (sockaddr::name_of(fd)?, peer);
        Ok(Some((std::mem::replace(step, Step::Switching), ends)))
    };
    let (step, (local, peer)) = loop {
        match guard::run(claim) {
            Ok(Some(claimed)) => break claimed,
            Ok(None) => process::nap(RETRY),
            Err(_) => return,
        }
    };
    let native = if step == Step::Server { serve(fd, local, peer) } else { dial(fd, peer) };
    guard::enter(|| {
        if let Ok(socket) = table::socket(fd) {
            socket.control.lock().switch = Step::None;
            if let Err(reason) = native.and_then(|native| Ok(replace(&socket, fd, native)?)) {
                crate::status::log(format_args!("{local} to {peer}: tcp ({reason})"));
                socket.leave_to_tcp(fd, Some(peer), reason);
            }
        }
        native.into_iter().for_each(discard);
    });
}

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
    std::iter::repeat_with(&mut call)
        .find(|outcome| !matches!(outcome, Err(Stop::Fail(Errno::INTR))))
        .unwrap_or(Err(Stop::Pass))
}

fn new_socket(like: SocketAddr, flags: i32) -> Outcome<RawFd> {
    let family = if like.is_ipv6() { libc::AF_INET6 } else { libc::AF_INET };
    super::create(family, libc::SOCK_STREAM | libc::SOCK_CLOEXEC | flags, 0, Policy::Api)
}

/// Stock takes a semaphore for the port. The port is exclusive anyway, and a killed process cannot keep it.
fn open_listener(local: SocketAddr) -> Outcome<RawFd> {
    let (listener, address) =
        (new_socket(local, libc::SOCK_NONBLOCK)?, sockaddr::wildcard(local.is_ipv6(), local.port()));
    let bound = connect::bind(listener, &RawAddress::from(address).encode());
    bound.and_then(|()| listen::listen(listener, 1)).map(|()| listener).inspect_err(|_| discard(listener))
}

fn serve(fd: RawFd, local: SocketAddr, peer: SocketAddr) -> std::result::Result<RawFd, Reason> {
    // A client that writes or leaves before it has switched does not follow the scheme. A poll of `fd` itself
    // would wait for this very switch.
    let twin = by_number::duplicate(fd, 3)?;
    let watch_tcp = kernel::interest(twin.as_raw_fd(), POLLIN | POLLRDHUP);
    let is_plain = || guard::run(|| Ok(kernel::events_now(fd, watch_tcp.events) != 0)) != Ok(false);
    let listener = loop {
        match (!is_plain()).then(|| open_listener(local)).ok_or(Reason::ClientUsedTcp)? {
            Err(Stop::Fail(Errno::ADDRINUSE)) => process::nap(RETRY),
            opened => break opened.map_err(reason)?,
        }
    };
    let accept = || {
        tcp::send(fd, &[std::io::IoSlice::new(&MARKER)], 0)?;
        // The client closes TCP as soon as it has connected, which we may hear of later.
        let (mut fds, mut timeout) = ([kernel::interest(listener, POLLIN), watch_tcp], None);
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
            if fds[1].revents != 0 {
                (fds[1].fd, timeout) = (-1, Some(crate::config::settings().connect_timeout));
            }
        }
    };
    let accepted = accept();
    discard(listener);
    accepted
}

fn dial(fd: RawFd, peer: SocketAddr) -> std::result::Result<RawFd, Reason> {
    let mut first = [1; MARKER.len()];
    let _ = without_interruption(|| {
        Ok(crate::sys::real::ppoll(&mut [kernel::interest(fd, POLLIN)], None, None)?)
    });
    tcp::receive(fd, &mut [std::io::IoSliceMut::new(&mut first)], libc::MSG_PEEK)?;
    if first != MARKER {
        return Err(Reason::PeerHasNoRsock);
    }
    let connected = new_socket(peer, 0).and_then(|native| {
        let outcome = without_interruption(|| connect::connect(native, &RawAddress::from(peer).encode()));
        outcome.map(|()| native).inspect_err(|_| discard(native))
    });
    // Unlike stock, leave no stray bytes in a stream that stays on TCP.
    let _ = tcp::receive(fd, &mut [std::io::IoSliceMut::new(&mut first)], 0);
    connected.map_err(reason)
}

/// Puts the socket behind `native` in the place of `old`, with its flags, options and epoll sets.
#[allow(unsafe_code)]
fn replace(old: &Arc<Socket>, fd: RawFd, native: RawFd) -> Result<()> {
    let new = table::socket(native).map_err(|_| Errno::BADF)?;
    let is_nonblocking = kernel::is_nonblocking(fd)?;
    kernel::set_nonblocking(native, is_nonblocking)?;
    new.is_nonblocking.store(is_nonblocking, Relaxed);
    *new.options.lock() = Options::inherit(&old.options.lock(), native);
    // A parent may still hold the kernel's socket.
    let _ = tcp::shutdown(fd, true, true);
    epoll::carry_over(&Entry::Socket(old.clone()), Entry::Socket(new), |fd, new| {
        let is_close_on_exec = kernel::is_close_on_exec(fd) == Ok(true);
        // SAFETY: the table lists `fd` as the program's socket, which the fork scheme asks us to replace.
        unsafe { kernel::duplicate_onto(native, fd) }?;
        by_number::set_close_on_exec(fd, is_close_on_exec)?;
        table::insert(fd, new.clone())
    });
    Ok(())
}
