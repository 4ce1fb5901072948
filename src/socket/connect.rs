//! `bind`, `connect`, `shutdown` and a socket's names.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::handle::Handle;
use super::stream::{Stream, UrgentSignal};
use super::table::{self, Kind};
use super::{Control, Mode, Policy, Socket, anchored, datagram, lifecycle, plan, report};
use crate::config::settings;
use crate::rdma::{self, Dial, Local, Reservation, Target};
use crate::rdma::{Protocol, Transport};
use crate::runtime::wait::{self, Step};
use crate::runtime::{Outcome, Stop, guard, progress};
use crate::status::{self, Reason};
use crate::sys::sockaddr::Family;
use crate::sys::{Errno, Result, by_number, kernel, sockaddr, tcp};

/// A connect in progress.
pub(super) struct Attempt {
    dial: Dial,
    /// As the program gave it.
    peer: SocketAddr,
    local: SocketAddr,
    /// The program has seen the local port, so a fall-back to TCP should keep it.
    is_named: bool,
    /// Tells this attempt's report from that of one that was given up.
    identity: Arc<()>,
}

impl Socket {
    /// The address from the program's bytes, if it is one that this socket's family takes.
    fn own_family(&self, address: &[u8]) -> Option<SocketAddr> {
        sockaddr::parse(address).ok().filter(|address| Family::of(*address) == self.family)
    }

    fn bound_address(&self, fd: RawFd, control: &Control) -> Result<SocketAddr> {
        match &control.reservation {
            Some(reservation) => Ok(reservation.address),
            None if self.family == Family::Ib => Ok(sockaddr::of_gid([0; 16], 0, 0xFFFF)),
            None => sockaddr::name_of(fd),
        }
    }

    pub(super) fn local(&self, fd: RawFd, control: &Control) -> Result<Local> {
        Ok(self.local_at(fd, self.bound_address(fd, control)?))
    }

    fn local_at(&self, fd: RawFd, address: SocketAddr) -> Local {
        let is_on = |level, name| kernel::get_int(fd, level, name).is_ok_and(|value| value != 0);
        let options = self.options.lock();
        Local {
            address: sockaddr::unmapped(address),
            // Under the preload, the kernel's TCP bind has already said who may have the port.
            reuse_address: address.port() != 0
                && (self.policy != Policy::Api || is_on(libc::SOL_SOCKET, libc::SO_REUSEADDR)),
            v6_only: self.is_v6() && is_on(libc::IPPROTO_IPV6, libc::IPV6_V6ONLY),
            type_of_service: options.type_of_service,
            protocol: options.tuning.protocol,
        }
    }

    /// Whether the kernel's socket is untouched. Another process, or TCP Fast Open, may have used it.
    pub(super) fn is_unused_in_kernel(fd: RawFd) -> bool {
        const TCP_CLOSE: u8 = 7;
        let mut state = [0];
        kernel::get_option(fd, libc::IPPROTO_TCP, libc::TCP_INFO, &mut state).is_ok() && state == [TCP_CLOSE]
    }

    /// Why RDMA should not even be tried for this address.
    pub(super) fn objection(&self, address: SocketAddr) -> Option<Reason> {
        if self.policy != Policy::Fallback {
            None
        } else if address.ip().is_loopback() {
            Some(Reason::Loopback)
        } else {
            self.options.lock().is_bound_to_interface.then_some(Reason::BoundToInterface)
        }
    }

