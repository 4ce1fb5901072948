//! Datagram sockets. The descriptor is the kernel's UDP socket, which binds, connects and keeps the options.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use libc::{MSG_DONTWAIT, MSG_ERRQUEUE, MSG_OOB, MSG_PEEK, POLLIN, POLLOUT};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use super::handle::Handle;
use super::table::{self, Backing, Entry, File};
use super::{CREATION_FLAGS, Policy, lifecycle, options};
use crate::config::{Sizes, settings};
use crate::rdma;
use crate::rdma::exchange::{Exchange, Inbox};
use crate::runtime::notify::{ERROR, Events, READABLE, WRITABLE};
use crate::runtime::wait::{self, Step, Turn};
use crate::runtime::{Outcome, Stop, guard, progress};
use crate::sys::process::{self, Birth};
use crate::sys::{Errno, Lock, Result, by_number, kernel, sockaddr};

/// Under the preload, its first address decides whether a rule names it.
const UNDECIDED: u8 = 0;
const OURS: u8 = 1;
const KERNELS: u8 = 2;
/// However much comes by UD, UDP is looked at after this many datagrams.
const UDP_EVERY: u8 = 32;

pub(super) struct Datagram {
    pub file: File,
    is_v6: bool,
    owner: AtomicU8,
    reads: AtomicU8,
    inbox: Arc<Inbox>,
    exchange: Lock<(Birth, Exchange)>,
}

impl Datagram {
    /// A forked child starts afresh, and leaves what had arrived to its parent.
    fn exchange(&self) -> MutexGuard<'_, (Birth, Exchange)> {
        let mut exchange = self.exchange.lock();
        if !exchange.0.is_here() {
            let fresh = Exchange::new(self.inbox.clone(), self.is_v6, exchange.1.sizes);
            std::mem::forget(std::mem::replace(&mut *exchange, (Birth::now(), fresh)));
            self.inbox.queue.lock().clear();
        }
        exchange
    }

    pub fn backing(&self) -> Backing {
        if self.owner.load(SeqCst) == OURS { Backing::Both } else { Backing::Kernel }
    }

    /// A bind that no rule names leaves the question open.
    fn decide(&self, address: SocketAddr, is_final: bool) {
        let owner = || {
            if settings().names_udp(address.ip(), address.port()) {
                OURS
            } else if is_final {
                KERNELS
            } else {
                UNDECIDED
            }
        };
        if self.owner.load(SeqCst) == UNDECIDED
            && self.owner.compare_exchange(UNDECIDED, owner(), SeqCst, SeqCst).is_ok()
        {
            self.file.backing_changed();
            self.file.source.notify(READABLE);
        }
    }

    /// The kernel's readiness counts for nothing, since what it has may be only a reply.
    pub fn events(&self) -> Events {
        let exchange = &mut self.exchange().1;
        if self.inbox.queue.lock().is_empty() {
            self.file.fds.lock().first().into_iter().for_each(|fd| exchange.pump(*fd));
        }
        WRITABLE
            | if self.inbox.queue.lock().is_empty() { 0 } else { READABLE }
            | exchange.error.map_or(0, |_| ERROR)
    }

    pub fn close(&self) {
        self.exchange().1.close();
    }

    fn parse(&self, address: &[u8]) -> Result<SocketAddr> {
        let address = sockaddr::parse(address)?;
        let is_taken =
            [sockaddr::Family::V4, if self.is_v6 { sockaddr::Family::V6 } else { sockaddr::Family::V4 }];
        is_taken
            .contains(&sockaddr::Family::of(address))
            .then(|| sockaddr::unmapped(address))
            .ok_or(Errno::AFNOSUPPORT)
    }
}

fn get(fd: RawFd) -> Outcome<Arc<Datagram>> {
    if let Some(Entry::Datagram(socket)) = table::get(fd) { Ok(socket) } else { Err(Stop::Pass) }
}

