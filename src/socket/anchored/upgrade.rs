//! Giving a busy socket a lane, and following that lane's state until it ends.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::anchor::{Anchor, BYTES_PER_CALL, Control, Phase, ends_of};
use super::forecast::Effort;
use super::kernel_options;
use crate::config::settings;
use crate::lane::{self, Holder, Lane, LaneState, Path};
use crate::runtime::{progress, signals};
use crate::status::{self, FallbackCause, Reason};
use crate::sys::{heap, own_fd, process, tcp};

/// How often one end looks for the other. Between two tries it lets this much time and this many calls pass.
const MAX_RENDEZVOUS: u8 = 4;
const RENDEZVOUS_PAUSE: Duration = Duration::from_secs(3);
const RENDEZVOUS_CALLS: u64 = 32;
/// How often an end that must stay on TCP tries to tell its peer why. Its traffic doubles between two tries.
const MAX_DECLINES: u8 = 6;
/// Over the network the later pauses are longer, so that a connection outlasts the server's memory of a refusal.
const LATER_PAUSES_OVER_RDMA: [Duration; 2] = [Duration::from_secs(60), Duration::from_secs(120)];
/// A row in `rsock status` would cost a connection that is shorter than this too much.
const WORTH_SHOWING: Duration = Duration::from_millis(20);

const PASSED: Reason = Reason::Exposed(FallbackCause::Passing);

/// Below this RLIMIT_NOFILE there are no lanes. The kernel refuses to poll more descriptors than the limit, and a
/// wait on a lane polls several.
pub const LEAST_DESCRIPTOR_LIMIT: u64 = 16;

impl Anchor {
    /// Counts a read or write, and starts looking for the peer if that makes the socket busy.
    #[inline]
    pub(super) fn count_call(&self, bytes: usize) {
        let added = BYTES_PER_CALL + bytes as u64;
        let before = self.activity.fetch_add(added, Relaxed);
        if before == 0 {
            self.first_activity.store(added, Relaxed);
        }
        if before + added >= self.busy_at.load(Relaxed) {
            self.start_rendezvous();
        }
    }

    fn postpone_rendezvous(&self, calls: u64) {
        self.busy_at.store(self.activity.load(Relaxed) + calls * BYTES_PER_CALL, Relaxed);
    }

    /// Looks for the peer, if the socket may have a lane and this is a good moment.
    #[cold]
    pub(super) fn start_rendezvous(&self) {
        // This finds new offers, and lets go of the lanes that have ended since the program last came here.
        if lane::has_groups() && !process::is_confined() {
            progress::drive();
        }
        let mut control = self.control.lock();
        if self.busy_at.load(Relaxed) == u64::MAX || self.phase() == Phase::Plain {
            return;
        }
        let is_allowed = status::check_seccomp().is_ok();
        if is_allowed && self.awaits_handover(&mut control) {
            if self.is_busy() && control.last_pause.replace(PASSED).is_none() {
                self.publish_status(Err(PASSED));
            }
            return self.look_again_later();
        }
        let effort = match is_allowed && control.tcp_reason.is_none() {
            true => {
                let effort = self.effort_deserved(&mut control);
                self.listen_if_due(&mut control);
                effort
            }
            false if self.is_busy() || settings().upgrade_after == 0 => Effort::Search,
            false => Effort::Nothing { until_busy: true },
        };
        let is_pausing = control.next_rendezvous.is_some_and(|time| Instant::now() < time);
        // The peer's own search may have set a group up meanwhile.
        let has_new_group =
            || control.ends.is_some_and(|ends| lane::has_rdma_group_with(&ends) && lane::has_partner(&ends));
        let joins_meanwhile =
            is_pausing && effort == Effort::Search && settings().upgrade_after > 0 && has_new_group();
        let effort = if joins_meanwhile { Effort::Join } else { effort };
        let is_new_search = effort == Effort::Search && !control.is_searching;
        // A search may start a thread, which takes `malloc`.
        let must_wait = || {
            (is_pausing && !joins_meanwhile) || (is_allowed && is_new_search && signals::may_be_in_handler())
        };
        match effort {
            Effort::NotConnected => return,
            Effort::Nothing { until_busy: true } => {
                return self.busy_at.store(settings().upgrade_after * BYTES_PER_CALL, Relaxed);
            }
            Effort::Nothing { until_busy: false } => {
                self.show_if_held_back(&mut control);
                return self.look_again_later();
            }
            _ if must_wait() => return self.postpone_rendezvous(RENDEZVOUS_CALLS),
            Effort::Join | Effort::Search => {}
        }
        let lane = match control.tcp_reason.map_or_else(|| self.make_lane(&control), Err) {
            Ok(Some(lane)) => lane,
            Ok(None) => return,
            Err(reason) => {
                // The user hears of the reason only once the socket has moved something.
                control.tcp_reason = Some(reason);
                control.listening = None;
                if self.is_busy() {
                    self.decline(&mut control, reason);
                } else if let (Reason::NoKey | Reason::Protected, true) = (reason, control.decline_count == 0)
                {
                    self.tell_peer(&mut control, reason);
                }
                return;
            }
        };
        if settings().upgrade_after > 0 {
            self.look_again_later();
        } else {
            self.busy_at.store(u64::MAX, Relaxed);
        }
        if control.is_read_shut {
            let _ = lane.shutdown(true, false);
        }
        let was_searching = control.is_searching;
        if is_new_search {
            control.is_searching = true;
            control.rendezvous_count += 1;
            self.publish_status(Err(Reason::Rendezvous));
        }
        if was_searching {
            lane.continue_search()
        } else {
            lane.find_peer(effort == Effort::Search)
        }
        if settings().upgrade_after == 0 {
            self.manage();
        }
        drop(control);
        self.follow_lane();
    }

