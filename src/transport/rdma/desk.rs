//! What one process keeps for a listener: the requests that wait, and the connections that are ready.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::connection::Connection;
use super::listener::Listener;
use super::manager::{Control, Manager, Open};
use super::prefork::Membership;
use super::wire::Hello;
use super::{Key, new_key};
use crate::cm::steps::{Event, Id, Offer, Request};
use crate::runtime::progress;
use crate::status::{self, Reason};
use crate::sys::Result;
use crate::transport::{Transport, Tuning};

/// Requests beyond the backlog wait without a queue pair or buffers. More than this are rejected.
const MAX_WAITING: usize = 4096;
/// After this long an unanswered request is rejected. The peer's kernel gives up soon after anyway.
pub const REQUEST_LIFETIME: Duration = Duration::from_secs(60);
/// A server that has not yet asked for a connection may be about to fork its workers, and they could
/// not use one that it had answered. Its first requests wait this long.
const FORK_GRACE: Duration = Duration::from_millis(500);
/// How often waiting requests are looked at when nothing else happens.
const RECHECK: Duration = Duration::from_millis(100);

pub(super) struct Waiting {
    pub key: Key,
    pub request: Request,
    pub since: Instant,
}

pub(super) struct Desk {
    pub listener: Arc<Listener>,
    /// Held by the one process that owns the port.
    pub id: Option<Id>,
    pub waiting: VecDeque<Waiting>,
    /// Requests that are answered or offered to workers, and not yet in `ready`.
    pub in_progress: usize,
    pub ready: VecDeque<Arc<Connection>>,
    /// This process has waited or accepted here.
    pub is_used: bool,
    /// This process has closed the listener, and keeps the port for its children.
    pub is_closed: bool,
    pub membership: Membership,
}

impl Desk {
    pub fn ids(&mut self) -> impl Iterator<Item = &mut Id> {
        self.id.iter_mut().chain(self.waiting.iter_mut().filter_map(|waiting| waiting.request.id_mut()))
    }

    pub fn reset_ready(&mut self) {
        self.ready.drain(..).for_each(|connection| connection.close(true));
        self.listener.state.lock().has_ready = false;
    }
}

/// Makes a connection that is ready to send, for a request that this or another process holds.
pub(super) fn prepare(key: Key, offer: &Offer, tuning: Tuning) -> Result<Arc<Connection>> {
    let made = Hello::of_request(tuning.protocol, offer.data(), &offer.endpoints).and_then(|hello| {
        let [first_step, steps @ ..] = offer.steps(&tuning.protocol.parameters());
        let connection = Connection::new(key, &offer.endpoints, false, tuning, Arc::default(), first_step)?;
        connection.meet(hello, &steps).inspect_err(|_| connection.retire())?;
        Ok(connection)
    });
    made.inspect_err(|errno| {
        status::log(format_args!("rejected {}: {}", offer.endpoints.peer(), Reason::from(*errno)))
    })
}

impl Manager {
    pub(super) fn desk(&mut self, listener: &Arc<Listener>) -> &mut Desk {
        self.desks.entry(listener.key).or_insert_with(|| {
            // In a forked child, this still describes the parent's desk.
            listener.state.lock().has_ready = false;
            Desk {
                listener: listener.clone(),
                id: None,
                waiting: VecDeque::new(),
                in_progress: 0,
                ready: VecDeque::new(),
                is_used: false,
                is_closed: false,
                membership: Membership::default(),
            }
        })
    }

    pub(super) fn start_accepting(&mut self, listener: &Arc<Listener>) {
        self.desk(listener).is_used = true;
        match self.wake() {
            Ok(()) => self.run_desk(listener.key),
            Err(errno) => {
                status::warn(format_args!("cannot accept over RDMA on {}: {errno}", listener.local.address))
            }
        }
    }

    pub(super) fn take_request(&mut self, event: Event) {
        let (desk_key, key) = (event.key, new_key());
        let (Some(desk), Ok(request)) = (self.desks.get_mut(&desk_key), Request::new(event, key)) else {
            return;
        };
        let is_allowed = request.offer.endpoints.may_reach(desk.listener.local.address);
        let hello =
            Hello::of_request(desk.listener.local.protocol, request.offer.data(), &request.offer.endpoints);
        if is_allowed && desk.waiting.len() < MAX_WAITING && hello.is_ok() {
            desk.waiting.push_back(Waiting { key, request, since: Instant::now() });
            self.run_desk(desk_key);
        }
    }

