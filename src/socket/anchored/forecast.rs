//! Decides how much a socket may spend on getting a lane, from its own traffic and from that of earlier connections.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::anchor::{Anchor, BYTES_PER_CALL, Control, ends_of};
use crate::config::settings;
use crate::lane::history::Key;
use crate::lane::{self, Listening, Path};
use crate::proto::lane::handshake::Ends;
use crate::proto::lane::history::Outcome;
use crate::status::{self, Reason};
use crate::sys::{Lock, by_number, clock, sockaddr};

/// The calls for which a socket counts on the link groups that exist, before it searches.
const JOIN_CALLS: u64 = 4;
/// A connection that has deserved a lane for this long gets one, however its predecessors have done.
const LONG_LIVED: Duration = Duration::from_secs(1);
/// A process opens no more ports than this for connections that have yet to show any traffic.
const MAX_EARLY_LISTENERS: usize = 8;
/// A process takes no more ports for itself than this in a minute, since a host has only so many.
const MAX_UNSHARED_PORTS: u32 = 32;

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
        let is_remote = Path::may_be_rdma(&ends, self.transport);
        if !has_partner && !is_remote && !Path::may_be_shm(&ends, self.transport) {
            return if calls < busy { Effort::Nothing { until_busy: true } } else { Effort::Search };
        }
        let record = Key(self.history_key.load(Relaxed)).record();
        // A server takes any offer, since its client has judged the connection worth that.
        let is_invited = has_partner && (!self.is_client || record.expects_traffic());
        let without_search = if is_invited { Effort::Join } else { Effort::Nothing { until_busy: false } };
        // A host is asked for a first group only once, so a server waits until the client has surely opened its port.
        let must_be_busy = is_remote && !self.is_client && !lane::has_rdma_group_with(&ends);
        if calls < busy && must_be_busy {
            return Effort::Nothing { until_busy: true };
        } else if calls < busy && !record.expects_traffic() {
            return without_search;
        }
        let (first_calls, since) = *control.deserving_since.get_or_insert_with(|| (calls, Instant::now()));
        let may_be_in_group = if self.is_client { has_partner } else { lane::has_groups() && !must_be_busy };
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

    /// Binds a socket that is about to connect, if it may be the one to set up a group. `connect` may choose a port that
    /// other connections have too, if only in TIME-WAIT, and nothing can listen there. `bind` chooses an unused one.
    pub(super) fn take_unshared_port(&self, fd: RawFd, server: SocketAddr) {
        static TAKEN: Lock<(u64, u32)> = Lock::new((0, 0));
        let (key, minute) = (Key(self.history_key.load(Relaxed)), clock::coarse_millis() / 60_000);
        let mut taken = TAKEN.lock();
        if taken.0 != minute {
            *taken = (minute, 0);
        }
        let is_likely = !key.is_known() || key.record().expects_traffic();
        if !is_likely
            || taken.1 == MAX_UNSHARED_PORTS
            || settings().control_ports.is_some()
            || status::check_seccomp().is_err()
        {
            return;
        }
        let Some(local) = sockaddr::name_of(fd).ok().filter(|local| local.port() == 0) else { return };
        if Path::may_be_rdma(
            &Ends { local, peer: sockaddr::unmapped(server), is_client: true },
            self.transport,
        ) {
            taken.1 += 1;
            let _ = by_number::bind(fd, local);
        }
    }

    /// After how many calls a client opens the port that its server will dial: at once if nothing is known of that server,
    /// and otherwise shortly before the server can find the connection busy.
    pub(super) fn calls_before_listening(&self) -> u64 {
        let is_first =
            !Key(self.history_key.load(Relaxed)).is_known() && Listening::count() < MAX_EARLY_LISTENERS;
        if is_first { 0 } else { settings().upgrade_after * 3 / 4 }
    }

    pub(super) fn listen_if_due(&self, control: &mut Control) {
        let is_due = || self.activity.load(Relaxed) / BYTES_PER_CALL >= self.calls_before_listening();
        if let Some(ends) = control.ends.filter(|ends| ends.is_client && control.listening.is_none())
            && Path::may_be_rdma(&ends, self.transport)
            && is_due()
        {
            control.listening = self.file.with_fd(|fd| Listening::open(fd, &ends).ok()).flatten();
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
        Key(key).add(Outcome {
            calls: if is_barred || control.was_used_before_fork { 0 } else { on_tcp + calls_on_lane },
            calls_on_lane,
            has_joined: self.lane().is_some(),
            has_searched: self.lane().is_some() && control.rendezvous_count > 0,
        });
    }
}
