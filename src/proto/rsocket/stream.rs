//! One end of a connection: both halves, and the ways a stream ends.

use std::collections::VecDeque;
use std::time::Instant;

use super::iomap::Iomap;
use super::receiver::Receiver;
use super::sender::{Kind, Sender, TABLE_ENTRIES};
use super::wire::{ENTRY_LEN, EXTENSION, Endian, Hello, IOMAP_ENTRY_LEN, Message, Window};
use crate::proto::queue::{
    Access, Arrival, Block, Budget, LINGER, Machine, Memory, Operation, Peer, Post, Region, Timers, Violation,
};

/// Receives that are posted beyond the credits granted, for the peer's control messages.
pub const SPARE_RECEIVES: u16 = 16;
/// Used receives are replaced in batches of this many, and always before credits go out.
const REPOST_BATCH: u16 = SPARE_RECEIVES / 2;

// The control block: our table and our iomap table. Then, from `staging` on: the entries that we are writing
// to the peer's table, a word to read into, and in message mode one word for each posted receive.
const IOMAP: usize = TABLE_ENTRIES * ENTRY_LEN;
const STAGING_ENTRIES: u64 = 4;
const READ_WORD: usize = STAGING_ENTRIES as usize * ENTRY_LEN;
const RECEIVE_WORDS: usize = READ_WORD + 4;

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
    /// Work requests that may be in flight; from 4 to 160.
    pub send_depth: u16,
    /// Data messages that the peer may have outstanding. The queue needs [`SPARE_RECEIVES`] more.
    pub credits: u16,
    /// Size to which the send ring may grow: a power of two.
    pub send_buffer: usize,
    /// Bound on bytes that are unread or promised to the peer.
    pub receive_buffer: usize,
    /// Regions that the peer may publish.
    pub iomap_size: u16,
}

/// Why a request's completion matters. `Ending` also stands for a keep-alive probe, which needs only to be signalled.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Awaited {
    Confirmation(u64),
    ZeroCopy,
    Ending,
}

pub struct Stream<M: Memory> {
    config: Config,
    control: M::Block,
    staging: usize,
    sender: Sender<M::Block>,
    receiver: Receiver<M::Block>,
    iomap: Iomap<M::Block>,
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
    /// The receives that the peer has used, and that have not been replaced.
    receives_owed: u16,
    /// The receives that are owed must be posted now, because credits count on them or there is a batch of them.
    are_receives_due: bool,
    receives_posted: u64,
    receives_done: u64,

    /// The messages that end the stream. They go out once all data has.
    trailers: VecDeque<Message>,
    /// The last trailer queued so far.
    ending: Option<Message>,
    /// In message mode, the word that follows the write just posted.
    second_half: Option<Message>,
    budget: Budget<Awaited>,
    /// Writes from the program's own memory that have been queued, and that have completed.
    zero_copies_queued: u64,
    zero_copies_completed: u64,
    /// The mark that [`Self::confirm`] was given, until a request carries it, and the last mark that has completed.
    to_confirm: Option<u64>,
    confirmed: u64,
    /// Nothing is posted behind a read, since Soft-iWARP would complete that first.
    is_reading: bool,
    timers: Timers,
}

