//! What a lane needs from shared memory or RDMA. No call blocks.

use std::os::fd::RawFd;
use std::sync::{Arc, Weak};
use std::time::Instant;

use super::traffic::Way;
use crate::proto::lane::{LaneStatus, SendWindow, View, WINDOW};
use crate::rdma::{Description, Take};
use crate::status::Reason;
use crate::sys::futex::Futex;
use crate::sys::shared::Probe;
use crate::sys::{self, Lock};

/// The lane, as its link sees it.
pub trait Observer: Send + Sync {
    /// Bytes have arrived. The caller may hold locks, so this only wakes those who wait.
    fn handle_data(&self);
    /// There is room, or something that [`Link::view`] or [`Rendezvous::poll`] would show. The caller may hold locks,
    /// so this only has the lane attended to later.
    fn handle_change(self: Arc<Self>);
    /// Acts on the link's news now. The caller holds no lock.
    fn catch_up(&self);
    /// Calls [`Link::release_large_buffers`], unless the lane is in use. The caller may hold another lane's lock.
    fn release_buffers(&self) -> bool;
}

pub fn tell_change(observer: &Weak<dyn Observer>) {
    if let Some(observer) = observer.upgrade() {
        observer.handle_change();
    }
}

/// The reads that the data plane has served.
#[derive(Clone, Copy, Default)]
pub struct Reads {
    pub has_any: bool,
    /// One of them got less than it asked for, and so has shown the program an empty socket.
    pub has_short: bool,
}

impl Reads {
    #[inline]
    pub fn add(&mut self, is_short: bool) {
        self.has_any = true;
        self.has_short |= is_short;
    }
}

/// The peer's host acknowledges nothing, over RDMA or TCP.
pub struct Silence {
    pub since: Instant,
    /// Bytes of this lane are among those that it has not acknowledged.
    pub has_lost_bytes: bool,
}

/// Carries statuses and bytes both ways, and keeps each byte until the peer has consumed it. Dropping it tells the peer.
pub trait Link: Send {
    /// Lets the data plane serve reads, and writes, on these descriptors. The next call must be [`Self::reclaim`].
    fn lend(&mut self, _descriptors: [Option<RawFd>; 2]) {}
    /// Takes both directions back from the data plane, which may mean waiting for a copy to end.
    fn reclaim(&mut self) -> Reads {
        Reads::default()
    }

    /// Sends what has been published, which may have been waiting for bytes to travel with. Each call of the lane's ends so.
    fn flush(&mut self) {}

    /// Whether the peer is this very process.
    fn is_within_process(&self) -> bool {
        false
    }
    /// Whether [`Self::view`] may have changed.
    fn has_news(&self) -> bool;
    fn view(&mut self) -> View;
    /// Why the link had no path at the last view.
    fn obstacle(&self) -> Option<Reason> {
        None
    }
    /// Whether the path of our round had failed at the last view. Until the round ends, ask for [`Self::silence`] now and then.
    fn is_cut(&self) -> bool {
        false
    }
    fn silence(&self) -> Option<Silence> {
        None
    }
    /// Whether the link was about to end at the last view, so that there must be no further round.
    fn is_ending(&self) -> bool {
        false
    }
    fn publish(&mut self, status: LaneStatus);
    /// The TCP connection has brought a FIN that the peer's status does not explain.
    fn handle_fin(&mut self) {
        self.lose();
    }
    /// Whether, at the last view, the peer's next word was about to explain what the TCP connection shows.
    fn awaits_explanation(&self) -> bool {
        false
    }
    /// The TCP connection shows that the peer has gone.
    fn lose(&mut self);
    /// Finds out now whether the peer's process has ended, where the link can tell without waiting.
    fn check_peer(&mut self) {}
    /// Asks to be told once there is more data, or room. Look again afterwards.
    fn want(&self, _way: Way) {}
    /// As [`Self::want`], but the peer wakes the calling thread directly, and the observer is not told.
    fn futex(&self, _way: Way) -> Option<Futex> {
        None
    }
    /// What to spin on for data or room, where there is such a thing.
    fn probe(&self, _way: Way) -> Option<Probe> {
        None
    }

