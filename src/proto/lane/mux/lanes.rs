//! What a lane asks of its group: to join, to write and read, to publish its status, and to leave.

use smallvec::SmallVec;

use super::frame::{self, DATA_HEADER_LEN, MAX_DATA, Ports, REPORT_FRAME_LEN};
use super::rail::Rail;
use super::slot::{Delivery, LARGEST_WINDOW, Slot, past};
use super::table::{Mux, News, Phase};
use super::will::{Entry, Will};
use crate::proto::lane::status::{LaneStatus, Stage};
use crate::proto::lane::view::{Health, View};
use crate::proto::parts::{window, window_mut};

/// A write of up to this size is joined to its headers first, so that the rail gets one piece.
const SMALL: usize = 192;
const LONGEST_HEADERS: usize = REPORT_FRAME_LEN + DATA_HEADER_LEN;

/// The slot of a lane that has not left.
#[inline]
fn slot_at<O>(slots: &mut [Option<Slot<O>>], index: usize) -> &mut Slot<O> {
    slots[index].as_mut().expect("a lane keeps its slot until it leaves")
}

impl<R: Rail, O: Clone, W: Will> Mux<R, O, W> {
    #[inline]
    fn slot(&mut self, index: usize) -> &mut Slot<O> {
        slot_at(&mut self.slots, index)
    }

    /// A client offers a connection. `None` if the group is full or ending.
    pub fn offer(&mut self, ports: Ports, observer: O) -> Option<usize> {
        let mut ids = (1..).map(|step| self.last_id.wrapping_add(step));
        self.last_id =
            ids.find(|id| *id != 0 && !self.by_id.contains_key(id)).filter(|_| self.phase == Phase::Open)?;
        self.add(Slot::new(self.last_id, observer, Some(ports)))
    }

    pub fn is_claimed(&mut self, index: usize) -> bool {
        self.slot(index).offer.is_none()
    }

    pub fn has_offer(&self, ports: Ports) -> bool {
        self.offers.contains_key(&ports)
    }

    /// A server takes the offer of a connection that it has.
    pub fn claim(&mut self, ports: Ports, observer: O) -> Option<usize> {
        let id = self.offers.remove(&ports)?;
        self.offered.remove(&id);
        self.add(Slot::new(id, observer, None))
    }

    /// The index must not be used again. A peer that needs nothing more hears of this with the next update of any lane.
    pub fn leave(&mut self, index: usize) {
        self.live -= 1;
        self.stop_filling(index);
        let slot = self.slot(index);
        if slot.peer.has_left {
            return self.remove(index);
        }
        let LaneStatus { sending, reading } = slot.mine.report.status;
        let is_urgent = slot.offer.is_none()
            && !(sending.is_last_round && reading.is_last_round && slot.delivery.is_done);
        slot.observer = None;
        slot.mine.has_left = true;
        slot.delivery = Delivery::default();
        slot.wants_delivery = true;
        slot.kept = Default::default();
        slot.unread = Default::default();
        self.awaiting_delivery.push(index);
        self.mark(index, is_urgent);
    }

    pub fn publish(&mut self, index: usize, status: LaneStatus) {
        let slot = slot_at(&mut self.slots, index);
        if status != slot.mine.report.status {
            slot.set_status(status, self.is_rail_up);
            Entry(index).set(&mut self.will, &slot.mine.report);
            self.mark(index, true);
        }
    }

    /// The caller must first have taken in all that has arrived.
    pub fn view(&mut self, index: usize) -> View {
        let (confirmed, has_rail) = (self.confirmed(), self.is_rail_up && self.phase == Phase::Open);
        let slot = slot_at(&mut self.slots, index);
        let is_delivered = slot.is_delivered(confirmed, self.control_delivered);
        if !is_delivered && slot.awaits_delivery() && !std::mem::replace(&mut slot.wants_delivery, true) {
            self.awaiting_delivery.push(index);
        }
        let mut peer = slot.peer.report.status;
        peer.reading.is_open &=
            !(slot.is_closed_clean && slot.mine.report.status.sending.stage == Stage::Leaving);
        View {
            is_delivered: is_delivered || slot.is_closed_clean,
            peer,
            health: slot.health(self.phase == Phase::Gone),
            has_path: has_rail && !slot.is_cut,
            has_pending: slot.readable() > 0 || slot.is_incomplete(),
            has_unread: slot.readable() > 0,
            is_immediate: false,
        }
    }

