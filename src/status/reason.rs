//! Why a connection is on TCP.

use std::fmt;

use crate::proto::lane::Obstacle;
use crate::sys::{Errno, quota};

/// Why a socket is on TCP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Reason {
    NoDevice,
    NoListener,
    NoAnswer,
    RecentlyNoAnswer,
    IwarpPort,
    Loopback,
    /// The program chose an interface, which the connection manager would not honour.
    BoundToInterface,
    OutOfMemory,
    /// The library has mapped as much as it may under one of the process's limits.
    OverQuota,
    ClientUsedTcp,
    NotBusy,
    /// The connection was busy, but those before it ended too soon to make up for their lanes.
    NotPaying,
    /// The link group with the peer's process has no slot left.
    GroupFull,
    Rendezvous,
    Settings,
    BadSettings,
    /// The socket was inherited, or made by a call that rsock does not hook.
    Unseen,
    PeerHasNoRsock,
    OtherHost,
    NoKey,
    /// The peer has a public address behind a router, and no setting names its subnet.
    NotOnLink,
    /// The client's port neither accepted nor refused the control connection.
    ControlBlocked,
    /// The two ends see different addresses for the connection.
    Translated,
    /// The peer runs rsock, and has said why it cannot use RDMA.
    PeerDeclined(Obstacle),
    NoRoute,
    PathMtu,
    /// IPsec, a tunnel or a TCP signature covers the connection, and an RDMA lane would bypass it.
    Protected,
    FailedProof,
    /// The kernel would not say who owns the other end.
    NoSocketDiagnostics,
    OutOfDescriptors,
    /// Bytes moved through the socket without passing a hook.
    Bypassed,
    Exposed(FallbackCause),
    SharedWithAnotherProcess,
    PeerLeft,
    Unreliable,
    /// Keep-alive probes on the TCP connection went unanswered while the lane worked.
    AnchorSilent,
    Closed,
    Reset,
    Other(Errno),
}

/// Something that the program does with a socket and that only the kernel can carry out, so that the connection has
/// to fall back to TCP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum FallbackCause {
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
    DeepBinding,
    Sanitizer,
}

impl FallbackCause {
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
            Self::DeepBinding => "RTLD_DEEPBIND or dlmopen",
            Self::Sanitizer => "a thread or memory sanitizer",
        }
    }
}

/// The error of a native connect that was not tried, for [`Reason::IwarpPort`].
pub(crate) const IWARP_PORT: Errno = Errno::PFNOSUPPORT;

impl From<Errno> for Reason {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::NODEV | Errno::NOENT => Self::NoDevice,
            Errno::CONNREFUSED => Self::NoListener,
            Errno::TIMEDOUT => Self::NoAnswer,
            Errno::NOMEM | Errno::NOBUFS => Self::OutOfMemory,
            IWARP_PORT => Self::IwarpPort,
            quota::EXCEEDED => Self::OverQuota,
            Errno::MFILE | Errno::NFILE => Self::OutOfDescriptors,
            other => Self::Other(other),
        }
    }
}

/// Each obstacle that the peer may be told of, and whether it concerns both ends alike.
const OBSTACLES: [(Obstacle, Reason, bool); 11] = [
    (Obstacle::NoKey, Reason::NoKey, false),
    (Obstacle::FailedProof, Reason::FailedProof, true),
    (Obstacle::UnknownConnection, Reason::Translated, true),
    (Obstacle::Protected, Reason::Protected, false),
    (Obstacle::NoDevice, Reason::NoDevice, false),
    (Obstacle::NoRoute, Reason::NoRoute, true),
    (Obstacle::NoAnswer, Reason::NoAnswer, true),
    (Obstacle::PathMtu, Reason::PathMtu, true),
    (Obstacle::Failed, Reason::Unreliable, true),
    (Obstacle::OutOfMemory, Reason::OutOfMemory, false),
    (Obstacle::OutOfDescriptors, Reason::OutOfDescriptors, false),
];

impl Reason {
    /// The reason for an obstacle that this end has found.
    pub(crate) fn of_own(obstacle: Obstacle) -> Self {
        OBSTACLES.iter().find(|row| row.0 == obstacle).map_or(Self::PeerDeclined(obstacle), |row| row.1)
    }

    /// The reason for an obstacle that the peer has told of.
    pub(crate) fn of_peer(obstacle: Obstacle) -> Self {
        OBSTACLES
            .iter()
            .find(|row| row.0 == obstacle && row.2)
            .map_or(Self::PeerDeclined(obstacle), |row| row.1)
    }

