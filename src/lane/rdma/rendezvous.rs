//! The lanes' handler in the CM event loop. For each rendezvous it makes attempts until one succeeds or time runs out.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use libc::pollfd;

use super::attempt::{Attempt, LaneRequest, Side};
use super::connections::Connections;
use super::listeners::LaneListeners;
use crate::cm::deferred::outside_handlers;
use crate::cm::event_loop::{self, Handler, HandlerCell, Key, Owner, Unlocked};
use crate::cm::loading::load_in_background;
use crate::config::settings;
use crate::lane::link::{Observer, RendezvousResult};
use crate::proto::lane::handshake::Ends;
use crate::rdma::{Connection, Transport, silent_hosts};
use crate::runtime::progress::{self, PollSet};
use crate::status::{self, Reason};
use crate::sys::rdmacm::{Event, EventKind, Id};
use crate::sys::{self, Errno};

/// The pause between attempts triples from the first of these to the second.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// The longest pause while a first write waits for the lane, since a longer one would use up that write's time.
const LONGEST_PAUSE_IF_AWAITED: Duration = Duration::from_millis(150);
/// How long one dial or one answer may take.
const ATTEMPT_LIMIT: Duration = Duration::from_secs(10);
/// No dial starts while this many attempts are under way, since each holds a queue pair.
const MAX_ATTEMPTS: usize = 16;
/// How far past its deadline a client waits for a server that is setting up other lanes.
const LONGEST_EXTENSION: Duration = Duration::from_secs(300);

/// A rendezvous in progress, as its lane holds it. Dropping it gives up.
pub struct Search {
    key: Key,
    pub result: Arc<RendezvousResult<Arc<Connection>>>,
}

impl Search {
    /// `observer` is told when there is a result. `is_redial` says that the lane exists, and its connection has failed.
    pub fn start(
        ends: Ends,
        deadline: Instant,
        is_redial: bool,
        observer: Weak<dyn Observer>,
    ) -> sys::Result<Self> {
        let (mut manager, key) = (MANAGER.lock(), Owner::Lane.new_key());
        // If the thread cannot start, the timer finds nothing under its key.
        event_loop::set_timer(key, Some(Instant::now()));
        event_loop::wake()?;
        let result = RendezvousResult::new(observer);
        let rendezvous = Rendezvous {
            ends,
            result: result.clone(),
            deadline,
            is_redial,
            pause: FIRST_PAUSE,
            reason: Reason::PeerHasNoRsock,
            attempt: None,
        };
        manager.rendezvous.insert(key, rendezvous);
        Ok(Self { key, result })
    }
}

impl Drop for Search {
    fn drop(&mut self) {
        let (key, result) = (self.key, self.result.clone());
        outside_handlers(move || {
            let mut manager = MANAGER.lock();
            if manager.remove(key).is_some() && !manager.dial_queue.is_empty() {
                progress::kick();
            }
            drop(manager);
            if let Some(Ok(connection)) = result.take() {
                connection.close(false);
            }
        });
    }
}

struct Rendezvous {
    ends: Ends,
    result: Arc<RendezvousResult<Arc<Connection>>>,
    deadline: Instant,
    /// Only the deadline ends a redial, whatever goes wrong.
    is_redial: bool,
    /// The pause before the next attempt.
    pause: Duration,
    /// What to report if the deadline passes.
    reason: Reason,
    attempt: Option<Key>,
}

impl Rendezvous {
    /// A client's deadline moves back while its server is seen to be setting up other lanes.
    fn extended_deadline(&self, listeners: &LaneListeners) -> Instant {
        match listeners.busy_until(self.ends.peer) {
            Some(until) if self.ends.is_client => {
                until.clamp(self.deadline, self.deadline + LONGEST_EXTENSION)
            }
            _ => self.deadline,
        }
    }
}

#[derive(Default)]
struct Manager {
    rendezvous: BTreeMap<Key, Rendezvous>,
    /// The attempts under way. Each has the key of its connection.
    attempts: BTreeMap<Key, Attempt>,
    /// The rendezvous that wait for fewer attempts to be under way. Each gets its dial, even after its deadline.
    dial_queue: VecDeque<Key>,
    listeners: LaneListeners,
    connections: Connections,
}

static MANAGER: HandlerCell<Manager> = HandlerCell::new(Owner::Lane);