    /// Leaves a busy socket on TCP, once the peer has been told why. That may not be looking for this end yet, so the
    /// socket stays watched for a few more tries.
    fn decline(&self, control: &mut Control, reason: Reason) {
        if self.tell_peer(control, reason) || control.decline_count >= MAX_DECLINES {
            return self.stay_on_tcp(control, reason);
        }
        self.postpone_rendezvous(self.activity.load(Relaxed) / BYTES_PER_CALL);
        if control.decline_count == 1 {
            self.publish_status(Err(reason));
        }
        self.report(control, reason);
    }

    /// Returns false if that is worth trying again.
    fn tell_peer(&self, control: &mut Control, reason: Reason) -> bool {
        control.decline_count = control.decline_count.saturating_add(1);
        // Telling it over the network may start a thread, which takes `malloc`.
        if status::check_seccomp().is_err() || self.phase() != Phase::Watched || signals::may_be_in_handler()
        {
            return true;
        }
        let tell =
            |fd| ends_of(fd, self.is_client).map(|ends| lane::decline(fd, &ends, self.transport, reason));
        self.file.with_fd(tell) != Some(Ok(false))
    }

    /// Tells `rsock status` of a busy socket that its predecessors keep from looking for a lane.
    fn show_if_held_back(&self, control: &mut Control) {
        let is_due = control.deserving_since.is_some_and(|(_, since)| since.elapsed() >= WORTH_SHOWING);
        if is_due && self.is_busy() && !std::mem::replace(&mut control.is_shown_as_held_back, true) {
            self.publish_status(Err(Reason::NotPaying));
        }
    }

    /// An offer and its answer wake nobody, so a socket looks for them in its own calls: in each of the first few, and
    /// then less and less often.
    fn look_again_later(&self) {
        self.postpone_rendezvous(
            (self.activity.load(Relaxed) / BYTES_PER_CALL / 4).clamp(1, RENDEZVOUS_CALLS),
        );
    }

