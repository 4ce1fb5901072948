//! A lane's link over RDMA: a stream connection that is dialled again when its queue pair fails.
//!
//! Each connection starts, both ways, with the cursor of its first byte. The sender replays what it has
//! kept, and the reader discards what it has had.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::connection::Connection;
use super::meeting::Handle;
use crate::proto::lane::greeting::Ends;
use crate::proto::lane::{Health, Notes, Patience, Report, Stage, View, WINDOW};
use crate::runtime::notify::{Events, READABLE, Watcher};
use crate::status::{self, Reason};
use crate::transport::link::{Link, Mailslot, Meeting, Observer, tell_change};
use crate::transport::{Description, Peer, Take, Transport};

/// A reader reports its cursor after this many bytes.
const REPORT_EVERY: u32 = WINDOW as u32 / 4;
/// How long a failed link is dialled again; and how long if the peer may have died unnoticed.
const REDIAL_LIMIT: Duration = Duration::from_secs(120);
const REDIAL_LIMIT_IN_REACH: Duration = Duration::from_secs(15);
/// A link is unreliable once it has failed this often, each time within so long of being set up.
const MAX_FAILURES: u32 = 3;
const STEADY: Duration = Duration::from_secs(30);
/// A client's word that its queue pair has failed can be lost with its link, and only the server can dial.
const PROBE_EVERY: Duration = Duration::from_secs(60);
const CONSUME: Take = Take { copy: true, consume: true };

struct First(Handle, Ends);

pub fn meet(ends: Ends, deadline: Instant, observer: Weak<dyn Observer>) -> Result<Box<dyn Meeting>, Reason> {
    Ok(Box::new(First(Handle::start(ends, deadline, false, Mailslot::new(observer))?, ends)))
}

impl Meeting for First {
    fn poll(&mut self) -> Option<Result<Box<dyn Link>, Reason>> {
        let observer = self.0.slot.observer.clone();
        Some(self.0.slot.take()?.map(|connection| Box::new(RdmaLink::new(connection, self.1, observer)) as _))
    }
}

/// Passes a connection's events on to the lane.
struct Relay {
    observer: Weak<dyn Observer>,
    has_news: AtomicBool,
    /// Arrivals are the link's own business for now.
    is_discarding: AtomicBool,
}

impl Relay {
    fn tell_data(&self) {
        self.observer.upgrade().into_iter().for_each(|observer| observer.handle_data());
    }
}

impl Watcher for Relay {
    fn notify(self: Arc<Self>, events: Events) {
        let is_discarding = self.is_discarding.load(SeqCst);
        if events & READABLE != 0 && !is_discarding {
            self.tell_data();
        }
        if events != READABLE || is_discarding {
            self.has_news.store(true, SeqCst);
            tell_change(&self.observer);
        }
    }
}

struct RdmaLink {
    ends: Ends,
    relay: Arc<Relay>,
    connection: Arc<Connection>,
    /// While the connection is down: the search for a new one, and when to give it up.
    redial: Option<(Handle, Instant)>,
    is_broken: bool,
    connected_at: Instant,
    failures: u32,
    /// What we had written when we last asked for the peer's cursor.
    asked_at: Option<u32>,

    /// Our notes and cursors; and the last of them that the connection was given.
    mine: Report,
    reported: Report,
    peer: Report,
    acknowledged: u32,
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

impl RdmaLink {
    fn new(connection: Arc<Connection>, ends: Ends, observer: Weak<dyn Observer>) -> Self {
        let mut link = Self {
            ends,
            relay: Arc::new(Relay { observer, has_news: true.into(), is_discarding: true.into() }),
            connection,
            redial: None,
            is_broken: false,
            connected_at: Instant::now(),
            failures: 0,
            asked_at: None,
            mine: Report::default(),
            reported: Report::default(),
            peer: Report::default(),
            acknowledged: 0,
            kept: 0,
            backlog: Vec::new(),
            head: None,
        };
        link.begin();
        link
    }

