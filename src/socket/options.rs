//! Socket options and ioctls. The kernel's socket checks and stores most options; we note the few that
//! bear on a connection, and answer those that only the connection can.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET};

use super::plan::Plan;
use super::stream::Stream;
use super::table::{self, Kind};
use super::{Mode, Socket, anchored, datagram};
use crate::config::Sizes;
use crate::proto::route::Route;
use crate::proto::rsocket::round_iomap_size;
use crate::rdma::{Protocol, Tuning};
use crate::runtime::notify::READABLE;
use crate::runtime::{Outcome, Stop, guard, progress};
use crate::sys::sockaddr::Family;
use crate::sys::{Errno, Result, by_number, kernel};

pub const SOL_RDMA: i32 = 0x10000;
const RDMA_SQSIZE: i32 = 0;
const RDMA_RQSIZE: i32 = 1;
const RDMA_INLINE: i32 = 2;
const RDMA_IOMAPSIZE: i32 = 3;
pub const RDMA_ROUTE: i32 = 4;
/// Ours: 0 for rsocket's protocol, and 1 for SDP.
pub const RSOCK_PROTOCOL: i32 = 0x100;
/// The peer can always get this much to a program that is not reading, so SO_RCVLOWAT is cut to it.
const MAX_LOW_WATER: usize = 8 << 10;

/// The options that an accepted socket gets from its listener.
const INHERITED: &[(i32, &[i32])] = &[
    (
        SOL_SOCKET,
        &[
            libc::SO_KEEPALIVE,
            libc::SO_LINGER,
            libc::SO_RCVBUF,
            libc::SO_SNDBUF,
            libc::SO_RCVTIMEO,
            libc::SO_SNDTIMEO,
            libc::SO_RCVLOWAT,
            libc::SO_OOBINLINE,
            libc::SO_REUSEADDR,
            libc::SO_REUSEPORT,
        ],
    ),
    (
        IPPROTO_TCP,
        &[
            libc::TCP_NODELAY,
            libc::TCP_CORK,
            libc::TCP_KEEPIDLE,
            libc::TCP_KEEPINTVL,
            libc::TCP_KEEPCNT,
            libc::TCP_CONGESTION,
            libc::TCP_USER_TIMEOUT,
        ],
    ),
    (IPPROTO_IP, &[libc::IP_TOS]),
    (IPPROTO_IPV6, &[libc::IPV6_TCLASS, libc::IPV6_V6ONLY]),
];

#[derive(Clone)]
pub(super) struct Options {
    pub tuning: Tuning,
    /// From RDMA_ROUTE, until a connect has used it.
    pub route: Route,
    pub receive_timeout: Option<Duration>,
    pub send_timeout: Option<Duration>,
    pub keepalive: Option<Duration>,
    pub low_water: usize,
    pub aborts_on_close: bool,
    pub is_urgent_inline: bool,
    pub type_of_service: u8,
    pub is_bound_to_interface: bool,
    /// What the program has set of [`INHERITED`].
    to_inherit: Vec<(i32, i32, Vec<u8>)>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            tuning: Tuning::from_settings(),
            route: Route::default(),
            receive_timeout: None,
            send_timeout: None,
            keepalive: None,
            low_water: 1,
            aborts_on_close: false,
            is_urgent_inline: false,
            type_of_service: 0,
            is_bound_to_interface: false,
            to_inherit: Vec::new(),
        }
    }
}

impl Options {
    /// Gives a listener's options to the socket `fd` that it has accepted.
    pub fn inherit(&self, fd: RawFd) -> Self {
        for (level, name, value) in &self.to_inherit {
            let _ = kernel::set_option(fd, *level, *name, value);
        }
        Self { route: Route::default(), to_inherit: Vec::new(), ..*self }
    }

