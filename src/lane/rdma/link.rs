//! A lane's link over RDMA: a stream connection that is dialled again when its queue pair fails.
//!
//! [`ReplayState`] does the bookkeeping that carries the bytes from one connection to the next.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::rendezvous::Search;
use crate::lane::link::{Link, Observer, Rendezvous, tell_change};
use crate::proto::lane::handshake::Ends;
use crate::proto::lane::{Health, LaneStatus, REPORT_LEN, ReliableStream, ReplayState, Stage, View};
use crate::rdma::{Connection, Description, Peer, Take, Transport};
use crate::runtime::notify::{Events, READABLE, Watcher};
use crate::status::{self, Reason};

/// How long a failed link is dialled again. The shorter limit applies when the peer's host still answers, and TCP
/// could not tell us that the peer's process has died.
const REDIAL_LIMIT: Duration = Duration::from_secs(120);
const REDIAL_LIMIT_IF_REACHABLE: Duration = Duration::from_secs(15);
/// A link is unreliable once this many connections in a row have failed within [`STABLE_AFTER`] of being set up.
const MAX_FAILURES: u32 = 3;
const STABLE_AFTER: Duration = Duration::from_secs(30);
/// Only the server can dial again, and the client's disconnect message can be lost in the outage that broke its queue
/// pair. The server therefore probes an idle connection.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(60);
const CONSUME: Take = Take { copy: true, consume: true };

/// The search for a lane's first connection.
struct FirstRendezvous(Search, Ends);

/// Starts the search for the other end of the TCP connection `ends`.
pub fn find_peer(
    ends: Ends,
    deadline: Instant,
    observer: Weak<dyn Observer>,
) -> Result<Box<dyn Rendezvous>, Reason> {
    Ok(Box::new(FirstRendezvous(Search::start(ends, deadline, false, observer)?, ends)))
}

impl Rendezvous for FirstRendezvous {
    fn poll(&mut self) -> Option<Result<Box<dyn Link>, Reason>> {
        let observer = self.0.result.observer.clone();
        Some(
            self.0
                .result
                .take()?
                .map(|connection| Box::new(RdmaLink::new(connection, self.1, observer)) as _),
        )
    }
}

/// Passes a connection's events on to the lane.
struct EventForwarder {
    observer: Weak<dyn Observer>,
    has_news: AtomicBool,
    /// The bytes that arrive next are a cursor or repeated bytes, so the lane must not take them for new data.
    is_discarding: AtomicBool,
}

impl EventForwarder {
    fn notify_data(&self) {
        if let Some(observer) = self.observer.upgrade() {
            observer.handle_data();
        }
    }
}

impl Watcher for EventForwarder {
    fn notify(self: Arc<Self>, events: Events) {
        let is_discarding = self.is_discarding.load(SeqCst);
        if events & READABLE != 0 && !is_discarding {
            self.notify_data();
        }
        if events != READABLE || is_discarding {
            self.has_news.store(true, SeqCst);
            tell_change(&self.observer);
        }
    }
}

struct RdmaLink {
    ends: Ends,
    forwarder: Arc<EventForwarder>,
    connection: Arc<Connection>,
    /// While the connection is down, this holds the search for a new one and that search's deadline.
    redial: Option<(Search, Instant)>,
    is_broken: bool,
    connected_at: Instant,
    recent_failures: u32,
    replay: ReplayState,
}

impl ReliableStream for Connection {
    #[inline]
    fn send(&self, data: &[&[u8]], skip: usize, limit: usize) -> usize {
        self.send_up_to(data, skip, limit)
    }

    fn keep(&self, len: usize) {
        Connection::keep(self, len);
    }

    fn recall(&self, len: usize) -> Vec<u8> {
        Connection::recall(self, len)
    }

    fn unread(&self) -> usize {
        self.status().unread
    }

    fn take(&self, into: &mut [u8]) {
        self.read(&mut [into], 0, CONSUME);
    }

    fn discard(&self, len: usize) -> usize {
        Connection::discard(self, len)
    }

    fn send_report(&self, report: [u8; REPORT_LEN]) {
        self.send_to_mailbox(report);
    }

    fn reports(&self) -> (bool, Option<[u8; REPORT_LEN]>) {
        self.mailbox()
    }
}

impl RdmaLink {
    fn new(connection: Arc<Connection>, ends: Ends, observer: Weak<dyn Observer>) -> Self {
        let mut link = Self {
            ends,
            forwarder: Arc::new(EventForwarder {
                observer,
                has_news: true.into(),
                is_discarding: true.into(),
            }),
            connection,
            redial: None,
            is_broken: false,
            connected_at: Instant::now(),
            recent_failures: 0,
            replay: ReplayState::default(),
        };
        link.watch_connection();
        link.is_broken = link.replay.begin(&*link.connection).is_err();
        link
    }

