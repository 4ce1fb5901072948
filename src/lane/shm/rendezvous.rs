//! How the two processes that have the ends of a TCP connection find each other, and set up a link group.
//!
//! The first to look takes the connection's abstract Unix name and is the host; the other dials it.
//! Anybody can do either, so neither sends a byte until the kernel has said that the other's user owns
//! the far end of the TCP connection.

use std::os::fd::{AsFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::group::{self, FILE_LEN, Group, other_name};
use super::groups::GROUPS;
use crate::lane::link::RendezvousResult;
use crate::proto::lane::chain::Side;
use crate::proto::lane::handshake::{Ends, Pair, ShmHandshake};
use crate::status::{FallbackCause, Reason};
use crate::sys::own_fd::{self, OwnFd};
use crate::sys::packet::{Credentials, Port};
use crate::sys::{self, Errno, process, shared, tcp};

/// How soon to try again after a clash over the name, or after the peer has turned a dial away.
const RETRY: Duration = Duration::from_millis(1);
const RETRY_WHEN_REFUSED: Duration = Duration::from_millis(100);
/// The most names that a process holds at once. A connection beyond them can still dial.
const MAX_HOSTING: usize = 128;
/// The number of dials from strangers that a host turns away before it gives up.
const MAX_STRANGERS: u32 = 32;

pub(super) type Outcome = Arc<RendezvousResult<Arc<Group>>>;

enum Step {
    /// The search starts, or starts again, at this time.
    Start(Instant),
    /// Nobody held the name, and there was no descriptor to spare for holding it, or even for dialling.
    Queued,
    Hosting(Port),
    AwaitingRequest(Port),
    /// Another rendezvous is setting up the group that this one will use. Look again at this time.
    AwaitingGroup(Port, Credentials, Instant),
    AwaitingReply(Port, Credentials, Option<Arc<Group>>),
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
    step: Step,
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
                Step::Hosting(_) | Step::AwaitingRequest(_) => descriptors.hosting += 1,
                Step::AwaitingGroup(..) | Step::AwaitingReply(.., Some(_)) => descriptors.dialling += 1,
                Step::AwaitingReply(_, host, None) => {
                    descriptors.dialling += 1;
                    descriptors.adding_peers.push(*host);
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
        let (step, reason) = (Step::Start(Instant::now()), Reason::PeerHasNoRsock);
        Self { ends, outcome, step, deadline, is_abandoned: false, strangers: 0, reason }
    }

    pub fn pair(&self) -> Pair {
        self.ends.pair()
    }

    pub fn state(&self) -> State {
        match &self.step {
            Step::Queued => State::Queued,
            Step::Start(at) | Step::AwaitingGroup(.., at) => State::Pausing(*at),
            Step::Hosting(port) | Step::AwaitingRequest(port) | Step::AwaitingReply(port, ..) => {
                State::Watching(port.fd())
            }
        }
    }

    pub fn holds_name(&self) -> bool {
        matches!(self.step, Step::Hosting(_))
    }

    /// Whether the other end's process has passed its check.
    pub fn has_found_peer(&self) -> bool {
        matches!(self.step, Step::AwaitingRequest(_) | Step::AwaitingGroup(..) | Step::AwaitingReply(..))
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
        if let (Ok(group), true) = (&outcome, self.ends.is_client) {
            GROUPS.get().index().add_server(self.ends.pair()[0], group);
        }
        self.outcome.put(outcome);
        None
    }

    fn take_step(
        &mut self,
        now: Instant,
        descriptors: &mut Descriptors,
    ) -> Result<Option<Arc<Group>>, Reason> {
        // What breaks off half way starts again.
        self.step = match std::mem::replace(&mut self.step, Step::Start(now + RETRY)) {
            Step::Start(_) | Step::Queued if now >= self.deadline => return Err(self.reason),
            Step::Start(_) | Step::Queued => self.start(now, descriptors)?,
            Step::Hosting(listener) => match listener.accept() {
                Ok(port) => match self.check(&port) {
                    Ok(_) => Step::AwaitingRequest(port),
                    Err(Reason::FailedProof) if self.strangers < MAX_STRANGERS => {
                        self.strangers += 1;
                        self.reason = Reason::FailedProof;
                        Step::Hosting(listener)
                    }
                    Err(reason) => return Err(reason),
                },
                Err(Errno::AGAIN | Errno::CONNABORTED) => Step::Hosting(listener),
                Err(errno) => return Err(errno.into()),
            },
            Step::AwaitingRequest(port) => match port.receive_fds::<ShmHandshake>() {
                Ok((request, _)) => return self.reply(port, request),
                Err(Errno::AGAIN) => Step::AwaitingRequest(port),
                Err(_) => Step::Start(now + RETRY),
            },
            Step::AwaitingGroup(port, host, _) => self.request(port, host, now, descriptors),
            Step::AwaitingReply(port, host, known) => match port.receive_fds() {
                Ok((reply, mut fds)) => return self.accept_reply(port, known, reply, fds.pop()).map(Some),
                Err(Errno::AGAIN) => Step::AwaitingReply(port, host, known),
                Err(_) => Step::Start(now + RETRY_WHEN_REFUSED),
            },
        };
        Ok(None)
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
        self.reason = Reason::PeerHasNoRsock;
        let name = self.ends.rendezvous_name();
        // The peer would take this process for a stranger.
        let Ends { local, peer, .. } = self.ends;
        if tcp::owner(local, peer).is_ok_and(|owner| owner != rustix::process::geteuid().as_raw()) {
            return Err(Reason::Exposed(FallbackCause::Credentials));
        }
        match Port::dial(&name) {
            Ok(port) => {
                let host = self.check(&port)?;
                descriptors.take_descriptor();
                descriptors.dialling += 1;
                return Ok(self.request(port, host, now, descriptors));
            }
            Err(Errno::CONNREFUSED) if descriptors.may_host() => {}
            Err(Errno::CONNREFUSED) => return Ok(Step::Queued),
            Err(Errno::AGAIN) => return Ok(Step::Start(now + RETRY_WHEN_REFUSED)),
            Err(errno) => return Err(errno.into()),
        }
        match Port::listen(&name) {
            Ok(listener) => {
                descriptors.take_descriptor();
                descriptors.hosting += 1;
                Ok(Step::Hosting(listener))
            }
            // The peer is between bind and listen, unless a stranger holds the name.
            Err(Errno::ADDRINUSE) => {
                self.strangers += 1;
                if self.strangers < MAX_STRANGERS {
                    Ok(Step::Start(now + RETRY * self.strangers))
                } else {
                    Err(Reason::FailedProof)
                }
            }
            Err(errno) => Err(errno.into()),
        }
    }

    /// Asks the kernel whether the user at the other end of `port` owns the far end of the TCP connection.
    fn check(&self, port: &Port) -> Result<Credentials, Reason> {
        let (other, Ends { local, peer, .. }) = (port.credentials()?, self.ends);
        match tcp::owner(peer, local) {
            Ok(owner) if owner == other.user && process::is_mapped_user(owner) => Ok(other),
            Ok(_) => Err(Reason::FailedProof),
            Err(errno @ (Errno::MFILE | Errno::NFILE)) => Err(errno.into()),
            Err(_) if tcp::owner(local, peer).is_ok() => Err(Reason::PeerHasNoRsock),
            Err(_) => Err(Reason::NoSocketDiagnostics),
        }
    }

    fn request(&self, port: Port, host: Credentials, now: Instant, descriptors: &mut Descriptors) -> Step {
        let known = GROUPS.get().find(host, None);
        if known.is_none() {
            if descriptors.adding_peers.contains(&host) {
                return Step::AwaitingGroup(port, host, now + RETRY);
            }
            descriptors.adding_peers.push(host);
        }
        let name = known.as_ref().map_or(0, |group| other_name(group.name));
        match port.send(&ShmHandshake::new(&self.ends, name, shared::is_sparse_free(), false), None) {
            Ok(()) => Step::AwaitingReply(port, host, known),
            Err(_) => Step::Start(now + RETRY_WHEN_REFUSED),
        }
    }

    fn reply(&self, port: Port, request: ShmHandshake) -> Result<Option<Arc<Group>>, Reason> {
        if !request.is_from_peer(&self.ends) {
            return Err(Reason::PeerHasNoRsock);
        }
        if let Some(group) = GROUPS.get().find(port.credentials()?, Some(request.group.get())) {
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
        if port.send_fds(&ShmHandshake::new(&self.ends, name, is_sparse, true), &[file.as_fd()]).is_err() {
            return Ok(None);
        }
        Ok(Some(GROUPS.get().add(Group::new(name, Side::Host, port, file, memory)?)?))
    }

    fn accept_reply(
        &self,
        port: Port,
        known: Option<Arc<Group>>,
        reply: ShmHandshake,
        file: Option<OwnFd>,
    ) -> Result<Arc<Group>, Reason> {
        let name = other_name(reply.group.get());
        if !reply.is_from_peer(&self.ends) {
            return Err(Reason::PeerHasNoRsock);
        } else if reply.is_new == 0 {
            return known.filter(|group| group.name == name).ok_or(Reason::PeerHasNoRsock);
        }
        // The kernel drops a descriptor that it has no room for.
        let file = file.ok_or(Reason::OutOfDescriptors)?;
        let memory = group::map_first(&file, reply.is_sparse == 1 && shared::is_sparse_free())?;
        Ok(GROUPS.get().add(Group::new(name, Side::Guest, port, file, memory)?)?)
    }
}
