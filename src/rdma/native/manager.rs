//! The native sockets' handler in the CM event loop. It decides which process answers each request, and when.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use libc::pollfd;

use super::accept_queue::{AcceptQueue, AcceptQueues, ListenerData, REQUEST_LIFETIME, Role, Waiting};
use super::dials::Dials;
use super::local::Local;
use super::open::{IdHolder, OpenConnections};
use super::prefork::{Prefork, RelayedEvent, RemoteId};
use super::shared_queue::{QueuedRequest, SharedQueue};
use crate::cm::event_loop::{self, Handler, HandlerCell, Key, Owner, Unlocked};
use crate::cm::request::{Request, RequestInfo};
use crate::rdma::connection::Connection;
use crate::rdma::protocol::Hello;
use crate::rdma::stream::Tuning;
use crate::rdma::{engine, setup};
use crate::runtime::progress::{self, PollSet};
use crate::status::{self, Reason};
use crate::sys::rdmacm::{Event, EventKind, Id};
use crate::sys::{Errno, Result};

/// A listener with this many requests waiting beyond its backlog rejects further ones.
const MAX_WAITING: usize = 4096;
/// A server that has not yet asked for a connection may be about to fork its workers, and they could not use one that
/// it had answered. Its first requests therefore wait this long.
const FORK_GRACE: Duration = Duration::from_millis(500);
/// How often waiting requests are looked at when nothing else happens.
const RECHECK: Duration = Duration::from_millis(100);
/// The pause before another search for a listener's owner doubles from the first of these to the second.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Manager {
    /// The ids of sockets that are bound, and neither listen nor connect yet.
    pub reserved: BTreeMap<Key, Id>,
    pub dials: Dials,
    pub queues: AcceptQueues,
    prefork: Prefork,
    open: OpenConnections,
}

pub static MANAGER: HandlerCell<Manager> = HandlerCell::new(Owner::Native);

impl Handler for Manager {
    fn handle_event(&mut self, event: Event) {
        let key = event.key;
        match event.kind {
            _ if self.dials.contains(key) => self.dials.handle_event(&mut self.open, event),
            EventKind::Request(_) => self.handle_request(event),
            EventKind::Established => self.handle_established(key),
            EventKind::Disconnected | EventKind::Rejected | EventKind::Failed => self.end(key),
            EventKind::DeviceRemoved => {
                if let Some(connection) = self.open.get(key) {
                    connection.device.fail();
                }
                self.reserved.remove(&key);
                self.handle_lost_port(key);
                self.end(key);
                engine::close_obsolete_devices();
            }
            _ => {}
        }
    }

    /// The key is that of an open connection, a connect, a request in a shared queue, or a listener.
    fn handle_timeout(&mut self, key: Key, now: Instant) {
        self.handle_notification(key, now);
        self.dials.handle_timeout(key, now);
        self.prefork.take_unanswered(&mut self.queues, key);
        self.serve_waiting(key);
    }

    fn handle_notification(&mut self, key: Key, now: Instant) {
        match self.open.get(key).map(|connection| connection.run_timers(now)) {
            Some(true) => self.open.pass_to_listener(&mut self.queues, key),
            Some(false) => self.end(key),
            None => {}
        }
    }

    fn finish_pass(&mut self, polled: &[pollfd], watch: &mut PollSet) -> Vec<Unlocked> {
        let is_ready = |fd| polled.iter().any(|other| other.fd == fd && other.revents != 0);
        self.prefork.register_workers(&mut self.queues, is_ready);
        for control_socket in self.prefork.ready_control_sockets(is_ready) {
            while let Some(event) = self.prefork.read_control_socket(&mut self.queues, control_socket) {
                match event {
                    RelayedEvent::Established(key) => self.handle_established(key),
                    RelayedEvent::Ended(keys) => keys.into_iter().for_each(|key| self.end(key)),
                }
            }
        }
        self.prefork.remove_deserted_listeners(&mut self.queues);
        self.prefork.watch(&self.queues, watch);
        std::mem::take(&mut self.dials.results)
    }

    fn migrate_ids(&mut self, migrate: &mut dyn FnMut(&mut Id) -> Result<()>) -> Result<()> {
        (self.reserved.values_mut())
            .chain(self.open.ids())
            .chain(self.dials.ids())
            .chain(self.queues.0.values_mut().flat_map(AcceptQueue::ids))
            .chain(self.prefork.ids())
            .try_for_each(migrate)
    }

    fn is_idle(&self) -> bool {
        self.dials.is_empty() && self.queues.0.is_empty() && self.prefork.is_idle()
    }
}

/// Makes the connection for a request that this or another process holds, and logs why if it cannot.
fn prepare_answer(key: Key, request: &RequestInfo, tuning: Tuning) -> Result<Arc<Connection>> {
    Hello::of_request(tuning.protocol, request)
        .and_then(|hello| setup::prepare_answer(key, request, hello, tuning))
        .inspect_err(|errno| {
            status::report_refusal(request.endpoints.peer(), Reason::from(*errno));
        })
}

