//! One end's part in the life of a lane. The two directions are independent, except that a reset ends both.
//!
//! The owner calls [`Life::step`] with a fresh [`View`], carries out the action, publishes
//! [`Life::notes`], and repeats until nothing changes.

use super::{Notes, Reading, Sending, Stage};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Health {
    /// It works, or may again.
    Up,
    /// The peer has gone, and its last notes, cursors and bytes are all here.
    Deserted,
    /// It has failed for good, and what the peer did last is unknown.
    Broken,
}

/// How long this end has been waiting to be rid of the lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Patience {
    Fresh,
    /// Go on without the peer's answer, where that is safe.
    Late,
    /// Reset.
    Over,
}

/// What the link knows. `is_delivered` must be sampled before `peer`.
#[derive(Clone, Copy, Debug)]
pub struct View {
    /// Our latest notes and every byte before them are where the peer will find them.
    pub is_delivered: bool,
    pub peer: Notes,
    pub health: Health,
    /// The peer has written to the lane bytes that we have not consumed.
    pub has_pending: bool,
    /// Some of those have arrived.
    pub has_unread: bool,
    /// A sender sees a freeze in the very call that writes past it, as in shared memory.
    pub is_immediate: bool,
    pub patience: Patience,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Write to TCP all that the reader had not consumed, then call [`Life::handle_resent`]. Publish
    /// first, but not before making sure that our death meanwhile would reset the connection.
    Resend,
    /// Discard the lane's unconsumed bytes, which follow on TCP.
    Skip,
    /// The sender will resend nothing, and the next reader may have no shim. If the connection is over, put the
    /// lane's unread bytes into the socket at this offset of TCP's stream, and let go of the link. Otherwise reset.
    Refill { tcp_start: u64 },
    /// Bytes may be lost. Reset the TCP connection.
    Reset,
}

/// Where a write goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sink {
    Tcp,
    Lane,
    /// Nowhere, until a change is complete.
    Wait,
}

