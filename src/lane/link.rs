//! What a lane needs from shared memory or RDMA. No call blocks.

use std::os::fd::RawFd;
use std::sync::{Arc, Weak};

use crate::proto::lane::{LaneStatus, SendWindow, View, WINDOW};
use crate::rdma::{Description, Take};
use crate::status::Reason;
use crate::sys::Lock;
use crate::sys::shared::Probe;

/// The lane, as its link sees it.
pub trait Observer: Send + Sync {
    /// Bytes have arrived. The caller may hold locks, so this only wakes those who wait.
    fn handle_data(&self);
    /// There is room, or something that [`Link::view`] or [`Rendezvous::poll`] would show. The caller may hold locks,
    /// so this only has the lane attended to later.
    fn handle_change(self: Arc<Self>);
    /// Acts on the link's news now. The caller holds no lock.
    fn catch_up(&self);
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

/// Carries statuses and bytes both ways, and keeps each byte until the peer has consumed it. Dropping it tells the peer.
pub trait Link: Send {
    /// Lets the data plane serve reads, and writes, on these descriptors. The next call must be [`Self::reclaim`].
    fn lend(&mut self, _descriptors: [Option<RawFd>; 2]) {}
    /// Takes both directions back from the data plane, which may mean waiting for a copy to end.
    fn reclaim(&mut self) -> Reads {
        Reads::default()
    }

    /// Whether the peer is this very process.
    fn is_within_process(&self) -> bool {
        false
    }
    /// Whether [`Self::view`] may have changed.
    fn has_news(&self) -> bool;
    fn view(&mut self) -> View;
    /// The link has failed and is being set up again. Until then, call [`Self::view`] now and then.
    fn is_down(&self) -> bool;
    /// The link fails so often that TCP would do better.
    fn is_unreliable(&self) -> bool;
    fn publish(&mut self, status: LaneStatus);
    /// The TCP connection shows that the peer has gone.
    fn lose(&mut self);
    /// Finds out now whether the peer's process has ended, where the link can tell without waiting.
    fn check_peer(&mut self) {}
    /// Asks to be told once there is more data, or room. Look again afterwards.
    fn want(&self, data: bool, room: bool);
    /// Asks that arrivals be told to the observer in order with those of other lanes.
    fn want_order(&self) {}
    /// What to spin on for data, or else for room, where there is such a thing.
    fn probe(&self, _for_data: bool) -> Option<Probe> {
        None
    }

    /// Takes what it can, up to `limit`, of `data` after its first `skip` bytes.
    fn write(&mut self, data: &[&[u8]], skip: usize, limit: usize) -> usize;
    fn is_writable(&mut self) -> bool;
    /// The peer's cursor, which moves when it consumes.
    fn acknowledged(&mut self) -> u32;
    fn send_window(&mut self) -> SendWindow {
        SendWindow { acknowledged: self.acknowledged(), has_room: self.is_writable() }
    }
    /// Whether the peer is known to have bytes that it has not consumed. `None` until it has said, which this
    /// call asks it to.
    fn has_unconsumed(&mut self) -> Option<bool>;
    /// The bytes that the peer had not consumed, as of the last view.
    fn recall(&mut self) -> Vec<u8>;
    /// Lets up to `limit` bytes be unconsumed, for as long as the reader is behind. Returns how many may be.
    fn grow(&mut self, _limit: usize) -> usize {
        WINDOW
    }
    /// Gives back the memory that growing took. False if that is still in use.
    fn trim(&mut self) -> bool {
        true
    }

    fn unread(&mut self) -> usize;
    /// Fills what it can of `into` after its first `skip` bytes.
    fn read(&mut self, into: &mut [&mut [u8]], skip: usize, take: Take) -> usize;
    /// Discards all that the peer had written, as of the last view.
    fn skip(&mut self);

    /// `None` where the link is not an RDMA connection.
    fn description(&self) -> Option<&Description>;
}

/// The search for the other end, on the progress thread. Dropping it gives up.
pub trait Rendezvous: Send {
    fn poll(&mut self) -> Option<Result<Box<dyn Link>, Reason>>;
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
