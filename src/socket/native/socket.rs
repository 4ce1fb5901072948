//! The state of a native socket, from its creation to its close.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use super::options::Options;
use super::stream::Stream;
use crate::config;
use crate::fd::{Backing, File, FileOps, Kind, table};
use crate::rdma::{self, Dial, Listener, Protocol, Reservation, Transport};
use crate::runtime::notify::{ANY, ERROR, Events, READABLE, Source, URGENT, Watcher};
use crate::runtime::{Outcome, Stop, guard, progress};
use crate::socket::plan::{CREATION_FLAGS, Policy};
use crate::status::connection_table::{RowDetails, StatusRow};
use crate::status::counters::{self, Event};
use crate::status::{Reason, totals};
use crate::sys::sockaddr::{self, Family};
use crate::sys::verbs::device_text;
use crate::sys::{Errno, Lock, Result, kernel, process, tcp};

/// The sockets that are listening or connecting, by serial number. Only these need attention at a fork.
pub static PENDING: Lock<BTreeMap<u64, Arc<Socket>>> = Lock::new(BTreeMap::new());

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Mode {
    /// The socket is neither connected nor listening, as far as we know.
    Fresh,
    /// The socket is on the kernel's TCP for good.
    Tcp,
    Connecting,
    /// A connect has failed, and no `connect` call has said so yet.
    Failed,
    Connected,
    ListeningOnRdma,
    ListeningOnBoth,
}

pub struct Socket {
    pub(super) file: File,
    pub(super) me: Weak<Self>,
    pub(super) family: Family,
    pub(super) policy: Policy,
    mode: AtomicU8,
    pub(super) is_nonblocking: AtomicBool,
    /// A copy of SO_RCVLOWAT that needs no lock.
    pub(super) low_water: AtomicUsize,
    /// In `Mode::Failed`, the error that has not been reported yet, or 0.
    error: AtomicI32,
    pub(super) stream: OnceLock<Stream>,
    listener: Lock<Option<Arc<Listener>>>,
    pub(super) options: Lock<Options>,
    /// Why the socket is on TCP, and the row of `rsock status` that says so.
    fallback: OnceLock<(Reason, StatusRow)>,
    is_in_totals: AtomicBool,
    /// This is held during every change of mode.
    pub(super) control: Lock<Control>,
}

#[derive(Default)]
pub struct Control {
    /// Under `Policy::Api`, the address that was given to `bind`.
    pub reservation: Option<Arc<Reservation>>,
    /// The program has left the choice of the port to the kernel, which looks only at TCP's ports.
    pub has_any_port: bool,
    pub attempt: Option<Attempt>,
    /// Only `fork_scheme` uses this.
    pub fork_role: Option<ForkRole>,
}

/// A connect in progress.
pub struct Attempt {
    pub dial: Dial,
    /// The address as the program gave it.
    pub peer: SocketAddr,
    pub local: SocketAddr,
    /// The program has seen the local port, so a fallback to TCP should keep that port.
    pub is_named: bool,
    /// Tells this attempt's result from that of an earlier one that was given up.
    pub identity: Arc<()>,
}

/// The part that a socket on TCP has still to play in the fork scheme.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForkRole {
    Listener,
    Client,
    Server,
    /// Another thread is moving the connection to RDMA.
    Switching,
}

pub fn kernel_socket(is_v6: bool, flags: SocketFlags) -> Result<OwnedFd> {
    let family = if is_v6 { AddressFamily::INET6 } else { AddressFamily::INET };
    socket_with(family, SocketType::STREAM, flags, None)
}

/// Makes a native socket. `kind` is the type that was given to `socket`, with its flags.
pub fn create(domain: i32, kind: i32, policy: Policy) -> Outcome<RawFd> {
    guard::run(|| {
        if process::skipped_fork_handlers() {
            return Err(Stop::Pass);
        } else if policy == Policy::Api && !rdma::is_available() {
            return Err(Errno::NODEV.into());
        }
        let family = match domain {
            libc::AF_IB => Family::Ib,
            libc::AF_INET6 => Family::V6,
            _ => Family::V4,
        };
        let flags = SocketFlags::from_bits_retain((kind & CREATION_FLAGS) as u32);
        let fd = kernel_socket(family != Family::V4, flags)?;
        let is_nonblocking = flags.contains(SocketFlags::NONBLOCK);
        let socket = Socket::new(family, policy, is_nonblocking, Arc::default(), Options::default());
        Ok(table::adopt(fd, socket)?)
    })
}

