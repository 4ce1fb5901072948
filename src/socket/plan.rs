//! Which kinds of socket a preloaded program may get.
//!
//! Rules go by address, and `socket` is given none. So if any rule could ask for a native connection, every TCP
//! socket starts as a native one. It becomes an anchored one at `connect` or `listen`, if its address says so.

use std::sync::OnceLock;

use crate::config::{Transport, settings};
use crate::rdma;
use crate::runtime::guard;
use crate::status;

/// The flags that may be added to the type of `socket`, and that `accept4` takes.
pub const CREATION_FLAGS: i32 = libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;

/// Whether these arguments of `socket` ask for TCP over IP.
pub fn is_tcp(domain: i32, kind: i32, protocol: i32) -> bool {
    let is_stream = kind & !CREATION_FLAGS == libc::SOCK_STREAM && matches!(protocol, 0 | libc::IPPROTO_TCP);
    is_stream && matches!(domain, libc::AF_INET | libc::AF_INET6)
}

/// Whether these arguments of `socket` ask for UDP over IP.
pub fn is_udp(domain: i32, kind: i32, protocol: i32) -> bool {
    let is_datagram = kind & !CREATION_FLAGS == libc::SOCK_DGRAM && matches!(protocol, 0 | libc::IPPROTO_UDP);
    is_datagram && matches!(domain, libc::AF_INET | libc::AF_INET6)
}

/// What a native or datagram socket may become.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    /// The socket comes from `rsocket()`. It uses only RDMA, and its port is not a TCP port.
    Api,
    /// The socket comes from `socket()`, and uses only RDMA.
    Strict,
    /// The socket comes from `socket()`, and uses TCP where it cannot use RDMA.
    Fallback,
}

#[derive(Clone, Copy, Default)]
pub struct Plan {
    pub has_lanes: bool,
    pub has_native: bool,
    pub has_datagrams: bool,
}

impl Plan {
    /// Returns this process's plan. The first call reads the settings.
    #[inline]
    pub fn get() -> Self {
        static PLAN: OnceLock<Plan> = OnceLock::new();
        PLAN.get()
            .copied()
            .unwrap_or_else(|| guard::within(|| Ok(*PLAN.get_or_init(Self::make))).unwrap_or_default())
    }

    fn make() -> Self {
        status::totals::join();
        let settings = settings();
        let wants_native = settings.may_use(Transport::is_native);
        let has_native =
            wants_native && status::check_seccomp().is_ok() && (settings.strict || rdma::is_available());
        if wants_native && !has_native && status::check_seccomp().is_ok() {
            status::log(format_args!("every native socket: tcp (this host has no RDMA device)"));
        }
        Self {
            // A summary counts only the sockets that are anchored, so it needs them even without lanes.
            has_lanes: settings.may_use(Transport::is_anchored) || status::totals::are_kept(),
            has_native,
            has_datagrams: settings.has_udp_rules() && status::check_seccomp().is_ok(),
        }
    }

    pub fn is_active(self) -> bool {
        self.has_lanes || self.has_native || self.has_datagrams
    }

    /// The policy for new TCP sockets, if they are to start as native ones.
    pub fn policy(self) -> Option<Policy> {
        self.has_native.then(|| if settings().strict { Policy::Strict } else { Policy::Fallback })
    }
}
