//! Taking the program's bytes: posting them at once, or holding small writes back so that later ones can join them.

use std::sync::MutexGuard;
use std::time::Instant;

use super::Connection;
use super::state::State;
use crate::proto::parts::window;
use crate::proto::queue::Machine;
use crate::rdma::engine::HoldsWrites;
use crate::rdma::protocol::AnyStream;
use crate::runtime::progress::{self, Backend};

/// Queued data is never held back once there is this much.
const MERGE_LIMIT: usize = 32 << 10;
/// For a shorter write, SDP's data messages are cheaper than waiting a round trip for the peer to read it.
const LEAST_ADVERT: usize = 256 << 10;
/// After an advert that the peer did not read to its end, this much is sent as data before the next.
const BYTES_BEFORE_NEXT_ADVERT: u64 = 4 << 20;

impl Connection {
    /// Takes what it can of `data` after its first `skip` bytes.
    #[inline(always)]
    pub fn write(&self, data: &[&[u8]], skip: usize) -> usize {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        if let ([part], 0, AnyStream::Rsocket(stream)) = (data, skip, &mut state.stream) {
            if state.pacer.must_post() {
                // A request or a reply becomes one work request, with no queue and no look at the clock.
                if let (Some(queue_pair), false) = (&state.queue_pair, state.has_failed)
                    && let Some(post) = stream.try_write_message(part, queue_pair.inline_size() as usize)
                {
                    let (source, target) = (post.source.into(), post.target.into());
                    let posted =
                        queue_pair.post_write_with_immediate(part, source, target, post.word, post.signalled);
                    state.pacer.count_write();
                    state.is_blocked |= !stream.is_writable();
                    self.status_row.count(true, part.len());
                    if posted.is_err() || post.signalled || state.should_reap {
                        state.has_failed = posted.is_err();
                        state.should_reap = true;
                        self.finish_send(guard, false);
                    }
                    return part.len();
                }
            } else if state.is_held && state.pacer.joins_burst() && stream.try_append(part, MERGE_LIMIT) {
                // A write in a burst joins the message that is being held.
                self.status_row.count(true, part.len());
                return part.len();
            }
        }
        self.send_any(guard, data, skip)
    }

    /// The general case of [`Self::write`].
    #[inline(never)]
    fn send_any(&self, mut state: MutexGuard<'_, State>, data: &[&[u8]], skip: usize) -> usize {
        let (had_failed, mut sent) = (state.has_failed, 0);
        'parts: for mut rest in window(data, skip, usize::MAX) {
            while !rest.is_empty() {
                if state.stream.unposted() >= MERGE_LIMIT {
                    state.transmit();
                }
                let taken = state.stream.write(rest);
                if taken == 0 {
                    break 'parts;
                }
                sent += taken;
                rest = &rest[taken..];
            }
        }
        if state.stream.unposted() > 0 {
            self.post_or_hold(&mut state);
        }
        self.status_row.count(true, sent);
        state.is_blocked |= !state.stream.is_writable();
        self.finish_send(state, had_failed);
        sent
    }

    /// Reports a post that failed, and reaps completions if a signalled request has left.
    #[inline(never)]
    fn finish_send(&self, mut state: MutexGuard<'_, State>, had_failed: bool) {
        if state.has_failed && !had_failed {
            self.track_ending(&mut state, false);
        }
        // A program that only writes would otherwise never see its completions or the peer's credits.
        if std::mem::take(&mut state.should_reap) {
            drop(state);
            progress::attend();
            self.engine.drive();
        }
    }

    /// Posts what has been written, unless more is likely to join it at once.
    #[inline]
    fn post_or_hold(&self, state: &mut State) {
        let must_post = state.pacer.must_post();
        state.pacer.count_write();
        if must_post {
            return state.transmit();
        }
        let may_hold = state.stream.unposted() < MERGE_LIMIT && state.stream.is_writable();
        if state.is_held && may_hold && state.pacer.joins_burst() {
            return;
        }
        let now = Instant::now();
        if !((state.pacer.should_hold(now) || state.stream.is_congested()) && may_hold) {
            state.transmit();
            state.pacer.handle_post(now, Instant::now());
        } else if !state.is_held {
            state.is_held = true;
            if let Some(me) = self.me.upgrade() {
                self.engine.flush_later(me);
            }
            progress::flush_within(state.pacer.hold_time() * 2);
        }
    }

    /// Whether a write would be taken now. If not, the watchers are told when it would.
    pub fn is_writable(&self) -> bool {
        let mut state = self.state.lock();
        let is_writable = state.stream.is_writable();
        state.is_blocked |= !is_writable;
        is_writable
    }

    /// Takes what it can of `data`, and posts that at once with any writes that are held. With `confirms`,
    /// [`Self::confirmed`] will count all of those bytes, and the watchers are told when it does.
    pub fn write_now(&self, mut data: &[u8], confirms: bool) -> usize {
        self.update(|state| {
            let len = data.len();
            while !data.is_empty()
                && let taken @ 1.. = state.stream.write(data)
            {
                data = &data[taken..];
            }
            self.status_row.count(true, len - data.len());
            if let Some(stream) = state.stream.rsocket().filter(|_| confirms) {
                stream.confirm(self.status_row.fast()[1]);
            }
            state.is_blocked |= !state.stream.is_writable();
            len - data.len()
        })
    }

    /// How many of the bytes written are known to have completed.
    pub fn confirmed(&self) -> u64 {
        self.state.lock().stream.rsocket().map_or(0, |stream| stream.confirmed())
    }

    /// Offers the start of a large write for an SDP peer to read. Returns false if the write should go as data.
    pub(super) fn start_advert(&self, data: &[u8]) -> bool {
        let [_, sent] = self.status_row.fast();
        data.len() >= LEAST_ADVERT
            && self.update(|state| {
                let is_due = sent >= state.next_advert_at;
                let len = state.stream.sdp().filter(|_| is_due).map_or(0, |stream| stream.advertise(data));
                if len > 0 {
                    state.advert_len = len;
                    state.is_blocked = true;
                }
                len > 0
            })
    }

    /// How much of the advert counts as sent, once the peer has answered or the answer `is_late`.
    pub(super) fn finish_advert(&self, is_late: bool) -> Option<usize> {
        self.update(|state| {
            let stream = state.stream.sdp()?;
            let taken = if is_late { stream.commit_advert() } else { stream.poll_advert()? };
            self.status_row.count(true, taken);
            if taken < state.advert_len {
                state.next_advert_at = self.status_row.fast()[1] + BYTES_BEFORE_NEXT_ADVERT;
            }
            Some(taken)
        })
    }
}

impl HoldsWrites for Connection {
    fn flush(&self) {
        self.update(|state| state.is_held = false);
    }
}
