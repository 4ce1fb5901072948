//! Which path a stream is on, and why.

use std::fmt;
use std::os::fd::RawFd;

use crate::config::Transport;
use crate::socket;
use crate::status::Reason;

/// What `rsock status` would say of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// What carries the bytes now, or did at the stream's end.
    pub transport: Transport,
    /// Why that is TCP, if it is.
    pub reason: Option<TcpReason>,
    /// The bytes received on a fast path.
    pub fast_received: u64,
    /// The bytes sent on a fast path.
    pub fast_sent: u64,
}

impl Status {
    pub(super) fn of(fd: RawFd) -> Self {
        let (path, [fast_received, fast_sent]) = socket::path_of(fd);
        Self {
            transport: path.unwrap_or(Transport::Tcp),
            reason: path.err().map(TcpReason),
            fast_received,
            fast_sent,
        }
    }
}

/// Why a stream is on TCP. Its text also says what would change that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TcpReason(Reason);

impl TcpReason {
    /// The `reason_code` of `rsock status --json`, such as `not_busy`.
    pub fn code(self) -> &'static str {
        self.0.code()
    }
}

impl fmt::Display for TcpReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
