//! A fork retires nothing. It only gives each socket a claim, on which the processes' later uses meet.

use super::{Anchor, Phase};
use crate::socket::table;
use crate::transport::lane::{self, Claims, Way};

/// No other thread is in the library. False if the fork must first wait for lanes that are returning to TCP, because
/// the child would have had no way to ask for them.
pub fn before_fork() -> bool {
    let mut is_ready = true;
    let anchors = || table::anchors().filter(|(_, anchor)| anchor.is_candidate());
    let unclaimed = anchors().filter(|(_, anchor)| anchor.traffic.claim.get().is_none()).count();
    if unclaimed > 0
        && let Err(reason) = crate::status::check_seccomp()
    {
        anchors().for_each(|(_, anchor)| anchor.begin_exposure(reason));
        return true;
    }
    let mut claims = (unclaimed > 0).then(|| Claims::new(unclaimed));
    for (fd, anchor) in anchors() {
        let is_linked = anchor.lane().is_some_and(|lane| lane.has_link());
        let made = match (anchor.traffic.claim.get(), &mut claims) {
            (None, Some(Ok(claims))) => {
                anchor.traffic.claim.get_or_init(|| claims.next(is_linked));
                Ok(())
            }
            (None, Some(Err(errno))) => Err(*errno),
            _ => Ok(()),
        };
        match made.and_then(|()| if is_linked { lane::answer_claims() } else { Ok(()) }) {
            Ok(()) => anchor.offer_to_child(),
            Err(errno) => {
                anchor.begin_exposure(errno.into());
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
            self.traffic.claim.get().into_iter().for_each(|claim| claim.release());
        }
    }
}
