//! The connection of a native socket. It turns a transport's state into the readiness and errors that TCP would give.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};

use crate::rdma::{Peer, Status, Transport};
use crate::runtime::notify::{ANY, ERROR, Events, HUNG_UP, READ_ENDED, READABLE, URGENT, WRITABLE};
use crate::status;
use crate::sys::{Errno, Result};

const READ_SHUT: u8 = 1;
const WRITE_SHUT: u8 = 2;
/// Data went to a peer that had closed. TCP accepts that write, and gets a reset in reply.
const BOUNCED: u8 = 4;
/// The error of a reset has been reported, which happens only once.
const ERROR_TAKEN: u8 = 8;
/// A `connect` call has returned success.
const CONNECT_REPORTED: u8 = 16;
/// The program ended the connection with `connect(AF_UNSPEC)`.
const ABORTED: u8 = 32;

pub struct Stream {
    pub transport: Arc<dyn Transport>,
    flags: AtomicU8,
    /// How many bytes the last read left unread. It is only a hint, since another thread may be reading too.
    pub left_unread: AtomicUsize,
}

impl Stream {
    pub fn new(transport: Arc<dyn Transport>, was_accepted: bool) -> Self {
        let flags = AtomicU8::new(if was_accepted { CONNECT_REPORTED } else { 0 });
        Self { transport, flags, left_unread: AtomicUsize::new(0) }
    }

    fn has(&self, flags: u8) -> bool {
        self.flags.load(Relaxed) & flags != 0
    }

    /// Sets a flag, and returns true if it was clear.
    fn raise(&self, flag: u8) -> bool {
        self.flags.fetch_or(flag, Relaxed) & flag == 0
    }

    /// False in a forked child, which cannot use the connection.
    #[inline]
    pub fn is_here(&self) -> bool {
        self.transport.is_here()
    }

    /// Returns the stream, or ENOTCONN in a forked child.
    #[inline]
    pub fn here(&self) -> Result<&Self> {
        if self.is_here() { Ok(self) } else { Err(self.refuse_child()) }
    }

    /// Tells the user, once, why the child cannot use the connection.
    #[cold]
    fn refuse_child(&self) -> Errno {
        static WARNED: AtomicBool = AtomicBool::new(false);
        if !WARNED.swap(true, Relaxed) {
            let peer = self.transport.description().peer;
            status::warn(format_args!(
                "the RDMA connection to {peer} works only in the process that opened it"
            ));
        }
        Errno::NOTCONN
    }

    /// Gives the result of a `connect` call, which succeeds only once.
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

    /// Notes that the program has written to a peer that had closed.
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

    /// Returns the readiness that the kernel's `tcp_poll` would.
    #[inline]
    pub fn events(&self, low_water: usize) -> Events {
        if !self.is_here() {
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
