//! `listen` and `accept`, over RDMA and TCP at once.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::POLLIN;
use rustix::fs::FlockOperation;
use rustix::net::SocketFlags;

use super::handle::Handle;
use super::table::{self, Entry, Kind};
use super::{Control, Mode, Policy, Socket, anchored, kernel_socket, lifecycle, plan, report};
use crate::rdma::Listener;
use crate::runtime::wait::{self, Step};
use crate::runtime::{Outcome, Stop, guard};
use crate::status::{self, Reason};
use crate::sys::{Errno, Lock, Result, by_number, kernel, sockaddr};

/// Linux's default for net.core.somaxconn.
const MAX_BACKLOG: usize = 4096;

type Accepted = (RawFd, SocketAddr);

impl Socket {
    fn start_listening(self: &Arc<Self>, fd: RawFd, backlog: usize, control: &Control) -> Result<()> {
        let tuning = self.options.lock().tuning;
        let (local, source) = (self.local(fd, control)?, self.file.source.clone());
        let listener = Listener::open(local, control.reservation.as_ref(), backlog, tuning, source)?;
        *self.listener.lock() = Some(listener);
        lifecycle::note_pending(self);
        Ok(())
    }

    pub(super) fn stop_listening(&self) {
        let listener = self.listener.lock().take();
        if let Some(listener) = listener {
            lifecycle::note_settled(self);
            listener.close();
        }
    }

    fn accept_rdma(&self, listener: &Arc<Listener>, flags: SocketFlags) -> Result<Option<Accepted>> {
        if !listener.is_ready() {
            return Ok(None);
        }
        // First, so that a process with no descriptor to spare leaves the connection in the queue.
        let fd = kernel_socket(self.is_v6(), flags)?;
        let Some(transport) = listener.accept() else { return Ok(None) };
        let options = self.options.lock().inherit(fd.as_raw_fd());
        let peer = sockaddr::as_seen_by(self.is_v6(), transport.description().peer);
        status::log(format_args!("accept from {peer}: {}", options.tuning.protocol.transport()));
        report::show(fd.as_raw_fd(), &*transport);
        let is_nonblocking = flags.contains(SocketFlags::NONBLOCK);
        let socket = Self::new(self.family, self.policy, is_nonblocking, transport.source().clone(), options);
        socket.attach(transport, true);
        let fd = table::adopt(fd, Entry::Socket(socket.clone())).inspect_err(|_| socket.close())?;
        Ok(Some((fd, peer)))
    }
}

/// The kernel's `accept` has no flag for "do not wait". On a blocking listener, locks keep other threads
/// and other rsock processes from taking the connection between the look and the call.
fn accept_tcp(fd: RawFd, flags: SocketFlags, is_nonblocking: bool) -> Result<Option<Accepted>> {
    static AMONG_THREADS: Lock<()> = Lock::new(());
    let accept = || by_number::accept(fd, flags);
    let accepted = if is_nonblocking {
        accept()
    } else {
        let _turn = AMONG_THREADS.lock();
        // Whoever holds the lock is about to take the connection.
        let is_taken = by_number::lock(fd, FlockOperation::NonBlockingLockExclusive) == Err(Errno::AGAIN);
        let accepted =
            if is_taken || kernel::events_now(fd, POLLIN) == 0 { Err(Errno::AGAIN) } else { accept() };
        let _ = by_number::lock(fd, FlockOperation::NonBlockingUnlock);
        accepted
    };
    let (new, peer): (OwnedFd, _) = match accepted {
        Err(Errno::AGAIN) => return Ok(None),
        other => other?,
    };
    let peer = peer.ok_or(Errno::CONNABORTED)?.try_into()?;
    status::log(format_args!("accept from {peer}: tcp ({})", Reason::ClientUsedTcp));
    table::remove_closed(new.as_raw_fd());
    // A rule may give this client a lane.
    if anchored::is_enabled() {
        anchored::new_entry(new.as_raw_fd(), false, None)
            .map(|anchor| table::insert(new.as_raw_fd(), anchor));
    }
    Ok(Some((kernel::release(new), peer)))
}

