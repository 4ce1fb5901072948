//! Returning streams to TCP, before the program does something that only the kernel can carry out.
//!
//! These calls wait, outside the guard, until every unread byte is with the kernel. The lane bounds the wait.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::{Anchor, IS_BARRED, Phase};
use crate::lane::{self, Holder, Path, Use};
use crate::runtime::{guard, progress};
use crate::socket::epoll::{self, Item};
use crate::socket::lifecycle;
use crate::socket::table::{self, Entry, Kind};
use crate::status::{FallbackCause, Reason};
use crate::sys::{kernel, own_fd, process, tcp};

/// How often another process is asked to retire its lane, and for how long.
const RING_EVERY: Duration = Duration::from_millis(100);
const CLAIM_LIMIT: Duration = Duration::from_secs(35);
/// How long `close` waits for a lane to end, where an epoll set could otherwise report the closed socket.
const CLOSE_LIMIT: Duration = Duration::from_millis(500);

impl Anchor {
    /// Whether it has a lane, or may get one.
    pub(super) fn is_candidate(&self) -> bool {
        let has_fork_owner = self.traffic.fork_owner.get().is_some();
        self.phase() != Phase::Plain
            && (has_fork_owner || self.lane.get().is_some() || self.control.lock().bar.is_none())
    }

    pub(super) fn begin_fallback(self: &Arc<Self>, reason: Reason) {
        let mut control = self.control.lock();
        if self.phase() == Phase::Plain {
            return;
        }
        let reason = *control.bar.get_or_insert(reason);
        if let Some(lane) = self.lane() {
            lane.fall_back(reason);
        }
        self.traffic.fork_owner.get().into_iter().for_each(|fork_owner| fork_owner.contest());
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
        let is_settled =
            self.traffic.fork_owner.get().is_none_or(|fork_owner| fork_owner.assert() != Use::Wait);
        // One that is not busy stays watched, so that `--strict` hears if it becomes so.
        if is_settled && (self.phase() == Phase::Managed || self.lane.get().is_some()) {
            self.end(&mut control, Reason::SharedWithAnotherProcess);
        }
        is_settled
    }

    /// [`Self::settle`] for a child of `vfork`. Its descriptors are not the ones that the lane knows, so it leaves
    /// the work to its parent's progress thread.
    fn settle_through_parent(&self, reason: Reason) -> bool {
        let reason = *self.control.lock().bar.get_or_insert(reason);
        let fork_owner = self.traffic.fork_owner.get().inspect(|fork_owner| fork_owner.contest());
        match self.lane() {
            Some(lane) => lane.request_fallback(reason),
            None => fork_owner.is_none_or(|fork_owner| fork_owner.assert() != Use::Wait),
        }
    }

    /// Asks the process that has the lane for it.
    ///
    /// If that process is gone, the peer still reads what it left on the lane, and resends what it had not read. It
    /// is given until the next ring for that. Where more is lost, the process had set the socket to reset at its close.
    fn press_claim(&self, waited: Duration) {
        let Some(fork_owner) = self.traffic.fork_owner.get().filter(|_| self.lane().is_none()) else {
            return;
        };
        if waited > CLAIM_LIMIT || !fork_owner.ring() {
            let fd = self.file.fds.lock().first().copied();
            if let Some(fd) = fd.filter(|fd| waited > CLAIM_LIMIT || tcp::resets_at_close(*fd)) {
                tcp::abort(fd);
                self.control.lock().bar = Some(Reason::Reset);
            } else if waited < RING_EVERY {
                return;
            }
            fork_owner.end();
        }
    }

    /// How long a `close` of `fd` should wait for the lane to end, if it cannot leave that to the progress thread.
    fn close_limit(&self, fd: RawFd) -> Option<Duration> {
        let items = self.file.items.lock().clone();
        if self.file.fds.lock().len() > 1 {
            // An epoll item outlives its number, but can be handed back to the kernel only while that is open.
            items.iter().filter(|item| item.has_token_at(fd)).for_each(Item::follow_backing);
            return items.iter().any(|item| item.has_token_at(fd)).then_some(CLOSE_LIMIT);
        }
        self.lane().filter(|lane| lane.has_link() && !self.file.pin.lock().is_held())?;
        // The lane would keep the socket open through a descriptor of its own.
        if !own_fd::is_any_free() {
            return Some(Duration::MAX);
        }
        // The kernel goes on reporting a socket that is open in any way. It has this one under the program's own
        // data if it never moved, or must get it back so because another process may share the set.
        let is_shared = self.is_shared();
        items
            .iter()
            .any(|item| item.is_registered() && (is_shared || !item.is_managed()))
            .then_some(CLOSE_LIMIT)
    }
}

