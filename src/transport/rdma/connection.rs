//! A stream on a real queue pair: it carries out what the state machine asks, and tells the watchers.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::device::{Device, Seat};
use super::pool::Lease;
use super::{ENGINE, Engine, Key};
use crate::cm::Endpoints;
use crate::proto::pacer::Pacer;
use crate::proto::rsocket::{
    Arrival, Config, Endian, HELLO_LEN, Hello, Mode, Note, Operation, Post, Region, SPARE_RECEIVES, Stream,
};
use crate::runtime::notify::{ANY, NOTED, READABLE, Source, WRITABLE};
use crate::runtime::progress::{self, Backend};
use crate::status;
use crate::sys::process::Birth;
use crate::sys::verbs::{Capacity, Completion, Opcode, Outcome, QueuePair, SendRequest, Span};
use crate::sys::{Errno, Lock, Result};
use crate::transport::parts::{window, window_mut};
use crate::transport::{Description, Peer, Status, Take, Transport, Tuning};

const MIN_QUEUE: u32 = 16;
/// Merging keeps the number of requests in flight low, so a deeper send queue would only cost memory.
const MAX_SEND_DEPTH: u16 = 96;
/// Queued data is never held once there is this much.
const MERGE_LIMIT: usize = 32 << 10;

pub struct Connection {
    pub key: Key,
    pub device: Arc<Device>,
    me: Weak<Self>,
    engine: &'static Engine,
    birth: Birth,
    source: Arc<Source>,
    description: Description,
    seat: Seat,
    is_peer_in_reach: AtomicBool,
    inner: Lock<Inner>,
}

struct Inner {
    /// Declared first, so that it is destroyed before the memory that the peer writes through it.
    queue_pair: Option<QueuePair>,
    stream: Stream<Arc<Lease>>,
    pacer: Pacer,
    /// It is on the engine's list of connections to flush.
    is_held: bool,
    /// Watchers last saw it unwritable, and are owed word when that changes.
    is_blocked: bool,
    /// A signalled request has been posted since the writer last reaped completions.
    should_reap: bool,
    /// The queue pair is in its error state. The manager ends the stream after the last arrivals.
    has_failed: bool,
    /// It counts towards the engine's `closing`.
    is_closing: bool,
}

impl Connection {
    /// Makes the queue pair, has `initialise` take it to its first state, and posts the receives.
    pub fn new(
        key: Key,
        endpoints: &Endpoints,
        tuning: Tuning,
        source: Arc<Source>,
        initialise: impl FnOnce(&QueuePair) -> Result<()>,
    ) -> Result<Arc<Self>> {
        let engine = ENGINE.get();
        let device = engine.device(&endpoints.device)?;
        let (mut tuning, config) = fit(tuning, &device);
        let lease = device.pool.lease()?;
        let stream = Stream::new(lease.clone(), config).ok_or(Errno::NOBUFS)?;
        let capacity = Capacity {
            sends: config.send_depth.into(),
            receives: (config.credits + SPARE_RECEIVES).into(),
            inline: tuning.inline.into(),
        };
        let (seat, completions) = device.reserve(capacity.sends + capacity.receives)?;
        let create = |capacity| QueuePair::new(&lease.domain, &completions, key, capacity);
        // No query tells how much a device can inline.
        let queue_pair = create(capacity).or_else(|_| create(Capacity { inline: 4, ..capacity }));
        let queue_pair = queue_pair.and_then(|queue_pair| initialise(&queue_pair).map(|()| queue_pair));
        let queue_pair = queue_pair.inspect_err(|_| device.leave(key, seat))?;
        tuning.inline = queue_pair.inline.try_into().unwrap_or(u16::MAX);
        let inner = Inner {
            queue_pair: Some(queue_pair),
            stream,
            pacer: Pacer::default(),
            is_held: false,
            is_blocked: true,
            should_reap: false,
            has_failed: false,
            is_closing: false,
        };
        let connection = Arc::new_cyclic(|me| Self {
            key,
            device,
            me: me.clone(),
            engine,
            birth: Birth::now(),
            source,
            description: Description {
                local: endpoints.local(),
                peer: endpoints.peer(),
                route: endpoints.route(),
                tuning,
            },
            seat,
            is_peer_in_reach: AtomicBool::new(false),
            inner: Lock::new(inner),
        });
        connection.device.join(key, connection.clone());
        // Closing must not allocate: `_exit` does it, perhaps from a handler that interrupted malloc.
        engine.flagged.lock().reserve(2 * (engine.connections.fetch_add(1, SeqCst) + 1));
        connection.update(|_| {});
        Ok(connection)
    }

