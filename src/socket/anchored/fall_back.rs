//! Returning streams to TCP, before the program does something that only the kernel can carry out.
//!
//! These calls wait, outside the guard, until the kernel has every unread byte. The lane bounds that wait.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::anchor::{self, Anchor, Phase};
use crate::fd::fork_owner::Use;
use crate::fd::table::{self, Kind};
use crate::fd::{downcast, epoll};
use crate::lane::{self, Path};
use crate::runtime::{guard, progress};
use crate::socket::process_state::is_in_use;
use crate::status::{self, FallbackCause, Reason};
use crate::sys::{kernel, own_fd, process, tcp};

/// How often another process is asked to give up its lane, and for how long.
const ASK_EVERY: Duration = Duration::from_millis(100);
const ASK_LIMIT: Duration = Duration::from_secs(35);
/// How long `close` waits for a lane to end, where an epoll set could otherwise report the closed socket.
const CLOSE_LIMIT: Duration = Duration::from_millis(500);

impl Anchor {
    /// Whether some process has a lane for the socket, or may get one.
    pub(super) fn may_have_lane(&self) -> bool {
        self.phase() != Phase::Plain
            && (self.fork_owner().is_some()
                || self.lane.get().is_some()
                || self.control.lock().tcp_reason.is_none())
    }

    /// Starts returning the stream to TCP for good, without waiting.
    pub(super) fn begin_fallback(&self, reason: Reason) {
        let mut control = self.control.lock();
        if self.phase() == Phase::Plain {
            return;
        }
        let reason = *control.tcp_reason.get_or_insert(reason);
        control.listening = None;
        if let Some(lane) = self.lane() {
            lane.fall_back(reason);
        }
        if let Some(owner) = self.fork_owner() {
            owner.contest();
        }
        drop(control);
        self.poll_fallback();
    }

    /// Carries a fallback on. Returns true once the kernel has the whole stream.
    fn poll_fallback(&self) -> bool {
        if let Some(lane) = self.lane() {
            let is_done = lane.is_settled(true);
            self.follow_lane();
            return is_done;
        }
        let mut control = self.control.lock();
        let is_done = !self.has_lane_elsewhere();
        // A socket that is not busy stays watched, so that `--strict` can warn if it becomes busy.
        if is_done && (self.phase() == Phase::Managed || self.lane.get().is_some()) {
            self.stay_on_tcp(&mut control, Reason::SharedWithAnotherProcess);
        }
        is_done
    }

    /// Records that this process uses the socket, and says whether another still has its lane.
    fn has_lane_elsewhere(&self) -> bool {
        self.fork_owner().is_some_and(|owner| owner.note_use() == Use::Wait)
    }

    /// Starts or carries on a fallback for a child of `vfork`. The child's descriptors are not the ones that the lane
    /// knows, so it leaves the work to its parent's progress thread. Returns true once that is done.
    fn poll_fallback_through_parent(&self, reason: Reason) -> bool {
        let reason = *self.control.lock().tcp_reason.get_or_insert(reason);
        if let Some(owner) = self.fork_owner() {
            owner.contest();
        }
        match self.lane() {
            Some(lane) => lane.request_fallback(reason),
            None => !self.has_lane_elsewhere(),
        }
    }

    /// Asks the process that has the lane to fall back.
    ///
    /// If that process is gone, the peer still reads what it left on the lane, and resends what it had not read. The
    /// peer is given [`ASK_EVERY`] for that. Where more would be lost, the process had set the socket to reset when
    /// closed, or was its own peer, and the connection is reset here.
    fn ask_owner(&self, waited: Duration) {
        let Some(owner) = self.fork_owner().filter(|_| self.lane().is_none()) else { return };
        if waited > ASK_LIMIT || !owner.ask_to_fall_back() {
            let fd = self.file.fds.lock().first().copied();
            if let Some(fd) =
                fd.filter(|fd| waited > ASK_LIMIT || owner.has_both_ends() || tcp::resets_at_close(*fd))
            {
                tcp::abort(fd);
                self.control.lock().tcp_reason = Some(Reason::Reset);
            } else if waited < ASK_EVERY {
                return;
            }
            owner.end();
        }
    }

    /// How long a `close` of `fd` must wait for the lane to end. `None` leaves the lane to the progress thread.
    fn close_limit(&self, fd: RawFd) -> Option<Duration> {
        // A child that holds the socket may go on using it.
        if self.traffic.is_lent.load(SeqCst) && self.lane().is_some() {
            return Some(CLOSE_LIMIT);
        }
        let items = self.file.items.lock().clone();
        if self.file.fds.lock().len() > 1 {
            // An epoll item outlives its number, but it can be handed back to the kernel only while that is open.
            for item in items.iter().filter(|item| item.has_token_at(fd)) {
                item.clone().follow_backing();
            }
            return items.iter().any(|item| item.has_token_at(fd)).then_some(CLOSE_LIMIT);
        }
        self.lane()
            .filter(|lane| lane.has_link() && !self.file.has_sleepers() && !lane.would_end_at_once())?;
        // The lane would need a descriptor of its own to keep the socket open.
        if !own_fd::is_any_free() {
            return Some(Duration::MAX);
        }
        // The kernel goes on reporting a socket for as long as any descriptor keeps it open. That reaches the
        // program if the item never got a token, or must lose its token because another process may share the set.
        let is_shared = self.fork_owner().is_some();
        items
            .iter()
            .any(|item| item.is_registered() && (is_shared || !item.is_managed()))
            .then_some(CLOSE_LIMIT)
    }
}

