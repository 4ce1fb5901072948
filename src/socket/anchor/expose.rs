//! Returning streams to TCP, before the program does something that only the kernel can carry out.
//!
//! These calls wait, outside the guard, until every unread byte is with the kernel. The lane bounds the wait.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rustix::io::{FdFlags, fcntl_getfd};

use super::{Anchor, IS_BARRED, Phase};
use crate::runtime::{guard, progress};
use crate::socket::lifecycle;
use crate::socket::table::{self, Entry};
use crate::status::{Exposure, Reason};
use crate::sys::{kernel, process, tcp};
use crate::transport::lane::{self, Holder, Path, Use};

/// How often another process is asked to retire its lane, and for how long.
const RING_EVERY: Duration = Duration::from_millis(100);
const CLAIM_LIMIT: Duration = Duration::from_secs(35);

impl Anchor {
    /// Whether it has a lane, or may get one.
    pub(super) fn is_candidate(&self) -> bool {
        let has_claim = self.traffic.claim.get().is_some();
        self.phase() != Phase::Plain
            && (has_claim || self.lane.get().is_some() || self.control.lock().bar.is_none())
    }

    pub(super) fn begin_exposure(self: &Arc<Self>, reason: Reason) {
        let mut control = self.control.lock();
        if self.phase() == Phase::Plain {
            return;
        }
        let reason = *control.bar.get_or_insert(reason);
        if let Some(lane) = self.lane() {
            lane.retire(reason);
        }
        self.traffic.claim.get().into_iter().for_each(|claim| claim.contest());
        drop(control);
        self.settle();
    }

    /// True once the kernel has the whole stream.
    fn settle(self: &Arc<Self>) -> bool {
        if let Some(lane) = self.lane() {
            let is_settled = lane.is_settled(true);
            self.clone().follow();
            return is_settled;
        }
        let mut control = self.control.lock();
        let is_settled = self.traffic.claim.get().is_none_or(|claim| claim.assert() != Use::Wait);
        // One that is not busy stays watched, so that `--strict` hears if it becomes so.
        if is_settled && (self.phase() == Phase::Managed || self.lane.get().is_some()) {
            self.end(&mut control, Reason::SharedWithAnotherProcess);
        }
        is_settled
    }

    /// Asks the process that has the lane for it. If it is gone, so are the lane's bytes.
    fn press_claim(&self, has_waited_enough: bool) {
        let Some(claim) = self.traffic.claim.get().filter(|_| self.lane().is_none()) else { return };
        if has_waited_enough || !claim.ring() {
            self.file.fds.lock().first().into_iter().for_each(|fd| tcp::abort(*fd));
            claim.end();
            self.control.lock().bar = Some(Reason::Reset);
        }
    }
}

/// Naps until `is_done`, which runs inside the guard.
pub(super) fn wait_until(mut is_done: impl FnMut() -> bool) {
    let mut pause = Duration::from_micros(20);
    let mut attempt = || {
        progress::drive();
        Ok(is_done())
    };
    while guard::run(&mut attempt) == Ok(false) {
        process::nap(pause);
        pause = (pause * 2).min(Duration::from_millis(2));
    }
}

/// Exposes the sockets that `choose` lists. All of them retire at once.
fn chosen(reason: Reason, choose: impl FnOnce() -> Vec<Arc<Anchor>>) {
    if !lifecycle::is_in_use() || guard::is_inside() || process::is_borrowed() {
        return;
    }
    let (mut choose, mut waiting) = (Some(choose), Vec::new());
    let (start, mut next_ring) = (Instant::now(), Duration::ZERO);
    wait_until(|| {
        if let Some(choose) = choose.take() {
            waiting = choose();
            waiting.iter().for_each(|anchor| anchor.begin_exposure(reason));
        }
        waiting.retain(|anchor| !anchor.settle());
        if start.elapsed() >= next_ring {
            next_ring += RING_EVERY;
            waiting.iter().for_each(|anchor| anchor.press_claim(next_ring > CLAIM_LIMIT));
        }
        waiting.is_empty()
    });
}

/// An epoll set stands for the sockets in it.
fn anchors_behind(fd: RawFd) -> Vec<Arc<Anchor>> {
    match table::get(fd) {
        Some(Entry::Anchor(anchor)) => vec![anchor],
        Some(Entry::Epoll(set)) => set.anchors().into_iter().map(|(_, anchor)| anchor).collect(),
        _ => Vec::new(),
    }
}

#[inline]
pub fn socket(fd: RawFd, reason: Reason) {
    if table::is_tracked(fd) {
        chosen(reason, || anchors_behind(fd));
    }
}

fn those(reason: Reason, is_chosen: impl Fn(RawFd, &Anchor) -> bool) {
    let pick = |(fd, anchor): (RawFd, Arc<Anchor>)| is_chosen(fd, &anchor).then_some(anchor);
    chosen(reason, || {
        table::anchors().filter(|(_, anchor)| anchor.phase() != Phase::Plain).filter_map(pick).collect()
    });
}

fn is_inherited(fd: RawFd) -> bool {
    fcntl_getfd(kernel::borrow(fd)).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC))
}

/// A child is about to run another program, with no hook in between.
pub fn inherited(reason: Reason) {
    those(reason, |fd, _| is_inherited(fd));
}

/// This process is about to run another program, which ends its lanes too.
pub fn at_exec(reason: Reason) {
    those(reason, |fd, anchor| anchor.lane().is_some() || is_inherited(fd));
}

/// The lanes that this process has, or those of one kind.
pub fn lanes(reason: Reason, only: Option<Path>) {
    those(reason, |_, anchor| anchor.lane().is_some_and(|lane| only.is_none_or(|path| path == lane.path)));
}

/// The kernel ties queue pairs to credentials, and the key may be out of reach afterwards.
pub fn before_new_credentials() {
    if super::is_enabled() {
        guard::visit(lane::prepare);
        lanes(Reason::Exposed(Exposure::Credentials), Some(Path::Rdma));
        lifecycle::settle(false);
    }
}

pub fn all(reason: Reason) {
    those(reason, |_, _| true);
}

/// As [`all`], and later sockets too.
pub fn for_good(reason: Reason) {
    if guard::is_inside() {
        return;
    }
    if !IS_BARRED.swap(true, SeqCst) && super::is_enabled() {
        guard::visit(|| crate::status::log(format_args!("every socket from now on: tcp ({reason})")));
    }
    all(reason);
}

/// Waits for the lanes that are on their way out, those of closed sockets above all.
pub fn finish_leaving() {
    wait_until(|| {
        let mut is_done = true;
        lane::for_each(|lane| is_done &= !lane.is_leaving());
        is_done
    });
}

/// Whether a child could get hold of a socket that has a lane, or may get one.
pub fn has_candidates() -> bool {
    lifecycle::is_in_use()
        && guard::run(|| Ok(table::anchors().any(|(_, anchor)| anchor.is_candidate()))) == Ok(true)
}