    /// `Err(Pass)` once the socket has been left to TCP.
    fn start_connect(self: &Arc<Self>, fd: RawFd, address: &[u8], control: &mut Control) -> Outcome<()> {
        // The kernel gives the right error for a bad address, and connects nothing.
        let wrong = if self.family == Family::Ib { Errno::AFNOSUPPORT.into() } else { Stop::Pass };
        let peer = self.own_family(address).ok_or(wrong)?;
        if !Self::is_unused_in_kernel(fd) {
            self.set_mode(Mode::Tcp);
            return Err(Stop::Pass);
        }
        let target = sockaddr::unmapped(peer);
        let is_silent = || self.policy == Policy::Fallback && rdma::has_been_silent(target.ip());
        let objection = self.objection(target).or_else(|| is_silent().then_some(Reason::RecentlyNoAnswer));
        let reason = match objection.map_or_else(|| Ok(self.dial(fd, peer, control)), Err) {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(errno)) if self.policy != Policy::Fallback => return Err(self.refuse(peer, errno).into()),
            Ok(Err(errno)) => errno.into(),
            Err(objection) => objection,
        };
        status::log(format_args!("connect to {peer}: tcp ({reason})"));
        self.leave_to_tcp(fd, Some(peer), reason);
        Err(Stop::Pass)
    }

    /// Under `--strict`, the program's own message would not say that RDMA is what failed.
    fn refuse(&self, peer: SocketAddr, errno: Errno) -> Errno {
        let say = if self.policy == Policy::Strict && errno != Errno::CONNREFUSED {
            status::warn
        } else {
            status::log
        };
        say(format_args!("cannot connect to {peer} over RDMA: {}", Reason::from(errno)));
        errno
    }

    fn dial(self: &Arc<Self>, fd: RawFd, peer: SocketAddr, control: &mut Control) -> Result<()> {
        let (mut local, target) = (self.local(fd, control)?, sockaddr::unmapped(peer));
        if local.v6_only && target.is_ipv4() {
            return Err(Errno::NETUNREACH);
        }
        // A reservation of the IPv6 wildcard cannot reach an IPv4 peer.
        if local.address.ip().is_unspecified() && local.address.is_ipv6() != target.is_ipv6() {
            local.address = sockaddr::wildcard(target.is_ipv6(), local.address.port());
            control.reservation = None;
        }
        let (route, tuning) = {
            let options = self.options.lock();
            (options.route.clone(), options.tuning)
        };
        let timeout = (self.policy == Policy::Fallback).then(|| settings().connect_timeout);
        let (socket, identity) = (self.clone(), Arc::new(()));
        let report = {
            let identity = identity.clone();
            Box::new(move |outcome| socket.finish_connect(&identity, outcome))
        };
        let target = Target { local, peer: target, route, tuning, timeout };
        let dial = Dial::start(target, control.reservation.as_ref(), self.file.source.clone(), report)?;
        let local = SocketAddr::new(local.address.ip(), dial.local_port);
        control.attempt = Some(Attempt { dial, peer, local, is_named: false, identity });
        lifecycle::note_pending(self);
        self.set_mode(Mode::Connecting);
        Ok(())
    }

    pub(super) fn end_attempt(&self, control: &mut Control) -> Option<Attempt> {
        control.attempt.take().inspect(|_| lifecycle::note_settled(self))
    }

    fn finish_connect(self: &Arc<Self>, identity: &Arc<()>, outcome: Result<Arc<dyn Transport>>) {
        let mut control = self.control.lock();
        let is_current =
            control.attempt.as_ref().is_some_and(|attempt| Arc::ptr_eq(&attempt.identity, identity));
        let Some(Attempt { dial, peer, local, is_named, .. }) =
            is_current.then(|| self.end_attempt(&mut control)).flatten()
        else {
            return outcome.iter().for_each(|transport| transport.close(true));
        };
        drop(dial);
        match outcome {
            Ok(transport) => {
                status::log(format_args!(
                    "connect to {peer}: {}",
                    transport.description().tuning.protocol.transport()
                ));
                if let Some(&fd) = self.file.fds.lock().first() {
                    report::show(fd, &*transport);
                    // TCP's ports are apart from RDMA's, and the kernel could give this one to a listener.
                    if self.policy != Policy::Api {
                        self.take_tcp_port(fd, local.port());
                    }
                }
                self.attach(transport, false);
            }
            Err(errno) if self.policy == Policy::Fallback => {
                status::log(format_args!("connect to {peer}: tcp ({})", Reason::from(errno)));
                match self.connect_in_kernel(peer, is_named.then_some(local.port())) {
                    Ok(fd) => self.leave_to_tcp(fd, Some(peer), errno.into()),
                    Err(errno) => self.fail(errno),
                }
            }
            Err(errno) => self.fail(self.refuse(peer, errno)),
        }
    }

    /// Does nothing if the socket is bound already, or the port is another's.
    fn take_tcp_port(&self, fd: RawFd, port: u16) {
        let _ = by_number::bind(fd, sockaddr::wildcard(self.is_v6(), port));
    }

    /// Starts a TCP connect on the program's own socket, which keeps its bind and its options.
    fn connect_in_kernel(&self, peer: SocketAddr, port: Option<u16>) -> Result<RawFd> {
        let fds = self.file.fds.lock();
        let fd = *fds.first().ok_or(Errno::BADF)?;
        if let Some(port) = port {
            self.take_tcp_port(fd, port);
        }
        let was_nonblocking = kernel::is_nonblocking(fd)?;
        kernel::set_nonblocking(fd, true)?;
        let started = by_number::connect(fd, peer);
        kernel::set_nonblocking(fd, was_nonblocking)?;
        started.or_else(|errno| if errno == Errno::INPROGRESS { Ok(()) } else { Err(errno) }).map(|()| fd)
    }

    pub(super) fn attach(self: &Arc<Self>, transport: Arc<dyn Transport>, was_accepted: bool) {
        let (keepalive, is_urgent_inline) = {
            let mut options = self.options.lock();
            options.route = Default::default();
            (options.keepalive, options.is_urgent_inline)
        };
        if keepalive.is_some() {
            transport.set_keepalive(keepalive);
        }
        if transport.description().tuning.protocol == Protocol::Sdp {
            transport.set_urgent_inline(is_urgent_inline);
            transport.source().subscribe(Arc::new(UrgentSignal(Arc::downgrade(self))));
        }
        let _ = self.stream.set(Stream::new(transport, was_accepted));
        self.set_mode(Mode::Connected);
    }

    pub(super) fn fail(&self, errno: Errno) {
        self.error.store(errno.raw_os_error(), SeqCst);
        self.set_mode(Mode::Failed);
    }

    /// `connect` with AF_UNSPEC.
    fn dissolve(&self) -> Outcome<()> {
        let mut control = self.control.lock();
        match (self.mode(), self.stream.get()) {
            (Mode::Tcp, _) => {}
            (_, Some(stream)) => stream.here()?.abort(),
            _ => {
                self.end_attempt(&mut control);
                self.stop_listening();
                self.set_mode(Mode::Fresh);
            }
        }
        Err(Stop::Pass)
    }
}

