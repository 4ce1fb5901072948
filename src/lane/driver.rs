//! Feeds a lane's state machine and carries out its actions: everything but the program's own bytes.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::edges::Exhaustion;
use super::heartbeat::Heartbeat;
use super::kernel::Tcp;
use super::overflow::Burst;
use super::refill::Refill;
use super::{LaneState, Path, Way, registry};
use crate::lane::link::{Link, Rendezvous};
use crate::proto::lane::handshake::Ends;
use crate::proto::lane::{Action, Health, Life, Notes, Patience, Sink, Source, Stage, View};
use crate::runtime::notify::{ANY, ERROR, Events, HUNG_UP, NOTED, READ_ENDED, READABLE, WRITABLE};
use crate::status::Reason;
use crate::sys::{Errno, Result};

/// How long a retirement waits: before it goes on unanswered where that is safe, before it resets when
/// the peer has been told, and before it resets at all.
const LATE: Duration = Duration::from_secs(1);
const OVER_ONCE_TOLD: Duration = Duration::from_secs(5);
const OVER: Duration = Duration::from_secs(30);
/// How long the peer has to join a link that it has set up.
const JOIN_LIMIT: Duration = Duration::from_secs(10);
/// How long a retirement waits for the resent bytes to reach the kernel's queue.
const RESEND_LIMIT: Duration = Duration::from_millis(500);
const RESEND_RETRY: Duration = Duration::from_millis(5);
const REFILL_RETRY: Duration = Duration::from_millis(1);
/// How long a killed peer's kernel is given to close its socket. It closes descriptors one by one.
const FIN_LIMIT: Duration = Duration::from_millis(20);
const DOWN_RETRY: Duration = Duration::from_millis(250);
/// Bytes that lie unread for this long go back to TCP, where a read that passes no hook finds them.
const UNREAD_LIMIT: Duration = Duration::from_secs(2);
/// No honest peer makes one step take more rounds than this.
const MAX_PASSES: usize = 16;

/// What the owner must pass on.
pub struct News {
    pub events: Events,
    /// If it has changed.
    pub deadline: Option<Option<Instant>>,
    pub has_new_state: bool,
}

/// A time by which the reader's cursor should have moved.
#[derive(Clone, Copy)]
pub struct Stall {
    pub until: Instant,
    pub acknowledged: u32,
}

pub struct Driver {
    pub tcp: Tcp,
    pub ends: Ends,
    pub path: Path,
    pub rendezvous: Option<Box<dyn Rendezvous>>,
    pub link: Option<Box<dyn Link>>,
    pub life: Life,
    published: Notes,
    /// As of the last step.
    pub peer: Notes,
    /// Why there is no link, or soon will be none.
    pub reason: Option<Reason>,
    pub is_for_good: bool,
    told: LaneState,
    linked_at: Instant,

    /// Since when somebody has been waiting for a retirement.
    pub fallback_requested_at: Option<Instant>,
    pub is_leaving: bool,
    /// A child of `vfork` has asked for a retirement, for this reason.
    pub requested_fallback: Option<Reason>,
    pub is_closed: bool,
    /// The program has closed the socket, or is exiting.
    pub is_released: bool,
    has_had_link: bool,
    /// Resent bytes are on their way, and are waited for until then.
    pub resend_deadline: Option<Instant>,
    /// The offset in TCP's stream at which the resent bytes end.
    landing_end: u64,
    /// The peer was killed with our bytes unread. They are not resent until then, unless its socket has closed.
    pub fin_deadline: Option<Instant>,
    /// While this goes on, the socket is neither read nor written.
    pub refill: Option<Refill>,
    pub is_read_shut: bool,
    pub is_write_shut: bool,
    pub has_sent_fin: bool,

    /// The program has been seen to read through us, since the last round if there was one.
    pub has_reader: bool,
    /// The program has been told of bytes to read, and has read none since.
    pub reported_readable: bool,
    pub is_blocked: bool,
    /// Where reads and writes went when a waiter last asked what to watch the kernel for.
    pub watched: (Source, Sink),
    /// Since a writer found the lane full, and since one last wrote.
    pub stall: Option<Stall>,
    pub unread_deadline: Option<Stall>,
    /// Until the reader's cursor moves from this value, TCP has room for only so many more lane bytes.
    pub allowance: Option<(u32, usize)>,
    pub burst: Option<Burst>,
    /// TCP has refused the last write.
    pub is_tcp_full: bool,
    pub exhaustion: Exhaustion,
    pub heartbeat: Heartbeat,