/// Calls `is_done` inside the guard until it returns true, with short sleeps in between.
pub(super) fn wait_until(mut is_done: impl FnMut() -> bool) {
    let is_vfork_child = guard::is_vfork_child();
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
    let mut pause = Duration::from_micros(20);
    while !attempt() {
        process::nap(pause);
        pause = (pause * 2).min(Duration::from_millis(2));
    }
}

/// Has the sockets that `choose` lists fall back, all at once, and waits for them.
fn chosen(reason: Reason, choose: impl FnOnce() -> Vec<Arc<Anchor>>) {
    let is_vfork_child = guard::is_vfork_child();
    if !is_in_use() || guard::is_inside() || (process::skipped_fork_handlers() && !is_vfork_child) {
        return;
    }
    let mut choose = Some(choose);
    let mut waiting = Vec::new();
    let start = Instant::now();
    let mut next_ask = Duration::ZERO;
    wait_until(|| {
        if let Some(choose) = choose.take() {
            waiting = choose();
            if !is_vfork_child {
                for anchor in &waiting {
                    anchor.begin_fallback(reason);
                }
            }
        }
        if is_vfork_child {
            waiting.retain(|anchor| !anchor.poll_fallback_through_parent(reason));
        } else {
            waiting.retain(|anchor| !anchor.poll_fallback());
        }
        if start.elapsed() >= next_ask {
            for anchor in &waiting {
                anchor.ask_owner(next_ask);
            }
            next_ask += ASK_EVERY;
        }
        // The parent of a `vfork` may have been killed, so its child does not wait for ever.
        let is_done = waiting.is_empty() || (is_vfork_child && next_ask > ASK_LIMIT);
        if is_done {
            // The list must be freed inside the guard.
            waiting = Vec::new();
        }
        is_done
    });
}

/// Lists the anchored socket behind `fd`, or those in it if it is an epoll set.
fn anchors_behind(fd: RawFd) -> Vec<Arc<Anchor>> {
    let members = epoll::members(fd).into_iter().map(|(_, entry)| entry);
    table::get(fd).into_iter().chain(members).filter_map(downcast).collect()
}

/// Returns one socket to TCP, or every socket in an epoll set.
#[inline]
pub fn socket(fd: RawFd, reason: Reason) {
    if table::is_tracked(fd) {
        chosen(reason, || anchors_behind(fd));
    }
}

/// Returns a socket to TCP if the caller is a child of `vfork`, since such a child cannot use a lane.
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
        let anchor = table::find::<Anchor>(fd)?;
        let limit = if process::skipped_fork_handlers() { None } else { anchor.close_limit(fd) };
        if limit.is_some() {
            anchor.begin_fallback(Reason::Closed);
        }
        Ok(limit)
    });
    if let Ok(Some(limit)) = limit {
        let start = Instant::now();
        wait_until(|| {
            anchors_behind(fd).iter().all(|anchor| anchor.poll_fallback()) || start.elapsed() >= limit
        });
    }
}

pub(super) fn those(reason: Reason, is_chosen: impl Fn(RawFd, &Anchor) -> bool) {
    chosen(reason, || {
        let anchors = table::all::<Anchor>()
            .filter(|(fd, anchor)| anchor.phase() != Phase::Plain && is_chosen(*fd, anchor));
        anchors.map(|(_, anchor)| anchor).collect()
    });
}

pub(super) fn survives_exec(fd: RawFd) -> bool {
    kernel::is_close_on_exec(fd) == Ok(false)
}

/// Returns to TCP the sockets that a child will inherit, when it runs another program with no hook in between.
pub fn inherited(reason: Reason) {
    those(reason, |fd, _| survives_exec(fd));
}

/// Returns to TCP what the next program will inherit, and the lanes that would end with this one.
pub fn at_exec(reason: Reason) {
    let ends_lanes = !guard::is_vfork_child();
    those(reason, |fd, anchor| (ends_lanes && anchor.lane().is_some()) || survives_exec(fd));
    if is_in_use() && !process::skipped_fork_handlers() {
        guard::enter(|| {
            epoll::before_exec();
            // The next program will know nothing of these sockets' past.
            for (_, anchor) in table::all::<Anchor>().filter(|(_, anchor)| anchor.lane().is_some()) {
                anchor.add_to_totals(&mut anchor.control.lock(), reason);
            }
        });
    }
}

/// Returns this process's lanes to TCP, or only those on one path.
pub fn lanes(reason: Reason, only: Option<Path>) {
    those(reason, |_, anchor| anchor.lane().is_some_and(|lane| only.is_none_or(|path| path == lane.path)));
}

/// Returns every socket to TCP.
pub fn all(reason: Reason) {
    those(reason, |_, _| true);
}

/// Returns every socket to TCP, and keeps later ones there too.
pub fn for_good(cause: FallbackCause) {
    let reason = Reason::Exposed(cause);
    if guard::is_inside() || guard::is_vfork_child() {
        return;
    }
    if anchor::disable_lanes(cause) && anchor::is_enabled() {
        guard::enter(|| status::log(format_args!("every socket from now on: tcp ({reason})")));
    }
    all(reason);
}

/// Waits for the lanes that are on their way back to TCP, which are mostly those of closed sockets.
pub fn await_leaving_lanes() {
    wait_until(|| {
        let mut is_done = true;
        lane::for_each(|lane| is_done &= !lane.is_leaving());
        is_done
    });
}
