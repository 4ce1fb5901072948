//! Tells the user what has become of a socket that was to be native.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;

use super::{Mode, Socket};
use crate::rdma::Transport;
use crate::status::board::{Card, Facts};
use crate::status::{Reason, tally};
use crate::sys::verbs::device_text;
use crate::sys::{sockaddr, tcp};

/// Puts a native connection on the board.
pub(super) fn show(fd: RawFd, transport: &dyn Transport) {
    let about = transport.description();
    let (device, path) = (device_text(&about.device), Ok(about.tuning.protocol.transport()));
    transport.card().show(fd, &Facts { local: about.local, peer: about.peer, device, path });
}

impl Socket {
    /// `peer` is `None` for a listener.
    pub(super) fn leave_to_tcp(&self, fd: RawFd, peer: Option<SocketAddr>, reason: Reason) {
        let (_, card) = self.fallback.get_or_init(|| (reason, Card::default()));
        if let (Some(peer), Ok(local)) = (peer, sockaddr::name_of(fd)) {
            card.show(fd, &Facts { local, peer, device: "", path: Err(reason) });
        }
        self.set_mode(Mode::Tcp);
    }

    /// Adds its bytes to the summary, once.
    pub(super) fn tally(&self, fd: RawFd) {
        match (self.stream.get().map(|stream| &stream.transport), self.fallback.get()) {
            _ if !tally::is_kept() || self.is_tallied.swap(true, Relaxed) => {}
            (Some(transport), _) if transport.is_here() => {
                tally::add(
                    Ok(transport.description().tuning.protocol.transport()),
                    transport.card().fast().iter().sum(),
                );
            }
            (None, Some((reason, _))) => {
                tally::add(Err(*reason), tcp::Info::of(fd).map_or(0, |info| info.moved()))
            }
            _ => {}
        }
    }
}