impl<M: Memory> Stream<M> {
    /// `None` when the first buffers cannot be had.
    pub fn new(mut memory: M, config: Config) -> Option<Self> {
        let Config { endian, credits, iomap_size, .. } = config;
        let (receives, staging) =
            (credits + SPARE_RECEIVES, IOMAP + usize::from(iomap_size) * IOMAP_ENTRY_LEN);
        let (words, access) = match config.mode {
            Mode::Immediate => (0, Access::RemoteWrite),
            Mode::Message => (usize::from(receives) * 4, Access::RemoteReadWrite),
        };
        let control = memory.allocate(staging + RECEIVE_WORDS + words, access)?;
        let sender = Sender::new(&mut memory, config.send_buffer)?;
        let (receiver, first) = Receiver::new(&mut memory, credits, config.receive_buffer)?;
        let table = Region { len: TABLE_ENTRIES as u32, ..control.remote() };
        Some(Self {
            config,
            control,
            staging,
            sender,
            receiver,
            iomap: Iomap::new(IOMAP, iomap_size.into()),
            memory,
            hello: Hello { endian, credits, extension: EXTENSION, table, iomap_size, first },
            peer_hello: None,
            early: Vec::new(),
            may_send: false,
            peer: Peer::Open,
            lost: false,
            violation: None,
            table_slot: 0,
            advertised: 1,
            receives_owed: receives,
            are_receives_due: true,
            receives_posted: 0,
            receives_done: 0,
            trailers: VecDeque::with_capacity(3),
            ending: None,
            second_half: None,
            budget: Budget::new(config.send_depth, config.mode == Mode::Message),
            zero_copies_queued: 0,
            zero_copies_completed: 0,
            to_confirm: None,
            confirmed: 0,
            is_reading: false,
            timers: Timers::default(),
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

    fn is_peer_extended(&self) -> bool {
        self.peer_hello.is_some_and(|hello| hello.extension >= 1)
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
            Message::Reset => self.handle_peer_gone(self.peer.reset()),
            message @ (Message::Fence | Message::Fenced) => self.iomap.handle(message),
            Message::Shutdown | Message::Ignored => {}
        }
        Ok(())
    }

    #[inline]
    fn count_used_receive(&mut self) {
        self.receives_done += 1;
        self.receives_owed += 1;
        self.are_receives_due |= self.receives_owed >= REPOST_BATCH;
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
        if self.peer.reads() {
            self.peer = how;
        }
        self.sender.discard();
        self.trailers.clear();
    }

    fn fail(&mut self, violation: Violation) {
        self.violation = Some(violation);
        self.handle_peer_gone(self.peer.reset());
        self.lost = true;
    }

    fn receive_word(&self, index: u64) -> usize {
        self.staging + RECEIVE_WORDS + 4 * (index % u64::from(self.config.credits + SPARE_RECEIVES)) as usize
    }

    fn poll_credit(&mut self, peer: &Hello, with_data: bool) -> Option<Post> {
        let regions = match self.receiver.poll_buffer(&mut self.memory) {
            Some(buffer) => {
                let staged = self.staging + (self.advertised % STAGING_ENTRIES) as usize * ENTRY_LEN;
                let slot = (self.advertised % u64::from(peer.table.len)) as usize;
                self.advertised += 1;
                self.control.write(staged, &buffer.to_entry(peer.endian));
                [self.control.local().slice(staged, ENTRY_LEN), peer.table.slice(slot * ENTRY_LEN, ENTRY_LEN)]
            }
            None if self.receiver.owes_credit(with_data) => Default::default(),
            None => return None,
        };
        let limit = self.receiver.grant();
        self.are_receives_due = true;
        Some(self.message(Message::Credit(limit), regions))
    }

    fn message(&mut self, message: Message, regions: [Region; 2]) -> Post {
        let word = message.to_word();
        let operation = match self.config.mode {
            Mode::Immediate => Operation::WriteWithImmediate(word),
            Mode::Message if regions[0].len == 0 => {
                Operation::SendWord(self.config.endian.order(word.to_le_bytes()))
            }
            Mode::Message => {
                self.second_half = Some(message);
                Operation::Write
            }
        };
        let awaited = match message {
            Message::Data(_) if self.config.mode == Mode::Immediate && self.sender.is_drained() => {
                self.to_confirm.take().map(Awaited::Confirmation)
            }
            Message::Disconnect => Some(Awaited::Ending),
            _ => None,
        };
        self.budget.post(operation, regions, self.sender.progress(), awaited)
    }

    fn plain_write(&mut self, regions: [Region; 2], awaited: Option<Awaited>) -> Post {
        self.budget.post(Operation::Write, regions, self.sender.progress(), awaited)
    }

    fn queue_trailer(&mut self, message: Message) {
        self.ending = Some(message);
        if self.peer.reads() {
            self.trailers.push_back(message);
        }
    }

    fn may_write(&self) -> bool {
        self.ending.is_none() && self.peer.reads()
    }

    /// Has [`Self::confirmed`] give `mark` once all that has been written by now is in the peer's memory.
    pub fn confirm(&mut self, mark: u64) {
        self.to_confirm = Some(mark);
    }

    pub fn confirmed(&self) -> u64 {
        self.confirmed
    }
}

/// A data message for the caller to post at once, as a write with immediate data.
pub struct DataPost {
    pub source: Region,
    pub target: Region,
    pub word: u32,
    pub signalled: bool,
}

// The short paths for plain data. Each sends and reads just what the calls of `Machine` would, or else changes nothing.
impl<M: Memory> Stream<M> {
    /// Takes all of `data` as one message, if that can be posted now and nothing has to go before it. If it has no
    /// more than `inline` bytes, the caller must send them inline from `data`.
    #[inline(always)]
    pub fn try_write_message(&mut self, data: &[u8], inline: usize) -> Option<DataPost> {
        let may_post = self.config.mode == Mode::Immediate && self.may_send && self.budget.has_room(2);
        if !(may_post && self.may_write())
            || self.receiver.owes_credit(true)
            || self.iomap.has_waiting_entries()
        {
            return None;
        }
        let regions @ [source, target] = self.sender.try_write_segment(data, inline)?;
        let word = Message::Data(source.len).to_word();
        let post =
            self.budget.post(Operation::WriteWithImmediate(word), regions, self.sender.progress(), None);
        Some(DataPost { source, target, word, signalled: post.signalled })
    }

    /// Takes all of `data`, if it merely joins the message that is queued and keeps that under `limit`.
    #[inline]
    pub fn try_append(&mut self, data: &[u8], limit: usize) -> bool {
        self.may_write() && self.sender.try_append(data, limit)
    }

    /// Takes in the immediate value of an arrival, if it is that of a data message on an established stream.
    #[inline]
    pub fn try_handle_data(&mut self, word: u32) -> bool {
        let is_ready =
            self.config.mode == Mode::Immediate && self.may_send && self.peer_hello.is_some() && !self.lost;
        let is_taken = is_ready
            && Message::data_len(word).is_some_and(|len| self.receiver.try_handle_data(len as usize));
        if is_taken {
            self.count_used_receive();
        }
        is_taken
    }

    /// Copies and consumes unread bytes, if there are some and all that `into` takes lies inside one buffer.
    #[inline]
    pub fn try_read(&mut self, into: &mut [u8]) -> Option<usize> {
        self.receiver.try_read(into)
    }

    /// Whether there may be something to post, given that all was posted before data arrived or was read.
    #[inline]
    pub fn has_posts_after_receiving(&self) -> bool {
        self.are_receives_due
            || self.receiver.owes_credit(false)
            || self.receiver.owes_buffer()
            || !self.sender.is_drained()
    }
}

// Direct data placement.
impl<M: Memory> Stream<M> {
    /// How many regions the peer lets us publish.
    pub fn iomap_slots(&self) -> usize {
        self.peer_hello.map_or(0, |hello| hello.iomap_size.into())
    }

    /// Writes an entry to the peer's iomap table, ahead of any data that is written later. Returns false without memory.
    pub fn publish(&mut self, slot: usize, window: Window) -> bool {
        slot < self.iomap_slots() && self.iomap.publish(&mut self.memory, slot, window)
    }

    /// Takes an entry back. The memory may go once [`Self::has_passed`] the fence that this returns.
    pub fn withdraw(&mut self, slot: usize) -> u64 {
        self.publish(slot, Window::default());
        if self.is_peer_extended() { self.iomap.fence() } else { 0 }
    }

    pub fn has_passed(&self, fence: u64) -> bool {
        self.iomap.has_passed(fence) || !self.peer.reads() || self.ending == Some(Message::Disconnect)
    }

    /// What is left of the peer's region from `offset` on.
    pub fn find_window(&self, offset: u64) -> Option<Region> {
        self.iomap.find(&self.control, self.config.endian, offset)
    }

    /// Queues a copy of as much of `data` as fits; 0 when the ring is full.
    pub fn place(&mut self, data: &[u8], target: Region) -> usize {
        if self.may_write() { self.sender.place(&mut self.memory, data, target) } else { 0 }
    }

    /// Queues a write from the program's registered memory, which must not change until the write is complete.
    /// Returns its number for [`Self::is_zero_copy_complete`].
    pub fn place_zero_copy(&mut self, source: Region, target: Region) -> Option<u64> {
        if !self.may_write() {
            return None;
        }
        self.sender.queue_placement(source, target, Kind::ZeroCopy);
        self.zero_copies_queued += 1;
        Some(self.zero_copies_queued)
    }

    pub fn is_zero_copy_complete(&self, number: u64) -> bool {
        self.zero_copies_completed >= number
    }
}

impl<M: Memory> Machine for Stream<M> {
    fn handle_established(&mut self) {
        self.may_send = true;
    }

    fn handle_arrival(&mut self, arrival: Arrival) {
        if self.peer_hello.is_none() {
            return self.early.push(arrival);
        }
        self.may_send = true;
        if self.violation.is_none()
            && let Err(violation) = self.receive(arrival)
        {
            self.fail(violation);
        }
        self.count_used_receive();
    }

    fn handle_sent(&mut self) {
        let Some((offset, awaited)) = self.budget.handle_sent() else { return };
        self.sender.handle_completed(offset);
        match awaited {
            Some(Awaited::Confirmation(mark)) => (self.confirmed, self.is_reading) = (mark, false),
            Some(Awaited::ZeroCopy) => self.zero_copies_completed += 1,
            Some(Awaited::Ending) | None => {}
        }
    }

    fn handle_loss(&mut self) {
        self.lost = true;
        self.handle_peer_gone(self.peer.lost());
    }

    #[inline]
    fn poll_receive(&mut self) -> Option<Region> {
        self.are_receives_due &= self.receives_owed > 0 && !self.lost;
        if !self.are_receives_due {
            return None;
        }
        self.receives_owed -= 1;
        self.receives_posted += 1;
        Some(match self.config.mode {
            Mode::Immediate => Region::default(),
            Mode::Message => self.control.local().slice(self.receive_word(self.receives_posted - 1), 4),
        })
    }

    fn poll_post(&mut self, with_data: bool) -> Option<Post> {
        let none = Default::default();
        if self.lost || self.is_reading {
            return None;
        }
        if let Some(message) = self.second_half.take() {
            return Some(self.message(message, none));
        }
        // In message mode a message takes two requests, and must never be left half posted.
        let peer =
            self.peer_hello.filter(|_| self.may_send && self.peer.reads() && self.budget.has_room(2))?;
        let is_open = self.ending != Some(Message::Disconnect);
        if is_open && let Some(post) = self.poll_credit(&peer, with_data && !self.sender.is_drained()) {
            return Some(post);
        }
        let peer_iomap = peer.table.slice(peer.table.len as usize * ENTRY_LEN, 0);
        if is_open && let Some(regions) = self.iomap.poll_entry(peer_iomap, peer.endian) {
            return Some(self.plain_write(regions, None));
        }
        if with_data && let Some(segment) = self.sender.poll_segment() {
            let regions = [segment.source, segment.target];
            return Some(match segment.kind {
                Kind::Data => self.message(Message::Data(segment.source.len), regions),
                Kind::Copied => self.plain_write(regions, None),
                Kind::ZeroCopy => self.plain_write(regions, Some(Awaited::ZeroCopy)),
            });
        }
        if self.sender.is_drained() {
            if let Some(mark) = self.to_confirm.take() {
                // On iWARP a write may complete as soon as TCP has it. Only a read proves that all before it has arrived.
                // Soft-iWARP mishandles an empty one.
                self.is_reading = self.config.mode == Mode::Message;
                let (operation, regions) = match self.is_reading {
                    true => (
                        Operation::Read,
                        [self.control.local().slice(self.staging + READ_WORD, 4), peer.table.slice(0, 4)],
                    ),
                    false => (Operation::Write, none),
                };
                let awaited = Awaited::Confirmation(mark);
                return Some(self.budget.post(operation, regions, self.sender.progress(), Some(awaited)));
            }
            if let Some(message) =
                self.iomap.poll_message().filter(|_| is_open).or_else(|| self.trailers.pop_front())
            {
                return Some(self.message(message, none));
            }
        }
        if std::mem::take(&mut self.timers.is_probe_due) {
            return Some(self.plain_write(none, Some(Awaited::Ending)));
        }
        None
    }

    #[inline]
    fn write(&mut self, data: &[u8]) -> usize {
        if self.may_write() { self.sender.write(&mut self.memory, data) } else { 0 }
    }

    fn peek(&self, skip: usize, into: &mut [u8]) -> usize {
        self.receiver.peek(skip, into)
    }

    fn consume(&mut self, len: usize) -> usize {
        self.receiver.consume(len)
    }

    fn shutdown(&mut self, reading_too: bool) {
        if reading_too && self.ending != Some(Message::Disconnect) {
            self.queue_trailer(Message::Disconnect);
        } else if self.ending.is_none() {
            self.queue_trailer(Message::Shutdown);
        }
    }

    /// A stock peer knows no reset, and sees an ordinary close.
    fn close(&mut self, now: Instant, abort: bool) {
        if (abort || self.unread() > 0) && self.is_peer_extended() && self.ending != Some(Message::Disconnect)
        {
            self.queue_trailer(Message::Reset);
        }
        self.shutdown(true);
        self.timers.linger.get_or_insert(now + LINGER);
    }

    fn timers(&mut self) -> &mut Timers {
        &mut self.timers
    }

    fn peer(&self) -> Peer {
        self.peer
    }

    fn violation(&self) -> Option<Violation> {
        self.violation
    }

    fn is_established(&self) -> bool {
        self.may_send
    }

    #[inline(always)]
    fn is_writable(&self) -> bool {
        self.sender.is_writable()
    }

    fn is_congested(&self) -> bool {
        self.budget.is_congested()
    }

    fn is_closed(&self) -> bool {
        self.timers.linger.is_some()
    }

    fn is_finished(&self) -> bool {
        let all_sent = || self.sender.is_drained() && self.trailers.is_empty() && self.budget.is_done();
        self.lost || (self.is_closed() && (all_sent() || !self.peer.reads()))
    }

    fn unposted(&self) -> usize {
        self.sender.unposted()
    }

    fn unread(&self) -> usize {
        self.receiver.unread()
    }

    fn window(&self) -> u64 {
        self.sender.window()
    }
}