    /// Moves waiting requests along, as far as the backlog allows.
    pub(super) fn run_desk(&mut self, desk_key: Key) {
        if self.desks.get(&desk_key).is_none_or(|desk| desk.id.is_none()) {
            return self.find_owner(desk_key);
        }
        let now = Instant::now();
        while let Some(waiting) = self.desks.get_mut(&desk_key).and_then(|desk| desk.waiting.pop_front()) {
            if now < waiting.since + REQUEST_LIFETIME
                && let Some(waiting) = self.serve(desk_key, waiting, now)
            {
                if let Some(desk) = self.desks.get_mut(&desk_key) {
                    desk.waiting.push_front(*waiting);
                }
                return self.timers.set(desk_key, Some(now + RECHECK));
            }
        }
    }

    /// Answers a request or offers it to the workers. Returns it if it has to wait.
    fn serve(&mut self, desk_key: Key, waiting: Waiting, now: Instant) -> Option<Box<Waiting>> {
        let has_workers = self.has_workers(desk_key);
        let desk = self.desks.get_mut(&desk_key)?;
        let (backlog, tuning, has_forked) = {
            let state = desk.listener.state.lock();
            (state.backlog, state.tuning, state.share.is_some())
        };
        if desk.in_progress + desk.ready.len() > backlog {
            return Some(Box::new(waiting));
        }
        // A program that connects to itself before it accepts must not wait for workers that never come.
        let port = desk.listener.local.address.port();
        let is_own_client = || self.dials.values().any(|dialing| dialing.peer.port() == port);
        if desk.is_closed || has_workers || (has_forked && !desk.is_used && !is_own_client()) {
            return self.offer(desk_key, waiting);
        }
        if !desk.is_used && now < waiting.since + FORK_GRACE && (has_forked || !is_own_client()) {
            return Some(Box::new(waiting));
        }
        desk.in_progress += 1;
        if self.answer(waiting.key, waiting.request, tuning, Some(desk_key)).is_err() {
            self.desks.get_mut(&desk_key)?.in_progress -= 1;
        }
        None
    }

    pub(super) fn answer(
        &mut self,
        key: Key,
        request: Request,
        tuning: Tuning,
        desk: Option<Key>,
    ) -> Result<Arc<Connection>> {
        let connection = prepare(key, &request.offer, tuning)?;
        let (queue_pair, hello) = &connection.greeting;
        let id = request
            .accept(*queue_pair, &tuning.protocol.parameters(), hello)
            .inspect_err(|_| connection.retire())?;
        self.open.insert(key, Open { connection: connection.clone(), control: Control::Own(id), desk });
        Ok(connection)
    }

    /// Passes a connection to its listener, if it has become established.
    pub(super) fn hand_over(&mut self, key: Key) {
        let Some(open) = self.open.get_mut(&key) else { return };
        let Some(desk_key) = open.desk.take_if(|_| open.connection.is_established()) else { return };
        match self.desks.get_mut(&desk_key) {
            Some(desk) if !desk.is_closed => {
                desk.ready.push_back(open.connection.clone());
                desk.listener.announce(|state| state.has_ready = true);
            }
            _ => open.connection.close(true),
        }
        self.free_place(desk_key);
    }

    /// A request that was in progress no longer is.
    pub(super) fn free_place(&mut self, desk_key: Key) {
        if let Some(desk) = self.desks.get_mut(&desk_key) {
            desk.in_progress -= 1;
            self.nudge(desk_key);
        }
    }

    /// Has the progress thread look at a desk's waiting requests.
    fn nudge(&mut self, desk_key: Key) {
        if self.desks.get(&desk_key).is_some_and(|desk| !desk.waiting.is_empty()) {
            self.timers.set(desk_key, Some(Instant::now()));
            progress::kick();
        }
    }

    pub(super) fn accept(&mut self, desk_key: Key) -> Option<Arc<Connection>> {
        let desk = self.desks.get_mut(&desk_key)?;
        let ready = desk.ready.pop_front();
        desk.listener.state.lock().has_ready = !desk.ready.is_empty();
        self.nudge(desk_key);
        ready.or_else(|| self.take_ticket(desk_key))
    }

    pub(super) fn close_desk(&mut self, listener: &Listener) {
        listener.state.lock().share = None;
        let Some(desk) = self.desks.get_mut(&listener.key) else { return };
        desk.is_closed = true;
        desk.reset_ready();
        if !desk.membership.is_needed_by_others() {
            self.remove_desk(listener.key);
        }
        progress::kick();
    }

    pub(super) fn remove_desk(&mut self, desk_key: Key) {
        self.desks.remove(&desk_key);
        self.timers.set(desk_key, None);
        self.forget_desk(desk_key);
    }

    /// The listener's device is gone. It listens again if the address comes back.
    pub(super) fn lose_port(&mut self, desk_key: Key) {
        let Some(desk) = self.desks.get_mut(&desk_key) else { return };
        desk.id = None;
        desk.waiting.clear();
        desk.membership = Membership::default();
        if desk.is_closed { self.remove_desk(desk_key) } else { self.find_owner(desk_key) }
    }
}
