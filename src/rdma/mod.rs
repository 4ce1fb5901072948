//! Queue pairs that the connection manager sets up: native connections, links, and datagram ports.
//!
//! Locks are taken in this order: manager, device list, device, connection, and then only leaves.

mod accept_queue;
mod connection;
mod datagram;
mod deferred;
mod device;
mod dial;
pub mod exchange;
mod lane_listeners;
mod listener;
mod manager;
mod pool;
mod prefork;
mod rendezvous;
mod route;
mod stream;
mod wire;

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};
use std::time::Instant;

use libc::{POLLIN, pollfd};

pub use connection::Connection;
pub use datagram::{Recipient, Target as UdTarget, UdPort};
pub use dial::{Dial, Target, has_been_silent};
pub use listener::Listener;
pub use manager::{Local, Reservation};
pub use rendezvous::Handle;
pub use route::RouteQuery;
pub use stream::*;

use crate::runtime::progress::{self, Backend, PollSet};
use crate::sys::process::PerProcess;
use crate::sys::verbs::DeviceName;
use crate::sys::{Lock, Result, kernel};
use device::Device;
use manager::Manager;

/// Names a listener, connection or link. It is never reused, not even in a forked child.
type Key = u64;

fn new_key() -> Key {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

/// All the RDMA state of one process.
#[derive(Default)]
struct Engine {
    manager: Lock<Manager>,
    devices: RwLock<Vec<Arc<Device>>>,
    /// Connections that have a queue pair, and how many of those the program has closed.
    connections: AtomicUsize,
    closing: AtomicUsize,
    /// Connections with writes that wait for company.
    held: Lock<VecDeque<Arc<Connection>>>,
    has_held: AtomicBool,
    /// Connections that the manager should look at.
    flagged: Lock<Vec<Key>>,
}

static ENGINE: PerProcess<Engine> = PerProcess::new();

impl Engine {
    fn devices(&self) -> RwLockReadGuard<'_, Vec<Arc<Device>>> {
        self.devices.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn edit_devices(&self, edit: impl FnOnce(&mut Vec<Arc<Device>>)) {
        edit(&mut self.devices.write().unwrap_or_else(PoisonError::into_inner));
        progress::wake_fds_changed();
    }

    /// Only the holder of the manager's lock opens devices.
    fn device(&self, name: &DeviceName) -> Result<Arc<Device>> {
        if let Some(device) = self.devices().iter().find(|device| device.serves(name)) {
            return Ok(device.clone());
        }
        let device = Arc::new(Device::open(name)?);
        self.edit_devices(|devices| devices.push(device.clone()));
        Ok(device)
    }

    fn close_retired_devices(&self) {
        if self.devices().iter().any(|device| device.is_spent()) {
            self.edit_devices(|devices| devices.retain(|device| !device.is_spent()));
        }
    }

    fn flag(&self, key: Key) {
        let mut flagged = self.flagged.lock();
        flagged.push(key);
        if flagged.len() == 1 {
            progress::kick();
        }
    }

    fn hold(&self, connection: Arc<Connection>) {
        let mut held = self.held.lock();
        held.push_back(connection);
        self.has_held.store(true, SeqCst);
    }
}

impl Backend for Engine {
    fn drive(&self) {
        self.devices().iter().for_each(|device| device.drive());
    }

    fn flush(&self) {
        // Bounded, since another thread may keep adding.
        let mut left = if self.has_held.load(SeqCst) { self.held.lock().len() } else { 0 };
        while left > 0 {
            let mut held = self.held.lock();
            let Some(connection) = held.pop_front() else { break };
            self.has_held.store(!held.is_empty(), SeqCst);
            drop(held);
            connection.flush();
            left -= 1;
        }
    }

    fn arm(&self, wake_fds: &mut PollSet) {
        for device in self.devices().iter() {
            wake_fds.extend(device.arm().map(|fd| kernel::interest(fd, POLLIN)));
        }
    }

    fn acknowledge(&self, polled: &[pollfd]) {
        self.devices().iter().for_each(|device| device.acknowledge(polled));
    }

    fn has_connections(&self) -> bool {
        self.connections.load(SeqCst) > 0
    }

    fn is_idle(&self) -> bool {
        !self.has_connections() && self.manager.lock().is_idle()
    }

    fn service(&self, polled: &[pollfd], watch: &mut PollSet) -> Option<Instant> {
        deferred::catch_up();
        let (deadline, outcomes) = {
            let mut manager = self.manager.lock();
            (manager.service(polled, watch), std::mem::take(&mut manager.outcomes))
        };
        // They take socket locks, which come before the manager's.
        for (report, outcome) in outcomes {
            report(outcome);
        }
        deadline
    }

    fn credentials_changed(&self) {
        let mut manager = self.manager.lock();
        self.devices().iter().for_each(|device| device.retire());
        self.close_retired_devices();
        manager.replace_channel();
    }
}

/// Whether this host could have RDMA connections at all.
pub fn is_available() -> bool {
    crate::cm::steps::is_present()
}

/// Sends what is held, and says whether closed connections still wait for their last acknowledgement.
pub fn is_settling() -> bool {
    ENGINE.existing().is_some_and(|engine| {
        engine.flush();
        engine.drive();
        engine.closing.load(SeqCst) > 0
    })
}
