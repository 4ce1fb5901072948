//! Puts a lane's unread bytes into the kernel's socket, when their sender is no longer there to resend them.
//!
//! The connection is over, so its socket is free to be connected again. A listener of ours on this host takes the
//! peer's place: it sends all that was unread, and then ends the stream as the peer had. Every holder of the socket
//! then finds the bytes, whether it is stdio, a forked child or another program.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use libc::{SO_ERROR, SO_RCVLOWAT, SOL_SOCKET};
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType};

use crate::proto::lane::handshake::Ends;
use crate::sys::own_fd::OwnFd;
use crate::sys::{Errno, Result, kernel, sockaddr, tcp};

/// How long each stage may take. All of them need only this host's kernel.
const STAGE_LIMIT: Duration = Duration::from_secs(2);
/// More than the kernel buffers at both ends of a connection, so only a live peer could send it.
const MAX_BYTES: usize = 32 << 20;
const CHUNK: usize = 64 << 10;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

enum Stage {
    /// Reading what TCP has, up to its end.
    Draining,
    Connecting {
        listener: OwnFd,
    },
    Feeding {
        sender: OwnFd,
        sent: usize,
    },
    /// Waiting for the socket to show what it was sent.
    Arriving,
}

/// How the stream ends after the bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ending {
    Fin,
    /// A FIN each way.
    Closed,
    /// A FIN, and then the reset that a write of ours brought, which has left EPIPE to be reported.
    BrokenPipe,
    Reset,
    /// A reset whose error the program has already had.
    ReportedReset,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    OnThisHost,
    /// `has_left` says that it has died or dropped the lane, and has told of all that it wrote.
    Remote {
        has_left: bool,
    },
}

pub struct Refill {
    ends: Ends,
    peer: Peer,
    stage: Stage,
    deadline: Instant,
    /// The lane's bytes, and how many of TCP's come before them.
    from_lane: Vec<u8>,
    ahead: usize,
    bytes: Vec<u8>,
    has_error: bool,
    ending: Ending,
}

impl Refill {
    /// With `has_error`, the program has yet to be told of a reset that the kernel has already reported to us.
    pub fn new(ends: Ends, peer: Peer, from_lane: Vec<u8>, ahead: usize, has_error: bool) -> Self {
        let (stage, deadline) = (Stage::Draining, Instant::now() + STAGE_LIMIT);
        Self {
            ends,
            peer,
            stage,
            deadline,
            from_lane,
            ahead,
            bytes: Vec::new(),
            has_error,
            ending: Ending::Fin,
        }
    }

    /// Does what can be done without waiting. True once the socket has everything.
    pub fn advance(&mut self, fd: RawFd) -> Result<bool> {
        loop {
            let is_late = Instant::now() >= self.deadline;
            let next = match self.stage {
                Stage::Draining => self.drain(fd),
                Stage::Connecting { .. } => self.accept(fd),
                Stage::Feeding { .. } => self.feed(fd, is_late),
                Stage::Arriving if is_late || self.has_arrived(fd) => return Ok(self.finish(fd)),
                Stage::Arriving => Err(Errno::AGAIN),
            };
            match next {
                Ok(stage) => (self.stage, self.deadline) = (stage, Instant::now() + STAGE_LIMIT),
                Err(Errno::AGAIN) if !is_late => return Ok(false),
                Err(errno) => return Err(errno),
            }
        }
    }

    /// Whether the program has yet to be told of a reset.
    pub fn has_error(&self) -> bool {
        self.has_error
    }

    fn is_reset(&self) -> bool {
        matches!(self.ending, Ending::Reset | Ending::ReportedReset)
    }

    fn drain(&mut self, fd: RawFd) -> Result<Stage> {
        loop {
            let len = self.bytes.len();
            if len > MAX_BYTES || self.bytes.try_reserve(CHUNK + self.from_lane.len()).is_err() {
                return Err(Errno::NOMEM);
            }
            self.bytes.resize(len + CHUNK, 0);
            let got = tcp::receive(fd, &mut [IoSliceMut::new(&mut self.bytes[len..])], 0);
            self.bytes.truncate(len + got.unwrap_or(0));
            match got {
                Ok(0) | Err(Errno::PIPE) => break,
                Ok(_) => {}
                Err(Errno::AGAIN) => return Err(Errno::AGAIN),
                Err(_) => self.has_error = true,
            }
        }
        self.ending = self.ending_of(fd)?;
        if self.bytes.len() >= self.ahead {
            self.bytes.splice(self.ahead..self.ahead, std::mem::take(&mut self.from_lane));
        } else if !self.is_reset() {
            return Err(Errno::PROTO);
        }
        self.reconnect(fd)
    }

