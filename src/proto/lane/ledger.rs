//! The bookkeeping of a lane whose bytes and notes travel on a stream connection, as they do over RDMA.
//!
//! The connection may fail and be replaced at any time. The sender therefore keeps each byte until the reader has
//! reported consuming it. Each connection starts, both ways, with the cursor of its first byte. The sender then
//! replays what it has kept, and the reader discards what it has already had.

use super::{Health, NOTES_LEN, Notes, Patience, Report, View, WINDOW};

/// A reader reports its cursor after this many bytes.
const REPORT_EVERY: u32 = WINDOW as u32 / 4;
const CURSOR_LEN: usize = size_of::<u32>();

/// The stream connection under a [`Ledger`]. No call blocks.
pub trait Carrier {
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
    /// Sends a note after the bytes already taken, in place of any note that has not left yet.
    fn set_note(&self, note: [u8; NOTES_LEN]);
    /// Whether our last note has been delivered, and the peer's latest.
    fn notes(&self) -> (bool, Option<[u8; NOTES_LEN]>);
}

/// The peer has sent a report that no honest peer could, or a new connection had no room for a cursor.
#[derive(Debug, PartialEq, Eq)]
pub struct Broken;

/// One end's cursors, notes and kept bytes, for both directions.
#[derive(Default)]
pub struct Ledger {
    /// Our notes and cursors, and the last of them that the connection was given.
    mine: Report,
    reported: Report,
    peer: Report,
    acknowledged: u32,
    /// What we had written when we last asked for the peer's cursor.
    asked_at: Option<u32>,
    /// How many bytes before `mine.written` the peer may still need. The connection keeps those that it has taken.
    kept: usize,
    /// The last of them, which a new connection has yet to take.
    backlog: Vec<u8>,
    /// The cursor of the connection's first unread byte, once the peer has said.
    head: Option<u32>,
}

/// How far `cursor` is past `other`, or 0 if it is not.
fn past(cursor: u32, other: u32) -> usize {
    (cursor.wrapping_sub(other) as i32).max(0) as usize
}

impl Ledger {
    /// A ledger as it would be after this many bytes had passed each way.
    #[cfg(test)]
    pub(super) fn starting_at(cursor: u32) -> Self {
        let report = Report { written: cursor, consumed: cursor, ..Report::default() };
        Self { mine: report, reported: report, peer: report, acknowledged: cursor, ..Self::default() }
    }

    /// Starts on the first connection.
    pub fn begin(&mut self, carrier: &impl Carrier) -> Result<(), Broken> {
        self.head = None;
        let first = self.mine.written.wrapping_sub(self.kept as u32);
        let sent = carrier.send(&[&first.to_be_bytes()], 0, CURSOR_LEN);
        carrier.keep(0);
        if sent == CURSOR_LEN { Ok(()) } else { Err(Broken) }
    }

    /// Moves from a connection that has failed to its replacement.
    pub fn resume<C: Carrier>(&mut self, failed: &C, new: &C) -> Result<(), Broken> {
        self.backlog = self.last(failed, self.kept);
        self.begin(new)?;
        self.report(new);
        Ok(())
    }

    fn report(&mut self, carrier: &impl Carrier) {
        self.reported = self.mine;
        carrier.set_note(self.mine.to_bytes());
    }

    pub fn publish(&mut self, carrier: &impl Carrier, notes: Notes) {
        self.mine.notes = notes;
        if !notes.sending.is_on_lane() {
            self.acknowledged = self.mine.written;
        }
        self.report(carrier);
    }

    /// Whether our notes, and every byte before them, have reached the peer.
    pub fn is_delivered(&self, carrier: &impl Carrier) -> bool {
        carrier.notes().0 && self.backlog.is_empty()
    }

    /// Checks the peer's latest report, takes it in, and answers its question if it has a new one.
    pub fn take_report(&mut self, carrier: &impl Carrier) -> Result<(), Broken> {
        let Some(bytes) = carrier.notes().1 else { return Ok(()) };
        let report = Report::parse(bytes).ok_or(Broken)?;
        let (sending, cursor) = (self.mine.notes.sending, report.consumed);
        if sending.is_on_lane() && report.notes.reading.round == sending.round {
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
            self.report(carrier);
        }
        Ok(())
    }

