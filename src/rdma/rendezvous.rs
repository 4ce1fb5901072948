//! How the two ends of a TCP connection find each other over RDMA, and prove that they belong together.
//!
//! The TCP client listens on its own address and port, in a port space apart from rsocket's. The server
//! dials it, since only the process that holds the accepted socket knows that it does. The client's proof
//! is in its reply, and the server's is the first bytes of the stream.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::connection::Connection;
use super::deferred::outside_handlers;
use super::manager::{Control, Manager, Open};
use super::wire::Hello;
use super::{ENGINE, Key, new_key};
use crate::cm::loading::load_in_background;
use crate::cm::steps::{Connector, Endpoints, Event, Parameters, PortSpace, Progress, Request};
use crate::config::{settings, site_key};
use crate::lane::link::RendezvousResult;
use crate::proto::lane::handshake::{Ends, Party, Proof, RdmaHandshake, Transcript};
use crate::proto::rsocket::HELLO_LEN;
use crate::rdma::{Peer, Protocol, Take, Transport, Tuning};
use crate::resolve;
use crate::runtime::notify::{Events, Watcher};
use crate::runtime::progress;
use crate::status::Reason;
use crate::sys::verbs::Transition;
use crate::sys::{self, Errno, Result};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// A first write is waiting for the lane, and a long pause would use its time up.
const LONGEST_PAUSE_IF_AWAITED: Duration = Duration::from_millis(150);
/// How long one dial or one answer may take.
const ATTEMPT_LIMIT: Duration = Duration::from_secs(10);
/// One short of the most, which Soft-RoCE takes to mean for ever. A lane would rather dial again.
const RETRIES: u8 = 6;
/// Dials share this source port. One that the kernel chose could be the door of a TCP client on this host.
const DIAL_PORT: u16 = 65535;
/// Dials under way at once, since each holds a queue pair.
const MAX_DIALS: usize = 16;
/// How far past its deadline a client waits for a server that is setting up other lanes.
const LONGEST_LINE: Duration = Duration::from_secs(300);

pub(super) type Slot = Arc<RendezvousResult<Arc<Connection>>>;

pub(super) struct Rendezvous {
    ends: Ends,
    slot: Slot,
    deadline: Instant,
    /// The lane exists, and its queue pair has failed. Only the deadline ends the search.
    is_redial: bool,
    pause: Duration,
    reason: Reason,
    attempt: Option<Key>,
}

/// One dial, or one answer to a dial.
pub(super) struct Attempt {
    rendezvous: Key,
    /// Until the connection is established, on the side that dials.
    pub connector: Option<Connector>,
    connection: Option<Arc<Connection>>,
    transcript: Transcript,
}

/// A rendezvous in progress. Dropping it gives up.
pub struct Handle {
    key: Key,
    pub slot: Slot,
}

impl Handle {
    pub fn start(ends: Ends, deadline: Instant, is_redial: bool, slot: Slot) -> Result<Self> {
        let (mut manager, key) = (ENGINE.get().manager.lock(), new_key());
        manager.wake()?;
        let (pause, reason) = (FIRST_PAUSE, Reason::PeerHasNoRsock);
        let rendezvous =
            Rendezvous { ends, slot: slot.clone(), deadline, is_redial, pause, reason, attempt: None };
        manager.rendezvous.insert(key, rendezvous);
        manager.timers.set(key, Some(Instant::now()));
        Ok(Self { key, slot })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let (key, slot) = (self.key, self.slot.clone());
        outside_handlers(move || {
            let mut manager = ENGINE.get().manager.lock();
            if manager.remove_rendezvous(key).is_some() && !manager.line.is_empty() {
                progress::kick();
            }
            drop(manager);
            if let Some(Ok(connection)) = slot.take() {
                connection.close(false);
            }
        });
    }
}

/// Has the manager look at an attempt when bytes arrive.
struct Flagger(Key);

impl Watcher for Flagger {
    fn notify(self: Arc<Self>, _: Events) {
        ENGINE.get().flag(self.0);
    }
}

fn key() -> Option<&'static [u8]> {
    site_key().map(|key| key.bytes())
}

impl Attempt {
    fn new(rendezvous: Key, ends: Ends, theirs: Party) -> Result<Self> {
        let mine = Party { nonce: sys::random()?, queue_pair: 0 };
        Ok(Self {
            rendezvous,
            connector: None,
            connection: None,
            transcript: Transcript { ends, mine, theirs },
        })
    }

