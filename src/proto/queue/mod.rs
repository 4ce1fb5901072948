//! What the stream protocols have in common: registered memory, work requests and their completions.

mod budget;
#[cfg(test)]
pub mod fabric;
mod memory;
mod ring;
#[cfg(test)]
pub mod schedules;

use std::time::{Duration, Instant};

pub use budget::Budget;
pub use memory::{Access, Block, Memory, Region};
pub use ring::Ring;

/// How long a closed stream waits for the peer's device to take its last messages.
pub const LINGER: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Write,
    WriteWithImmediate(u32),
    /// An inline send of these bytes. The regions are unused.
    SendWord([u8; 4]),
    Send,
    /// An RDMA read, from the target into the source.
    Read,
}

/// A work request for the send queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Post {
    pub operation: Operation,
    pub source: Region,
    pub target: Region,
    /// Its completion must be passed to [`Machine::handle_sent`].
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

impl Peer {
    pub fn reads(self) -> bool {
        matches!(self, Self::Open | Self::Shut)
    }

    /// The peer's state once it has thrown data away.
    pub fn reset(self) -> Self {
        Self::Reset { complete: self != Self::Open }
    }

    /// The peer's state once the queue pair has failed or been disconnected.
    pub fn lost(self) -> Self {
        if self == Self::Open { self.reset() } else { Self::Closed }
    }
}

/// A way in which the peer broke the protocol. Each one ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Violation {
    /// It used an opcode that no version defines, the wrong kind of work request, or a wrong length.
    BadMessage,
    /// It sent a message for which it had no credit.
    CreditOverrun,
    /// It claimed more bytes than the advertised buffer holds.
    BufferOverrun,
    /// It advertised more buffers than we take, or one that wraps the address space.
    BadAdvertisement,
    /// It skipped a message, or acknowledged one that was never sent.
    BadSequence,
}

/// A stream's two timers.
#[derive(Default)]
pub struct Timers {
    keepalive: Option<(Duration, Instant)>,
    /// A keep-alive probe should be sent. That is an RDMA write of no bytes, which the peer's program never sees, but its
    /// device must acknowledge.
    pub is_probe_due: bool,
    /// Set by `close`: when to give up on the last messages.
    pub linger: Option<Instant>,
}

impl Timers {
    pub fn set_keepalive(&mut self, now: Instant, interval: Option<Duration>) {
        self.keepalive = interval.map(|interval| (interval, now + interval));
    }

    /// Runs the timers that are due. Returns true once a closed stream has lingered long enough.
    pub fn handle_timeout(&mut self, now: Instant) -> bool {
        if let Some((interval, next)) = &mut self.keepalive
            && *next <= now
        {
            *next = now + *interval;
            self.is_probe_due = true;
        }
        self.linger.is_some_and(|end| end <= now)
    }

    pub fn next(&self) -> Option<Instant> {
        self.linger.or(self.keepalive.map(|(_, next)| next))
    }
}

/// One end of a byte stream on a queue pair. Its owner feeds it completions (`handle_*`) and carries out the
/// work requests that it hands back (`poll_*`).
pub trait Machine {
    /// The peer's queue pair is ready. Any arrival proves the same.
    fn handle_established(&mut self);
    fn handle_arrival(&mut self, arrival: Arrival);
    /// A signalled request has completed.
    fn handle_sent(&mut self);
    /// The queue pair has failed or been disconnected. Pass on every earlier arrival first.
    fn handle_loss(&mut self);
    /// The next work request. Without `with_data`, queued data stays where later writes can join it.
    fn poll_post(&mut self, with_data: bool) -> Option<Post>;
    /// The buffer of the next receive to post. Post them all between calling [`Self::poll_post`] and posting
    /// what it gave, since the credits in that count on them.
    fn poll_receive(&mut self) -> Option<Region>;

    /// Queues up to one message's worth of `data`; 0 when the stream cannot take any now.
    fn write(&mut self, data: &[u8]) -> usize;
    /// Copies unread bytes from `skip` onwards, consuming nothing.
    fn peek(&self, skip: usize, into: &mut [u8]) -> usize;
    fn consume(&mut self, len: usize) -> usize;
    /// Ends our stream after the data already written. With `reading_too`, nothing more will be read.
    fn shutdown(&mut self, reading_too: bool);
    /// The program is done with the stream. With `abort`, or unread data, the peer sees a reset.
    fn close(&mut self, now: Instant, abort: bool);

    fn timers(&mut self) -> &mut Timers;
    fn peer(&self) -> Peer;
    fn violation(&self) -> Option<Violation>;
    fn is_established(&self) -> bool;
    fn is_writable(&self) -> bool;
    /// Whether so many requests are in flight that small writes may as well be merged.
    fn is_congested(&self) -> bool;
    /// Whether the program has closed the stream.
    fn is_closed(&self) -> bool;
    /// Whether the queue pair is of no more use. Unread data stays readable without it.
    fn is_finished(&self) -> bool;
    /// The bytes that have been written, and not yet given out as work requests.
    fn unposted(&self) -> usize;
    fn unread(&self) -> usize;
    /// Bytes for which the peer has room.
    fn window(&self) -> u64;

    fn handle_timeout(&mut self, now: Instant) {
        if self.timers().handle_timeout(now) {
            self.handle_loss();
        }
    }

    fn poll_timeout(&mut self) -> Option<Instant> {
        if self.is_finished() { None } else { self.timers().next() }
    }
}
