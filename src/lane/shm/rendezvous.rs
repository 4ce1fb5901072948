//! How the two processes that have the ends of a TCP connection find each other, and set up a link group.
//!
//! The first to look takes the connection's abstract Unix name and is the host; the other dials it.
//! Anybody can do either, so neither sends a byte until the kernel has said that the other's user owns
//! the far end of the TCP connection. Ends for which the kernel cannot say that meet at another `place`, and first
//! exchange a `proof` of the site key.

use std::os::fd::{AsFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::group::{self, FILE_LEN, Group, other_name};
use super::groups::GROUPS;
use super::place::{self, Listener, Place};
use super::proof::{KeyProof, Method, Peer, check_owner};
use crate::config::site_key;
use crate::lane::link::RendezvousResult;
use crate::proto::lane::Obstacle;
use crate::proto::lane::chain::Side;
use crate::proto::lane::handshake::{Ends, Pair, ShmHandshake};
use crate::status::Reason;
use crate::sys::own_fd::{self, OwnFd};
use crate::sys::packet::{Credentials, Port};
use crate::sys::{self, Errno, shared};

/// How soon to try again after a clash over the name, or after the peer has turned a dial away.
const RETRY: Duration = Duration::from_millis(1);
const RETRY_WHEN_REFUSED: Duration = Duration::from_millis(100);
/// The most names that a process holds at once. A connection beyond them can still dial.
const MAX_HOSTING: usize = 128;
/// The number of dials from strangers that a host turns away before it gives up.
const MAX_STRANGERS: u32 = 32;

/// A challenge holds up the program's writes for about a millisecond, so a connection must first have lasted this long.
const BEFORE_CHALLENGE: Duration = Duration::from_millis(5);
/// A server looks for its client's name at growing intervals, up to this.
const LONGEST_RETRY: Duration = Duration::from_millis(500);

/// The group that this process has with the peer's.
pub(super) struct Found {
    pub group: Arc<Group>,
    /// See [`Peer::connection_name`].
    pub connection_name: Option<Pair>,
}

pub(super) type Outcome = Arc<RendezvousResult<Found>>;

enum Step {
    /// The search starts, or starts again, at this time.
    Start(Instant),
    /// Nobody held the name, and there was no descriptor to spare for holding it, or even for dialling.
    Queued,
    Hosting(Port),
    HostingForKey(Listener),
    /// A host keeps its listener meanwhile, since the guest checks its file once more after it has connected.
    Proving(KeyProof, Option<Listener>),
    AwaitingRequest(Port, Peer),
    /// Another rendezvous is setting up the group that this one will use. Look again at this time.
    AwaitingGroup(Port, Peer, Instant),
    AwaitingReply(Port, Peer, Option<Arc<Group>>),
}

/// What a search waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Queued,
    Pausing(Instant),
    Watching(RawFd),
}

pub(super) struct Search {
    ends: Ends,
    outcome: Outcome,
    /// This is worked out at the first step.
    method: Option<Method>,
    step: Step,
    started_at: Instant,
    pub deadline: Instant,
    /// Its connection no longer waits for it.
    pub is_abandoned: bool,
    strangers: u32,
    /// What to report if the time runs out.
    reason: Reason,
}

/// The descriptors that the searches hold between them, and how many more they may take.
#[derive(Default)]
pub(super) struct Descriptors {
    hosting: usize,
    pub dialling: usize,
    /// The processes with which a new group is being set up.
    adding_peers: Vec<Credentials>,
    /// Descriptors that they may still take, counted when first needed.
    spare: Option<usize>,
}

impl Descriptors {
    pub fn of<'a>(searches: impl Iterator<Item = &'a Search>) -> Self {
        let mut descriptors = Self::default();
        for search in searches {
            match &search.step {
                Step::Start(_) | Step::Queued => {}
                Step::Hosting(_) | Step::HostingForKey(_) | Step::Proving(..) | Step::AwaitingRequest(..) => {
                    descriptors.hosting += 1
                }
                Step::AwaitingGroup(..) | Step::AwaitingReply(.., Some(_)) => descriptors.dialling += 1,
                Step::AwaitingReply(_, host, None) => {
                    descriptors.dialling += 1;
                    descriptors.adding_peers.push(host.credentials);
                }
            }
        }
        descriptors
    }

    fn spare(&mut self) -> usize {
        *self.spare.get_or_insert_with(own_fd::spare)
    }

    /// Half of the descriptors are left for dials, which are what frees the peer's names.
    fn may_host(&mut self) -> bool {
        self.hosting < MAX_HOSTING && self.spare() > self.hosting
    }

    fn is_vacant(&self) -> bool {
        self.hosting + self.dialling == 0
    }

    /// Whether a search that starts now would not have to be queued.
    pub fn may_start(&mut self) -> bool {
        self.may_host() || self.is_vacant()
    }

    fn take_descriptor(&mut self) {
        self.spare = Some(self.spare().saturating_sub(1));
    }
}

