//! Sending and receiving datagrams.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::time::Duration;

use libc::{MSG_ERRQUEUE, MSG_MORE, MSG_OOB, MSG_PEEK, MSG_TRUNC, POLLIN, POLLOUT};

use super::socket::{Datagram, find_ours};
use crate::lane::Way;
use crate::runtime::{Outcome, Stop, guard, progress};
use crate::socket::blocking::{Blocking, Call, Tried, total_len};
use crate::socket::sockopt::{self, copy_out};
use crate::sys::sockaddr::{self, Family};
use crate::sys::{Errno, Result, kernel};

impl Blocking for Datagram {
    fn timeout(&self, fd: RawFd, way: Way) -> Result<Option<Duration>> {
        if kernel::is_nonblocking(fd)? {
            return Ok(Some(Duration::ZERO));
        }
        sockopt::timeout(fd, if way == Way::In { libc::SO_RCVTIMEO } else { libc::SO_SNDTIMEO })
    }
}

/// Parses the address of a send. An empty one means the peer that the socket is connected to.
fn destination(socket: &Datagram, address: &[u8]) -> Result<SocketAddr> {
    if address.is_empty() {
        return socket.inbox.peer.lock().ok_or(Errno::DESTADDRREQ);
    }
    let address = sockaddr::parse(address)?;
    match Family::of(address) {
        Family::V4 => Ok(address),
        Family::V6 if socket.is_v6 => Ok(sockaddr::unmapped(address)),
        _ => Err(Errno::AFNOSUPPORT),
    }
}

pub fn send(fd: RawFd, data: &[&[u8]], flags: i32, address: &[u8]) -> Outcome<usize> {
    let mut call = Call::new(fd, Way::Out, flags);
    let outcome = call.run(|socket: &Datagram, call, turn| {
        let to = destination(socket, address);
        if let Ok(to) = to {
            socket.apply_rules(to, true);
        }
        if !socket.is_ours() {
            return Err(Stop::Pass);
        } else if flags & (MSG_OOB | MSG_MORE) != 0 {
            return Err(Errno::OPNOTSUPP.into());
        }
        match socket.exchange().1.send(call.handle.fd, to?, data) {
            Err(Errno::AGAIN) => {
                turn.watch_fd(call.handle.fd, POLLOUT);
                Ok(Tried::WouldBlock)
            }
            Err(errno) => Err(errno.into()),
            Ok(_) => {
                call.done = total_len(data);
                Ok(Tried::Done)
            }
        }
    });
    call.result(outcome)
}

/// Refuses `sendfile`, since the kernel would send the file without our header.
pub fn refuse_file(fd: RawFd) -> Outcome<usize> {
    guard::run(|| find_ours(fd).and(Err(Errno::OPNOTSUPP.into())))
}

pub struct Received {
    pub from: SocketAddr,
    /// The call's result, which under MSG_TRUNC is the datagram's whole length.
    pub len: usize,
    /// The datagram did not fit in the buffers.
    pub is_cut: bool,
}

pub fn receive(fd: RawFd, into: &mut [&mut [u8]], flags: i32) -> Outcome<Received> {
    let mut received = None;
    Call::new(fd, Way::In, flags).run(|socket: &Datagram, call, turn| {
        if !socket.is_ours() || flags & MSG_ERRQUEUE != 0 {
            return Err(Stop::Pass);
        }
        turn.needs_completions();
        progress::drive();
        let exchange = &mut socket.exchange().1;
        let is_empty = socket.inbox.queue.lock().is_empty();
        if (is_empty && turn.checks_kernel) || socket.is_udp_due() {
            exchange.pump(call.handle.fd);
        }
        if let Some(errno) = exchange.error.take() {
            return Err(errno.into());
        }
        let mut queue = socket.inbox.queue.lock();
        let Some((from, payload)) = queue.front() else {
            turn.watch_fd(call.handle.fd, POLLIN);
            return Ok(Tried::WouldBlock);
        };
        let copied = into.iter_mut().fold(0, |done, part| done + copy_out(&payload[done..], part));
        received = Some(Received {
            from: sockaddr::as_seen_by(socket.is_v6, *from),
            len: if flags & MSG_TRUNC == 0 { copied } else { payload.len() },
            is_cut: copied < payload.len(),
        });
        if flags & MSG_PEEK == 0 {
            queue.pop_front();
        }
        Ok(Tried::Done)
    })?;
    received.ok_or(Errno::AGAIN.into())
}
