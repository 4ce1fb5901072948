//! A stream on a real queue pair: it carries out what the state machine asks, and tells the watchers.

mod loan;
mod placement;
mod sending;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::deferred::Deferred;
use super::device::{Device, Member, Seat};
use super::wire::{Hello, Wire};
use super::{ENGINE, Engine, Key};
use crate::cm::steps::Endpoints;
use crate::proto::pacer::Pacer;
use crate::proto::parts::window_mut;
use crate::proto::queue::{Arrival, Machine, Operation, Post};
use crate::proto::rsocket::Note;
use crate::rdma::{Description, Peer, Placement, Status, Take, Transport, Tuning};
use crate::runtime::notify::{ANY, NOTED, READABLE, Source, URGENT, WRITABLE};
use crate::status::{self, board::Card};
use crate::sys::process::Birth;
use crate::sys::verbs::{Capacity, Completion, Domain, Opcode, Outcome, QueuePair, SendRequest, Transition};
use crate::sys::{Errno, Lock, Result};

pub struct Connection {
    pub key: Key,
    pub device: Deferred<Arc<Device>>,
    me: Weak<Self>,
    engine: &'static Engine,
    birth: Birth,
    source: Arc<Source>,
    description: Description,
    /// The queue pair's number and our private data.
    pub handshake: (u32, Vec<u8>),
    card: Card,
    domain: Deferred<Arc<Domain>>,
    seat: Seat,
    is_peer_in_reach: AtomicBool,
    inner: Deferred<Lock<Inner>>,
}

struct Inner {
    /// Declared first, so that it is destroyed before the memory that the peer writes through it.
    queue_pair: Option<QueuePair>,
    /// Before the stream, whose domain goes to another connection next.
    mappings: Vec<placement::Mapping>,
    stream: Wire,
    /// A call is waiting for some completion or other.
    is_awaited: bool,
    /// How much must have been sent before the next loan.
    next_loan: u64,
    /// The length of the latest loan.
    loan_len: usize,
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
    /// Makes the queue pair, takes it through its first step, and posts the receives.
    pub fn new(
        key: Key,
        endpoints: &Endpoints,
        is_client: bool,
        mut tuning: Tuning,
        source: Arc<Source>,
        first_step: Transition,
    ) -> Result<Arc<Self>> {
        let engine = ENGINE.get();
        let device = engine.device(&endpoints.device)?;
        let lease = device.pool.lease()?;
        let (stream, capacity, handshake) =
            Wire::new(lease.clone(), &device, &mut tuning, endpoints, is_client)?;
        let (seat, completions) = device.reserve(capacity.sends + capacity.receives)?;
        let create = |capacity| QueuePair::new(&lease.domain, &completions, key, capacity);
        // No query tells how much a device can inline.
        let queue_pair = create(capacity).or_else(|_| create(Capacity { inline: 4, ..capacity }));
        let queue_pair = queue_pair.and_then(|queue_pair| queue_pair.modify(first_step).map(|()| queue_pair));
        let queue_pair = queue_pair.inspect_err(|_| device.leave(key, seat))?;
        let handshake = (queue_pair.number(), handshake);
        tuning.sizes.inline = queue_pair.inline_size().try_into().unwrap_or(u16::MAX);
        let inner = Inner {
            queue_pair: Some(queue_pair),
            mappings: Vec::new(),
            stream,
            is_awaited: false,
            next_loan: 0,
            loan_len: 0,
            pacer: Pacer::default(),
            is_held: false,
            is_blocked: true,
            should_reap: false,
            has_failed: false,
            is_closing: false,
        };
        let connection = Arc::new_cyclic(|me| Self {
            key,
            device: Deferred::new(device),
            me: me.clone(),
            engine,
            birth: Birth::now(),
            source,
            description: Description {
                local: endpoints.local(),
                peer: endpoints.peer(),
                device: endpoints.device,
                route: endpoints.route(),
                tuning,
            },
            handshake,
            card: Card::default(),
            domain: Deferred::new(lease.domain.clone()),
            seat,
            is_peer_in_reach: AtomicBool::new(false),
            inner: Deferred::new(Lock::new(inner)),
        });
        connection.device.join(key, connection.clone());
        // Closing must work even when no memory is left.
        engine.flagged.lock().reserve(2 * (engine.connections.fetch_add(1, SeqCst) + 1));
        connection.update(|_| {});
        Ok(connection)
    }