    /// Notes an option that the kernel has accepted, as the kernel understood it.
    fn note(&mut self, fd: RawFd, level: i32, name: i32, value: &[u8]) -> Result<()> {
        let read = |level, name| kernel::get_int(fd, level, name);
        // The kernel doubles these too, but its own limits are about other memory.
        let buffer_size = || int(value).map(|size| (size as u32 as usize * 2).min(Sizes::MAX_BUFFER));
        let name = timeout_name(level, name).unwrap_or(name);
        let time = || if is_negative_time(value) { Ok(Some(Duration::ZERO)) } else { timeout(fd, name) };
        match (level, name) {
            (SOL_SOCKET, libc::SO_RCVTIMEO) => self.receive_timeout = time()?,
            (SOL_SOCKET, libc::SO_SNDTIMEO) => self.send_timeout = time()?,
            (SOL_SOCKET, libc::SO_RCVLOWAT) => {
                self.low_water = (read(level, name)? as usize).clamp(1, MAX_LOW_WATER)
            }
            (SOL_SOCKET, libc::SO_SNDBUF) => self.tuning.sizes.send_buffer = buffer_size()?,
            (SOL_SOCKET, libc::SO_RCVBUF) => self.tuning.sizes.receive_buffer = buffer_size()?,
            (SOL_SOCKET, libc::SO_OOBINLINE) => self.is_urgent_inline = read(level, name)? != 0,
            (SOL_SOCKET, libc::SO_LINGER) => {
                self.aborts_on_close = int(value)? != 0 && int(&value[4..])? == 0
            }
            (SOL_SOCKET, libc::SO_BINDTODEVICE | libc::SO_BINDTOIFINDEX) => {
                self.is_bound_to_interface =
                    kernel::get_option(fd, level, libc::SO_BINDTODEVICE, &mut [0; 16])? > 0;
            }
            (SOL_SOCKET, libc::SO_KEEPALIVE) | (IPPROTO_TCP, libc::TCP_KEEPIDLE) => {
                let idle = Duration::from_secs(read(IPPROTO_TCP, libc::TCP_KEEPIDLE)?.max(1) as u64);
                self.keepalive = (read(SOL_SOCKET, libc::SO_KEEPALIVE)? != 0).then_some(idle);
            }
            (IPPROTO_IP, libc::IP_TOS) | (IPPROTO_IPV6, libc::IPV6_TCLASS) => {
                self.type_of_service = read(level, name)? as u8
            }
            _ => {}
        }
        if INHERITED.iter().any(|(known, names)| *known == level && names.contains(&name)) {
            self.to_inherit.retain(|set| (set.0, set.1) != (level, name));
            self.to_inherit.push((level, name, value[..value.len().min(32)].to_vec()));
        }
        Ok(())
    }

    /// The protocol decides the port space, so it cannot change once the socket `has_port`.
    fn set_rdma(&mut self, name: i32, value: &[u8], has_port: bool) -> Result<()> {
        match name {
            RDMA_ROUTE => self.route = Route::parse(value).map_err(|_| Errno::INVAL)?,
            RSOCK_PROTOCOL => {
                let protocol =
                    [Protocol::Rsocket, Protocol::Sdp].get(int(value)? as usize).filter(|_| !has_port);
                self.tuning.protocol = *protocol.ok_or(Errno::INVAL)?;
            }
            _ => set_size(&mut self.tuning.sizes, name, value)?,
        }
        Ok(())
    }
}

fn set_size(sizes: &mut Sizes, name: i32, value: &[u8]) -> Result<()> {
    let size = || int(value).map(|size| (size as u32).min(Sizes::MAX_QUEUE) as u16);
    match name {
        RDMA_SQSIZE => sizes.send_queue = size()?,
        RDMA_RQSIZE => sizes.receive_queue = size()?,
        RDMA_INLINE => sizes.inline = size()?,
        RDMA_IOMAPSIZE => sizes.iomap_size = round_iomap_size(size()?),
        _ => return Err(Errno::NOPROTOOPT),
    }
    Ok(())
}

fn int(value: &[u8]) -> Result<i32> {
    value.first_chunk().map(|bytes| i32::from_ne_bytes(*bytes)).ok_or(Errno::INVAL)
}

/// SO_RCVTIMEO or SO_SNDTIMEO, if the option is one of those by either of its numbers.
pub fn timeout_name(level: i32, name: i32) -> Option<i32> {
    const SO_RCVTIMEO_NEW: i32 = 66;
    const SO_SNDTIMEO_NEW: i32 = 67;
    match (level, name) {
        (SOL_SOCKET, libc::SO_RCVTIMEO | SO_RCVTIMEO_NEW) => Some(libc::SO_RCVTIMEO),
        (SOL_SOCKET, libc::SO_SNDTIMEO | SO_SNDTIMEO_NEW) => Some(libc::SO_SNDTIMEO),
        _ => None,
    }
}

/// Whether a `timeval` is valid and has negative seconds, which tell the kernel not to wait at all.
pub fn is_negative_time(value: &[u8]) -> bool {
    let [seconds, microseconds, ..] = value.as_chunks().0 else { return false };
    i64::from_ne_bytes(*seconds) < 0 && u64::from_ne_bytes(*microseconds) < 1_000_000
}

pub fn timeout(fd: RawFd, name: i32) -> Result<Option<Duration>> {
    use rustix::net::sockopt::Timeout;
    by_number::timeout(fd, if name == libc::SO_RCVTIMEO { Timeout::Recv } else { Timeout::Send })
}

