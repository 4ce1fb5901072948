//! Taking the program's bytes, and holding small writes for company.

use std::sync::MutexGuard;
use std::time::Instant;

use super::{Connection, Inner};
use crate::proto::parts::window;
use crate::proto::queue::Machine;
use crate::runtime::progress::{self, Backend};

/// Queued data is never held once there is this much.
const MERGE_LIMIT: usize = 32 << 10;

impl Connection {
    #[inline]
    pub fn send_up_to(&self, data: &[&[u8]], skip: usize, limit: usize) -> usize {
        let mut inner = self.inner.lock();
        if let ([part], 0) = (data, skip)
            && part.len() <= limit
            && inner.is_held
            && inner.pacer.joins_burst()
            && inner.stream.rsocket().is_some_and(|stream| stream.append(part, MERGE_LIMIT))
        {
            self.card.count(true, part.len());
            return part.len();
        }
        self.write(inner, window(data, skip, limit))
    }

    #[inline(never)]
    fn write<'a>(&self, mut inner: MutexGuard<'_, Inner>, parts: impl Iterator<Item = &'a [u8]>) -> usize {
        let (had_failed, mut sent) = (inner.has_failed, 0);
        'parts: for mut rest in parts {
            while !rest.is_empty() {
                if inner.stream.unposted() >= MERGE_LIMIT {
                    inner.transmit(true);
                }
                match inner.stream.write(rest) {
                    0 => break 'parts,
                    taken => (sent, rest) = (sent + taken, &rest[taken..]),
                }
            }
        }
        if inner.stream.unposted() > 0 {
            self.push(&mut inner);
        }
        self.card.count(true, sent);
        inner.is_blocked |= !inner.stream.is_writable();
        if inner.has_failed && !had_failed {
            self.account(&mut inner, false);
        }
        // A program that only writes would otherwise never see its completions or the peer's credits.
        if std::mem::take(&mut inner.should_reap) {
            drop(inner);
            progress::attend();
            self.engine.drive();
        }
        sent
    }

    /// Posts what has been written, unless more is likely to join it at once.
    #[inline]
    fn push(&self, inner: &mut Inner) {
        let is_small = inner.stream.unposted() < MERGE_LIMIT && inner.stream.is_writable();
        if !inner.pacer.count_write() {
            return inner.transmit(true);
        }
        if inner.is_held && is_small && inner.pacer.joins_burst() {
            return;
        }
        let now = Instant::now();
        if (inner.pacer.should_hold(now) || inner.stream.is_congested()) && is_small {
            if !std::mem::replace(&mut inner.is_held, true) {
                self.me.upgrade().into_iter().for_each(|me| self.engine.hold(me));
                progress::flush_within(inner.pacer.hold_time() * 2);
            }
        } else {
            inner.transmit(true);
            inner.pacer.handle_post(now, Instant::now());
        }
    }

    pub fn flush(&self) {
        self.update(|inner| inner.is_held = false);
    }

    /// From now on the last `len` bytes sent can be recalled, and all later ones.
    pub fn keep(&self, len: usize) {
        self.inner.lock().stream.rsocket().into_iter().for_each(|stream| stream.ring().keep(len));
    }

    /// The last `len` of the bytes that are kept. They outlast the queue pair.
    pub fn recall(&self, len: usize) -> Vec<u8> {
        self.inner.lock().stream.rsocket().map_or_else(Vec::new, |stream| stream.ring().recall(len))
    }
}