    /// Takes in the peer's private data, and makes the queue pair ready to send.
    pub fn meet(&self, hello: Hello, steps: &[Transition]) -> Result<()> {
        self.update(|inner| {
            inner.stream.handle_hello(hello);
            let queue_pair = inner.queue_pair.as_ref().ok_or(Errno::CONNRESET)?;
            steps.iter().try_for_each(|step| queue_pair.modify(*step))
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
        let mut inner = self.inner.lock();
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
        self.update(|inner| inner.stream.rsocket().map(|stream| stream.set_note(note)));
    }

    /// Whether our last note has been delivered, and the peer's latest.
    pub fn notes(&self) -> (bool, Option<Note>) {
        self.inner.lock().notes()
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

    /// Makes a change, posts all that can be posted, and tells whoever should know.
    #[inline]
    fn update<T>(&self, change: impl FnOnce(&mut Inner) -> T) -> T {
        let mut inner = self.inner.lock();
        let before = (
            inner.stream.unread(),
            inner.stream.peer(),
            inner.is_spent(),
            inner.notes(),
            inner.urgent_count(),
        );
        let result = change(&mut inner);
        inner.transmit(true);
        let mut events = if inner.stream.peer() == before.1 { 0 } else { ANY };
        if inner.stream.unread() > before.0 {
            events |= READABLE;
        }
        if inner.urgent_count() != before.4 {
            events |= URGENT | READABLE;
        }
        let notes = inner.notes();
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
}

impl Member for Connection {
    fn complete(&self, completions: &[Completion]) {
        let is_awaited = self.update(|inner| {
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
            std::mem::take(&mut inner.is_awaited)
        });
        if is_awaited {
            self.source.notify(NOTED);
        }
    }

    fn fail(&self) {
        self.update(|inner| inner.has_failed = true);
    }
}

impl Inner {
    fn is_spent(&self) -> bool {
        self.has_failed || self.stream.is_finished()
    }

    fn notes(&mut self) -> (bool, Option<Note>) {
        self.stream.rsocket().map_or((true, None), |stream| stream.notes())
    }

    fn urgent_count(&mut self) -> u32 {
        self.stream.sdp().map_or(0, |stream| stream.urgent_count)
    }

    fn transmit(&mut self, with_data: bool) {
        let Some(queue_pair) = self.queue_pair.as_ref().filter(|_| !self.has_failed) else { return };
        let mut requests: SmallVec<[SendRequest; 8]> = SmallVec::new();
        loop {
            requests.extend(std::iter::from_fn(|| self.stream.poll_post(with_data)).take(8).map(to_request));
            self.should_reap |= requests.iter().any(|request| request.signalled);
            let mut receives = std::iter::from_fn(|| self.stream.poll_receive()).map(Into::into).peekable();
            self.has_failed = (receives.peek().is_some() && queue_pair.post_receives(receives).is_err())
                || (!requests.is_empty() && queue_pair.post_sends(&requests).is_err());
            if self.has_failed || requests.len() < 8 {
                return;
            }
            requests.clear();
        }
    }

    #[inline]
    fn status(&mut self) -> Status {
        let (mark, hidden) = self.stream.sdp().map_or((None, 0), |stream| (stream.mark(), stream.hidden()));
        Status {
            mark,
            unread: self.stream.unread() - hidden,
            unsent: self.stream.unposted(),
            room: self.stream.window() as usize,
            is_writable: self.stream.is_writable(),
            peer: self.stream.peer(),
        }
    }
}

fn to_request(post: Post) -> SendRequest {
    let opcode = match post.operation {
        Operation::Write => Opcode::Write,
        Operation::WriteWithImmediate(word) => Opcode::WriteWithImmediate(word),
        Operation::SendWord(bytes) => Opcode::SendInline(bytes),
        Operation::Send => Opcode::Send,
        Operation::Read => Opcode::Read,
    };
    SendRequest { opcode, source: post.source.into(), target: post.target.into(), signalled: post.signalled }
}

impl Transport for Connection {
    fn send(&self, data: &[&[u8]], skip: usize) -> usize {
        self.send_up_to(data, skip, usize::MAX)
    }

    fn receive(&self, into: &mut [&mut [u8]], skip: usize, take: Take) -> (usize, Status) {
        let mut inner = self.inner.lock();
        let (Status { unread, mark, .. }, mut got) = (inner.status(), 0);
        let hidden = inner.stream.unread() - unread;
        // A read stops at the urgent mark.
        let limit = mark.map(|mark| mark.ahead).filter(|ahead| *ahead > 0 || skip > 0).unwrap_or(unread);
        for part in window_mut(into, skip, limit) {
            if take.copy {
                inner.stream.peek(hidden + got, part);
            }
            got += part.len();
        }
        if take.consume && got > 0 {
            let was_spent = inner.is_spent();
            inner.stream.consume(hidden + got);
            self.card.count(false, got);
            inner.pacer.handle_pause();
            inner.transmit(true);
            self.account(&mut inner, was_spent);
        }
        (got, inner.status())
    }

    fn status(&self) -> Status {
        self.inner.lock().status()
    }

    fn lend(&self, data: &[u8]) -> bool {
        self.start_loan(data)
    }

    fn poll_loan(&self, is_late: bool) -> Option<usize> {
        self.finish_loan(is_late)
    }

    fn send_urgent(&self, byte: u8) -> Result<bool> {
        self.update(|inner| {
            let is_sent = inner.stream.sdp().ok_or(Errno::OPNOTSUPP)?.write_urgent(byte);
            inner.is_blocked |= !inner.stream.is_writable();
            Ok(is_sent)
        })
    }

    fn receive_urgent(&self, consume: bool) -> Option<u8> {
        let mut inner = self.inner.lock();
        let stream = inner.stream.sdp().filter(|stream| !stream.is_urgent_inline)?;
        stream.mark()?.byte.inspect(|_| _ = consume.then(|| stream.forget_urgent_byte()))
    }

    fn set_urgent_inline(&self, is_inline: bool) {
        self.inner.lock().stream.sdp().into_iter().for_each(|stream| stream.is_urgent_inline = is_inline);
    }

    fn placement(&self) -> &dyn Placement {
        self
    }

    fn card(&self) -> &Card {
        &self.card
    }

    fn shutdown(&self, reading_too: bool) {
        self.update(|inner| inner.stream.shutdown(reading_too));
    }

    fn close(&self, abort: bool) {
        // Whether data is unread depends on what has arrived, not on what has been noticed.
        self.device.drain();
        self.update(|inner| {
            inner.mappings.clear();
            inner.stream.close(Instant::now(), abort);
        });
        self.engine.flag(self.key);
    }

    fn set_keepalive(&self, interval: Option<Duration>) {
        self.update(|inner| inner.stream.timers().set_keepalive(Instant::now(), interval));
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