/// Only a socket of the C API binds through us. A preloaded one takes a TCP port from the kernel.
pub fn bind(fd: RawFd, address: &[u8]) -> Outcome<()> {
    if table::kind(fd) == Kind::Datagram {
        return datagram::bind(fd, address);
    }
    guard::run(|| {
        let socket = table::socket(fd)?;
        let mut control = socket.control.lock();
        match (socket.mode(), socket.policy) {
            (Mode::Tcp, _) | (Mode::Fresh, Policy::Strict | Policy::Fallback) => Err(Stop::Pass),
            (Mode::Fresh, Policy::Api) if control.reservation.is_none() => {
                let wrong = sockaddr::parse(address).err().unwrap_or(Errno::AFNOSUPPORT);
                let local = socket.local_at(fd, socket.own_family(address).ok_or(wrong)?);
                let unavailable = |errno| if errno == Errno::NODEV { Errno::ADDRNOTAVAIL } else { errno };
                control.reservation = Some(Reservation::new(local).map_err(unavailable)?);
                Ok(())
            }
            _ => Err(Errno::INVAL.into()),
        }
    })
}

pub fn connect(fd: RawFd, address: &[u8]) -> Outcome<()> {
    let is_dissolving = sockaddr::family(address) == Some(libc::AF_UNSPEC);
    match table::kind(fd) {
        Kind::Datagram => return datagram::connect(fd, address),
        Kind::Native => plan::choose(fd, true, || sockaddr::parse(address).ok()),
        _ => {}
    }
    if table::kind(fd) != Kind::Native {
        is_dissolving.then(|| anchored::dissolve(fd));
        return Err(Stop::Pass);
    }
    if is_dissolving {
        return guard::run(|| table::socket(fd)?.dissolve());
    }
    let mut handle = Handle::new(fd);
    let mut unfinished = Errno::ALREADY;
    let finished = wait::block(None, |turn| {
        let socket = handle.socket(turn)?;
        let mut control = socket.control.lock();
        if socket.mode() == Mode::Fresh {
            if unfinished == Errno::INPROGRESS {
                return Err(Errno::CONNABORTED.into());
            }
            socket.start_connect(fd, address, &mut control)?;
            unfinished = Errno::INPROGRESS;
        }
        match (socket.mode(), socket.stream.get()) {
            (Mode::Connecting, _) if socket.is_nonblocking.load(Relaxed) => Err(unfinished.into()),
            (Mode::Connecting, _) => {
                let timeout = socket.options.lock().send_timeout;
                Ok(Step::Wait { timeout, restarts: timeout.is_none() })
            }
            (Mode::Failed, _) => {
                let errno = socket.take_connect_error().unwrap_or(Errno::CONNABORTED);
                socket.set_mode(Mode::Fresh);
                Err(errno.into())
            }
            // After a fall-back, the kernel's `connect` waits for the one already under way.
            (Mode::Tcp, _) => Err(Stop::Pass),
            (_, Some(stream)) => Ok(Step::Done(stream.report_connect()?)),
            _ => Err(Errno::ISCONN.into()),
        }
    });
    finished?.ok_or(unfinished.into())
}

