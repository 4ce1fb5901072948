//! The lanes' handler in the CM event loop. It makes the dials that servers wish for, and passes each event to the
//! handshake or the group that it concerns.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use libc::{POLLIN, pollfd};

use super::answer::{Answers, Formed};
use super::context::{Context, is_own_name};
use super::devices::Devices;
use super::dial::{Dial, Outcome, Wish};
use super::group::{Group, Sockets};
use super::groups::{self, GROUPS};
use super::poller::{self, CHORES};
use super::supervisor::Supervisor;
use super::{listeners, waiting};
use crate::cm::event_loop::{self, Handler, HandlerCell, Key, Owner, Unlocked};
use crate::config::settings;
use crate::lane::history::Host;
use crate::proto::lane::history::Standing;
use crate::proto::lane::mux::Phase;
use crate::proto::lane::mux::frame::Message;
use crate::proto::lane::remote_handshake::Nonce;
use crate::runtime::progress::{self, Place, PollSet};
use crate::status::Reason;
use crate::sys::process::PerProcess;
use crate::sys::rdmacm::{Event, EventKind, Id};
use crate::sys::{Lock, Result, kernel};

/// The most dials under way, and the most to one host that is known to have rsock. Any other host gets one at a time.
const MAX_DIALS: usize = 16;
const MAX_DIALS_TO_HOST: usize = 4;
/// A client that should have rsock may not have opened its port yet. The pause between tries doubles from this.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const MAX_TRIES: u32 = 4;
/// Under `upgrade_after = 0` the server dials at its first call, which may be long before the client's.
const MAX_TRIES_AT_ONCE: u32 = 10;

#[derive(Default)]
struct Manager {
    dials: BTreeMap<Key, Dial>,
    answers: Answers,
    groups: BTreeMap<Key, Supervisor>,
    /// The group of each rail, by their keys.
    rails: BTreeMap<Key, Key>,
    devices: Devices,
}

static MANAGER: HandlerCell<Manager> = HandlerCell::new(Owner::Lane);
/// These have a lock of their own, so that no call of the program's waits while the manager makes a queue pair.
static WISHES: PerProcess<Lock<Vec<Wish>>> = PerProcess::new();

/// Has the progress thread answer on this process's ports.
pub fn start() -> Result<()> {
    MANAGER.register();
    let is_new = poller::open()?;
    progress::start(Place::RdmaGroups, GROUPS.get())?;
    if is_new {
        listeners::serve_all();
        event_loop::wake()?;
    }
    Ok(())
}

/// Has the progress thread dial a connection's client, unless its host has refused lately.
pub fn wish(wish: Wish) -> std::result::Result<(), Reason> {
    check_host(&wish)?;
    start()?;
    WISHES.get().lock().push(wish);
    event_loop::notify(CHORES);
    Ok(())
}

fn check_host(wish: &Wish) -> std::result::Result<Standing, Reason> {
    match Host(wish.ends.peer.ip()).standing() {
        Standing::Refused => Err(Reason::PeerHasNoRsock),
        Standing::Blocked => Err(Reason::ControlBlocked),
        standing => Ok(standing),
    }
}

impl Manager {
    fn advance(&mut self, key: Key, now: Instant) {
        if key == CHORES {
            let next = [self.start_dials(now), listeners::expire(now)];
            event_loop::set_timer(CHORES, next.into_iter().flatten().min());
        } else if self.dials.contains_key(&key) {
            self.advance_dial(key, now);
        } else if self.groups.contains_key(&key) || self.rails.contains_key(&key) {
            self.supervise(self.rails.get(&key).copied().unwrap_or(key), now, |_| {});
        } else if let Some(Formed { key, client, sockets }) = self.answers.advance(key, now) {
            let added = self.add_group(
                key,
                client.context,
                (client.context.client_name(), client.ends.local.port()),
                sockets,
                now,
            );
            match added {
                Ok(()) => self.supervise(key, now, |supervisor| supervisor.serve(client.ends.peer.port())),
                Err(errno) => waiting::fail(&client.ends, errno.into()),
            }
        }
    }

    fn add_group(
        &mut self,
        key: Key,
        context: Context,
        client: (Nonce, u16),
        sockets: Sockets,
        now: Instant,
    ) -> Result<()> {
        let is_within_process = match context.hosts.is_client {
            true => self.dials.values().any(|dial| dial.client == Some(client.0) && dial.port == client.1),
            false => is_own_name(&client.0),
        };
        let group = Arc::new(Group::new(key, context, client, is_within_process, sockets)?);
        self.groups.insert(key, Supervisor::new(group, now));
        Ok(())
    }

    /// Has `first` act on a group, and then does all that is due there.
    fn supervise(&mut self, key: Key, now: Instant, first: impl FnOnce(&mut Supervisor)) {
        let Some(supervisor) = self.groups.get_mut(&key) else { return };
        self.rails.remove(&supervisor.rails.key);
        first(supervisor);
        if supervisor.advance(&mut self.devices, now) {
            self.rails.insert(supervisor.rails.key, key);
            event_loop::set_timer(key, supervisor.deadline(now));
        } else {
            self.groups.remove(&key);
            event_loop::set_timer(key, None);
        }
    }

    /// Starts the dials that are due and that the limits allow. Returns when the next will be due.
    fn start_dials(&mut self, now: Instant) -> Option<Instant> {
        let mut wishes = std::mem::take(&mut *WISHES.get().lock());
        wishes.retain(|wish| !self.try_wish(wish, now));
        let next = wishes.iter().map(|wish| wish.not_before).filter(|at| *at > now).min();
        WISHES.get().lock().splice(..0, wishes);
        next
    }