    /// What the peer is told of this reason.
    pub(crate) fn obstacle(self) -> Obstacle {
        OBSTACLES.iter().find(|row| row.1.code() == self.code()).map_or(Obstacle::Other, |row| row.0)
    }

    /// The reason's code, which never changes, and its text for people.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::NoDevice => ("no_device", "no RDMA device for this address"),
            Self::NoListener => ("no_listener", "the peer has no RDMA listener on this port"),
            Self::NoAnswer => ("no_answer", "the peer did not answer over RDMA"),
            Self::RecentlyNoAnswer => {
                ("recently_no_answer", "this host did not answer over RDMA in the last minute")
            }
            Self::IwarpPort => ("iwarp_port", "iWARP shares its ports with TCP, and no rule names this one"),
            Self::Loopback => ("loopback", "loopback address"),
            Self::BoundToInterface => ("bound_to_interface", "the socket is bound to an interface"),
            Self::OutOfMemory => {
                ("out_of_memory", "out of locked memory (see ulimit -l), other memory or queue pairs")
            }
            Self::OverQuota => {
                ("out_of_memory", "rsock has used its share of ulimit -v, ulimit -l or vm.max_map_count")
            }
            Self::ClientUsedTcp => ("client_used_tcp", "the client connected over TCP"),
            Self::NotBusy => ("not_busy", "not busy yet"),
            Self::NotPaying => ("not_paying", "recent connections here ended too soon to gain from a lane"),
            Self::GroupFull => ("out_of_memory", "no room for another lane to this peer process"),
            Self::Rendezvous => ("meeting", "looking for the peer"),
            Self::Settings => ("settings", "the settings say so"),
            Self::BadSettings => ("bad_settings", "a mistake in the settings (see rsock config)"),
            Self::Unseen => ("unseen", "not seen by rsock: inherited, or made past its hooks"),
            Self::PeerHasNoRsock => ("peer_has_no_rsock", "the peer has no rsock, or does not want a lane"),
            Self::OtherHost => ("other_host", "the peer is not in this host's network namespace"),
            Self::NoKey => ("no_key", "no key, and the peer is not in a trusted subnet"),
            Self::NotOnLink => ("not_on_link", "the peer is not on-link, private or in rdma_subnets"),
            Self::ControlBlocked => (
                "control_blocked",
                "a firewall blocks rsock's control connection to the client (see control_ports)",
            ),
            Self::Translated => ("translated", "the two ends see different addresses, as behind NAT"),
            Self::PeerDeclined(_) => ("peer_declined", "the peer declined: "),
            Self::NoRoute => ("no_route", "no route between this host's RDMA addresses and the peer's"),
            Self::PathMtu => ("path_mtu", "the RDMA path drops full-size packets (an MTU mismatch)"),
            Self::Protected => ("protected", "protected by IPsec, a tunnel or a TCP signature"),
            Self::FailedProof => ("failed_proof", "the peer failed to prove that it holds the other end"),
            Self::NoSocketDiagnostics => ("no_socket_diagnostics", "no sock_diag in this kernel or sandbox"),
            Self::OutOfDescriptors => ("out_of_descriptors", "out of descriptors (see ulimit -n)"),
            Self::Bypassed => ("bypassed", "the program also uses the socket past rsock"),
            Self::SharedWithAnotherProcess => ("shared_with_another_process", "used by two processes"),
            Self::PeerLeft => ("peer_left", "the peer left the lane"),
            Self::Unreliable => ("unreliable", "the RDMA path has failed, and is being tried again"),
            Self::AnchorSilent => {
                ("anchor_silent", "the TCP connection's packets are being dropped, as by a firewall")
            }
            Self::Closed => ("closed", "closed"),
            Self::Reset => ("reset", "reset, since bytes on the lane could reach nobody"),
            Self::Exposed(_) => ("exposed", "exposed by "),
            Self::Other(_) => ("error", ""),
        }
    }

    /// The `reason_code` of the JSON output.
    pub fn code(self) -> &'static str {
        self.names().0
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.names().1)?;
        match self {
            Self::Exposed(cause) => f.write_str(cause.name()),
            Self::PeerDeclined(Obstacle::Version) => f.write_str("it has another version of rsock"),
            Self::PeerDeclined(Obstacle::NoKey) => f.write_str("it has no key, and does not trust this host"),
            Self::PeerDeclined(Obstacle::Other) => f.write_str("see rsock status there"),
            Self::PeerDeclined(obstacle) => Self::of_own(*obstacle).fmt(f),
            Self::Other(errno) => errno.fmt(f),
            _ => Ok(()),
        }
    }
}
