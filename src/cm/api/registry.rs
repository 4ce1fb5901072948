//! The ids behind a program's listeners, requests and connections, and the events that wait for the program.
//!
//! The event loop puts events here, and the program's threads take them out. Callbacks run on a thread of their own,
//! because they are the program's code and may block.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::types::Event;
use crate::cm::connector::Connector;
use crate::cm::event_loop::{self, Handler, HandlerCell, Key, Owner};
use crate::cm::loading;
use crate::cm::request::Request;
use crate::runtime::callback::{self, Callback};
use crate::runtime::notify::{ANY, Source};
use crate::runtime::{guard, progress, wait};
use crate::sys::event_fd::EventFd;
use crate::sys::process::{self, ForkGeneration};
use crate::sys::rdmacm::{self, EventKind, Id, Parameters, PortSpace};
use crate::sys::{Errno, Result};

/// The most unread events that an entry keeps. A connection has only a few in its life.
const MAX_EVENTS: usize = 16;

pub struct Listening {
    pub id: Id,
    pub max_unanswered: usize,
    pub request_timeout: Duration,
    /// The requests that the program has not taken, oldest first.
    pub waiting: VecDeque<Key>,
    /// How many requests have no answer yet, whether or not the program has taken them.
    pub unanswered: usize,
    /// The listener's descriptor, which is readable while `waiting` has a request.
    pub readiness: Arc<EventFd>,
}

pub enum State {
    Listening(Listening),
    Requested {
        request: Box<Request>,
        listener: Key,
    },
    Dialling(Connector),
    Open(Id),
    /// The id is gone, because the request was rejected or timed out, or the device was removed. Calls give this error.
    Ended(Errno),
}

pub struct Entry {
    pub state: State,
    pub events: VecDeque<rdmacm::Event>,
    pub callback: Option<Arc<Callback<Event>>>,
    /// Wakes the threads that wait for this entry.
    source: Arc<Source>,
}

#[derive(Default)]
pub struct Registry {
    entries: BTreeMap<Key, Entry>,
    /// The entries that may have an event for their callback.
    callbacks_due: Vec<Key>,
    /// Wakes the callback thread, if that is running.
    callback_thread: Option<Arc<Source>>,
}

static REGISTRY: HandlerCell<Registry> = HandlerCell::new(Owner::Api);

fn with_registry<T>(work: impl FnOnce(&mut Registry) -> Result<T>) -> Result<T> {
    guard::within(|| work(&mut REGISTRY.lock()))
}

impl Registry {
    fn insert(&mut self, key: Key, state: State) {
        self.entries
            .insert(key, Entry { state, events: VecDeque::new(), callback: None, source: Arc::default() });
    }

    pub fn entry(&mut self, key: Key) -> Result<&mut Entry> {
        self.entries.get_mut(&key).ok_or(Errno::INVAL)
    }

    fn listening(&mut self, key: Key) -> Option<&mut Listening> {
        match &mut self.entries.get_mut(&key)?.state {
            State::Listening(listening) => Some(listening),
            _ => None,
        }
    }

    /// Takes an entry's state, and leaves the entry ended with `reason`. One that has ended already gives its error.
    pub fn take_state(&mut self, key: Key, reason: Errno) -> Result<State> {
        let entry = self.entry(key)?;
        if let State::Ended(errno) = entry.state {
            return Err(errno);
        }
        let state = std::mem::replace(&mut entry.state, State::Ended(reason));
        event_loop::set_timer(key, None);
        match &state {
            State::Requested { listener, .. } => {
                if let Some(listening) = self.listening(*listener) {
                    listening.unanswered -= 1;
                }
            }
            State::Listening(listening) => {
                for request in &listening.waiting {
                    self.remove(*request);
                }
                listening.readiness.signal();
            }
            State::Dialling(_) | State::Open(_) | State::Ended(_) => {}
        }
        Ok(state)
    }

