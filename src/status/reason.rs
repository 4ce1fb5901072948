//! Why a connection is on TCP.

use std::fmt;

use super::cause::FallbackCause;
use crate::proto::lane::Obstacle;
use crate::sys::{Errno, quota, thread};

/// Why a socket is on TCP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Reason {
    NoDevice,
    /// The peer is in another network namespace, and this end has neither RDMA nor the shared folder.
    OutOfReach,
    /// This end has the shared folder, and nobody there has the connection's other end.
    NotInFolder,
    /// A process that has the key could not show that it has the connection's other end.
    FailedChallenge,
    NoThread,
    /// The host had an RDMA device when this process made its first socket.
    DeviceHidden,
    /// The other end's owner has no id in this user namespace.
    UnmappedUser,
    HeldBack(Hindrance),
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
    /// The peer has not answered, which is all that can be known of one without rsock.
    PeerHasNoRsock,
    OtherHost,
    NoKey,
    /// The peer has a public address behind a router, and no setting names its subnet.
    NotOnLink,
    /// The client's port neither accepted nor refused the control connection.
    ControlBlocked,
    /// The two ends see different addresses for the connection.
    Translated,
    /// The peer runs rsock, and has said why it cannot use a lane.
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

/// Why a connection that has a lane is not using it just now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hindrance {
    /// A child that the program has spawned may still hold the socket.
    Child,
    /// The socket is in an epoll set on which the lane could wake nobody.
    Epoll,
    /// A thread is still in a call that it began before there was a lane.
    KernelCall,
    /// A lane that was full has given way to TCP, whose buffers are larger.
    SlowReader,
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
            thread::REFUSED => Self::NoThread,
            quota::EXCEEDED => Self::OverQuota,
            Errno::MFILE | Errno::NFILE | Errno::TOOMANYREFS => Self::OutOfDescriptors,
            other => Self::Other(other),
        }
    }
}

/// Each obstacle that the peer may be told of, and whether it concerns both ends alike.
const OBSTACLES: [(Obstacle, Reason, bool); 21] = [
    (Obstacle::NO_KEY, Reason::NoKey, false),
    (Obstacle::FAILED_PROOF, Reason::FailedProof, true),
    (Obstacle::UNKNOWN_CONNECTION, Reason::Translated, true),
    (Obstacle::PROTECTED, Reason::Protected, false),
    (Obstacle::NO_DEVICE, Reason::NoDevice, false),
    (Obstacle::NO_ROUTE, Reason::NoRoute, true),
    (Obstacle::NO_ANSWER, Reason::NoAnswer, true),
    (Obstacle::PATH_MTU, Reason::PathMtu, true),
    (Obstacle::FAILED, Reason::Unreliable, true),
    (Obstacle::OUT_OF_MEMORY, Reason::OutOfMemory, false),
    (Obstacle::OUT_OF_DESCRIPTORS, Reason::OutOfDescriptors, false),
    (Obstacle::SETTINGS, Reason::Settings, false),
    (Obstacle::NO_THREAD, Reason::NoThread, false),
    (Obstacle::BYPASSED, Reason::Bypassed, false),
    (Obstacle::SHARED, Reason::SharedWithAnotherProcess, false),
    (Obstacle::ANCHOR_SILENT, Reason::AnchorSilent, true),
    (Obstacle::OVER_QUOTA, Reason::OverQuota, false),
    (Obstacle::DEVICE_HIDDEN, Reason::DeviceHidden, false),
    (Obstacle::CHILD, Reason::HeldBack(Hindrance::Child), false),
    (Obstacle::EPOLL, Reason::HeldBack(Hindrance::Epoll), false),
    (Obstacle::KERNEL_CALL, Reason::HeldBack(Hindrance::KernelCall), false),
];

impl Reason {
    fn behind(obstacle: Obstacle) -> Option<Self> {
        let listed = OBSTACLES.iter().find(|row| row.0 == obstacle).map(|row| row.1);
        listed.or_else(|| FallbackCause::of(obstacle).map(Self::Exposed))
    }

