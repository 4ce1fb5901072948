//! A byte stream on a real queue pair. It carries out what the protocol's state machine asks, and tells the watchers.
//!
//! This file has a connection's life, and what it does with completions. `sending` and `receiving` have the program's
//! data calls. Each of the three begins with a short path for a plain data message on a healthy rsocket stream, and
//! leaves every other case to the general code.

mod placement;
mod receiving;
mod sending;
mod state;
mod transport;

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, MutexGuard, Weak};
use std::time::Instant;

use super::device::{CompletionHandler, CqReservation, Device};
use super::engine::{ENGINE, Engine};
use super::protocol::{AnyStream, Hello};
use super::stream::{Description, Protocol, Tuning};
use crate::cm::deferred::Deferred;
use crate::cm::endpoints::Endpoints;
use crate::cm::event_loop::{self, Key};
use crate::config::PathPolicy;
use crate::proto::queue::Machine;
use crate::runtime::notify::{Events, READABLE, STATE_CHANGED, Source};
use crate::status::{self, connection_table::StatusRow};
use crate::sys::process::ForkGeneration;
use crate::sys::verbs::{Capacity, Completion, Domain, Outcome, QueuePair, Transition};
use crate::sys::{Errno, Lock, Result};
use state::State;

/// The connection's *owner* is the handler of the CM event loop that has its key. The connection notifies that key when
/// it becomes established, when its timers change, and when it is finished. The owner then calls [`Self::run_timers`].
pub struct Connection {
    key: Key,
    pub device: Deferred<Arc<Device>>,
    pub queue_pair_number: u32,
    /// The stream's hello, for our private data.
    pub hello: Vec<u8>,
    me: Weak<Self>,
    engine: &'static Engine,
    birth: ForkGeneration,
    source: Arc<Source>,
    description: Description,
    status_row: StatusRow,
    domain: Deferred<Arc<Domain>>,
    reservation: CqReservation,
    state: Deferred<Lock<State>>,
}

impl Connection {
    /// Makes the queue pair, takes it through its first step, and posts the receives.
    pub(super) fn new(
        key: Key,
        endpoints: &Endpoints,
        is_client: bool,
        mut tuning: Tuning,
        source: Arc<Source>,
        first_step: Transition,
    ) -> Result<Arc<Self>> {
        let engine = ENGINE.get();
        let connection = engine.with_device(&endpoints.device, |device| {
            let memory = device.pool.take_domain()?;
            let (stream, capacity, hello) =
                AnyStream::new(memory.clone(), &device.context, &mut tuning, endpoints, is_client)?;
            let (reservation, completions) = device.reserve(capacity.sends + capacity.receives)?;
            let create =
                |capacity| QueuePair::new(&memory.domain, &completions, reservation.work_id, capacity);
            // No query tells how much a device can send inline, so a refusal is followed by a try with the least.
            let queue_pair = create(capacity)
                .or_else(|_| create(Capacity { inline: 4, ..capacity }))
                .and_then(|queue_pair| queue_pair.modify(first_step).map(|()| queue_pair))
                .inspect_err(|_| device.release(reservation))?;
            tuning.sizes.inline = queue_pair.inline_size().try_into().unwrap_or(u16::MAX);
            Ok(Arc::new_cyclic(|me| Self {
                key,
                device: Deferred::new(device),
                queue_pair_number: queue_pair.number(),
                hello,
                me: me.clone(),
                engine,
                birth: ForkGeneration::now(),
                source,
                description: Description {
                    local: endpoints.local(),
                    peer: endpoints.peer(),
                    device: endpoints.device,
                    route: endpoints.route(),
                    tuning,
                },
                status_row: StatusRow::default(),
                domain: Deferred::new(memory.domain.clone()),
                reservation,
                state: Deferred::new(Lock::new(State::new(queue_pair, stream))),
            }))
        })?;
        connection.device.set_handler(connection.reservation, connection.clone());
        // Closing notifies the owner, and must work even when no memory is left.
        event_loop::reserve_notifications(2 * (engine.queue_pairs.fetch_add(1, SeqCst) + 1));
        connection.update(|_| {});
        Ok(connection)
    }

    pub(super) fn protocol(&self) -> Protocol {
        self.description.tuning.protocol
    }

    /// Takes in the peer's hello, and takes the queue pair through the steps that make it ready to send.
    pub(super) fn activate(&self, hello: Hello, steps: &[Transition]) -> Result<()> {
        self.update(|state| {
            state.stream.handle_hello(hello);
            let queue_pair = state.queue_pair.as_ref().ok_or(Errno::CONNRESET)?;
            let PathPolicy { traffic_class, mtu } = self.description.tuning.path;
            steps.iter().try_for_each(|step| queue_pair.modify(step.on_path(traffic_class, mtu)))
        })
    }

