//! One end of an SDP connection.
//!
//! An *advert* is a SrcAvail message, which names a buffer for the peer to fetch by RDMA read.
//!
//! As in rsocket's protocol, a write is accepted only when there is a credit for it, so what is queued waits for
//! the local device alone. The one exception is an advert that the peer is slow to answer; see [`Stream::commit_advert`].

use std::collections::VecDeque;
use std::time::Instant;

use zerocopy::{FromBytes, IntoBytes};

use super::credits::{self, Credits, FOR_CONTROL, FOR_DATA};
use super::receives::{GROWN_PAYLOAD, Receives};
use super::transfer::{Fetch, MAX_ADVERT, SourceAdvert};
use super::unread::{Mark, Unread};
use super::wire::{Advert, Caller, HEADER_LEN, Header, Hello, OOB_PENDING, OOB_PRESENT, id};
use crate::proto::queue::{
    Access, Arrival, Block, Budget, LINGER, Machine, Memory, Operation, Peer, Post, Region, Ring, Timers,
    Violation,
};

const MAX_PAYLOAD: usize = 64 << 10;
/// Larger buffers are asked for once this much has not fitted the peer's.
const BULK: usize = 32 << 10;
/// Messages without data are sent from the slots of the control block, in turn. There are more slots than the send queue
/// has places.
const CONTROL_SLOTS: usize = 128;
const CONTROL_SLOT: usize = 32;

#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// Work requests that may be in flight; from 2 to 128.
    pub send_depth: u16,
    /// Size to which the send ring may grow: a power of two.
    pub send_buffer: usize,
    /// Bound on bytes that are unread or promised to the peer.
    pub receive_buffer: usize,
    /// On iWARP the buffer of a read would have to be open to the peer, so all of its adverts are declined.
    pub is_iwarp: bool,
    /// `None` on the side that accepts.
    pub caller: Option<Caller>,
}

/// A message in the ring, whose header is filled in when it is posted.
struct Queued {
    id: u8,
    flags: u8,
    region: Region,
    ring_end: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Awaited {
    Read,
    Ending,
}

/// The progress of a message that is sent at most once.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Sent {
    No,
    Due,
    Yes,
}

pub struct Stream<M: Memory> {
    config: Config,
    hello: Hello,
    ring: Ring<M::Block>,
    control: M::Block,
    receives: Receives<M::Block>,
    unread: Unread<M::Block>,
    fetch: Fetch<M::Block>,
    memory: M,
    credits: Credits,
    budget: Budget<Awaited>,
    timers: Timers,

    queue: VecDeque<Queued>,
    unposted: usize,
    ring_posted: u64,
    /// The number of our last message with data.
    last_data: u32,
    /// The most data that one of the peer's buffers takes, or 0 before its hello.
    payload: usize,
    /// The bytes sent so far from writes that were larger than `payload`.
    overflow: usize,
    resize_request: Sent,
    owes_resize_answer: bool,
    advert: Option<SourceAdvert>,
    /// The copy of the data that our adverts name. Its key stays valid as long as the stream, however late the peer reads.
    advert_copy: Option<M::Block>,
    /// How much the peer took of the last advert, until the writer has been told.
    advert_result: Option<usize>,

    /// Arrivals that overtook the peer's hello. No receive is reposted meanwhile, which bounds them.
    early: Vec<Arrival>,
    may_send: bool,
    peer: Peer,
    lost: bool,
    violation: Option<Violation>,
    disconnect: Sent,
    abort: Sent,
    reads_no_more: bool,
    /// Whether SO_OOBINLINE is set.
    pub is_urgent_inline: bool,
    /// How many urgent messages have arrived.
    pub urgent_count: u32,
}

impl<M: Memory> Stream<M> {
    /// `None` when the first buffers cannot be had.
    pub fn new(mut memory: M, config: Config) -> Option<Self> {
        let receives = Receives::new(&mut memory, config.receive_buffer)?;
        Some(Self {
            config,
            hello: Hello {
                credits: receives.posted() as u16,
                receive_size: receives.size()? as u32,
                caller: config.caller,
            },
            ring: Ring::new(&mut memory, config.send_buffer)?,
            control: memory.allocate(CONTROL_SLOTS * CONTROL_SLOT, Access::Local)?,
            credits: Credits::new(receives.posted()),
            receives,
            unread: Unread::new(),
            fetch: Fetch::new(),
            memory,
            budget: Budget::new(config.send_depth, config.is_iwarp),
            timers: Timers::default(),
            queue: VecDeque::with_capacity(4),
            unposted: 0,
            ring_posted: 0,
            last_data: 0,
            payload: 0,
            overflow: 0,
            resize_request: Sent::No,
            owes_resize_answer: false,
            advert: None,
            advert_copy: None,
            advert_result: None,
            early: Vec::new(),
            may_send: false,
            peer: Peer::Open,
            lost: false,
            violation: None,
            disconnect: Sent::No,
            abort: Sent::No,
            reads_no_more: false,
            is_urgent_inline: false,
            urgent_count: 0,
        })
    }

