//! The bookkeeping that lets an RDMA lane survive the loss of its connection.
//!
//! A *cursor* is a position in one direction's bytes, and wraps at 2^32. Each end sends the other a [`Report`] of its
//! state and cursors from time to time.
//!
//! The connection may fail and be replaced at any time. The sender therefore keeps each byte until the reader has
//! reported consuming it. Each connection starts, both ways, with the cursor of its first byte. The sender then
//! replays what it has kept, and the reader discards what it has already had.

use super::{Health, LaneStatus, REPORT_LEN, Report, View, WINDOW};

/// A reader reports its cursor after this many bytes.
const REPORT_EVERY: u32 = WINDOW as u32 / 4;
const CURSOR_LEN: usize = size_of::<u32>();

/// The connection that carries a lane's bytes and reports. No call blocks.
pub trait ReliableStream {
    /// Takes what it can, up to `limit`, of `data` after its first `skip` bytes.
    fn send(&self, data: &[&[u8]], skip: usize, limit: usize) -> usize;
    /// From now on the last `len` bytes sent can be recalled, and all later ones.
    fn keep(&self, len: usize);
    /// The last `len` of the bytes that are kept, even if the connection has failed.
    fn recall(&self, len: usize) -> Vec<u8>;
    fn unread(&self) -> usize;
    /// Consumes enough bytes to fill `into`. They must have arrived.
    fn take(&self, into: &mut [u8]);
    /// Consumes up to `len` bytes without reading them, and returns how many.
    fn discard(&self, len: usize) -> usize;
    /// Sends a report after the bytes already sent. It replaces an earlier report that has not left yet.
    fn send_report(&self, report: [u8; REPORT_LEN]);
    /// Returns whether our last report has been delivered, and the peer's latest report.
    fn reports(&self) -> (bool, Option<[u8; REPORT_LEN]>);
}

/// The peer has sent a report that no honest peer could, or a new connection had no room for a cursor.
#[derive(Debug, PartialEq, Eq)]
pub struct Broken;

/// One end's cursors, reports and count of kept bytes, for both directions.
#[derive(Default)]
pub struct ReplayState {
    /// Our current state and cursors.
    mine: Report,
    /// The last report that we gave the connection.
    reported: Report,
    /// The peer's latest report.
    peer: Report,
    /// The cursor up to which the peer has consumed our bytes.
    acknowledged: u32,
    /// Our write cursor when we last asked for the peer's cursor.
    written_when_asked: Option<u32>,
    /// How many bytes before `mine.written` the peer may still need. The connection keeps those that it has taken.
    kept: usize,
    /// The last of the kept bytes, if a new connection has yet to take them.
    to_replay: Vec<u8>,
    /// The cursor of the connection's first unread byte, once the peer has sent it.
    stream_cursor: Option<u32>,
}

/// How far `cursor` is past `other`, or 0 if it is not.
fn past(cursor: u32, other: u32) -> usize {
    (cursor.wrapping_sub(other) as i32).max(0) as usize
}

impl ReplayState {
    /// The state as it would be after this many bytes had passed each way.
    #[cfg(test)]
    pub(super) fn starting_at(cursor: u32) -> Self {
        let report = Report { written: cursor, consumed: cursor, ..Report::default() };
        Self { mine: report, reported: report, peer: report, acknowledged: cursor, ..Self::default() }
    }

    /// Starts on the first connection.
    pub fn begin(&mut self, stream: &impl ReliableStream) -> Result<(), Broken> {
        self.stream_cursor = None;
        let first = self.mine.written.wrapping_sub(self.kept as u32);
        let sent = stream.send(&[&first.to_be_bytes()], 0, CURSOR_LEN);
        stream.keep(0);
        if sent == CURSOR_LEN { Ok(()) } else { Err(Broken) }
    }

    /// Moves from a connection that has failed to its replacement.
    pub fn resume<C: ReliableStream>(&mut self, failed: &C, new: &C) -> Result<(), Broken> {
        self.to_replay = self.last(failed, self.kept);
        self.begin(new)?;
        self.report(new);
        Ok(())
    }

    fn report(&mut self, stream: &impl ReliableStream) {
        self.reported = self.mine;
        stream.send_report(self.mine.to_bytes());
    }

    pub fn publish(&mut self, stream: &impl ReliableStream, status: LaneStatus) {
        self.mine.status = status;
        if !status.sending.is_on_lane() {
            self.acknowledged = self.mine.written;
        }
        self.report(stream);
    }

    /// Whether our status, and every byte before it, has reached the peer.
    pub fn is_delivered(&self, stream: &impl ReliableStream) -> bool {
        stream.reports().0 && self.to_replay.is_empty()
    }

    /// Checks the peer's latest report, takes it in, and answers its question if it has a new one.
    pub fn take_report(&mut self, stream: &impl ReliableStream) -> Result<(), Broken> {
        let Some(bytes) = stream.reports().1 else { return Ok(()) };
        let report = Report::parse(bytes).ok_or(Broken)?;
        let (sending, cursor) = (self.mine.status.sending, report.consumed);
        if sending.is_on_lane() && report.status.reading.round == sending.round {
            if cursor.wrapping_sub(self.acknowledged) as usize > self.unacknowledged() {
                return Err(Broken);
            }
            self.acknowledged = cursor;
        }
        if past(report.written, self.mine.consumed) > WINDOW {
            return Err(Broken);
        }
        self.peer = report;
        if std::mem::replace(&mut self.mine.answer, report.question) != report.question {
            self.report(stream);
        }
        Ok(())
    }

