//! Linux socket semantics on top of a transport.
//!
//! Every descriptor here is a real kernel socket or epoll set, which holds the flags and options. Each
//! operation takes a descriptor number and gives a result, an errno, or [`Stop::Pass`] when the call is
//! the kernel's.
//!
//! Locks are taken in this order: a socket's `control`, an epoll set's `items`, one item, and then the
//! transport's.

pub mod anchor;
pub mod connect;
pub mod descriptor;
pub mod epoll;
pub mod file_source;
mod handle;
pub mod io;
pub mod lifecycle;
pub mod listen;
pub mod options;
pub mod poll;
mod stream;
pub mod table;

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicUsize};
use std::sync::{Arc, OnceLock};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::config::{Transport, settings};
use crate::runtime::notify::{ANY, ERROR, Events, READABLE, Source};
use crate::runtime::{Outcome, Stop, guard};
use crate::sys::{Errno, Lock, Result, kernel, process};
use crate::transport::rdma::{self, Listener, Reservation};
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

/// What becomes of a preloaded program's TCP sockets on this host.
#[inline]
pub fn preload_transport() -> Transport {
    static TRANSPORT: OnceLock<Transport> = OnceLock::new();
    if let Some(transport) = TRANSPORT.get() {
        return *transport;
    }
    let choose = || match settings().transport {
        Transport::Rsocket if !settings().strict && !rdma::is_available() => {
            crate::status::log(format_args!("every socket: tcp (this host has no RDMA device)"));
            Transport::Tcp
        }
        transport => transport,
    };
    guard::run(|| Ok(*TRANSPORT.get_or_init(choose))).unwrap_or(Transport::Tcp)
}

/// The policy for a preloaded program's TCP sockets, if they are to be native.
pub fn preload_policy() -> Option<Policy> {
    let policy = || if settings().strict { Policy::Strict } else { Policy::Fallback };
    (preload_transport() == Transport::Rsocket).then(policy)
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
    is_v6: bool,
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
    /// Held during every change of mode.
    control: Lock<Control>,
}

#[derive(Default)]
struct Control {
    /// Under `Policy::Api`, the address given to `bind`.
    reservation: Option<Reservation>,
    attempt: Option<Attempt>,
}

impl Socket {
    fn new(
        is_v6: bool,
        policy: Policy,
        is_nonblocking: bool,
        source: Arc<Source>,
        options: Options,
    ) -> Arc<Self> {
        Arc::new(Self {
            file: File::new(source),
            is_v6,
            policy,
            mode: AtomicU8::new(Mode::Fresh as u8),
            is_nonblocking: AtomicBool::new(is_nonblocking),
            low_water: AtomicUsize::new(options.low_water),
            error: AtomicI32::new(0),
            stream: OnceLock::new(),
            listener: Lock::default(),
            options: Lock::new(options),
            control: Lock::default(),
        })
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

fn kernel_name(fd: RawFd) -> Result<SocketAddr> {
    rustix::net::getsockname(kernel::borrow(fd))?.try_into()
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
    if !is_tcp(domain, kind, protocol) {
        return Err(Stop::Pass);
    }
    lifecycle::on_use();
    guard::run(|| {
        if process::is_borrowed() {
            return Err(Stop::Pass);
        }
        if policy == Policy::Api && !rdma::is_available() {
            return Err(Errno::NODEV.into());
        }
        let (is_v6, flags) = (domain == libc::AF_INET6, SocketFlags::from_bits_retain(flags as u32));
        let fd = kernel_socket(is_v6, flags)?;
        let is_nonblocking = flags.contains(SocketFlags::NONBLOCK);
        let socket = Socket::new(is_v6, policy, is_nonblocking, Arc::default(), Options::default());
        Ok(table::adopt(fd, Entry::Socket(socket))?)
    })
}

/// Whether `fd` is a connection that a transport carries.
pub fn is_connected(fd: RawFd) -> bool {
    table::kind(fd) == table::Kind::Managed
        || guard::run(|| Ok(table::socket(fd)?.mode() == Mode::Connected)) == Ok(true)
}
