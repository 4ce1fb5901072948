//! Decides how much a socket may spend on getting a lane, from its own traffic and from that of earlier connections.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::anchor::{Anchor, BYTES_PER_CALL, Control, ends_of};
use crate::config::settings;
use crate::lane::history::Key;
use crate::lane::{self, Path};
use crate::proto::lane::history::Outcome;
use crate::status::Reason;

/// The calls for which a socket counts on the link groups that exist, before it searches.
const JOIN_CALLS: u64 = 4;
/// A connection that has deserved a lane for this long gets one, however its predecessors have done.
const LONG_LIVED: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    NotConnected,
    Nothing {
        until_busy: bool,
    },
    /// Look for the peer in the link groups that exist, which costs about as much as a few calls.
    Join,
    /// Look for it by a rendezvous too.
    Search,
}

impl Anchor {
    /// The process must be allowed the library's own system calls.
    pub(super) fn effort_deserved(&self, control: &mut Control) -> Effort {
        let (busy, calls) = (settings().upgrade_after, self.activity.load(Relaxed) / BYTES_PER_CALL);
        if control.ends.is_none() {
            control.ends = self.file.with_fd(|fd| ends_of(fd, self.is_client).ok()).flatten();
        }
        if busy == 0 || control.is_searching {
            return Effort::Search;
        }
        let Some(ends) = control.ends else {
            return if calls < busy { Effort::NotConnected } else { Effort::Search };
        };
        let has_partner = lane::has_partner(&ends);
        if !has_partner && !Path::is_surely_shm(&ends, self.transport) {
            return if calls < busy { Effort::Nothing { until_busy: true } } else { Effort::Search };
        }
        let record = Key(self.history_key.load(Relaxed)).record();
        // A server takes any offer, since its client has judged the connection worth that.
        let is_invited = has_partner && (!self.is_client || record.expects_traffic());
        let without_search = if is_invited { Effort::Join } else { Effort::Nothing { until_busy: false } };
        if calls < busy && !record.expects_traffic() {
            return without_search;
        }
        let (first_calls, since) = *control.deserving_since.get_or_insert_with(|| (calls, Instant::now()));
        let may_be_in_group = if self.is_client { has_partner } else { lane::has_groups() };
        if !record.allows_attempt(calls, busy, ends.client().port()) && since.elapsed() < LONG_LIVED {
            without_search
        } else if !may_be_in_group || calls >= first_calls + JOIN_CALLS {
            Effort::Search
        } else if has_partner {
            Effort::Join
        } else {
            without_search
        }
    }

    /// Tells later connections to the same address how this one has gone.
    pub(super) fn add_to_history(&self, control: &Control) {
        let (key, activity) = (self.history_key.swap(0, Relaxed), self.activity.load(Relaxed));
        if key == 0 || activity == 0 {
            return;
        }
        let (calls, bytes) = self.traffic.use_of_lane();
        let calls_on_lane = calls + bytes / BYTES_PER_CALL;
        let on_tcp = activity.saturating_sub(self.first_activity.load(Relaxed)) / BYTES_PER_CALL;
        let is_barred =
            matches!(control.tcp_reason, Some(Reason::Exposed(_) | Reason::SharedWithAnotherProcess));
        let is_on_this_host = self.lane().is_some_and(|lane| lane.path == Path::Shm);
        Key(key).add(Outcome {
            calls: if is_barred || control.was_used_before_fork { 0 } else { on_tcp + calls_on_lane },
            calls_on_lane,
            has_joined: is_on_this_host,
            has_searched: is_on_this_host && control.rendezvous_count > 0,
        });
    }
}
