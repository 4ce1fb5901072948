//! Tells the user what has become of an anchored socket: in the log, in `rsock status` and in the summary.

use std::sync::atomic::Ordering::Relaxed;

use super::anchor::{Anchor, Control, Phase, ends_of};
use crate::config::{Transport, settings};
use crate::lane::{Lane, LaneState, Way};
use crate::proto::lane::handshake::Ends;
use crate::runtime::notify::READ_ENDED;
use crate::status::connection_table::RowDetails;
use crate::status::counters::{self, Event};
use crate::status::{self, Reason, totals};
use crate::sys::verbs::device_text;
use crate::sys::{kernel, tcp};

impl Anchor {
    /// Asks the kernel about the connection, unless a seccomp filter might forbid that.
    fn kernel_info(&self) -> Option<tcp::Info> {
        status::check_seccomp().ok()?;
        self.file.with_fd(tcp::Info::of)?.ok()
    }

    fn ends(&self) -> Option<Ends> {
        if let Some(lane) = self.lane.get() {
            return Some(lane.ends);
        }
        self.kernel_info()?;
        self.file.with_fd(|fd| ends_of(fd, self.is_client))?.ok()
    }

    /// The bytes that hooked calls have moved over TCP.
    fn moved_on_tcp(&self) -> u64 {
        self.traffic.moved(Way::In) + self.traffic.moved(Way::Out)
    }

    /// Says what carries the socket's bytes or last did, or else why that is TCP.
    pub fn path(&self) -> Result<Transport, Reason> {
        let control = self.control.lock();
        let untried =
            match self.transport.map_or(settings().may_use(Transport::is_anchored), Transport::is_anchored) {
                false => Reason::Settings,
                true if self.is_busy() && control.deserving_since.is_some() => Reason::NotPaying,
                true => Reason::NotBusy,
            };
        let Some(lane) = self.lane() else { return Err(control.tcp_reason.unwrap_or(untried)) };
        let has_ended = || self.file.kernel_events(READ_ENDED) & READ_ENDED != 0;
        match lane.state() {
            LaneState::Linked if lane.has_link() => Ok(lane.path.transport()),
            // A lane that has lasted as long as its connection has not given way to TCP.
            LaneState::Over(Reason::Closed | Reason::Reset | Reason::PeerLeft)
                if control.has_had_lane && has_ended() =>
            {
                Ok(lane.path.transport())
            }
            LaneState::Paused(reason) | LaneState::Missed(reason) | LaneState::Over(reason) => Err(reason),
            _ if self.is_busy() => Err(control.tcp_reason.unwrap_or(Reason::Rendezvous)),
            _ => Err(control.tcp_reason.unwrap_or(untried)),
        }
    }

    /// The sizes of the queue pair that its lane uses, if any.
    pub fn tuning(&self) -> Option<crate::rdma::Tuning> {
        Some(self.lane()?.description()?.tuning)
    }

    /// The bytes received and sent on the lane.
    pub fn fast_bytes(&self) -> [u64; 2] {
        self.traffic.status_row.fast()
    }

    /// Logs why the connection is on TCP. Under `--strict` that is a warning, if it is busy and has never used a lane.
    pub(super) fn report(&self, control: &mut Control, reason: Reason) {
        if let (Reason::NoKey, true, Some(ends)) = (reason, self.is_busy(), control.ends) {
            status::warn_of_missing_key(ends.peer);
        }
        let has_used_lane = control.has_had_lane && self.traffic.use_of_lane().1 > 0;
        let is_warning = settings().strict && self.is_busy() && !has_used_lane;
        if (is_warning || settings().log)
            && control.last_reported.replace(reason) != Some(reason)
            && !(control.has_had_lane && reason == Reason::Closed)
            && let Some(Ends { local, peer, .. }) = self.ends()
        {
            status::warn(format_args!("{local} to {peer}: tcp ({reason})"));
        }
    }

