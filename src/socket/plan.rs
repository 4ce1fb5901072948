//! Which kind of socket a preloaded program gets.
//!
//! Rules go by address, which is not known at `socket`. If any could ask for a native connection, every TCP
//! socket starts as a native one, and becomes an anchored one when its address says so.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::OnceLock;

use super::table::{self, Entry};
use super::{Mode, Policy, anchored, epoll, fork_scheme};
use crate::config::{Transport, settings};
use crate::rdma::{self, Protocol};
use crate::runtime::guard;
use crate::status::{self, Reason};

#[derive(Clone, Copy, Default)]
pub struct Plan {
    pub has_lanes: bool,
    pub has_native: bool,
    pub has_datagrams: bool,
}

impl Plan {
    /// The first call reads the settings.
    #[inline]
    pub fn get() -> Self {
        static PLAN: OnceLock<Plan> = OnceLock::new();
        PLAN.get()
            .copied()
            .unwrap_or_else(|| guard::within(|| Ok(*PLAN.get_or_init(Self::make))).unwrap_or_default())
    }

    fn make() -> Self {
        status::tally::join();
        let (settings, wants_native) = (settings(), settings().may_use(Transport::is_native));
        let has_native =
            wants_native && status::check_seccomp().is_ok() && (settings.strict || rdma::is_available());
        if wants_native && !has_native && status::check_seccomp().is_ok() {
            status::log(format_args!("every native socket: tcp (this host has no RDMA device)"));
        }
        // Only a watched socket is counted for a summary.
        let has_lanes = settings.may_use(Transport::is_anchored) || status::tally::is_kept();
        Self {
            has_lanes,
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

/// Applies the rules to a new socket that is about to connect to `address`, or to listen there.
pub(super) fn choose(fd: RawFd, is_client: bool, address: impl FnOnce() -> Option<SocketAddr>) {
    guard::enter(|| {
        let Ok(socket) = table::socket(fd) else { return };
        let Some(address) =
            address().filter(|_| socket.policy != Policy::Api && socket.mode() == Mode::Fresh)
        else {
            return;
        };
        match settings().transport_for(address.ip(), address.port()) {
            Transport::Rsocket if settings().fork_scheme => fork_scheme::begin(&socket, is_client),
            Transport::Rsocket => {}
            Transport::Sdp => socket.options.lock().tuning.protocol = Protocol::Sdp,
            transport => {
                match transport.is_anchored().then(|| anchored::new_entry(fd, is_client, None)).flatten() {
                    Some(anchor) => epoll::carry_over(&Entry::Socket(socket), anchor, |fd, anchor| {
                        table::insert(fd, anchor.clone())
                    }),
                    None => socket.leave_to_tcp(fd, is_client.then_some(address), Reason::Settings),
                }
            }
        }
    });
}