    /// Our queue pair's number, and the private data up to the proof.
    fn greet(&mut self, connection: Arc<Connection>) -> (u32, Vec<u8>) {
        let Transcript { ends, mine, .. } = &mut self.transcript;
        let (queue_pair, hello) = self.connection.insert(connection).handshake.clone();
        let server_port = if ends.is_client { ends.peer.port() } else { ends.local.port() };
        mine.queue_pair = queue_pair;
        (queue_pair, [&hello[..], RdmaHandshake::new(server_port, mine.nonce).as_bytes()].concat())
    }

    fn accepts(&self, proof: &Proof) -> bool {
        settings().trusts(self.transcript.ends.peer.ip()) || self.transcript.is_proved(key(), proof)
    }

    /// True once the connection is established, with our proof on its way.
    fn advance_dial(&mut self, event: Event) -> std::result::Result<bool, Reason> {
        let (id, queue_pair) = (event.key, event.queue_pair);
        let connector = self.connector.as_mut().ok_or(Errno::PROTO)?;
        match connector.handle(event)? {
            Progress::Wait => Ok(false),
            Progress::Routed(endpoints) => {
                let connection = connect(id, &endpoints, connector.first_step()?)?;
                let (queue_pair, data) = self.greet(connection);
                self.connector.as_mut().ok_or(Errno::PROTO)?.request(
                    queue_pair,
                    &Parameters { retry_count: RETRIES, ..Parameters::NO_READS },
                    &data,
                )?;
                Ok(false)
            }
            Progress::Replied(data) => {
                let (hello, handshake, rest) = parse(&data).ok_or(Reason::PeerHasNoRsock)?;
                self.transcript.theirs = Party { nonce: handshake.nonce, queue_pair };
                if !rest.first_chunk().is_some_and(|proof| self.accepts(proof)) {
                    return Err(Reason::FailedProof);
                }
                let (connector, connection) =
                    self.connector.as_mut().zip(self.connection.as_ref()).ok_or(Errno::PROTO)?;
                connection.meet(hello, &connector.last_steps()?).and_then(|()| connector.establish())?;
                connection.establish();
                let proof = self.transcript.proof(key());
                if connection.send(&[&proof], 0) == proof.len() { Ok(true) } else { Err(Errno::PROTO.into()) }
            }
        }
    }
}

/// Both ends' hellos have one form.
fn connect(key: Key, endpoints: &Endpoints, first_step: Transition) -> Result<Arc<Connection>> {
    Connection::new(key, endpoints, false, Tuning::FOR_LANES, Arc::default(), first_step)
}

fn parse(data: &[u8]) -> Option<(Hello, RdmaHandshake, &[u8])> {
    let (handshake, rest) = RdmaHandshake::parse(data.get(HELLO_LEN..)?)?;
    Some((Hello::of_reply(Protocol::Rsocket, data).ok()?, handshake, rest))
}

impl Manager {
    /// A rendezvous's time has come: to try, to give an attempt up, or to give up altogether.
    pub(super) fn run_rendezvous(&mut self, key: Key, now: Instant) {
        let Some(rendezvous) = self.rendezvous.get(&key) else { return };
        let (ends, deadline, reason) = (rendezvous.ends, self.deadline_of(rendezvous), rendezvous.reason);
        if let Some(attempt) = rendezvous.attempt {
            self.fail_attempt(attempt, Reason::NoAnswer);
        } else if now >= deadline {
            self.finish_rendezvous(key, Err(reason));
        } else if load_in_background() {
            self.timers.set(key, Some(now + FIRST_PAUSE));
        } else if ends.is_client {
            let opened = self.open_door(key, &ends).map(|()| deadline);
            self.go_on(key, opened.map_err(Reason::from));
        } else {
            self.line.push_back(key);
        }
    }

    fn deadline_of(&self, rendezvous: &Rendezvous) -> Instant {
        let lively =
            self.lane_listeners.lively_until(rendezvous.ends.peer).filter(|_| rendezvous.ends.is_client);
        lively.map_or(rendezvous.deadline, |until| {
            until.clamp(rendezvous.deadline, rendezvous.deadline + LONGEST_LINE)
        })
    }

