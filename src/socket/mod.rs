//! Linux socket semantics on top of a transport.
//!
//! Every descriptor here is a real kernel socket or epoll set, which holds the flags and options. Each
//! operation takes a descriptor number and gives a result, an errno, or [`Stop::Pass`] when the call is
//! the kernel's.
//!
//! Locks are taken in this order: a socket's `control`, an epoll set's `items`, one item, and then the
//! transport's.

pub mod anchored;
pub mod batch;
pub mod connect;
pub mod datagram;
pub mod descriptor;
pub mod epoll;
pub mod file_source;
pub mod fork_scheme;
mod handle;
pub mod io;
pub mod lifecycle;
pub mod limits;
pub mod listen;
pub mod options;
pub mod placement;
pub mod plan;
pub mod poll;
mod report;
mod stream;
pub mod table;

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicUsize};
use std::sync::{Arc, OnceLock};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::config::Transport;
use crate::rdma::{self, Listener, Reservation};
use crate::runtime::notify::{ANY, ERROR, Events, READABLE, Source};
use crate::runtime::{Outcome, Stop, guard};
use crate::status::Reason;
use crate::status::board::Card;
use crate::sys::sockaddr::Family;
use crate::sys::{Errno, Lock, Result, process};
use connect::Attempt;
use options::Options;
use stream::Stream;
use table::{Backing, Entry, File};

/// What a socket may become.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    /// From `rsocket()`: RDMA only, and its port is not a TCP port.
    Api,
    /// From `socket()`: RDMA only.
    Strict,
    /// From `socket()`: RDMA, or TCP where that cannot be had.
    Fallback,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
enum Mode {
    /// Neither connected nor listening, as far as we know.
    Fresh,
    /// On kernel TCP for good.
    Tcp,
    Connecting,
    /// A connect failed, and no `connect` call has yet said so.
    Failed,
    Connected,
    ListeningOnRdma,
    ListeningOnBoth,
}

pub struct Socket {
    file: File,
    family: Family,
    policy: Policy,
    mode: AtomicU8,
    is_nonblocking: AtomicBool,
    /// SO_RCVLOWAT.
    low_water: AtomicUsize,
    /// In `Mode::Failed`, the error that has not been reported yet, or 0.
    error: AtomicI32,
    stream: OnceLock<Stream>,
    listener: Lock<Option<Arc<Listener>>>,
    options: Lock<Options>,
    /// Why it is on TCP, and its row that says so.
    fallback: OnceLock<(Reason, Card)>,
    is_tallied: AtomicBool,
    /// Held during every change of mode.
    control: Lock<Control>,
}

#[derive(Default)]
struct Control {
    /// Under `Policy::Api`, the address given to `bind`.
    reservation: Option<Reservation>,
    attempt: Option<Attempt>,
    switch: fork_scheme::Step,
}

impl Socket {
    fn new(
        family: Family,
        policy: Policy,
        is_nonblocking: bool,
        source: Arc<Source>,
        options: Options,
    ) -> Arc<Self> {
        Arc::new(Self {
            file: File::new(source),
            family,
            policy,
            mode: AtomicU8::new(Mode::Fresh as u8),
            is_nonblocking: AtomicBool::new(is_nonblocking),
            low_water: AtomicUsize::new(options.low_water),
            error: AtomicI32::new(0),
            stream: OnceLock::new(),
            listener: Lock::default(),
            options: Lock::new(options),
            fallback: OnceLock::new(),
            is_tallied: AtomicBool::new(false),
            control: Lock::default(),
        })
    }

    /// Whether the kernel's socket is.
    fn is_v6(&self) -> bool {
        self.family != Family::V4
    }

    #[inline]
    fn mode(&self) -> Mode {
        use Mode::*;
        [Fresh, Tcp, Connecting, Failed, Connected, ListeningOnRdma, ListeningOnBoth]
            [self.mode.load(SeqCst) as usize]
    }

    fn set_mode(&self, mode: Mode) {
        self.mode.store(mode as u8, SeqCst);
        self.file.backing_changed();
        self.file.source.notify(ANY);
    }

    fn listener(&self) -> Option<Arc<Listener>> {
        self.listener.lock().clone()
    }