/// Naps until `is_done`, which runs inside the guard.
pub(super) fn wait_until(mut is_done: impl FnMut() -> bool) {
    let is_vfork_child = guard::is_vfork_child();
    let mut pause = Duration::from_micros(20);
    let mut attempt = || {
        if is_vfork_child {
            return guard::within(|| Ok(is_done())).unwrap_or(true);
        }
        let driven = guard::run(|| {
            progress::drive();
            Ok(is_done())
        });
        driven.unwrap_or(true)
    };
    while !attempt() {
        process::nap(pause);
        pause = (pause * 2).min(Duration::from_millis(2));
    }
}

/// Exposes the sockets that `choose` lists. All of them retire at once.
fn chosen(reason: Reason, choose: impl FnOnce() -> Vec<Arc<Anchor>>) {
    let is_vfork_child = guard::is_vfork_child();
    if !lifecycle::is_in_use() || guard::is_inside() || (process::is_borrowed() && !is_vfork_child) {
        return;
    }
    let (mut choose, mut waiting) = (Some(choose), Vec::new());
    let (start, mut next_ring) = (Instant::now(), Duration::ZERO);
    wait_until(|| {
        if let Some(choose) = choose.take() {
            waiting = choose();
            if !is_vfork_child {
                waiting.iter().for_each(|anchor| anchor.begin_fallback(reason));
            }
        }
        waiting.retain(
            |anchor| !if is_vfork_child { anchor.settle_through_parent(reason) } else { anchor.settle() },
        );
        if start.elapsed() >= next_ring {
            next_ring += RING_EVERY;
            waiting.iter().for_each(|anchor| anchor.press_claim(next_ring - RING_EVERY));
        }
        // The parent of a `vfork` may have been killed.
        let is_done = waiting.is_empty() || (is_vfork_child && next_ring > CLAIM_LIMIT);
        if is_done {
            waiting = Vec::new();
        }
        is_done
    });
}

/// A child of `vfork` cannot use a lane, so whatever it does with a socket returns that to TCP.
#[inline]
pub fn if_in_vfork_child(fd: RawFd) {
    if guard::is_vfork_child() {
        socket(fd, Reason::SharedWithAnotherProcess);
    }
}

/// Ends the lane of a socket that is about to be closed, in the few cases where that cannot be left for later.
pub fn before_close(fd: RawFd) {
    if !matches!(table::kind(fd), Kind::Watched | Kind::Managed) {
        return;
    }
    let limit = guard::run(|| {
        let Some(Entry::Anchor(anchor)) = table::get(fd) else { return Ok(None) };
        let limit = if process::is_borrowed() { None } else { anchor.close_limit(fd) };
        Ok(limit.inspect(|_| anchor.begin_fallback(Reason::Closed)))
    });
    if let Ok(Some(limit)) = limit {
        let start = Instant::now();
        wait_until(|| anchors_behind(fd).iter().all(Anchor::settle) || start.elapsed() >= limit);
    }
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
    kernel::is_close_on_exec(fd) == Ok(false)
}

/// A child is about to run another program, with no hook in between.
pub fn inherited(reason: Reason) {
    those(reason, |fd, _| is_inherited(fd));
}

/// This process is about to run another program, which ends its lanes too.
pub fn at_exec(reason: Reason) {
    let ends_lanes = !guard::is_vfork_child();
    those(reason, |fd, anchor| (ends_lanes && anchor.lane().is_some()) || is_inherited(fd));
    if lifecycle::is_in_use() && !process::is_borrowed() {
        guard::enter(epoll::before_exec);
    }
}

/// The lanes that this process has, or those of one kind.
pub fn lanes(reason: Reason, only: Option<Path>) {
    those(reason, |_, anchor| anchor.lane().is_some_and(|lane| only.is_none_or(|path| path == lane.path)));
}

/// The kernel ties queue pairs to credentials, and the key may be out of reach afterwards.
pub fn before_new_credentials() {
    if super::is_enabled() {
        guard::enter(lane::prepare);
        lanes(Reason::Exposed(FallbackCause::Credentials), Some(Path::Rdma));
        lifecycle::settle(false);
    }
}

pub fn all(reason: Reason) {
    those(reason, |_, _| true);
}

/// As [`all`], and later sockets too.
pub fn for_good(reason: Reason) {
    if guard::is_inside() || guard::is_vfork_child() {
        return;
    }
    if !IS_BARRED.swap(true, SeqCst) && super::is_enabled() {
        guard::enter(|| crate::status::log(format_args!("every socket from now on: tcp ({reason})")));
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