    /// Gives a new connection more of the bytes that the old one may have lost, and forgets acknowledged bytes.
    pub fn replay(&mut self, carrier: &impl Carrier) {
        if !self.backlog.is_empty() {
            self.backlog.drain(..carrier.send(&[&self.backlog], 0, usize::MAX));
            if self.backlog.is_empty() {
                // A delivered note must vouch for these bytes too.
                self.report(carrier);
            }
        }
        self.kept = self.unacknowledged().clamp(self.backlog.len(), self.kept);
        carrier.keep(self.kept - self.backlog.len());
    }

    /// `is_delivered` must have been sampled before the last [`Self::take_report`].
    pub fn view(&self, is_delivered: bool, health: Health, has_unread: bool) -> View {
        View {
            is_delivered,
            peer: self.peer.notes,
            health,
            has_pending: has_unread || past(self.peer.written, self.mine.consumed) > 0,
            has_unread,
            is_immediate: false,
            patience: Patience::Fresh,
        }
    }

    pub fn peer_notes(&self) -> Notes {
        self.peer.notes
    }

    #[inline]
    pub fn write(&mut self, carrier: &impl Carrier, data: &[&[u8]], skip: usize, limit: usize) -> usize {
        if !self.backlog.is_empty() {
            return 0;
        }
        let sent = carrier.send(data, skip, limit.min(WINDOW - self.kept));
        self.kept += sent;
        self.mine.written = self.mine.written.wrapping_add(sent as u32);
        sent
    }

    /// Whether the window has enough room to be worth waking a writer for.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.backlog.is_empty() && self.kept <= WINDOW - WINDOW / 4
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
    pub fn has_unconsumed(&mut self, carrier: &impl Carrier) -> Option<bool> {
        if self.peer.answer != self.mine.question {
            return None;
        }
        match self.asked_at.take() {
            _ if self.acknowledged == self.mine.written => return Some(false),
            Some(written) if past(written, self.acknowledged) > 0 => return Some(true),
            _ => (self.asked_at, self.mine.question) = (Some(self.mine.written), !self.mine.question),
        }
        self.report(carrier);
        None
    }

    /// The bytes that the peer had not consumed, as of its last report.
    pub fn recall(&self, carrier: &impl Carrier) -> Vec<u8> {
        self.last(carrier, self.unacknowledged())
    }

    /// The last `len` of the bytes that are kept.
    fn last(&self, carrier: &impl Carrier, len: usize) -> Vec<u8> {
        let mut bytes = carrier.recall(len.saturating_sub(self.backlog.len()));
        bytes.extend(&self.backlog[self.backlog.len().saturating_sub(len)..]);
        bytes
    }

    /// Whether the connection's next byte is the next one for the program.
    #[inline]
    pub fn is_aligned(&self) -> bool {
        self.head == Some(self.mine.consumed)
    }

    /// Takes from the connection what comes before our cursor, and returns [`Self::is_aligned`].
    pub fn align(&mut self, carrier: &impl Carrier) -> bool {
        if self.head.is_none() && carrier.unread() >= CURSOR_LEN {
            let mut cursor = [0; CURSOR_LEN];
            carrier.take(&mut cursor);
            self.head = Some(u32::from_be_bytes(cursor));
        }
        if let Some(head) = &mut self.head {
            *head = head.wrapping_add(carrier.discard(past(self.mine.consumed, *head)) as u32);
        }
        self.is_aligned()
    }

    /// The program has consumed `len` bytes from the connection, which was aligned.
    #[inline]
    pub fn handle_consumed(&mut self, carrier: &impl Carrier, len: usize) {
        self.mine.consumed = self.mine.consumed.wrapping_add(len as u32);
        self.head = Some(self.mine.consumed);
        if self.mine.consumed.wrapping_sub(self.reported.consumed) >= REPORT_EVERY {
            self.report(carrier);
        }
    }

    /// Moves our cursor past all that the peer had written as of its last report. [`Self::align`] discards it.
    pub fn skip(&mut self) {
        let unconsumed = past(self.peer.written, self.mine.consumed);
        self.mine.consumed = self.mine.consumed.wrapping_add(unconsumed as u32);
    }
}