impl Handler for Manager {
    fn handle_event(&mut self, event: Event) {
        let key = event.key;
        if let Some(attempt @ Attempt { side: Side::Dialling(_), .. }) = self.attempts.get_mut(&key) {
            let progress = attempt.advance_dial(event);
            return self.handle_progress(key, progress);
        }
        match event.kind {
            EventKind::Request(_) => self.handle_request(event),
            EventKind::Established => {
                if let Some(connection) = self.connections.get(key) {
                    connection.handle_established();
                }
            }
            EventKind::Disconnected | EventKind::Rejected | EventKind::Failed => {
                self.end_connection(key);
                // If our disconnect has timed out, the event's status says so.
                self.connections.finish_disconnect(key, event.status == 0);
            }
            EventKind::DeviceRemoved => {
                if let Some(connection) = self.connections.get(key) {
                    connection.device.handle_removal();
                }
                self.listeners.handle_device_removal(key);
                self.end_connection(key);
                self.connections.finish_disconnect(key, false);
            }
            _ => {}
        }
    }

    /// The key is that of a disconnect, an open connection or a rendezvous.
    fn handle_timeout(&mut self, key: Key, now: Instant) {
        self.handle_notification(key, now);
        self.advance_rendezvous(key, now);
        self.connections.finish_disconnect(key, false);
    }

    fn handle_notification(&mut self, key: Key, now: Instant) {
        match self.connections.get(key).map(|connection| connection.run_timers(now)) {
            Some(true) => self.check_proof(key),
            Some(false) => self.end_connection(key),
            None => {}
        }
    }

    fn finish_pass(&mut self, _: &[pollfd], _: &mut PollSet) -> Vec<Unlocked> {
        while self.attempts.len() < MAX_ATTEMPTS
            && let Some(key) = self.dial_queue.pop_front()
        {
            self.dial(key);
        }
        Vec::new()
    }

    fn migrate_ids(&mut self, migrate: &mut dyn FnMut(&mut Id) -> sys::Result<()>) -> sys::Result<()> {
        let dials = self.attempts.values_mut().filter_map(|attempt| match &mut attempt.side {
            Side::Dialling(outgoing) => Some(&mut outgoing.connector.id),
            Side::Answered(_) => None,
        });
        self.connections.ids_to_migrate().chain(self.listeners.ids()).chain(dials).try_for_each(migrate)
    }

    fn is_idle(&self) -> bool {
        self.rendezvous.is_empty()
    }
}

impl Manager {
    /// A rendezvous's timer has run out. It is time to give up an attempt, to give up altogether, or to try.
    fn advance_rendezvous(&mut self, key: Key, now: Instant) {
        let Some(rendezvous) = self.rendezvous.get(&key) else { return };
        let deadline = rendezvous.extended_deadline(&self.listeners);
        if let Some(attempt) = rendezvous.attempt {
            self.fail_attempt(attempt, Reason::NoAnswer);
        } else if now >= deadline {
            self.finish(key, Err(rendezvous.reason));
        } else if load_in_background() {
            event_loop::set_timer(key, Some(now + FIRST_PAUSE));
        } else if !rendezvous.ends.is_client {
            self.dial_queue.push_back(key);
        } else if let Err(errno) = self.listeners.join(key, &rendezvous.ends) {
            self.retry_or_fail(key, errno.into());
        } else {
            event_loop::set_timer(key, Some(deadline));
        }
    }

    fn dial(&mut self, rendezvous: Key) {
        let Some(&Rendezvous { ends, is_redial, .. }) = self.rendezvous.get(&rendezvous) else { return };
        if !is_redial && silent_hosts::has_been_silent(ends.peer.ip()) {
            return self.retry_or_fail(rendezvous, Reason::RecentlyNoAnswer);
        }
        let key = Owner::Lane.new_key();
        match Attempt::dial(key, rendezvous, ends) {
            Ok(attempt) => self.add_attempt(key, attempt),
            Err(errno) => self.retry_or_fail(rendezvous, errno.into()),
        }
    }

    /// Answers a dial. The latest one takes the place of any that has not proved itself yet.
    fn handle_request(&mut self, event: Event) {
        let (listener, key) = (event.key, Owner::Lane.new_key());
        let Some(request) = LaneRequest::new(event, key) else { return };
        let Some(rendezvous) = self.listeners.find_rendezvous(listener, request.server()) else { return };
        let Some(&Rendezvous { ends, attempt: earlier, .. }) = self.rendezvous.get(&rendezvous) else {
            return;
        };
        if let Some(earlier) = earlier {
            self.abandon_attempt(earlier);
        }
        match Attempt::answer(key, rendezvous, ends, request) {
            Ok((attempt, connection, id)) => {
                self.connections.insert(key, connection, id);
                self.add_attempt(key, attempt);
            }
            // The server has given up meanwhile.
            Err(Errno::INVAL) => self.retry_or_fail(rendezvous, Reason::NoAnswer),
            Err(errno) => self.retry_or_fail(rendezvous, errno.into()),
        }
    }