    pub fn remove(&mut self, key: Key) {
        let _ = self.take_state(key, Errno::INVAL);
        self.entries.remove(&key);
        if self.entries.is_empty() {
            // The callback thread can end, and the event loop may be able to close its channel.
            self.wake_callback_thread();
            progress::kick();
        }
    }

    /// Gives an entry an event that the kernel does not send.
    pub fn add_event(&mut self, key: Key, kind: EventKind, status: i32) {
        let parameters = Parameters::NO_READS;
        self.deliver(rdmacm::Event { key, kind, status, data: Vec::new(), queue_pair: 0, parameters });
    }

    fn deliver(&mut self, event: rdmacm::Event) {
        let key = event.key;
        let Some(entry) = self.entries.get_mut(&key).filter(|entry| entry.events.len() < MAX_EVENTS) else {
            return;
        };
        if let (State::Open(id), EventKind::Disconnected) = (&mut entry.state, &event.kind) {
            // This sends the confirmation for which the peer waits.
            let _ = id.disconnect();
        }
        entry.events.push_back(event);
        entry.source.notify(ANY);
        if entry.callback.is_some() {
            self.callbacks_due.push(key);
            self.wake_callback_thread();
        }
    }

    /// Queues a new request for its listener. A request that is not kept is rejected when it is dropped.
    fn handle_request(&mut self, event: rdmacm::Event) {
        let (listener, key) = (event.key, Owner::Api.new_key());
        let Ok(request) = Request::new(event, key) else { return };
        let Ok(Entry { state: State::Listening(listening), source, .. }) = self.entry(listener) else {
            return;
        };
        if listening.unanswered < listening.max_unanswered
            && listening.id.local_address().is_ok_and(|local| request.info.endpoints.may_reach(local))
        {
            listening.unanswered += 1;
            listening.waiting.push_back(key);
            listening.readiness.signal();
            source.notify(ANY);
            event_loop::set_timer(key, Instant::now().checked_add(listening.request_timeout));
            self.insert(key, State::Requested { request: request.into(), listener });
        }
    }

    fn wake_callback_thread(&self) {
        if let Some(source) = &self.callback_thread {
            source.notify(ANY);
        }
    }

    fn start_callback_thread(&mut self) -> Result<()> {
        if self.callback_thread.is_none() {
            callback::spawn(std::thread::Builder::new().name("rsock-cm".into()), run_callbacks)?;
            self.callback_thread = Some(Arc::default());
        }
        Ok(())
    }

    fn take_due_calls(&mut self) -> Vec<(Arc<Callback<Event>>, Event)> {
        let mut calls = Vec::new();
        for key in self.callbacks_due.drain(..) {
            if let Some(Entry { callback: Some(callback), events, .. }) = self.entries.get_mut(&key) {
                calls.extend(events.drain(..).filter_map(Event::of).map(|event| (callback.clone(), event)));
            }
        }
        calls
    }
}

impl Handler for Registry {
    fn handle_event(&mut self, event: rdmacm::Event) {
        match event.kind {
            EventKind::Request(_) => self.handle_request(event),
            EventKind::DeviceRemoved => {
                let _ = self.take_state(event.key, Errno::NODEV);
                self.deliver(event);
            }
            _ => self.deliver(event),
        }
    }

    /// Rejects a request that the program has not answered in time.
    fn handle_timeout(&mut self, key: Key, _: Instant) {
        let Ok(&mut Entry { state: State::Requested { listener, .. }, .. }) = self.entry(key) else { return };
        let _ = self.take_state(key, Errno::TIMEDOUT);
        if let Some(listening) = self.listening(listener)
            && listening.waiting.pop_front_if(|oldest| *oldest == key).is_some()
        {
            // The program never saw this request, so nobody is left to tell.
            if listening.waiting.is_empty() {
                listening.readiness.drain();
            }
            self.entries.remove(&key);
        }
        self.add_event(key, EventKind::Failed, -libc::ETIMEDOUT);
    }

