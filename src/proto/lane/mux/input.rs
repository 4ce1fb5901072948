//! What one end of a group does with the peer's frames, and with its will.
//!
//! The rail is always read to its end, into the queues of the lanes. A lane whose program does not read therefore holds up
//! no other.

use super::frame::{Decoder, Frame, Malformed, Ports, Update};
use super::rail::Rail;
use super::slot::{LARGEST_WINDOW, Slot, past};
use super::table::{Event, MAX_LANES, Mux, News, Payload, Phase};
use super::will::{self, Will};

/// One call reads no more than about this many times, so that a flood cannot keep a thread from its own work.
const MAX_READS: usize = 256;
/// After a frame of this size, the next is likely to be large too, and its bytes are read straight into their lane.
const LARGE: usize = 4096;
const HEADERS_ONLY: usize = 64;
/// An honest peer has no more messages under way than this.
const MAX_MESSAGES: usize = 1024;

/// The carrier cannot be used any further.
#[derive(Debug, PartialEq, Eq)]
pub enum Violation {
    Protocol,
    /// There was no memory for a lane's bytes. Their sender still has them, and resends them once the rail is given up.
    NoMemory,
}

impl From<Malformed> for Violation {
    fn from(_: Malformed) -> Self {
        Self::Protocol
    }
}

impl<R: Rail, O: Clone, W: Will> Mux<R, O, W> {
    /// Takes in what the rail has brought and confirmed. True if there is more to read.
    #[inline]
    pub fn read_rail(&mut self) -> Result<bool, Violation> {
        // Delivery is sampled first, so that the peer's status is at least as new as the delivery of ours.
        if self.rail.as_mut().is_some_and(|rail| rail.poll_confirmed()) {
            self.review_deliveries();
        }
        let mut decoder = std::mem::take(&mut self.from_rail);
        let has_more = self.read_frames(&mut decoder);
        self.from_rail = decoder;
        let Some(rail) = &mut self.rail else { return has_more };
        if rail.has_backlog() {
            rail.push(false);
            self.wants_flush |= !self.dirty.is_empty();
        }
        if !self.is_rail_up && rail.has_peers_probe && rail.has_passed_probe(true) {
            self.is_rail_up = true;
            self.events.push(Event::RailUp);
            self.tell_all();
        } else if !self.awaiting_rail.is_empty() && rail.rail.is_writable() && !rail.has_backlog() {
            let mut waiting = std::mem::take(&mut self.awaiting_rail);
            waiting.drain(..).for_each(|index| self.offer_room(index));
            self.awaiting_rail = waiting;
        }
        has_more
    }

    #[inline]
    fn read_frames(&mut self, decoder: &mut Decoder) -> Result<bool, Violation> {
        let mut last_told = None;
        for _ in 0..MAX_READS {
            let was_large = self.payload.is_some_and(|payload| payload.len >= LARGE);
            if !self.read_payload(&mut last_told)? {
                return Ok(false);
            }
            let Some(rail) = &self.rail else { return Ok(false) };
            let most = if was_large && self.payload.is_none() { HEADERS_ONLY } else { usize::MAX };
            let has_more = decoder.fill(most, |into| rail.rail.read(into));
            while self.take_payload(decoder, &mut last_told)?
                && let Some(frame) = decoder.next_frame()?
            {
                match frame {
                    Frame::Data { id, cursor, consumed, len } => {
                        self.begin_payload(id, cursor, consumed, len)
                    }
                    Frame::Message(_) => return Err(Violation::Protocol),
                    frame => self.handle_frame(frame)?,
                }
            }
            if !has_more {
                return Ok(false);
            }
        }
        Ok(true)
    }

