//! SDP's send without a copy: the peer reads the program's own buffer.
//!
//! It is the one wait inside the guard, so that no handler, cancellation or fork finds a buffer on loan. It is
//! short, since the peer's rsock reads or declines without its program; and it is bounded.

use std::time::{Duration, Instant};

use super::Connection;
use crate::proto::queue::{Machine, Region};
use crate::proto::sdp::MAX_LOAN;
use crate::runtime::{guard, progress};
use crate::sys::process;
use crate::sys::verbs::{Lent, UserMemory};

/// For less, a copy is cheaper than registering the buffer and waiting a round trip.
const LEAST_LOAN: usize = 256 << 10;
/// After a loan that was not read to its end, this much is copied before the next.
const PAUSE: u64 = 4 << 20;
const SPIN: Duration = Duration::from_micros(200);
const NAP: Duration = Duration::from_micros(50);
/// When the peer is asked to stop reading, and how long it then has to answer.
const RECALL_AFTER: Duration = Duration::from_millis(200);
const ABANDON_AFTER: Duration = Duration::from_secs(1);

impl Connection {
    /// How much of `data` the peer took; 0 if it is to be copied.
    pub(super) fn send_on_loan(&self, data: &[u8]) -> usize {
        let (data, [_, sent]) = (&data[..data.len().min(MAX_LOAN)], self.card.fast());
        let may_lend = || {
            let mut inner = self.inner.lock();
            inner.stream.sdp().is_some_and(|stream| stream.is_writable()) && sent >= inner.next_loan
        };
        if data.len() < LEAST_LOAN || guard::is_awaited() || !may_lend() {
            return 0;
        }
        let taken = Lent::new(&self.domain, UserMemory::for_peer_to_read(data)).map_or(0, |lent| {
            let buffer =
                Region { addr: lent.memory.address as u64, key: lent.remote_key, len: data.len() as u32 };
            let is_lent =
                self.update(|inner| inner.stream.sdp().is_some_and(|stream| stream.lend(buffer, data[0])));
            if is_lent { self.await_loan(data) } else { 0 }
        });
        let mut inner = self.inner.lock();
        self.card.count(true, taken);
        if taken < data.len() {
            inner.next_loan = sent + PAUSE;
        }
        taken
    }

    fn await_loan(&self, data: &[u8]) -> usize {
        let (start, mut recalled) = (Instant::now(), None::<Instant>);
        loop {
            progress::drive();
            let taken = self.update(|inner| {
                let stream = inner.stream.sdp()?;
                if recalled.is_none() && (guard::is_awaited() || start.elapsed() >= RECALL_AFTER) {
                    stream.recall_loan();
                    recalled = Some(Instant::now());
                }
                let is_late = recalled.is_some_and(|time| time.elapsed() >= ABANDON_AFTER);
                stream.poll_loan().or_else(|| is_late.then(|| stream.abandon_loan(data)).map(|()| data.len()))
            });
            match taken {
                Some(taken) => return taken,
                None if start.elapsed() < SPIN => std::thread::yield_now(),
                None => process::nap(NAP),
            }
        }
    }
}