impl Manager {
    /// Returns an id that is bound to `local`, and whose events carry `key`. It is the reserved id if this process has
    /// that, and otherwise a new one.
    pub fn bind(&mut self, key: Key, local: Local, reservation: Option<Key>) -> Result<Id> {
        let mut id = match reservation.and_then(|reservation| self.reserved.remove(&reservation)) {
            Some(id) => id,
            None => {
                self.prefork.remove_deserted_listeners(&mut self.queues);
                local.bind_new_id(key)?
            }
        };
        id.set_key(key);
        if local.type_of_service != 0 {
            id.set_type_of_service(local.type_of_service)?;
        }
        Ok(id)
    }

    fn handle_established(&mut self, key: Key) {
        if let Some(connection) = self.open.get(key) {
            connection.handle_established();
            self.open.pass_to_listener(&mut self.queues, key);
        }
        self.prefork.relay_established(key);
    }

    /// A connection or a request is over on the wire. It may be this process's own, or a worker's.
    fn end(&mut self, key: Key) {
        self.prefork.relay_end(&mut self.queues, key);
        self.open.end(&mut self.queues, &mut self.prefork, key);
    }

    /// A request that is not kept is rejected when it is dropped.
    fn handle_request(&mut self, event: Event) {
        let (listener, key) = (event.key, Owner::Native.new_key());
        let Ok(request) = Request::new(event, key) else { return };
        let Some(queue) = self.queues.get(listener) else { return };
        let local = queue.listener.local;
        if request.info.endpoints.may_reach(local.address)
            && queue.waiting.len() < MAX_WAITING
            && Hello::of_request(local.protocol, &request.info).is_ok()
        {
            queue.waiting.push_back(Waiting { key, request, since: Instant::now() });
            self.serve_waiting(listener);
        }
    }

    /// Answers a listener's waiting requests, as far as its backlog allows. A process that does not have the port looks
    /// for the owner instead.
    pub fn serve_waiting(&mut self, listener: Key) {
        if self.queues.get(listener).is_none_or(|queue| queue.id.is_none()) {
            self.find_owner(listener);
            return;
        }
        let now = Instant::now();
        while let Some(waiting) = self.queues.get(listener).and_then(|queue| queue.waiting.pop_front()) {
            if now < waiting.since + REQUEST_LIFETIME
                && let Some(waiting) = self.serve(listener, waiting, now)
            {
                if let Some(queue) = self.queues.get(listener) {
                    queue.waiting.push_front(*waiting);
                }
                event_loop::set_timer(listener, Some(now + RECHECK));
                return;
            }
        }
    }

    /// Answers a request, or puts it in the shared queue. Returns the request if it has to wait.
    fn serve(&mut self, listener: Key, waiting: Waiting, now: Instant) -> Option<Box<Waiting>> {
        let queue = self.queues.get(listener)?;
        let (backlog, tuning, has_forked) = {
            let state = queue.listener.state.lock();
            (state.backlog, state.tuning, state.shared_queue.is_some())
        };
        if queue.in_progress + queue.ready.len() > backlog {
            return Some(Box::new(waiting));
        }
        // A program that connects to itself before it accepts must not wait for workers that never come.
        let port = queue.listener.local.address.port();
        let is_own_client = || self.dials.any_to_port(port);
        let awaits_workers = has_forked && !queue.is_used && !is_own_client();
        if queue.is_closed || awaits_workers || self.prefork.has_workers(listener) {
            return self.prefork.enqueue(queue, waiting);
        }
        if !queue.is_used && now < waiting.since + FORK_GRACE && (has_forked || !is_own_client()) {
            return Some(Box::new(waiting));
        }
        if self.answer(waiting.key, waiting.request, tuning, Some(listener)).is_ok() {
            self.queues.get(listener)?.in_progress += 1;
        }
        None
    }

    /// Accepts a request whose id this process has. With a `listener`, that gets the connection once it is established.
    fn answer(
        &mut self,
        key: Key,
        request: Request,
        tuning: Tuning,
        listener: Option<Key>,
    ) -> Result<Arc<Connection>> {
        let connection = prepare_answer(key, &request.info, tuning)?;
        let id = setup::send_answer(request, &connection, &[])?;
        self.open.insert(key, connection.clone(), IdHolder::Here(id), listener);
        Ok(connection)
    }

    /// Returns a connection that is ready, or else answers a request from the shared queue.
    pub fn accept(&mut self, listener: Key) -> Option<Arc<Connection>> {
        let queue = self.queues.get(listener)?;
        if let Some(ready) = queue.pop_ready() {
            return Some(ready);
        }
        let data = queue.listener.clone();
        loop {
            let (request, tuning) = {
                let state = data.state.lock();
                (state.shared_queue.as_ref()?.take()?, state.tuning)
            };
            if let Some(connection) = self.answer_queued(listener, &request, tuning) {
                progress::kick();
                return Some(connection);
            }
        }
    }