    /// The reason for an obstacle that this end has found.
    pub(crate) fn of_own(obstacle: Obstacle) -> Self {
        Self::behind(obstacle).unwrap_or(Self::PeerDeclined(obstacle))
    }

    /// The reason for an obstacle that the peer has told of.
    pub(crate) fn of_peer(obstacle: Obstacle) -> Self {
        OBSTACLES
            .iter()
            .find(|row| row.0 == obstacle && row.2)
            .map_or(Self::PeerDeclined(obstacle), |row| row.1)
    }

    /// What the peer is told of this reason, if it is of any use there.
    pub(crate) fn told(self) -> Option<Obstacle> {
        match self {
            Self::Exposed(cause) => Some(cause.obstacle()),
            Self::GroupFull => Some(Obstacle::OUT_OF_MEMORY),
            _ => OBSTACLES.iter().find(|row| row.1 == self).map(|row| row.0),
        }
    }

    /// As [`Self::told`], where the peer must be told something.
    pub(crate) fn obstacle(self) -> Obstacle {
        self.told().unwrap_or(Obstacle::OTHER)
    }

    /// The reason's code, which never changes, and its text for people.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::NoDevice => ("no_device", "no RDMA device for this address"),
            Self::DeviceHidden => (
                "no_device",
                "the RDMA device is gone, or a chroot hides /dev/infiniband and /sys; run the program without it",
            ),
            Self::OutOfReach => (
                "no_device",
                "the peer is in another network namespace, and there is no RDMA device; on one host, share /run/rsock",
            ),
            Self::NotInFolder => (
                "other_host",
                "the peer did not answer in /run/rsock; it needs rsock, this host, that folder and the site key",
            ),
            Self::FailedChallenge => (
                "failed_challenge",
                "a process with the site key could not show that it holds the other end; rsock tries up to four times",
            ),
            Self::UnmappedUser => (
                "no_key",
                "this user namespace hides the peer's user; give both ends the site key, or turn PrivateUsers off",
            ),
            Self::NoThread => {
                ("no_thread", "rsock cannot start its thread; raise ulimit -u or the cgroup's pids.max")
            }
            Self::HeldBack(hindrance) => ("held_back", hindrance.text()),
            Self::NoListener => (
                "no_listener",
                "the peer has no RDMA listener on this port; run it under rsock, with the same transport",
            ),
            Self::NoAnswer => ("no_answer", "the peer did not answer over RDMA"),
            Self::RecentlyNoAnswer => {
                ("recently_no_answer", "this host did not answer over RDMA in the last minute")
            }
            Self::IwarpPort => ("iwarp_port", "iWARP shares its ports with TCP, and no rule names this one"),
            Self::Loopback => ("loopback", "loopback address"),
            Self::BoundToInterface => (
                "bound_to_interface",
                "the socket is bound to an interface (SO_BINDTODEVICE); bind to an address instead",
            ),
            Self::OutOfMemory => {
                ("out_of_memory", "out of locked memory (see ulimit -l), other memory or queue pairs")
            }
            Self::OverQuota => {
                ("out_of_memory", "rsock has used its share of ulimit -v, ulimit -l or vm.max_map_count")
            }
            Self::ClientUsedTcp => (
                "client_used_tcp",
                "the client connected over TCP; run it under rsock, with the same transport",
            ),
            Self::NotBusy => ("not_busy", "not busy yet"),
            Self::NotPaying => ("not_paying", "recent connections here ended too soon to gain from a lane"),
            Self::GroupFull => ("out_of_memory", "no room for another lane to this peer process"),
            Self::Rendezvous => ("meeting", "the peer has not answered yet; it needs rsock too"),
            Self::Settings => ("settings", "the settings choose TCP (see rsock config)"),
            Self::BadSettings => ("bad_settings", "a mistake in the settings (see rsock config)"),
            Self::Unseen => (
                "unseen",
                "its bytes pass no hook: it was inherited, or is used through io_uring or direct system calls",
            ),
            Self::PeerHasNoRsock => (
                "peer_has_no_rsock",
                "the peer did not answer; run it under rsock, or see rsock status there",
            ),
            Self::OtherHost => ("other_host", "the peer is not in this host's network namespace"),
            Self::NoKey => ("no_key", "this process can read no site key (see rsock key)"),
            Self::NotOnLink => (
                "not_on_link",
                "the peer is not on a local or private network; add its subnet to rdma_subnets",
            ),
            Self::ControlBlocked => (
                "control_blocked",
                "a firewall blocks rsock's control connection to the client (see control_ports)",
            ),
            Self::Translated => (
                "translated",
                "the two ends see different addresses, as behind NAT; connect to the server's own address",
            ),
            Self::PeerDeclined(_) => ("peer_declined", "the peer declined: "),
            Self::NoRoute => (
                "no_route",
                "no route between this host's RDMA addresses and the peer's; try rsock doctor on both",
            ),
            Self::PathMtu => (
                "path_mtu",
                "the RDMA path drops full-size packets; set the same MTU on both hosts and the switches",
            ),
            Self::Protected => ("protected", "protected by IPsec, a tunnel or a TCP signature"),
            Self::FailedProof => ("failed_proof", "the peer failed to prove that it holds the other end"),
            Self::NoSocketDiagnostics => (
                "no_socket_diagnostics",
                "no sock_diag in this kernel or sandbox; allow AF_NETLINK, or give both ends the site key",
            ),
            Self::OutOfDescriptors => ("out_of_descriptors", "out of descriptors (see ulimit -n)"),
            Self::Bypassed => (
                "bypassed",
                "the program also uses the socket through direct system calls; use the C library's",
            ),
            Self::SharedWithAnotherProcess => {
                ("shared_with_another_process", "two processes use the socket after a fork; only one may")
            }
            Self::PeerLeft => ("peer_left", "the peer went back to TCP; see rsock status there"),
            Self::Unreliable => ("unreliable", "the RDMA path has failed, and is being tried again"),
            Self::AnchorSilent => {
                ("anchor_silent", "the TCP connection's packets are being dropped, as by a firewall")
            }
            Self::Closed => ("closed", "closed"),
            Self::Reset => ("reset", "reset, since bytes that were on the lane could not be delivered"),
            Self::Exposed(_) => ("exposed", ""),
            Self::Other(_) => ("error", ""),
        }
    }

    /// The `reason_code` of the JSON output.
    pub fn code(self) -> &'static str {
        self.names().0
    }
}

