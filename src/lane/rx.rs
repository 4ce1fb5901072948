//! The data plane for reads: all that a steady `recv` on a shared-memory lane runs.
//!
//! While nothing but bytes is going on, the lane's driver lends its [`Rx`] through the slot of the socket's descriptor.
//! A read claims it there, copies, and moves the cursor with a compare-and-swap, which fails if the sender has frozen it.

use std::num::NonZero;
use std::os::fd::RawFd;

use libc::{MSG_CMSG_CLOEXEC, MSG_DONTWAIT, MSG_NOSIGNAL};

use super::link::Reads;
use super::shm::waker::PeerWaker;
use super::traffic::{LaneCounter, Way};
use crate::proto::lane::chain::Reader;
use crate::runtime::short_spin::ShortSpin;
use crate::runtime::{guard, trickle};
use crate::sys::lease::LeaseTable;
use crate::sys::shared::SharedPages;

/// The flags that make no difference to a read that finds bytes.
const PLAIN_FLAGS: i32 = MSG_DONTWAIT | MSG_NOSIGNAL | MSG_CMSG_CLOEXEC;

pub(super) static RECEIVERS: LeaseTable<Rx> = LeaseTable::new();

pub(super) struct Rx {
    pub chain: Reader,
    pub memory: SharedPages,
    pub waker: PeerWaker,
    pub counter: LaneCounter,
    pub spin: ShortSpin,
    /// The control plane is told of these when it takes this value back.
    pub reads: Reads,
}

/// Reads at least one byte and returns `done` of the count, or reads none and returns `general_path()`.
///
/// Each caller gets a copy of this code, which thus runs with no further call but for the copy.
#[inline(always)]
pub fn receive_or_else<'a, T>(
    (fd, mut into, flags): (RawFd, impl AsMut<[&'a mut [u8]]>, i32),
    done: impl FnOnce(usize) -> T,
    general_path: impl FnOnce() -> T,
) -> T {
    let Some(found) = RECEIVERS.find(fd).filter(|_| flags & !PLAIN_FLAGS == 0) else { return general_path() };
    let got = guard::briefly(|| {
        let (rx, into) = (&mut *found.claim()?, into.as_mut());
        let (memory, wanted) = (rx.memory.get(), into.iter().map(|part| part.len()).sum());
        let may_wait = || flags & MSG_DONTWAIT == 0 && !rx.counter.traffic.is_nonblocking();
        if trickle::is_keeping_pace() && may_wait() {
            trickle::pause();
        }
        let mut unread = rx.chain.unread(&memory, wanted);
        if unread == 0 && may_wait() && rx.spin.until_moved(memory, rx.chain.next_data()) {
            unread = rx.chain.unread(&memory, wanted);
        }
        let got = NonZero::new(unread.min(wanted)).filter(|_| !rx.chain.has_news(&memory))?;
        let (mut copied, mut place) = (0, rx.chain.place());
        for part in into {
            let len = part.len().min(got.get() - copied);
            place.copy(&memory, &mut part[..len]).then_some(())?;
            copied += len;
        }
        if !rx.chain.consume(&memory, copied, place) {
            rx.counter.traffic.note_vain_copy(copied);
            return None;
        }
        if let Some(requests) = rx.chain.take_room_requests(&memory) {
            rx.waker.wake(memory, requests);
        }
        rx.counter.add(Way::In, copied);
        rx.reads.add(copied < wanted);
        trickle::count_read(copied, wanted);
        Some(got)
    });
    got.map(NonZero::get).map_or_else(general_path, done)
}