    /// False if a write could not be taken until other connections have given memory back.
    fn has_buffer(&mut self) -> bool {
        true
    }
    /// Takes what it can, up to `limit`, of `data` after its first `skip` bytes.
    fn write(&mut self, data: &[&[u8]], skip: usize, limit: usize) -> usize;
    /// Has the kernel copy up to `limit` bytes from `offset` in a file. `None` if the link cannot do that now.
    fn write_file(&mut self, _file: RawFd, _offset: u64, _limit: usize) -> Option<sys::Result<usize>> {
        None
    }
    fn is_writable(&mut self) -> bool;
    /// The peer's cursor, which moves when it consumes.
    fn acknowledged(&mut self) -> u32;
    fn send_window(&mut self) -> SendWindow {
        SendWindow { acknowledged: self.acknowledged(), has_room: self.is_writable() }
    }
    /// Whether the peer is known to have bytes that it has not consumed. `None` until it has said, which this
    /// call asks it to.
    fn has_unconsumed(&mut self) -> Option<bool>;
    /// How many bytes that is, where the link can tell at no cost. Otherwise it is 0.
    fn unconsumed(&mut self) -> usize {
        0
    }
    /// The program has closed the socket, which nobody else holds, so at most a FIN will follow on TCP.
    fn handle_close(&mut self) {}
    /// The bytes that the peer had not consumed, as of the last view.
    fn recall(&mut self) -> Vec<u8>;
    /// Lets up to `limit` bytes be unconsumed, for as long as the reader is behind. Returns how many may be.
    fn grow(&mut self, _limit: usize) -> usize {
        WINDOW
    }
    /// Gives back the buffers that bulk data took. False if any is still in use.
    fn release_large_buffers(&mut self) -> bool {
        true
    }
    /// The same, for all its buffers.
    fn trim(&mut self) -> bool {
        true
    }

    fn unread(&mut self) -> usize;
    /// Fills what it can of `into` after its first `skip` bytes.
    fn read(&mut self, into: &mut [&mut [u8]], skip: usize, take: Take) -> usize;
    /// Discards all that the peer had written, as of the last view.
    fn skip(&mut self);

    /// `None` where the link has no RDMA connection.
    fn description(&self) -> Option<Description> {
        None
    }
}

/// The attempt to get a link to the other end. Dropping it gives up.
pub trait Rendezvous: Send {
    /// `fd` is the connection's socket.
    fn poll(&mut self, fd: RawFd) -> Option<Result<Box<dyn Link>, Reason>>;
    /// The challenge that stands between this attempt and its link, if there is one.
    fn trial(&mut self) -> Option<&mut dyn Trial> {
        None
    }
    /// Goes beyond the link groups that exist, if the attempt has kept to those so far. `fd` is the connection's socket.
    fn search_until(&mut self, fd: RawFd, deadline: Instant) -> Result<(), Reason>;
    /// When to poll, if the observer has not been told of a change before then.
    fn deadline(&self) -> Option<Instant>;
}

/// A challenge, as the end that writes sees it. [`Rendezvous::poll`] takes the answers.
pub trait Trial {
    /// Whether a write that follows `written` bytes should have a question.
    fn may_toss(&mut self, written: u64) -> bool;
    /// The kernel has sent all of the `written` bytes, and the program's write waits for the answer.
    fn ask(&mut self, written: u64);
    fn awaits_answer(&self) -> bool;
    fn give_up_question(&mut self);
}

/// Where the progress thread leaves the result of a rendezvous.
pub struct RendezvousResult<T> {
    pub observer: Weak<dyn Observer>,
    outcome: Lock<Option<Result<T, Reason>>>,
}

impl<T> RendezvousResult<T> {
    pub fn new(observer: Weak<dyn Observer>) -> Arc<Self> {
        Arc::new(Self { observer, outcome: Lock::new(None) })
    }

    pub fn put(&self, outcome: Result<T, Reason>) {
        *self.outcome.lock() = Some(outcome);
        tell_change(&self.observer);
    }

    pub fn take(&self) -> Option<Result<T, Reason>> {
        self.outcome.lock().take()
    }
}