    /// Our private data.
    pub fn hello(&self) -> Hello {
        self.hello
    }

    pub fn handle_hello(&mut self, hello: Hello) {
        self.credits.ours = hello.credits.into();
        self.payload = (hello.receive_size as usize - HEADER_LEN).min(MAX_PAYLOAD);
        for arrival in std::mem::take(&mut self.early) {
            self.handle_arrival(arrival);
        }
    }

    fn receive(&mut self, arrival: Arrival) -> Result<(), Violation> {
        let mut message = std::mem::take(&mut self.unread.scratch);
        let is_taken =
            matches!(arrival, Arrival::Send { len } if self.receives.take(len as usize, &mut message));
        let (header, body) = Header::read_from_prefix(&message).map_err(|_| Violation::BadMessage)?;
        let has_data = header.id == id::SRC_AVAIL || (header.id == id::DATA && !body.is_empty());
        let is_out_of_turn =
            (has_data || header.id == id::DISCONN) && (self.peer != Peer::Open || self.fetch.is_open());
        if !is_taken || header.len.get() as usize != message.len() || is_out_of_turn {
            return Err(Violation::BadMessage);
        }
        self.credits.handle_header(
            &header,
            if has_data { FOR_DATA } else { 1 },
            header.id == id::DATA && !has_data,
        )?;
        if has_data {
            return self.receive_data(&header, message);
        }
        let number = || {
            body.first_chunk().map(|bytes| u32::from_be_bytes(*bytes) as usize).ok_or(Violation::BadMessage)
        };
        match (header.id, &mut self.advert) {
            (id::DISCONN, _) => self.peer = Peer::Shut,
            (id::ABORT_CONN, _) => self.handle_peer_gone(self.peer.reset()),
            (id::SEND_SM, Some(advert)) => advert.handle_reply(&header, None)?,
            (id::RDMA_RD_COMPL, Some(advert)) => advert.handle_reply(&header, Some(number()?))?,
            (id::SRC_AVAIL_CANCEL, _) => self.fetch.is_declined = true,
            (id::CH_RCV_BUF, _) => {
                self.receives.grow(&mut self.memory, number()?);
                self.owes_resize_answer = true;
            }
            (id::CH_RCV_BUF_ACK, _) => self.payload = number()?.clamp(self.payload, MAX_PAYLOAD),
            _ => {}
        }
        self.end_answered_advert();
        self.unread.scratch = message;
        Ok(())
    }

    fn receive_data(&mut self, header: &Header, message: Vec<u8>) -> Result<(), Violation> {
        let mut start = HEADER_LEN;
        if header.id == id::SRC_AVAIL {
            let (advert, inline) =
                Advert::read_from_prefix(&message[start..]).map_err(|_| Violation::BadMessage)?;
            let whole = Region { addr: advert.addr.get(), key: advert.key.get(), len: advert.len.get() };
            if whole.wraps() || !(1..=whole.len as usize).contains(&inline.len()) {
                return Err(Violation::BadAdvertisement);
            }
            self.fetch
                .open(whole.slice(inline.len(), whole.len as usize - inline.len()), self.config.is_iwarp);
            start += size_of::<Advert>();
        }
        let urgent = message.last().copied().filter(|_| header.flags & OOB_PRESENT != 0);
        // As in TCP, an older urgent byte becomes plain data, unless the reader stands at it.
        if urgent.is_some() {
            self.unread.consume(self.hidden());
        }
        self.unread.push_copy(message, start);
        if urgent.is_some() {
            self.unread.mark = Some(Mark { ahead: self.unread.len - 1, byte: urgent });
            self.urgent_count = self.urgent_count.wrapping_add(1);
        }
        if self.reads_no_more {
            self.abort = self.abort.max(Sent::Due);
        }
        Ok(())
    }

