//! The data plane for writes: all that a steady `send` on a shared-memory lane runs.
//!
//! While nothing but bytes is going on, the lane's driver lends its [`Tx`] through the slot of the socket's descriptor.
//! A write claims it there, copies, publishes the cursor, and tests the word in which the peer asks for attention.

use std::os::fd::RawFd;
use std::sync::Weak;

use libc::{MSG_DONTWAIT, MSG_EOR, MSG_MORE, MSG_NOSIGNAL};

use super::link::Observer;
use super::shm::waker::PeerWaker;
use super::traffic::{LaneCounter, Way};
use crate::proto::lane::chain::{Request, Writer};
use crate::runtime::{guard, trickle};
use crate::sys::lease::LeaseTable;
use crate::sys::shared::SharedPages;

/// The flags that make no difference to a write that fits on the lane.
const PLAIN_FLAGS: i32 = MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE | MSG_EOR;

pub(super) static SENDERS: LeaseTable<Tx> = LeaseTable::new();

pub(super) struct Tx {
    pub chain: Writer,
    pub memory: SharedPages,
    pub waker: PeerWaker,
    pub counter: LaneCounter,
    pub lane: Weak<dyn Observer>,
}

/// Sends all of `data` and returns `done` of its length, or sends none of it and returns `general_path()`.
///
/// Each caller gets a copy of this code, which thus runs with no further call but for the copy.
#[inline(always)]
pub fn send_or_else<'a, T>(
    (fd, data, flags): (RawFd, impl AsRef<[&'a [u8]]>, i32),
    done: impl FnOnce(usize) -> T,
    general_path: impl FnOnce() -> T,
) -> T {
    let Some(found) = SENDERS.find(fd).filter(|_| flags & !PLAIN_FLAGS == 0) else { return general_path() };
    let mut lane_with_news = None;
    let sent = guard::briefly(|| {
        let (tx, data) = (&mut *found.claim()?, data.as_ref());
        let (memory, header, len) =
            (tx.memory.get(), tx.chain.header(), data.iter().map(|part| part.len()).sum());
        if len == 0 || header.attention(&memory).has_new_status() || !tx.chain.has_room_for(&memory, len) {
            return None;
        }
        for part in data {
            tx.chain.write(&memory, part);
        }
        let attention = tx.chain.commit(&memory);
        if let Some(requests) = header.take_requests(&memory, attention, Request::FOR_DATA) {
            tx.waker.wake(memory, requests);
        }
        tx.counter.add(Way::Out, len);
        trickle::count_write();
        if attention.has_new_status() {
            lane_with_news = Some(tx.lane.clone());
        }
        Some(len)
    });
    if let Some(lane) = lane_with_news {
        catch_up(lane);
    }
    sent.map_or_else(general_path, done)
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
