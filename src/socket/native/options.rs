//! The options of a native socket that bear on its connection. The kernel's socket checks and stores them first.

use std::os::fd::RawFd;
use std::time::Duration;

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET};

use crate::config::Sizes;
use crate::proto::route::Route;
use crate::rdma::{Protocol, Tuning};
use crate::socket::sockopt::{
    RDMA_ROUTE, RSOCK_PROTOCOL, is_negative_time, parse_int, set_size, timeout, timeout_name,
};
use crate::sys::{Errno, Result, kernel};

/// SO_RCVLOWAT is cut to this, which is how much the peer can always deliver to a program that is not reading.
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
pub struct Options {
    pub tuning: Tuning,
    /// The route that RDMA_ROUTE gave, until a connect has used it.
    pub route: Route,
    pub receive_timeout: Option<Duration>,
    pub send_timeout: Option<Duration>,
    pub keepalive: Option<Duration>,
    pub low_water: usize,
    pub aborts_on_close: bool,
    pub is_urgent_inline: bool,
    pub type_of_service: u8,
    pub is_bound_to_interface: bool,
    /// The level, name and value of each option in [`INHERITED`] that the program has set.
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
    pub fn note(&mut self, fd: RawFd, level: i32, name: i32, value: &[u8]) -> Result<()> {
        let read = |level, name| kernel::get_int(fd, level, name);
        // Buffer sizes are doubled, as the kernel does. They are not read back, since its limits are for other memory.
        let buffer_size = || parse_int(value).map(|size| (size as u32 as usize * 2).min(Sizes::MAX_BUFFER));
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
                self.aborts_on_close = parse_int(value)? != 0 && parse_int(&value[4..])? == 0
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

    /// Sets an option at the level SOL_RDMA. The protocol decides the port space, so it is fixed once the socket
    /// `has_port`.
    pub fn set_rdma(&mut self, name: i32, value: &[u8], has_port: bool) -> Result<()> {
        match name {
            RDMA_ROUTE => self.route = Route::parse(value).map_err(|_| Errno::INVAL)?,
            RSOCK_PROTOCOL => {
                let protocol =
                    [Protocol::Rsocket, Protocol::Sdp].get(parse_int(value)? as usize).filter(|_| !has_port);
                self.tuning.protocol = *protocol.ok_or(Errno::INVAL)?;
            }
            _ => set_size(&mut self.tuning.sizes, name, value)?,
        }
        Ok(())
    }
}
