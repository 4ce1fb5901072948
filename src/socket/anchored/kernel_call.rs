//! Calls that the kernel makes on a watched socket. Each is announced, since a lane could not wake a
//! thread that sleeps there, and counted afterwards.

use std::os::fd::RawFd;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Anchor, Phase, fall_back};
use crate::config::settings;
use crate::lane::Use;
pub use crate::lane::Way;
use crate::runtime::{Outcome, Stop, guard};
use crate::socket::table::{self, Entry, Kind};
use crate::status::Reason;

/// A thread's stay in the kernel. It ends when dropped, by cancellation too.
#[derive(Default)]
pub struct KernelCall {
    places: SmallVec<[(Arc<Anchor>, Way); 4]>,
    /// For a read or write: the bytes that it moved.
    moved: Option<usize>,
}

impl KernelCall {
    pub fn count(mut self, moved: usize) {
        self.moved = (moved > 0).then_some(moved);
    }

    fn leave(&mut self) {
        for (anchor, way) in std::mem::take(&mut self.places) {
            anchor.traffic.count(way, self.moved.unwrap_or(0));
            anchor.traffic.leave(way);
            self.moved.into_iter().for_each(|moved| anchor.count_call(moved));
        }
    }

    /// False if the call is not the kernel's after all.
    fn enter(&mut self, fd: RawFd, ways: &[Way]) -> Outcome<bool> {
        let Some(Entry::Anchor(anchor)) = table::get(fd) else { return Ok(true) };
        anchor.note_use()?;
        for way in ways {
            anchor.traffic.enter(*way);
            self.places.push((anchor.clone(), *way));
        }
        let phase = anchor.phase();
        table::follow_phase(fd, &anchor, phase);
        Ok(phase != Phase::Managed)
    }
}

impl Drop for KernelCall {
    fn drop(&mut self) {
        if !self.places.is_empty() {
            guard::enter(|| self.leave());
        }
    }
}

impl Anchor {
    /// Fails with EAGAIN while another process has the lane.
    fn note_use(self: &Arc<Self>) -> Outcome<()> {
        let has_bar = || self.control.lock().bar.is_some();
        match self
            .traffic
            .fork_owner
            .get()
            .filter(|_| self.phase() != Phase::Plain)
            .map(|fork_owner| fork_owner.assert())
        {
            Some(Use::Wait) => return Err(crate::sys::Errno::AGAIN.into()),
            Some(Use::Mine) if self.lane.get().is_none() || self.lane().is_some() => {}
            Some(_) if self.phase() == Phase::Watched && self.lane().is_none() && has_bar() => {}
            Some(_) => self.begin_fallback(Reason::SharedWithAnotherProcess),
            None => {}
        }
        if settings().upgrade_after == 0 && self.phase() == Phase::Watched {
            self.handle_busy_from_the_start();
        }
        Ok(())
    }

    fn handle_busy_from_the_start(self: &Arc<Self>) {
        if self.control.lock().bar.is_none() {
            self.handle_busy();
        }
    }
}

/// Announces a call on these descriptors. `None` if one of them needs the library to carry it out.
pub fn begin(fds: impl Iterator<Item = (RawFd, &'static [Way])>) -> Option<KernelCall> {
    let mut kernel_call = KernelCall::default();
    let mut is_kernels = true;
    for (fd, ways) in fds {
        match table::kind(fd) {
            Kind::Foreign | Kind::Plain => {}
            Kind::Native | Kind::Datagram | Kind::Managed => is_kernels = false,
            Kind::Watched => loop {
                match guard::run(|| kernel_call.enter(fd, ways)) {
                    Ok(is_watched) => break is_kernels &= is_watched,
                    Err(Stop::Pass) => break,
                    Err(Stop::Fail(_)) => fall_back::socket(fd, Reason::SharedWithAnotherProcess),
                }
            },
        }
    }
    is_kernels.then_some(kernel_call)
}

/// Announces a `poll` or `select`, as [`begin`] does.
#[inline]
pub fn begin_poll(fds: &[libc::pollfd]) -> Option<KernelCall> {
    let ways = |events: i16| match (
        events & !libc::POLLOUT != 0,
        events & (libc::POLLOUT | libc::POLLWRNORM) != 0,
    ) {
        (true, true) => &[Way::In, Way::Out][..],
        (false, true) => &[Way::Out],
        (_, false) => &[Way::In],
    };
    begin(fds.iter().map(|fd| (fd.fd, ways(fd.events))))
}

/// The program is about to depend on this descriptor in some other way.
#[inline]
pub fn touch(fd: RawFd) {
    if table::kind(fd) == Kind::Watched {
        begin(std::iter::once((fd, &[][..])));
    }
}
