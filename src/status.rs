//! Tells the user which path a connection is on, and why. It writes to standard error only.

use std::fmt;
use std::io::{Cursor, Write};

use crate::sys::{Errno, kernel, process};

/// Why a socket is not on RDMA.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    NoDevice,
    NoListener,
    NoAnswer,
    RecentlyNoAnswer,
    Loopback,
    /// The program chose an interface, which the connection manager would not honour.
    BoundToInterface,
    OutOfMemory,
    ClientUsedTcp,
    Other(Errno),
}

impl From<Errno> for Reason {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::NODEV | Errno::NOENT => Self::NoDevice,
            Errno::CONNREFUSED => Self::NoListener,
            Errno::TIMEDOUT => Self::NoAnswer,
            Errno::NOMEM | Errno::NOBUFS => Self::OutOfMemory,
            other => Self::Other(other),
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoDevice => "no RDMA device for this address",
            Self::NoListener => "the peer has no RDMA listener on this port",
            Self::NoAnswer => "the peer did not answer over RDMA",
            Self::RecentlyNoAnswer => "this host did not answer over RDMA in the last minute",
            Self::Loopback => "loopback address",
            Self::BoundToInterface => "the socket is bound to an interface",
            Self::OutOfMemory => "out of locked memory (see ulimit -l)",
            Self::ClientUsedTcp => "the client connected over TCP",
            Self::Other(errno) => return errno.fmt(f),
        })
    }
}

/// Prints one line with a single write, cut to fit a stack buffer.
pub fn warn(message: fmt::Arguments<'_>) {
    let mut line = [0; 512];
    let mut cursor = Cursor::new(&mut line[..511]);
    let _ = write!(cursor, "rsock[{}]: {message}", process::pid());
    let len = cursor.position() as usize;
    line[len] = b'\n';
    kernel::write_stderr(&line[..=len]);
}

/// Prints one line if `RSOCK_LOG` is on.
pub fn log(message: fmt::Arguments<'_>) {
    if crate::config::settings().log {
        warn(message);
    }
}