    fn take_connect_error(&self) -> Option<Errno> {
        Some(self.error.swap(0, SeqCst)).filter(|code| *code != 0).map(Errno::from_raw_os_error)
    }

    fn backing(&self) -> Backing {
        match self.mode() {
            Mode::Fresh | Mode::Tcp => Backing::Kernel,
            Mode::ListeningOnBoth => Backing::Both,
            _ => Backing::Library,
        }
    }

    /// Readiness, without the kernel's part.
    fn events(&self) -> Events {
        match self.mode() {
            Mode::Fresh | Mode::Tcp | Mode::Connecting => 0,
            Mode::Failed => ANY & if self.error.load(SeqCst) == 0 { !ERROR } else { !0 },
            Mode::Connected => {
                self.stream.get().map_or(0, |stream| stream.events(self.low_water.load(Relaxed)))
            }
            Mode::ListeningOnRdma | Mode::ListeningOnBoth => {
                if self.listener().is_some_and(|listener| listener.is_ready()) { READABLE } else { 0 }
            }
        }
    }

    /// The last descriptor in this process has gone.
    fn close(&self) {
        let mut control = self.control.lock();
        self.end_attempt(&mut control);
        control.reservation = None;
        self.stop_listening();
        if let Some(stream) = self.stream.get().filter(|stream| stream.transport.is_here()) {
            stream.transport.close(self.options.lock().aborts_on_close);
        }
    }
}

fn kernel_socket(is_v6: bool, flags: SocketFlags) -> Result<std::os::fd::OwnedFd> {
    socket_with(
        if is_v6 { AddressFamily::INET6 } else { AddressFamily::INET },
        SocketType::STREAM,
        flags,
        None,
    )
}

const CREATION_FLAGS: i32 = libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;

/// Whether these arguments of `socket` ask for TCP over IP.
pub fn is_tcp(domain: i32, kind: i32, protocol: i32) -> bool {
    let is_stream = kind & !CREATION_FLAGS == libc::SOCK_STREAM && matches!(protocol, 0 | libc::IPPROTO_TCP);
    is_stream && matches!(domain, libc::AF_INET | libc::AF_INET6)
}

/// `socket` and `rsocket`, for a native connection. Anything but TCP over IP is passed on.
pub fn create(domain: i32, kind: i32, protocol: i32, policy: Policy) -> Outcome<RawFd> {
    let flags = kind & CREATION_FLAGS;
    let is_ib = domain == libc::AF_IB && policy == Policy::Api;
    if !is_tcp(if is_ib { libc::AF_INET6 } else { domain }, kind, protocol) {
        return Err(Stop::Pass);
    }
    lifecycle::on_use();
    crate::cm::loading::load();
    guard::run(|| {
        if process::is_borrowed() {
            return Err(Stop::Pass);
        }
        if policy == Policy::Api && !rdma::is_available() {
            return Err(Errno::NODEV.into());
        }
        let family = if is_ib {
            Family::Ib
        } else if domain == libc::AF_INET6 {
            Family::V6
        } else {
            Family::V4
        };
        let flags = SocketFlags::from_bits_retain(flags as u32);
        let fd = kernel_socket(family != Family::V4, flags)?;
        let is_nonblocking = flags.contains(SocketFlags::NONBLOCK);
        let socket = Socket::new(family, policy, is_nonblocking, Arc::default(), Options::default());
        Ok(table::adopt(fd, Entry::Socket(socket))?)
    })
}

/// What carries the bytes of `fd` now.
pub fn transport_of(fd: RawFd) -> Transport {
    let find = || match table::get(fd) {
        Some(Entry::Socket(socket)) => {
            socket.stream.get().map(|stream| stream.transport.description().tuning.protocol.transport())
        }
        Some(Entry::Anchor(anchor)) => {
            anchor.managing_lane().filter(|lane| lane.has_link()).map(|lane| lane.path.transport())
        }
        _ => None,
    };
    guard::run(|| Ok(find())).ok().flatten().unwrap_or(Transport::Tcp)
}

/// Whether `fd` is a connection that a transport carries.
pub fn is_connected(fd: RawFd) -> bool {
    matches!(table::kind(fd), table::Kind::Managed | table::Kind::Datagram)
        || guard::run(|| Ok(table::socket(fd)?.mode() == Mode::Connected)) == Ok(true)
}
