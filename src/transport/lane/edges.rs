//! Tells a real edge, as EPOLLET means it, from the lane's own changes.
//!
//! A lane notifies whenever something may have changed, as when unread bytes move to TCP. The kernel gives an edge
//! only for new bytes, for room after a refusal, and for a new end or error.

use super::data::Hint;
use super::{Lane, Way};
use crate::runtime::notify::{ERROR, Events, HUNG_UP, READ_ENDED, READABLE, URGENT, WRITABLE};

/// How often the program has been shown an empty socket, and a full one. After that it may wait for an edge.
#[derive(Clone, Copy, Default)]
pub struct Exhaustion {
    pub reads: u64,
    pub writes: u64,
}

/// What an edge-triggered item has reported so far.
#[derive(Clone, Copy)]
pub struct Reported {
    /// The stream offset up to which bytes had arrived.
    arrived: u64,
    exhaustion: Exhaustion,
    endings: Events,
}

impl Lane {
    /// [`Lane::events`] for an edge-triggered item, or none if nothing is new since `reported`.
    pub fn edge(&self, wanted: Events, hint: Hint, reported: &mut Option<Reported>) -> Events {
        self.with(|driver| {
            let events = driver.events(wanted, hint, true);
            let has = |bits: Events| events & wanted & bits != 0;
            let unread = if has(READABLE) { driver.unread() as u64 } else { 0 };
            let arrived = driver.tcp.traffic.moved(Way::In) + driver.tcp.traffic.card.fast()[0] + unread;
            let (now, endings) = (driver.exhaustion, events & (READ_ENDED | HUNG_UP | ERROR));
            let Some(last) = reported else {
                *reported = Some(Reported { arrived, exhaustion: now, endings });
                return events;
            };
            let is_new = endings & !last.endings != 0
                || has(URGENT)
                // A read that gave the end of the stream has used up nothing.
                || (has(READABLE) && (arrived > last.arrived || (unread > 0 && now.reads != last.exhaustion.reads)))
                || (has(WRITABLE) && now.writes != last.exhaustion.writes);
            last.endings |= endings;
            if has(READABLE) {
                (last.arrived, last.exhaustion.reads) = (last.arrived.max(arrived), now.reads);
            }
            if has(WRITABLE) {
                last.exhaustion.writes = now.writes;
            }
            if is_new { events } else { 0 }
        })
    }
}
