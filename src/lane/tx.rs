//! The data plane for writes: all that a steady `send` on a shared-memory lane runs.
//!
//! While nothing but bytes is going on, the lane's driver lends its [`Tx`] through the slot of the socket's descriptor.
//! A write claims it there, copies, publishes the cursor, and tests the word in which the peer asks for attention.

use std::os::fd::RawFd;
use std::sync::Weak;

use libc::{MSG_DONTWAIT, MSG_EOR, MSG_MORE, MSG_NOSIGNAL};

use super::link::Observer;
use super::shm::peer::PeerWaker;
use super::traffic::{LaneCounter, Way};
use crate::proto::lane::ring::Writer;
use crate::runtime::{guard, trickle};
use crate::sys::lease::{LeaseTable, Slot};
use crate::sys::shared::SharedPages;

/// The flags that make no difference to a write that fits on the lane.
const PLAIN_FLAGS: i32 = MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE | MSG_EOR;

pub(super) static SENDERS: LeaseTable<Tx> = LeaseTable::new();

pub(super) struct Tx {
    pub ring: Writer,
    pub memory: SharedPages,
    pub waker: PeerWaker,
    pub counter: LaneCounter,
    pub lane: Weak<dyn Observer>,
}

/// Sends all of `data` or none of it, and says which. If none, the caller must take the general path.
#[inline(always)]
pub fn try_send<'a>(fd: RawFd, data: impl AsRef<[&'a [u8]]>, flags: i32) -> bool {
    flags & !PLAIN_FLAGS == 0 && SENDERS.find(fd).is_some_and(|slot| send(slot, data))
}

#[inline(never)]
fn send<'a>(slot: &Slot<Tx>, data: impl AsRef<[&'a [u8]]>) -> bool {
    let mut lane_with_news = None;
    let sent = guard::briefly(|| {
        let (tx, data) = (&mut *slot.claim()?, data.as_ref());
        let (memory, side, len) = (tx.memory.get(), tx.ring.side(), data.iter().map(|part| part.len()).sum());
        if len == 0 || side.has_new_status(&memory) || !tx.ring.has_room_for(&memory, len) {
            return None;
        }
        for part in data {
            tx.ring.write(&memory, part);
        }
        if tx.ring.commit(&memory) {
            tx.waker.wake_for_data(&memory, side);
        }
        if side.has_new_status(&memory) {
            lane_with_news = Some(tx.lane.clone());
        }
        tx.counter.add(Way::Out, len);
        trickle::count_write();
        Some(())
    });
    if let Some(lane) = lane_with_news {
        catch_up(lane);
    }
    sent.is_some()
}

/// The reader may have frozen during the write, and counts on this very call to resend the bytes over TCP.
#[cold]
fn catch_up(lane: Weak<dyn Observer>) {
    guard::enter(move || {
        if let Some(lane) = lane.upgrade() {
            lane.catch_up();
        }
    });
}