    /// The queue pair's number and our private data.
    pub fn greeting(&self) -> (u32, [u8; HELLO_LEN]) {
        let inner = self.inner.lock();
        (inner.queue_pair.as_ref().map_or(0, QueuePair::number), inner.stream.hello().to_bytes())
    }

    /// Takes in the peer's private data, then has `activate` make the queue pair ready to send.
    pub fn meet(&self, hello: Hello, activate: impl FnOnce(&QueuePair) -> Result<()>) -> Result<()> {
        self.update(|inner| {
            inner.stream.handle_hello(hello);
            activate(inner.queue_pair.as_ref().ok_or(Errno::CONNRESET)?)
        })
    }

    pub fn establish(&self) {
        self.update(|inner| inner.stream.handle_established());
    }

    pub fn is_established(&self) -> bool {
        self.inner.lock().stream.is_established()
    }

    /// Runs the timers that are due. Returns the next deadline, or `Err` if it is time to `retire`.
    pub fn review(&self, now: Instant) -> std::result::Result<Option<Instant>, ()> {
        self.update(|inner| inner.stream.handle_timeout(now));
        let inner = self.inner.lock();
        if inner.is_spent() { Err(()) } else { Ok(inner.stream.poll_timeout()) }
    }

    /// Destroys the queue pair. Data that has arrived stays readable.
    pub fn retire(&self) {
        // The connection manager's news can overtake the last completions.
        self.device.drain();
        let queue_pair = self.update(|inner| {
            inner.stream.handle_loss();
            if let Some(violation) = inner.stream.violation() {
                status::log(format_args!("{} broke the protocol: {violation:?}", self.description.peer));
            }
            inner.queue_pair.take()
        });
        if let Some(queue_pair) = queue_pair {
            drop(queue_pair);
            self.device.leave(self.key, self.seat);
            self.engine.connections.fetch_sub(1, SeqCst);
        }
    }

    /// The peer's kernel has said, or confirmed, that the connection is over.
    pub fn handle_disconnect(&self) {
        self.is_peer_in_reach.store(true, SeqCst);
        self.source.notify(NOTED);
    }

    pub fn is_peer_in_reach(&self) -> bool {
        self.is_peer_in_reach.load(SeqCst)
    }

    /// Whether it ended with neither side closing it.
    pub fn was_cut(&self) -> bool {
        let inner = self.inner.lock();
        !inner.stream.is_closed() && inner.stream.peer() == Peer::Reset { complete: false }
    }

    pub fn set_note(&self, note: Note) {
        self.update(|inner| inner.stream.set_note(note));
    }

    /// Whether our last note has been delivered, and the peer's latest.
    pub fn notes(&self) -> (bool, Option<Note>) {
        self.inner.lock().stream.notes()
    }