    fn handle_peer_gone(&mut self, how: Peer) {
        if self.peer.reads() {
            self.peer = how;
        }
        self.unposted = 0;
        self.disconnect = Sent::Yes;
        self.abort = Sent::Yes;
        self.queue.clear();
        if let Some(advert) = self.advert.take().filter(|advert| !advert.is_committed) {
            self.advert_result = Some(advert.taken);
        }
    }

    fn spare_credits(&self) -> u32 {
        self.credits.ours.saturating_sub(self.queue.len() as u32)
    }

    fn may_write(&self) -> bool {
        self.disconnect == Sent::No && self.abort == Sent::No && self.advert.is_none()
    }

    /// Starts a message with as much of `body` as fits, if that is `least` or more. Returns how much.
    fn enqueue(&mut self, id: u8, flags: u8, body: &[u8], least: usize) -> usize {
        let before_wrap = self.ring.size() - self.ring.position();
        if self.spare_credits() < FOR_DATA {
            return 0;
        } else if before_wrap < HEADER_LEN + least && before_wrap <= self.ring.free() {
            self.ring.written += before_wrap as u64;
        }
        let room = self.ring.make_room(&mut self.memory, HEADER_LEN + body.len().min(self.payload));
        let Some(len) = room.checked_sub(HEADER_LEN).filter(|len| *len >= least) else { return 0 };
        let mut region = self.ring.put(&[0; HEADER_LEN]);
        region.len += self.ring.put(&body[..len]).len;
        self.queue.push_back(Queued { id, flags, region, ring_end: self.ring.written });
        self.unposted += len;
        len
    }

    fn queue_data(&mut self, data: &[u8]) -> usize {
        if data.len() > self.payload && self.payload < GROWN_PAYLOAD {
            self.overflow += self.payload;
            self.resize_request =
                self.resize_request.max(if self.overflow >= BULK { Sent::Due } else { Sent::No });
        }
        if let Some(last) = self.queue.back_mut().filter(|last| (last.id, last.flags) == (id::DATA, 0)) {
            let room = self.payload + HEADER_LEN - last.region.len as usize;
            let len = self.ring.make_room(&mut self.memory, data.len().min(room));
            if len > 0 && self.ring.position() > 0 && last.ring_end == self.ring.written {
                last.region.len += self.ring.put(&data[..len]).len;
                last.ring_end = self.ring.written;
                self.unposted += len;
                return len;
            }
        }
        self.enqueue(id::DATA, 0, data, 1)
    }

    /// The stream takes writes again as soon as the peer has answered, even if the writer never asks for the result.
    fn end_answered_advert(&mut self) {
        if let Some(advert) = self.advert.take_if(|advert| advert.is_over && !advert.is_committed) {
            self.advert_result = Some(advert.taken);
        }
        self.advert.take_if(|advert| advert.is_over && advert.left == 0);
    }

    /// Sends what the peer has declined of a committed advert, as far as the credits allow.
    fn send_declined(&mut self) {
        let Some(mut advert) = self.advert.take_if(|advert| advert.is_over) else { return };
        let mut chunk = vec![0; 4096];
        while let Some(block) = self.advert_copy.as_ref().filter(|_| advert.left > 0) {
            chunk.truncate(advert.left);
            block.read(advert.taken, &mut chunk);
            let len = self.queue_data(&chunk);
            if len == 0 {
                break;
            }
            advert.taken += len;
            advert.left -= len;
        }
        self.advert = Some(advert).filter(|advert| advert.left > 0);
    }

    fn post(&mut self, operation: Operation, regions: [Region; 2], awaited: Option<Awaited>) -> Post {
        self.budget.post(operation, regions, (self.ring_posted, self.ring.size()), awaited)
    }

    fn post_queued(&mut self, Queued { id, flags, region, ring_end }: Queued) -> Post {
        let header = self.credits.stamp(id, flags, region.len, self.receives.posted());
        self.ring.amend(region, header.as_bytes());
        self.ring_posted = ring_end;
        self.last_data = self.credits.sent;
        self.unposted -= region.len as usize - HEADER_LEN;
        if let (Some(advert), id::SRC_AVAIL) = (&mut self.advert, id) {
            advert.sequence = Some(self.credits.sent);
        }
        self.post(Operation::Send, [region, Region::default()], None)
    }