    pub has_stirred: bool,
    events: Events,
    deadline: Option<Instant>,
}

impl Driver {
    pub fn new(tcp: Tcp, ends: Ends, path: Path) -> Self {
        Self {
            tcp,
            ends,
            path,
            rendezvous: None,
            link: None,
            life: Life::default(),
            published: Notes::default(),
            peer: Notes::default(),
            reason: None,
            is_for_good: false,
            told: LaneState::Rendezvous,
            linked_at: Instant::now(),
            fallback_requested_at: None,
            is_leaving: false,
            requested_fallback: None,
            is_closed: false,
            is_released: false,
            has_had_link: false,
            resend_deadline: None,
            landing_end: 0,
            fin_deadline: None,
            refill: None,
            is_read_shut: false,
            is_write_shut: false,
            has_sent_fin: false,
            has_reader: false,
            reported_readable: false,
            is_blocked: false,
            watched: (Source::Tcp, Sink::Tcp),
            stall: None,
            unread_deadline: None,
            allowance: None,
            burst: None,
            is_tcp_full: false,
            exhaustion: Exhaustion::default(),
            heartbeat: Heartbeat::default(),
            has_stirred: false,
            events: 0,
            deadline: None,
        }
    }

    pub fn state(&self) -> LaneState {
        match self.reason {
            _ if self.link.is_some() || self.refill.is_some() => LaneState::Linked,
            _ if self.tcp.error.is_some() && !self.is_closed && self.is_for_good => LaneState::Linked,
            Some(reason) if self.is_for_good => LaneState::Over(reason),
            Some(reason) => LaneState::Missed(reason),
            None => LaneState::Rendezvous,
        }
    }

    pub fn take_state_change(&mut self) -> bool {
        let state = self.state();
        std::mem::replace(&mut self.told, state) != state
    }

    pub fn stir(&mut self, events: Events) {
        (self.has_stirred, self.events) = (true, self.events | events);
    }

    pub fn take_news(&mut self) -> News {
        self.has_stirred = false;
        let deadline = self.next_deadline();
        News {
            events: std::mem::take(&mut self.events),
            deadline: (std::mem::replace(&mut self.deadline, deadline) != deadline).then_some(deadline),
            has_new_state: self.state() != self.told,
        }
    }

    fn next_deadline(&self) -> Option<Instant> {
        if self.refill.is_some() {
            return Some(Instant::now() + REFILL_RETRY);
        }
        let (link, now) = (self.link.as_ref()?, Instant::now());
        let fallback_requested_at = self.fallback_requested_at.and_then(|since| {
            [LATE, OVER_ONCE_TOLD, OVER].map(|limit| since + limit).into_iter().find(|at| *at > now)
        });
        let join = (self.peer.sending.stage == Stage::Absent && !self.is_leaving)
            .then(|| self.linked_at + JOIN_LIMIT);
        let down = link.is_down().then(|| {
            self.deadline.filter(|at| *at > now).map_or(now + DOWN_RETRY, |at| at.min(now + DOWN_RETRY))
        });
        let resend = self.life.is_resending().then(|| now + RESEND_RETRY);
        let [stall, unread_deadline] =
            [self.stall, self.unread_deadline].map(|stall| stall.map(|stall| stall.until));
        [
            fallback_requested_at,
            join,
            resend,
            self.resend_deadline,
            stall,
            unread_deadline,
            down,
            self.heartbeat.due,
        ]
        .into_iter()
        .flatten()
        .min()
    }

    pub fn find_peer(&mut self, start: impl FnOnce() -> std::result::Result<Box<dyn Rendezvous>, Reason>) {
        if self.rendezvous.is_none() && self.link.is_none() && !self.is_for_good {
            (self.rendezvous, self.reason) =
                start().map_or_else(|reason| (None, Some(reason)), |new| (Some(new), None));
            self.told = LaneState::Rendezvous;
            self.stir(0);
        }
    }