    #[inline]
    pub fn send_up_to(&self, data: &[&[u8]], skip: usize, limit: usize) -> (usize, Status) {
        let mut inner = self.inner.lock();
        let (was_spent, mut sent) = (inner.is_spent(), 0);
        'parts: for mut rest in window(data, skip, limit) {
            while !rest.is_empty() {
                if inner.stream.unposted() >= MERGE_LIMIT {
                    inner.transmit(true);
                }
                match inner.stream.write(rest) {
                    0 => break 'parts,
                    taken => (sent, rest) = (sent + taken, &rest[taken..]),
                }
            }
        }
        if inner.stream.unposted() > 0 {
            self.push(&mut inner);
        }
        let status = inner.status();
        inner.is_blocked |= !status.is_writable;
        self.account(&mut inner, was_spent);
        // A program that only writes would otherwise never see its completions or the peer's credits.
        if std::mem::take(&mut inner.should_reap) {
            drop(inner);
            progress::attend();
            self.engine.drive();
        }
        (sent, status)
    }

    /// Consumes up to `len` bytes unread.
    pub fn discard(&self, len: usize) -> usize {
        self.update(|inner| inner.stream.consume(len))
    }

    /// If not, watchers are told when it is.
    pub fn is_writable(&self) -> bool {
        let mut inner = self.inner.lock();
        inner.is_blocked |= !inner.stream.is_writable();
        inner.stream.is_writable()
    }

    pub fn fail(&self) {
        self.update(|inner| inner.has_failed = true);
    }

    pub fn flush(&self) {
        self.update(|inner| inner.is_held = false);
    }

    pub fn complete(&self, completions: &[Completion]) {
        self.update(|inner| {
            let was_established = inner.stream.is_established();
            for completion in completions {
                match completion.outcome {
                    Outcome::Sent => inner.stream.handle_sent(),
                    Outcome::Received { immediate: Some(word), len } => {
                        inner.stream.handle_arrival(Arrival::Immediate { word, len });
                    }
                    Outcome::Received { immediate: None, len } => {
                        inner.stream.handle_arrival(Arrival::Send { len })
                    }
                    Outcome::Failed(code) if !std::mem::replace(&mut inner.has_failed, true) => {
                        status::log(format_args!(
                            "{}: work request failed with status {code}",
                            self.description.peer
                        ));
                    }
                    Outcome::Failed(_) => {}
                }
            }
            if inner.stream.is_established() != was_established {
                self.engine.flag(self.key);
            }
        });
    }

    /// Makes a change, posts all that can be posted, and tells whoever should know.
    #[inline]
    fn update<T>(&self, change: impl FnOnce(&mut Inner) -> T) -> T {
        let mut inner = self.inner.lock();
        let before = (inner.stream.unread(), inner.stream.peer(), inner.is_spent(), inner.stream.notes());
        let result = change(&mut inner);
        inner.transmit(true);
        let mut events = if inner.stream.peer() == before.1 { 0 } else { ANY };
        if inner.stream.unread() > before.0 {
            events |= READABLE;
        }
        let notes = inner.stream.notes();
        if (notes.0 && !before.3.0) || notes.1 != before.3.1 {
            events |= NOTED;
        }
        if inner.is_blocked && inner.stream.is_writable() {
            inner.is_blocked = false;
            events |= WRITABLE;
        }
        self.account(&mut inner, before.2);
        drop(inner);
        if events != 0 {
            self.source.notify(events);
        }
        result
    }

    #[inline]
    fn account(&self, inner: &mut Inner, was_spent: bool) {
        let is_spent = inner.is_spent();
        if is_spent && !was_spent {
            self.engine.flag(self.key);
        }
        match (
            std::mem::replace(&mut inner.is_closing, inner.stream.is_closed() && !is_spent),
            inner.is_closing,
        ) {
            (false, true) => _ = self.engine.closing.fetch_add(1, SeqCst),
            (true, false) => _ = self.engine.closing.fetch_sub(1, SeqCst),
            _ => {}
        }
    }

    /// Posts what has been written, unless more is likely to join it at once.
    #[inline]
    fn push(&self, inner: &mut Inner) {
        let is_small = inner.stream.unposted() < MERGE_LIMIT && inner.stream.is_writable();
        if !inner.pacer.count_write() {
            return inner.transmit(true);
        }
        if inner.is_held && is_small && inner.pacer.joins_burst() {
            return;
        }
        let now = Instant::now();
        if (inner.pacer.should_hold(now) || inner.stream.is_congested()) && is_small {
            if !std::mem::replace(&mut inner.is_held, true) {
                self.me.upgrade().into_iter().for_each(|me| self.engine.hold(me));
                progress::flush_within(inner.pacer.hold_time() * 2);
            }
        } else {
            inner.transmit(true);
            inner.pacer.handle_post(now, Instant::now());
        }
    }
}

