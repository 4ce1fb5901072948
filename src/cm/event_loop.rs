//! The process's one event loop for the RDMA connection manager (CM). It runs on the progress thread.
//!
//! Every CM id is on one event channel and carries a [`Key`], which says which [`Owner`] made it. The loop reads the
//! channel, keeps the timers, and passes each event and time-out to the owner's [`Handler`].
//!
//! Each handler has a lock of its own, which the loop holds while it calls the handler. A program's thread holds the
//! same lock from making an id until it has stored it, so no event arrives before its id is known. An event or a
//! time-out can still arrive after its key has been forgotten, and a handler ignores that.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard, OnceLock};
use std::time::Instant;

use libc::{POLLIN, pollfd};

use super::deferred;
use crate::runtime::progress::{self, Backend, Place, PollSet};
use crate::runtime::timers::Timers;
use crate::status;
use crate::sys::process::PerProcess;
use crate::sys::rdmacm::{Channel, Event, Id, PortSpace};
use crate::sys::{Errno, Lock, Result, kernel};

/// The most events that one pass reads, so that a flood of requests cannot starve the thread's other work.
const EVENTS_PER_PASS: usize = 32;

/// Names a listener, a connection or anything else that has events or a timer. A key is never reused, not even in a
/// forked child.
pub type Key = u64;

/// The users of the loop. A listener's key outlives `fork`, so the numbers are fixed.
#[derive(Clone, Copy)]
pub enum Owner {
    /// The public API, for programs with their own queue pairs.
    Api,
    Native,
    Datagram,
    Lane,
}

const OWNERS: usize = 4;

impl Owner {
    /// Makes a key whose events go to this owner's handler.
    pub fn new_key(self) -> Key {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        NEXT.fetch_add(1, Relaxed) * OWNERS as u64 + self as u64
    }
}

/// Work that must run after the handler's lock has been released.
pub type Unlocked = Box<dyn FnOnce() + Send>;

/// One owner's ids, and what it does when something happens to them.
pub trait Handler: Send {
    fn handle_event(&mut self, event: Event);
    /// The deadline from [`set_timer`] has passed.
    fn handle_timeout(&mut self, _key: Key, _now: Instant) {}
    /// [`notify`] was called for this key.
    fn handle_notification(&mut self, _key: Key, _now: Instant) {}
    /// Ends each pass of the loop. The handler serves its own descriptors that are ready in `polled`, and adds those
    /// to sleep on to `watch`.
    fn finish_pass(&mut self, _polled: &[pollfd], _watch: &mut PollSet) -> Vec<Unlocked> {
        Vec::new()
    }
    /// Calls `migrate` on each id, to move it to a new channel.
    fn migrate_ids(&mut self, migrate: &mut dyn FnMut(&mut Id) -> Result<()>) -> Result<()>;
    /// Whether the handler can do without the progress thread until it next calls [`wake`].
    fn is_idle(&self) -> bool;
}

/// A handler of any type, with its lock.
trait LockedHandler: Sync {
    fn with(&self, work: &mut dyn FnMut(&mut dyn Handler));
}

impl<H: Handler> LockedHandler for Lock<H> {
    fn with(&self, work: &mut dyn FnMut(&mut dyn Handler)) {
        work(&mut *self.lock());
    }
}

/// The place for an owner's handler. Each process makes its own on first use.
pub struct HandlerCell<H>(Owner, PerProcess<Lock<H>>);

impl<H: Handler + Default + 'static> HandlerCell<H> {
    pub const fn new(owner: Owner) -> Self {
        Self(owner, PerProcess::new())
    }

    /// Locks the handler, and makes sure that the loop knows it.
    pub fn lock(&self) -> MutexGuard<'static, H> {
        self.register().lock()
    }

    /// Makes sure that the loop knows the handler, without waiting for its lock.
    pub fn register(&self) -> &'static Lock<H> {
        let handler = self.1.get();
        EVENT_LOOP.get().handlers[self.0 as usize].get_or_init(|| handler);
        handler
    }
}

#[derive(Default)]
struct CmEventLoop {
    handlers: [OnceLock<&'static dyn LockedHandler>; OWNERS],
    devices: OnceLock<&'static dyn Backend>,
    /// Held while events are read and handled, and while the channel is replaced. It comes before a handler's lock,
    /// and the three locks below come after.
    dispatching: Lock<()>,
    channel: Lock<Option<Arc<Channel>>>,
    timers: Lock<Timers>,
    notified: Lock<Vec<Key>>,
}

static EVENT_LOOP: PerProcess<CmEventLoop> = PerProcess::new();

/// Makes an id whose events carry `key`. The caller must hold the lock of that key's handler, and call [`wake`] before
/// it expects an event.
pub fn new_id(key: Key, space: PortSpace) -> Result<Id> {
    Id::new(&EVENT_LOOP.get().open_channel()?, key, space)
}

/// Makes sure that the progress thread runs, and that it sees what has just changed.
pub fn wake() -> Result<()> {
    progress::start(Place::Rdma, EVENT_LOOP.get())?;
    progress::kick();
    Ok(())
}

/// Sets or clears a key's one deadline. A caller that is not on the progress thread must also wake that thread.
pub fn set_timer(key: Key, deadline: Option<Instant>) {
    EVENT_LOOP.get().timers.lock().set(key, deadline);
}

/// Has the loop call [`Handler::handle_notification`] soon. The caller may hold any lock.
pub fn notify(key: Key) {
    let mut notified = EVENT_LOOP.get().notified.lock();
    notified.push(key);
    if notified.len() == 1 {
        progress::kick();
    }
}

/// Sets memory aside so that this many calls of [`notify`] need none.
pub fn reserve_notifications(count: usize) {
    EVENT_LOOP.get().notified.lock().reserve(count);
}

/// Registers whatever reaps the completions of RDMA devices. The loop is the progress thread's one back end for RDMA,
/// and passes on the calls that concern completions.
pub fn attach_devices(devices: &'static dyn Backend) {
    EVENT_LOOP.get().devices.get_or_init(|| devices);
}

impl CmEventLoop {
    fn open_channel(&self) -> Result<Arc<Channel>> {
        let mut channel = self.channel.lock();
        let open = channel.take().map_or_else(Channel::new, Ok)?;
        Ok(channel.insert(open).clone())
    }