impl Search {
    pub fn new(ends: Ends, outcome: Outcome, deadline: Instant) -> Self {
        let (started_at, reason) = (Instant::now(), Reason::PeerHasNoRsock);
        Self {
            ends,
            outcome,
            method: None,
            step: Step::Start(started_at),
            started_at,
            deadline,
            is_abandoned: false,
            strangers: 0,
            reason,
        }
    }

    pub fn pair(&self) -> Pair {
        self.ends.pair()
    }

    pub fn state(&self) -> State {
        match &self.step {
            Step::Queued => State::Queued,
            Step::Start(at) | Step::AwaitingGroup(.., at) => State::Pausing(*at),
            Step::Hosting(port)
            | Step::HostingForKey(Listener { port, .. })
            | Step::Proving(KeyProof { port, .. }, _)
            | Step::AwaitingRequest(port, _)
            | Step::AwaitingReply(port, ..) => State::Watching(port.fd()),
        }
    }

    pub fn holds_name(&self) -> bool {
        matches!(self.step, Step::Hosting(_) | Step::HostingForKey(_))
    }

    /// Whether the other end's process has passed its check.
    pub fn has_found_peer(&self) -> bool {
        matches!(self.step, Step::AwaitingRequest(..) | Step::AwaitingGroup(..) | Step::AwaitingReply(..))
    }

    /// A peer that has just dialled it finds the connection closed, and tries again.
    pub fn give_up_name(self) -> Self {
        Self { step: Step::Queued, ..self }
    }

    /// Takes the next step, and returns the search unless it is over.
    pub fn advance(mut self, now: Instant, descriptors: &mut Descriptors) -> Option<Self> {
        let outcome = match self.take_step(now, descriptors).transpose() {
            Some(outcome) => outcome,
            None if now >= self.deadline || (self.is_abandoned && !self.has_found_peer()) => Err(self.reason),
            None => return Some(self),
        };
        if let (Ok(Found { group, connection_name: None }), true) = (&outcome, self.ends.is_client) {
            GROUPS.get().index().add_server(self.ends.pair()[0], group);
        }
        self.outcome.put(outcome);
        None
    }

    fn take_step(&mut self, now: Instant, descriptors: &mut Descriptors) -> Result<Option<Found>, Reason> {
        // What breaks off half way starts again.
        self.step = match std::mem::replace(&mut self.step, Step::Start(now + RETRY)) {
            Step::Start(_) | Step::Queued if now >= self.deadline => return Err(self.reason),
            Step::Start(_) | Step::Queued => self.start(now, descriptors)?,
            Step::Hosting(listener) => match listener.accept() {
                Ok(port) => match check_owner(&port, self.ends) {
                    Ok(guest) => Step::AwaitingRequest(port, guest),
                    Err(Reason::FailedProof) => {
                        self.count_stranger()?;
                        self.reason = Reason::FailedProof;
                        self.follow_to_key().unwrap_or(Step::Hosting(listener))
                    }
                    Err(reason) => return Err(reason),
                },
                Err(Errno::AGAIN | Errno::CONNABORTED) => Step::Hosting(listener),
                Err(errno) => return Err(errno.into()),
            },
            Step::HostingForKey(listener) => match listener.accept() {
                Ok(guest) => Step::Proving(KeyProof::start(Side::Host, guest)?, Some(listener)),
                Err(Errno::AGAIN | Errno::CONNABORTED) => Step::HostingForKey(listener),
                Err(errno) => return Err(errno.into()),
            },
            Step::Proving(mut proof, listener) => match proof.advance() {
                Ok(guest) if proof.side == Side::Host => Step::AwaitingRequest(proof.port, guest),
                Ok(host) => self.request(proof.port, host, now, descriptors),
                Err(Errno::AGAIN) => Step::Proving(proof, listener),
                Err(Errno::KEYREJECTED) => return Err(Reason::FailedProof),
                Err(_) => self.count_stranger().map(|()| Step::Start(now + RETRY))?,
            },
            Step::AwaitingRequest(port, guest) => match port.receive_fds::<ShmHandshake>() {
                Ok((request, _)) => {
                    return Ok(self.reply(port, guest, request)?.map(|group| guest.in_group(group)));
                }
                Err(Errno::AGAIN) => Step::AwaitingRequest(port, guest),
                Err(_) => Step::Start(now + RETRY),
            },
            Step::AwaitingGroup(port, host, _) => self.request(port, host, now, descriptors),
            Step::AwaitingReply(port, host, known) => match port.receive_fds() {
                Ok((reply, mut fds)) => {
                    return Ok(Some(host.in_group(self.accept_reply(
                        port,
                        (host, known),
                        reply,
                        fds.pop(),
                    )?)));
                }
                Err(Errno::AGAIN) => Step::AwaitingReply(port, host, known),
                Err(_) => Step::Start(now + RETRY_WHEN_REFUSED),
            },
        };
        Ok(None)
    }

