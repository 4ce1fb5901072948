//! One end of a connection: both halves, the queue pair's budget, and the ways a stream ends.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::mailbox::{self, Mailbox, Note};
use super::receiver::Receiver;
use super::sender::{Sender, TABLE_ENTRIES};
use super::wire::{ENTRY_LEN, EXTENSION, Message};
use super::{Access, Block, Endian, Hello, Memory, Region, Violation};

/// Receives that are posted beyond the credits granted, for the peer's control messages.
pub const SPARE_RECEIVES: u16 = 16;
/// Used receives are replaced in batches of this many, and always before credits go out.
const REPOST_BATCH: u16 = SPARE_RECEIVES / 2;
/// At most this many work requests pass between two that ask for a completion.
const SIGNAL_EVERY: u16 = 16;
/// With this many work requests in flight the device is behind, and small writes may as well merge.
const CONGESTED: u16 = 3 * SIGNAL_EVERY;
/// How long a closed stream waits for the peer's device to take its last messages.
pub const LINGER: Duration = Duration::from_secs(30);

// The control block: our table, then the entries that we are writing to the peer's table, then the
// mailbox, then in message mode one word for each posted receive.
const STAGING: usize = TABLE_ENTRIES * ENTRY_LEN;
const STAGING_ENTRIES: u64 = 4;
const MAILBOX: usize = STAGING + STAGING_ENTRIES as usize * ENTRY_LEN;
const RECEIVE_WORDS: usize = MAILBOX + mailbox::LEN;

/// How a message word travels. Each end takes this from its own device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// InfiniBand and RoCE: as the immediate value of the write that carries its body.
    Immediate,
    /// iWARP: as a send of its own in host byte order, after that write.
    Message,
}

#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub mode: Mode,
    pub endian: Endian,
    /// Work requests that may be in flight; at least 4.
    pub send_depth: u16,
    /// Data messages that the peer may have outstanding. The queue needs [`SPARE_RECEIVES`] more.
    pub credits: u16,
    /// Size to which the send ring may grow: a power of two.
    pub send_buffer: usize,
    /// Bound on bytes that are unread or promised to the peer.
    pub receive_buffer: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Write,
    WriteWithImmediate(u32),
    /// An inline send of these bytes. The regions are unused.
    Send([u8; 4]),
}

/// A work request for the send queue.
#[derive(Clone, Copy, Debug)]
pub struct Post {
    pub operation: Operation,
    pub source: Region,
    pub target: Region,
    /// Its completion must be passed to [`Stream::handle_sent`].
    pub signalled: bool,
}

/// A completed receive.
#[derive(Clone, Copy, Debug)]
pub enum Arrival {
    Immediate { word: u32, len: u32 },
    Send { len: u32 },
}

/// What the other end has done, as far as we know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    Open,
    /// Its stream is complete, and it still reads.
    Shut,
    /// Its stream is complete, and it reads no more.
    Closed,
    /// It threw data away, or vanished. `complete` if its own stream had ended properly before.
    Reset {
        complete: bool,
    },
}

/// What the completion of a signalled request frees.
struct Mark {
    requests: u16,
    offset: u64,
    ends_note: bool,
}

pub struct Stream<M: Memory> {
    config: Config,
    control: M::Block,
    sender: Sender<M::Block>,
    receiver: Receiver<M::Block>,
    mailbox: Mailbox,
    memory: M,
    hello: Hello,
    peer_hello: Option<Hello>,
    /// Arrivals that overtook the peer's hello. No receive is reposted meanwhile, which bounds them.
    early: Vec<Arrival>,
    may_send: bool,
    peer: Peer,
    /// The queue pair can carry nothing more.
    lost: bool,
    violation: Option<Violation>,

    /// The slot of our table that the peer writes next.
    table_slot: usize,
    /// Buffers advertised so far, the one in the hello included.
    advertised: u64,
    receives_owed: u16,
    /// Credits have been granted since receives were last posted.
    granted: bool,
    receives_posted: u64,
    receives_done: u64,

    /// Messages that go out once all data has.
    trailers: VecDeque<Message>,
    /// The last trailer queued so far.
    ending: Option<Message>,
    /// In message mode, the word that follows the write just posted.
    second_half: Option<Message>,
    in_flight: u16,
    unsignalled: u16,
    signalled_offset: u64,
    marks: VecDeque<Mark>,

    keepalive: Option<(Duration, Instant)>,
    probe_due: bool,
    /// Set by `close`: when to give up on the last messages.
    linger: Option<Instant>,
}

