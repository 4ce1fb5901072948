//! `listen` and `accept`, over RDMA and TCP at once.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use libc::POLLIN;
use rustix::fs::FlockOperation;
use rustix::net::SocketFlags;

use super::socket::{Control, Mode, Socket, kernel_socket, publish_status};
use crate::fd::{FileOps, Handle, table};
use crate::rdma::{self, Listener};
use crate::runtime::wait::{self, Step};
use crate::runtime::{Outcome, Stop, guard};
use crate::socket::anchored::{self, Anchor};
use crate::socket::plan::Policy;
use crate::status::{self, Reason};
use crate::sys::{Errno, Lock, Result, by_number, clock, kernel, sockaddr};

/// Linux's default for net.core.somaxconn.
const MAX_BACKLOG: usize = 4096;
/// The longest that `listen` waits for a connection to give up the port that the kernel has chosen.
const PORT_LIMIT: Duration = Duration::from_secs(1);

/// A new descriptor, and its peer's address.
type Accepted = (RawFd, SocketAddr);

impl Socket {
    fn start_listening(&self, fd: RawFd, backlog: usize, control: &Control) -> Result<()> {
        let tuning = self.options.lock().tuning;
        let (local, source) = (self.local(fd, control)?, self.file.source.clone());
        let open = || Listener::open(local, control.reservation.as_deref(), backlog, tuning, source);
        // On iWARP the listener needs the TCP port too, which a strict socket holds and does not listen on.
        self.set_listener(if self.policy == Policy::Strict {
            kernel::sharing_port(fd, open)
        } else {
            open()
        }?);
        Ok(())
    }

    fn accept_rdma(&self, listener: &Arc<Listener>, flags: SocketFlags) -> Result<Option<Accepted>> {
        if !listener.is_ready() {
            return Ok(None);
        }
        // The descriptor is made first, so that a process with none to spare leaves the connection in the queue.
        let fd = kernel_socket(self.is_v6(), flags)?;
        let Some(transport) = listener.accept() else { return Ok(None) };
        let options = self.options.lock().inherit(fd.as_raw_fd());
        let peer = sockaddr::as_seen_by(self.is_v6(), transport.description().peer);
        status::log(format_args!("accept from {peer}: {}", options.tuning.protocol.transport()));
        publish_status(fd.as_raw_fd(), &*transport);
        let is_nonblocking = flags.contains(SocketFlags::NONBLOCK);
        let socket = Self::new(self.family, self.policy, is_nonblocking, transport.source().clone(), options);
        socket.attach(transport, true);
        let fd = table::adopt(fd, socket.clone()).inspect_err(|_| socket.close())?;
        Ok(Some((fd, peer)))
    }
}

/// Accepts a TCP client without waiting.
///
/// The kernel's `accept` has no flag for that. On a blocking listener this polls first, and locks keep other threads
/// and other rsock processes from taking the connection between the poll and the call.
fn accept_tcp(fd: RawFd, flags: SocketFlags, is_nonblocking: bool) -> Result<Option<Accepted>> {
    static AMONG_THREADS: Lock<()> = Lock::new(());
    let accepted = if is_nonblocking {
        by_number::accept(fd, flags)
    } else {
        let _among_threads = AMONG_THREADS.lock();
        // A process that holds the file lock is about to take the connection.
        let is_taken = by_number::lock(fd, FlockOperation::NonBlockingLockExclusive) == Err(Errno::AGAIN);
        let is_ready = !is_taken && kernel::events_now(fd, POLLIN) != 0;
        let accepted = if is_ready { by_number::accept(fd, flags) } else { Err(Errno::AGAIN) };
        let _ = by_number::lock(fd, FlockOperation::NonBlockingUnlock);
        accepted
    };
    let (new, peer) = match accepted {
        Err(Errno::AGAIN) => return Ok(None),
        other => other?,
    };
    let peer = peer.ok_or(Errno::CONNABORTED)?.try_into()?;
    status::log(format_args!("accept from {peer}: tcp ({})", Reason::ClientUsedTcp));
    table::remove_closed(new.as_raw_fd());
    // A rule may give this client a lane.
    if anchored::is_enabled()
        && let Some(anchor) = Anchor::new(new.as_raw_fd(), false, None)
    {
        let _ = table::insert(new.as_raw_fd(), anchor);
    }
    Ok(Some((kernel::release(new), peer)))
}

