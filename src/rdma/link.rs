//! A lane's link over RDMA: a stream connection that is dialled again when its queue pair fails.
//!
//! [`Ledger`] does the bookkeeping that carries the bytes from one connection to the next.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::connection::Connection;
use super::rendezvous::Handle;
use crate::lane::link::{Link, Observer, Rendezvous, RendezvousResult, tell_change};
use crate::proto::lane::handshake::Ends;
use crate::proto::lane::{Carrier, Health, Ledger, NOTES_LEN, Notes, Stage, View};
use crate::rdma::{Description, Peer, Take, Transport};
use crate::runtime::notify::{Events, READABLE, Watcher};
use crate::status::{self, Reason};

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

pub fn find_peer(
    ends: Ends,
    deadline: Instant,
    observer: Weak<dyn Observer>,
) -> Result<Box<dyn Rendezvous>, Reason> {
    Ok(Box::new(First(Handle::start(ends, deadline, false, RendezvousResult::new(observer))?, ends)))
}

impl Rendezvous for First {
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
    ledger: Ledger,
}

impl Carrier for Connection {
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
        self.receive(&mut [into], 0, CONSUME);
    }

    fn discard(&self, len: usize) -> usize {
        Connection::discard(self, len)
    }

    fn set_note(&self, note: [u8; NOTES_LEN]) {
        Connection::set_note(self, note);
    }

    fn notes(&self) -> (bool, Option<[u8; NOTES_LEN]>) {
        Connection::notes(self)
    }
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
            ledger: Ledger::default(),
        };
        link.watch_connection();
        link.is_broken = link.ledger.begin(&*link.connection).is_err();
        link
    }

    fn watch_connection(&mut self) {
        self.connected_at = Instant::now();
        self.connection.set_keepalive((!self.ends.is_client).then_some(PROBE_EVERY));
        self.relay.is_discarding.store(true, SeqCst);
        self.connection.source().subscribe(self.relay.clone());
    }

    /// Takes from the connection what comes before our cursor. True if the next byte is ours to read.
    #[inline]
    fn align(&mut self) -> bool {
        if self.ledger.is_aligned() && !self.relay.is_discarding.load(SeqCst) {
            return true;
        }
        self.relay.is_discarding.store(true, SeqCst);
        let is_aligned = self.ledger.align(&*self.connection);
        self.relay.is_discarding.store(!is_aligned, SeqCst);
        if is_aligned && self.connection.status().unread > 0 {
            self.relay.tell_data();
        }
        is_aligned
    }

    fn mind_connection(&mut self) {
        let (now, state) = (Instant::now(), self.connection.status().peer);
        if state == Peer::Open || self.is_broken {
            return;
        }
        let has_left = state != (Peer::Reset { complete: false })
            || self.ledger.peer_notes().sending.stage == Stage::Absent;
        if has_left || self.connection.device.is_gone() {
            return self.lose();
        }
        if self.redial.is_none() {
            status::log(format_args!("lost the RDMA link to {}; dialling again", self.ends.peer));
            self.failures = if now - self.connected_at < STEADY { self.failures + 1 } else { 1 };
            let (deadline, slot) = (now + REDIAL_LIMIT, RendezvousResult::new(self.relay.observer.clone()));
            self.redial =
                Handle::start(self.ends, deadline, true, slot).ok().map(|handle| (handle, deadline));
        }
        let Some((handle, deadline)) = &mut self.redial else { return self.lose() };
        // TCP tells of a peer's death, unless the peer has sent its FIN already.
        if self.connection.is_peer_in_reach() && self.ledger.peer_notes().sending.is_retired {
            *deadline = (now + REDIAL_LIMIT_IN_REACH).min(*deadline);
        }
        match handle.slot.take() {
            Some(Ok(connection)) => {
                self.connection.source().clear();
                let failed = std::mem::replace(&mut self.connection, connection);
                self.redial = None;
                self.watch_connection();
                self.is_broken |= self.ledger.resume(&*failed, &*self.connection).is_err();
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
        let was_delivered = self.ledger.is_delivered(&*self.connection);
        self.relay.has_news.store(false, SeqCst);
        self.connection.device.drain();
        let was_open = self.connection.status().peer == Peer::Open;
        if self.ledger.take_report(&*self.connection).is_err() {
            self.lose();
        }
        if !was_open {
            self.mind_connection();
        }
        self.ledger.replay(&*self.connection);
        let has_unread = self.unread() > 0;
        let health = if self.is_broken { Health::Broken } else { Health::Up };
        self.ledger.view(was_delivered && was_open, health, has_unread)
    }

    fn is_down(&self) -> bool {
        self.redial.is_some()
    }

    fn is_unreliable(&self) -> bool {
        self.failures >= MAX_FAILURES
    }

    fn publish(&mut self, notes: Notes) {
        self.ledger.publish(&*self.connection, notes);
    }

    fn lose(&mut self) {
        (self.is_broken, self.redial) = (true, None);
        self.relay.has_news.store(true, SeqCst);
    }

    fn want(&self, _: bool, _: bool) {}

    fn write(&mut self, data: &[&[u8]], skip: usize, limit: usize) -> usize {
        self.ledger.write(&*self.connection, data, skip, limit)
    }

    fn is_writable(&mut self) -> bool {
        self.ledger.has_room() && self.connection.is_writable()
    }

    fn acknowledged(&mut self) -> u32 {
        self.ledger.acknowledged()
    }

    fn has_unconsumed(&mut self) -> Option<bool> {
        self.ledger.has_unconsumed(&*self.connection)
    }

    fn recall(&mut self) -> Vec<u8> {
        self.ledger.recall(&*self.connection)
    }

    fn unread(&mut self) -> usize {
        if self.align() { self.connection.status().unread } else { 0 }
    }

    fn read(&mut self, into: &mut [&mut [u8]], skip: usize, take: Take) -> usize {
        let got = if self.align() { self.connection.receive(into, skip, take).0 } else { 0 };
        if take.consume && got > 0 {
            self.ledger.handle_consumed(&*self.connection, got);
        }
        got
    }

    fn skip(&mut self) {
        self.ledger.skip();
        self.align();
    }

    fn description(&self) -> Option<&Description> {
        Some(self.connection.description())
    }
}