    /// The program has closed the connection. If the peer has consumed every byte, its answer could change nothing, and it
    /// holds a FIN back until our status has come. Later views then show that answer as given, so the close need not wait.
    pub fn close(&mut self, index: usize) {
        let (is_working, slot) = (self.is_rail_up && self.phase == Phase::Open, self.slot(index));
        let is_reached = !slot.is_cut && slot.mine.report.status.sending.stage == Stage::Taken;
        slot.is_closed_clean = is_working && is_reached && slot.kept.len() == 0;
    }

    /// Tells the peer that the anchor has brought a FIN that no status explains. If the peer is alive it drops the lane,
    /// or resets the connection.
    pub fn report_fin(&mut self, index: usize) {
        if !std::mem::replace(&mut self.slot(index).mine.has_seen_fin, true) {
            self.mark(index, true);
        }
    }

    /// Whether the anchor shows something that the peer's next update, or its will, is about to explain.
    pub fn awaits_explanation(&mut self, index: usize) -> bool {
        let (phase, slot) = (self.phase, self.slot(index));
        let has_seen_fin = slot.mine.has_seen_fin && !slot.peer.report.status.sending.is_last_round;
        (has_seen_fin || phase == Phase::Ending) && slot.health(phase == Phase::Gone) == Health::Up
    }

    /// The lane wants to hear no more from the peer.
    pub fn abandon(&mut self, index: usize) {
        self.slot(index).is_broken = true;
    }

    /// `None` unless the rail of the lane's round has failed. It then says whether bytes may have been lost.
    pub fn cut(&mut self, index: usize) -> Option<bool> {
        let slot = self.slot(index);
        slot.is_cut.then_some(slot.has_lost_bytes)
    }

    /// Takes what it can, up to `limit`, of `data` after its first `skip` bytes.
    #[inline]
    pub fn write(&mut self, index: usize, data: &[&[u8]], skip: usize, limit: usize) -> usize {
        let wanted = (data.iter().map(|part| part.len()).sum::<usize>() - skip).min(limit);
        let mut done = 0;
        while done < wanted
            && let Some(len) = self.write_frame(index, data, skip + done, wanted - done)
        {
            done += len;
        }
        done
    }

    #[inline]
    fn write_frame(&mut self, index: usize, data: &[&[u8]], skip: usize, wanted: usize) -> Option<usize> {
        let slot = slot_at(&mut self.slots, index);
        let rail = self.rail.as_mut().filter(|rail| !slot.is_cut && !rail.has_backlog())?;
        // The peer must have the status that opens a round before that round's bytes.
        let update_len = if slot.is_dirty { REPORT_FRAME_LEN } else { 0 };
        let headers_len = update_len + DATA_HEADER_LEN;
        let len = wanted.min(MAX_DATA).min(slot.window - slot.kept.len());
        let len = rail.room_for(headers_len + len).checked_sub(headers_len).filter(|len| *len > 0)?;
        if !slot.kept.reserve(len) {
            slot.is_cut = true;
            self.tell(index, News::Change);
            return None;
        }
        let mut bytes = [0; LONGEST_HEADERS + SMALL];
        if slot.is_dirty {
            bytes[..update_len].copy_from_slice(&frame::update_frame(slot.id, slot.next_update()));
        }
        let report = slot.mine.report;
        let header = frame::data_header(slot.id, report.written, report.consumed, len);
        bytes[update_len..headers_len].copy_from_slice(&header);
        let end = if let ([part], ..=SMALL) = (data, len) {
            let payload = &part[skip..][..len];
            bytes[headers_len..][..len].copy_from_slice(payload);
            let end = rail.send(&[&bytes[..headers_len + len]], headers_len + len)?;
            slot.kept.push(payload);
            end
        } else {
            let parts: SmallVec<[&[u8]; 4]> =
                [&bytes[..headers_len]].into_iter().chain(window(data, skip, len)).collect();
            let end = rail.send(&parts, headers_len + len)?;
            parts[1..].iter().for_each(|part| slot.kept.push(part));
            end
        };
        // An update that has not left whole stays due, and may yet take the control connection.
        if slot.is_dirty && !rail.has_backlog() {
            slot.is_dirty = false;
            slot.is_urgent = false;
            slot.delivery.on_rail.get_or_insert(end);
        }
        slot.data_end = end;
        slot.is_busy = true;
        slot.note_reported();
        slot.mine.report.written = report.written.wrapping_add(len as u32);
        Entry(index).set_sending(&mut self.will, &slot.mine.report);
        Some(len)
    }

