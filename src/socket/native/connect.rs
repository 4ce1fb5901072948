//! `bind` and `connect`, with the fallback to TCP.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::socket::{Attempt, Control, Mode, Socket, publish_status};
use crate::config::settings;
use crate::fd::{Handle, table};
use crate::rdma::{self, Dial, Local, Reservation, Target, Transport};
use crate::runtime::wait::{self, Step};
use crate::runtime::{Outcome, Stop, guard};
use crate::socket::plan::Policy;
use crate::status::{self, Reason};
use crate::sys::sockaddr::Family;
use crate::sys::{Errno, Result, by_number, kernel, sockaddr};

/// Whether the kernel's socket is untouched. Another process, or TCP Fast Open, may have connected it.
fn is_unused_in_kernel(fd: RawFd) -> bool {
    const TCP_CLOSE: u8 = 7;
    let mut state = [0];
    kernel::get_option(fd, libc::IPPROTO_TCP, libc::TCP_INFO, &mut state).is_ok() && state == [TCP_CLOSE]
}

impl Socket {
    /// Parses the program's address, if it is of this socket's family.
    fn parse_address(&self, address: &[u8]) -> Option<SocketAddr> {
        sockaddr::parse(address).ok().filter(|address| Family::of(*address) == self.family)
    }

    pub(super) fn bound_address(&self, fd: RawFd, control: &Control) -> Result<SocketAddr> {
        match &control.reservation {
            Some(reservation) => Ok(reservation.local.address),
            None if self.family == Family::Ib => Ok(sockaddr::of_gid([0; 16], 0, 0xFFFF)),
            None => sockaddr::name_of(fd),
        }
    }

    /// Describes the socket's own end for the connection manager.
    pub(super) fn local(&self, fd: RawFd, control: &Control) -> Result<Local> {
        Ok(self.local_at(fd, self.bound_address(fd, control)?))
    }

    fn local_at(&self, fd: RawFd, address: SocketAddr) -> Local {
        let is_on = |level, name| kernel::get_int(fd, level, name).is_ok_and(|value| value != 0);
        let (options, shares_port) = (self.options.lock(), is_on(libc::SOL_SOCKET, libc::SO_REUSEPORT));
        Local {
            address: sockaddr::unmapped(address),
            // Under the preload, the kernel's TCP bind has already decided who may have the port.
            reuse_address: address.port() != 0
                && (self.policy != Policy::Api || shares_port || is_on(libc::SOL_SOCKET, libc::SO_REUSEADDR)),
            shares_port,
            v6_only: self.is_v6() && is_on(libc::IPPROTO_IPV6, libc::IPV6_V6ONLY),
            type_of_service: options.type_of_service,
            protocol: options.tuning.protocol,
        }
    }

    /// Says why RDMA should not even be tried for this address.
    pub(super) fn reason_to_skip_rdma(&self, address: SocketAddr) -> Option<Reason> {
        if self.policy != Policy::Fallback {
            None
        } else if address.ip().is_loopback() {
            Some(Reason::Loopback)
        } else {
            self.options.lock().is_bound_to_interface.then_some(Reason::BoundToInterface)
        }
    }

    /// Starts a connect over RDMA. Gives `Stop::Pass` once the socket has been left to TCP.
    fn start_connect(&self, fd: RawFd, address: &[u8], control: &mut Control) -> Outcome<()> {
        // The kernel gives the right error for a bad IP address, and connects nothing.
        let bad_address = if self.family == Family::Ib { Errno::AFNOSUPPORT.into() } else { Stop::Pass };
        let peer = self.parse_address(address).ok_or(bad_address)?;
        if !is_unused_in_kernel(fd) {
            self.set_mode(Mode::Tcp);
            return Err(Stop::Pass);
        }
        let target = sockaddr::unmapped(peer);
        let reason = if let Some(reason) = self.reason_to_skip_rdma(target) {
            reason
        } else if self.policy == Policy::Fallback && rdma::has_been_silent(target.ip()) {
            Reason::RecentlyNoAnswer
        } else {
            match self.dial(fd, peer, control) {
                Ok(()) => return Ok(()),
                Err(errno) if self.policy == Policy::Fallback => errno.into(),
                Err(errno) => {
                    self.report_failure(peer, errno);
                    return Err(errno.into());
                }
            }
        };
        status::log(format_args!("connect to {peer}: tcp ({reason})"));
        self.fall_back(fd, Some(peer), reason);
        Err(Stop::Pass)
    }

    /// Under `--strict` this warns, since the program's own message would not say that RDMA is what failed.
    fn report_failure(&self, peer: SocketAddr, errno: Errno) {
        let is_warning = self.policy == Policy::Strict && errno != Errno::CONNREFUSED;
        let say = if is_warning { status::warn } else { status::log };
        say(format_args!("cannot connect to {peer} over RDMA: {}", Reason::from(errno)));
    }

    fn dial(&self, fd: RawFd, peer: SocketAddr, control: &mut Control) -> Result<()> {
        let mut local = self.local(fd, control)?;
        let target = sockaddr::unmapped(peer);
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
        let identity = Arc::new(());
        let report = {
            let (socket, identity) = (self.me.upgrade().ok_or(Errno::BADF)?, identity.clone());
            Box::new(move |outcome| socket.finish_connect(&identity, outcome))
        };
        let may_be_tcp_port =
            self.policy == Policy::Fallback && !settings().names_port(target.ip(), target.port());
        let target = Target { local, peer: target, route, tuning, timeout, may_be_tcp_port };
        let dial = Dial::start(target, control.reservation.as_deref(), self.file.source.clone(), report)?;
        let local = SocketAddr::new(local.address.ip(), dial.local_port);
        self.begin_attempt(control, Attempt { dial, peer, local, is_named: false, identity });
        Ok(())
    }

