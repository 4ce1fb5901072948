//! Applies the settings' rules to a preloaded program's socket, once its address is known.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;

use super::fork_scheme;
use super::socket::{Mode, Socket};
use crate::config::{Transport, settings};
use crate::fd::table::{self, Kind};
use crate::fd::{downcast, epoll};
use crate::rdma::Protocol;
use crate::runtime::guard;
use crate::socket::anchored::Anchor;
use crate::socket::plan::Policy;
use crate::status::Reason;

/// Chooses the transport of a new native socket that is about to connect to `address`, or to listen there. An
/// anchored socket may take its place. Any other descriptor is left as it is.
pub fn apply_rules(fd: RawFd, is_client: bool, address: impl FnOnce() -> Option<SocketAddr>) {
    if table::kind(fd) != Kind::Native {
        return;
    }
    guard::enter(|| {
        let Some(socket): Option<Arc<Socket>> = table::get(fd).and_then(downcast) else { return };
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
                if transport.is_anchored()
                    && let Some(anchor) = Anchor::new(fd, is_client, None)
                {
                    epoll::carry_over(socket, |fd| table::insert(fd, anchor.clone()));
                } else {
                    socket.fall_back(fd, is_client.then_some(address), Reason::Settings);
                }
            }
        }
    });
}
