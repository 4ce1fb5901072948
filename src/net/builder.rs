//! What must be set before a socket connects or listens.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET};

use super::outcome::or_kernel;
use super::socket::{Socket, each_address};
use crate::config::Transport;
use crate::fd::table::{self, Kind};
use crate::proto::route::Route;
use crate::socket::connect;
use crate::socket::sockopt::{RDMA_INLINE, RDMA_IOMAPSIZE, RDMA_ROUTE, RDMA_RQSIZE, RDMA_SQSIZE, SOL_RDMA};

/// The options of the streams and listeners that are made with it. An accepted stream has its listener's.
///
/// ```
/// use std::time::Duration;
/// use rsock::net::Builder;
///
/// let listener = Builder::new().backlog(16).recv_buffer_size(1 << 20).listen("127.0.0.1:0")?;
/// let stream = Builder::new()
///     .source("127.0.0.2:0".parse()?)
///     .keepalive(Duration::from_secs(30))
///     .connect_timeout(&listener.local_addr()?, Duration::from_secs(5))?;
/// assert_eq!(listener.accept()?.1, stream.local_addr()?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    transport: Option<Transport>,
    source: Option<SocketAddr>,
    backlog: Option<u32>,
    type_of_service: Option<u8>,
    /// The level, name and value of each option, in the order in which they were given.
    options: Vec<(i32, i32, Vec<u8>)>,
}