    /// Takes the result of a dial. It runs on the progress thread.
    fn finish_connect(&self, identity: &Arc<()>, outcome: Result<Arc<dyn Transport>>) {
        let mut control = self.control.lock();
        let is_current =
            control.attempt.as_ref().is_some_and(|attempt| Arc::ptr_eq(&attempt.identity, identity));
        let attempt = if is_current { self.end_attempt(&mut control) } else { None };
        let Some(Attempt { dial, peer, local, is_named, .. }) = attempt else {
            if let Ok(transport) = outcome {
                transport.close(true);
            }
            return;
        };
        drop(dial);
        match outcome {
            Ok(transport) => {
                let protocol = transport.description().tuning.protocol;
                status::log(format_args!("connect to {peer}: {}", protocol.transport()));
                self.file.with_fd(|fd| {
                    publish_status(fd, &*transport);
                    // TCP's ports are separate from RDMA's, so the kernel could give this one to a listener.
                    if self.policy != Policy::Api {
                        self.take_tcp_port(fd, local.port());
                    }
                });
                self.attach(transport, false);
            }
            Err(errno) if self.policy == Policy::Fallback => {
                status::log(format_args!("connect to {peer}: tcp ({})", Reason::from(errno)));
                match self.connect_in_kernel(peer, is_named.then_some(local.port())) {
                    Ok(fd) => self.fall_back(fd, Some(peer), errno.into()),
                    Err(errno) => self.fail(errno),
                }
            }
            Err(errno) => {
                self.report_failure(peer, errno);
                self.fail(errno);
            }
        }
    }

    /// Binds the kernel's socket to `port`. It does nothing if the socket is bound already, or the port is taken.
    fn take_tcp_port(&self, fd: RawFd, port: u16) {
        let _ = by_number::bind(fd, sockaddr::wildcard(self.is_v6(), port));
    }

    /// Starts a TCP connect on the program's own socket, which keeps its address and its options.
    fn connect_in_kernel(&self, peer: SocketAddr, port: Option<u16>) -> Result<RawFd> {
        let connect = |fd| {
            if let Some(port) = port {
                self.take_tcp_port(fd, port);
            }
            let was_nonblocking = kernel::is_nonblocking(fd)?;
            kernel::set_nonblocking(fd, true)?;
            let started = by_number::connect(fd, peer);
            kernel::set_nonblocking(fd, was_nonblocking)?;
            match started {
                Ok(()) | Err(Errno::INPROGRESS) => Ok(fd),
                Err(errno) => Err(errno),
            }
        };
        self.file.with_fd(connect).ok_or(Errno::BADF)?
    }
}

/// Only a socket of the C API is bound by the library. A preloaded one takes a TCP port from the kernel.
pub fn bind(fd: RawFd, address: &[u8]) -> Outcome<()> {
    guard::run(|| {
        let socket = table::find::<Socket>(fd)?;
        let mut control = socket.control.lock();
        match (socket.mode(), socket.policy) {
            (Mode::Tcp, _) => Err(Stop::Pass),
            (Mode::Fresh, Policy::Strict | Policy::Fallback) => {
                control.has_any_port =
                    socket.parse_address(address).is_some_and(|address| address.port() == 0);
                Err(Stop::Pass)
            }
            (Mode::Fresh, Policy::Api) if control.reservation.is_none() => {
                let bad_address = sockaddr::parse(address).err().unwrap_or(Errno::AFNOSUPPORT);
                let local = socket.local_at(fd, socket.parse_address(address).ok_or(bad_address)?);
                let unavailable = |errno| if errno == Errno::NODEV { Errno::ADDRNOTAVAIL } else { errno };
                control.reservation = Some(Reservation::new(local).map_err(unavailable)?);
                Ok(())
            }
            _ => Err(Errno::INVAL.into()),
        }
    })
}

pub fn connect(fd: RawFd, address: &[u8]) -> Outcome<()> {
    let mut handle = Handle::new(fd);
    // The error if the connect does not finish in time. It depends on whether this call began it.
    let mut unfinished = Errno::ALREADY;
    let finished = wait::block(None, |turn| {
        let socket = handle.get::<Socket>(turn)?;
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
            // After a fallback, the kernel's `connect` waits for the connect that is already under way.
            (Mode::Tcp, _) => Err(Stop::Pass),
            (_, Some(stream)) => Ok(Step::Done(stream.report_connect()?)),
            _ => Err(Errno::ISCONN.into()),
        }
    });
    finished?.ok_or(unfinished.into())
}

/// Does our part of a `connect` with AF_UNSPEC. The kernel's part comes after, so success is `Stop::Pass`.
pub fn disconnect(fd: RawFd) -> Outcome<()> {
    guard::run(|| {
        let socket = table::find::<Socket>(fd)?;
        let mut control = socket.control.lock();
        match (socket.mode(), socket.stream.get()) {
            (Mode::Tcp, _) => {}
            (_, Some(stream)) => stream.here()?.abort(),
            _ => {
                socket.end_attempt(&mut control);
                socket.stop_listening();
                socket.set_mode(Mode::Fresh);
            }
        }
        Err(Stop::Pass)
    })
}