pub fn listen(fd: RawFd, requested: i32) -> Outcome<()> {
    let backlog = usize::try_from(requested).map_or(MAX_BACKLOG, |backlog| backlog.min(MAX_BACKLOG));
    let start = Instant::now();
    while !try_listen(fd, requested, backlog, start.elapsed() < PORT_LIMIT)? {
        clock::nap(Duration::from_millis(1));
    }
    Ok(())
}

/// Gives false if the kernel has chosen a port that one of this process's connections may be about to give up over RDMA.
fn try_listen(fd: RawFd, requested: i32, backlog: usize, may_wait: bool) -> Outcome<bool> {
    guard::run(|| {
        let socket = table::find::<Socket>(fd)?;
        let mut control = socket.control.lock();
        match (socket.mode(), socket.listener()) {
            (Mode::Fresh, _) => {}
            (Mode::Tcp, _) => return Err(Stop::Pass),
            (mode, Some(listener)) => {
                listener.port.adjust(Some(backlog), socket.options.lock().tuning);
                return if mode == Mode::ListeningOnBoth { Err(Stop::Pass) } else { Ok(true) };
            }
            _ => return Err(Errno::INVAL.into()),
        }
        control.has_any_port |= socket.policy != Policy::Api && sockaddr::name_of(fd)?.port() == 0;
        match socket.policy {
            Policy::Fallback => by_number::listen(fd, requested)?,
            // The kernel chooses the port of a socket that was never bound.
            Policy::Strict if sockaddr::name_of(fd)?.port() == 0 => {
                by_number::bind(fd, sockaddr::name_of(fd)?)?
            }
            Policy::Strict | Policy::Api => {}
        }
        let address = socket.local(fd, &control)?.address;
        let started = match socket.reason_to_skip_rdma(address) {
            Some(reason) => Err(reason),
            None => match socket.start_listening(fd, backlog, &control) {
                // The kernel gives EADDRNOTAVAIL if the port's holder is bound to the wildcard address.
                Err(Errno::ADDRINUSE | Errno::ADDRNOTAVAIL)
                    if may_wait && control.has_any_port && rdma::has_connections() =>
                {
                    return Ok(false);
                }
                Err(errno) if socket.policy != Policy::Fallback => {
                    let say = if socket.policy == Policy::Strict { status::warn } else { status::log };
                    say(format_args!("cannot listen on {address} over RDMA: {}", Reason::from(errno)));
                    return Err(errno.into());
                }
                other => other.map_err(Reason::from),
            },
        };
        if let Err(reason) = started {
            status::log(format_args!("listen on {address}: tcp ({reason})"));
            socket.set_mode(Mode::Tcp);
            return Ok(true);
        }
        let has_tcp = socket.policy == Policy::Fallback;
        let transport = socket.options.lock().tuning.protocol.transport();
        status::log(format_args!(
            "listen on {address}: {transport}{}",
            if has_tcp { " and tcp" } else { "" }
        ));
        socket.set_mode(if has_tcp { Mode::ListeningOnBoth } else { Mode::ListeningOnRdma });
        Ok(true)
    })
}

pub fn accept(fd: RawFd, flags: i32) -> Outcome<Accepted> {
    /// The two kinds of client take turns at going first, so that neither starves the other.
    static TCP_FIRST: AtomicBool = AtomicBool::new(false);
    let flags = SocketFlags::from_bits_retain(flags as u32);
    let mut handle = Handle::new(fd);
    let accepted = wait::block(None, |turn| {
        let socket = handle.get::<Socket>(turn)?;
        let listener = socket.listener().ok_or(Stop::Pass)?;
        let has_tcp = socket.policy == Policy::Fallback;
        // Another process that holds the listener may have changed the flag.
        let is_nonblocking = kernel::is_nonblocking(handle.fd)?;
        let tcp_first = has_tcp && TCP_FIRST.fetch_xor(true, Relaxed);
        for is_tcp in [tcp_first, !tcp_first] {
            let accepted = match is_tcp {
                false => socket.accept_rdma(&listener, flags)?,
                true if has_tcp && turn.checks_kernel => accept_tcp(handle.fd, flags, is_nonblocking)?,
                true => None,
            };
            if let Some(accepted) = accepted {
                return Ok(Step::Done(accepted));
            }
        }
        if has_tcp {
            turn.watch_fd(handle.fd, POLLIN);
        }
        let timeout =
            if is_nonblocking { Some(Duration::ZERO) } else { socket.options.lock().receive_timeout };
        Ok(Step::Wait { timeout, restarts: timeout.is_none() })
    });
    accepted?.ok_or(Errno::AGAIN.into())
}
