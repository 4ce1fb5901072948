//! Tells the user what has become of an anchored connection.

use super::{Anchor, Control, ends_of};
use crate::config::{Transport, settings};
use crate::lane::{Lane, Way};
use crate::proto::lane::handshake::Ends;
use crate::status::board::Facts;
use crate::status::{self, Reason, tally};
use crate::sys::tcp;
use crate::sys::verbs::device_text;

impl Anchor {
    fn ends(&self) -> Option<Ends> {
        let from_kernel = || {
            let fds = self.file.fds.lock();
            let fd =
                fds.first().filter(|fd| status::check_seccomp().is_ok() && tcp::Info::of(**fd).is_ok())?;
            ends_of(*fd, self.is_client).ok()
        };
        self.lane.get().map(|lane| lane.ends).or_else(from_kernel)
    }

    /// Says why the connection is on TCP. Under `--strict` that is a warning, if it is busy and never had a lane.
    pub(super) fn report(&self, control: &mut Control, reason: Reason) {
        let is_warning = settings().strict && self.is_busy() && !control.has_had_lane;
        if (is_warning || settings().log)
            && control.said.replace(reason) != Some(reason)
            && !(control.has_had_lane && reason == Reason::Closed)
            && let Some(Ends { local, peer, .. }) = self.ends()
        {
            status::warn(format_args!("{local} to {peer}: tcp ({reason})"));
        }
    }

    pub(super) fn report_lane(&self, control: &mut Control, lane: &Lane) {
        control.early_bytes = self.traffic.moved(Way::In) + self.traffic.moved(Way::Out);
        status::log(format_args!("{} to {}: {}", lane.ends.local, lane.ends.peer, lane.path.transport()));
        self.show(Ok(lane.path.transport()));
    }

    /// Puts it on the board.
    pub(super) fn show(&self, path: Result<Transport, Reason>) {
        let (Some(Ends { local, peer, .. }), link) =
            (self.ends(), self.lane().and_then(|lane| lane.description()))
        else {
            return;
        };
        let device = link.as_ref().map_or("", |link| device_text(&link.device));
        self.file
            .fds
            .lock()
            .first()
            .into_iter()
            .for_each(|fd| self.traffic.card.show(*fd, &Facts { local, peer, device, path }));
    }

    /// Adds its bytes to the summary, once.
    pub(super) fn tally(&self, control: &mut Control, reason: Reason) {
        if !tally::is_kept() || std::mem::replace(&mut control.is_tallied, true) {
            return;
        }
        // Once a socket is the kernel's for good, no hook counts.
        let from_kernel = self
            .file
            .fds
            .lock()
            .first()
            .filter(|_| status::check_seccomp().is_ok())
            .and_then(|fd| tcp::Info::of(*fd).ok());
        let on_tcp = from_kernel
            .map_or(0, |info| info.moved())
            .max(self.traffic.moved(Way::In) + self.traffic.moved(Way::Out));
        let reason = control.bar.unwrap_or(reason);
        let early =
            if control.has_had_lane && reason == Reason::Closed { on_tcp } else { control.early_bytes };
        self.lane()
            .into_iter()
            .for_each(|lane| tally::add(Ok(lane.path.transport()), self.traffic.card.fast().iter().sum()));
        tally::add(Err(Reason::NotBusy), early);
        tally::add(Err(reason), on_tcp.saturating_sub(early));
    }
}
