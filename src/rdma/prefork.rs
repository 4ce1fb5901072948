//! A listener that several processes hold, as in a prefork server.
//!
//! Only the process that opened an RDMA CM channel can use it, so one *owner* has the port. It puts a
//! *ticket* for each request in a queue that all holders inherited. The worker that takes one makes the
//! queue pair in its own context, and has the owner send the reply. They talk over a *link*, which a
//! worker sets up by passing one end through the owner's *door*. When the owner exits, another holder
//! binds the port and puts up a new door.
//!
//! All these processes are forks of one image, so the messages need no version.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use libc::{POLLHUP, POLLIN, POLLOUT};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::accept_queue::{self, REQUEST_LIFETIME, Waiting};
use super::connection::Connection;
use super::listener::Listener;
use super::manager::{Control, Manager, Open};
use super::{Key, new_key};
use crate::cm::steps::{Id, Offer, Request};
use crate::proto::sdp::wire::HELLO_ACK_LEN;
use crate::rdma::{Protocol, Tuning};
use crate::runtime::progress::{self, PollSet};
use crate::sys::own_fd::AtFork;
use crate::sys::packet::Port;
use crate::sys::{Errno, Result, kernel, process};

/// Workers let this pass before they bid for the port, so that their master, which outlives them, wins.
const WORKER_DELAY: Duration = Duration::from_millis(20);
const FIRST_RETRY: Duration = Duration::from_millis(2);
const LAST_RETRY: Duration = Duration::from_secs(1);

/// The socket pair that every holder inherits. Tickets travel from `give` to `take`. The other way it
/// holds one message, which is only ever peeked at: the owner's name and door.
pub(super) struct Share {
    give: Arc<Port>,
    pub take: Port,
}

/// Names one process's term as owner: its pid and a key.
type Term = [u64; 2];

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Ticket {
    term: Term,
    key: Key,
    offer: Offer,
}

/// A message on a link.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Note {
    kind: u32,
    queue_pair: u32,
    ticket: Key,
    is_sdp: u16,
    hello_len: u16,
    hello: [u8; HELLO_ACK_LEN],
}

impl Note {
    /// To the owner: send this reply.
    const ACCEPT: u32 = 1;
    /// To a worker: the peer has confirmed.
    const ESTABLISHED: u32 = 2;
    /// Either way: the connection is over.
    const END: u32 = 3;
    /// To a worker: there is a new ticket.
    const OFFERED: u32 = 4;

    fn new(kind: u32, ticket: Key) -> Self {
        Self { kind, ticket, ..Self::new_zeroed() }
    }
}

/// This process's part in a shared listener.
#[derive(Default)]
pub(super) struct Membership {
    term: Term,
    /// The owner's: the inside of the door, and its end of the ticket queue.
    office: Option<(Port, Arc<Port>)>,
    /// A worker's link to the owner.
    link: Option<Key>,
    retry: Duration,
}

impl Membership {
    /// Whether this is the owner, and some process can still take tickets.
    pub fn is_needed_by_others(&self) -> bool {
        self.office.as_ref().is_some_and(|(_, give)| kernel::events_now(give.fd(), 0) & POLLHUP == 0)
    }
}

/// A request or an id that the owner holds for the workers.
pub(super) enum Loan {
    Offered { accept_queue: Key, request: Box<Request> },
    Accepted { link: Key, id: Id },
}

impl Loan {
    pub fn id(&mut self) -> Option<&mut Id> {
        match self {
            Self::Offered { request, .. } => request.id_mut(),
            Self::Accepted { id, .. } => Some(id),
        }
    }
}

pub(super) struct Link {
    port: Port,
    accept_queue: Key,
    /// This is the owner's end.
    leads_to_worker: bool,
    unsent: VecDeque<Note>,
    /// A worker's connections, by ticket.
    borrowed: BTreeMap<Key, Key>,
}

impl Link {
    fn new(port: Port, accept_queue: Key, leads_to_worker: bool) -> Self {
        Self { port, accept_queue, leads_to_worker, unsent: VecDeque::new(), borrowed: BTreeMap::new() }
    }

    fn send(&mut self, note: Note) {
        self.unsent.push_back(note);
        self.flush();
        if self.unsent.len() == 1 {
            progress::kick();
        }
    }

    /// A link whose other end has gone is noticed when it is read.
    fn flush(&mut self) {
        while self.unsent.front().is_some_and(|note| self.port.send(note, None) != Err(Errno::AGAIN)) {
            self.unsent.pop_front();
        }
    }
}