    fn with_owner_of(&self, key: Key, mut work: impl FnMut(&mut dyn Handler)) {
        if let Some(handler) = self.handlers[key as usize % OWNERS].get() {
            handler.with(&mut work);
        }
    }

    fn with_each_handler(&self, mut work: impl FnMut(&mut dyn Handler)) {
        for handler in self.handlers.iter().filter_map(OnceLock::get) {
            handler.with(&mut work);
        }
    }

    fn read_events(&self, polled: &[pollfd]) {
        let dispatching = self.dispatching.lock();
        let Some(channel) = self.channel.lock().clone() else { return };
        if !polled.iter().any(|fd| fd.fd == channel.fd() && fd.revents != 0) {
            return;
        }
        for _ in 0..EVENTS_PER_PASS {
            let event = match channel.next_event() {
                Ok(event) => event,
                // The credentials have changed in a way that no hook saw.
                Err(Errno::ACCESS) => return self.replace_channel(dispatching),
                Err(_) => return,
            };
            let key = event.key;
            let mut event = Some(event);
            self.with_owner_of(key, |handler| {
                if let Some(event) = event.take() {
                    handler.handle_event(event);
                }
            });
        }
    }

    /// Moves every id to a new channel, since the kernel refuses the old one to a process with new credentials.
    fn replace_channel(&self, _dispatching: MutexGuard<'_, ()>) {
        let Some(_old) = self.channel.lock().take() else { return };
        let new = self.open_channel();
        let mut error = new.as_ref().err().copied();
        self.with_each_handler(|handler| {
            let migrated = handler.migrate_ids(&mut |id| id.migrate(new.as_ref().map_err(|errno| *errno)?));
            error = error.or(migrated.err());
        });
        if let Some(errno) = error {
            status::warn(format_args!("lost RDMA in a change of credentials: {errno}"));
        }
    }

    /// Closes the channel once it has no ids, in a process that uses only the public API. No hook would tell us if
    /// such a process changed its credentials, and an old channel would then refuse every new id.
    fn close_unused_channel(&self) {
        let mut channel = self.channel.lock();
        if self.handlers[Owner::Api as usize + 1..].iter().all(|handler| handler.get().is_none()) {
            channel.take_if(|channel| Arc::strong_count(channel) == 1);
        }
    }

    fn next_due(&self, now: Instant) -> Option<Key> {
        self.timers.lock().pop_due(now)
    }
}

impl Backend for CmEventLoop {
    fn service(&self, polled: &[pollfd], watch: &mut PollSet) -> Option<Instant> {
        deferred::catch_up();
        self.read_events(polled);
        let now = Instant::now();
        // The list keeps its capacity, which `reserve_notifications` counts on.
        let notified: Vec<Key> = self.notified.lock().drain(..).collect();
        for key in notified {
            self.with_owner_of(key, |handler| handler.handle_notification(key, now));
        }
        while let Some(key) = self.next_due(now) {
            self.with_owner_of(key, |handler| handler.handle_timeout(key, now));
        }
        let mut unlocked = Vec::new();
        self.with_each_handler(|handler| unlocked.extend(handler.finish_pass(polled, watch)));
        for work in unlocked {
            work();
        }
        if let Some(devices) = self.devices.get() {
            devices.service(polled, watch);
        }
        self.close_unused_channel();
        watch.extend(self.channel.lock().as_ref().map(|channel| kernel::interest(channel.fd(), POLLIN)));
        self.timers.lock().next()
    }

    fn is_idle(&self) -> bool {
        let mut is_idle = !self.has_connections();
        self.with_each_handler(|handler| is_idle &= handler.is_idle());
        is_idle
    }

    fn credentials_changed(&self) {
        if let Some(devices) = self.devices.get() {
            devices.credentials_changed();
        }
        self.replace_channel(self.dispatching.lock());
    }

    fn drive(&self) {
        if let Some(devices) = self.devices.get() {
            devices.drive();
        }
    }

    fn flush(&self) {
        if let Some(devices) = self.devices.get() {
            devices.flush();
        }
    }

    fn arm(&self, wake_fds: &mut PollSet) {
        if let Some(devices) = self.devices.get() {
            devices.arm(wake_fds);
        }
    }

    fn acknowledge(&self, polled: &[pollfd]) {
        if let Some(devices) = self.devices.get() {
            devices.acknowledge(polled);
        }
    }

    fn has_connections(&self) -> bool {
        self.devices.get().is_some_and(|devices| devices.has_connections())
    }
}