    /// Whoever has joined the line gets a dial, however long that takes.
    pub(super) fn serve_line(&mut self, now: Instant) {
        while self.attempts.len() < MAX_DIALS
            && let Some(key) = self.line.pop_front()
        {
            let Some(&Rendezvous { ends, is_redial, .. }) = self.rendezvous.get(&key) else { continue };
            let dialled = if !is_redial && self.silent.get(&ends.peer.ip()).is_some_and(|until| now < *until)
            {
                Err(Reason::RecentlyNoAnswer)
            } else {
                self.dial_door(key, ends).map(|()| now + ATTEMPT_LIMIT).map_err(Reason::from)
            };
            self.go_on(key, dialled);
        }
    }

    fn go_on(&mut self, key: Key, until: std::result::Result<Instant, Reason>) {
        match until {
            Ok(next) => self.timers.set(key, Some(next)),
            Err(reason) => self.try_again(key, reason),
        }
    }

    fn open_door(&mut self, rendezvous: Key, ends: &Ends) -> Result<()> {
        if !self.lane_listeners.join(rendezvous, ends) {
            let key = new_key();
            let mut id = self.new_id(key, PortSpace::Ib)?;
            id.bind(ends.local).and_then(|()| id.listen())?;
            self.lane_listeners.open(key, id, rendezvous, ends);
        }
        Ok(())
    }

    fn dial_door(&mut self, rendezvous: Key, ends: Ends) -> Result<()> {
        let (key, mut attempt) = (new_key(), Attempt::new(rendezvous, ends, Party::default())?);
        let (mut id, mut source) = (self.new_id(key, PortSpace::Ib)?, ends.local);
        id.set_reuse_address()?;
        let mut bind = |port| {
            source.set_port(port);
            id.bind(source)
        };
        bind(DIAL_PORT).or_else(|_| bind(0))?;
        attempt.connector = Some(Connector::start(id, ends.peer, resolve::preferred(ends.local, ends.peer))?);
        self.add_attempt(key, attempt);
        Ok(())
    }

    fn add_attempt(&mut self, key: Key, attempt: Attempt) {
        self.rendezvous
            .get_mut(&attempt.rendezvous)
            .into_iter()
            .for_each(|rendezvous| rendezvous.attempt = Some(key));
        self.attempts.insert(key, attempt);
    }

    pub(super) fn advance_attempt(&mut self, event: Event) {
        let key = event.key;
        match self.attempts.get_mut(&key).map(|attempt| attempt.advance_dial(event)) {
            None | Some(Ok(false)) => {}
            Some(Ok(true)) => self.succeed(key),
            Some(Err(reason)) => self.fail_attempt(key, reason),
        }
    }

    /// Answers a dial. The latest one takes the place of any that has not proved itself yet.
    pub(super) fn take_dial(&mut self, event: Event) {
        let (door, key) = (event.key, new_key());
        let Ok(request) = Request::new(event, key) else { return };
        let (Some((hello, handshake, _)), queue_pair) = (parse(request.offer.data()), request.queue_pair)
        else {
            return;
        };
        let server = SocketAddr::new(request.offer.endpoints.peer().ip(), handshake.server_port.get());
        let Some(rendezvous) = self.lane_listeners.guest(door, server) else { return };
        let Some(&Rendezvous { ends, attempt: earlier, .. }) = self.rendezvous.get(&rendezvous) else {
            return;
        };
        earlier.into_iter().for_each(|earlier| self.drop_attempt(earlier));
        let answer = || {
            let mut attempt = Attempt::new(rendezvous, ends, Party { nonce: handshake.nonce, queue_pair })?;
            let [first_step, steps @ ..] = request.offer.steps(&Parameters::NO_READS);
            let connection = connect(key, &request.offer.endpoints, first_step)?;
            connection.source().subscribe(Arc::new(Flagger(key)));
            let (queue_pair, mut data) = attempt.greet(connection.clone());
            data.extend(attempt.transcript.proof(self::key()));
            let accepted = connection
                .meet(hello, &steps)
                .and_then(|()| request.accept(queue_pair, &Parameters::NO_READS, &data));
            let id = accepted.inspect_err(|_| connection.retire())?;
            Ok::<_, Errno>((attempt, Open { connection, control: Control::Lane(id), accept_queue: None }))
        };
        match answer() {
            Ok((attempt, open)) => {
                self.open.insert(key, open);
                self.add_attempt(key, attempt);
                self.timers.set(rendezvous, Some(Instant::now() + ATTEMPT_LIMIT));
            }
            // The dialler has given up meanwhile.
            Err(Errno::INVAL) => self.try_again(rendezvous, Reason::NoAnswer),
            Err(errno) => self.try_again(rendezvous, errno.into()),
        }
    }

