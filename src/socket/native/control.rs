//! `shutdown`, names, options and ioctls on a native socket. The kernel's socket checks and stores most options, and
//! the library answers those that only the connection can.

use std::mem::offset_of;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;

use libc::{IPPROTO_TCP, SOL_SOCKET, tcp_info};

use super::socket::{Mode, Socket};
use crate::fd::table;
use crate::proto::route::Route;
use crate::rdma;
use crate::runtime::notify::READABLE;
use crate::runtime::{Outcome, Stop, guard, progress};
use crate::socket::plan::Policy;
use crate::socket::sockopt::{SOL_RDMA, copy_out, get_rdma};
use crate::sys::sockaddr::{self, Family};
use crate::sys::{Errno, Result, kernel, tcp};

/// A connection has a buffer of this size in each direction, however little it may grow.
const FIRST_BUFFER: usize = 8 << 10;

pub fn shutdown(fd: RawFd, read: bool, write: bool) -> Outcome<()> {
    guard::run(|| {
        let socket = table::find::<Socket>(fd)?;
        let mut control = socket.control.lock();
        match (socket.mode(), socket.stream.get()) {
            (_, Some(stream)) => {
                progress::drive();
                stream.here()?.shutdown(read, write)?;
            }
            (Mode::Connecting, _) => {
                socket.end_attempt(&mut control);
                socket.fail(Errno::CONNRESET);
            }
            (mode @ (Mode::ListeningOnRdma | Mode::ListeningOnBoth), _) => {
                if mode == Mode::ListeningOnBoth {
                    tcp::shutdown(fd, read, true)?;
                }
                if read {
                    socket.stop_listening();
                    socket.set_mode(Mode::Fresh);
                }
            }
            _ => return Err(Stop::Pass),
        }
        Ok(())
    })
}

impl Socket {
    pub fn local_name(&self, fd: RawFd) -> Outcome<SocketAddr> {
        let mut control = self.control.lock();
        let address = if let Some(stream) = self.stream.get() {
            stream.transport.description().local
        } else if let Some(attempt) = &mut control.attempt {
            attempt.is_named = true;
            sockaddr::source_for(attempt.local, sockaddr::unmapped(attempt.peer))
        } else if let Some(listener) = self.listener() {
            listener.port.local.address
        } else if control.reservation.is_some() || self.family == Family::Ib {
            self.bound_address(fd, &control)?
        } else {
            return Err(Stop::Pass);
        };
        Ok(sockaddr::as_seen_by(self.is_v6(), address))
    }

    /// Without a connection the call is left to the kernel's socket, which gives the right error.
    pub fn peer_name(&self) -> Outcome<SocketAddr> {
        let stream = self.stream.get().ok_or(Stop::Pass)?;
        if stream.is_here() && stream.is_over(&stream.transport.status()) {
            return Err(Errno::NOTCONN.into());
        }
        Ok(sockaddr::as_seen_by(self.is_v6(), stream.transport.description().peer))
    }

    pub fn set_option(&self, fd: RawFd, level: i32, name: i32, value: &[u8]) -> Outcome<()> {
        let control = self.control.lock();
        let mode = self.mode();
        let has_port = mode != Mode::Fresh || control.reservation.is_some() || self.family == Family::Ib;
        let mut options = self.options.lock();
        let keepalive = options.keepalive;
        match (level, mode) {
            (SOL_RDMA, Mode::Fresh | Mode::ListeningOnRdma | Mode::ListeningOnBoth) => {
                options.set_rdma(name, value, has_port)?;
            }
            (SOL_RDMA, _) => return Err(Errno::INVAL.into()),
            (_, Mode::Tcp) => return Err(Stop::Pass),
            _ => {
                kernel::set_option(fd, level, name, value)?;
                options.note(fd, level, name, value)?;
            }
        }
        if (level, name) == (libc::SOL_SOCKET, libc::SO_RCVLOWAT) {
            self.low_water.store(options.low_water, Relaxed);
            self.file.source.notify(READABLE);
        }
        if let Some(listener) = self.listener() {
            listener.port.adjust(None, options.tuning);
        }
        if let Some(stream) = self.usable_stream() {
            stream.transport.set_urgent_inline(options.is_urgent_inline);
            if options.keepalive != keepalive {
                stream.transport.set_keepalive(options.keepalive);
            }
        }
        Ok(())
    }

