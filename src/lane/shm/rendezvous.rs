//! How the two ends of a TCP connection on one host find each other.
//!
//! The first to be busy takes the connection's abstract Unix name and is the host; the other dials it.
//! Anybody can do either, so neither sends a byte until the kernel has said that the other's user owns
//! the far end of the TCP connection.

use std::os::fd::{AsFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::link::{Owner, ShmLink, mapping_len};
use super::peer::{PEERS, WakeSlot, other_name};
use crate::lane::link::{Link, RendezvousResult};
use crate::proto::lane::handshake::{Ends, Pair, ShmHandshake};
use crate::proto::lane::ring::Side;
use crate::proto::lane::wake_bitmap;
use crate::status::{FallbackCause, Reason};
use crate::sys::packet::{Credentials, Port};
use crate::sys::shared::{self, Mapping};
use crate::sys::{self, Errno, own_fd, process, tcp};

/// How soon to try again after a clash over the name, or after the peer has turned a dial away.
const RETRY: Duration = Duration::from_millis(1);
const RETRY_WHEN_REFUSED: Duration = Duration::from_millis(100);
/// The most names that a process holds at once. A connection beyond them can still dial.
const MAX_HOSTING: usize = 128;
/// The number of dials from strangers that a host turns away before it gives up.
const MAX_STRANGERS: u32 = 32;

pub(super) type Outcome = Arc<RendezvousResult<Box<dyn Link>>>;

enum Step {
    /// The search starts, or starts again, at this time.
    Start(Instant),
    /// Nobody held the name, and there was no descriptor to spare for holding it, or even for dialling.
    Queued,
    Hosting(Port),
    AwaitingRequest(Port),
    /// Another rendezvous is setting up the wake bitmap that this one will use. Look again at this time.
    AwaitingBitmap(Port, Credentials, Instant),
    AwaitingReply(Port, Credentials, Option<WakeSlot>),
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
    owner: Owner,
    outcome: Outcome,
    step: Step,
    pub deadline: Instant,
    strangers: u32,
    /// What to report if the time runs out.
    reason: Reason,
}

/// The descriptors that the searches hold between them, and how many more they may take.
#[derive(Default)]
pub(super) struct Descriptors {
    hosting: usize,
    pub dialling: usize,
    /// The processes with which a new wake bitmap is being set up.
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
                Step::AwaitingBitmap(..) | Step::AwaitingReply(.., Some(_)) => descriptors.dialling += 1,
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
    pub fn new(ends: Ends, owner: Owner, outcome: Outcome, deadline: Instant) -> Self {
        let (step, reason) = (Step::Start(Instant::now()), Reason::PeerHasNoRsock);
        Self { ends, owner, outcome, step, deadline, strangers: 0, reason }
    }

    pub fn pair(&self) -> Pair {
        self.ends.pair()
    }

    pub fn state(&self) -> State {
        match &self.step {
            Step::Queued => State::Queued,
            Step::Start(at) | Step::AwaitingBitmap(.., at) => State::Pausing(*at),
            Step::Hosting(port) | Step::AwaitingRequest(port) | Step::AwaitingReply(port, ..) => {
                State::Watching(port.fd())
            }
        }
    }

    pub fn holds_name(&self) -> bool {
        matches!(self.step, Step::Hosting(_))
    }

    /// A peer that has just dialled it finds the connection closed, and tries again.
    pub fn give_up_name(self) -> Self {
        Self { step: Step::Queued, ..self }
    }

    /// Takes the next step, and returns the search unless it is over.
    pub fn advance(mut self, now: Instant, descriptors: &mut Descriptors) -> Option<Self> {
        let outcome = match self.take_step(now, descriptors).transpose() {
            Some(outcome) => outcome,
            None if now >= self.deadline => Err(self.reason),
            None => return Some(self),
        };
        self.outcome.put(outcome.map(|link| Box::new(link) as _));
        None
    }

    fn take_step(&mut self, now: Instant, descriptors: &mut Descriptors) -> Result<Option<ShmLink>, Reason> {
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
            Step::AwaitingBitmap(port, host, _) => self.request(port, host, now, descriptors),
            Step::AwaitingReply(port, host, slot) => match port.receive_fds() {
                Ok((reply, fds)) => return self.join(port, slot, reply, &fds).map(Some),
                Err(Errno::AGAIN) => Step::AwaitingReply(port, host, slot),
                Err(_) => Step::Start(now + RETRY_WHEN_REFUSED),
            },
        };
        Ok(None)
    }

    fn start(&mut self, now: Instant, descriptors: &mut Descriptors) -> Result<Step, Reason> {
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
        let slot = PEERS.get().join(host, None, &self.owner.observer);
        if slot.is_none() {
            if descriptors.adding_peers.contains(&host) {
                return Step::AwaitingBitmap(port, host, now + RETRY);
            }
            descriptors.adding_peers.push(host);
        }
        let (wake_bitmap, index) =
            slot.as_ref().map_or((0, 0), |slot| (other_name(slot.peer.name), slot.index));
        match port
            .send(&ShmHandshake::new(&self.ends, wake_bitmap, index, shared::is_sparse_free().into()), None)
        {
            Ok(()) => Step::AwaitingReply(port, host, slot),
            Err(_) => Step::Start(now + RETRY_WHEN_REFUSED),
        }
    }

    fn reply(&self, port: Port, request: ShmHandshake) -> Result<Option<ShmLink>, Reason> {
        if !request.is_from_peer(&self.ends) {
            return Err(Reason::PeerHasNoRsock);
        }
        let (peers, observer) = (PEERS.get(), &self.owner.observer);
        let has_extensions = request.new_bitmap.get() == 1 && shared::is_sparse_free();
        let (memory, lane_fd) = Mapping::create(c"rsock", mapping_len(has_extensions))?;
        if let Some(slot) = peers.join(port.credentials()?, Some(request.wake_bitmap.get()), observer) {
            let reply = ShmHandshake::new(&self.ends, slot.peer.name, slot.index, 0);
            let sent = port.send_fds(&reply, &[lane_fd.as_fd()]);
            return Ok(sent
                .ok()
                .map(|()| ShmLink::new(memory, Side::Host, slot, request.slot.get(), &self.owner)));
        }
        let ((wake_bitmap, bitmap_fd), name) =
            (Mapping::create(c"rsock", wake_bitmap::LEN)?, u64::from_ne_bytes(sys::random()?) | 1);
        if port
            .send_fds(&ShmHandshake::new(&self.ends, 0, 0, name), &[lane_fd.as_fd(), bitmap_fd.as_fd()])
            .is_err()
        {
            return Ok(None);
        }
        let slot = peers.add(name, (wake_bitmap, Side::Host), port, observer)?;
        Ok(Some(ShmLink::new(memory, Side::Host, slot, 0, &self.owner)))
    }

    fn join(
        &self,
        port: Port,
        slot: Option<WakeSlot>,
        reply: ShmHandshake,
        fds: &[impl AsFd],
    ) -> Result<ShmLink, Reason> {
        if !reply.is_from_peer(&self.ends) {
            return Err(Reason::PeerHasNoRsock);
        }
        // The kernel drops the descriptors that it has no room for.
        let fd = |index: usize| fds.get(index).ok_or(Reason::OutOfDescriptors);
        let memory = match Mapping::adopt(fd(0)?, mapping_len(false)) {
            Err(Errno::PROTO) if shared::is_sparse_free() => Mapping::adopt(fd(0)?, mapping_len(true)),
            memory => memory,
        }?;
        let slot = match slot.filter(|slot| other_name(slot.peer.name) == reply.wake_bitmap.get()) {
            Some(slot) => slot,
            None => {
                let wake_bitmap = (Mapping::adopt(fd(1)?, wake_bitmap::LEN)?, Side::Guest);
                PEERS.get().add(
                    other_name(reply.new_bitmap.get()),
                    wake_bitmap,
                    port,
                    &self.owner.observer,
                )?
            }
        };
        Ok(ShmLink::new(memory, Side::Guest, slot, reply.slot.get(), &self.owner))
    }
}