    /// Returns the socket's lane, and makes it if need be. Gives `None` if the socket is not connected yet.
    fn make_lane(&self, control: &Control) -> Result<Option<&Arc<Lane>>, Reason> {
        if let Some(lane) = self.lane.get() {
            return if lane.is_here() { Ok(Some(lane)) } else { Err(Reason::SharedWithAnotherProcess) };
        }
        status::check_seccomp()?;
        let fds = self.file.fds.lock();
        let Some(&fd) = fds.first() else { return Ok(None) };
        let info = tcp::Info::of(fd)?;
        if !info.can_send() && !info.can_receive() {
            return Ok(None);
        } else if !heap::has_room() {
            return Err(Reason::OutOfMemory);
        } else if (own_fd::limit() as u64) < LEAST_DESCRIPTOR_LIMIT || own_fd::is_short() {
            return Err(Reason::OutOfDescriptors);
        } else if let Some(cause) = control.hidden_option.or_else(|| kernel_options::needs_kernel(fd)) {
            return Err(Reason::Exposed(cause));
        }
        let ends = control.ends.map_or_else(|| ends_of(fd, self.is_client), Ok)?;
        let path = Path::choose(fd, &ends, self.transport)?;
        let holder = self.me.clone() as Weak<dyn Holder>;
        let lane = Lane::new(fd, ends, path, self.traffic.clone(), self.file.source.clone(), holder);
        Ok(Some(self.lane.get_or_init(|| lane)))
    }

    /// Has the library make the socket's calls from now on.
    fn manage(&self) {
        if self.phase() == Phase::Watched {
            self.file.with_fd(|fd| self.read_flags(fd));
            self.set_phase(Phase::Managed);
            let items = self.file.items.lock().clone();
            if let Some(lane) = self.lane().filter(|_| !items.iter().all(|item| item.take_set_ownership())) {
                lane.fall_back(Reason::SharedWithAnotherProcess);
            }
            self.check_epoll_sets();
        }
    }

    /// Leaves the socket's calls to the kernel for good, and tells the user why.
    pub(super) fn stay_on_tcp(&self, control: &mut Control, reason: Reason) {
        let reason = *control.tcp_reason.get_or_insert(reason);
        control.listening = None;
        if self.phase() == Phase::Managed && control.has_had_lane && !control.is_paused {
            status::counters::add_departure(reason);
        }
        self.set_phase(Phase::Plain);
        if let (Some(owner), Some(_)) = (self.fork_owner(), self.lane()) {
            owner.hand_back();
        }
        self.publish_status(Err(reason));
        self.report(control, reason);
    }

    /// Acts on the lane's current state.
    pub(super) fn follow_lane(&self) {
        let mut control = self.control.lock();
        let Some(lane) = self.lane() else { return };
        let state = lane.state();
        self.is_on_trial.store(state == LaneState::OnTrial, Relaxed);
        match state {
            _ if self.phase() == Phase::Plain => {}
            LaneState::Rendezvous => {}
            LaneState::OnTrial => self.manage(),
            LaneState::Linked | LaneState::Paused(_) => {
                self.busy_at.store(u64::MAX, Relaxed);
                control.listening = None;
                self.manage();
                match state {
                    LaneState::Paused(reason) => self.report_pause(&mut control, reason),
                    _ => self.report_lane(&mut control, lane),
                }
            }
            // Anybody can dial a client's port, so a failed proof there must not end its wait.
            LaneState::Missed(reason)
                if control.rendezvous_count < MAX_RENDEZVOUS
                    && !matches!(reason, Reason::PeerDeclined(_) if lane.path == Path::Shm)
                    && (reason != Reason::FailedProof || control.listening.is_some()) =>
            {
                if reason == Reason::FailedProof {
                    status::warn_of_failed_proof(lane.ends.peer);
                }
                let later =
                    usize::from(control.rendezvous_count).checked_sub(2).filter(|_| lane.path == Path::Rdma);
                let pause = later.map_or(RENDEZVOUS_PAUSE, |index| LATER_PAUSES_OVER_RDMA[index]);
                control.next_rendezvous = Some(Instant::now() + pause);
                control.is_searching = false;
                self.postpone_rendezvous(RENDEZVOUS_CALLS);
                self.publish_status(Err(reason));
                self.report(&mut control, reason);
            }
            LaneState::Missed(reason) | LaneState::Over(reason) => {
                if reason == Reason::FailedProof {
                    status::warn_of_failed_proof(lane.ends.peer);
                }
                self.stay_on_tcp(&mut control, reason);
            }
        }
    }
}

impl Holder for Anchor {
    fn follow(self: Arc<Self>) {
        self.follow_lane();
    }
}