fn ours(fd: RawFd) -> Outcome<Arc<Datagram>> {
    get(fd).ok().filter(|socket| socket.backing() == Backing::Both).ok_or(Stop::Pass)
}

/// Anything but UDP over IP is passed on.
pub fn create(domain: i32, kind: i32, protocol: i32, policy: Policy) -> Outcome<RawFd> {
    let is_udp = kind & !CREATION_FLAGS == libc::SOCK_DGRAM && matches!(protocol, 0 | libc::IPPROTO_UDP);
    if !is_udp || !matches!(domain, libc::AF_INET | libc::AF_INET6) || guard::is_inside() {
        return Err(Stop::Pass);
    }
    lifecycle::on_use();
    crate::cm::loading::load();
    guard::run(|| {
        if process::is_borrowed() {
            return Err(Stop::Pass);
        } else if policy == Policy::Api && !rdma::is_available() {
            return Err(Errno::NODEV.into());
        }
        let flags = SocketFlags::from_bits_retain((kind & CREATION_FLAGS) as u32);
        let fd = socket_with(AddressFamily::from_raw(domain as _), SocketType::DGRAM, flags, None)?;
        let (file, is_v6) = (File::new(Arc::default()), domain == libc::AF_INET6);
        let (inbox, owner) =
            (Inbox::new(file.source.clone()), if policy == Policy::Api { OURS } else { UNDECIDED });
        let exchange = Lock::new((Birth::now(), Exchange::new(inbox.clone(), is_v6, settings().sizes)));
        let socket = Datagram { file, is_v6, owner: owner.into(), reads: 0.into(), inbox, exchange };
        Ok(table::adopt(fd, Entry::Datagram(Arc::new(socket)))?)
    })
}

pub fn bind(fd: RawFd, address: &[u8]) -> Outcome<()> {
    guard::run(|| {
        let (socket, address) = (get(fd)?, sockaddr::parse(address).map_err(|_| Stop::Pass)?);
        by_number::bind(fd, address)?;
        socket.decide(address, false);
        Ok(())
    })
}

pub fn connect(fd: RawFd, address: &[u8]) -> Outcome<()> {
    guard::run(|| {
        let socket = get(fd)?;
        if sockaddr::family(address) == Some(libc::AF_UNSPEC) {
            by_number::disconnect(fd)?;
        } else {
            by_number::connect(fd, sockaddr::parse(address).map_err(|_| Stop::Pass)?)?;
        }
        let peer = sockaddr::peer_of(fd).ok().map(sockaddr::unmapped);
        peer.into_iter().for_each(|peer| socket.decide(peer, true));
        socket.exchange().1.forget_destinations();
        *socket.inbox.peer.lock() = peer;
        Ok(())
    })
}

/// One call. The kernel is asked how long it may block only once it has to.
struct Call {
    handle: Handle,
    timeout: Option<Option<Duration>>,
}

impl Call {
    fn new(fd: RawFd, flags: i32) -> Self {
        Self { handle: Handle::new(fd), timeout: (flags & MSG_DONTWAIT != 0).then_some(Some(Duration::ZERO)) }
    }

    fn socket(&mut self, turn: &mut Turn) -> Outcome<Arc<Datagram>> {
        if let Entry::Datagram(socket) = self.handle.entry(turn)? { Ok(socket) } else { Err(Stop::Pass) }
    }

    fn wait<T>(&mut self, turn: &mut Turn, events: i16, option: i32) -> Outcome<Step<T>> {
        let fd = self.handle.fd;
        let timeout = match self.timeout {
            Some(known) => known,
            None if kernel::is_nonblocking(fd)? => Some(Duration::ZERO),
            None => *self.timeout.insert(options::timeout(fd, option)?),
        };
        turn.watch_fd(fd, events);
        Ok(Step::Wait { timeout, restarts: timeout.is_none() })
    }
}

