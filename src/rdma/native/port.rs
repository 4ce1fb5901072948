//! A port on which this process listens. Unlike a connection, it is still of use in a forked child.

use std::sync::Arc;

use super::accept_queue::{ListenerData, ListenerState};
use super::connect::Reservation;
use super::local::Local;
use super::manager::MANAGER;
use super::shared_queue::SharedQueue;
use crate::cm::deferred::{self, outside_handlers};
use crate::cm::event_loop::{self, Owner};
use crate::rdma::stream::{Transport, Tuning};
use crate::runtime::notify::Source;
use crate::status;
use crate::sys::process::ForkGeneration;
use crate::sys::{Lock, Result};

pub struct Port {
    /// The address that it was given, with the port filled in.
    pub local: Local,
    data: Arc<ListenerData>,
}

impl Port {
    /// The port announces on `source` when there may be something to accept.
    pub fn open(
        mut local: Local,
        reservation: Option<&Reservation>,
        backlog: usize,
        tuning: Tuning,
        source: Arc<Source>,
    ) -> Result<Self> {
        // A listener that a signal handler has closed may still hold the port.
        deferred::catch_up();
        let (mut manager, key) = (MANAGER.lock(), Owner::Native.new_key());
        let mut id = manager.bind(key, local, reservation.map(|reservation| reservation.key))?;
        id.listen()?;
        local.address.set_port(id.local_address()?.port());
        event_loop::wake()?;
        let state = ListenerState {
            backlog,
            tuning,
            shared_queue: None,
            user: None,
            has_ready: false,
            may_have_queued: false,
        };
        let data = Arc::new(ListenerData { key, local, source, state: Lock::new(state) });
        manager.queues.get_or_create(&data).id = Some(id);
        Ok(Self { local, data })
    }

    /// Changes the backlog, and the tuning of later connections.
    pub fn adjust(&self, backlog: Option<usize>, tuning: Tuning) {
        let mut state = self.data.state.lock();
        state.backlog = backlog.unwrap_or(state.backlog);
        state.tuning = tuning;
    }

    /// Whether there may be something to accept. Asking marks this process as one that accepts here.
    pub fn is_ready(&self) -> bool {
        let last_user = self.data.state.lock().user.replace(ForkGeneration::now());
        if last_user != Some(ForkGeneration::now()) {
            self.start_accepting();
        }
        let mut state = self.data.state.lock();
        state.may_have_queued =
            state.may_have_queued && state.shared_queue.as_ref().is_some_and(SharedQueue::has_request);
        state.has_ready || state.may_have_queued
    }

    fn start_accepting(&self) {
        let mut manager = MANAGER.lock();
        manager.queues.get_or_create(&self.data).is_used = true;
        match event_loop::wake() {
            Ok(()) => manager.serve_waiting(self.data.key),
            Err(errno) => {
                status::warn(format_args!("cannot accept over RDMA on {}: {errno}", self.local.address))
            }
        }
    }

    pub fn accept(&self) -> Option<Arc<dyn Transport>> {
        if self.is_ready() { MANAGER.lock().accept(self.data.key).map(|new| new as _) } else { None }
    }

    /// This process has no descriptor for the listener any more.
    pub fn close(&self) {
        let data = self.data.clone();
        outside_handlers(move || MANAGER.lock().close_listener(&data));
    }

    pub fn before_fork(&self) {
        if let Err(errno) = MANAGER.lock().share(&self.data) {
            status::warn(format_args!("children cannot accept over RDMA on {}: {errno}", self.local.address));
        }
    }

    /// A process that forks workers registers with the owner too, because it is the best one to take the port over if
    /// the owner exits.
    pub fn after_fork_in_parent(&self) {
        let mut manager = MANAGER.lock();
        if event_loop::wake().is_ok() {
            manager.queues.get_or_create(&self.data);
            manager.serve_waiting(self.data.key);
        }
    }
}
