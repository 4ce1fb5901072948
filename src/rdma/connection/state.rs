//! What a connection's lock protects: the protocol's state machine, and the queue pair that carries out its requests.

use smallvec::SmallVec;

use crate::proto::pacer::Pacer;
use crate::proto::queue::{Arrival, Machine, Operation, Peer, Post};
use crate::rdma::protocol::AnyStream;
use crate::rdma::stream::Status;
use crate::runtime::notify::{ANY, Events, READABLE, STATE_CHANGED, URGENT, WRITABLE};
use crate::sys::verbs::{Opcode, Outcome, QueuePair, SendRequest, UserRegistration};

/// The most work requests in one call to the device.
const POST_BATCH: usize = 8;

/// Memory that the program has registered with `riomap`.
pub struct Mapping {
    pub registration: UserRegistration,
    /// Its entry in the peer's iomap table, if the peer may write it.
    pub slot: Option<usize>,
    /// Set when the program unmaps it. The registration ends once this fence has passed.
    pub fence: Option<u64>,
}

pub struct State {
    /// `None` once it has been destroyed. It is declared first, so that it goes before the memory that the peer writes
    /// through it.
    pub queue_pair: Option<QueuePair>,
    /// These are declared before the stream, whose protection domain goes to another connection next.
    pub mappings: Vec<Mapping>,
    pub stream: AnyStream,
    pub pacer: Pacer,
    /// SDP advertises no buffer until this many bytes have been sent.
    pub next_advert_at: u64,
    /// The length of SDP's latest advert.
    pub advert_len: usize,
    /// A call is waiting for a zero-copy write or a fence, so the next completion of any kind must wake it.
    pub wakes_on_completion: bool,
    /// The connection is on the engine's list of those to flush.
    pub is_held: bool,
    /// Watchers last saw the connection unwritable, and must be told when that changes.
    pub is_blocked: bool,
    /// A signalled request has been posted since the writer last reaped completions.
    pub should_reap: bool,
    /// The queue pair is in its error state. The connection's owner ends the stream after the last arrivals.
    pub has_failed: bool,
    /// The connection counts towards the engine's `closing`.
    pub is_closing: bool,
}

/// What watchers could see before a change.
pub struct Snapshot {
    unread: usize,
    peer: Peer,
    confirmed: u64,
    urgent_messages: u32,
}

impl State {
    pub fn new(queue_pair: QueuePair, stream: AnyStream) -> Self {
        Self {
            queue_pair: Some(queue_pair),
            mappings: Vec::new(),
            stream,
            pacer: Pacer::default(),
            next_advert_at: 0,
            advert_len: 0,
            wakes_on_completion: false,
            is_held: false,
            is_blocked: true,
            should_reap: false,
            has_failed: false,
            is_closing: false,
        }
    }

    /// Whether the queue pair is of no more use.
    #[inline]
    pub fn is_finished(&self) -> bool {
        self.has_failed || self.stream.is_finished()
    }

    #[inline]
    pub fn snapshot(&self) -> Snapshot {
        let (confirmed, urgent_messages) = match &self.stream {
            AnyStream::Rsocket(stream) => (stream.confirmed(), 0),
            AnyStream::Sdp(stream) => (0, stream.urgent_count),
        };
        Snapshot { unread: self.stream.unread(), peer: self.stream.peer(), confirmed, urgent_messages }
    }

    /// The events that watchers must be told of, for the changes since `before`.
    #[inline]
    pub fn take_events(&mut self, before: &Snapshot) -> Events {
        let now = self.snapshot();
        let mut events = if now.peer == before.peer { 0 } else { ANY };
        if now.unread > before.unread {
            events |= READABLE;
        }
        if now.urgent_messages != before.urgent_messages {
            events |= URGENT | READABLE;
        }
        if now.confirmed != before.confirmed {
            events |= STATE_CHANGED;
        }
        if self.is_blocked && self.stream.is_writable() {
            self.is_blocked = false;
            events |= WRITABLE;
        }
        events
    }

    /// Passes a completion to the stream. Returns its status if it is the first that has failed.
    #[inline]
    pub fn handle_completion(&mut self, outcome: Outcome) -> Option<u32> {
        match outcome {
            Outcome::Sent => self.stream.handle_sent(),
            Outcome::Received { immediate: Some(word), len } => {
                self.stream.handle_arrival(Arrival::Immediate { word, len });
            }
            Outcome::Received { immediate: None, len } => self.stream.handle_arrival(Arrival::Send { len }),
            Outcome::Failed(_) if self.has_failed => {}
            Outcome::Failed(status) => {
                self.has_failed = true;
                return Some(status);
            }
        }
        None
    }

    /// Posts every send and receive that the stream has ready.
    pub fn transmit(&mut self) {
        let Some(queue_pair) = self.queue_pair.as_ref().filter(|_| !self.has_failed) else { return };
        let mut requests: SmallVec<[SendRequest; POST_BATCH]> = SmallVec::new();
        loop {
            while requests.len() < POST_BATCH
                && let Some(post) = self.stream.poll_post(true)
            {
                self.should_reap |= post.signalled;
                requests.push(to_request(post));
            }
            // The receives go first, because the credits in the sends count on them.
            let mut receives = std::iter::from_fn(|| self.stream.poll_receive()).map(Into::into).peekable();
            self.has_failed = (receives.peek().is_some() && queue_pair.post_receives(receives).is_err())
                || (!requests.is_empty() && queue_pair.post_sends(&requests).is_err());
            if self.has_failed || requests.len() < POST_BATCH {
                return;
            }
            requests.clear();
        }
    }

    #[inline]
    pub fn status(&self) -> Status {
        match &self.stream {
            AnyStream::Rsocket(stream) => status_of(stream),
            AnyStream::Sdp(stream) => {
                Status { mark: stream.mark(), unread: stream.unread() - stream.hidden(), ..status_of(stream) }
            }
        }
    }
}

#[inline]
fn status_of(stream: &impl Machine) -> Status {
    Status {
        mark: None,
        unread: stream.unread(),
        unsent: stream.unposted(),
        room: stream.window() as usize,
        is_writable: stream.is_writable(),
        peer: stream.peer(),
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