/// With no address, to the peer that it is connected to.
pub fn send(fd: RawFd, data: &[&[u8]], flags: i32, address: &[u8]) -> Outcome<usize> {
    let mut call = Call::new(fd, flags);
    let sent = wait::block(None, |turn| {
        let socket = call.socket(turn)?;
        let to = if address.is_empty() {
            socket.inbox.peer.lock().ok_or(Errno::DESTADDRREQ)
        } else {
            socket.parse(address)
        };
        to.iter().for_each(|to| socket.decide(*to, true));
        if socket.backing() == Backing::Kernel {
            return Err(Stop::Pass);
        } else if flags & (MSG_OOB | libc::MSG_MORE) != 0 {
            return Err(Errno::OPNOTSUPP.into());
        }
        let sent = socket.exchange().1.send(call.handle.fd, to?, data);
        match sent {
            Err(Errno::AGAIN) => call.wait(turn, POLLOUT, libc::SO_SNDTIMEO),
            sent => Ok(Step::Done(sent.map(|_| data.iter().map(|part| part.len()).sum())?)),
        }
    });
    sent?.ok_or(Errno::AGAIN.into())
}

pub struct Received {
    pub from: SocketAddr,
    /// What the call returns.
    pub len: usize,
    pub is_cut: bool,
}

pub fn receive(fd: RawFd, into: &mut [&mut [u8]], flags: i32) -> Outcome<Received> {
    let mut call = Call::new(fd, flags);
    let received = wait::block(None, |turn| {
        let socket = call.socket(turn)?;
        if socket.backing() == Backing::Kernel || flags & MSG_ERRQUEUE != 0 {
            return Err(Stop::Pass);
        }
        turn.needs_completions();
        progress::drive();
        let exchange = &mut socket.exchange().1;
        let is_empty = socket.inbox.queue.lock().is_empty();
        if (is_empty && turn.checks_kernel) || socket.reads.fetch_add(1, Relaxed).is_multiple_of(UDP_EVERY) {
            exchange.pump(call.handle.fd);
        }
        exchange.error.take().map_or(Ok(()), Err)?;
        let mut queue = socket.inbox.queue.lock();
        let Some((from, payload)) = queue.front() else { return call.wait(turn, POLLIN, libc::SO_RCVTIMEO) };
        let copied = into.iter_mut().fold(0, |done, part| done + options::give(&payload[done..], part));
        let len = if flags & libc::MSG_TRUNC == 0 { copied } else { payload.len() };
        let received =
            Received { from: sockaddr::as_seen_by(socket.is_v6, *from), len, is_cut: copied < payload.len() };
        queue.pop_front_if(|_| flags & MSG_PEEK == 0);
        Ok(Step::Done(received))
    });
    received?.ok_or(Errno::AGAIN.into())
}

/// The kernel would send a file without our header.
pub fn refuse_file(fd: RawFd) -> Outcome<usize> {
    guard::run(|| ours(fd).and(Err(Errno::OPNOTSUPP.into())))
}

/// FIONREAD: the length of the next datagram.
pub fn next_len(fd: RawFd) -> Outcome<usize> {
    guard::run(|| {
        let socket = ours(fd)?;
        progress::drive();
        socket.events();
        Ok(socket.inbox.queue.lock().front().map_or(0, |(_, payload)| payload.len()))
    })
}

/// Reads or changes the sizes that its queue pairs are made with.
pub(super) fn with_sizes<T>(fd: RawFd, work: impl FnOnce(&mut Sizes) -> Result<T>) -> Outcome<T> {
    guard::run(|| Ok(work(&mut get(fd)?.exchange().1.sizes)?))
}

pub(super) fn keep_error(fd: RawFd, errno: Errno) {
    ours(fd).into_iter().for_each(|socket| socket.exchange().1.error = Some(errno));
}

pub(super) fn take_error(fd: RawFd) -> Outcome<Errno> {
    guard::run(|| ours(fd)?.exchange().1.error.take().ok_or(Stop::Pass))
}