    fn join(&mut self, link: Box<dyn Link>) {
        if let Some(fork_owner) = self.tcp.traffic.fork_owner.get() {
            if let Err(errno) = registry::answer_other_owners() {
                return self.reason = Some(errno.into());
            }
            if !fork_owner.link() {
                return (self.reason, self.is_for_good) = (Some(Reason::SharedWithAnotherProcess), true);
            }
        }
        if !self.tcp.can_send() {
            self.has_sent_fin = true;
            self.life.retire_outbound();
        }
        if self.is_read_shut {
            self.life.abandon_inbound();
        }
        // For epoll sets that looked before there was a link to ask.
        link.want(true, false);
        (self.link, self.is_for_good, self.linked_at) = (Some(link), true, Instant::now());
    }

    /// Brings everything up to date.
    pub fn step(&mut self) {
        self.stir(0);
        if let Some(outcome) = self.rendezvous.as_mut().and_then(|rendezvous| rendezvous.poll()) {
            self.rendezvous = None;
            match outcome {
                Ok(link) => self.join(link),
                Err(reason) => self.reason = Some(reason),
            }
            self.stir(NOTED);
        }
        if self.refill.is_some() {
            return self.advance_refill();
        } else if self.link.is_none() {
            return;
        }
        if self.tcp.traffic.fork_owner.get().is_some_and(|fork_owner| fork_owner.is_contested()) {
            self.begin_leaving(Reason::SharedWithAnotherProcess, true);
        }
        let before = (self.life.source(), self.life.sink(), self.life, self.peer);
        self.mind_reader();
        for _ in 0..MAX_PASSES {
            if !self.pass() {
                break;
            }
        }
        let (source, sink) = (self.life.source(), self.life.sink());
        // A grant changes nothing for readers, and they would take it for an edge.
        if source != before.0 && source != Source::Granted {
            self.stir(READABLE | READ_ENDED);
        }
        if sink != before.1 {
            self.stir(WRITABLE);
        }
        if (self.life, self.peer) != (before.2, before.3) {
            self.stir(NOTED);
        }
        self.mind_writer();
    }

    /// A step for when the program is not calling. TCP may know that a link is down because its peer is dead.
    pub fn review(&mut self) {
        if let Some(reason) = self.requested_fallback.take() {
            self.fall_back(reason);
        } else if self.link.is_none()
            && self.tcp.traffic.fork_owner.get().is_some_and(|fork_owner| fork_owner.is_contested())
        {
            self.fall_back(Reason::SharedWithAnotherProcess);
        }
        self.step();
        self.beat();
        if self.link.as_ref().is_some_and(|link| link.is_down()) {
            self.ask_kernel();
        }
    }

    /// One turn of the state machine. True if anything changed.
    fn pass(&mut self) -> bool {
        self.publish();
        let Some(mut view) = self.link.as_mut().map(|link| link.view()) else { return false };
        (view.patience, self.peer) = (self.patience(&view), view.peer);
        let before = self.life;
        // With no deadline, which such a link might miss.
        if self.link.as_ref().is_some_and(|link| link.is_unreliable()) {
            self.reason.get_or_insert(Reason::Unreliable);
            self.life.retire_outbound();
        }
        match self.life.step(&view) {
            Some(_) if self.has_lost_socket() => return false,
            Some(Action::Resend) => self.start_resend(&view),
            Some(Action::Refill { tcp_start }) => {
                self.start_refill(tcp_start);
                return false;
            }
            Some(Action::Skip) => {
                let unread = self.link.as_mut().map_or(0, |link| link.unread());
                self.landing_end = view.peer.sending.tcp_start.saturating_add(unread as u64);
                self.link.iter_mut().for_each(|link| link.skip());
                self.has_reader = false;
                self.resend_deadline = view.has_pending.then(|| Instant::now() + RESEND_LIMIT);
            }
            Some(Action::Reset) => self.reset(),
            None => {}
        }
        self.publish();
        self.mind_killed_peer();
        if self.life.is_resending()
            && self.fin_deadline.is_none()
            && self.tcp.resend(self.fallback_requested_at.is_some())
        {
            self.life.handle_resent();
        }
        if self.life.sink() == Sink::Tcp {
            self.tcp.forgive();
        }
        self.grant();
        if view.peer.sending.stage == Stage::Absent && self.linked_at.elapsed() >= JOIN_LIMIT {
            self.begin_leaving(Reason::PeerHasNoRsock, true);
        }
        if self.life != before {
            return true;
        }
        if self.is_write_shut && !self.has_sent_fin && self.life.may_end_stream(&view) {
            let _ = self.send_fin();
        }
        if !self.is_leaving && self.life.source() == Source::Tcp {
            self.fallback_requested_at = None;
        }
        // Notes that cannot be delivered are not waited for for ever.
        let view = View { is_delivered: view.is_delivered || view.patience == Patience::Over, ..view };
        // `has_landed` goes first, since it also takes a landing that is overdue off the deadlines.
        if self.has_landed() && self.life.is_over(&view) {
            self.end();
        }
        false
    }

