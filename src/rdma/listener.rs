//! A listener as the socket layer sees it. Unlike the manager, it is still of use in a forked child.

use std::sync::Arc;

use libc::POLLIN;

use super::deferred::{self, outside_handlers};
use super::manager::{Local, Reservation};
use super::prefork::Share;
use super::{ENGINE, Key, new_key};
use crate::rdma::{Transport, Tuning};
use crate::runtime::notify::{READABLE, Source};
use crate::status;
use crate::sys::process::Birth;
use crate::sys::{Lock, Result, kernel};

pub struct Listener {
    pub(super) key: Key,
    /// With the port filled in.
    pub local: Local,
    source: Arc<Source>,
    pub(super) state: Lock<State>,
}

pub(super) struct State {
    pub backlog: usize,
    pub tuning: Tuning,
    /// Made at the first fork, and dropped when this process closes the listener.
    pub share: Option<Share>,
    /// The last process to have waited or accepted here.
    pub user: Option<Birth>,
    /// The manager has a connection ready.
    pub has_ready: bool,
    /// The shared queue may hold a ticket.
    pub may_have_ticket: bool,
}

impl Listener {
    pub fn open(
        mut local: Local,
        reservation: Option<&Reservation>,
        backlog: usize,
        tuning: Tuning,
        source: Arc<Source>,
    ) -> Result<Arc<Self>> {
        // A listener that a signal handler has closed may still hold the port.
        deferred::catch_up();
        let (mut manager, key) = (ENGINE.get().manager.lock(), new_key());
        let mut id = manager.bind(key, local, reservation)?;
        id.listen()?;
        local.address.set_port(id.local_address()?.port());
        manager.wake()?;
        let state =
            State { backlog, tuning, share: None, user: None, has_ready: false, may_have_ticket: false };
        let listener = Arc::new(Self { key, local, source, state: Lock::new(state) });
        manager.accept_queue(&listener).id = Some(id);
        Ok(listener)
    }

    /// Applies to later connections.
    pub fn adjust(&self, backlog: Option<usize>, tuning: Tuning) {
        let mut state = self.state.lock();
        (state.backlog, state.tuning) = (backlog.unwrap_or(state.backlog), tuning);
    }

    /// Asking marks this process as one that accepts here.
    pub fn is_ready(self: &Arc<Self>) -> bool {
        if self.state.lock().user.replace(Birth::now()) != Some(Birth::now()) {
            ENGINE.get().manager.lock().start_accepting(self);
        }
        let mut state = self.state.lock();
        let has_ticket = |share: &Share| kernel::events_now(share.take.fd(), POLLIN) & POLLIN != 0;
        state.may_have_ticket = state.may_have_ticket && state.share.as_ref().is_some_and(has_ticket);
        state.has_ready || state.may_have_ticket
    }

    pub fn accept(self: &Arc<Self>) -> Option<Arc<dyn Transport>> {
        if self.is_ready() { ENGINE.get().manager.lock().accept(self.key).map(|new| new as _) } else { None }
    }

    /// This process has no descriptor for the listener any more.
    pub fn close(self: Arc<Self>) {
        outside_handlers(move || ENGINE.get().manager.lock().close_accept_queue(&self));
    }

    pub fn before_fork(&self) {
        if let Err(errno) = ENGINE.get().manager.lock().share(self) {
            status::warn(format_args!("children cannot accept over RDMA on {}: {errno}", self.local.address));
        }
    }

    /// A process that forks workers is the best one to take the port over, should its owner exit.
    pub fn after_fork_in_parent(self: &Arc<Self>) {
        let mut manager = ENGINE.get().manager.lock();
        if manager.wake().is_ok() {
            manager.accept_queue(self);
            manager.run_accept_queue(self.key);
        }
    }

    pub(super) fn announce(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.source.notify(READABLE);
    }
}