    #[inline]
    fn begin_payload(&mut self, id: u32, cursor: u32, consumed: u32, len: usize) {
        let index = self.by_id.get(&id).copied();
        let is_wanted = |index: &usize| {
            let Some(slot) = self.slots[*index].as_mut().filter(|slot| !slot.mine.has_left) else {
                return false;
            };
            slot.acknowledge(consumed);
            // The bytes of a round that has ended may still be on their way.
            let is_stale = past(slot.arrived, cursor) > 0;
            slot.is_broken |= !is_stale && (cursor != slot.arrived || slot.readable() + len > LARGEST_WINDOW);
            let (is_wanted, is_broken) = (!is_stale && !slot.is_broken, slot.is_broken);
            if is_broken {
                self.tell(*index, News::Change);
            } else if slot.wants_room {
                self.offer_room(*index);
            }
            is_wanted
        };
        self.payload = Some(Payload { slot: index.filter(is_wanted), len, left: len });
    }

    /// Moves what the decoder has of the current data frame to its lane. True once no such frame is open.
    #[inline]
    fn take_payload(
        &mut self,
        decoder: &mut Decoder,
        last_told: &mut Option<usize>,
    ) -> Result<bool, Violation> {
        let Some(Payload { slot, left, .. }) = self.payload else { return Ok(true) };
        let bytes = decoder.take(left);
        if let Some(slot) = slot.and_then(|index| self.slots[index].as_mut()) {
            slot.unread.reserve(left).then_some(()).ok_or(Violation::NoMemory)?;
            slot.unread.push(bytes);
        }
        Ok(self.advance_payload(bytes.len(), last_told))
    }

    /// Reads the rest of a data frame from the rail straight into its lane. False if the rail has run dry.
    #[inline]
    fn read_payload(&mut self, last_told: &mut Option<usize>) -> Result<bool, Violation> {
        while let (Some(Payload { slot: Some(index), left, .. }), Some(rail)) = (self.payload, &self.rail)
            && let Some(slot) = &mut self.slots[index]
        {
            slot.unread.reserve(left).then_some(()).ok_or(Violation::NoMemory)?;
            let got = rail.rail.read(slot.unread.spare(left));
            slot.unread.commit(got);
            if got == 0 {
                return Ok(false);
            }
            self.advance_payload(got, last_told);
        }
        Ok(true)
    }

    /// Counts bytes of the current data frame. A frame becomes readable only when it is whole, and this says whether it is.
    #[inline]
    fn advance_payload(&mut self, got: usize, last_told: &mut Option<usize>) -> bool {
        let Some(Payload { slot: index, len, .. }) = self.payload.take_if(|payload| {
            payload.left -= got;
            payload.left == 0
        }) else {
            return false;
        };
        if let Some(index) = index
            && let Some(slot) = &mut self.slots[index]
        {
            slot.arrived = slot.arrived.wrapping_add(len as u32);
            slot.is_busy = true;
            // These may be the last bytes that the lane's end was waiting for.
            let has_ended = slot.peer.has_left;
            if last_told.replace(index) != Some(index) {
                self.tell(index, News::Data);
            }
            if has_ended {
                self.tell(index, News::Change);
            }
        }
        true
    }

    /// Wakes a writer that wanted room, if its window has some. It finds out about the rail's by itself.
    fn offer_room(&mut self, index: usize) {
        if let Some(slot) = self.slots[index].as_mut().filter(|slot| slot.wants_room && slot.is_window_open())
        {
            slot.wants_room = false;
            self.tell(index, News::Change);
        }
    }

