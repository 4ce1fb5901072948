//! Sockets that a child of `posix_spawn`, `system` or `popen` inherits only because they are not close-on-exec.
//!
//! Such a child seldom uses them, and soon closes them or ends. So a socket is only *lent*: its bytes return to TCP before
//! the child starts, and take the lane again once no descendant holds it. If the child did use it, the kernel's counts
//! then differ from the lane's, and that ends the lane.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::anchor::{Anchor, Phase};
use super::fall_back::{self, survives_exec};
use crate::fd::fork_owner::ForkOwner;
use crate::fd::{epoll, table};
use crate::runtime::guard;
use crate::socket::process_state::{is_in_use, note_child};
use crate::status::{self, FallbackCause, Reason};
use crate::sys::descendants::Moment;
use crate::sys::process::{self, PerProcess};
use crate::sys::{Lock, kernel};

const INHERITED: Reason = Reason::Exposed(FallbackCause::Exec);
/// How long the peers have to take their lanes' bytes back. A lane whose peer is slower ends.
const PAUSE_LIMIT: Duration = Duration::from_secs(1);
/// A socket that a child holds for this long is the kernel's for good, since calls through the library cost more.
const HOLD_LIMIT: Duration = Duration::from_secs(2);
/// The search for holders takes no more than one part in this many of the time.
const TIME_SHARE: u32 = 30;

#[derive(Default)]
struct Loans {
    /// The calls that may not have made their children yet.
    spawning: usize,
    /// A moment before the earliest child that may still hold a socket.
    since: Option<Moment>,
    next_search: Option<Instant>,
}

static LOANS: PerProcess<Lock<Loans>> = PerProcess::new();

/// A call that starts a child. It ends when this is dropped, as it also is if the thread is cancelled.
pub struct Spawning(bool);

impl Drop for Spawning {
    fn drop(&mut self) {
        if self.0 {
            guard::enter(|| {
                let mut loans = LOANS.get().lock();
                loans.spawning = loans.spawning.saturating_sub(1);
            });
        }
    }
}

impl Anchor {
    fn is_lent(&self) -> bool {
        self.traffic.is_lent.load(SeqCst)
    }

    fn may_be_lent(&self) -> bool {
        let is_ours = self.fork_owner().is_none_or(ForkOwner::is_mine)
            && self.lane.get().is_some() == self.lane().is_some();
        is_ours && self.phase() != Phase::Plain && self.control.lock().tcp_reason.is_none()
    }
}

/// Marks the sockets that the child will inherit and that may be lent.
fn lend() -> Vec<Arc<Anchor>> {
    let mut anchors: Vec<_> = table::all::<Anchor>()
        .filter(|(fd, anchor)| anchor.may_be_lent() && survives_exec(*fd))
        .map(|(_, anchor)| anchor)
        .collect();
    // The child would find our tokens in an epoll set that it inherits too.
    let in_sets = epoll::members_of_sets(survives_exec);
    anchors.retain(|anchor| !in_sets.contains(&anchor.file.serial));
    let mut loans = LOANS.get().lock();
    if !anchors.is_empty() && status::check_seccomp().is_ok() {
        loans.since = loans.since.or_else(Moment::now);
    }
    anchors.retain(|_| loans.since.is_some());
    anchors.iter().for_each(|anchor| anchor.traffic.is_lent.store(true, SeqCst));
    loans.spawning += 1;
    anchors
}

/// Runs before the child starts, and waits until the kernel has every unread byte of the sockets that it will inherit.
pub fn before_spawn() -> Spawning {
    note_child();
    let may_lend = is_in_use() && !guard::is_inside() && !process::skipped_fork_handlers();
    let (start, mut lent, mut waiting) = (Instant::now(), None, Vec::new());
    if may_lend {
        fall_back::wait_until(|| {
            lent.get_or_insert_with(|| {
                waiting = lend();
                waiting.iter().map(|anchor| anchor.file.serial).collect::<Vec<_>>()
            });
            waiting.retain(|anchor| anchor.lane().is_some_and(|lane| !lane.pause()));
            waiting.is_empty() || start.elapsed() >= PAUSE_LIMIT
        });
    }
    let spawning = Spawning(lent.is_some());
    let mut paused = lent.unwrap_or_default();
    guard::enter(|| {
        paused.retain(|serial| waiting.iter().all(|anchor| anchor.file.serial != *serial));
        paused.sort_unstable();
    });
    fall_back::those(INHERITED, |fd, anchor| {
        paused.binary_search(&anchor.file.serial).is_err() && survives_exec(fd)
    });
    // The lists must be freed inside the guard.
    guard::enter(|| drop((paused, waiting)));
    spawning
}

/// Gives the lent sockets their lanes back, if no descendant holds them. It runs in the calls on one of them.
#[cold]
pub(super) fn look_for_holders() {
    let (Some(mut loans), start) = (LOANS.get().try_lock(), Instant::now()) else { return };
    if loans.spawning > 0 || loans.next_search.is_some_and(|time| start < time) {
        return;
    }
    let held = loans.since.and_then(Moment::sockets_held_since);
    let is_free = |fd: RawFd| {
        held.as_ref().zip(kernel::inode(fd).ok()).is_some_and(|(held, (_, inode))| !held.contains(&inode))
    };
    let mut is_any_held = false;
    for (fd, anchor) in
        table::all::<Anchor>().filter(|(_, anchor)| anchor.is_lent() && anchor.phase() != Phase::Plain)
    {
        // The child shares the socket's flags, and may have changed them.
        anchor.read_flags(fd);
        let mut control = anchor.control.lock();
        if is_free(fd) {
            control.held_by_child_since = None;
            anchor.traffic.is_lent.store(false, SeqCst);
        } else if start - *control.held_by_child_since.get_or_insert(start) >= HOLD_LIMIT {
            drop(control);
            anchor.begin_fallback(INHERITED);
        } else {
            is_any_held = true;
        }
    }
    loans.since.take_if(|_| !is_any_held);
    loans.next_search = Some(start + start.elapsed() * TIME_SHARE);
}