    /// Whether resent bytes have yet to reach the kernel's queue.
    pub fn is_landing(&mut self) -> bool {
        self.resend_deadline.take_if(|until| Instant::now() >= *until);
        self.resend_deadline.is_some() && self.tcp.events() & READABLE == 0
    }

    /// Whether the kernel has all the resent bytes that it would have had by now without a lane. Those still with the
    /// peer would be lost to its reset, and would reset a socket that has been shut down.
    pub fn has_landed(&mut self) -> bool {
        !self.is_landing()
            && (self.resend_deadline.is_none()
                || self.tcp.received() >= self.landing_end
                || self.tcp.events() & (READ_ENDED | ERROR) != 0
                || self.tcp.is_filling_up())
    }

    pub fn publish(&mut self) {
        if let Some(link) = &mut self.link
            && std::mem::replace(&mut self.published, self.life.notes()) != self.published
        {
            link.publish(self.published);
        }
    }

    fn patience(&self, view: &View) -> Patience {
        let limit = if view.is_delivered && !self.life.is_resending() { OVER_ONCE_TOLD } else { OVER };
        match self.fallback_requested_at.map(|since| since.elapsed()) {
            Some(time) if time >= limit => Patience::Over,
            Some(time) if time >= LATE => Patience::Late,
            _ => Patience::Fresh,
        }
    }

    fn start_resend(&mut self, view: &View) {
        let bytes = self.link.as_mut().map_or_else(Vec::new, |link| link.recall());
        let was_killed = view.health == Health::Deserted && !view.peer.sending.is_retired;
        self.fin_deadline = (was_killed && !bytes.is_empty()).then(|| Instant::now() + FIN_LIMIT);
        self.note_totals();
        self.tcp.owe(bytes);
    }

    /// A killed peer's kernel would have reset the connection, had it known of the bytes left unread on the lane.
    /// Bytes that cross its FIN would not bring that reset. If no FIN comes, another process holds the socket.
    fn mind_killed_peer(&mut self) {
        let Some(deadline) = self.fin_deadline else { return };
        match self.tcp.events() & (READ_ENDED | ERROR) {
            0 if Instant::now() < deadline => {}
            // Aborting would discard what the kernel holds. A refill puts the reset behind that.
            READ_ENDED if self.tcp.unread() > 0 => {
                self.tcp.error = Some(Errno::CONNRESET);
                self.begin_leaving(Reason::Reset, true);
                self.give_up(Reason::Reset);
            }
            READ_ENDED => self.reset(),
            _ => self.fin_deadline = None,
        }
    }

    /// The stream offset of the next byte that the program writes.
    pub fn offset_sent(&self) -> u64 {
        let traffic = &self.tcp.traffic;
        (traffic.moved(Way::Out) + traffic.card.fast()[1]).saturating_sub(traffic.resent.load(Relaxed))
    }

    /// Keeps the counts of `TCP_INFO` from falling in what comes next.
    pub fn note_totals(&mut self) {
        let received = self.tcp.received();
        // A peer that is leaving may already have resent what is unread on the lane.
        let sending = self.link.as_mut().map(|link| link.view().peer.sending);
        let resent = sending
            .filter(|sending| matches!(sending.stage, Stage::Leaving | Stage::Idle))
            .map_or(0, |sending| received.saturating_sub(sending.tcp_start));
        let on_lane = self.tcp.traffic.card.fast()[0] + (self.unread_on_lane() as u64).saturating_sub(resent);
        // The kernel counts a FIN as a byte, but one that is about to become a reset was never sent on Linux.
        let is_resetting = self.fin_deadline.is_some() || self.tcp.error.is_some();
        let false_fin = is_resetting && self.tcp.events() & (READ_ENDED | ERROR) == READ_ENDED;
        let totals = [received.saturating_sub(false_fin.into()) + on_lane, self.offset_sent()];
        self.tcp
            .traffic
            .least_totals
            .iter()
            .zip(totals)
            .for_each(|(least, total)| _ = least.fetch_max(total, Relaxed));
    }