    /// Gives a new connection more of the bytes that the old one may have lost, and forgets acknowledged bytes.
    pub fn replay(&mut self, stream: &impl ReliableStream) {
        if !self.to_replay.is_empty() {
            self.to_replay.drain(..stream.send(&[&self.to_replay], 0, usize::MAX));
            if self.to_replay.is_empty() {
                // The delivery of a report must prove that these bytes have arrived too.
                self.report(stream);
            }
        }
        self.kept = self.unacknowledged().clamp(self.to_replay.len(), self.kept);
        stream.keep(self.kept - self.to_replay.len());
    }

    /// `is_delivered` must have been sampled before the last [`Self::take_report`].
    pub fn view(&self, is_delivered: bool, health: Health, has_unread: bool) -> View {
        View {
            is_delivered,
            peer: self.peer.status,
            health,
            has_pending: has_unread || past(self.peer.written, self.mine.consumed) > 0,
            has_unread,
            is_immediate: false,
        }
    }

    pub fn peer_status(&self) -> LaneStatus {
        self.peer.status
    }

    #[inline]
    pub fn write(
        &mut self,
        stream: &impl ReliableStream,
        data: &[&[u8]],
        skip: usize,
        limit: usize,
    ) -> usize {
        if !self.to_replay.is_empty() {
            return 0;
        }
        let sent = stream.send(data, skip, limit.min(WINDOW - self.kept));
        self.kept += sent;
        self.mine.written = self.mine.written.wrapping_add(sent as u32);
        sent
    }

    /// Whether the window has enough room to be worth waking a writer for.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.to_replay.is_empty() && self.kept <= WINDOW - WINDOW / 4
    }

    /// The peer's cursor, as it last reported it.
    #[inline]
    pub fn acknowledged(&self) -> u32 {
        self.acknowledged
    }

    /// How many of our bytes the peer has not yet reported consuming.
    pub fn unacknowledged(&self) -> usize {
        past(self.mine.written, self.acknowledged)
    }

    /// Whether the peer is known to have bytes that it has not consumed. Returns `None` until the peer has said,
    /// which this call asks it to do.
    pub fn has_unconsumed(&mut self, stream: &impl ReliableStream) -> Option<bool> {
        if self.peer.answer != self.mine.question {
            return None;
        }
        match self.written_when_asked.take() {
            _ if self.acknowledged == self.mine.written => return Some(false),
            Some(written) if past(written, self.acknowledged) > 0 => return Some(true),
            _ => {}
        }
        self.written_when_asked = Some(self.mine.written);
        self.mine.question = !self.mine.question;
        self.report(stream);
        None
    }

    /// The bytes that the peer had not consumed, as of its last report.
    pub fn recall(&self, stream: &impl ReliableStream) -> Vec<u8> {
        self.last(stream, self.unacknowledged())
    }

    /// The last `len` of the bytes that are kept.
    fn last(&self, stream: &impl ReliableStream, len: usize) -> Vec<u8> {
        let mut bytes = stream.recall(len.saturating_sub(self.to_replay.len()));
        bytes.extend(&self.to_replay[self.to_replay.len().saturating_sub(len)..]);
        bytes
    }

    /// Whether the connection's next byte is the next one for the program.
    #[inline]
    pub fn is_aligned(&self) -> bool {
        self.stream_cursor == Some(self.mine.consumed)
    }

    /// Discards the bytes that a new connection repeats, or that [`Self::skip`] has passed. Returns [`Self::is_aligned`].
    pub fn align(&mut self, stream: &impl ReliableStream) -> bool {
        if self.stream_cursor.is_none() && stream.unread() >= CURSOR_LEN {
            let mut cursor = [0; CURSOR_LEN];
            stream.take(&mut cursor);
            self.stream_cursor = Some(u32::from_be_bytes(cursor));
        }
        if let Some(head) = &mut self.stream_cursor {
            *head = head.wrapping_add(stream.discard(past(self.mine.consumed, *head)) as u32);
        }
        self.is_aligned()
    }

    /// The program has consumed `len` bytes from the connection, which was aligned.
    #[inline]
    pub fn handle_consumed(&mut self, stream: &impl ReliableStream, len: usize) {
        self.mine.consumed = self.mine.consumed.wrapping_add(len as u32);
        self.stream_cursor = Some(self.mine.consumed);
        if self.mine.consumed.wrapping_sub(self.reported.consumed) >= REPORT_EVERY {
            self.report(stream);
        }
    }

    /// Moves our cursor past all that the peer had written as of its last report. [`Self::align`] discards it.
    pub fn skip(&mut self) {
        let unconsumed = past(self.peer.written, self.mine.consumed);
        self.mine.consumed = self.mine.consumed.wrapping_add(unconsumed as u32);
    }
}
