//! A fork retires nothing. It only gives each socket a claim, on which the processes' later uses meet.

use super::{Anchor, Phase};
use crate::lane::{self, ForkOwners, Way};
use crate::socket::table;

/// No other thread is in the library. False if the fork must first wait for lanes that are returning to TCP, because
/// the child would have had no way to ask for them.
pub fn before_fork() -> bool {
    let mut is_ready = true;
    let anchors = || table::anchors().filter(|(_, anchor)| anchor.is_candidate());
    let unclaimed = anchors().filter(|(_, anchor)| anchor.traffic.fork_owner.get().is_none()).count();
    if unclaimed > 0
        && let Err(reason) = crate::status::check_seccomp()
    {
        anchors().for_each(|(_, anchor)| anchor.begin_fallback(reason));
        return true;
    }
    let mut fork_owners = (unclaimed > 0).then(|| ForkOwners::new(unclaimed));
    for (fd, anchor) in anchors() {
        let is_linked = anchor.lane().is_some_and(|lane| lane.has_link());
        let made = match (anchor.traffic.fork_owner.get(), &mut fork_owners) {
            (None, Some(Ok(fork_owners))) => {
                anchor.traffic.fork_owner.get_or_init(|| fork_owners.next(is_linked));
                Ok(())
            }
            (None, Some(Err(errno))) => Err(*errno),
            _ => Ok(()),
        };
        match made.and_then(|()| if is_linked { lane::answer_other_owners() } else { Ok(()) }) {
            Ok(()) => anchor.offer_to_child(),
            Err(errno) => {
                anchor.begin_fallback(errno.into());
                is_ready &= !anchor.lane().is_some_and(|lane| lane.has_link());
            }
        }
        table::follow_phase(fd, &anchor, Phase::Watched);
    }
    is_ready
}

impl Anchor {
    /// Whoever uses it first may have it, unless this process is waiting on it or has begun on a lane.
    fn offer_to_child(&self) {
        let is_waited_on = [Way::In, Way::Out].into_iter().any(|way| self.traffic.has_visitors(way));
        if !is_waited_on && self.lane.get().is_none() && self.file.items.lock().is_empty() {
            self.traffic.fork_owner.get().into_iter().for_each(|fork_owner| fork_owner.release());
        }
    }
}