    fn post_control(&mut self, (id, number): (u8, Option<u32>)) -> Post {
        let len = HEADER_LEN + number.map_or(0, |number| size_of_val(&number));
        let header = self.credits.stamp(id, 0, len as u32, self.receives.posted());
        let at = self.credits.sent as usize % CONTROL_SLOTS * CONTROL_SLOT;
        self.control.write(at, header.as_bytes());
        self.control.write(at + HEADER_LEN, &number.unwrap_or(0).to_be_bytes());
        let awaited =
            (matches!(id, id::DISCONN | id::ABORT_CONN) || self.is_closed()).then_some(Awaited::Ending);
        self.post(Operation::Send, [self.control.local().slice(at, len), Region::default()], awaited)
    }

    fn may_disconnect(&self) -> bool {
        self.disconnect == Sent::Due && self.advert.is_none()
    }

    fn next_control(&mut self) -> Option<(u8, Option<u32>)> {
        if self.may_disconnect() {
            self.disconnect = Sent::Yes;
            Some((id::DISCONN, None))
        } else if let Some(size) =
            self.receives.size().filter(|_| self.owes_resize_answer && self.credits.ours > FOR_CONTROL)
        {
            self.owes_resize_answer = false;
            Some((id::CH_RCV_BUF_ACK, Some((size - HEADER_LEN) as u32)))
        } else if self.resize_request == Sent::Due && self.credits.ours > FOR_CONTROL {
            self.resize_request = Sent::Yes;
            Some((id::CH_RCV_BUF, Some(GROWN_PAYLOAD as u32)))
        } else {
            self.fetch.poll_reply()
        }
    }

    /// Whether a closed stream must still acknowledge messages. Without that, the peer could not tell at our disconnect
    /// that all its data was read.
    fn owes_final_ack(&self) -> bool {
        self.is_closed() && self.disconnect == Sent::Yes && self.credits.owes_ack
    }

    /// Sends one byte as urgent data. False if there is no room now.
    pub fn write_urgent(&mut self, byte: u8) -> bool {
        self.may_write() && self.enqueue(id::DATA, OOB_PRESENT | OOB_PENDING, &[byte], 1) == 1
    }

    pub fn mark(&self) -> Option<Mark> {
        self.unread.mark
    }

    pub fn forget_urgent_byte(&mut self) {
        if let Some(mark) = &mut self.unread.mark {
            mark.byte = None;
        }
    }

    /// Returns 1 if the next byte is an urgent one that ordinary reads pass over, and otherwise 0.
    pub fn hidden(&self) -> usize {
        usize::from(!self.is_urgent_inline && self.unread.mark.is_some_and(|mark| mark.ahead == 0))
    }

    /// Copies the start of `data`, and advertises the copy for the peer to read. Returns its length, or 0 if the
    /// stream cannot advertise now.
    ///
    /// The program's own buffer cannot be advertised. An advert's key must work until the peer has answered, which a stopped
    /// peer or a lossy path can delay without limit, and the send must be able to return before then.
    pub fn advertise(&mut self, data: &[u8]) -> usize {
        if data.is_empty() || !self.may_write() || !self.is_writable() || self.advert_result.is_some() {
            return 0;
        }
        if self.advert_copy.is_none() {
            self.advert_copy = self.memory.allocate_extra(MAX_ADVERT, Access::RemoteRead);
        }
        let Some(block) = &mut self.advert_copy else { return 0 };
        let (len, Region { addr, key, .. }) = (data.len().min(MAX_ADVERT), block.remote());
        block.write(0, &data[..len]);
        let advert = Advert { len: (len as u32).into(), key: key.into(), addr: addr.into() };
        let mut body = [data[0]; size_of::<Advert>() + 1];
        body[..size_of::<Advert>()].copy_from_slice(advert.as_bytes());
        if self.enqueue(id::SRC_AVAIL, 0, &body, body.len()) == 0 {
            return 0;
        }
        self.advert = Some(SourceAdvert::new(len));
        len
    }

    /// How much of the advert is in the stream, once the peer has answered it.
    pub fn poll_advert(&mut self) -> Option<usize> {
        self.advert_result.take()
    }

    /// Stops waiting for the peer's answer, and returns how much of the advert counts as written. Without an answer that
    /// is all of it: the peer reads it later, or declines it and is sent it as data.
    pub fn commit_advert(&mut self) -> usize {
        self.poll_advert().unwrap_or_else(|| {
            let Some(advert) = self.advert.as_mut().filter(|advert| !advert.is_committed) else { return 0 };
            advert.is_committed = true;
            advert.taken + advert.left
        })
    }
}

