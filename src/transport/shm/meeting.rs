//! How the two ends of a TCP connection on one host find each other.
//!
//! The first to be busy takes the connection's abstract Unix name and is the host; the other dials it.
//! Anybody can do either, so neither sends a byte until the kernel has said that the other's user owns
//! the far end of the TCP connection.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use libc::{POLLIN, pollfd};

use super::ENGINE;
use super::link::{MAPPING_LEN, ShmLink};
use super::peer::{Seat, other_name};
use crate::proto::lane::board::{self, Board};
use crate::proto::lane::greeting::{Ends, ShmGreeting};
use crate::runtime::progress::{self, Place, PollSet};
use crate::status::{Exposure, Reason};
use crate::sys::packet::{Credentials, Port};
use crate::sys::shared::Mapping;
use crate::sys::{self, Errno, kernel, own_fd, process, tcp};
use crate::transport::link::{Link, Mailslot, Meeting, Observer};

/// How soon to try again after a clash over the name, or when descriptors are short.
const RETRY: Duration = Duration::from_millis(1);
const RETRY_WHEN_SHORT: Duration = Duration::from_millis(100);
/// Names held at once. A connection beyond them can still dial.
const MAX_HOSTING: usize = 128;
/// Dials from strangers that a host turns away before it gives up.
const MAX_STRANGERS: u32 = 32;

type Slot = Arc<Mailslot<Box<dyn Link>>>;

enum Step {
    /// Not before this time.
    Start(Instant),
    Hosting(Port),
    AwaitingRequest(Port),
    /// Another meeting is founding the board that this one will use.
    Queued(Port, Credentials),
    AwaitingReply(Port, Credentials, Option<Seat>),
}

pub(super) struct Search {
    ends: Ends,
    slot: Slot,
    step: Step,
    deadline: Instant,
    strangers: u32,
    /// What to report if the time runs out.
    reason: Reason,
}

struct Handle(u64, Slot);

/// Starts looking for the other end, until `deadline`.
pub fn meet(ends: Ends, deadline: Instant, observer: Weak<dyn Observer>) -> Result<Box<dyn Meeting>, Reason> {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let (engine, id, slot) = (ENGINE.get(), NEXT.fetch_add(1, Relaxed), Mailslot::new(observer));
    progress::start(Place::Shm, engine)?;
    let (step, reason) = (Step::Start(Instant::now()), Reason::PeerHasNoRsock);
    engine
        .meetings
        .lock()
        .insert(id, Search { ends, slot: slot.clone(), step, deadline, strangers: 0, reason });
    progress::kick();
    Ok(Box::new(Handle(id, slot)))
}

impl Meeting for Handle {
    fn poll(&mut self) -> Option<Result<Box<dyn Link>, Reason>> {
        self.1.take()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // The thread's poll keeps a closed port open.
        if ENGINE.get().meetings.lock().remove(&self.0).is_some() {
            progress::kick();
        }
    }
}

/// What the meetings have between them.
struct Crowd {
    hosting: usize,
    founding: Vec<Credentials>,
    /// Descriptors that they may still take, counted once a turn.
    spare: Option<usize>,
    /// Those that wait for one all try again together.
    retry_at: Instant,
}

pub(super) fn service(
    all: &mut BTreeMap<u64, Search>,
    polled: &[pollfd],
    watch: &mut PollSet,
) -> Option<Instant> {
    let now = Instant::now();
    let mut crowd = Crowd { hosting: 0, founding: Vec::new(), spare: None, retry_at: now + RETRY_WHEN_SHORT };
    for search in all.values() {
        match search.step {
            Step::Hosting(_) => crowd.hosting += 1,
            Step::Start(at) if at > now + RETRY_WHEN_SHORT / 2 => crowd.retry_at = at,
            Step::AwaitingReply(_, host, None) => crowd.founding.push(host),
            _ => {}
        }
    }
    let is_ready = |port: &Port| polled.iter().any(|fd| fd.fd == port.fd() && fd.revents != 0);
    let mut next: Option<Instant> = None;
    all.retain(|_, search| {
        let is_due = match &search.step {
            Step::Start(at) => *at <= now,
            Step::Queued(..) => true,
            Step::Hosting(port) | Step::AwaitingRequest(port) | Step::AwaitingReply(port, ..) => {
                is_ready(port)
            }
        };
        let outcome = if is_due { search.advance(now, &mut crowd).transpose() } else { None };
        if let Some(outcome) = outcome.or_else(|| (now >= search.deadline).then_some(Err(search.reason))) {
            search.slot.put(outcome.map(|link| Box::new(link) as _));
            return false;
        }
        let at = match &search.step {
            Step::Start(at) => *at,
            Step::Queued(..) => now + RETRY,
            Step::Hosting(port) | Step::AwaitingRequest(port) | Step::AwaitingReply(port, ..) => {
                watch.push(kernel::interest(port.fd(), POLLIN));
                search.deadline
            }
        };
        next = Some(next.map_or(at, |next| next.min(at)));
        true
    });
    next
}