    fn add_attempt(&mut self, key: Key, attempt: Attempt) {
        if let Some(rendezvous) = self.rendezvous.get_mut(&attempt.rendezvous) {
            rendezvous.attempt = Some(key);
        }
        event_loop::set_timer(attempt.rendezvous, Some(Instant::now() + ATTEMPT_LIMIT));
        self.attempts.insert(key, attempt);
    }

    fn remove_attempt(&mut self, key: Key) -> Option<Attempt> {
        let attempt = self.attempts.remove(&key)?;
        if let Some(rendezvous) = self.rendezvous.get_mut(&attempt.rendezvous) {
            rendezvous.attempt = None;
        }
        Some(attempt)
    }

    /// Returns the key of the attempt's rendezvous.
    fn abandon_attempt(&mut self, key: Key) -> Option<Key> {
        let attempt = self.remove_attempt(key)?;
        let rendezvous = attempt.rendezvous;
        attempt.abandon();
        self.connections.remove(key);
        Some(rendezvous)
    }

    fn fail_attempt(&mut self, key: Key, reason: Reason) {
        if let Some(rendezvous) = self.abandon_attempt(key) {
            self.retry_or_fail(rendezvous, reason);
        }
    }

    fn end_connection(&mut self, key: Key) {
        self.connections.end(key);
        self.check_proof(key);
    }

    fn check_proof(&mut self, key: Key) {
        if let Some(progress) = self.attempts.get(&key).map(Attempt::check_proof) {
            self.handle_progress(key, progress);
        }
    }

    /// Acts on what a step of an attempt has given: nothing yet, a connection that is proved, or a failure.
    fn handle_progress(&mut self, key: Key, progress: Result<Option<Arc<Connection>>, Reason>) {
        let connection = match progress {
            Ok(Some(connection)) => connection,
            Ok(None) => return,
            Err(reason) => return self.fail_attempt(key, reason),
        };
        let Some(attempt) = self.remove_attempt(key) else { return };
        connection.source().clear();
        if let Side::Dialling(outgoing) = attempt.side {
            self.connections.insert(key, connection.clone(), outgoing.connector.id);
            // The connection may have failed already, and its notification was ignored while it was not in the table.
            event_loop::notify(key);
        } else if let Some(rendezvous) = self.rendezvous.get(&attempt.rendezvous) {
            self.listeners.mark_busy(rendezvous.ends.peer, Instant::now());
        }
        self.finish(attempt.rendezvous, Ok(connection));
    }

    /// Arranges another try if the cause of a failure may pass, and otherwise ends the rendezvous.
    fn retry_or_fail(&mut self, key: Key, reason: Reason) {
        let Some(rendezvous) = self.rendezvous.get_mut(&key) else { return };
        let (now, ends) = (Instant::now(), rendezvous.ends);
        // The client has not found the connection busy yet, or another process has its port.
        let is_early = matches!(reason, Reason::NoListener | Reason::Other(Errno::ADDRINUSE));
        // A stranger must not be able to end the client's wait.
        let may_be_stranger = ends.is_client && matches!(reason, Reason::FailedProof | Reason::NoAnswer);
        if !(rendezvous.is_redial || is_early || may_be_stranger) {
            if reason == Reason::NoAnswer {
                silent_hosts::remember(ends.peer.ip(), now);
            }
            return self.finish(key, Err(reason));
        }
        if !is_early {
            rendezvous.reason = reason;
        }
        if reason == Reason::FailedProof {
            status::warn_of_failed_proof(ends.peer);
        }
        let next = (now + rendezvous.pause).min(rendezvous.extended_deadline(&self.listeners));
        event_loop::set_timer(key, Some(next));
        let is_awaited = settings().upgrade_after == 0 && !rendezvous.is_redial;
        let longest = if is_awaited { LONGEST_PAUSE_IF_AWAITED } else { LONGEST_PAUSE };
        rendezvous.pause = (rendezvous.pause * 3).min(longest);
    }

    fn finish(&mut self, key: Key, outcome: Result<Arc<Connection>, Reason>) {
        if let Some(rendezvous) = self.remove(key) {
            rendezvous.result.put(outcome);
        }
    }

    fn remove(&mut self, key: Key) -> Option<Rendezvous> {
        let rendezvous = self.rendezvous.remove(&key)?;
        event_loop::set_timer(key, None);
        if let Some(attempt) = rendezvous.attempt {
            self.abandon_attempt(attempt);
        }
        if rendezvous.ends.is_client {
            self.listeners.leave(key, &rendezvous.ends);
        }
        Some(rendezvous)
    }
}