    /// If an id cannot be moved, every entry fails, so that no thread waits for an event that cannot come.
    fn migrate_ids(&mut self, migrate: &mut dyn FnMut(&mut Id) -> Result<()>) -> Result<()> {
        let mut ids = self.entries.values_mut().filter_map(|entry| match &mut entry.state {
            State::Listening(Listening { id, .. }) | State::Open(id) => Some(id),
            State::Requested { request, .. } => request.id_mut(),
            State::Dialling(connector) => Some(&mut connector.id),
            State::Ended(_) => None,
        });
        let Err(errno) = ids.try_for_each(migrate) else { return Ok(()) };
        for key in self.entries.keys().copied().collect::<Vec<_>>() {
            if self.take_state(key, errno).is_ok() {
                self.add_event(key, EventKind::Failed, -errno.raw_os_error());
            }
        }
        Err(errno)
    }

    fn is_idle(&self) -> bool {
        self.entries.is_empty()
    }
}

/// The callback thread. It ends with the registry's last entry.
fn run_callbacks() {
    loop {
        let due = wait::until(None, |attempt| {
            let mut registry = REGISTRY.lock();
            if let Some(source) = &registry.callback_thread {
                attempt.watch(source);
            }
            let calls = registry.take_due_calls();
            if registry.entries.is_empty() {
                registry.callback_thread = None;
                return Ok(Some(None));
            }
            Ok((!calls.is_empty()).then_some(Some(calls)))
        });
        match due {
            Ok(Some(calls)) => calls.into_iter().for_each(|(callback, event)| callback.call(event)),
            Ok(None) => return,
            // The sleep failed, perhaps for want of memory.
            Err(_) => process::nap(Duration::from_millis(10)),
        }
    }
}

/// Owns one entry of the registry, and removes it when dropped. In a forked child every call gives ENOTCONN.
pub struct Registration {
    pub key: Key,
    birth: ForkGeneration,
    callback: OnceLock<Arc<Callback<Event>>>,
}

impl Registration {
    /// Takes over an entry that the event loop has made for a request.
    pub fn adopt(key: Key) -> Self {
        Self { key, birth: ForkGeneration::now(), callback: OnceLock::new() }
    }

    /// Makes an entry with a new id. `start` listens or connects with the id, and returns the entry's first state.
    pub fn new(space: PortSpace, start: impl FnOnce(Id) -> Result<State>) -> Result<Self> {
        process::follow_forks();
        loading::load();
        with_registry(|registry| {
            let key = Owner::Api.new_key();
            let id = event_loop::new_id(key, space)?;
            let state = event_loop::wake().and_then(|()| start(id)).inspect_err(|_| progress::kick())?;
            registry.insert(key, state);
            Ok(Self::adopt(key))
        })
    }

    pub fn with<T>(&self, work: impl FnOnce(&mut Registry) -> Result<T>) -> Result<T> {
        if self.birth.is_here() { with_registry(work) } else { Err(Errno::NOTCONN) }
    }

    /// Calls `look` after each change to the entry, until it returns a value. ETIMEDOUT if the time runs out.
    pub fn wait<T>(
        &self,
        timeout: Option<Duration>,
        mut look: impl FnMut(&mut Registry) -> Result<Option<T>>,
    ) -> Result<T> {
        wait::until(timeout, |attempt| {
            self.with(|registry| {
                attempt.watch(&registry.entry(self.key)?.source);
                look(registry)
            })
        })
    }

    /// EINVAL if the entry has a callback already.
    pub fn set_callback(&self, function: impl FnMut(Event) + Send + 'static) -> Result<()> {
        let callback = Arc::new(Callback::new(function));
        self.with(|registry| {
            registry.start_callback_thread()?;
            self.callback.set(callback.clone()).map_err(|_| Errno::INVAL)?;
            registry.entry(self.key)?.callback = Some(callback.clone());
            registry.callbacks_due.push(self.key);
            registry.wake_callback_thread();
            Ok(())
        })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let _ = self.with(|registry| {
            registry.remove(self.key);
            Ok(())
        });
        if let Some(callback) = self.callback.get().filter(|_| self.birth.is_here()) {
            callback.cancel();
        }
    }
}