pub fn listen(fd: RawFd, requested: i32) -> Outcome<()> {
    if table::kind(fd) == Kind::Native {
        plan::choose(fd, false, || sockaddr::name_of(fd).ok());
    }
    if table::kind(fd) != Kind::Native {
        anchored::stop_watching(fd);
        return Err(Stop::Pass);
    }
    let backlog = usize::try_from(requested).map_or(MAX_BACKLOG, |backlog| backlog.min(MAX_BACKLOG));
    guard::run(|| {
        let socket = table::socket(fd)?;
        let control = socket.control.lock();
        match (socket.mode(), socket.listener()) {
            (Mode::Fresh, _) => {}
            (Mode::Tcp, _) => return Err(Stop::Pass),
            (mode, Some(listener)) => {
                listener.adjust(Some(backlog), socket.options.lock().tuning);
                return if mode == Mode::ListeningOnBoth { Err(Stop::Pass) } else { Ok(()) };
            }
            _ => return Err(Errno::INVAL.into()),
        }
        match socket.policy {
            Policy::Fallback => by_number::listen(fd, requested)?,
            Policy::Strict if sockaddr::name_of(fd)?.port() == 0 => {
                by_number::bind(fd, sockaddr::name_of(fd)?)?
            }
            Policy::Strict | Policy::Api => {}
        }
        let address = socket.local(fd, &control)?.address;
        let started = match socket.objection(address) {
            Some(objection) => Err(objection),
            None => match socket.start_listening(fd, backlog, &control) {
                Err(errno) if socket.policy != Policy::Fallback => {
                    let say = if socket.policy == Policy::Strict { status::warn } else { status::log };
                    say(format_args!("cannot listen on {address} over RDMA: {}", Reason::from(errno)));
                    return Err(errno.into());
                }
                other => other.map_err(Reason::from),
            },
        };
        let (mode, paths) = match (started, socket.policy) {
            (Err(reason), _) => {
                status::log(format_args!("listen on {address}: tcp ({reason})"));
                socket.set_mode(Mode::Tcp);
                return Ok(());
            }
            (Ok(()), Policy::Fallback) => (Mode::ListeningOnBoth, " and tcp"),
            (Ok(()), _) => (Mode::ListeningOnRdma, ""),
        };
        status::log(format_args!(
            "listen on {address}: {}{paths}",
            socket.options.lock().tuning.protocol.transport()
        ));
        socket.set_mode(mode);
        Ok(())
    })
}

pub fn accept(fd: RawFd, flags: i32) -> Outcome<Accepted> {
    /// Neither kind of client may starve the other.
    static TCP_FIRST: AtomicBool = AtomicBool::new(false);
    if flags & !super::CREATION_FLAGS != 0 || table::kind(fd) != Kind::Native {
        return Err(Stop::Pass);
    }
    let (mut handle, flags) = (Handle::new(fd), SocketFlags::from_bits_retain(flags as u32));
    let accepted = wait::block(None, |turn| {
        let socket = handle.socket(turn)?;
        let (fd, listener) = (handle.fd, socket.listener().ok_or(Stop::Pass)?);
        let has_tcp = socket.policy == Policy::Fallback;
        // Another process that holds the listener may have changed the flag.
        let is_nonblocking = kernel::is_nonblocking(fd)?;
        let tcp_first = has_tcp && TCP_FIRST.fetch_xor(true, Relaxed);
        for is_tcp in [tcp_first, !tcp_first] {
            let accepted = match is_tcp {
                false => socket.accept_rdma(&listener, flags)?,
                true if has_tcp && turn.checks_kernel => accept_tcp(fd, flags, is_nonblocking)?,
                true => None,
            };
            if let Some(accepted) = accepted {
                return Ok(Step::Done(accepted));
            }
        }
        if has_tcp {
            turn.watch_fd(fd, POLLIN);
        }
        let timeout =
            if is_nonblocking { Some(Duration::ZERO) } else { socket.options.lock().receive_timeout };
        Ok(Step::Wait { timeout, restarts: timeout.is_none() })
    });
    accepted?.ok_or(Errno::AGAIN.into())
}