    fn count_stranger(&mut self) -> Result<(), Reason> {
        self.strangers += 1;
        if self.strangers < MAX_STRANGERS { Ok(()) } else { Err(Reason::FailedProof) }
    }

    fn start(&mut self, now: Instant, descriptors: &mut Descriptors) -> Result<Step, Reason> {
        if descriptors.spare() == 0 {
            GROUPS.get().end_unused();
            descriptors.spare = None;
        }
        if descriptors.spare() == 0 {
            self.reason = Reason::OutOfDescriptors;
            return if descriptors.is_vacant() { Err(self.reason) } else { Ok(Step::Queued) };
        }
        let method = self.method.map_or_else(|| Method::of(&self.ends), Ok)?;
        self.method = Some(method);
        let step = match method {
            Method::Owner => self.start_by_owner(now, descriptors)?,
            _ if now < self.started_at + BEFORE_CHALLENGE => Step::Start(self.started_at + BEFORE_CHALLENGE),
            Method::Key(reason) => self.start_by_key(reason, now, descriptors)?,
            Method::ClientPort => self.start_by_port(now, descriptors),
        };
        if !matches!(step, Step::Start(_) | Step::Queued) {
            descriptors.take_descriptor();
            let is_dial = matches!(step, Step::AwaitingGroup(..) | Step::AwaitingReply(..));
            *if is_dial { &mut descriptors.dialling } else { &mut descriptors.hosting } += 1;
        }
        Ok(step)
    }

    fn start_by_owner(&mut self, now: Instant, descriptors: &mut Descriptors) -> Result<Step, Reason> {
        self.reason = Reason::PeerHasNoRsock;
        let name = self.ends.rendezvous_name();
        match Port::dial(&name) {
            Ok(port) => {
                return check_owner(&port, self.ends).map(|host| self.request(port, host, now, descriptors));
            }
            Err(Errno::CONNREFUSED) if descriptors.may_host() => {}
            Err(Errno::CONNREFUSED) => return Ok(Step::Queued),
            Err(Errno::AGAIN) => return Ok(Step::Start(now + RETRY_WHEN_REFUSED)),
            Err(errno) => return Err(errno.into()),
        }
        match Port::listen(&name) {
            Ok(listener) => Ok(self.follow_to_key().unwrap_or(Step::Hosting(listener))),
            // The peer is between bind and listen, unless a stranger holds the name.
            Err(Errno::ADDRINUSE) => {
                self.count_stranger().map(|()| Step::Start(now + RETRY * self.strangers))
            }
            Err(errno) => Err(errno.into()),
        }
    }

    /// Dials the place at which the other end waits if it needs the key.
    fn follow_to_key(&mut self) -> Option<Step> {
        let host = Place::of_connection(&self.ends).dial().ok()?;
        self.reason = Reason::NoKey;
        site_key()
            .and_then(|_| KeyProof::start(Side::Guest, host).ok())
            .map(|proof| Step::Proving(proof, None))
    }