/// Adds a connection to what `rsock status` lists.
pub fn publish_status(fd: RawFd, transport: &dyn Transport) {
    let about = transport.description();
    let (device, path) = (device_text(&about.device), Ok(about.tuning.protocol.transport()));
    transport.status_row().show(fd, &RowDetails { local: about.local, peer: about.peer, device, path });
}

/// Sends SIGURG to the socket's owner when urgent data arrives.
struct UrgentSignal(Weak<Socket>);

impl Watcher for UrgentSignal {
    fn notify(self: Arc<Self>, events: Events) {
        if events & URGENT != 0
            && let Some(socket) = self.0.upgrade()
        {
            socket.file.with_fd(|fd| kernel::signal_owner(fd, libc::SIGURG));
        }
    }
}

impl Socket {
    pub(super) fn new(
        family: Family,
        policy: Policy,
        is_nonblocking: bool,
        source: Arc<Source>,
        options: Options,
    ) -> Arc<Self> {
        Arc::new_cyclic(|me| Self {
            file: File::new(source),
            me: me.clone(),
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
            is_in_totals: AtomicBool::new(false),
            control: Lock::default(),
        })
    }

    /// Whether the kernel's socket is an IPv6 one, as it also is for AF_IB.
    pub(super) fn is_v6(&self) -> bool {
        self.family != Family::V4
    }

    #[inline]
    pub(super) fn mode(&self) -> Mode {
        use Mode::*;
        [Fresh, Tcp, Connecting, Failed, Connected, ListeningOnRdma, ListeningOnBoth]
            [self.mode.load(SeqCst) as usize]
    }

    pub(super) fn set_mode(&self, mode: Mode) {
        self.mode.store(mode as u8, SeqCst);
        self.file.backing_changed();
        self.file.source.notify(ANY);
    }

    pub fn is_connected(&self) -> bool {
        self.mode() == Mode::Connected
    }

    /// Says what carries the socket's bytes.
    pub fn transport(&self) -> config::Transport {
        let protocol = self.stream.get().map(|stream| stream.transport.description().tuning.protocol);
        protocol.map_or(config::Transport::Tcp, Protocol::transport)
    }

    /// The same, or else why that is TCP.
    pub fn path(&self) -> std::result::Result<config::Transport, Reason> {
        let reason = || self.fallback.get().map_or(Reason::Rendezvous, |(reason, _)| *reason);
        self.stream.get().map(|_| self.transport()).ok_or_else(reason)
    }

    /// The sizes of its connection, if it has one.
    pub fn tuning(&self) -> Option<rdma::Tuning> {
        self.stream.get().map(|stream| stream.transport.description().tuning)
    }

    /// The bytes received and sent over RDMA.
    pub fn fast_bytes(&self) -> [u64; 2] {
        self.stream.get().map_or([0; 2], |stream| stream.transport.status_row().fast())
    }

    /// The socket's stream, unless it has none or a parent process made it.
    #[inline(always)]
    pub(super) fn usable_stream(&self) -> Option<&Stream> {
        self.stream.get().filter(|stream| stream.is_here())
    }

    fn add_to_pending(&self) {
        if let Some(me) = self.me.upgrade() {
            PENDING.lock().insert(self.file.serial, me);
        }
    }

    pub(super) fn listener(&self) -> Option<Arc<Listener>> {
        self.listener.lock().clone()
    }

    pub(super) fn set_listener(&self, listener: Arc<Listener>) {
        *self.listener.lock() = Some(listener);
        self.add_to_pending();
    }

    pub(super) fn stop_listening(&self) {
        let listener = self.listener.lock().take();
        if let Some(listener) = listener {
            PENDING.lock().remove(&self.file.serial);
            listener.close();
        }
    }

    pub(super) fn begin_attempt(&self, control: &mut Control, attempt: Attempt) {
        control.attempt = Some(attempt);
        self.add_to_pending();
        self.set_mode(Mode::Connecting);
    }

    pub(super) fn end_attempt(&self, control: &mut Control) -> Option<Attempt> {
        let attempt = control.attempt.take()?;
        PENDING.lock().remove(&self.file.serial);
        Some(attempt)
    }

    /// Gives the socket its connection.
    pub(super) fn attach(&self, transport: Arc<dyn Transport>, was_accepted: bool) {
        let mut options = self.options.lock();
        options.route = Default::default();
        let (keepalive, is_urgent_inline) = (options.keepalive, options.is_urgent_inline);
        drop(options);
        if keepalive.is_some() {
            transport.set_keepalive(keepalive);
        }
        if transport.description().tuning.protocol == Protocol::Sdp {
            transport.set_urgent_inline(is_urgent_inline);
            transport.source().subscribe(Arc::new(UrgentSignal(self.me.clone())));
        }
        let _ = self.stream.set(Stream::new(transport, was_accepted));
        self.set_mode(Mode::Connected);
    }