impl<M: Memory> Stream<M> {
    /// `None` when the first buffers cannot be had.
    pub fn new(mut memory: M, config: Config) -> Option<Self> {
        let receives = config.credits + SPARE_RECEIVES;
        let words = if config.mode == Mode::Message { usize::from(receives) * 4 } else { 0 };
        let control = memory.allocate(RECEIVE_WORDS + words, Access::Remote)?;
        let sender = Sender::new(&mut memory, config.send_buffer)?;
        let (receiver, first) = Receiver::new(&mut memory, config.credits, config.receive_buffer)?;
        let table = Region { len: TABLE_ENTRIES as u32, ..control.remote() };
        Some(Self {
            config,
            control,
            sender,
            receiver,
            mailbox: Mailbox::new(MAILBOX),
            memory,
            hello: Hello {
                endian: config.endian,
                credits: config.credits,
                extension: EXTENSION,
                table,
                first,
            },
            peer_hello: None,
            early: Vec::new(),
            may_send: false,
            peer: Peer::Open,
            lost: false,
            violation: None,
            table_slot: 0,
            advertised: 1,
            receives_owed: receives,
            granted: false,
            receives_posted: 0,
            receives_done: 0,
            trailers: VecDeque::with_capacity(3),
            ending: None,
            second_half: None,
            in_flight: 0,
            unsignalled: 0,
            signalled_offset: 0,
            marks: VecDeque::with_capacity(8),
            keepalive: None,
            probe_due: false,
            linger: None,
        })
    }

    /// Our private data.
    pub fn hello(&self) -> Hello {
        self.hello
    }

    pub fn handle_hello(&mut self, hello: Hello) {
        self.peer_hello = Some(hello);
        self.table_slot = usize::from(hello.first.len > 0);
        if let Err(violation) = self.sender.handle_hello(&hello) {
            self.fail(violation);
        }
        for arrival in std::mem::take(&mut self.early) {
            self.handle_arrival(arrival);
        }
    }

    /// The peer's queue pair is ready. Any arrival proves the same.
    pub fn handle_established(&mut self) {
        self.may_send = true;
    }

    pub fn handle_arrival(&mut self, arrival: Arrival) {
        if self.peer_hello.is_none() {
            return self.early.push(arrival);
        }
        self.may_send = true;
        self.receives_owed += 1;
        if self.violation.is_none()
            && let Err(violation) = self.receive(arrival)
        {
            self.fail(violation);
        }
        self.receives_done += 1;
    }

    fn receive(&mut self, arrival: Arrival) -> Result<(), Violation> {
        let (word, may_have_body) = match (self.config.mode, arrival) {
            (Mode::Immediate, Arrival::Immediate { word, len }) => (word, len > 0),
            (Mode::Message, Arrival::Send { len: 4 }) => {
                let mut bytes = [0; 4];
                self.control.read(self.receive_word(self.receives_done), &mut bytes);
                (u32::from_le_bytes(self.config.endian.order(bytes)), true)
            }
            _ => return Err(Violation::BadMessage),
        };
        match Message::parse(word).ok_or(Violation::BadMessage)? {
            Message::Data(len) => self.receiver.handle_data(len as usize)?,
            Message::Iomap => self.receiver.handle_data(0)?,
            Message::Credit(limit) => {
                self.sender.handle_limit(limit);
                if may_have_body {
                    self.take_advertisement()?;
                }
            }
            Message::Shutdown if self.peer == Peer::Open => self.peer = Peer::Shut,
            Message::Disconnect => self.handle_peer_gone(Peer::Closed),
            Message::Reset => self.handle_peer_gone(Peer::Reset { complete: self.peer != Peer::Open }),
            Message::Note => self.mailbox.handle_arrival(&self.control),
            Message::Shutdown | Message::Ignored => {}
        }
        Ok(())
    }

    fn take_advertisement(&mut self) -> Result<(), Violation> {
        let (at, mut entry) = (self.table_slot * ENTRY_LEN, [0; ENTRY_LEN]);
        self.control.read(at, &mut entry);
        let buffer = Region::from_entry(entry, self.config.endian);
        if buffer.len == 0 {
            return Ok(());
        }
        self.control.write(at, &[0; ENTRY_LEN]);
        self.table_slot = (self.table_slot + 1) % TABLE_ENTRIES;
        self.sender.handle_buffer(buffer)
    }

    fn handle_peer_gone(&mut self, how: Peer) {
        if self.peer_reads() {
            self.peer = how;
        }
        self.sender.discard();
        self.trailers.clear();
    }