impl<M: Memory> Machine for Stream<M> {
    fn handle_established(&mut self) {
        self.may_send = true;
    }

    fn handle_arrival(&mut self, arrival: Arrival) {
        if self.payload == 0 {
            return self.early.push(arrival);
        }
        self.may_send = true;
        if self.peer.reads()
            && let Err(violation) = self.receive(arrival)
        {
            self.violation = Some(violation);
            self.lost = true;
            self.handle_peer_gone(self.peer.reset());
        }
    }

    fn handle_sent(&mut self) {
        let Some((offset, awaited)) = self.budget.handle_sent() else { return };
        self.ring.handle_completed(offset);
        if awaited == Some(Awaited::Read) {
            self.fetch.handle_read(&mut self.unread);
        }
    }

    /// Data that a closing peer never acknowledged has reached a closed socket, which in TCP causes a reset.
    fn handle_loss(&mut self) {
        let has_bounced = self.unposted > 0
            || self.advert.is_some()
            || credits::is_after(self.last_data, self.credits.acknowledged);
        self.lost = true;
        self.handle_peer_gone(if has_bounced { self.peer.reset() } else { self.peer.lost() });
    }

    fn poll_post(&mut self, with_data: bool) -> Option<Post> {
        if !self.may_send || !self.peer.reads() || !self.budget.has_room(1) || self.abort == Sent::Yes {
            return None;
        }
        self.receives.replenish(self.unread.len);
        self.send_declined();
        if !self.queue.is_empty() {
            return self.queue.pop_front_if(|_| with_data).map(|queued| self.post_queued(queued));
        }
        if self.abort == Sent::Due && self.credits.ours > 0 {
            self.abort = Sent::Yes;
            return Some(self.post_control((id::ABORT_CONN, None)));
        }
        if let Some(regions) =
            self.fetch.poll_read(&mut self.memory, &mut self.unread, |bytes| self.receives.has_room(bytes))
        {
            return Some(self.post(Operation::Read, regions, Some(Awaited::Read)));
        }
        if self.credits.ours >= FOR_CONTROL
            && let Some(control) = self.next_control()
        {
            return Some(self.post_control(control));
        }
        let is_stuck = self.may_disconnect() || self.fetch.owes_reply();
        if self.credits.poll_update(self.receives.posted(), is_stuck)
            || (self.owes_final_ack() && self.credits.ours > 0)
        {
            return Some(self.post_control((id::DATA, None)));
        }
        if std::mem::take(&mut self.timers.is_probe_due) {
            return Some(self.post(Operation::Write, Default::default(), Some(Awaited::Ending)));
        }
        None
    }

    fn poll_receive(&mut self) -> Option<Region> {
        if self.lost { None } else { self.receives.poll() }
    }

    fn write(&mut self, data: &[u8]) -> usize {
        if self.may_write() { self.queue_data(data) } else { 0 }
    }

    fn peek(&self, skip: usize, into: &mut [u8]) -> usize {
        self.unread.peek(skip, into)
    }

    fn consume(&mut self, len: usize) -> usize {
        self.unread.consume(len)
    }

    fn shutdown(&mut self, reading_too: bool) {
        self.disconnect = self.disconnect.max(Sent::Due);
        self.reads_no_more |= reading_too;
    }

    fn close(&mut self, now: Instant, abort: bool) {
        self.shutdown(true);
        if abort || self.unread.len > 0 || self.fetch.is_open() {
            self.abort = self.abort.max(Sent::Due);
        }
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

    fn is_writable(&self) -> bool {
        self.advert.is_none() && self.spare_credits() >= FOR_DATA && self.ring.free() >= self.ring.size() / 4
    }

    fn is_congested(&self) -> bool {
        self.budget.is_congested()
    }

    fn is_closed(&self) -> bool {
        self.timers.linger.is_some()
    }

    fn is_finished(&self) -> bool {
        let has_said_all = self.abort == Sent::Yes
            || (self.abort == Sent::No && self.disconnect == Sent::Yes && !self.owes_final_ack());
        self.lost || (self.is_closed() && (!self.peer.reads() || (has_said_all && self.budget.is_done())))
    }

    fn unposted(&self) -> usize {
        self.unposted
    }

    fn unread(&self) -> usize {
        self.unread.len
    }

    fn window(&self) -> u64 {
        u64::from(self.spare_credits().saturating_sub(FOR_CONTROL)) * self.payload as u64
    }
}