    /// Ends a connect with an error.
    pub(super) fn fail(&self, errno: Errno) {
        self.error.store(errno.raw_os_error(), SeqCst);
        self.set_mode(Mode::Failed);
    }

    /// Does what [`Self::fail`] does, but leaves alone the epoll sets, which a forked child shares with its parent.
    pub(super) fn fail_in_child(&self, errno: Errno) {
        self.error.store(errno.raw_os_error(), SeqCst);
        self.mode.store(Mode::Failed as u8, SeqCst);
    }

    /// Leaves the socket to the kernel's TCP for good. `peer` is `None` for a listener.
    pub(super) fn fall_back(&self, fd: RawFd, peer: Option<SocketAddr>, reason: Reason) {
        let (_, status_row) = self.fallback.get_or_init(|| (reason, StatusRow::default()));
        if let (Some(peer), Ok(local)) = (peer, sockaddr::name_of(fd)) {
            status_row.show(fd, &RowDetails { local, peer, device: "", path: Err(reason) });
        }
        self.set_mode(Mode::Tcp);
    }

    pub(super) fn take_connect_error(&self) -> Option<Errno> {
        Some(self.error.swap(0, SeqCst)).filter(|code| *code != 0).map(Errno::from_raw_os_error)
    }

    /// Takes the pending error, as SO_ERROR does.
    pub fn take_error(&self) -> Option<Errno> {
        let Some(stream) = self.stream.get() else { return self.take_connect_error() };
        progress::drive();
        stream.here().map_or_else(Some, |stream| stream.take_error(&stream.transport.status()))
    }

    /// Puts back the error of a reset that has just been taken.
    pub fn keep_error(&self) {
        if let Some(stream) = self.stream.get() {
            stream.keep_error();
        }
    }

    /// Adds the socket's bytes to the summary and to the process's counters, once.
    fn add_to_totals(&self, fd: RawFd) {
        let (path, bytes) = match (self.stream.get(), self.fallback.get()) {
            (Some(stream), _) if stream.is_here() => (Ok(self.transport()), self.fast_bytes().iter().sum()),
            (None, Some((reason, _))) => (Err(*reason), tcp::Info::of(fd).map_or(0, |info| info.moved())),
            _ => return,
        };
        if bytes > 0 && !self.is_in_totals.swap(true, Relaxed) {
            totals::add(path, bytes);
            counters::add(Event::Ended, path, 1, bytes);
        }
    }

    pub fn close_at_exit(&self, fd: RawFd) {
        self.add_to_totals(fd);
        if self.stream.get().is_some() {
            self.close();
        }
    }
}

impl FileOps for Socket {
    #[inline]
    fn file(&self) -> &File {
        &self.file
    }

    fn kind(&self) -> Kind {
        Kind::Native
    }

    fn backing(&self) -> Backing {
        match self.mode() {
            Mode::Fresh | Mode::Tcp => Backing::Kernel,
            Mode::ListeningOnBoth => Backing::Both,
            _ => Backing::Library,
        }
    }

    fn needs_completions(&self) -> bool {
        self.is_connected()
    }

    fn events(&self) -> Events {
        match self.mode() {
            Mode::Fresh | Mode::Tcp | Mode::Connecting => 0,
            Mode::Failed if self.error.load(SeqCst) == 0 => ANY & !ERROR,
            Mode::Failed => ANY,
            Mode::Connected => {
                self.stream.get().map_or(0, |stream| stream.events(self.low_water.load(Relaxed)))
            }
            Mode::ListeningOnRdma | Mode::ListeningOnBoth => {
                if self.listener().is_some_and(|listener| listener.is_ready()) { READABLE } else { 0 }
            }
        }
    }

    fn may_leave_kernel(&self) -> bool {
        true
    }

    fn release(&self, fd: RawFd) {
        if self.file.fds.lock().len() == 1 {
            self.add_to_totals(fd);
        }
    }

    fn close(&self) {
        let mut control = self.control.lock();
        self.end_attempt(&mut control);
        control.reservation = None;
        self.stop_listening();
        if let Some(stream) = self.usable_stream() {
            stream.transport.close(self.options.lock().aborts_on_close);
        }
    }
}