    fn begin(&mut self) {
        (self.head, self.connected_at) = (None, Instant::now());
        self.connection.set_keepalive((!self.ends.is_client).then_some(PROBE_EVERY));
        self.relay.is_discarding.store(true, SeqCst);
        self.connection.source().subscribe(self.relay.clone());
        let first = self.mine.written.wrapping_sub(self.kept as u32);
        self.is_broken |= self.connection.send(&[&first.to_be_bytes()], 0) != 4;
        self.connection.keep(0);
    }

    fn report(&mut self) {
        self.reported = self.mine;
        self.connection.set_note(self.mine.to_bytes());
    }

    fn replay(&mut self) {
        if !self.backlog.is_empty() {
            self.backlog.drain(..self.connection.send(&[&self.backlog], 0));
            if self.backlog.is_empty() {
                // So that a delivered note vouches for these bytes too.
                self.report();
            }
        }
        self.kept = past(self.mine.written, self.acknowledged).clamp(self.backlog.len(), self.kept);
        self.connection.keep(self.kept - self.backlog.len());
    }

    /// The last `len` of the bytes that are kept.
    fn last(&self, len: usize) -> Vec<u8> {
        let mut bytes = self.connection.recall(len.saturating_sub(self.backlog.len()));
        bytes.extend(&self.backlog[self.backlog.len().saturating_sub(len)..]);
        bytes
    }

    /// Takes from the connection what comes before our cursor. True if the next byte is ours to read.
    #[inline]
    fn align(&mut self) -> bool {
        if self.head == Some(self.mine.consumed) && !self.relay.is_discarding.load(SeqCst) {
            return true;
        }
        self.relay.is_discarding.store(true, SeqCst);
        if self.head.is_none() && self.connection.status().unread >= 4 {
            let mut cursor = [0; 4];
            self.connection.receive(&mut [&mut cursor], 0, CONSUME);
            self.head = Some(u32::from_be_bytes(cursor));
        }
        if let Some(head) = &mut self.head {
            *head = head.wrapping_add(self.connection.discard(past(self.mine.consumed, *head)) as u32);
        }
        let is_aligned = self.head == Some(self.mine.consumed);
        self.relay.is_discarding.store(!is_aligned, SeqCst);
        if is_aligned && self.connection.status().unread > 0 {
            self.relay.tell_data();
        }
        is_aligned
    }

    fn take_notes(&mut self, bytes: Option<[u8; crate::proto::lane::NOTES_LEN]>) {
        let Some(report) = bytes.map(Report::parse) else { return };
        let Some(report) = report else { return self.lose() };
        let (sending, cursor) = (self.mine.notes.sending, report.consumed);
        if sending.is_on_lane() && report.notes.reading.round == sending.round {
            if cursor.wrapping_sub(self.acknowledged) as usize > past(self.mine.written, self.acknowledged) {
                return self.lose();
            }
            self.acknowledged = cursor;
        }
        if past(report.written, self.mine.consumed) > WINDOW {
            return self.lose();
        }
        self.peer = report;
        if std::mem::replace(&mut self.mine.answer, report.question) != report.question {
            self.report();
        }
    }

    fn mind_connection(&mut self) {
        let (now, state) = (Instant::now(), self.connection.status().peer);
        if state == Peer::Open || self.is_broken {
            return;
        }
        let has_left =
            state != (Peer::Reset { complete: false }) || self.peer.notes.sending.stage == Stage::Absent;
        if has_left || self.connection.device.is_gone() {
            return self.lose();
        }
        if self.redial.is_none() {
            status::log(format_args!("lost the RDMA link to {}; dialling again", self.ends.peer));
            self.failures = if now - self.connected_at < STEADY { self.failures + 1 } else { 1 };
            let (deadline, slot) = (now + REDIAL_LIMIT, Mailslot::new(self.relay.observer.clone()));
            self.redial =
                Handle::start(self.ends, deadline, true, slot).ok().map(|handle| (handle, deadline));
        }
        let Some((handle, deadline)) = &mut self.redial else { return self.lose() };
        // TCP tells of a peer's death, unless the peer has sent its FIN already.
        if self.connection.is_peer_in_reach() && self.peer.notes.sending.is_retired {
            *deadline = (now + REDIAL_LIMIT_IN_REACH).min(*deadline);
        }
        match handle.slot.take() {
            Some(Ok(connection)) => {
                self.connection.source().clear();
                self.backlog = self.last(self.kept);
                (self.connection, self.redial) = (connection, None);
                self.begin();
                self.report();
                self.relay.clone().notify(!0);
            }
            None if now < *deadline => {}
            _ => self.lose(),
        }
    }
}

impl Drop for RdmaLink {
    fn drop(&mut self) {
        self.connection.source().clear();
        // A close with bytes unread would look like a failure, and be dialled again.
        self.connection.shutdown(false);
        self.connection.close(false);
    }
}

impl Link for RdmaLink {
    fn has_news(&self) -> bool {
        self.relay.has_news.load(SeqCst)
    }