impl Search {
    fn advance(&mut self, now: Instant, crowd: &mut Crowd) -> Result<Option<ShmLink>, Reason> {
        // What breaks off half way starts again.
        self.step = match std::mem::replace(&mut self.step, Step::Start(now + RETRY)) {
            Step::Start(_) => self.start(now, crowd)?,
            Step::Hosting(door) => match door.accept() {
                Ok(port) => match self.check(&port) {
                    Ok(_) => Step::AwaitingRequest(port),
                    Err(Reason::FailedProof) if self.strangers < MAX_STRANGERS => {
                        (self.strangers, self.reason) = (self.strangers + 1, Reason::FailedProof);
                        Step::Hosting(door)
                    }
                    Err(reason) => return Err(reason),
                },
                Err(Errno::AGAIN | Errno::CONNABORTED) => Step::Hosting(door),
                Err(errno) => return Err(errno.into()),
            },
            Step::AwaitingRequest(port) => match port.receive_fds::<ShmGreeting>() {
                Ok((request, _)) => return self.reply(port, request),
                Err(Errno::AGAIN) => Step::AwaitingRequest(port),
                Err(_) => Step::Start(now + RETRY),
            },
            Step::Queued(port, host) => self.request(port, host, now, crowd),
            Step::AwaitingReply(port, host, seat) => match port.receive_fds() {
                Ok((reply, fds)) => return self.enter(port, seat, reply, &fds).map(Some),
                Err(Errno::AGAIN) => Step::AwaitingReply(port, host, seat),
                Err(_) => Step::Start(now + RETRY_WHEN_SHORT),
            },
        };
        Ok(None)
    }

    fn start(&mut self, now: Instant, crowd: &mut Crowd) -> Result<Step, Reason> {
        let spare = crowd.spare.get_or_insert_with(own_fd::spare);
        let Some(left) = spare.checked_sub(1) else {
            self.reason = Reason::OutOfDescriptors;
            return if crowd.hosting == 0 && own_fd::spare() == 0 {
                Err(self.reason)
            } else {
                Ok(Step::Start(crowd.retry_at))
            };
        };
        (*spare, self.reason) = (left, Reason::PeerHasNoRsock);
        let name = self.ends.meeting_name();
        // The peer would take this process for a stranger.
        let Ends { local, peer, .. } = self.ends;
        if tcp::owner(local, peer).is_ok_and(|owner| owner != rustix::process::geteuid().as_raw()) {
            return Err(Reason::Exposed(Exposure::Credentials));
        }
        match Port::dial(&name) {
            Ok(port) => return self.check(&port).map(|host| self.request(port, host, now, crowd)),
            Err(Errno::CONNREFUSED) if crowd.hosting < MAX_HOSTING => {}
            Err(Errno::CONNREFUSED | Errno::AGAIN) => return Ok(Step::Start(crowd.retry_at)),
            Err(errno) => return Err(errno.into()),
        }
        match Port::listen(&name) {
            Ok(door) => {
                crowd.hosting += 1;
                Ok(Step::Hosting(door))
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

    fn request(&self, port: Port, host: Credentials, now: Instant, crowd: &mut Crowd) -> Step {
        let seat = ENGINE.get().peers.join(host, None, &self.slot.observer);
        if seat.is_none() {
            if crowd.founding.contains(&host) {
                return Step::Queued(port, host);
            }
            crowd.founding.push(host);
        }
        let (board, index) = seat.as_ref().map_or((0, 0), |seat| (other_name(seat.peer.name), seat.index));
        match port.send(&ShmGreeting::new(&self.ends, board, index, 0), None) {
            Ok(()) => Step::AwaitingReply(port, host, seat),
            Err(_) => Step::Start(now + RETRY_WHEN_SHORT),
        }
    }

    fn reply(&self, port: Port, request: ShmGreeting) -> Result<Option<ShmLink>, Reason> {
        if !request.is_from_peer(&self.ends) {
            return Err(Reason::PeerHasNoRsock);
        }
        let (peers, observer) = (&ENGINE.get().peers, &self.slot.observer);
        let (memory, lane_fd) = Mapping::create(c"rsock", MAPPING_LEN)?;
        if let Some(seat) = peers.join(port.credentials()?, Some(request.board.get()), observer) {
            let reply = ShmGreeting::new(&self.ends, seat.peer.name, seat.index, 0);
            let sent = port.send_fds(&reply, &[lane_fd.as_fd()]);
            return Ok(sent.ok().map(|()| ShmLink::new(memory, true, seat, request.seat.get())));
        }
        let ((board, board_fd), name) =
            (Mapping::create(c"rsock", board::LEN)?, u64::from_ne_bytes(sys::random()?) | 1);
        if port
            .send_fds(&ShmGreeting::new(&self.ends, 0, 0, name), &[lane_fd.as_fd(), board_fd.as_fd()])
            .is_err()
        {
            return Ok(None);
        }
        let seat = peers.found(name, Board::new(Arc::new(board), true), port, observer)?;
        Ok(Some(ShmLink::new(memory, true, seat, 0)))
    }

    fn enter(
        &self,
        port: Port,
        seat: Option<Seat>,
        reply: ShmGreeting,
        fds: &[impl AsFd],
    ) -> Result<ShmLink, Reason> {
        if !reply.is_from_peer(&self.ends) {
            return Err(Reason::PeerHasNoRsock);
        }
        // The kernel drops the descriptors that it has no room for.
        let fd = |index: usize| fds.get(index).ok_or(Reason::OutOfDescriptors);
        let memory = Mapping::adopt(fd(0)?, MAPPING_LEN)?;
        let seat = match seat.filter(|seat| other_name(seat.peer.name) == reply.board.get()) {
            Some(seat) => seat,
            None => {
                let board = Board::new(Arc::new(Mapping::adopt(fd(1)?, board::LEN)?), false);
                ENGINE.get().peers.found(
                    other_name(reply.new_board.get()),
                    board,
                    port,
                    &self.slot.observer,
                )?
            }
        };
        Ok(ShmLink::new(memory, false, seat, reply.seat.get()))
    }
}