    fn answer_queued(
        &mut self,
        listener: Key,
        queued: &QueuedRequest,
        tuning: Tuning,
    ) -> Option<Arc<Connection>> {
        let queue = self.queues.get(listener)?;
        if queue.id.is_none() && !matches!(queue.role, Role::Worker { owner, .. } if owner == queued.owner) {
            // There is a new owner, and this process has not yet noticed the old one's exit.
            if let Role::Worker { .. } = queue.role {
                queue.role = Role::Searching { pause: Duration::ZERO };
            }
            self.find_owner(listener);
        }
        match self.queues.get(listener)?.role {
            Role::Owner { id, .. } if id == queued.owner => {
                let request = self.prefork.take_unanswered(&mut self.queues, queued.key)?;
                self.answer(queued.key, request, tuning, None).ok()
            }
            Role::Worker { owner, control_socket }
                if owner == queued.owner && self.prefork.has_control_socket(control_socket) =>
            {
                let (key, id) = (Owner::Native.new_key(), RemoteId { control_socket, request: queued.key });
                let Ok(connection) = prepare_answer(key, &queued.info, tuning) else {
                    self.prefork.destroy_remote_id(&self.queues, id);
                    return None;
                };
                self.prefork.accept_through_owner(id, key, &connection);
                self.open.insert(key, connection.clone(), IdHolder::ListenerOwner(id), None);
                Some(connection)
            }
            // The request went with the owner that queued it.
            _ => None,
        }
    }

    /// Gives a listener that this process owns its shared queue, before its first fork.
    pub fn share(&mut self, listener: &ListenerData) -> Result<()> {
        let mut state = listener.state.lock();
        if state.shared_queue.is_none()
            && let Some(queue) = self.queues.get(listener.key)
        {
            let shared_queue = SharedQueue::new()?;
            let (id, sockets) = shared_queue.become_owner()?;
            queue.role = Role::Owner { id, sockets };
            state.shared_queue = Some(shared_queue);
        }
        Ok(())
    }

    /// Registers with the owner of a listener's port, or becomes the owner, or arranges to try again.
    fn find_owner(&mut self, key: Key) {
        let Some(queue) = self.queues.get(key) else { return };
        let last_pause = match queue.role {
            Role::Worker { .. } => return,
            Role::Searching { pause } => pause,
            Role::Unshared | Role::Owner { .. } => Duration::ZERO,
        };
        let listener = queue.listener.clone();
        let role =
            self.become_worker(&listener).or_else(|_| self.take_port(&listener)).unwrap_or_else(|_| {
                let pause = (last_pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
                event_loop::set_timer(key, Some(Instant::now() + pause));
                Role::Searching { pause }
            });
        self.queues.get_or_create(&listener).role = role;
        listener.announce_queued();
        progress::kick();
    }

    fn become_worker(&mut self, listener: &ListenerData) -> Result<Role> {
        let (owner, port) =
            listener.state.lock().shared_queue.as_ref().ok_or(Errno::NOENT)?.register_with_owner()?;
        Ok(Role::Worker { owner, control_socket: self.prefork.add_control_socket(port, listener.key, false) })
    }

    /// The kernel lets only one listener have the port, which settles who the owner is.
    fn take_port(&mut self, listener: &Arc<ListenerData>) -> Result<Role> {
        let mut id = self.bind(listener.key, listener.local, None)?;
        id.listen()?;
        let owner = listener.state.lock().shared_queue.as_ref().map(SharedQueue::become_owner).transpose()?;
        self.queues.get_or_create(listener).id = Some(id);
        Ok(owner.map_or(Role::Unshared, |(id, sockets)| Role::Owner { id, sockets }))
    }

    /// If `key` is a listener's, its device is gone. It listens again if the address comes back.
    fn handle_lost_port(&mut self, key: Key) {
        let Some(queue) = self.queues.get(key) else { return };
        queue.id = None;
        queue.waiting.clear();
        queue.role = Role::Searching { pause: Duration::ZERO };
        if queue.is_closed {
            self.prefork.remove_listener(&mut self.queues, key);
        } else {
            self.find_owner(key);
        }
    }

    /// This process has closed a listener. It keeps the port for as long as its children can accept there.
    pub fn close_listener(&mut self, listener: &ListenerData) {
        listener.state.lock().shared_queue = None;
        let Some(queue) = self.queues.get(listener.key) else { return };
        queue.is_closed = true;
        queue.reset_ready();
        if queue.is_deserted() {
            self.prefork.remove_listener(&mut self.queues, listener.key);
        }
        progress::kick();
    }
}
