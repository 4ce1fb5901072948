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
use crate::rdma::{Transport, Tuning};
use crate::runtime::progress;
use crate::status::{self, Reason};
use crate::sys::Result;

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

pub(super) struct AcceptQueue {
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

impl AcceptQueue {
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
    pub(super) fn accept_queue(&mut self, listener: &Arc<Listener>) -> &mut AcceptQueue {
        self.accept_queues.entry(listener.key).or_insert_with(|| {
            // In a forked child, this still describes the parent's desk.
            listener.state.lock().has_ready = false;
            AcceptQueue {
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
        self.accept_queue(listener).is_used = true;
        match self.wake() {
            Ok(()) => self.run_accept_queue(listener.key),
            Err(errno) => {
                status::warn(format_args!("cannot accept over RDMA on {}: {errno}", listener.local.address))
            }
        }
    }

    pub(super) fn take_request(&mut self, event: Event) {
        let (queue_key, key) = (event.key, new_key());
        let (Some(accept_queue), Ok(request)) =
            (self.accept_queues.get_mut(&queue_key), Request::new(event, key))
        else {
            return;
        };
        let is_allowed = request.offer.endpoints.may_reach(accept_queue.listener.local.address);
        let hello = Hello::of_request(
            accept_queue.listener.local.protocol,
            request.offer.data(),
            &request.offer.endpoints,
        );
        if is_allowed && accept_queue.waiting.len() < MAX_WAITING && hello.is_ok() {
            accept_queue.waiting.push_back(Waiting { key, request, since: Instant::now() });
            self.run_accept_queue(queue_key);
        }
    }

    /// Moves waiting requests along, as far as the backlog allows.
    pub(super) fn run_accept_queue(&mut self, queue_key: Key) {
        if self.accept_queues.get(&queue_key).is_none_or(|accept_queue| accept_queue.id.is_none()) {
            return self.find_owner(queue_key);
        }
        let now = Instant::now();
        while let Some(waiting) =
            self.accept_queues.get_mut(&queue_key).and_then(|accept_queue| accept_queue.waiting.pop_front())
        {
            if now < waiting.since + REQUEST_LIFETIME
                && let Some(waiting) = self.serve(queue_key, waiting, now)
            {
                if let Some(accept_queue) = self.accept_queues.get_mut(&queue_key) {
                    accept_queue.waiting.push_front(*waiting);
                }
                return self.timers.set(queue_key, Some(now + RECHECK));
            }
        }
    }

    /// Answers a request or offers it to the workers. Returns it if it has to wait.
    fn serve(&mut self, queue_key: Key, waiting: Waiting, now: Instant) -> Option<Box<Waiting>> {
        let has_workers = self.has_workers(queue_key);
        let accept_queue = self.accept_queues.get_mut(&queue_key)?;
        let (backlog, tuning, has_forked) = {
            let state = accept_queue.listener.state.lock();
            (state.backlog, state.tuning, state.share.is_some())
        };
        if accept_queue.in_progress + accept_queue.ready.len() > backlog {
            return Some(Box::new(waiting));
        }
        // A program that connects to itself before it accepts must not wait for workers that never come.
        let port = accept_queue.listener.local.address.port();
        let is_own_client = || self.dials.values().any(|dialing| dialing.peer.port() == port);
        if accept_queue.is_closed || has_workers || (has_forked && !accept_queue.is_used && !is_own_client())
        {
            return self.offer(queue_key, waiting);
        }
        if !accept_queue.is_used && now < waiting.since + FORK_GRACE && (has_forked || !is_own_client()) {
            return Some(Box::new(waiting));
        }
        accept_queue.in_progress += 1;
        if self.answer(waiting.key, waiting.request, tuning, Some(queue_key)).is_err() {
            self.accept_queues.get_mut(&queue_key)?.in_progress -= 1;
        }
        None
    }

    pub(super) fn answer(
        &mut self,
        key: Key,
        request: Request,
        tuning: Tuning,
        accept_queue: Option<Key>,
    ) -> Result<Arc<Connection>> {
        let connection = prepare(key, &request.offer, tuning)?;
        let (queue_pair, hello) = &connection.handshake;
        let id = request
            .accept(*queue_pair, &tuning.protocol.parameters(), hello)
            .inspect_err(|_| connection.retire())?;
        self.open
            .insert(key, Open { connection: connection.clone(), control: Control::Own(id), accept_queue });
        Ok(connection)
    }

    /// Passes a connection to its listener, if it has become established.
    pub(super) fn hand_over(&mut self, key: Key) {
        let Some(open) = self.open.get_mut(&key) else { return };
        let Some(queue_key) = open.accept_queue.take_if(|_| open.connection.is_established()) else { return };
        match self.accept_queues.get_mut(&queue_key) {
            Some(accept_queue) if !accept_queue.is_closed => {
                accept_queue.ready.push_back(open.connection.clone());
                accept_queue.listener.announce(|state| state.has_ready = true);
            }
            _ => open.connection.close(true),
        }
        self.free_place(queue_key);
    }

    /// A request that was in progress no longer is.
    pub(super) fn free_place(&mut self, queue_key: Key) {
        if let Some(accept_queue) = self.accept_queues.get_mut(&queue_key) {
            accept_queue.in_progress -= 1;
            self.nudge(queue_key);
        }
    }

    /// Has the progress thread look at a desk's waiting requests.
    fn nudge(&mut self, queue_key: Key) {
        if self.accept_queues.get(&queue_key).is_some_and(|accept_queue| !accept_queue.waiting.is_empty()) {
            self.timers.set(queue_key, Some(Instant::now()));
            progress::kick();
        }
    }

    pub(super) fn accept(&mut self, queue_key: Key) -> Option<Arc<Connection>> {
        let accept_queue = self.accept_queues.get_mut(&queue_key)?;
        let ready = accept_queue.ready.pop_front();
        accept_queue.listener.state.lock().has_ready = !accept_queue.ready.is_empty();
        self.nudge(queue_key);
        ready.or_else(|| self.take_ticket(queue_key))
    }

    pub(super) fn close_accept_queue(&mut self, listener: &Listener) {
        listener.state.lock().share = None;
        let Some(accept_queue) = self.accept_queues.get_mut(&listener.key) else { return };
        accept_queue.is_closed = true;
        accept_queue.reset_ready();
        if !accept_queue.membership.is_needed_by_others() {
            self.remove_accept_queue(listener.key);
        }
        progress::kick();
    }

    pub(super) fn remove_accept_queue(&mut self, queue_key: Key) {
        self.accept_queues.remove(&queue_key);
        self.timers.set(queue_key, None);
        self.forget_accept_queue(queue_key);
    }

    /// The listener's device is gone. It listens again if the address comes back.
    pub(super) fn lose_port(&mut self, queue_key: Key) {
        let Some(accept_queue) = self.accept_queues.get_mut(&queue_key) else { return };
        accept_queue.id = None;
        accept_queue.waiting.clear();
        accept_queue.membership = Membership::default();
        if accept_queue.is_closed { self.remove_accept_queue(queue_key) } else { self.find_owner(queue_key) }
    }
}