    fn watch_connection(&mut self) {
        self.connected_at = Instant::now();
        self.connection.set_keepalive((!self.ends.is_client).then_some(KEEPALIVE_INTERVAL));
        self.forwarder.is_discarding.store(true, SeqCst);
        self.connection.source().subscribe(self.forwarder.clone());
    }

    /// Discards what comes before our cursor on the connection. Returns true if the next byte is for the program.
    #[inline]
    fn align(&mut self) -> bool {
        (self.replay.is_aligned() && !self.forwarder.is_discarding.load(SeqCst)) || self.discard_repeated()
    }

    #[cold]
    fn discard_repeated(&mut self) -> bool {
        self.forwarder.is_discarding.store(true, SeqCst);
        let is_aligned = self.replay.align(&*self.connection);
        self.forwarder.is_discarding.store(!is_aligned, SeqCst);
        if is_aligned && self.connection.status().unread > 0 {
            self.forwarder.notify_data();
        }
        is_aligned
    }

    /// Starts or continues the search for a new connection, unless the peer has left on purpose.
    fn recover_connection(&mut self) {
        let (now, state) = (Instant::now(), self.connection.status().peer);
        if state == Peer::Open || self.is_broken {
            return;
        }
        let has_left = state != (Peer::Reset { complete: false })
            || self.replay.peer_status().sending.stage == Stage::Absent;
        if has_left || self.connection.device.is_gone() {
            return self.lose();
        }
        if self.redial.is_none() {
            status::log(format_args!("lost the RDMA link to {}; dialling again", self.ends.peer));
            self.recent_failures =
                if now - self.connected_at < STABLE_AFTER { self.recent_failures + 1 } else { 1 };
            let (deadline, observer) = (now + REDIAL_LIMIT, self.forwarder.observer.clone());
            self.redial =
                Search::start(self.ends, deadline, true, observer).ok().map(|search| (search, deadline));
        }
        let Some((search, deadline)) = &mut self.redial else { return self.lose() };
        // TCP tells of a peer's death, unless the peer has sent its FIN already.
        if self.connection.is_peer_reachable() && self.replay.peer_status().sending.is_last_round {
            *deadline = (now + REDIAL_LIMIT_IF_REACHABLE).min(*deadline);
        }
        match search.result.take() {
            Some(Ok(connection)) => {
                self.connection.source().clear();
                let failed = std::mem::replace(&mut self.connection, connection);
                self.redial = None;
                self.watch_connection();
                self.is_broken |= self.replay.resume(&*failed, &*self.connection).is_err();
                self.forwarder.clone().notify(!0);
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
        self.forwarder.has_news.load(SeqCst)
    }

    fn view(&mut self) -> View {
        // Delivery is sampled first, so that the peer's report is at least as new as the delivery of ours.
        let was_delivered = self.replay.is_delivered(&*self.connection);
        self.forwarder.has_news.store(false, SeqCst);
        self.connection.device.drain();
        let was_open = self.connection.status().peer == Peer::Open;
        if self.replay.take_report(&*self.connection).is_err() {
            self.lose();
        }
        if !was_open {
            self.recover_connection();
        }
        self.replay.replay(&*self.connection);
        let has_unread = self.unread() > 0;
        let health = if self.is_broken { Health::Broken } else { Health::Up };
        self.replay.view(was_delivered && was_open, health, has_unread)
    }

    fn is_down(&self) -> bool {
        self.redial.is_some()
    }

    fn is_unreliable(&self) -> bool {
        self.recent_failures >= MAX_FAILURES
    }

    fn publish(&mut self, status: LaneStatus) {
        self.replay.publish(&*self.connection, status);
    }

    fn lose(&mut self) {
        self.is_broken = true;
        self.redial = None;
        self.forwarder.has_news.store(true, SeqCst);
    }

    fn write(&mut self, data: &[&[u8]], skip: usize, limit: usize) -> usize {
        self.replay.write(&*self.connection, data, skip, limit)
    }

    fn is_writable(&mut self) -> bool {
        self.replay.has_room() && self.connection.is_writable()
    }

    fn acknowledged(&mut self) -> u32 {
        self.replay.acknowledged()
    }

    fn has_unconsumed(&mut self) -> Option<bool> {
        self.replay.has_unconsumed(&*self.connection)
    }

    fn recall(&mut self) -> Vec<u8> {
        self.replay.recall(&*self.connection)
    }

    fn unread(&mut self) -> usize {
        if self.align() { self.connection.status().unread } else { 0 }
    }

    fn read(&mut self, into: &mut [&mut [u8]], skip: usize, take: Take) -> usize {
        let got = if self.align() { self.connection.read(into, skip, take) } else { 0 };
        if take.consume && got > 0 {
            self.replay.handle_consumed(&*self.connection, got);
        }
        got
    }

    fn skip(&mut self) {
        self.replay.skip();
        self.align();
    }

    fn description(&self) -> Option<&Description> {
        Some(self.connection.description())
    }
}