    fn start_by_key(
        &mut self,
        why: Reason,
        now: Instant,
        descriptors: &mut Descriptors,
    ) -> Result<Step, Reason> {
        // Only a peer that has come and gone shows that it is the key that is missing, and not rsock.
        if self.strangers > 0 {
            return Err(why);
        } else if let Some(step) = self.follow_to_key() {
            return Ok(step);
        }
        self.reason = Reason::PeerHasNoRsock;
        if !descriptors.may_host() {
            return Ok(Step::Queued);
        }
        match Place::of_connection(&self.ends).listen() {
            Ok(listener) => {
                // This has a peer that waits under the usual name look here.
                let _ = Port::dial(&self.ends.rendezvous_name());
                Ok(Step::HostingForKey(listener))
            }
            Err(Errno::ADDRINUSE) => Ok(Step::Start(now + RETRY_WHEN_REFUSED)),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Here the client is always the host, or two clients with the same port would meet each other.
    fn start_by_port(&mut self, now: Instant, descriptors: &mut Descriptors) -> Step {
        self.reason = if place::has_folder() { Reason::NotInFolder } else { Reason::PeerHasNoRsock };
        let mut places = Place::of_client_port(self.ends.client().port());
        let step = match self.ends.is_client {
            true if !descriptors.may_host() => return Step::Queued,
            true => places.find_map(|place| place.listen().ok()).map(Step::HostingForKey),
            false => places
                .find_map(|place| KeyProof::start(Side::Guest, place.dial().ok()?).ok())
                .map(|proof| Step::Proving(proof, None)),
        };
        step.unwrap_or(Step::Start(now + ((now - self.started_at) / 2).min(LONGEST_RETRY)))
    }

    fn request(&self, port: Port, host: Peer, now: Instant, descriptors: &mut Descriptors) -> Step {
        let known = GROUPS.get().find(host.credentials, None);
        if known.is_none() {
            if descriptors.adding_peers.contains(&host.credentials) {
                return Step::AwaitingGroup(port, host, now + RETRY);
            }
            descriptors.adding_peers.push(host.credentials);
        }
        let name = known.as_ref().map_or(0, |group| other_name(group.name));
        match port.send(&ShmHandshake::new(&self.ends, name, shared::is_sparse_free(), false), None) {
            Ok(()) => Step::AwaitingReply(port, host, known),
            Err(_) => Step::Start(now + RETRY_WHEN_REFUSED),
        }
    }

    fn check_sender(&self, handshake: &ShmHandshake, peer: Peer) -> Result<(), Reason> {
        if !handshake.has_our_version() {
            return Err(Reason::of_peer(Obstacle::VERSION));
        }
        let is_right = peer.connection_name.is_some() || handshake.is_from_peer(&self.ends);
        if is_right { Ok(()) } else { Err(Reason::PeerHasNoRsock) }
    }

    fn reply(&self, port: Port, guest: Peer, request: ShmHandshake) -> Result<Option<Arc<Group>>, Reason> {
        self.check_sender(&request, guest)?;
        if let Some(obstacle) = request.obstacle() {
            return Err(Reason::of_peer(obstacle));
        } else if let Some(group) = GROUPS.get().find(guest.credentials, Some(request.group.get())) {
            let sent = port.send(&ShmHandshake::new(&self.ends, group.name, false, false), None);
            return Ok(sent.ok().map(|()| group));
        }
        let file =
            OwnFd::open(|| shared::create_sealable_file(c"rsock", FILE_LEN.min(shared::longest_file())))?;
        let is_sparse = request.is_sparse == 1 && shared::is_sparse_free();
        // A file that `ulimit -f` has kept too short is refused like one that a peer has made so.
        let memory = group::map_first(&file, is_sparse)
            .map_err(|errno| if errno == Errno::PROTO { Errno::FBIG } else { errno })?;
        let name = u64::from_ne_bytes(sys::random()?) | 1;
        match port.send_fds(&ShmHandshake::new(&self.ends, name, is_sparse, true), &[file.as_fd()]) {
            Ok(()) => {}
            // The user has more descriptors on their way between processes than `ulimit -n` allows.
            Err(errno @ Errno::TOOMANYREFS) => return Err(errno.into()),
            Err(_) => return Ok(None),
        }
        Ok(Some(GROUPS.get().add(Group::new(name, Side::Host, (port, guest.credentials), file, memory))?))
    }

    fn accept_reply(
        &self,
        port: Port,
        (host, known): (Peer, Option<Arc<Group>>),
        reply: ShmHandshake,
        file: Option<OwnFd>,
    ) -> Result<Arc<Group>, Reason> {
        self.check_sender(&reply, host)?;
        let name = other_name(reply.group.get());
        if reply.is_new == 0 {
            return known.filter(|group| group.name == name).ok_or(Reason::PeerHasNoRsock);
        }
        // The kernel drops a descriptor that it has no room for.
        let file = file.ok_or(Reason::OutOfDescriptors)?;
        let memory = group::map_first(&file, reply.is_sparse == 1 && shared::is_sparse_free())?;
        Ok(GROUPS.get().add(Group::new(name, Side::Guest, (port, host.credentials), file, memory))?)
    }
}

impl Peer {
    fn in_group(self, group: Arc<Group>) -> Found {
        Found { group, connection_name: self.connection_name }
    }
}

/// Tells the other end why this one wants no lane. False if that is not looking for one just now.
pub fn decline(ends: &Ends, obstacle: Obstacle) -> bool {
    let host = || Port::dial(&ends.rendezvous_name()).ok().filter(|port| check_owner(port, *ends).is_ok());
    own_fd::spare() > 0
        && host().is_some_and(|port| port.send(&ShmHandshake::declining(ends, obstacle), None).is_ok())
}
