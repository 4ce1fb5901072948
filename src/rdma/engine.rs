//! The devices that this process has open, and the work on them that waiting threads and the progress thread share.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};
use std::time::Instant;

use libc::{POLLIN, pollfd};

use super::device::Device;
use crate::cm::event_loop;
use crate::resolve;
use crate::runtime::progress::{self, Backend, PollSet};
use crate::sys::process::PerProcess;
use crate::sys::verbs::DeviceName;
use crate::sys::{Lock, Result, kernel};

/// A connection that is holding small writes back, so that later ones can join them.
pub trait HoldsWrites: Send + Sync {
    fn flush(&self);
}

#[derive(Default)]
pub struct Engine {
    /// Held from choosing a device until its queue pair exists, so that the device is not closed in between.
    setting_up: Lock<()>,
    devices: RwLock<Vec<Arc<Device>>>,
    /// How many queue pairs exist.
    pub queue_pairs: AtomicUsize,
    /// How many connections the program has closed that still have something to send.
    pub closing: AtomicUsize,
    held: Lock<VecDeque<Arc<dyn HoldsWrites>>>,
    /// Whether `held` has an entry, for a look without the lock.
    has_held: AtomicBool,
}

pub static ENGINE: PerProcess<Engine> = PerProcess::new();

impl Engine {
    #[inline]
    fn devices(&self) -> RwLockReadGuard<'_, Vec<Arc<Device>>> {
        self.devices.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn edit_devices(&self, edit: impl FnOnce(&mut Vec<Arc<Device>>)) {
        edit(&mut self.devices.write().unwrap_or_else(PoisonError::into_inner));
        progress::wake_fds_changed();
    }

    /// Opens the named device if need be, and has `create` make a queue pair on it.
    pub fn with_device<T>(
        &'static self,
        name: &DeviceName,
        create: impl FnOnce(Arc<Device>) -> Result<T>,
    ) -> Result<T> {
        let _setting_up = self.setting_up.lock();
        let open = self.devices().iter().find(|device| device.serves(name)).cloned();
        if let Some(device) = open {
            return create(device);
        }
        let device = Arc::new(Device::open(name)?);
        event_loop::attach_devices(self);
        self.edit_devices(|devices| devices.push(device.clone()));
        create(device)
    }

    /// Lists a connection for the next [`Backend::flush`].
    pub fn flush_later(&self, connection: Arc<dyn HoldsWrites>) {
        let mut held = self.held.lock();
        held.push_back(connection);
        self.has_held.store(true, SeqCst);
    }
}

impl Backend for Engine {
    fn drive(&self) {
        for device in self.devices().iter() {
            device.poll();
        }
    }

    fn flush(&self) {
        // Another thread may keep adding connections, so only those that are listed now are flushed.
        let count = if self.has_held.load(SeqCst) { self.held.lock().len() } else { 0 };
        for _ in 0..count {
            let mut held = self.held.lock();
            let Some(connection) = held.pop_front() else { break };
            self.has_held.store(!held.is_empty(), SeqCst);
            drop(held);
            connection.flush();
        }
    }

    fn arm(&self, wake_fds: &mut PollSet) {
        for device in self.devices().iter() {
            wake_fds.extend(device.arm().map(|fd| kernel::interest(fd, POLLIN)));
        }
    }

    fn acknowledge(&self, polled: &[pollfd]) {
        for device in self.devices().iter() {
            device.acknowledge(polled);
        }
    }

    fn has_connections(&self) -> bool {
        self.queue_pairs.load(SeqCst) > 0
    }

    fn is_idle(&self) -> bool {
        !self.has_connections()
    }

    fn service(&self, polled: &[pollfd], watch: &mut PollSet) -> Option<Instant> {
        let changed = self.devices().iter().filter(|device| device.read_async_events(polled, watch)).count();
        if changed > 0 {
            resolve::doubt();
        }
        if self.devices().iter().any(|device| device.is_gone()) {
            close_obsolete_devices();
        }
        None
    }

    /// The kernel ties a verbs context to the credentials that opened it, so new connections need new contexts.
    fn credentials_changed(&self) {
        let setting_up = self.setting_up.lock();
        for device in self.devices().iter() {
            device.mark_obsolete();
        }
        drop(setting_up);
        close_obsolete_devices();
    }
}

/// Closes each obsolete device whose last queue pair has gone. Call it after destroying a queue pair.
pub fn close_obsolete_devices() {
    let engine = ENGINE.get();
    let _setting_up = engine.setting_up.lock();
    if engine.devices().iter().any(|device| device.can_close()) {
        engine.edit_devices(|devices| devices.retain(|device| !device.can_close()));
    }
}

/// The kernel is removing a device, and may be waiting for this process to close it. That happens as soon as the owners
/// of its connections have ended them.
pub fn handle_device_removal(name: &DeviceName) {
    for device in ENGINE.get().devices().iter().filter(|device| device.name == *name) {
        device.fail();
    }
    close_obsolete_devices();
}

pub fn has_connections() -> bool {
    ENGINE.existing().is_some_and(|engine| engine.has_connections())
}

/// Sends the writes that are held, and says whether closed connections still wait for their last acknowledgement.
pub fn is_settling() -> bool {
    ENGINE.existing().is_some_and(|engine| {
        engine.flush();
        engine.drive();
        engine.closing.load(SeqCst) > 0
    })
}