    /// Returns false if the wish has to wait.
    fn try_wish(&mut self, wish: &Wish, now: Instant) -> bool {
        let to_host =
            self.dials.values().filter(|dial| dial.wish.ends.peer.ip() == wish.ends.peer.ip()).count();
        // A connection that has ended still stands for those to come, unless its host has a group or is getting one.
        let is_needless = || wish.obstacle.is_none() && !waiting::contains(&wish.ends);
        if (to_host > 0 || groups::has_group_with(&wish.ends)) && is_needless() {
            return true;
        }
        let most = match check_host(wish) {
            Ok(Standing::HasRsock) => MAX_DIALS_TO_HOST,
            Ok(_) => 1,
            Err(reason) => {
                waiting::fail(&wish.ends, reason);
                return true;
            }
        };
        if now < wish.not_before || to_host >= most || self.dials.len() >= MAX_DIALS {
            return false;
        }
        let key = Owner::Lane.new_key();
        match Dial::new(key, *wish, now) {
            Ok(dial) => {
                self.dials.insert(key, dial);
                self.advance_dial(key, now);
            }
            Err(errno) => waiting::fail(&wish.ends, errno.into()),
        }
        true
    }

    fn advance_dial(&mut self, key: Key, now: Instant) {
        let Some(mut dial) = self.dials.remove(&key) else { return };
        let (wish, mut is_forming) = (dial.wish, false);
        let outcome = dial.advance(now, |client| {
            let is_theirs = |group: &Group| group.client == *client && group.context == wish.context;
            let mut known = groups::between(&wish.ends, is_theirs);
            known.retain(|group| group.look(|state| state.mux.phase() == Phase::Open));
            for group in &known {
                group.with(|state| state.mux.send_message(Message::Serves(wish.ends.local.port())));
            }
            let has_other_dial = self
                .dials
                .values()
                .any(|other| other.client == Some(*client) && other.wish.context == wish.context);
            is_forming |= has_other_dial;
            has_other_dial || !known.is_empty()
        });
        let Some(outcome) = outcome else {
            event_loop::set_timer(key, Some(dial.deadline()));
            self.dials.insert(key, dial);
            return;
        };
        event_loop::set_timer(key, None);
        event_loop::notify(CHORES);
        let host = Host(wish.ends.peer.ip());
        let is_at_once = settings().upgrade_after == 0;
        let retry = || {
            let has_tries = wish.tries + 1 < if is_at_once { MAX_TRIES_AT_ONCE } else { MAX_TRIES };
            let again =
                Wish { not_before: now + FIRST_PAUSE * (1 << wish.tries), tries: wish.tries + 1, ..wish };
            (has_tries && waiting::contains(&wish.ends)).then(|| WISHES.get().lock().push(again)).is_some()
        };
        if dial.client.is_some() || matches!(outcome, Outcome::Known) {
            host.remember(Standing::HasRsock);
        }
        let reason = match outcome {
            Outcome::Formed(sockets) => {
                match self.add_group(
                    key,
                    wish.context,
                    (dial.client.unwrap_or_default(), dial.port),
                    sockets,
                    now,
                ) {
                    Ok(()) => return self.supervise(key, now, |_| {}),
                    Err(errno) => errno.into(),
                }
            }
            Outcome::Known => {
                // The group that is being set up may be for another port, or may fail.
                let _ = is_forming && retry();
                return;
            }
            Outcome::Refused if is_at_once || host.standing() == Standing::HasRsock => {
                if retry() {
                    return;
                }
                Reason::PeerHasNoRsock
            }
            Outcome::Refused => {
                host.remember(Standing::Refused);
                Reason::PeerHasNoRsock
            }
            Outcome::Blocked => {
                host.remember(Standing::Blocked);
                Reason::ControlBlocked
            }
            Outcome::Failed(reason) => reason,
        };
        waiting::fail(&wish.ends, reason);
    }
}

impl Handler for Manager {
    fn handle_event(&mut self, event: Event) {
        let now = Instant::now();
        if let Some(&group) = self.rails.get(&event.key) {
            self.supervise(group, now, |supervisor| supervisor.rails.handle_event(event, now));
        } else if matches!(event.kind, EventKind::DeviceRemoved) {
            self.devices.handle_removal(event.key);
        }
    }

    fn handle_timeout(&mut self, key: Key, now: Instant) {
        if !self.answers.expire(key) {
            self.advance(key, now);
        }
    }

    fn handle_notification(&mut self, key: Key, now: Instant) {
        self.advance(key, now);
    }

    fn finish_pass(&mut self, polled: &[pollfd], watch: &mut PollSet) -> Vec<Unlocked> {
        if let Some(set) = poller::fd() {
            if polled.iter().any(|fd| fd.fd == set && fd.revents != 0) {
                poller::ready().into_iter().for_each(|key| self.advance(key, Instant::now()));
            }
            watch.push(kernel::interest(set, POLLIN));
        }
        Vec::new()
    }

    fn migrate_ids(&mut self, migrate: &mut dyn FnMut(&mut Id) -> Result<()>) -> Result<()> {
        let of_rails = self.groups.values_mut().flat_map(|supervisor| supervisor.rails.ids());
        of_rails.chain(self.devices.ids()).try_for_each(migrate)
    }

    fn is_idle(&self) -> bool {
        self.groups.is_empty() && self.dials.is_empty() && self.answers.is_empty()
    }
}
