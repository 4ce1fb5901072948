//! What a fork does to anchored sockets. It ends no lane. It only gives each socket a record in shared memory,
//! where the processes find out later that more than one of them uses the socket.

use std::sync::atomic::Ordering::Relaxed;

use super::anchor::{self, Anchor, Phase};
use crate::fd::fork_owner::{self, ForkOwners};
use crate::fd::{epoll, table};
use crate::lane::{Way, history};
use crate::status::{self, Reason};
use crate::sys::seccomp;

/// Runs while no other thread is in the library. Returns false if the fork must first wait for lanes that are
/// falling back to TCP because the child would have had no way to get their bytes.
pub fn before_fork() -> bool {
    // A process with no TCP socket is spared the trial of its seccomp filter.
    let may_share_memory = || {
        !seccomp::may_be_filtered()
            || (table::all::<Anchor>().next().is_some() && seccomp::allows_own_calls())
    };
    if anchor::is_enabled() && !anchor::are_lanes_disabled() {
        history::before_fork();
    }
    if epoll::is_any_open() && anchor::is_enabled() && may_share_memory() {
        epoll::before_fork();
    }
    let anchors = || table::all::<Anchor>().filter(|(_, anchor)| anchor.may_have_lane());
    let unshared = anchors().filter(|(_, anchor)| anchor.fork_owner().is_none()).count();
    if unshared > 0
        && let Err(reason) = status::check_seccomp()
    {
        for (_, anchor) in anchors() {
            anchor.begin_fallback(reason);
        }
        return true;
    }
    let mut records = (unshared > 0).then(|| ForkOwners::new(unshared));
    let mut is_ready = true;
    for (fd, anchor) in anchors() {
        let is_linked = || anchor.lane().is_some_and(|lane| lane.has_link());
        if anchor.lane().is_some_and(|lane| lane.holds_ending()) {
            anchor.begin_fallback(Reason::PeerLeft);
            is_ready &= !is_linked();
        }
        let was_linked = is_linked();
        anchor.control.lock().was_used_before_fork |= anchor.activity.load(Relaxed) > 0;
        let shared = match (anchor.fork_owner(), &mut records) {
            (None, Some(Ok(records))) => {
                let owner = anchor.traffic.fork_owner.get_or_init(|| records.next(was_linked));
                if anchor.lane().is_some_and(|lane| lane.is_within_process()) {
                    owner.note_both_ends();
                }
                Ok(())
            }
            (None, Some(Err(errno))) => Err(*errno),
            _ => Ok(()),
        };
        match shared.and_then(|()| if was_linked { fork_owner::listen_for_contests() } else { Ok(()) }) {
            Ok(()) => offer_to_child(&anchor),
            Err(errno) => {
                anchor.begin_fallback(errno.into());
                is_ready &= !is_linked();
            }
        }
        // Each process must announce its next call, which is where it checks the record.
        anchor.route_as(fd, Phase::Watched);
    }
    is_ready
}

/// Lets whichever process first uses the socket own it, unless this one is waiting on it or has begun a lane.
fn offer_to_child(anchor: &Anchor) {
    let is_waited_on = [Way::In, Way::Out].into_iter().any(|way| anchor.traffic.has_kernel_calls(way));
    if !is_waited_on
        && anchor.lane.get().is_none()
        && anchor.file.items.lock().is_empty()
        && let Some(owner) = anchor.fork_owner()
    {
        owner.release();
        // The port must be free for whichever process that is.
        anchor.control.lock().listening = None;
    }
}