    /// A signalled request has completed.
    pub fn handle_sent(&mut self) {
        if let Some(mark) = self.marks.pop_front() {
            self.in_flight -= mark.requests;
            self.sender.handle_completed(mark.offset);
            if mark.ends_note {
                self.mailbox.handle_delivered();
            }
        }
    }

    /// The queue pair has failed or been disconnected. Pass on every earlier arrival first.
    pub fn handle_loss(&mut self) {
        self.lost = true;
        self.handle_peer_gone(if self.peer == Peer::Open {
            Peer::Reset { complete: false }
        } else {
            Peer::Closed
        });
    }

    fn fail(&mut self, violation: Violation) {
        self.violation = Some(violation);
        self.handle_peer_gone(Peer::Reset { complete: self.peer != Peer::Open });
        self.lost = true;
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if self.linger.is_some_and(|end| end <= now) {
            self.handle_loss();
        }
        if let Some((interval, next)) = &mut self.keepalive
            && *next <= now
        {
            *next = now + *interval;
            self.probe_due = true;
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        if self.is_finished() { None } else { self.linger.or(self.keepalive.map(|(_, next)| next)) }
    }

    /// Receives to post now, each as its buffer (empty unless in message mode). Post them between
    /// calling [`Self::poll_post`] and posting what it gave, since the credits in that count on them.
    pub fn poll_receives(&mut self) -> impl ExactSizeIterator<Item = Region> {
        let is_due = !self.lost && (std::mem::take(&mut self.granted) || self.receives_owed >= REPOST_BATCH);
        let count = if is_due { std::mem::take(&mut self.receives_owed) } else { 0 };
        let first = self.receives_posted;
        self.receives_posted += u64::from(count);
        let stream = &*self;
        (0..count).map(move |index| match stream.config.mode {
            Mode::Immediate => Region::default(),
            Mode::Message => stream.control.local().slice(stream.receive_word(first + u64::from(index)), 4),
        })
    }

    fn receive_word(&self, index: u64) -> usize {
        RECEIVE_WORDS + 4 * (index % u64::from(self.config.credits + SPARE_RECEIVES)) as usize
    }

    /// The next work request. Without `with_data`, queued data stays where later writes can join it.
    pub fn poll_post(&mut self, with_data: bool) -> Option<Post> {
        let none = Region::default();
        if self.lost {
            return None;
        }
        if let Some(message) = self.second_half.take() {
            return Some(self.message(message, none, none));
        }
        // Two entries, so that a message is never left half posted.
        if !self.may_send || !self.peer_reads() || self.in_flight + 2 > self.config.send_depth {
            return None;
        }
        if let Some(post) = self.poll_credit(with_data && self.sender.unposted() > 0) {
            return Some(post);
        }
        if with_data && let Some(segment) = self.sender.poll_segment() {
            return Some(self.message(Message::Data(segment.source.len), segment.source, segment.target));
        }
        if self.sender.unposted() == 0
            && let Some(peer) = &self.peer_hello
            && let Some((source, target)) = self.mailbox.poll_post(&mut self.control, peer.table)
        {
            return Some(self.message(Message::Note, source, target));
        }
        if self.sender.unposted() == 0
            && let Some(message) = self.trailers.pop_front()
        {
            return Some(self.message(message, none, none));
        }
        // The peer's program never sees a plain write, but its device must acknowledge it.
        std::mem::take(&mut self.probe_due).then(|| self.request(Operation::Write, none, none, true))
    }

    fn poll_credit(&mut self, with_data: bool) -> Option<Post> {
        let peer = self.peer_hello.filter(|_| self.ending != Some(Message::Disconnect))?;
        let (source, target) = match self.receiver.poll_buffer(&mut self.memory) {
            Some(buffer) => {
                let staged = STAGING + (self.advertised % STAGING_ENTRIES) as usize * ENTRY_LEN;
                let slot = (self.advertised % u64::from(peer.table.len)) as usize;
                self.advertised += 1;
                self.control.write(staged, &buffer.to_entry(peer.endian));
                (self.control.local().slice(staged, ENTRY_LEN), peer.table.slice(slot * ENTRY_LEN, ENTRY_LEN))
            }
            None if self.receiver.owes_credit(with_data) => Default::default(),
            None => return None,
        };
        let limit = self.receiver.grant();
        self.granted = true;
        Some(self.message(Message::Credit(limit), source, target))
    }

    fn message(&mut self, message: Message, source: Region, target: Region) -> Post {
        let word = message.to_word();
        let operation = match self.config.mode {
            Mode::Immediate => Operation::WriteWithImmediate(word),
            Mode::Message if source.len == 0 => Operation::Send(self.config.endian.order(word.to_le_bytes())),
            Mode::Message => {
                self.second_half = Some(message);
                Operation::Write
            }
        };
        let ends_note = message == Message::Note && operation != Operation::Write;
        let post = self.request(operation, source, target, ends_note || message == Message::Disconnect);
        if ends_note && let Some(mark) = self.marks.back_mut() {
            mark.ends_note = true;
        }
        post
    }

    /// Signals often enough that a full send queue or a full ring always has a completion coming.
    fn request(&mut self, operation: Operation, source: Region, target: Region, must_signal: bool) -> Post {
        self.in_flight += 1;
        self.unsignalled += 1;
        let offset = self.sender.posted();
        let signalled = must_signal
            || self.unsignalled >= SIGNAL_EVERY.min(self.config.send_depth / 2)
            || offset - self.signalled_offset >= self.sender.ring_size() as u64 / 4;
        if signalled {
            self.marks.push_back(Mark {
                requests: std::mem::take(&mut self.unsignalled),
                offset,
                ends_note: false,
            });
            self.signalled_offset = offset;
        }
        Post { operation, source, target, signalled }
    }

    /// Queues up to one message's worth of `data`; 0 when the stream cannot take any now.
    pub fn write(&mut self, data: &[u8]) -> usize {
        if self.ending.is_some() || !self.peer_reads() {
            0
        } else {
            self.sender.write(&mut self.memory, data)
        }
    }

    /// Sends a note after the data already written, in place of any that has not left yet.
    pub fn set_note(&mut self, note: Note) {
        self.mailbox.set(note);
    }

    /// Whether our last note has reached the peer's device, and the peer's latest note.
    pub fn notes(&self) -> (bool, Option<Note>) {
        self.mailbox.state()
    }

    /// Copies unread bytes from `skip` onwards, consuming nothing.
    pub fn peek(&self, skip: usize, into: &mut [u8]) -> usize {
        self.receiver.peek(skip, into)
    }

    pub fn consume(&mut self, len: usize) -> usize {
        self.receiver.consume(len)
    }

    /// Ends our stream after the data already written. We go on reading.
    pub fn shutdown(&mut self) {
        if self.ending.is_none() {
            self.queue_trailer(Message::Shutdown);
        }
    }

    /// Ends our stream, and tells the peer that nothing more will be read.
    pub fn disconnect(&mut self) {
        if self.ending != Some(Message::Disconnect) {
            self.queue_trailer(Message::Disconnect);
        }
    }

    /// The program is done with the stream. With `abort`, or unread data, an rsock peer sees a reset.
    pub fn close(&mut self, now: Instant, abort: bool) {
        let understood = self.peer_hello.is_some_and(|hello| hello.extension >= 1);
        if (abort || self.unread() > 0) && understood && self.ending != Some(Message::Disconnect) {
            self.queue_trailer(Message::Reset);
        }
        self.disconnect();
        self.linger.get_or_insert(now + LINGER);
    }

    fn queue_trailer(&mut self, message: Message) {
        self.ending = Some(message);
        if self.peer_reads() {
            self.trailers.push_back(message);
        }
    }

    pub fn set_keepalive(&mut self, now: Instant, interval: Option<Duration>) {
        self.keepalive = interval.map(|interval| (interval, now + interval));
    }

    pub fn peer(&self) -> Peer {
        self.peer
    }

    fn peer_reads(&self) -> bool {
        matches!(self.peer, Peer::Open | Peer::Shut)
    }

    pub fn violation(&self) -> Option<Violation> {
        self.violation
    }

    pub fn is_established(&self) -> bool {
        self.may_send
    }

    pub fn is_writable(&self) -> bool {
        self.sender.is_writable()
    }

    pub fn is_congested(&self) -> bool {
        self.in_flight >= CONGESTED
    }

    /// Whether the program has closed the stream.
    pub fn is_closed(&self) -> bool {
        self.linger.is_some()
    }

    /// Whether the queue pair is of no more use. Unread data stays readable without it.
    pub fn is_finished(&self) -> bool {
        let all_sent = !self.has_unposted() && self.in_flight == 0;
        self.lost || (self.is_closed() && (all_sent || !self.peer_reads()))
    }

    pub fn has_unposted(&self) -> bool {
        self.sender.unposted() > 0 || !self.trailers.is_empty()
    }

    pub fn unposted(&self) -> usize {
        self.sender.unposted()
    }

    pub fn unread(&self) -> usize {
        self.receiver.unread()
    }

    /// Bytes for which the peer has room.
    pub fn window(&self) -> u64 {
        self.sender.window()
    }
}
