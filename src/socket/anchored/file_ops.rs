//! An anchored socket as a file in the descriptor table: its readiness, and the end of its descriptors.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;

use libc::pollfd;

use super::anchor::{Anchor, Phase};
use crate::config::{Transport, settings};
use crate::fd::fork_owner::ForkOwner;
use crate::fd::readiness::{Hint, Reported};
use crate::fd::{Backing, File, FileOps, Kind};
use crate::lane::LaneState;
use crate::runtime::notify::Events;
use crate::runtime::wait::Turn;
use crate::status::Reason;
use crate::sys::kernel;

fn to_events(events: i16) -> Events {
    Events::from(events as u16)
}

impl FileOps for Anchor {
    #[inline]
    fn file(&self) -> &File {
        &self.file
    }

    fn kind(&self) -> Kind {
        Kind::Watched
    }

    fn backing(&self) -> Backing {
        if self.phase() == Phase::Managed { Backing::Both } else { Backing::Kernel }
    }

    fn needs_completions(&self) -> bool {
        self.phase() == Phase::Managed
    }

    /// A lane's readiness cannot be told apart from the kernel's, so only `poll` and `epoll` below give it.
    fn events(&self) -> Events {
        0
    }

    fn kernel_interest(&self, fd: &pollfd) -> Option<i16> {
        self.managing_lane().map_or(Some(fd.events), |lane| lane.watch(to_events(fd.events), false))
    }

    fn poll(&self, fd: &pollfd, asked: Option<&pollfd>, turn: &mut Turn) -> Events {
        let from_kernel = asked.map_or(0, |asked| asked.revents);
        let Some(lane) = self.managing_lane() else {
            // If the lane has just ended, the kernel was asked the lane's question and not the program's.
            let is_stale = asked.is_some_and(|asked| (asked.fd, asked.events) != (fd.fd, fd.events));
            return to_events(if is_stale { kernel::events_now(fd.fd, fd.events) } else { from_kernel });
        };
        self.check_epoll_sets();
        turn.needs_completions();
        let hint = if from_kernel == 0 { Hint::Quiet } else { Hint::Ready };
        lane.events(to_events(fd.events), hint, turn.is_before_sleep())
    }

    fn epoll(&self, wanted: Events, hint: Hint, edge: Option<&mut Reported>) -> Events {
        match (self.managing_lane(), edge) {
            (Some(lane), Some(reported)) => lane.edge(wanted, hint, reported),
            (Some(lane), None) => lane.events(wanted, hint, true),
            (None, _) => self.file.kernel_events(wanted),
        }
    }

    fn is_switchable(&self) -> bool {
        true
    }

    fn is_shared(&self) -> bool {
        self.fork_owner().is_some()
    }

    fn is_contested(&self) -> bool {
        self.fork_owner().is_some_and(ForkOwner::is_contested)
    }

    fn was_handed_back(&self) -> bool {
        self.lane().is_none() && self.fork_owner().is_some_and(ForkOwner::is_handed_back)
    }

    fn return_to_kernel(&self) {
        self.begin_fallback(Reason::SharedWithAnotherProcess);
    }

    fn lose(&self, fd: RawFd) {
        let mut fds = self.file.fds.lock();
        fds.retain(|other| *other != fd);
        if let Some(lane) = self.lane() {
            lane.set_fd(fds.first().copied().unwrap_or(-1));
        }
    }

    /// Every way in which a number stops standing for the socket comes through here. The last descriptor stays
    /// listed, since closing the lane needs it.
    fn release(&self, fd: RawFd) {
        let mut fds = self.file.fds.lock();
        let Some(other) = fds.iter().copied().find(|other| *other != fd) else {
            drop(fds);
            self.finish(false);
            return;
        };
        fds.retain(|other| *other != fd);
        if let Some(lane) = self.lane() {
            lane.set_fd(other);
        }
    }
}

impl Anchor {
    /// Ends this process's use of the socket, at its last `close` or at exit.
    pub fn finish(&self, is_exiting: bool) {
        let mut control = self.control.lock();
        let may_have_lane = self.transport.is_some() || settings().may_use(Transport::is_anchored);
        let untried = if self.is_busy() && control.deserving_since.is_some() {
            Reason::NotPaying
        } else {
            Reason::NotBusy
        };
        let mut reason = control.tcp_reason.unwrap_or(if may_have_lane { untried } else { Reason::Settings });
        if let Some(lane) = self.lane() {
            control.has_had_lane |= lane.state() == LaneState::Linked;
            lane.close(is_exiting);
            // An offer that was not taken says nothing about the peer.
            if control.has_had_lane || control.rendezvous_count > 0 {
                reason = match lane.state() {
                    // The search was still going on.
                    LaneState::Over(Reason::PeerHasNoRsock) if control.is_searching => {
                        *control.tcp_reason.insert(Reason::Rendezvous)
                    }
                    LaneState::Over(reason) => reason,
                    _ => Reason::Closed,
                };
            }
            // Another process may go on using an epoll set that we have changed, so the set must be put back.
            if self.is_shared() && !is_exiting && !lane.has_link() {
                self.set_phase(Phase::Plain);
            }
        }
        if !is_exiting {
            self.complete_handover(&control);
        }
        if control.tcp_reason.is_some() {
            self.add_to_totals(&mut control, reason);
        }
        if self.fork_owner().is_none_or(ForkOwner::is_mine) || self.lane().is_some() {
            if self.phase() != Phase::Plain {
                self.report(&mut control, reason);
            }
            self.add_to_totals(&mut control, reason);
            self.count_end(&mut control, reason);
            self.add_to_history(&control);
        }
        self.busy_at.store(u64::MAX, Relaxed);
        // The server may have found the connection busy, and be about to dial.
        if let Some(listening) = control.listening.take().filter(|_| self.is_busy() && !is_exiting) {
            listening.linger();
        }
        if let Some(owner) = self.fork_owner() {
            owner.release();
        }
    }
}