/// Brings the sizes asked for within what the device and the protocol allow.
fn fit(mut tuning: Tuning, device: &Device) -> (Tuning, Config) {
    let context = &device.context;
    let room = context.max_completions.saturating_sub(MAX_SEND_DEPTH.into());
    let largest = context.max_queue.min(room).min(u16::MAX.into()).saturating_sub(SPARE_RECEIVES.into());
    let clamp = |size: u16| u32::from(size).min(largest).max(MIN_QUEUE) as u16;
    (tuning.send_queue, tuning.receive_queue) = (clamp(tuning.send_queue), clamp(tuning.receive_queue));
    if context.is_iwarp {
        tuning.inline = tuning.inline.max(4);
    }
    let config = Config {
        mode: if context.is_iwarp { Mode::Message } else { Mode::Immediate },
        endian: Endian::HOST,
        send_depth: tuning.send_queue.min(MAX_SEND_DEPTH),
        credits: tuning.receive_queue,
        send_buffer: 1 << tuning.send_buffer.max(1).ilog2(),
        receive_buffer: tuning.receive_buffer,
    };
    (tuning, config)
}

impl Inner {
    fn is_spent(&self) -> bool {
        self.has_failed || self.stream.is_finished()
    }

    fn transmit(&mut self, with_data: bool) {
        let Some(queue_pair) = self.queue_pair.as_ref().filter(|_| !self.has_failed) else { return };
        let mut requests: SmallVec<[SendRequest; 8]> = SmallVec::new();
        loop {
            requests.extend(std::iter::from_fn(|| self.stream.poll_post(with_data)).take(8).map(to_request));
            self.should_reap |= requests.iter().any(|request| request.signalled);
            let receives = self.stream.poll_receives();
            self.has_failed = (receives.len() > 0
                && queue_pair.post_receives(receives.map(to_span)).is_err())
                || (!requests.is_empty() && queue_pair.post_sends(&requests).is_err());
            if self.has_failed || requests.len() < 8 {
                return;
            }
            requests.clear();
        }
    }

    fn status(&self) -> Status {
        Status {
            unread: self.stream.unread(),
            unsent: self.stream.unposted(),
            room: self.stream.window() as usize,
            is_writable: self.stream.is_writable(),
            peer: self.stream.peer(),
        }
    }
}

fn to_span(Region { addr, key, len }: Region) -> Span {
    Span { addr, key, len }
}

fn to_request(post: Post) -> SendRequest {
    let opcode = match post.operation {
        Operation::Write => Opcode::Write,
        Operation::WriteWithImmediate(word) => Opcode::WriteWithImmediate(word),
        Operation::Send(bytes) => Opcode::SendInline(bytes),
    };
    SendRequest {
        opcode,
        source: to_span(post.source),
        target: to_span(post.target),
        signalled: post.signalled,
    }
}

impl Transport for Connection {
    fn send(&self, data: &[&[u8]], skip: usize) -> (usize, Status) {
        self.send_up_to(data, skip, usize::MAX)
    }

    fn receive(&self, into: &mut [&mut [u8]], skip: usize, take: Take) -> (usize, Status) {
        let mut inner = self.inner.lock();
        let mut got = 0;
        for part in window_mut(into, skip, inner.stream.unread()) {
            if take.copy {
                inner.stream.peek(got, part);
            }
            got += part.len();
        }
        if take.consume && got > 0 {
            let was_spent = inner.is_spent();
            inner.stream.consume(got);
            inner.pacer.handle_pause();
            inner.transmit(true);
            self.account(&mut inner, was_spent);
        }
        (got, inner.status())
    }

    fn status(&self) -> Status {
        self.inner.lock().status()
    }

    fn shutdown(&self, reading_too: bool) {
        self.update(|inner| if reading_too { inner.stream.disconnect() } else { inner.stream.shutdown() });
    }

    fn close(&self, abort: bool) {
        // Whether data is unread depends on what has arrived, not on what has been noticed.
        self.device.drain();
        self.update(|inner| inner.stream.close(Instant::now(), abort));
        self.engine.flag(self.key);
    }

    fn set_keepalive(&self, interval: Option<Duration>) {
        self.update(|inner| inner.stream.set_keepalive(Instant::now(), interval));
        self.engine.flag(self.key);
    }

    fn description(&self) -> &Description {
        &self.description
    }

    fn source(&self) -> &Arc<Source> {
        &self.source
    }

    fn is_here(&self) -> bool {
        self.birth.is_here()
    }
}
