//! What a process counts for `rsock status --prometheus`: the connections that have ended, and those that have left a fast
//! path. Each count has a row in the status table, which docs/protocol.md describes.

use super::Reason;
use super::connection_table::{self, COUNTER, Row, StatusRow};
use super::field;
use crate::config::Transport;
use crate::sys::process::PerProcess;
use crate::sys::{Lock, heap};
use zerocopy::FromZeros;

/// A process whose connections are all short gets a table, and spends a descriptor on it, once it has had this many.
const EVENTS_BEFORE_TABLE: u64 = 32;

/// What is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// A connection that had moved bytes has been closed.
    Ended,
    /// A connection has gone from a fast path to TCP, for any cause but a failover.
    Fallback,
    /// It has done so because its RDMA path or device has failed.
    Failover,
}

impl Event {
    /// The word in its rows.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ended => "ended",
            Self::Fallback => "fallback",
            Self::Failover => "failover",
        }
    }
}

struct Counter {
    key: (Event, Transport, &'static str),
    row: StatusRow,
    is_shown: bool,
}

#[derive(Default)]
struct Counters {
    all: Vec<Counter>,
    events: u64,
}

static COUNTERS: PerProcess<Lock<Counters>> = PerProcess::new();

/// Adds to the count of an event on a fast path or for a reason to be on TCP, and to its bytes.
pub(crate) fn add(event: Event, path: Result<Transport, Reason>, count: u64, bytes: u64) {
    if count == 0 && bytes == 0 {
        return;
    }
    let key = (event, path.unwrap_or(Transport::Tcp), path.err().map_or("", Reason::code));
    let counters = &mut *COUNTERS.get().lock();
    if !counters.all.iter().any(|counter| counter.key == key) && heap::has_room() {
        counters.all.push(Counter { key, row: StatusRow::default(), is_shown: false });
    }
    counters.events += count;
    let may_show = connection_table::exists() || counters.events == EVENTS_BEFORE_TABLE;
    for Counter { key: own, row, is_shown } in &mut counters.all {
        if *own == key {
            row.count(false, bytes as usize);
            row.count(true, count as usize);
        }
        if !*is_shown && may_show {
            let ((event, transport, code), [received, sent]) = (*own, row.fast());
            let (local, path, reason_code) = (field(event.name()), field(transport), field(code));
            *is_shown = row.write(
                || Some(COUNTER),
                &Row { received, sent, path, local, reason_code, ..Row::new_zeroed() },
            );
        }
    }
}

/// Counts a connection that has been on a fast path, and is now on TCP.
pub(crate) fn add_departure(reason: Reason) {
    use Reason::*;
    match reason {
        Closed | PeerLeft | Reset => {}
        Unreliable | PathMtu | NoAnswer | NoRoute | NoDevice | DeviceHidden => {
            add(Event::Failover, Err(reason), 1, 0)
        }
        _ => add(Event::Fallback, Err(reason), 1, 0),
    }
}