/// Where a read looks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Tcp,
    /// TCP, but the sender may switch at any time: only bytes that were there before the view are safe.
    Granted,
    /// TCP up to this offset, then the lane.
    Lane {
        tcp_start: u64,
    },
    Wait,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Out {
    Tcp,
    Lane,
    Leaving,
    Resending,
    /// The peer must have our `Final` before anything more goes on TCP.
    Ending,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum In {
    Tcp,
    Granted,
    Lane(u64),
    /// Waiting to hear whether the unconsumed bytes follow on TCP.
    Frozen,
    /// Reading the last of a lane that the sender has left.
    Finishing(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Life {
    notes: Notes,
    outbound: Out,
    inbound: In,
    /// The next reader may have no shim, so nothing may be left on the lane.
    is_exposed: bool,
}

impl Default for Life {
    fn default() -> Self {
        let sending = Sending { stage: Stage::Idle, ..Sending::default() };
        let notes = Notes { sending, reading: Reading::default() };
        Self { notes, outbound: Out::Tcp, inbound: In::Tcp, is_exposed: false }
    }
}

impl Life {
    pub fn notes(&self) -> Notes {
        self.notes
    }

    #[inline]
    pub fn sink(&self) -> Sink {
        match self.outbound {
            Out::Tcp => Sink::Tcp,
            Out::Lane => Sink::Lane,
            Out::Leaving | Out::Resending | Out::Ending => Sink::Wait,
        }
    }

    #[inline]
    pub fn source(&self) -> Source {
        match self.inbound {
            In::Tcp => Source::Tcp,
            In::Granted => Source::Granted,
            In::Finishing(_) if self.is_exposed => Source::Wait,
            In::Lane(tcp_start) | In::Finishing(tcp_start) => Source::Lane { tcp_start },
            In::Frozen => Source::Wait,
        }
    }

    /// Whether bytes or a FIN may follow on TCP once the lane is empty, with no further note.
    pub fn is_finishing(&self) -> bool {
        matches!(self.inbound, In::Finishing(_))
    }

    pub fn is_resending(&self) -> bool {
        self.outbound == Out::Resending
    }

    pub fn can_grant(&self, peer: &Notes) -> bool {
        let Sending { round, stage, is_retired, .. } = peer.sending;
        let is_free = self.inbound == In::Tcp && !self.notes.reading.is_retired;
        is_free && stage == Stage::Idle && round == self.notes.reading.round && !is_retired
    }

    /// From now on nothing may read the TCP socket, or wait on it, past this machine.
    pub fn grant(&mut self) {
        let reading = &mut self.notes.reading;
        (reading.round, reading.is_open) = (reading.round.wrapping_add(1), true);
        self.inbound = In::Granted;
    }

    pub fn can_take(&self, peer: &Notes) -> bool {
        let is_free = self.outbound == Out::Tcp && !self.notes.sending.is_retired;
        is_free && peer.reading.is_open && peer.reading.round == self.notes.sending.round.wrapping_add(1)
    }

    pub fn take(&mut self, tcp_start: u64) {
        let round = self.notes.sending.round.wrapping_add(1);
        self.notes.sending = Sending { round, stage: Stage::Taken, is_retired: false, tcp_start };
        self.outbound = Out::Lane;
    }

    /// Ends the outgoing round. Another may follow.
    pub fn leave(&mut self) {
        if self.outbound == Out::Lane {
            (self.outbound, self.notes.sending.stage) = (Out::Leaving, Stage::Leaving);
        }
    }

    pub fn retire_outbound(&mut self) {
        self.notes.sending.is_retired = true;
        self.leave();
    }

    /// Has every unconsumed byte brought to TCP, where any reader finds it.
    pub fn retire_inbound(&mut self) {
        self.is_exposed = true;
        self.notes.reading = Reading { is_open: false, is_retired: true, ..self.notes.reading };
        if self.inbound != In::Tcp && !self.is_finishing() {
            self.inbound = In::Frozen;
        }
    }

    /// Nobody will read again, so no answer is needed.
    pub fn abandon_inbound(&mut self) {
        self.retire_inbound();
        self.inbound = In::Tcp;
    }

    pub fn handle_resent(&mut self) {
        if self.outbound == Out::Resending {
            self.outbound = Out::Tcp;
        }
    }

    /// The TCP connection has been reset. With `readable_from`, the lane has unread bytes that follow that offset of
    /// TCP's stream, and everything before them has arrived, so they can still be read.
    pub fn handle_reset(&mut self, readable_from: Option<u64>) {
        self.notes.sending.is_retired = true;
        self.notes.reading.is_retired = true;
        self.outbound = Out::Tcp;
        self.inbound = readable_from.map_or(In::Tcp, In::Finishing);
    }

    /// Whether the kernel may send a FIN. A reader that has granted a round takes one that it was not
    /// told to expect for a sign that bytes are missing.
    pub fn may_end_stream(&self, view: &View) -> bool {
        let is_known = view.is_delivered || view.health != Health::Up || view.peer.reading.is_retired;
        self.outbound == Out::Tcp && self.notes.sending.is_retired && is_known
    }

    /// Whether this end is on TCP for good, and the peer needs nothing more from the link.
    pub fn is_over(&self, view: &View) -> bool {
        let is_known = view.is_delivered || view.health != Health::Up;
        let is_retired = self.notes.sending.is_retired && self.notes.reading.is_retired;
        self.outbound == Out::Tcp && self.inbound == In::Tcp && is_retired && is_known
    }

    pub fn step(&mut self, view: &View) -> Option<Action> {
        self.step_inbound(view).or_else(|| self.step_outbound(view))
    }

    fn step_outbound(&mut self, view: &View) -> Option<Action> {
        let (mine, reader) = (&mut self.notes.sending, view.peer.reading);
        let is_hopeless = view.health == Health::Broken || view.patience == Patience::Over;
        mine.is_retired |= view.health != Health::Up || reader.is_retired;
        match self.outbound {
            // A round that was frozen before we took it needs its answer too.
            Out::Tcp if !reader.is_open && reader.round == mine.round.wrapping_add(1) => {
                (mine.round, mine.stage) = (reader.round, Stage::Idle);
            }
            Out::Lane | Out::Leaving if reader.round != mine.round => return Some(Action::Reset),
            Out::Lane | Out::Leaving if !reader.is_open || view.health == Health::Deserted => {
                (self.outbound, mine.stage) = (Out::Resending, Stage::Idle);
                return Some(Action::Resend);
            }
            Out::Leaving if view.patience >= Patience::Late && view.is_delivered && mine.is_retired => {
                (self.outbound, mine.stage) = (Out::Ending, Stage::Final);
            }
            Out::Ending if view.is_delivered => self.outbound = Out::Tcp,
            Out::Lane | Out::Leaving | Out::Ending if is_hopeless => return Some(Action::Reset),
            Out::Resending if view.patience == Patience::Over => return Some(Action::Reset),
            _ => {}
        }
        None
    }

    fn step_inbound(&mut self, view: &View) -> Option<Action> {
        let (mine, sender) = (&mut self.notes.reading, view.peer.sending);
        let is_deserted = view.health == Health::Deserted;
        if self.inbound == In::Tcp {
            mine.is_open = false;
            mine.is_retired |= view.health != Health::Up || sender.is_retired;
            return None;
        }
        // The sender's last word has been heard, or a reset has made it moot.
        if let In::Finishing(tcp_start) = self.inbound {
            if !view.has_pending {
                self.inbound = In::Tcp;
                return None;
            } else if self.is_exposed && view.has_unread && self.outbound == Out::Tcp {
                return Some(Action::Refill { tcp_start });
            }
            let is_cut_off = !view.has_unread && view.health != Health::Up;
            return (is_cut_off || (self.is_exposed && view.patience == Patience::Over))
                .then_some(Action::Reset);
        }
        // `None` while the sender has not answered the grant.
        let stage = match sender.stage {
            Stage::Taken | Stage::Leaving if sender.round == mine.round && is_deserted => Some(Stage::Final),
            stage if sender.round == mine.round => Some(stage),
            _ if sender.round != mine.round.wrapping_sub(1) => return Some(Action::Reset),
            _ => (sender.is_retired || is_deserted).then_some(Stage::Idle),
        };
        let may_go_unanswered = view.is_immediate || view.patience >= Patience::Late;
        match (stage, self.inbound) {
            (Some(Stage::Absent), _) => return Some(Action::Reset),
            (Some(Stage::Idle), _) => {
                (self.inbound, mine.is_open) = (In::Tcp, false);
                return Some(Action::Skip);
            }
            (Some(Stage::Final), _) if !view.has_pending => self.inbound = In::Tcp,
            (Some(Stage::Final), _) => self.inbound = In::Finishing(sender.tcp_start),
            (Some(Stage::Taken), In::Granted) => self.inbound = In::Lane(sender.tcp_start),
            _ if view.health == Health::Broken => return Some(Action::Reset),
            (Some(Stage::Leaving), In::Granted | In::Lane(_)) => {
                (self.inbound, mine.is_open) = (In::Frozen, false);
            }
            // The sender will see our freeze before it could give up on us, and resend what it writes.
            (None | Some(Stage::Taken), In::Frozen)
                if self.is_exposed && view.is_delivered && !view.has_pending && may_go_unanswered =>
            {
                self.inbound = In::Tcp;
            }
            (_, In::Frozen) if view.patience == Patience::Over => return Some(Action::Reset),
            _ => {}
        }
        None
    }
}
