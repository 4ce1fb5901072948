//! Calls that the kernel makes on a watched socket. Each is announced first, since a lane could not wake a thread
//! that sleeps in the kernel. Its bytes are counted afterwards.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use libc::{POLLOUT, POLLWRNORM, pollfd};
use smallvec::SmallVec;

use super::anchor::{Anchor, Phase};
use super::fall_back;
use crate::fd::downcast;
use crate::fd::fork_owner::Use;
use crate::fd::table::{self, Kind};
pub use crate::lane::Way;
use crate::runtime::{Outcome, Stop, guard};
use crate::status::Reason;
use crate::sys::Errno;

/// A call that a thread is making in the kernel. It ends when this is dropped, as it also is if the thread is
/// cancelled.
#[derive(Default)]
pub struct KernelCall {
    announced: SmallVec<[(Arc<Anchor>, Way); 4]>,
    /// The bytes that the call moved, if it was a read or write.
    moved: usize,
}

impl KernelCall {
    /// Ends a read or write that moved this many bytes.
    pub fn count(mut self, moved: usize) {
        self.moved = moved;
    }

    /// Adds one socket to the call. Returns false if the library must make the call after all.
    fn announce(&mut self, fd: RawFd, ways: &[Way]) -> Outcome<bool> {
        let Some(anchor) = table::get(fd).and_then(downcast::<Anchor>) else { return Ok(true) };
        take_ownership(&anchor)?;
        for way in ways {
            anchor.traffic.enter(*way);
            self.announced.push((anchor.clone(), *way));
        }
        let phase = anchor.phase();
        anchor.route_as(fd, phase);
        Ok(phase != Phase::Managed)
    }

    fn end(&mut self) {
        for (anchor, way) in std::mem::take(&mut self.announced) {
            anchor.traffic.count(way, self.moved);
            anchor.traffic.leave(way);
            if self.moved > 0 {
                anchor.count_call(self.moved);
            }
        }
    }
}

impl Drop for KernelCall {
    fn drop(&mut self) {
        if !self.announced.is_empty() {
            guard::enter(|| self.end());
        }
    }
}

/// Notes that this process uses the socket. If another has used it too, the socket falls back to TCP. Fails with
/// EAGAIN while that other process still has the lane.
fn take_ownership(anchor: &Anchor) -> Outcome<()> {
    let stays_on_tcp = || anchor.control.lock().tcp_reason.is_some();
    match anchor.fork_owner().filter(|_| anchor.phase() != Phase::Plain).map(|owner| owner.note_use()) {
        None => {}
        Some(Use::Wait) => return Err(Errno::AGAIN.into()),
        Some(Use::Mine) if anchor.lane.get().is_none() || anchor.lane().is_some() => {}
        Some(_) if anchor.phase() == Phase::Watched && anchor.lane().is_none() && stays_on_tcp() => {}
        Some(_) => anchor.begin_fallback(Reason::SharedWithAnotherProcess),
    }
    if anchor.busy_at.load(Relaxed) == 0 && anchor.phase() == Phase::Watched && !stays_on_tcp() {
        anchor.start_rendezvous();
    }
    Ok(())
}

/// Announces a call on these descriptors and directions. Returns `None` if the library must make the call.
#[inline]
pub fn begin(fds: impl Iterator<Item = (RawFd, &'static [Way])>) -> Option<KernelCall> {
    let mut kernel_call = KernelCall::default();
    let mut is_kernels = true;
    for (fd, ways) in fds {
        is_kernels &= match table::kind(fd) {
            Kind::Foreign | Kind::Plain | Kind::Closing => true,
            Kind::Native | Kind::Datagram | Kind::Managed => false,
            Kind::Watched => loop {
                match guard::run(|| kernel_call.announce(fd, ways)) {
                    Ok(is_watched) => break is_watched,
                    Err(Stop::Pass) => break true,
                    Err(Stop::Fail(_)) => fall_back::socket(fd, Reason::SharedWithAnotherProcess),
                }
            },
        };
    }
    is_kernels.then_some(kernel_call)
}

/// Announces a `poll` or `select`, as [`begin`] does.
#[inline]
pub fn begin_poll(fds: &[pollfd]) -> Option<KernelCall> {
    let ways = |events: i16| match (events & !POLLOUT != 0, events & (POLLOUT | POLLWRNORM) != 0) {
        (true, true) => &[Way::In, Way::Out][..],
        (false, true) => &[Way::Out],
        (_, false) => &[Way::In],
    };
    begin(fds.iter().map(|fd| (fd.fd, ways(fd.events))))
}

/// Notes that the program is about to depend on a socket in a call that does not wait for it.
#[inline]
pub fn note_use(fd: RawFd) {
    if table::kind(fd) == Kind::Watched {
        begin(std::iter::once((fd, &[][..])));
    }
}