    pub fn unread_on_lane(&mut self) -> usize {
        let is_on_lane = self.life.source() != Source::Tcp;
        self.link.as_mut().filter(|_| is_on_lane).map_or(0, |link| link.unread())
    }

    /// Finds out whether the socket was closed where no hook saw it, and if so leaves the lane without touching the
    /// descriptor again. The peer then does as if this process had been killed, which in shared memory loses nothing.
    pub fn has_lost_socket(&mut self) -> bool {
        let is_lost = (self.link.is_some() || self.refill.is_some()) && !self.tcp.is_still_open();
        if is_lost {
            self.tcp.let_go();
            (self.reason, self.refill, self.tcp.error) = (Some(Reason::Bypassed), None, None);
            self.life.abandon_inbound();
            self.give_up(Reason::Bypassed);
            self.tcp.traffic.fork_owner.get().into_iter().for_each(|fork_owner| fork_owner.abandon());
        }
        is_lost
    }

    pub fn wants_to_grant(&self) -> bool {
        self.has_reader && self.life.can_grant(&self.peer) && self.tcp.traffic.is_clear(Way::In)
    }

    fn grant(&mut self) {
        if self.wants_to_grant() {
            match self.tcp.has_seen_all(Way::In) {
                Some(true) => self.life.grant(),
                Some(false) => self.begin_leaving(Reason::Bypassed, true),
                None => {}
            }
        }
    }

    #[cold]
    pub fn expect_reading(&mut self) {
        self.start_heartbeat();
        let until = Instant::now() + UNREAD_LIMIT;
        self.unread_deadline =
            self.link.as_mut().map(|link| Stall { until, acknowledged: link.acknowledged() });
        self.stir(0);
    }

    /// Ends a round whose bytes nobody reads.
    fn mind_reader(&mut self) {
        let due = self.unread_deadline.take_if(|unread_deadline| Instant::now() >= unread_deadline.until);
        let (Some(unread_deadline), Some(link), Sink::Lane) = (due, &mut self.link, self.life.sink()) else {
            return;
        };
        match link.has_unconsumed() {
            Some(false) => {}
            Some(true) if link.acknowledged() == unread_deadline.acknowledged => self.life.leave(),
            _ => self.expect_reading(),
        }
    }

    /// Wakes a writer that has room again, and lets one that has had none for too long go on over TCP.
    fn mind_writer(&mut self) {
        if self.life.sink() != Sink::Lane {
            return (self.is_blocked, self.stall) = (false, None);
        }
        if self.is_blocked {
            self.block();
        }
        let (Some(link), Some(stall)) = (&mut self.link, self.stall) else { return };
        if Instant::now() < stall.until {
            return;
        }
        self.stall = None;
        // Notes that are not delivered mean a link that is down, and TCP would do no better.
        if self.is_blocked && link.acknowledged() == stall.acknowledged && link.view().is_delivered {
            self.life.leave();
            self.step();
        } else if self.is_blocked {
            self.block();
        }
    }

    /// Whether the first write should go on waiting for the lane. It is told when that changes.
    pub fn is_worth_waiting_for(&mut self) -> bool {
        self.step();
        let may_come =
            self.rendezvous.is_some() || (self.link.is_some() && !self.life.notes().sending.is_retired);
        may_come && self.life.notes().sending.round == 0 && !self.life.can_take(&self.peer)
    }