// The owner's side.
impl Manager {
    /// Prepares a listener that this process owns for its first fork.
    pub(super) fn share(&mut self, listener: &Listener) -> Result<()> {
        let mut state = listener.state.lock();
        if state.share.is_none()
            && let Some(accept_queue) = self.accept_queues.get_mut(&listener.key)
        {
            let (give, take) = Port::pair(AtFork::Keep)?;
            let share = Share { give: Arc::new(give), take };
            accept_queue.membership = take_office(&share)?;
            state.share = Some(share);
        }
        Ok(())
    }

    pub(super) fn has_workers(&self, queue_key: Key) -> bool {
        self.links.values().any(|link| link.leads_to_worker && link.accept_queue == queue_key)
    }

    /// Puts a request in the queue. Returns it if the queue is full.
    pub(super) fn offer(&mut self, queue_key: Key, waiting: Waiting) -> Option<Box<Waiting>> {
        let accept_queue = self.accept_queues.get_mut(&queue_key)?;
        let ticket =
            Ticket { term: accept_queue.membership.term, key: waiting.key, offer: waiting.request.offer };
        if accept_queue.membership.office.as_ref()?.1.send(&ticket, None).is_err() {
            return Some(Box::new(waiting));
        }
        accept_queue.in_progress += 1;
        accept_queue.listener.announce(|state| state.may_have_ticket = true);
        self.timers.set(waiting.key, Some(waiting.since + REQUEST_LIFETIME));
        self.loans.insert(
            waiting.key,
            Loan::Offered { accept_queue: queue_key, request: Box::new(waiting.request) },
        );
        for link in
            self.links.values_mut().filter(|link| link.leads_to_worker && link.accept_queue == queue_key)
        {
            if !link.unsent.iter().any(|note| note.kind == Note::OFFERED) {
                link.send(Note::new(Note::OFFERED, 0));
            }
        }
        None
    }

    fn claim(&mut self, ticket: Key) -> Option<Request> {
        self.loans.get(&ticket).filter(|loan| matches!(loan, Loan::Offered { .. }))?;
        let Loan::Offered { accept_queue, request } = self.loans.remove(&ticket)? else { return None };
        self.timers.set(ticket, None);
        self.free_place(accept_queue);
        Some(*request)
    }

    pub(super) fn expire_loan(&mut self, ticket: Key) {
        self.claim(ticket);
    }

    pub(super) fn loan_established(&mut self, ticket: Key) {
        if let Some(&Loan::Accepted { link, .. }) = self.loans.get(&ticket) {
            self.tell(link, Note::new(Note::ESTABLISHED, ticket));
        }
    }

    pub(super) fn end_loan(&mut self, ticket: Key) {
        self.claim(ticket);
        if let Some(Loan::Accepted { link, .. }) = self.loans.remove(&ticket) {
            self.tell(link, Note::new(Note::END, ticket));
        }
    }

    fn hear_worker(&mut self, link: Key, note: Note) {
        let (request, hello) =
            (self.claim(note.ticket), &note.hello[..HELLO_ACK_LEN.min(note.hello_len.into())]);
        let granted = if note.is_sdp == 0 { Protocol::Rsocket } else { Protocol::Sdp }.parameters();
        if note.kind != Note::ACCEPT {
            self.loans.remove(&note.ticket);
        } else if let Some(Ok(id)) = request.map(|request| request.accept(note.queue_pair, &granted, hello)) {
            self.loans.insert(note.ticket, Loan::Accepted { link, id });
        } else {
            self.tell(link, Note::new(Note::END, note.ticket));
        }
    }

    fn answer_door(&mut self, queue_key: Key) {
        let Some(accept_queue) = self.accept_queues.get_mut(&queue_key) else { return };
        while let Some(Ok((_, port))) =
            accept_queue.membership.office.as_ref().map(|(door, _)| door.receive::<u8>())
        {
            self.links.extend(port.map(|port| (new_key(), Link::new(port, queue_key, true))));
            // Connections answered before the fork are out of the workers' reach.
            if !accept_queue.is_used {
                accept_queue.reset_ready();
            }
        }
    }

    /// Frees the ports that were kept for children which have since closed them.
    pub(super) fn release_deserted_ports(&mut self) {
        let is_deserted = |accept_queue: &accept_queue::AcceptQueue| {
            accept_queue.is_closed && !accept_queue.membership.is_needed_by_others()
        };
        while let Some((&key, _)) =
            self.accept_queues.iter().find(|(_, accept_queue)| is_deserted(accept_queue))
        {
            self.remove_accept_queue(key);
        }
    }
}