    /// Returns the length of the value.
    pub fn get_option(&self, fd: RawFd, level: i32, name: i32, into: &mut [u8]) -> Outcome<usize> {
        let mode = self.mode();
        let description = self.stream.get().map(|stream| stream.transport.description());
        let mtu = description.and_then(|description| description.route.0.first()?.mtu_bytes());
        let value = match (level, name, mode) {
            (SOL_RDMA, ..) => {
                let options = self.options.lock();
                let (tuning, route) = match description {
                    Some(description) => (&description.tuning, &description.route),
                    None => (&options.tuning, &options.route),
                };
                let route = if mode == Mode::Tcp { &Route::default() } else { route };
                return Ok(get_rdma(name, tuning, route, into)?);
            }
            (SOL_SOCKET, libc::SO_SNDBUF | libc::SO_RCVBUF, _)
                if mode == Mode::Connected || self.policy != Policy::Fallback && mode != Mode::Tcp =>
            {
                let sizes =
                    description.map_or_else(|| self.options.lock().tuning.sizes, |about| about.tuning.sizes);
                let most = if name == libc::SO_SNDBUF { sizes.send_ring() } else { sizes.receive_buffer };
                most.min(rdma::growth_limit()).max(FIRST_BUFFER) as i32
            }
            (_, _, Mode::Fresh | Mode::Tcp) => return Err(Stop::Pass),
            (SOL_SOCKET, libc::SO_ERROR, _) => self.take_error().map_or(0, Errno::raw_os_error),
            (SOL_SOCKET, libc::SO_ACCEPTCONN, Mode::ListeningOnRdma) => 1,
            (IPPROTO_TCP, libc::TCP_MAXSEG, _) => mtu.ok_or(Stop::Pass)? as i32,
            (IPPROTO_TCP, libc::TCP_INFO, _) => {
                let len = kernel::get_option(fd, level, name, into)?;
                self.amend_tcp_info(&mut into[..len], mtu.unwrap_or(1024));
                return Ok(len);
            }
            _ => return Err(Stop::Pass),
        };
        Ok(copy_out(&value.to_ne_bytes(), into))
    }

    /// Writes what the library knows over the `tcp_info` of the kernel's unconnected socket.
    fn amend_tcp_info(&self, info: &mut [u8], mtu: u32) {
        const SYN_SENT: u8 = 2;
        const LISTEN: u8 = 10;
        let mut put = |offset: usize, value: &[u8]| {
            copy_out(value, info.get_mut(offset..).unwrap_or_default());
        };
        match (self.mode(), self.usable_stream()) {
            (Mode::Connecting, _) => put(0, &[SYN_SENT]),
            (Mode::ListeningOnRdma, _) => put(0, &[LISTEN]),
            (_, Some(stream)) => {
                let status = stream.transport.status();
                put(0, &[stream.tcp_state(&status)]);
                put(offset_of!(tcp_info, tcpi_snd_mss), &mtu.to_ne_bytes());
                put(offset_of!(tcp_info, tcpi_rcv_mss), &mtu.to_ne_bytes());
                put(offset_of!(tcp_info, tcpi_pmtu), &mtu.to_ne_bytes());
                put(offset_of!(tcp_info, tcpi_advmss), &mtu.to_ne_bytes());
                let window = (status.room as u32).div_ceil(mtu).max(1);
                put(offset_of!(tcp_info, tcpi_snd_cwnd), &window.to_ne_bytes());
            }
            _ => {}
        }
    }

    /// Counts the unread bytes if `incoming`, and otherwise the unsent ones.
    pub fn queued(&self, incoming: bool) -> Outcome<usize> {
        if self.mode() == Mode::ListeningOnRdma {
            return Err(Errno::INVAL.into());
        }
        let stream = self.stream.get().ok_or(Stop::Pass)?.here()?;
        progress::flush();
        progress::drive();
        let status = stream.transport.status();
        Ok(if incoming { status.unread } else { status.unsent })
    }

    /// Whether the next byte is the urgent one.
    pub fn is_at_mark(&self) -> Outcome<bool> {
        progress::drive();
        let status = self.stream.get().ok_or(Stop::Pass)?.here()?.transport.status();
        Ok(status.mark.is_some_and(|mark| mark.ahead == 0))
    }

    /// Makes a call that may change O_NONBLOCK, and notes the new flag.
    pub fn change_flags(&self, fd: RawFd, call: impl FnOnce() -> Result<i32>) -> Result<i32> {
        // A fallback to TCP sets the flag for a moment, while it holds this lock.
        let _control = self.control.lock();
        let result = call()?;
        self.is_nonblocking.store(kernel::is_nonblocking(fd)?, Relaxed);
        Ok(result)
    }
}