    /// Whether a write would be taken. If not, the observer is told when it would.
    pub fn is_writable(&mut self, index: usize) -> bool {
        let slot = slot_at(&mut self.slots, index);
        let Some(rail) = self.rail.as_ref().filter(|_| !slot.is_cut) else { return false };
        let is_rail_writable = rail.rail.is_writable() && !rail.has_backlog();
        if !is_rail_writable && self.awaiting_rail.last() != Some(&index) {
            self.awaiting_rail.push(index);
        }
        slot.wants_room = !(is_rail_writable && slot.is_window_open());
        !slot.wants_room
    }

    /// Lets up to `limit` bytes be unconsumed for the rest of the round. Returns how many the lane holds when it
    /// takes no more, which is fewer while the rail is what holds it back.
    pub fn grow(&mut self, index: usize, limit: usize) -> usize {
        let slot = self.slot(index);
        slot.window = slot.window.max(limit.min(LARGEST_WINDOW));
        if slot.is_window_open() { slot.kept.len() } else { slot.window }
    }

    #[inline]
    pub fn acknowledged(&mut self, index: usize) -> u32 {
        self.slot(index).acknowledged
    }

    /// Whether the peer is known to have bytes that it has not consumed. `None` until it has said, which this call asks it
    /// to do.
    pub fn has_unconsumed(&mut self, index: usize) -> Option<bool> {
        let slot = self.slot(index);
        if slot.peer.answer != slot.mine.question {
            return None;
        }
        match slot.written_when_asked.take() {
            _ if slot.kept.len() == 0 => return Some(false),
            Some(written) if past(written, slot.acknowledged) > 0 => return Some(true),
            _ => {}
        }
        slot.written_when_asked = Some(slot.mine.report.written);
        slot.mine.question = slot.mine.question.wrapping_add(1);
        self.mark(index, true);
        None
    }

    /// The bytes that the peer has not reported consuming.
    pub fn recall(&mut self, index: usize) -> Vec<u8> {
        let kept = &self.slot(index).kept;
        kept.parts(0, kept.len()).concat()
    }

    /// Gives back the lane's buffers. False if one is in use.
    pub fn trim(&mut self, index: usize) -> bool {
        let slot = self.slot(index);
        slot.unread.release_if_empty();
        slot.kept.release_if_empty()
    }

    #[inline]
    pub fn unread(&mut self, index: usize) -> usize {
        self.slot(index).readable()
    }

    /// Fills what it can of `into` after its first `skip` bytes, or without `copies` only counts them.
    #[inline]
    pub fn peek(&mut self, index: usize, into: &mut [&mut [u8]], skip: usize, copies: bool) -> usize {
        let (slot, mut got) = (self.slot(index), 0);
        for part in window_mut(into, skip, slot.readable()) {
            if copies {
                slot.unread.copy_to(got, part);
            }
            got += part.len();
        }
        got
    }

    /// Returns true if the sender is owed our cursor, which the next flush sends.
    #[inline]
    pub fn consume(&mut self, index: usize, len: usize) -> bool {
        let slot = slot_at(&mut self.slots, index);
        slot.unread.discard(len);
        slot.mine.report.consumed = slot.mine.report.consumed.wrapping_add(len as u32);
        Entry(index).set_reading(&mut self.will, &slot.mine.report);
        let owes_report = slot.owes_report();
        if owes_report {
            self.mark(index, false);
            self.wants_flush = true;
        }
        owes_report
    }

    /// Discards all that the peer has written, whether or not it has arrived.
    pub fn skip(&mut self, index: usize) {
        self.stop_filling(index);
        let slot = slot_at(&mut self.slots, index);
        slot.arrived = slot.arrived.wrapping_add(past(slot.peer.report.written, slot.arrived) as u32);
        slot.mine.report.consumed = slot.arrived;
        slot.unread = Default::default();
        slot.note_reported();
        Entry(index).set_reading(&mut self.will, &slot.mine.report);
    }
}
