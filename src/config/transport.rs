//! The ways in which a connection can be carried.

use std::fmt;
use std::str::FromStr;

/// How a preloaded program's TCP sockets are carried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// TCP, and then a lane: shared memory on one host, and otherwise RDMA.
    Auto,
    /// TCP, and then a shared-memory lane.
    Shm,
    /// TCP, and then an RDMA lane.
    Rdma,
    /// Native RDMA connections in rsocket's wire format, and TCP where that fails.
    Rsocket,
    /// Native RDMA connections in the Sockets Direct Protocol, and TCP where that fails.
    Sdp,
    /// Kernel TCP, untouched.
    Tcp,
}

impl Transport {
    /// Every transport.
    pub const ALL: &[Self] = &[Self::Auto, Self::Shm, Self::Rdma, Self::Rsocket, Self::Sdp, Self::Tcp];

    /// Whether its connections are TCP connections with a lane beside them.
    pub const fn is_anchored(self) -> bool {
        matches!(self, Self::Auto | Self::Shm | Self::Rdma)
    }

    /// Whether its connections are RDMA connections and nothing else.
    pub const fn is_native(self) -> bool {
        matches!(self, Self::Rsocket | Self::Sdp)
    }

    /// The name that settings use.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Shm => "shm",
            Self::Rdma => "rdma",
            Self::Rsocket => "rsocket",
            Self::Sdp => "sdp",
            Self::Tcp => "tcp",
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Transport {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let named = |transport: &&Self| transport.name().eq_ignore_ascii_case(text);
        Self::ALL.iter().find(named).copied().ok_or("expected auto, shm, rdma, rsocket, sdp or tcp")
    }
}