    /// Asks the kernel about the socket, and acts on what no note explains.
    pub fn ask_kernel(&mut self) -> Events {
        const NOT_OPEN: Events = libc::POLLNVAL as Events;
        if self.refill.is_some() {
            return 0;
        }
        let events = self.tcp.events();
        if self.link.is_none() || events & (READABLE | HUNG_UP | NOT_OPEN) == 0 {
            return events;
        } else if self.has_lost_socket() {
            return 0;
        }
        let before = self.life;
        self.step();
        if self.refill.is_some() || self.link.is_none() || self.life.sink() != before.sink() {
            return self.ask_kernel();
        }
        let is_open =
            matches!(self.life.source(), Source::Granted | Source::Lane { .. }) && !self.life.is_finishing();
        if events & HUNG_UP != 0 && (events & ERROR != 0 || !self.has_sent_fin) {
            self.give_up(Reason::PeerLeft);
        } else if is_open && self.has_caught_up() && events & READABLE != 0 && self.tcp.unread() > 0 {
            // The peer may have resent them since the step, or have died and left the socket to another process.
            self.link.iter_mut().for_each(|link| link.check_peer());
            self.step();
            if self.has_caught_up() && !self.life.is_finishing() {
                self.reset();
            }
        } else if is_open && events & READ_ENDED != 0 {
            self.link.iter_mut().for_each(|link| link.lose());
        } else {
            return events;
        }
        self.step();
        if self.refill.is_some() { 0 } else { self.tcp.events() }
    }

    /// Whether the next byte to read is the lane's.
    #[inline]
    pub fn has_caught_up(&self) -> bool {
        self.life.source() == Source::Lane { tcp_start: self.tcp.traffic.moved(Way::In) }
    }

    pub fn reset(&mut self) {
        self.note_totals();
        self.tcp.abort();
        self.reason = Some(Reason::Reset);
        self.give_up(Reason::Reset);
    }

    /// The TCP connection is over. Only the bytes that have already arrived are of any use.
    pub fn give_up(&mut self, reason: Reason) {
        self.reason.get_or_insert(reason);
        self.tcp.forgive();
        (self.has_sent_fin, self.fin_deadline) = (true, None);
        let tcp_start = match self.life.source() {
            Source::Lane { tcp_start } => Some(tcp_start),
            // Over RDMA the sender may have begun to resend, and its note not have arrived.
            Source::Wait if self.life.is_finishing() || self.path == Path::Shm => {
                Some(self.peer.sending.tcp_start).filter(|_| self.peer.sending.is_on_lane())
            }
            _ => None,
        };
        let has_unread = self.link.as_mut().is_some_and(|link| link.unread() > 0);
        let read = self.tcp.traffic.moved(Way::In);
        let has_arrived = |start: &u64| (read..=read + self.tcp.unread() as u64).contains(start);
        self.life.handle_reset(tcp_start.filter(|start| has_unread && has_arrived(start)));
        self.stir(ANY);
        match &mut self.link {
            Some(link) if self.life.is_finishing() => link.lose(),
            _ => self.end(),
        }
    }

    fn send_fin(&mut self) -> Result<()> {
        self.has_sent_fin = true;
        self.tcp.shutdown(false, true)
    }

    pub fn end(&mut self) {
        // The next reader may pass no hook, and must find the error in the kernel.
        if self.is_leaving
            && !self.is_closed
            && self.tcp.error == Some(Errno::CONNRESET)
            && self.refill.is_none()
        {
            self.link.iter_mut().for_each(|link| link.skip());
            return self.start_refill(self.tcp.traffic.moved(Way::In));
        }
        self.tcp.stop_probing();
        if self.link.take().is_some() {
            if self.is_write_shut && !self.has_sent_fin {
                let _ = self.send_fin();
            }
            self.has_had_link = true;
        }
        // While the program holds the socket, its anchor ends the claim, after it has seen to the epoll sets.
        if let (Some(fork_owner), true) =
            (self.tcp.traffic.fork_owner.get(), self.is_released && self.has_had_link)
        {
            fork_owner.is_mine().then(|| fork_owner.end());
        }
        self.reason.get_or_insert(Reason::PeerLeft);
        (self.rendezvous, self.is_for_good, self.fallback_requested_at) = (None, true, None);
        if self.is_closed {
            self.tcp.let_go();
        }
    }

    pub fn begin_leaving(&mut self, reason: Reason, has_next_reader: bool) {
        self.reason.get_or_insert(reason);
        self.life.retire_outbound();
        self.tcp.stop_probing();
        if !has_next_reader {
            self.resend_deadline = None;
            self.life.abandon_inbound();
        } else if !self.is_leaving {
            self.life.retire_inbound();
        }
        if !std::mem::replace(&mut self.is_leaving, true) {
            self.fallback_requested_at = Some(Instant::now());
        }
    }
}
