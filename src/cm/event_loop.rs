//! The ids of a program's own listeners and connections, and the thread that hears their events.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::AsRawFd;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::connection::Event;
use super::connector::Connector;
use super::incoming::Options;
use super::request::Request;
use crate::runtime::callback::{self, Callback};
use crate::runtime::guard;
use crate::runtime::notify::{ANY, Source};
use crate::runtime::timers::Timers;
use crate::runtime::wait;
use crate::sys::kernel::{self, Bell};
use crate::sys::process::{self, Birth, PerProcess};
use crate::sys::rdmacm::{self, Channel, EventKind, Id, PortSpace};
use crate::sys::{Errno, Lock, Result, real};

/// Events that nobody has asked for. A connection has only a few in its life.
const MAX_EVENTS: usize = 16;

pub enum Stage {
    Listening {
        id: Id,
        options: Options,
        waiting: VecDeque<u64>,
        unanswered: usize,
        bell: Arc<Bell>,
    },
    Requested {
        request: Box<Request>,
        listener: u64,
    },
    Dialling(Connector),
    Open(Id),
    /// It has been answered, has timed out, or has lost its device.
    Over(Errno),
}

pub struct Slot {
    pub stage: Stage,
    pub events: VecDeque<rdmacm::Event>,
    pub callback: Option<Arc<Callback<Event>>>,
    source: Arc<Source>,
}

#[derive(Default)]
pub struct CmEventLoop {
    /// They last as long as the thread, which ends with the last slot.
    running: Option<(Arc<Channel>, Bell)>,
    slots: BTreeMap<u64, Slot>,
    /// Slots that may have an event for their callback.
    due: Vec<u64>,
    timers: Timers,
    last_key: u64,
}

static EVENT_LOOP: PerProcess<Lock<CmEventLoop>> = PerProcess::new();

impl CmEventLoop {
    fn insert(&mut self, key: u64, stage: Stage) {
        self.slots
            .insert(key, Slot { stage, events: VecDeque::new(), callback: None, source: Arc::default() });
    }

    pub fn slot(&mut self, key: u64) -> Result<&mut Slot> {
        self.slots.get_mut(&key).ok_or(Errno::INVAL)
    }

    /// Leaves the slot over, for this reason.
    pub fn take_stage(&mut self, key: u64, reason: Errno) -> Result<Stage> {
        let stage = std::mem::replace(&mut self.slot(key)?.stage, Stage::Over(reason));
        self.timers.set(key, None);
        match &stage {
            Stage::Over(errno) => {
                return Err(*errno)
                    .inspect_err(|_| _ = self.slot(key).map(|slot| slot.stage = Stage::Over(*errno)));
            }
            Stage::Requested { listener, .. } => {
                if let Ok(Slot { stage: Stage::Listening { unanswered, .. }, .. }) = self.slot(*listener) {
                    *unanswered -= 1;
                }
            }
            Stage::Listening { waiting, bell, .. } => {
                waiting.iter().for_each(|key| self.remove(*key));
                bell.ring();
            }
            Stage::Dialling(_) | Stage::Open(_) => {}
        }
        Ok(stage)
    }

    pub fn remove(&mut self, key: u64) {
        let _ = self.take_stage(key, Errno::INVAL);
        self.slots.remove(&key);
        self.slots.is_empty().then(|| self.wake());
    }

    fn wake(&self) {
        self.running.iter().for_each(|(_, bell)| bell.ring());
    }

    /// Gives a slot an event that the kernel does not send.
    pub fn tell(&mut self, key: u64, kind: EventKind, status: i32) {
        let parameters = rdmacm::Parameters::NO_READS;
        self.deliver(rdmacm::Event { key, kind, status, data: Vec::new(), queue_pair: 0, parameters });
        self.wake();
    }

    fn deliver(&mut self, event: rdmacm::Event) {
        let Some(slot) = self.slots.get_mut(&event.key).filter(|slot| slot.events.len() < MAX_EVENTS) else {
            return;
        };
        if let (Stage::Open(id), EventKind::Disconnected) = (&mut slot.stage, &event.kind) {
            let _ = id.disconnect();
        }
        self.due.push(event.key);
        slot.events.push_back(event);
        slot.source.notify(ANY);
    }

    fn take_request(&mut self, event: rdmacm::Event) {
        let (listener, key) = (event.key, self.last_key + 1);
        let (Ok(request), Ok(slot)) = (Request::new(event, key), self.slot(listener)) else { return };
        let Stage::Listening { id, options, waiting, unanswered, bell } = &mut slot.stage else { return };
        if *unanswered < options.max_unanswered
            && id.local_address().is_ok_and(|local| request.offer.endpoints.may_reach(local))
        {
            *unanswered += 1;
            waiting.push_back(key);
            bell.ring();
            let deadline = Instant::now().checked_add(options.timeout);
            slot.source.notify(ANY);
            self.last_key = key;
            self.timers.set(key, deadline);
            self.insert(key, Stage::Requested { request: request.into(), listener });
        }
    }

    fn expire(&mut self, key: u64) {
        let Ok(Stage::Requested { listener, .. }) = self.take_stage(key, Errno::TIMEDOUT) else { return };
        if let Ok(Slot { stage: Stage::Listening { waiting, bell, .. }, .. }) = self.slot(listener)
            && waiting.pop_front_if(|first| *first == key).is_some()
        {
            waiting.is_empty().then(|| bell.silence());
            self.slots.remove(&key);
        }
        self.tell(key, EventKind::Failed, -libc::ETIMEDOUT);
    }