impl Builder {
    /// Starts from the settings, and the kernel's defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses this transport, whatever the settings say. `Rsocket` and `Sdp` then never fall back to TCP.
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport: Some(transport), ..self }
    }

    /// Connects from this address. Its port may be 0.
    pub fn source(self, address: SocketAddr) -> Self {
        Self { source: Some(address), ..self }
    }

    /// Lets this many connections wait to be accepted. The default is 1,024.
    pub fn backlog(self, backlog: u32) -> Self {
        Self { backlog: Some(backlog), ..self }
    }

    /// Sets `IP_TOS` or `IPV6_TCLASS`, which also chooses the traffic class of an RDMA path.
    pub fn tos(self, type_of_service: u8) -> Self {
        Self { type_of_service: Some(type_of_service), ..self }
    }

    fn with(mut self, level: i32, name: i32, value: impl Into<u64>) -> Self {
        self.options.push((level, name, (value.into().min(i32::MAX as u64) as i32).to_ne_bytes().into()));
        self
    }

    /// Sets `SO_SNDBUF`.
    pub fn send_buffer_size(self, bytes: u32) -> Self {
        self.with(SOL_SOCKET, libc::SO_SNDBUF, bytes)
    }

    /// Sets `SO_RCVBUF`.
    pub fn recv_buffer_size(self, bytes: u32) -> Self {
        self.with(SOL_SOCKET, libc::SO_RCVBUF, bytes)
    }

    /// Probes the peer once the connection has been idle for this long, in whole seconds.
    pub fn keepalive(self, idle: Duration) -> Self {
        self.with(IPPROTO_TCP, libc::TCP_KEEPIDLE, idle.as_secs().max(1)).with(
            SOL_SOCKET,
            libc::SO_KEEPALIVE,
            true,
        )
    }

    /// Sets `TCP_NODELAY`.
    pub fn nodelay(self, nodelay: bool) -> Self {
        self.with(IPPROTO_TCP, libc::TCP_NODELAY, nodelay)
    }

    /// Sets `SO_REUSEADDR`, which a listener has by default.
    pub fn reuseaddr(self, reuse: bool) -> Self {
        self.with(SOL_SOCKET, libc::SO_REUSEADDR, reuse)
    }

    /// Sets `SO_REUSEPORT`.
    pub fn reuseport(self, reuse: bool) -> Self {
        self.with(SOL_SOCKET, libc::SO_REUSEPORT, reuse)
    }

    /// Sets `IPV6_V6ONLY`.
    pub fn only_v6(self, only: bool) -> Self {
        self.with(IPPROTO_IPV6, libc::IPV6_V6ONLY, only)
    }

    /// Sets `SO_BINDTODEVICE`.
    pub fn bind_device(mut self, interface: &str) -> Self {
        self.options.push((SOL_SOCKET, libc::SO_BINDTODEVICE, interface.into()));
        self
    }

    /// Sets `RDMA_SQSIZE`, the most work requests that a native connection has in flight. A lane sizes its own queues.
    pub fn send_queue(self, size: u16) -> Self {
        self.with(SOL_RDMA, RDMA_SQSIZE, size)
    }

    /// Sets `RDMA_RQSIZE`, the credits that a native connection grants its peer.
    pub fn receive_queue(self, size: u16) -> Self {
        self.with(SOL_RDMA, RDMA_RQSIZE, size)
    }

    /// Sets `RDMA_INLINE`, the largest write that a native connection sends inside its work request.
    pub fn inline(self, bytes: u16) -> Self {
        self.with(SOL_RDMA, RDMA_INLINE, bytes)
    }

    /// Sets `RDMA_IOMAPSIZE`, the number of regions that the peer may map for this end to write.
    pub fn iomap_size(self, regions: u16) -> Self {
        self.with(SOL_RDMA, RDMA_IOMAPSIZE, regions)
    }

    /// Sets `RDMA_ROUTE`, the path that a native connection takes without asking the subnet administrator. With any other
    /// transport, connecting then fails with `InvalidInput`.
    pub fn route(mut self, route: &Route) -> Self {
        self.options.push((SOL_RDMA, RDMA_ROUTE, route.as_bytes().into()));
        self
    }

    fn open(&self, address: SocketAddr, is_listener: bool) -> io::Result<Socket> {
        let socket = Socket::open(address, self.transport)?;
        if is_listener {
            socket.set_int(SOL_SOCKET, libc::SO_REUSEADDR, 1)?;
        }
        if let Some(value) = self.type_of_service {
            let (level, name) = if address.is_ipv6() {
                (IPPROTO_IPV6, libc::IPV6_TCLASS)
            } else {
                (IPPROTO_IP, libc::IP_TOS)
            };
            socket.set_int(level, name, value.into())?;
        }
        for (level, name, value) in &self.options {
            if *level != SOL_RDMA || table::kind(socket.fd) == Kind::Native {
                socket.set(*level, *name, value)?;
            } else if *name == RDMA_ROUTE {
                return Err(io::Error::new(
                    ErrorKind::InvalidInput,
                    "a route needs the transport rsocket or sdp",
                ));
            }
        }
        Ok(socket)
    }

    pub(super) fn dial(&self, address: SocketAddr, is_nonblocking: bool) -> io::Result<Socket> {
        let socket = self.open(address, false)?;
        self.source.map(|source| socket.bind(source)).transpose()?;
        if is_nonblocking {
            socket.set_nonblocking(true)?;
        }
        socket.connect(address)?;
        Ok(socket)
    }

    pub(super) fn dial_within(&self, address: SocketAddr, timeout: Duration) -> io::Result<Socket> {
        if timeout.is_zero() {
            return Err(io::Error::new(ErrorKind::InvalidInput, "cannot set a 0 duration timeout"));
        }
        let (start, socket) = (Instant::now(), self.dial(address, true)?);
        loop {
            match socket.finish_connect(timeout.saturating_sub(start.elapsed())) {
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                Err(_) if start.elapsed() >= timeout => {
                    return Err(io::Error::new(ErrorKind::TimedOut, "connection timed out"));
                }
                Err(_) => {}
                Ok(()) => return socket.set_nonblocking(false).map(|()| socket),
            }
        }
    }

    pub(super) fn listening(&self, address: impl ToSocketAddrs) -> io::Result<Socket> {
        let backlog = self.backlog.unwrap_or(1024).min(i32::MAX as u32) as i32;
        each_address(address, |address| {
            let socket = self.open(address, true)?;
            socket.bind(address)?;
            or_kernel(connect::listen(socket.fd, backlog), || rustix::net::listen(socket.borrow(), backlog))?;
            Ok(socket)
        })
    }
}