    /// EAGAIN while a program holds the other end, and may still read what this one writes.
    fn ending_of(&self, fd: RawFd) -> Result<Ending> {
        let events = kernel::events_now(fd, 0);
        let is_closed = events & libc::POLLHUP != 0;
        let is_orphan =
            || matches!(tcp::owner(self.ends.peer, self.ends.local), Err(Errno::AGAIN | Errno::NOENT));
        match self.peer {
            _ if self.has_error => Ok(Ending::Reset),
            Peer::OnThisHost if is_closed && events & libc::POLLERR != 0 => Ok(Ending::BrokenPipe),
            Peer::OnThisHost if is_closed => Ok(Ending::Closed),
            Peer::OnThisHost if is_orphan() => Ok(Ending::Fin),
            // A socket that is closed or reset has no peer's address, so a remote peer can never pass for a local one.
            Peer::Remote { .. } if is_closed => Ok(Ending::ReportedReset),
            Peer::Remote { has_left: true } => Ok(Ending::Closed),
            _ => Err(Errno::AGAIN),
        }
    }

    fn reconnect(&self, fd: RawFd) -> Result<Stage> {
        let mut address = if self.peer == Peer::OnThisHost { self.ends.peer } else { self.ends.local };
        address.set_port(0);
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let listener = OwnFd::open(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))?;
        net::bind(&listener, &address).and_then(|()| net::listen(&listener, 8))?;
        let is_v6 = sockaddr::name_of(fd)?.is_ipv6();
        let target = sockaddr::as_seen_by(is_v6, sockaddr::name_of(listener.as_raw_fd())?);
        tcp::reconnect(fd, target).map(|()| Stage::Connecting { listener })
    }

    fn accept(&self, fd: RawFd) -> Result<Stage> {
        let Stage::Connecting { listener } = &self.stage else { return Err(Errno::INVAL) };
        let sender = OwnFd::open(|| net::accept_with(listener, FLAGS))?;
        // Anybody could have dialled the listener.
        if sockaddr::peer_of(sender.as_raw_fd()) != sockaddr::name_of(fd).map(sockaddr::unmapped) {
            return Err(Errno::AGAIN);
        }
        // A reset discards what has not arrived. Raising the low-water mark grows the receive buffer to match.
        let low_water = kernel::get_int(fd, SOL_SOCKET, SO_RCVLOWAT)?;
        for value in [self.bytes.len() as i32, low_water] {
            kernel::set_int(fd, SOL_SOCKET, SO_RCVLOWAT, value)?;
        }
        Ok(Stage::Feeding { sender, sent: 0 })
    }

    fn feed(&mut self, fd: RawFd, is_late: bool) -> Result<Stage> {
        let is_reset = self.is_reset();
        let Stage::Feeding { sender, sent } = &mut self.stage else { return Err(Errno::INVAL) };
        while let rest @ [_, ..] = &self.bytes[*sent..] {
            match net::send(&*sender, rest, SendFlags::NOSIGNAL) {
                Ok(len) => *sent += len,
                // TCP too loses the bytes that a reset overtakes.
                Err(Errno::AGAIN) if is_reset && is_late => break,
                Err(errno) => return Err(errno),
            }
        }
        if is_reset {
            if !is_late && tcp::unread(fd)? < *sent as u64 {
                return Err(Errno::AGAIN);
            }
            net::sockopt::set_socket_linger(&*sender, Some(Duration::ZERO))?;
        }
        Ok(Stage::Arriving)
    }

    fn has_arrived(&self, fd: RawFd) -> bool {
        let awaited = match self.ending {
            Ending::Reset | Ending::ReportedReset => libc::POLLHUP,
            Ending::BrokenPipe => libc::POLLRDHUP,
            Ending::Fin | Ending::Closed => libc::POLLIN,
        };
        kernel::events_now(fd, awaited) & awaited != 0
    }

    fn finish(&self, fd: RawFd) -> bool {
        match self.ending {
            Ending::Closed => _ = tcp::shutdown(fd, false, true),
            Ending::BrokenPipe => _ = tcp::send(fd, &[IoSlice::new(&[0])], 0),
            Ending::ReportedReset => _ = kernel::get_int(fd, SOL_SOCKET, SO_ERROR),
            Ending::Fin | Ending::Reset => {}
        }
        true
    }
}