fn take_office(share: &Share) -> Result<Membership> {
    while share.give.receive::<Term>().is_ok() {}
    while share.take.receive::<Ticket>().is_ok() {}
    let (inside, outside) = Port::pair(AtFork::Close)?;
    let term = [process::pid() as u64, new_key()];
    share.take.send(&term, Some(&outside))?;
    Ok(Membership { term, office: Some((inside, share.give.clone())), ..Membership::default() })
}

// A worker's side.
impl Manager {
    /// Links to the owner, or becomes it, or arranges to try again.
    pub(super) fn find_owner(&mut self, queue_key: Key) {
        let Some(accept_queue) =
            self.accept_queues.get(&queue_key).filter(|accept_queue| accept_queue.membership.link.is_none())
        else {
            return;
        };
        let (listener, retry) = (accept_queue.listener.clone(), accept_queue.membership.retry);
        let membership = self.join(&listener).or_else(|_| self.take_over(&listener)).unwrap_or_else(|_| {
            let retry = (retry * 2).clamp(FIRST_RETRY, LAST_RETRY);
            self.timers.set(queue_key, Some(Instant::now() + retry));
            Membership { retry, ..Membership::default() }
        });
        self.accept_queue(&listener).membership = membership;
        listener.announce(|state| state.may_have_ticket = true);
        progress::kick();
    }

    fn join(&mut self, listener: &Listener) -> Result<Membership> {
        let (term, door) = listener.state.lock().share.as_ref().ok_or(Errno::NOENT)?.give.peek::<Term>()?;
        let (mine, theirs) = Port::pair(AtFork::Close)?;
        door.ok_or(Errno::MFILE)?.send(&0_u8, Some(&theirs))?;
        let key = new_key();
        self.links.insert(key, Link::new(mine, listener.key, false));
        Ok(Membership { term, link: Some(key), ..Membership::default() })
    }

    /// The kernel lets one listener have the port, which settles who the owner is.
    fn take_over(&mut self, listener: &Arc<Listener>) -> Result<Membership> {
        let mut id = self.bind(listener.key, listener.local, None)?;
        id.listen()?;
        let membership = listener.state.lock().share.as_ref().map(take_office).transpose()?;
        self.accept_queue(listener).id = Some(id);
        Ok(membership.unwrap_or_default())
    }

    pub(super) fn take_ticket(&mut self, queue_key: Key) -> Option<Arc<Connection>> {
        loop {
            let listener = self.accept_queues.get(&queue_key)?.listener.clone();
            let (ticket, tuning) = {
                let state = listener.state.lock();
                (state.share.as_ref()?.take.receive::<Ticket>().ok()?.0, state.tuning)
            };
            let accept_queue = self.accept_queues.get_mut(&queue_key)?;
            if accept_queue.id.is_none() && accept_queue.membership.term != ticket.term {
                // There is a new owner, and the news of the old one's exit is still on its way.
                accept_queue.membership.link = None;
                self.find_owner(queue_key);
            }
            let Membership { term, link, .. } = self.accept_queues.get(&queue_key)?.membership;
            let connection = match link {
                _ if term != ticket.term => None,
                Some(link) => self.borrow(link, &ticket, tuning),
                None => self
                    .claim(ticket.key)
                    .and_then(|request| self.answer(ticket.key, request, tuning, None).ok()),
            };
            if connection.is_some() {
                progress::kick();
                return connection;
            }
        }
    }

    fn borrow(&mut self, link_key: Key, ticket: &Ticket, tuning: Tuning) -> Option<Arc<Connection>> {
        let (link, key) = (self.links.get_mut(&link_key)?, new_key());
        let refuse = |_: &Errno| link.send(Note::new(Note::END, ticket.key));
        let connection = accept_queue::prepare(key, &ticket.offer, tuning).inspect_err(refuse).ok()?;
        let (queue_pair, hello) = &connection.handshake;
        let (is_sdp, hello_len) = ((tuning.protocol == Protocol::Sdp).into(), hello.len() as u16);
        let mut note =
            Note { queue_pair: *queue_pair, is_sdp, hello_len, ..Note::new(Note::ACCEPT, ticket.key) };
        note.hello[..hello.len()].copy_from_slice(hello);
        link.send(note);
        link.borrowed.insert(ticket.key, key);
        let control = Control::Borrowed { link: link_key, ticket: ticket.key };
        self.open.insert(key, Open { connection: connection.clone(), control, accept_queue: None });
        Some(connection)
    }

