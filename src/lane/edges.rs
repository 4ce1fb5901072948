//! Tells a real edge, as EPOLLET means it, from the lane's own changes.
//!
//! A lane notifies whenever something may have changed, as when unread bytes move to TCP. The kernel gives an edge
//! only for new bytes, for room after a refusal, and for a new end or error.

use super::{Lane, Way};
use crate::fd::readiness::{Hint, Reported};
use crate::runtime::notify::{ERROR, Events, HUNG_UP, READ_ENDED, READABLE, URGENT, WRITABLE};

/// How often the program has been shown an empty socket, and a full one. After that it may wait for an edge.
#[derive(Clone, Copy, Default)]
pub struct Exhaustion {
    pub reads: u64,
    pub writes: u64,
}

impl Lane {
    /// [`Lane::events`] for an edge-triggered item, or none if nothing is new since `reported`.
    pub fn edge(&self, wanted: Events, hint: Hint, reported: &mut Reported) -> Events {
        self.with(|driver| {
            let events = driver.events(wanted, hint, true);
            let has = |bits: Events| events & wanted & bits != 0;
            let unread = if has(READABLE) { driver.unread() as u64 } else { 0 };
            let arrived = driver.tcp.traffic.moved(Way::In) + driver.tcp.traffic.card.fast()[0] + unread;
            // The end of the stream is an edge of its own for a reader, whenever that comes to it.
            let is_at_end = has(READABLE) && events & READ_ENDED != 0;
            let endings = events & (READ_ENDED | HUNG_UP | ERROR) | if is_at_end { READABLE } else { 0 };
            let (now, last) = (driver.exhaustion, *reported);
            let is_new = endings & !last.endings != 0
                || has(URGENT)
                // New bytes wake the item even if they have been read since, and it then reports what else is true.
                || (wanted & READABLE != 0 && arrived > last.arrived)
                || (has(READABLE) && last.bytes.is_none_or(|reads| unread > 0 && reads != now.reads))
                || (has(WRITABLE) && last.room != Some(now.writes));
            if has(!0) {
                reported.endings |= endings;
            }
            reported.arrived = last.arrived.max(arrived);
            if has(READABLE) {
                reported.bytes = Some(now.reads);
            }
            if has(WRITABLE) {
                reported.room = Some(now.writes);
            }
            if is_new { events } else { 0 }
        })
    }
}