impl Hindrance {
    fn text(self) -> &'static str {
        match self {
            Self::Child => {
                "a child from posix_spawn, system or popen may hold the socket; make it close-on-exec"
            }
            Self::Epoll => {
                "an EPOLLONESHOT entry from before the lane has not been armed again; re-arm or remove it"
            }
            Self::KernelCall => {
                "a thread is still in a call that it began before the lane; the lane starts when that returns"
            }
            Self::SlowReader => "the reader has fallen behind; the lane starts again once it has caught up",
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.names().1)?;
        match self {
            Self::Exposed(cause) => cause.fmt(f),
            Self::PeerDeclined(Obstacle::VERSION) => f.write_str("it has another version of rsock"),
            Self::PeerDeclined(obstacle) => match Self::behind(*obstacle) {
                Some(reason) => reason.fmt(f),
                None => f.write_str("see rsock status there"),
            },
            Self::Other(errno) => errno.fmt(f),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_peer_is_told_reads_back_whole_and_fits_a_status_row() {
        let told: Vec<_> = (1..128)
            .map(Obstacle)
            .filter_map(|obstacle| Some((obstacle, Reason::behind(obstacle)?)))
            .collect();
        assert!(told.iter().any(|(_, reason)| *reason == Reason::Exposed(FallbackCause::NegativeTimeout)));
        for (obstacle, reason) in told {
            assert_eq!(reason.told(), Some(obstacle));
            let there = Reason::of_peer(obstacle).to_string();
            assert!(there.ends_with(&reason.to_string()) && there.len() <= 128, "{there}");
        }
        assert_eq!(Reason::of_peer(Obstacle(127)).to_string(), "the peer declined: see rsock status there");
    }
}