    fn view(&mut self) -> View {
        // In this order, so that the peer's notes are at least as new as the delivery of ours.
        let was_delivered = self.connection.notes().0 && self.backlog.is_empty();
        self.relay.has_news.store(false, SeqCst);
        self.connection.device.drain();
        let was_open = self.connection.status().peer == Peer::Open;
        self.take_notes(self.connection.notes().1);
        if !was_open {
            self.mind_connection();
        }
        self.replay();
        let has_unread = self.unread() > 0;
        View {
            is_delivered: was_delivered && was_open,
            peer: self.peer.notes,
            health: if self.is_broken { Health::Broken } else { Health::Up },
            has_pending: has_unread || past(self.peer.written, self.mine.consumed) > 0,
            has_unread,
            is_immediate: false,
            patience: Patience::Fresh,
        }
    }

    fn is_down(&self) -> bool {
        self.redial.is_some()
    }

    fn is_unreliable(&self) -> bool {
        self.failures >= MAX_FAILURES
    }

    fn publish(&mut self, notes: Notes) {
        self.mine.notes = notes;
        if !notes.sending.is_on_lane() {
            self.acknowledged = self.mine.written;
        }
        self.report();
    }

    fn lose(&mut self) {
        (self.is_broken, self.redial) = (true, None);
        self.relay.has_news.store(true, SeqCst);
    }

    fn want(&self, _: bool, _: bool) {}

    fn write(&mut self, data: &[&[u8]], skip: usize, limit: usize) -> usize {
        if !self.backlog.is_empty() {
            return 0;
        }
        let sent = self.connection.send_up_to(data, skip, limit.min(WINDOW - self.kept));
        self.kept += sent;
        self.mine.written = self.mine.written.wrapping_add(sent as u32);
        sent
    }

    fn is_writable(&mut self) -> bool {
        let has_room = self.backlog.is_empty() && self.kept <= WINDOW - WINDOW / 4;
        has_room && self.connection.is_writable()
    }

    fn acknowledged(&mut self) -> u32 {
        self.acknowledged
    }

    fn has_unconsumed(&mut self) -> Option<bool> {
        if self.peer.answer != self.mine.question {
            return None;
        }
        match self.asked_at.take() {
            _ if self.acknowledged == self.mine.written => return Some(false),
            Some(written) if past(written, self.acknowledged) > 0 => return Some(true),
            _ => (self.asked_at, self.mine.question) = (Some(self.mine.written), !self.mine.question),
        }
        self.report();
        None
    }

    fn recall(&self) -> Vec<u8> {
        self.last(past(self.mine.written, self.acknowledged))
    }

    fn unread(&mut self) -> usize {
        if self.align() { self.connection.status().unread } else { 0 }
    }

    fn read(&mut self, into: &mut [&mut [u8]], skip: usize, take: Take) -> usize {
        let got = if self.align() { self.connection.receive(into, skip, take).0 } else { 0 };
        if take.consume && got > 0 {
            self.mine.consumed = self.mine.consumed.wrapping_add(got as u32);
            self.head = Some(self.mine.consumed);
            if self.mine.consumed.wrapping_sub(self.reported.consumed) >= REPORT_EVERY {
                self.report();
            }
        }
        got
    }

    fn skip(&mut self) {
        self.mine.consumed =
            self.mine.consumed.wrapping_add(past(self.peer.written, self.mine.consumed) as u32);
        self.align();
    }

    fn description(&self) -> Option<&Description> {
        Some(self.connection.description())
    }
}
