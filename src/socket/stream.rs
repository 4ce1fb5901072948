//! A connected socket: turns a transport's state into the readiness and errors that TCP would give.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, Weak};

use super::Socket;
use crate::rdma::{Peer, Status, Transport};
use crate::runtime::notify::{ANY, ERROR, Events, HUNG_UP, READ_ENDED, READABLE, URGENT, WRITABLE, Watcher};
use crate::status;
use crate::sys::{Errno, Result, kernel};

const READ_SHUT: u8 = 1;
const WRITE_SHUT: u8 = 2;
/// Data went to a peer that had closed. TCP accepts that write, and gets a reset in reply.
const BOUNCED: u8 = 4;
/// An error is reported once.
const ERROR_TAKEN: u8 = 8;
/// A `connect` call has returned success.
const CONNECT_REPORTED: u8 = 16;
/// The program dissolved the connection with `connect(AF_UNSPEC)`.
const ABORTED: u8 = 32;

/// Sends SIGURG when urgent data arrives.
pub(super) struct UrgentSignal(pub Weak<Socket>);

impl Watcher for UrgentSignal {
    fn notify(self: Arc<Self>, events: Events) {
        if let Some(socket) = (events & URGENT != 0).then(|| self.0.upgrade()).flatten() {
            socket.file.fds.lock().first().into_iter().for_each(|fd| kernel::signal_owner(*fd, libc::SIGURG));
        }
    }
}

pub struct Stream {
    pub transport: Arc<dyn Transport>,
    flags: AtomicU8,
}

impl Stream {
    pub fn new(transport: Arc<dyn Transport>, was_accepted: bool) -> Self {
        Self { transport, flags: AtomicU8::new(if was_accepted { CONNECT_REPORTED } else { 0 }) }
    }

    fn has(&self, flags: u8) -> bool {
        self.flags.load(Relaxed) & flags != 0
    }

    /// True if the flag was clear.
    fn raise(&self, flag: u8) -> bool {
        self.flags.fetch_or(flag, Relaxed) & flag == 0
    }

    /// Refuses a forked child, and tells the user why once.
    #[inline]
    pub fn here(&self) -> Result<&Self> {
        static WARNED: AtomicBool = AtomicBool::new(false);
        if self.transport.is_here() {
            return Ok(self);
        }
        if !WARNED.swap(true, Relaxed) {
            let peer = self.transport.description().peer;
            status::warn(format_args!(
                "the RDMA connection to {peer} works only in the process that opened it"
            ));
        }
        Err(Errno::NOTCONN)
    }

    pub fn report_connect(&self) -> Result<()> {
        if self.raise(CONNECT_REPORTED) { Ok(()) } else { Err(Errno::ISCONN) }
    }

    /// The error that a reset has left, reported or not. TCP gives EPIPE once it has seen the peer's FIN.
    fn reset(&self, status: &Status) -> Option<Errno> {
        match status.peer {
            _ if self.has(ABORTED) => Some(Errno::CONNRESET),
            Peer::Reset { complete: false } => Some(Errno::CONNRESET),
            Peer::Reset { complete: true } => Some(Errno::PIPE),
            _ => self.has(BOUNCED).then_some(Errno::PIPE),
        }
    }

    pub fn take_error(&self, status: &Status) -> Option<Errno> {
        self.reset(status).filter(|_| self.raise(ERROR_TAKEN))
    }

    pub fn keep_error(&self) {
        self.flags.fetch_and(!ERROR_TAKEN, Relaxed);
    }

    /// The error that a read gives once the data has run out. After a FIN it gives none.
    pub fn take_read_error(&self, status: &Status) -> Option<Errno> {
        self.reset(status).filter(|errno| *errno == Errno::CONNRESET && self.raise(ERROR_TAKEN))
    }

    #[inline]
    pub fn has_read_ended(&self, status: &Status) -> bool {
        status.peer != Peer::Open || self.has(READ_SHUT)
    }

    #[inline]
    pub fn has_write_ended(&self, status: &Status) -> bool {
        self.has(WRITE_SHUT) || self.reset(status).is_some()
    }

    /// Whether TCP would be in its CLOSE state.
    pub fn is_over(&self, status: &Status) -> bool {
        self.reset(status).is_some() || (self.has(WRITE_SHUT) && status.peer != Peer::Open)
    }

    /// The `tcpi_state` that TCP would be in.
    pub fn tcp_state(&self, status: &Status) -> u8 {
        const ESTABLISHED: u8 = 1;
        const FIN_WAIT2: u8 = 5;
        const CLOSE: u8 = 7;
        const CLOSE_WAIT: u8 = 8;
        match status.peer {
            _ if self.is_over(status) => CLOSE,
            Peer::Open if self.has(WRITE_SHUT) => FIN_WAIT2,
            Peer::Open => ESTABLISHED,
            _ => CLOSE_WAIT,
        }
    }

    pub fn bounce(&self) {
        self.raise(BOUNCED);
        self.transport.source().notify(ANY);
    }

    pub fn abort(&self) {
        self.raise(ABORTED | READ_SHUT | WRITE_SHUT);
        self.transport.close(true);
        self.transport.source().notify(ANY);
    }

    pub fn shutdown(&self, read: bool, write: bool) -> Result<()> {
        let was_over = self.is_over(&self.transport.status());
        self.raise(if read { READ_SHUT } else { 0 } | if write { WRITE_SHUT } else { 0 });
        if self.has(WRITE_SHUT) {
            self.transport.shutdown(self.has(READ_SHUT));
        }
        self.transport.source().notify(ANY);
        if was_over { Err(Errno::NOTCONN) } else { Ok(()) }
    }

    /// As `tcp_poll` in the kernel.
    #[inline]
    pub fn events(&self, low_water: usize) -> Events {
        if !self.transport.is_here() {
            return ANY;
        }
        let status = self.transport.status();
        let (read_ended, write_ended) = (self.has_read_ended(&status), self.has_write_ended(&status));
        let when = |condition: bool, events: Events| if condition { events } else { 0 };
        when(status.unread >= low_water, READABLE)
            | when(status.mark.is_some_and(|mark| mark.byte.is_some()), URGENT)
            | when(read_ended, READABLE | READ_ENDED)
            | when(status.is_writable || write_ended || status.peer == Peer::Closed, WRITABLE)
            | when(read_ended && write_ended, HUNG_UP)
            | when(self.reset(&status).is_some() && !self.has(ERROR_TAKEN), ERROR)
    }
}
