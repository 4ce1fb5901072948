//! What the socket layer sees of a native connection: a byte stream that never blocks.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::config::{self, PathPolicy, Sizes};
pub use crate::proto::queue::Peer;
use crate::proto::route::Route;
pub use crate::proto::sdp::Mark;
use crate::runtime::notify::Source;
use crate::status::connection_table::StatusRow;
use crate::sys::Result;
use crate::sys::rdmacm::{Parameters, PortSpace};
use crate::sys::verbs::{DeviceName, UserMemory};

/// A stream's state at one moment. The socket layer turns it into readiness and error numbers.
#[derive(Clone, Copy, Debug)]
pub struct Status {
    pub unread: usize,
    /// Bytes accepted and not yet handed to the device.
    pub unsent: usize,
    /// At most this many bytes would be accepted now.
    pub room: usize,
    pub is_writable: bool,
    pub peer: Peer,
    /// Where the urgent byte is. If it is the next byte, and SO_OOBINLINE is off, `unread` leaves it out.
    pub mark: Option<Mark>,
}

/// What a receive does with the bytes.
#[derive(Clone, Copy, Debug)]
pub struct Take {
    pub copy: bool,
    pub consume: bool,
}

/// What does not change in a connection's life.
#[derive(Clone, Debug)]
pub struct Description {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub device: DeviceName,
    pub route: Route,
    /// The sizes in force, which the device may have changed from those asked for.
    pub tuning: Tuning,
}

/// What a native connection speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Rsocket,
    Sdp,
}

impl Protocol {
    pub fn transport(self) -> config::Transport {
        if self == Self::Sdp { config::Transport::Sdp } else { config::Transport::Rsocket }
    }

    /// Mainline Linux refuses SDP's own port space, so SDP uses InfiniBand's.
    pub(super) fn port_space(self) -> PortSpace {
        if self == Self::Sdp { PortSpace::Ib } else { PortSpace::Tcp }
    }

    /// SDP uses RDMA reads. Its credits are exact, so a missing receive is an error there, and is not retried.
    pub(super) fn parameters(self) -> Parameters {
        match self {
            Self::Rsocket => Parameters::NO_READS,
            Self::Sdp => Parameters {
                responder_resources: 4,
                initiator_depth: 4,
                rnr_retry_count: 0,
                ..Parameters::NO_READS
            },
        }
    }
}

/// What a program can choose before it connects or listens.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    pub protocol: Protocol,
    pub sizes: Sizes,
    /// What the queue pair uses in place of its route's values. Both ends must have the same MTU.
    pub path: PathPolicy,
}

impl Tuning {
    pub const DEFAULT: Self = Self {
        protocol: Protocol::Rsocket,
        sizes: Sizes::DEFAULT,
        path: PathPolicy { traffic_class: None, mtu: None },
    };

    pub fn from_settings() -> Self {
        Self { sizes: config::settings().sizes, ..Self::DEFAULT }
    }
}

/// A write to one of the peer's regions.
#[derive(Clone, Copy, Debug)]
pub struct Placed {
    pub len: usize,
    /// Set if the device reads the bytes straight from the program's memory. They must then stay unchanged until
    /// [`Placement::is_write_complete`] says that the write of this number is complete.
    pub zero_copy: Option<u64>,
}

/// Direct data placement, as in `riomap` and `riowrite`. No call waits. When one has to be tried again, the transport's
/// source announces the moment.
pub trait Placement {
    /// Registers memory, and publishes it under `offset` if the peer may write it.
    fn map(&self, memory: UserMemory, offset: u64) -> Result<()>;
    /// Takes a region back. Returns the fence that [`Self::release`] needs.
    fn unmap(&self, address: usize, len: usize) -> Result<u64>;
    /// Ends the registration, and returns true, once none of the peer's writes to it can be on its way. With `is_late` it
    /// does so regardless.
    fn release(&self, fence: u64, is_late: bool) -> bool;
    /// Writes what it can of `data` to the peer's region at `offset`. EINVAL if there is none.
    fn place(&self, data: &[u8], offset: u64) -> Result<Placed>;
    /// Whether the device has finished reading a write from the program's memory.
    fn is_write_complete(&self, number: u64) -> Result<bool>;
}

/// A reliable byte stream. No call waits, and every change is announced on [`Self::source`].
pub trait Transport: Send + Sync {
    /// Takes what it can of `data` after its first `skip` bytes.
    fn send(&self, data: &[&[u8]], skip: usize) -> usize;
    /// Fills what it can of `into` after its first `skip` bytes.
    fn receive(&self, into: &mut [&mut [u8]], skip: usize, take: Take) -> (usize, Status);
    fn status(&self) -> Status;
    /// Advertises a copy of the start of a large buffer, for an SDP peer to fetch by RDMA read. Returns false if the
    /// data must be sent in the ordinary way.
    fn advertise(&self, data: &[u8]) -> bool;
    /// How much of that advert counts as sent, once the peer has answered. If the answer `is_late`, all of it does.
    fn poll_advert(&self, is_late: bool) -> Option<usize>;
    /// Sends one urgent byte, or returns false if there is no room now. EOPNOTSUPP where the protocol has no urgent data.
    fn send_urgent(&self, byte: u8) -> Result<bool>;
    /// Returns the urgent byte, unless it has been taken or is inline.
    fn receive_urgent(&self, consume: bool) -> Option<u8>;
    fn set_urgent_inline(&self, is_inline: bool);
    fn placement(&self) -> &dyn Placement;
    /// Ends the outgoing stream; with `reading_too`, the peer may stop sending.
    fn shutdown(&self, reading_too: bool);
    /// Ends the connection in the background. With `abort` the peer sees a reset.
    fn close(&self, abort: bool);
    fn set_keepalive(&self, interval: Option<Duration>);
    fn description(&self) -> &Description;
    /// The connection's byte counts, and its row for `rsock status`.
    fn status_row(&self) -> &StatusRow;
    fn source(&self) -> &Arc<Source>;
    /// False in a forked child that cannot use the stream. Only the three calls above may then be made.
    fn is_here(&self) -> bool;
}