    /// Looks for the proof of a dial that we have answered.
    pub(super) fn review_attempt(&mut self, key: Key) {
        let Some(attempt) = self.attempts.get(&key).filter(|attempt| attempt.connector.is_none()) else {
            return;
        };
        let Some(connection) = &attempt.connection else { return };
        let (mut proof, status) = (Proof::default(), connection.status());
        if status.unread >= proof.len() {
            connection.receive(&mut [&mut proof], 0, Take { copy: true, consume: true });
            if attempt.accepts(&proof) {
                self.succeed(key)
            } else {
                self.fail_attempt(key, Reason::FailedProof)
            }
        } else if status.peer != Peer::Open {
            // Most likely it did not believe us.
            self.fail_attempt(key, Reason::FailedProof);
        }
    }

    fn succeed(&mut self, key: Key) {
        let Some(Attempt { rendezvous, connector, connection: Some(connection), transcript }) =
            self.attempts.remove(&key)
        else {
            return;
        };
        connection.source().clear();
        if let Some(connector) = connector {
            self.open.insert(
                key,
                Open {
                    connection: connection.clone(),
                    control: Control::Lane(connector.id),
                    accept_queue: None,
                },
            );
            // It may have failed already, when there was nobody to tell.
            ENGINE.get().flag(key);
        } else {
            self.lane_listeners.handle_lane(transcript.ends.peer, Instant::now());
        }
        self.rendezvous.get_mut(&rendezvous).into_iter().for_each(|rendezvous| rendezvous.attempt = None);
        self.finish_rendezvous(rendezvous, Ok(connection));
    }

    fn drop_attempt(&mut self, key: Key) {
        let Some(attempt) = self.attempts.remove(&key) else { return };
        self.rendezvous
            .get_mut(&attempt.rendezvous)
            .into_iter()
            .for_each(|rendezvous| rendezvous.attempt = None);
        attempt.connection.iter().for_each(|connection| connection.retire());
        self.open.remove(&key);
    }

    fn fail_attempt(&mut self, key: Key, reason: Reason) {
        let Some(rendezvous) = self.attempts.get(&key).map(|attempt| attempt.rendezvous) else { return };
        self.drop_attempt(key);
        self.try_again(rendezvous, reason);
    }

    /// Only what may pass is worth another try.
    fn try_again(&mut self, key: Key, reason: Reason) {
        let deadline = self.rendezvous.get(&key).map(|rendezvous| self.deadline_of(rendezvous));
        let Some((rendezvous, deadline)) = self.rendezvous.get_mut(&key).zip(deadline) else { return };
        let (now, host) = (Instant::now(), rendezvous.ends.peer.ip());
        let may_pass = match reason {
            _ if rendezvous.is_redial => true,
            // The client has not found the connection busy yet, or another process has its port.
            Reason::NoListener | Reason::Other(Errno::ADDRINUSE) => true,
            // A stranger must not be able to end the client's wait.
            Reason::FailedProof | Reason::NoAnswer => rendezvous.ends.is_client,
            _ => false,
        };
        if !matches!(reason, Reason::NoListener | Reason::Other(Errno::ADDRINUSE)) {
            rendezvous.reason = reason;
        }
        if may_pass {
            let is_awaited = settings().upgrade_after == 0 && !rendezvous.is_redial;
            let longest = if is_awaited { LONGEST_PAUSE_IF_AWAITED } else { LONGEST_PAUSE };
            let next = (now + rendezvous.pause).min(deadline);
            rendezvous.pause = (rendezvous.pause * 3).min(longest);
            if reason == Reason::FailedProof {
                crate::status::warn_of_failed_proof(rendezvous.ends.peer);
            }
            return self.timers.set(key, Some(next));
        }
        if reason == Reason::NoAnswer {
            self.remember_silence(host, now);
        }
        self.finish_rendezvous(key, Err(reason));
    }

    fn finish_rendezvous(&mut self, key: Key, outcome: std::result::Result<Arc<Connection>, Reason>) {
        if let Some(rendezvous) = self.remove_rendezvous(key) {
            rendezvous.slot.put(outcome);
        }
    }

    fn remove_rendezvous(&mut self, key: Key) -> Option<Rendezvous> {
        let rendezvous = self.rendezvous.remove(&key)?;
        self.timers.set(key, None);
        rendezvous.attempt.into_iter().for_each(|attempt| self.drop_attempt(attempt));
        if rendezvous.ends.is_client {
            self.lane_listeners.leave(key, &rendezvous.ends);
        }
        Some(rendezvous)
    }
}