pub fn shutdown(fd: RawFd, how: i32) -> Outcome<()> {
    if !matches!(how, libc::SHUT_RD | libc::SHUT_WR | libc::SHUT_RDWR) {
        return Err(Stop::Pass);
    }
    let (read, write) = (how != libc::SHUT_WR, how != libc::SHUT_RD);
    if table::kind(fd) != Kind::Native {
        return anchored::shutdown(fd, read, write);
    }
    guard::run(|| {
        let socket = table::socket(fd)?;
        let mut control = socket.control.lock();
        match (socket.mode(), socket.stream.get()) {
            (_, Some(stream)) => {
                progress::drive();
                Ok(stream.here()?.shutdown(read, write)?)
            }
            (Mode::Connecting, _) => {
                socket.end_attempt(&mut control);
                socket.fail(Errno::CONNRESET);
                Ok(())
            }
            (mode @ (Mode::ListeningOnRdma | Mode::ListeningOnBoth), _) => {
                if mode == Mode::ListeningOnBoth {
                    tcp::shutdown(fd, read, true)?;
                }
                if read {
                    socket.stop_listening();
                    socket.set_mode(Mode::Fresh);
                }
                Ok(())
            }
            _ => Err(Stop::Pass),
        }
    })
}

/// `getsockname`.
pub fn local_name(fd: RawFd) -> Outcome<SocketAddr> {
    guard::run(|| {
        let Ok(socket) = table::socket(fd) else { return anchored::name(fd, false) };
        let mut control = socket.control.lock();
        let address = if let Some(stream) = socket.stream.get() {
            stream.transport.description().local
        } else if let Some(attempt) = &mut control.attempt {
            attempt.is_named = true;
            sockaddr::source_for(attempt.local, sockaddr::unmapped(attempt.peer))
        } else if let Some(listener) = socket.listener() {
            listener.local.address
        } else {
            (control.reservation.is_some() || socket.family == Family::Ib)
                .then(|| socket.bound_address(fd, &control))
                .ok_or(Stop::Pass)??
        };
        Ok(sockaddr::as_seen_by(socket.is_v6(), address))
    })
}

/// `getpeername`. Without a connection the kernel's socket gives the right error.
pub fn peer_name(fd: RawFd) -> Outcome<SocketAddr> {
    guard::run(|| {
        let Ok(socket) = table::socket(fd) else { return anchored::name(fd, true) };
        let stream = socket.stream.get().ok_or(Stop::Pass)?;
        if stream.transport.is_here() && stream.is_over(&stream.transport.status()) {
            return Err(Errno::NOTCONN.into());
        }
        Ok(sockaddr::as_seen_by(socket.is_v6(), stream.transport.description().peer))
    })
}
