//! The counts of an anchored socket. They start with the connection, since a lane must know what went before it.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};

use crate::fd::fork_owner::ForkOwner;
use crate::runtime::shared_clock::{self, SharedClock};
use crate::runtime::spin_budget;
use crate::status::Hindrance;
use crate::status::connection_table::StatusRow;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    In,
    Out,
}

/// Each array is indexed by [`Way`].
#[derive(Default)]
pub struct Traffic {
    /// Bytes that hooked calls have moved through the kernel's socket.
    moved: [AtomicU64; 2],
    /// Threads that are in a kernel call on the socket, where a lane could not wake them.
    kernel_calls: [AtomicU32; 2],
    /// No thread can be in the kernel's `epoll_wait` for the socket.
    pub are_sets_clear: AtomicBool,
    /// A child that the program has spawned may hold the socket, so no round may start.
    pub is_lent: AtomicBool,
    /// The socket has this from the first fork on.
    pub fork_owner: OnceLock<ForkOwner>,
    pub status_row: StatusRow,
    /// Bytes that were written to the lane, and then again to TCP.
    pub resent: AtomicU64,
    /// The bytes that had been received and sent in all, when the kernel's counts last became unreliable. The kernel
    /// does not count what is resent to a dead peer, and starts again when the socket is reset or refilled.
    pub least_totals: [AtomicU64; 2],
    /// Bytes sent that the kernel forgot when the socket was refilled.
    pub forgotten: AtomicU64,
    /// When bytes last took the lane, in the milliseconds of the coarse clock; or 0.
    last_on_lane: [AtomicU64; 2],
    /// The calls that have moved them.
    calls_on_lane: [AtomicU64; 2],
    /// The stream offset up to which a read has copied from the lane in vain, because the sender froze it meanwhile.
    copied_in_vain: AtomicU64,
    /// O_NONBLOCK, as the kernel last said.
    pub is_nonblocking: AtomicBool,
    /// The socket has been connected anew to take the lane's last bytes, so the kernel no longer has its addresses.
    pub is_refilled: AtomicBool,
}

impl Traffic {
    #[inline]
    pub fn moved(&self, way: Way) -> u64 {
        self.moved[way as usize].load(SeqCst)
    }

    pub fn count(&self, way: Way, bytes: usize) {
        self.moved[way as usize].fetch_add(bytes as u64, SeqCst);
    }

    /// The bytes that the program has read from the lane, or written to it.
    pub(super) fn on_lane(&self, way: Way) -> u64 {
        self.status_row.fast()[way as usize]
    }

    fn read(&self) -> u64 {
        self.moved(Way::In) + self.on_lane(Way::In)
    }

    /// A read has copied the next `len` bytes into the program's buffer, but must take them from TCP after all.
    #[cold]
    pub(super) fn note_vain_copy(&self, len: usize) {
        self.copied_in_vain.store(self.read() + len as u64, Relaxed);
    }

    /// Whether that read has yet to get all of those bytes. Linux leaves a buffer alone past the count that it returns.
    #[inline]
    pub fn is_behind_vain_copy(&self) -> bool {
        self.copied_in_vain.load(Relaxed) > self.read()
    }

    /// The calls and the bytes that have taken the lane, in both directions.
    pub fn use_of_lane(&self) -> (u64, u64) {
        (
            self.calls_on_lane.iter().map(|calls| calls.load(Relaxed)).sum(),
            self.status_row.fast().iter().sum(),
        )
    }

    /// When bytes last took the lane, in milliseconds of the coarse clock.
    pub fn last_on_lane(&self, way: Way) -> Option<u64> {
        Some(self.last_on_lane[way as usize].load(Relaxed))
            .filter(|time| *time > 0)
            .map(shared_clock::corrected)
    }

    /// The stream offset of the next byte that the program writes.
    pub(super) fn sent(&self) -> u64 {
        (self.moved(Way::Out) + self.on_lane(Way::Out)).saturating_sub(self.resent.load(Relaxed))
    }

    /// Records the present totals. `received` leaves out the bytes that the program has read from the lane.
    pub(super) fn keep_totals(&self, received: u64) {
        self.least_totals[Way::In as usize].fetch_max(received + self.on_lane(Way::In), Relaxed);
        self.least_totals[Way::Out as usize].fetch_max(self.sent(), Relaxed);
    }

    /// The socket has been refilled. If it `can_send`, the kernel counts its writes from 0.
    pub(super) fn handle_refill(&self, can_send: bool) {
        self.is_refilled.store(true, Relaxed);
        if can_send {
            let on_lane = self.on_lane(Way::Out).saturating_sub(self.resent.load(Relaxed));
            let total = self.least_totals[Way::Out as usize].load(Relaxed);
            self.forgotten.store(total.saturating_sub(on_lane), Relaxed);
        }
    }

    #[inline]
    pub(super) fn is_nonblocking(&self) -> bool {
        self.is_nonblocking.load(Relaxed)
    }

    /// A thread is about to make a kernel call on the socket.
    pub fn enter(&self, way: Way) {
        self.kernel_calls[way as usize].fetch_add(1, SeqCst);
    }

    pub fn leave(&self, way: Way) {
        self.kernel_calls[way as usize].fetch_sub(1, SeqCst);
    }

    pub fn has_kernel_calls(&self, way: Way) -> bool {
        self.kernel_calls[way as usize].load(SeqCst) > 0
    }

    /// Whether this direction may switch to the lane now.
    pub(super) fn is_clear(&self, way: Way) -> bool {
        self.hindrance(way).is_none()
    }

    /// What keeps it from that.
    pub(super) fn hindrance(&self, way: Way) -> Option<Hindrance> {
        if self.is_lent.load(SeqCst) {
            Some(Hindrance::Child)
        } else if !self.are_sets_clear.load(SeqCst) {
            Some(Hindrance::Epoll)
        } else {
            self.has_kernel_calls(way).then_some(Hindrance::KernelCall)
        }
    }
}

/// Counts one direction's bytes on the lane, without reading the clock or looking up the status row each time. Only the
/// thread that has that direction may use it.
pub(super) struct LaneCounter {
    pub traffic: Arc<Traffic>,
    row_count: Option<&'static AtomicU64>,
    clock: SharedClock,
}

impl LaneCounter {
    /// [`Self::add`], for a caller that has not looked for the status row, and may have moved nothing.
    #[inline]
    pub fn count(&mut self, way: Way, bytes: usize) {
        if bytes > 0 {
            self.find_status_row(way);
            self.add(way, bytes);
        }
    }

    pub fn new(traffic: Arc<Traffic>) -> Self {
        Self { traffic, row_count: None, clock: SharedClock::default() }
    }

    /// A connection may get its row after it has got its lane.
    #[inline]
    pub fn find_status_row(&mut self, way: Way) {
        if self.row_count.is_none() {
            self.row_count = self.traffic.status_row.row_count(way == Way::Out);
        }
    }

    #[inline(always)]
    pub fn add(&mut self, way: Way, bytes: usize) {
        let traffic = &*self.traffic;
        traffic.status_row.count_in(self.row_count, way == Way::Out, bytes);
        let calls = &traffic.calls_on_lane[way as usize];
        calls.store(calls.load(Relaxed) + 1, Relaxed);
        traffic.last_on_lane[way as usize].store(self.clock.millis(), Relaxed);
        spin_budget::note_transfer(bytes);
    }
}