    pub(super) fn give_back(&mut self, link_key: Key, ticket: Key) {
        if let Some(link) = self.links.get_mut(&link_key) {
            link.borrowed.remove(&ticket);
            link.send(Note::new(Note::END, ticket));
            self.drop_idle_links();
        }
    }

    fn hear_owner(&mut self, link_key: Key, note: Note) {
        let Some(link) = self.links.get(&link_key) else { return };
        match (note.kind, link.borrowed.get(&note.ticket), self.accept_queues.get(&link.accept_queue)) {
            (Note::ESTABLISHED, Some(&key), _) => self.established(key),
            (Note::END, Some(&key), _) => self.end(key),
            (Note::OFFERED, _, Some(accept_queue)) => {
                accept_queue.listener.announce(|state| state.may_have_ticket = true)
            }
            _ => {}
        }
    }
}

// Both sides.
impl Manager {
    pub(super) fn watch_workers(&self, watch: &mut PollSet) {
        for accept_queue in self.accept_queues.values() {
            if let Some((door, give)) = &accept_queue.membership.office {
                watch.push(kernel::interest(door.fd(), POLLIN));
                watch.extend(accept_queue.is_closed.then(|| kernel::interest(give.fd(), 0)));
            }
        }
        let events = |link: &Link| if link.unsent.is_empty() { POLLIN } else { POLLIN | POLLOUT };
        watch.extend(self.links.values().map(|link| kernel::interest(link.port.fd(), events(link))));
    }

    pub(super) fn serve_workers(&mut self, is_ready: impl Fn(RawFd) -> bool) {
        let has_caller = |accept_queue: &accept_queue::AcceptQueue| {
            accept_queue.membership.office.as_ref().is_some_and(|(door, _)| is_ready(door.fd()))
        };
        let accept_queues: Vec<Key> = self
            .accept_queues
            .iter()
            .filter(|(_, accept_queue)| has_caller(accept_queue))
            .map(|(key, _)| *key)
            .collect();
        accept_queues.into_iter().for_each(|key| self.answer_door(key));
        let links: Vec<Key> =
            self.links.iter().filter(|(_, link)| is_ready(link.port.fd())).map(|(key, _)| *key).collect();
        links.into_iter().for_each(|key| self.read_link(key));
        self.release_deserted_ports();
    }

    fn read_link(&mut self, key: Key) {
        while let Some(link) = self.links.get_mut(&key) {
            link.flush();
            match link.port.receive::<Note>() {
                Ok((note, _)) if link.leads_to_worker => self.hear_worker(key, note),
                Ok((note, _)) => self.hear_owner(key, note),
                Err(Errno::AGAIN) => return,
                Err(_) => self.lose_link(key),
            }
        }
    }

    /// The process at the other end has exited, and taken its half of each connection with it.
    fn lose_link(&mut self, key: Key) {
        let Some(link) = self.links.remove(&key) else { return };
        self.loans.retain(|_, loan| !matches!(loan, Loan::Accepted { link, .. } if *link == key));
        link.borrowed.into_values().for_each(|connection| self.end(connection));
        if let Some(accept_queue) = self
            .accept_queues
            .get_mut(&link.accept_queue)
            .filter(|accept_queue| accept_queue.membership.link == Some(key))
        {
            accept_queue.membership = Membership::default();
            let delay = if accept_queue.is_used { WORKER_DELAY } else { Duration::ZERO };
            self.timers.set(link.accept_queue, Some(Instant::now() + delay));
        }
    }

    fn tell(&mut self, link: Key, note: Note) {
        self.links.get_mut(&link).into_iter().for_each(|link| link.send(note));
    }

    pub(super) fn forget_accept_queue(&mut self, queue_key: Key) {
        self.loans.retain(
            |_, loan| !matches!(loan, Loan::Offered { accept_queue, .. } if *accept_queue == queue_key),
        );
        self.drop_idle_links();
    }

    fn drop_idle_links(&mut self) {
        let accept_queues = &self.accept_queues;
        self.links.retain(|_, link| {
            link.leads_to_worker
                || !link.borrowed.is_empty()
                || accept_queues.contains_key(&link.accept_queue)
        });
    }
}