    /// The peer's queue pair is ready too, so the stream may send.
    pub fn handle_established(&self) {
        self.update(|state| state.stream.handle_established());
    }

    pub fn is_established(&self) -> bool {
        self.state.lock().stream.is_established()
    }

    /// Runs the timers that are due, and sets the event loop's timer for the next. Returns false if the connection is
    /// finished, and its owner should call [`Self::destroy_queue_pair`].
    pub fn run_timers(&self, now: Instant) -> bool {
        self.update(|state| state.stream.handle_timeout(now));
        let mut state = self.state.lock();
        if state.is_finished() {
            return false;
        }
        event_loop::set_timer(self.key, state.stream.poll_timeout());
        true
    }

    /// Ends the connection on the wire. Data that has arrived stays readable.
    pub fn destroy_queue_pair(&self) {
        // A CM event can overtake the last completions.
        self.device.drain();
        let queue_pair = self.update(|state| {
            state.stream.handle_loss();
            if let Some(violation) = state.stream.violation() {
                status::log(format_args!("{} broke the protocol: {violation:?}", self.description.peer));
            }
            state.queue_pair.take()
        });
        if let Some(queue_pair) = queue_pair {
            drop(queue_pair);
            self.device.release(self.reservation);
            self.engine.queue_pairs.fetch_sub(1, SeqCst);
        }
    }

    /// Makes any change to the state, posts all that can be posted, and tells whoever should know.
    #[inline]
    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        self.update_locked(self.state.lock(), 0, change)
    }

    /// As [`Self::update`]. The watchers are also told of `events`.
    #[inline]
    fn update_locked<T>(
        &self,
        mut state: MutexGuard<'_, State>,
        mut events: Events,
        change: impl FnOnce(&mut State) -> T,
    ) -> T {
        let (before, was_finished) = (state.snapshot(), state.is_finished());
        let result = change(&mut state);
        self.post_pending(&mut state, was_finished);
        events |= state.take_events(&before);
        drop(state);
        if events != 0 {
            self.source.notify(events);
        }
        result
    }

    /// Posts all that can be posted, and keeps the owner and the engine up to date with the connection's end.
    #[inline(never)]
    fn post_pending(&self, state: &mut State, was_finished: bool) {
        state.transmit();
        self.track_ending(state, was_finished);
    }

    fn track_ending(&self, state: &mut State, was_finished: bool) {
        let is_finished = state.is_finished();
        if is_finished && !was_finished {
            event_loop::notify(self.key);
        }
        let is_closing = state.stream.is_closed() && !is_finished;
        if is_closing && !state.is_closing {
            self.engine.closing.fetch_add(1, SeqCst);
        } else if state.is_closing && !is_closing {
            self.engine.closing.fetch_sub(1, SeqCst);
        }
        state.is_closing = is_closing;
    }

    /// The general case of [`CompletionHandler::handle_completions`].
    #[inline(never)]
    fn handle_any_completions(
        &self,
        state: MutexGuard<'_, State>,
        events: Events,
        completions: &[Completion],
    ) {
        let must_wake = self.update_locked(state, events, |state| {
            let was_established = state.stream.is_established();
            for completion in completions {
                if let Some(code) = state.handle_completion(completion.outcome()) {
                    let peer = self.description.peer;
                    status::log(format_args!("{peer}: work request failed with status {code}"));
                }
            }
            if state.stream.is_established() != was_established {
                event_loop::notify(self.key);
            }
            std::mem::take(&mut state.wakes_on_completion)
        });
        if must_wake {
            self.source.notify(STATE_CHANGED);
        }
    }
}

impl CompletionHandler for Connection {
    fn handle_completions(&self, mut completions: &[Completion]) {
        let mut state = self.state.lock();
        let mut events = 0;
        if let State { stream: AnyStream::Rsocket(stream), wakes_on_completion: false, .. } = &mut *state {
            while let [first, rest @ ..] = completions
                && let Outcome::Received { immediate: Some(word), .. } = first.outcome()
                && stream.try_handle_data(word)
            {
                events = READABLE;
                completions = rest;
            }
            if completions.is_empty() && !stream.has_posts_after_receiving() {
                drop(state);
                return self.source.notify(READABLE);
            }
        }
        self.handle_any_completions(state, events, completions);
    }

    fn handle_device_failure(&self) {
        self.update(|state| state.has_failed = true);
    }
}