    /// Takes in what `read` gives of the control connection. True if there may be more.
    pub fn read_control(&mut self, mut read: impl FnMut(&mut [u8]) -> usize) -> Result<bool, Violation> {
        for _ in 0..MAX_READS {
            let has_more = self.from_control.fill(usize::MAX, &mut read);
            while let Some(frame) = self.from_control.next_frame()? {
                match frame {
                    Frame::Probe { .. } => return Err(Violation::Protocol),
                    frame => self.handle_frame(frame)?,
                }
            }
            if !has_more {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn handle_frame(&mut self, frame: Frame) -> Result<(), Violation> {
        match (frame, &mut self.rail) {
            (Frame::Update { id, update }, _) => self.handle_update(id, update),
            (Frame::Offer { id, ports }, _) if !self.is_client && id != 0 => self.handle_offer(id, ports),
            (Frame::Unknown { id }, _) => {
                if let Some(slot) = self.by_id.get(&id).and_then(|index| self.slots[*index].as_ref()) {
                    let sequence = slot.peer.sequence.wrapping_add(1);
                    // A client that has spoken of the lane has left it in good order, and its last update is on its way.
                    if sequence == 1 {
                        self.handle_update(id, Update { sequence, has_left: true, ..slot.peer });
                    }
                }
            }
            (Frame::Probe { is_large }, Some(rail)) => rail.has_peers_probe |= is_large,
            (Frame::Ending, _) => self.enter(Phase::Ending),
            (Frame::Message(message), _) if self.events.len() < MAX_MESSAGES + MAX_LANES => {
                self.events.push(Event::Message(message));
            }
            _ => return Err(Violation::Protocol),
        }
        Ok(())
    }

    fn handle_offer(&mut self, id: u32, ports: Ports) {
        // After a failure of the rail, an offer is repeated.
        if self.by_id.contains_key(&id) || self.offered.contains_key(&id) || self.phase != Phase::Open {
            return;
        }
        if let Some(older) = self.offers.remove(&ports) {
            self.offered.remove(&older);
        }
        if self.offers.len() < MAX_LANES {
            self.offers.insert(ports, id);
            self.offered.insert(id, ports);
            self.events.push(Event::Offered(ports));
        }
    }

    fn handle_update(&mut self, id: u32, update: Update) {
        let Some(&index) = self.by_id.get(&id) else {
            if let Some(ports) = self.offered.remove(&id) {
                self.offers.remove(&ports);
            } else if self.is_client && update.report.status.sending.round == 0 && !update.has_left {
                // Our leaving has overtaken the offer, which the server has now claimed.
                self.send_on_control(&Frame::Unknown { id });
            }
            return;
        };
        let is_new =
            |slot: &&mut Slot<O>| past(update.sequence, slot.peer.sequence) > 0 && !slot.peer.has_left;
        let Some(slot) = self.slots[index].as_mut().filter(is_new) else { return };
        if slot.mine.has_left {
            // A peer that has yet to see our last status, as when it has claimed an offer that we withdrew, is waiting.
            self.wants_flush |= slot.is_dirty && !slot.mine.report.status.sending.is_last_round;
            if update.has_left {
                self.remove(index);
            }
            return;
        }
        let before = std::mem::replace(&mut slot.peer, update);
        let was_offered = slot.offer.take().is_some();
        slot.acknowledge(update.report.consumed);
        // Our socket has sent a FIN that we know nothing of, so the program has closed it past the hooks.
        slot.is_broken |= update.has_seen_fin && !slot.mine.report.status.sending.is_last_round;
        slot.is_dirty &= !update.has_left;
        let has_changed = was_offered
            || slot.is_broken
            || (before.report.status, before.answer, before.has_left)
                != (update.report.status, update.answer, update.has_left);
        if std::mem::replace(&mut slot.mine.answer, update.question) != update.question {
            self.mark(index, true);
        }
        if has_changed {
            self.tell(index, News::Change);
        }
        self.offer_room(index);
    }

    /// The peer has ended, and these bytes are its will. Its rail and its control connection must have been read to their
    /// ends. True if some lane lacks bytes that may still be in this host's device.
    pub fn handle_will(&mut self, bytes: &[u8]) -> bool {
        let mut is_incomplete = false;
        for (id, report) in will::parse(bytes) {
            let index = self.by_id.get(&id).copied();
            if let Some(slot) = index.and_then(|index| self.slots[index].as_mut())
                && !slot.peer.has_left
                && !slot.mine.has_left
            {
                slot.handle_will(report);
                is_incomplete |= slot.is_incomplete();
            }
        }
        self.tell_all();
        is_incomplete
    }
}
