//! What one process keeps for a listener: the requests that wait for an answer, and the connections that are ready.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::local::Local;
use super::shared_queue::{OwnerId, OwnerSockets, SharedQueue};
use crate::cm::event_loop::{self, Key};
use crate::cm::request::Request;
use crate::rdma::connection::Connection;
use crate::rdma::stream::{Transport, Tuning};
use crate::runtime::notify::{READABLE, Source};
use crate::runtime::progress;
use crate::sys::Lock;
use crate::sys::process::ForkGeneration;
use crate::sys::rdmacm::Id;

/// After this long an unanswered request is rejected. The peer's kernel gives up soon after anyway.
pub const REQUEST_LIFETIME: Duration = Duration::from_secs(60);

/// The part of a listener that a forked child inherits. Each process builds its own [`AcceptQueue`] from it.
pub struct ListenerData {
    pub key: Key,
    pub local: Local,
    pub source: Arc<Source>,
    pub state: Lock<ListenerState>,
}

pub struct ListenerState {
    pub backlog: usize,
    pub tuning: Tuning,
    /// Made at the first fork, and dropped when this process closes the listener.
    pub shared_queue: Option<SharedQueue>,
    /// The last process to have waited or accepted here.
    pub user: Option<ForkGeneration>,
    /// This process's accept queue has a connection ready.
    pub has_ready: bool,
    /// The shared queue may hold a request.
    pub may_have_queued: bool,
}

impl ListenerData {
    /// Wakes those who wait to accept, because the shared queue may hold a request.
    pub fn announce_queued(&self) {
        self.state.lock().may_have_queued = true;
        self.source.notify(READABLE);
    }
}

/// This process's part in a listener that several hold.
#[derive(Default)]
pub enum Role {
    /// The listener has never been inherited.
    #[default]
    Unshared,
    Owner {
        id: OwnerId,
        sockets: OwnerSockets,
    },
    Worker {
        owner: OwnerId,
        control_socket: Key,
    },
    /// The process could neither reach an owner nor bind the port. It tries again after this pause.
    Searching {
        pause: Duration,
    },
}

pub struct Waiting {
    pub key: Key,
    pub request: Request,
    pub since: Instant,
}

pub struct AcceptQueue {
    pub listener: Arc<ListenerData>,
    /// The listening id, which only the process that owns the port has.
    pub id: Option<Id>,
    /// Requests beyond the backlog wait here, without a queue pair or buffers.
    pub waiting: VecDeque<Waiting>,
    /// How many requests have been answered or put in the shared queue, and are not yet in `ready`.
    pub in_progress: usize,
    pub ready: VecDeque<Arc<Connection>>,
    /// This process has waited or accepted here.
    pub is_used: bool,
    /// This process has closed the listener, and keeps the port for its children.
    pub is_closed: bool,
    pub role: Role,
}

impl AcceptQueue {
    pub fn owner_sockets(&self) -> Option<&OwnerSockets> {
        match &self.role {
            Role::Owner { sockets, .. } => Some(sockets),
            _ => None,
        }
    }

    /// Whether this process has closed the listener, and no other can accept through it either.
    pub fn is_deserted(&self) -> bool {
        self.is_closed && !self.owner_sockets().is_some_and(OwnerSockets::has_takers)
    }

    pub fn ids(&mut self) -> impl Iterator<Item = &mut Id> {
        self.id.iter_mut().chain(self.waiting.iter_mut().filter_map(|waiting| waiting.request.id_mut()))
    }

    pub fn push_ready(&mut self, connection: Arc<Connection>) {
        self.ready.push_back(connection);
        self.listener.state.lock().has_ready = true;
        self.listener.source.notify(READABLE);
    }

    pub fn pop_ready(&mut self) -> Option<Arc<Connection>> {
        let oldest = self.ready.pop_front();
        self.listener.state.lock().has_ready = !self.ready.is_empty();
        self.schedule_waiting();
        oldest
    }

    /// Resets the connections that are ready, since the program will never accept them.
    pub fn reset_ready(&mut self) {
        for connection in self.ready.drain(..) {
            connection.close(true);
        }
        self.listener.state.lock().has_ready = false;
    }

    /// The backlog may have room now, so the progress thread should look at the waiting requests.
    fn schedule_waiting(&self) {
        if !self.waiting.is_empty() {
            event_loop::set_timer(self.listener.key, Some(Instant::now()));
            progress::kick();
        }
    }
}

/// The accept queues of one process, by their listeners' keys.
#[derive(Default)]
pub struct AcceptQueues(pub BTreeMap<Key, AcceptQueue>);

impl AcceptQueues {
    pub fn get(&mut self, listener: Key) -> Option<&mut AcceptQueue> {
        self.0.get_mut(&listener)
    }

    pub fn get_or_create(&mut self, listener: &Arc<ListenerData>) -> &mut AcceptQueue {
        self.0.entry(listener.key).or_insert_with(|| {
            // In a forked child, the flag still describes the parent's queue.
            listener.state.lock().has_ready = false;
            AcceptQueue {
                listener: listener.clone(),
                id: None,
                waiting: VecDeque::new(),
                in_progress: 0,
                ready: VecDeque::new(),
                is_used: false,
                is_closed: false,
                role: Role::Unshared,
            }
        })
    }

    /// One of a listener's requests is no longer in progress, which frees a place in its backlog.
    pub fn finish_request(&mut self, listener: Key) {
        if let Some(queue) = self.get(listener) {
            queue.in_progress -= 1;
            queue.schedule_waiting();
        }
    }
}