/// Like the kernel, cuts the value to fit.
pub fn give(value: &[u8], into: &mut [u8]) -> usize {
    let len = value.len().min(into.len());
    into[..len].copy_from_slice(&value[..len]);
    len
}

fn get_rdma(name: i32, tuning: &Tuning, route: &Route, into: &mut [u8]) -> Result<usize> {
    let size = match name {
        RDMA_SQSIZE => tuning.sizes.send_queue,
        RDMA_RQSIZE => tuning.sizes.receive_queue,
        RDMA_INLINE => tuning.sizes.inline,
        RDMA_IOMAPSIZE => tuning.sizes.iomap_size,
        RSOCK_PROTOCOL => (tuning.protocol == Protocol::Sdp).into(),
        RDMA_ROUTE => return Ok(give(route.fit(into.len()).ok_or(Errno::INVAL)?, into)),
        _ => return Err(Errno::NOPROTOOPT),
    };
    Ok(give(&i32::from(size).to_ne_bytes(), into))
}

pub fn set(fd: RawFd, level: i32, name: i32, value: &[u8]) -> Outcome<()> {
    match table::kind(fd) {
        Kind::Native => {}
        Kind::Datagram if level == SOL_RDMA => {
            return datagram::with_sizes(fd, |sizes| set_size(sizes, name, value));
        }
        _ => return anchored::set_option(fd, level, name, value),
    }
    guard::run(|| {
        let socket = table::socket(fd)?;
        let control = socket.control.lock();
        let mode = socket.mode();
        let has_port = mode != Mode::Fresh || control.reservation.is_some() || socket.family == Family::Ib;
        let mut options = socket.options.lock();
        let keepalive = options.keepalive;
        match (level, mode) {
            (SOL_RDMA, Mode::Fresh | Mode::ListeningOnRdma | Mode::ListeningOnBoth) => {
                options.set_rdma(name, value, has_port)?
            }
            (SOL_RDMA, _) => return Err(Errno::INVAL.into()),
            (_, Mode::Tcp) => return Err(Stop::Pass),
            _ => kernel::set_option(fd, level, name, value)
                .and_then(|()| options.note(fd, level, name, value))?,
        }
        if socket.low_water.swap(options.low_water, Relaxed) > options.low_water {
            socket.file.source.notify(READABLE);
        }
        if let Some(listener) = socket.listener() {
            listener.adjust(None, options.tuning);
        }
        if let Some(stream) = socket.stream.get().filter(|stream| stream.transport.is_here()) {
            stream.transport.set_urgent_inline(options.is_urgent_inline);
            if options.keepalive != keepalive {
                stream.transport.set_keepalive(options.keepalive);
            }
        }
        Ok(())
    })
}

/// Returns the length of the value.
pub fn get(fd: RawFd, level: i32, name: i32, into: &mut [u8]) -> Outcome<usize> {
    if table::kind(fd) == Kind::Datagram {
        let tuning = |sizes: &Sizes| Tuning { protocol: Protocol::Rsocket, sizes: *sizes };
        return match (level, name) {
            (SOL_RDMA, _) => {
                datagram::with_sizes(fd, |sizes| get_rdma(name, &tuning(sizes), &Route::default(), into))
            }
            (SOL_SOCKET, libc::SO_ERROR) => {
                Ok(give(&datagram::take_error(fd)?.raw_os_error().to_ne_bytes(), into))
            }
            _ => Err(Stop::Pass),
        };
    }
    let is_anchored = !matches!(table::kind(fd), Kind::Foreign | Kind::Native);
    if is_anchored && level != SOL_RDMA {
        return anchored::get_option(fd, level, name, into);
    }
    let route = if is_anchored && name == RDMA_ROUTE { anchored::route(fd)? } else { Route::default() };
    let is_preloaded = level == SOL_RDMA && (is_anchored || Plan::get().is_active());
    guard::run(|| match table::socket(fd) {
        Ok(socket) => socket.get_option(fd, level, name, into),
        Err(_) if is_preloaded && kernel::get_int(fd, SOL_SOCKET, libc::SO_PROTOCOL) == Ok(IPPROTO_TCP) => {
            Ok(get_rdma(name, &Tuning::DEFAULT, &route, into)?)
        }
        Err(stop) => Err(stop),
    })
}