    /// The connection has a lane whose path is down.
    pub(super) fn report_pause(&self, control: &mut Control, reason: Reason) {
        let was_paused = std::mem::replace(&mut control.is_paused, true);
        if control.has_had_lane && !was_paused {
            counters::add_departure(reason);
        }
        if control.last_pause.replace(reason) != Some(reason) || !was_paused {
            self.publish_status(Err(reason));
            self.report(control, reason);
        }
    }

    /// The connection's lane has a path, for the first time or again.
    pub(super) fn report_lane(&self, control: &mut Control, lane: &Lane) {
        let was_paused = std::mem::take(&mut control.is_paused);
        if std::mem::replace(&mut control.has_had_lane, true) && !was_paused {
            return;
        } else if control.last_pause.is_none() {
            control.early_bytes = self.moved_on_tcp();
        }
        control.last_reported = None;
        status::log(format_args!("{} to {}: {}", lane.ends.local, lane.ends.peer, lane.path.transport()));
        self.publish_status(Ok(lane.path.transport()));
    }

    /// Updates the connection's row in `rsock status`.
    pub(super) fn publish_status(&self, path: Result<Transport, Reason>) {
        let Some(Ends { local, peer, .. }) = self.ends() else { return };
        let link = self.lane().filter(|_| path.is_ok()).and_then(|lane| lane.description());
        let device = link.as_ref().map_or("", |link| device_text(&link.device));
        self.file.with_fd(|fd| self.traffic.status_row.show(fd, &RowDetails { local, peer, device, path }));
    }

    /// Counts the connection among those that have ended, once. `reason` says why it was on TCP at the end.
    pub(super) fn count_end(&self, control: &mut Control, reason: Reason) {
        // No hook counts the bytes of a socket that is the kernel's for good.
        let is_unhooked = self.phase() == Phase::Plain && self.activity.load(Relaxed) > 0;
        let by_kernel = is_unhooked.then(|| self.kernel_info()).flatten().map_or(0, |info| info.moved());
        let (on_tcp, on_lane) = (by_kernel.max(self.moved_on_tcp()), self.fast_bytes().iter().sum());
        if on_tcp + on_lane == 0 || std::mem::replace(&mut control.is_counted, true) {
            return;
        }
        let reason = control.tcp_reason.unwrap_or(reason);
        let has_kept_lane =
            on_lane > 0 && matches!(reason, Reason::Closed | Reason::PeerLeft | Reason::Reset);
        let reason = if has_kept_lane { control.last_pause.unwrap_or(Reason::NotBusy) } else { reason };
        counters::add(Event::Ended, Err(reason), (!has_kept_lane).into(), on_tcp);
        if let Some(lane) = self.lane() {
            counters::add(Event::Ended, Ok(lane.path.transport()), has_kept_lane.into(), on_lane);
        }
    }

    /// Adds the connection's bytes to the summary, once.
    pub(super) fn add_to_totals(&self, control: &mut Control, reason: Reason) {
        if !totals::are_kept() || std::mem::replace(&mut control.is_in_totals, true) {
            return;
        }
        // No hook counts the bytes of a socket that is the kernel's for good, so the kernel's count may be higher.
        let on_tcp = self.kernel_info().map_or(0, |info| info.moved()).max(self.moved_on_tcp());
        let reason = control.tcp_reason.unwrap_or(reason);
        let held_back = || self.lane()?.hindrance();
        let is_vague = matches!(reason, Reason::Closed | Reason::PeerLeft | Reason::NotBusy);
        let reason = control.last_pause.or_else(held_back).filter(|_| is_vague).unwrap_or(reason);
        let early =
            if control.has_had_lane && reason == Reason::Closed { on_tcp } else { control.early_bytes };
        if let Some(lane) = self.lane() {
            totals::add(Ok(lane.path.transport()), self.traffic.status_row.fast().iter().sum());
        }
        let inode = self.file.with_fd(kernel::inode).and_then(Result::ok);
        let counted = inode.map_or(0, |(_, inode)| totals::note_counted(inode, on_tcp));
        totals::add(Err(Reason::NotBusy), early.saturating_sub(counted));
        totals::add(Err(reason), on_tcp.saturating_sub(early.max(counted)));
    }
}