    /// Gives the calls to make and what to sleep on; `None` when the thread is to end.
    fn turn(&mut self) -> Option<Turn> {
        self.running.take_if(|_| self.slots.is_empty());
        let (channel, bell) = self.running.as_ref()?;
        let (channel, fds) = (
            channel.clone(),
            [channel.fd(), bell.0.as_raw_fd()].map(|fd| kernel::interest(fd, libc::POLLIN)),
        );
        bell.silence();
        for _ in 0..MAX_EVENTS {
            match channel.next_event() {
                Ok(event) if matches!(event.kind, EventKind::Request(_)) => self.take_request(event),
                Ok(event) if matches!(event.kind, EventKind::DeviceRemoved) => {
                    let _ = self.take_stage(event.key, Errno::NODEV);
                    self.deliver(event);
                }
                Ok(event) => self.deliver(event),
                Err(Errno::AGAIN) => break,
                // As after a change of credentials.
                Err(errno) => {
                    for key in self.slots.keys().copied().collect::<Vec<_>>() {
                        self.take_stage(key, errno)
                            .into_iter()
                            .for_each(|_| self.tell(key, EventKind::Failed, -errno.raw_os_error()));
                    }
                    self.running = None;
                    return Some(Turn { calls: self.calls(), sleep: None });
                }
            }
        }
        let now = Instant::now();
        while let Some(key) = self.timers.pop_due(now) {
            self.expire(key);
        }
        Some(Turn {
            calls: self.calls(),
            sleep: Some((fds, self.timers.next().map(|next| next.saturating_duration_since(now)))),
        })
    }

    fn calls(&mut self) -> Vec<(Arc<Callback<Event>>, Event)> {
        let mut calls = Vec::new();
        for key in self.due.drain(..) {
            if let Some(Slot { callback: Some(callback), events, .. }) = self.slots.get_mut(&key) {
                calls.extend(events.drain(..).filter_map(Event::of).map(|event| (callback.clone(), event)));
            }
        }
        calls
    }
}

struct Turn {
    calls: Vec<(Arc<Callback<Event>>, Event)>,
    sleep: Option<([libc::pollfd; 2], Option<Duration>)>,
}

fn run() {
    while let Ok(Some(Turn { calls, sleep })) = with(|event_loop| Ok(event_loop.turn())) {
        calls.into_iter().for_each(|(callback, event)| callback.call(event));
        let Some((mut fds, timeout)) = sleep else { return };
        let _ = real::ppoll(&mut fds, timeout, None);
    }
}

fn with<T>(work: impl FnOnce(&mut CmEventLoop) -> Result<T>) -> Result<T> {
    guard::within(|| work(&mut EVENT_LOOP.get().lock()))
}

/// Owns a slot. It is of use only in the process that made it.
pub struct Ticket {
    pub key: u64,
    birth: Birth,
    callback: OnceLock<Arc<Callback<Event>>>,
}

impl Ticket {
    pub fn of(key: u64) -> Self {
        Self { key, birth: Birth::now(), callback: OnceLock::new() }
    }

    /// A slot with a new id, which `start` sets going.
    pub fn new(space: PortSpace, start: impl FnOnce(Id) -> Result<Stage>) -> Result<Self> {
        process::follow_forks();
        super::loading::load();
        with(|event_loop| {
            if event_loop.running.is_none() {
                let running = (Channel::new()?, Bell::new()?);
                callback::spawn(std::thread::Builder::new().name("rsock-cm".into()), run)?;
                event_loop.running = Some(running);
            }
            event_loop.last_key += 1;
            let id = Id::new(&event_loop.running.as_ref().ok_or(Errno::IO)?.0, event_loop.last_key, space);
            let stage = id.and_then(start).inspect_err(|_| event_loop.wake())?;
            event_loop.insert(event_loop.last_key, stage);
            Ok(Self::of(event_loop.last_key))
        })
    }

    pub fn with<T>(&self, work: impl FnOnce(&mut CmEventLoop) -> Result<T>) -> Result<T> {
        if self.birth.is_here() { with(work) } else { Err(Errno::NOTCONN) }
    }

    /// Waits until `attempt` has something. ETIMEDOUT if its time runs out.
    pub fn wait<T>(
        &self,
        timeout: Option<Duration>,
        mut attempt: impl FnMut(&mut CmEventLoop) -> Result<Option<T>>,
    ) -> Result<T> {
        wait::until(timeout, |turn| {
            self.with(|event_loop| {
                turn.watch(&event_loop.slot(self.key)?.source);
                attempt(event_loop)
            })
        })
    }

    /// EINVAL if it has one already.
    pub fn set_callback(&self, function: impl FnMut(Event) + Send + 'static) -> Result<()> {
        self.callback.set(Arc::new(Callback::new(function))).map_err(|_| Errno::INVAL)?;
        self.with(|event_loop| {
            event_loop.slot(self.key)?.callback = self.callback.get().cloned();
            event_loop.due.push(self.key);
            event_loop.wake();
            Ok(())
        })
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let _ = self.with(|event_loop| {
            event_loop.remove(self.key);
            Ok(())
        });
        self.callback.get().filter(|_| self.birth.is_here()).map(|callback| callback.cancel());
    }
}