impl Socket {
    fn get_option(&self, fd: RawFd, level: i32, name: i32, into: &mut [u8]) -> Outcome<usize> {
        let (mode, stream) = (self.mode(), self.stream.get());
        let description = stream.map(|stream| stream.transport.description());
        let mtu = description.and_then(|description| description.route.0.first()?.mtu_bytes());
        let value = match (level, name, mode) {
            (SOL_RDMA, ..) => {
                let options = self.options.lock();
                let (tuning, route) =
                    description.map_or((&options.tuning, &options.route), |d| (&d.tuning, &d.route));
                let route = if mode == Mode::Tcp { &Route::default() } else { route };
                return Ok(get_rdma(name, tuning, route, into)?);
            }
            (_, _, Mode::Fresh | Mode::Tcp) => return Err(Stop::Pass),
            (SOL_SOCKET, libc::SO_ERROR, _) => self.take_error().map_or(0, Errno::raw_os_error),
            (SOL_SOCKET, libc::SO_ACCEPTCONN, Mode::ListeningOnRdma) => 1,
            (IPPROTO_TCP, libc::TCP_MAXSEG, _) => mtu.ok_or(Stop::Pass)? as i32,
            (IPPROTO_TCP, libc::TCP_INFO, _) => {
                let len = kernel::get_option(fd, level, name, into)?;
                self.amend_tcp_info(&mut into[..len], mtu);
                return Ok(len);
            }
            _ => return Err(Stop::Pass),
        };
        Ok(give(&value.to_ne_bytes(), into))
    }

    pub(super) fn take_error(&self) -> Option<Errno> {
        let Some(stream) = self.stream.get() else { return self.take_connect_error() };
        progress::drive();
        stream.here().map_or_else(Some, |stream| stream.take_error(&stream.transport.status()))
    }

    /// Writes what is known over the `tcp_info` of the kernel's unconnected socket.
    fn amend_tcp_info(&self, info: &mut [u8], mtu: Option<u32>) {
        const SYN_SENT: u8 = 2;
        const LISTEN: u8 = 10;
        let mut put = |offset: usize, value: &[u8]| give(value, info.get_mut(offset..).unwrap_or_default());
        match (self.mode(), self.stream.get().filter(|stream| stream.transport.is_here())) {
            (Mode::Connecting, _) => _ = put(0, &[SYN_SENT]),
            (Mode::ListeningOnRdma, _) => _ = put(0, &[LISTEN]),
            (_, Some(stream)) => {
                use std::mem::offset_of;
                let (status, mtu) = (stream.transport.status(), mtu.unwrap_or(1024));
                put(0, &[stream.tcp_state(&status)]);
                put(offset_of!(libc::tcp_info, tcpi_snd_mss), &mtu.to_ne_bytes());
                put(offset_of!(libc::tcp_info, tcpi_rcv_mss), &mtu.to_ne_bytes());
                put(offset_of!(libc::tcp_info, tcpi_pmtu), &mtu.to_ne_bytes());
                put(offset_of!(libc::tcp_info, tcpi_advmss), &mtu.to_ne_bytes());
                let window = (status.room as u32).div_ceil(mtu).max(1);
                put(offset_of!(libc::tcp_info, tcpi_snd_cwnd), &window.to_ne_bytes());
            }
            _ => {}
        }
    }
}

/// FIONREAD when `incoming`, else SIOCOUTQ.
pub fn queued(fd: RawFd, incoming: bool) -> Outcome<usize> {
    if table::kind(fd) == Kind::Datagram && incoming {
        return datagram::next_len(fd);
    } else if table::kind(fd) != Kind::Native {
        // What is on a lane has reached the peer.
        return if incoming { anchored::unread(fd) } else { Err(Stop::Pass) };
    }
    guard::run(|| {
        let socket = table::socket(fd)?;
        if socket.mode() == Mode::ListeningOnRdma {
            return Err(Errno::INVAL.into());
        }
        let stream: &Stream = socket.stream.get().ok_or(Stop::Pass)?.here()?;
        progress::flush();
        progress::drive();
        let status = stream.transport.status();
        Ok(if incoming { status.unread } else { status.unsent })
    })
}

/// SIOCATMARK.
pub fn is_at_mark(fd: RawFd) -> Outcome<bool> {
    guard::run(|| {
        progress::drive();
        let status = table::socket(fd)?.stream.get().ok_or(Stop::Pass)?.here()?.transport.status();
        Ok(status.mark.is_some_and(|mark| mark.ahead == 0))
    })
}

/// Makes a call that may change O_NONBLOCK, and notes the result.
pub fn change_flags(fd: RawFd, call: impl FnOnce() -> Result<i32>) -> Outcome<i32> {
    if table::kind(fd) != Kind::Native {
        return anchored::with_new_flags(fd, call);
    }
    guard::run(|| {
        let socket = table::socket(fd)?;
        // A fall-back to TCP sets the flag for a moment.
        let _control = socket.control.lock();
        let result = call()?;
        socket.is_nonblocking.store(kernel::is_nonblocking(fd)?, Relaxed);
        Ok(result)
    })
}
