//! Tells the user which path a connection is on, and why. It writes to standard error only.

use std::fmt;
use std::io::{Cursor, Write};
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::sys::{Errno, kernel, process};

/// Why a socket is on TCP.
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
    NotBusy,
    PeerHasNoRsock,
    OtherHost,
    NoKey,
    NotOnLink,
    FailedProof,
    /// The kernel would not say who owns the other end.
    NoSocketDiagnostics,
    OutOfDescriptors,
    /// Bytes moved through the socket without passing a hook.
    Bypassed,
    Exposed(Exposure),
    SharedWithAnotherProcess,
    PeerLeft,
    Unreliable,
    Closed,
    Reset,
    Other(Errno),
}

/// Something that the program does with a socket, and that only the kernel can carry out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Exposure {
    Exec,
    Passing,
    Stdio,
    Splice,
    UrgentData,
    AsyncIo,
    Option,
    RawCall,
    Credentials,
    Namespaces,
    Seccomp,
}

impl Exposure {
    fn name(self) -> &'static str {
        match self {
            Self::Exec => "exec",
            Self::Passing => "descriptor passing",
            Self::Stdio => "stdio",
            Self::Splice => "splice",
            Self::UrgentData => "urgent data",
            Self::AsyncIo => "asynchronous I/O",
            Self::Option => "a socket option or flag",
            Self::RawCall => "a raw system call",
            Self::Credentials => "a change of credentials",
            Self::Namespaces => "a change of namespaces",
            Self::Seccomp => "seccomp",
        }
    }
}

impl From<Errno> for Reason {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::NODEV | Errno::NOENT => Self::NoDevice,
            Errno::CONNREFUSED => Self::NoListener,
            Errno::TIMEDOUT => Self::NoAnswer,
            Errno::NOMEM | Errno::NOBUFS => Self::OutOfMemory,
            Errno::MFILE | Errno::NFILE => Self::OutOfDescriptors,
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
            Self::OutOfMemory => "out of locked memory (see ulimit -l) or queue pairs",
            Self::ClientUsedTcp => "the client connected over TCP",
            Self::NotBusy => "not busy yet",
            Self::PeerHasNoRsock => "the peer has no rsock, or does not want a lane",
            Self::OtherHost => "the peer is not in this host's network namespace",
            Self::NoKey => "no key, and the peer is not in a trusted subnet",
            Self::NotOnLink => "the peer is neither on-link nor in a trusted subnet",
            Self::FailedProof => "the peer failed to prove that it holds the other end",
            Self::NoSocketDiagnostics => "no sock_diag in this kernel or sandbox",
            Self::OutOfDescriptors => "out of descriptors (see ulimit -n)",
            Self::Bypassed => "the program also uses the socket past rsock",
            Self::Exposed(exposure) => return write!(f, "exposed by {}", exposure.name()),
            Self::SharedWithAnotherProcess => "used by two processes",
            Self::PeerLeft => "the peer left the lane",
            Self::Unreliable => "the RDMA path keeps failing",
            Self::Closed => "closed",
            Self::Reset => "reset, since bytes on the lane could reach nobody",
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

/// Worth a line even without `RSOCK_LOG`, but only one, since strangers can provoke it.
pub fn warn_of_failed_proof(peer: SocketAddr) {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    if !HAS_WARNED.swap(true, Relaxed) {
        warn(format_args!(
            "staying on TCP with {peer}: {} (another user, or another key)",
            Reason::FailedProof
        ));
    }
}

/// Prints one line if `RSOCK_LOG` is on.
pub fn log(message: fmt::Arguments<'_>) {
    if crate::config::settings().log {
        warn(message);
    }
}
