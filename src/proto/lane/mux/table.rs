//! The state of one end of a group, and the sending of its lanes' updates.

use std::collections::BTreeMap;

use super::frame::{Decoder, Frame, Message, Ports};
use super::rail::{Outgoing, Rail};
use super::slot::Slot;
use super::will::{Entry, Will};

/// The most lanes in a group, and the most offers that a server keeps.
pub const MAX_LANES: usize = 16_384;

/// What a lane's observer must be told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum News {
    Data,
    /// Anything else that a view would show, or room for a writer that wanted it.
    Change,
}

/// What the group's owner must act on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Offered(Ports),
    Message(Message),
    /// Both ends' probes have arrived.
    RailUp,
    /// The group has left [`Phase::Open`].
    Ending,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Open,
    /// The control connection is lost, so a failure of the rail could not be survived. The peer may be dead.
    Ending,
    /// Nothing more will be heard from the peer.
    Gone,
}

/// The rest of a data frame that is being read.
#[derive(Clone, Copy)]
pub(super) struct Payload {
    /// `None` if the bytes are to be discarded.
    pub slot: Option<usize>,
    pub len: usize,
    pub left: usize,
}

/// `O` stands for a lane's observer. A lane is named by the index of its slot.
pub struct Mux<R, O, W> {
    pub(super) is_client: bool,
    pub(super) phase: Phase,
    pub(super) will: W,
    pub(super) slots: Vec<Option<Slot<O>>>,
    /// The lowest are used first, which keeps the will short.
    pub(super) vacant: std::collections::BTreeSet<usize>,
    pub(super) by_id: BTreeMap<u32, usize>,
    pub(super) last_id: u32,
    /// The lanes that this end has not left.
    pub(super) live: usize,
    /// A server's unclaimed offers, both ways round.
    pub(super) offers: BTreeMap<Ports, u32>,
    pub(super) offered: BTreeMap<u32, Ports>,

    pub(super) rail: Option<Outgoing<R>>,
    pub(super) is_rail_up: bool,
    pub(super) from_rail: Decoder,
    pub(super) payload: Option<Payload>,
    pub(super) from_control: Decoder,
    /// What the control connection has yet to take, how much it has been given in all, and how much has arrived.
    pub(super) to_control: Vec<u8>,
    pub(super) control_end: u64,
    pub(super) control_delivered: u64,

    /// These lists may name a slot twice, or one whose flag is no longer set.
    pub(super) dirty: Vec<usize>,
    pub(super) awaiting_delivery: Vec<usize>,
    pub(super) awaiting_rail: Vec<usize>,
    /// An update is dirty that should not wait for the next tick.
    pub(super) wants_flush: bool,

    /// The owner takes these after each call.
    pub news: Vec<(O, News)>,
    pub events: Vec<Event>,
}

impl<R: Rail, O: Clone, W: Will> Mux<R, O, W> {
    pub fn new(is_client: bool, will: W) -> Self {
        Self {
            is_client,
            phase: Phase::Open,
            will,
            slots: Vec::new(),
            vacant: Default::default(),
            by_id: BTreeMap::new(),
            last_id: 0,
            live: 0,
            offers: BTreeMap::new(),
            offered: BTreeMap::new(),
            rail: None,
            is_rail_up: false,
            from_rail: Decoder::default(),
            payload: None,
            from_control: Decoder::default(),
            to_control: Vec::new(),
            control_end: 0,
            control_delivered: 0,
            dirty: Vec::new(),
            awaiting_delivery: Vec::new(),
            awaiting_rail: Vec::new(),
            wants_flush: false,
            news: Vec::new(),
            events: Vec::new(),
        }
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    pub fn is_rail_up(&self) -> bool {
        self.is_rail_up
    }

    pub fn rail(&self) -> Option<&R> {
        self.rail.as_ref().map(|outgoing| &outgoing.rail)
    }

    pub fn will(&mut self) -> &mut W {
        &mut self.will
    }

    pub fn lane_count(&self) -> usize {
        self.live
    }

    /// Whether the peer also knows that this end has left every lane.
    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn offer_count(&self) -> usize {
        self.offers.len()
    }

    pub(super) fn add(&mut self, slot: Slot<O>) -> Option<usize> {
        let index = self.vacant.pop_first().or(Some(self.slots.len()).filter(|len| *len < MAX_LANES))?;
        if index == self.slots.len() {
            self.slots.push(None);
        }
        Entry(index).open(&mut self.will, slot.id, &slot.mine.report);
        self.by_id.insert(slot.id, index);
        self.slots[index] = Some(slot);
        self.live += 1;
        self.mark(index, true);
        Some(index)
    }

    pub(super) fn remove(&mut self, index: usize) {
        if let Some(slot) = self.slots[index].take() {
            Entry(index).close(&mut self.will);
            self.by_id.remove(&slot.id);
            self.vacant.insert(index);
            self.stop_filling(index);
        }
    }

    /// Discards the rest of the frame that is being read, if it is for this slot.
    pub(super) fn stop_filling(&mut self, index: usize) {
        if let Some(payload) = &mut self.payload {
            payload.slot.take_if(|slot| *slot == index);
        }
    }

    /// Has the next flush send a lane's update. One that `is_urgent` takes the control connection if the rail is full.
    pub(super) fn mark(&mut self, index: usize, is_urgent: bool) {
        let Some(slot) = self.slots[index].as_mut().filter(|slot| !slot.peer.has_left) else { return };
        if !std::mem::replace(&mut slot.is_dirty, true) {
            self.dirty.push(index);
        }
        slot.is_urgent |= is_urgent;
        self.wants_flush |= is_urgent;
    }

    pub(super) fn tell(&mut self, index: usize, news: News) {
        if let Some(observer) = self.slots[index].as_ref().and_then(|slot| slot.observer.clone()) {
            self.news.push((observer, news));
        }
    }

    pub fn tell_all(&mut self) {
        (0..self.slots.len()).for_each(|index| self.tell(index, News::Change));
    }

    pub(super) fn send_on_control(&mut self, frame: &Frame) -> u64 {
        let before = self.to_control.len();
        frame.encode(&mut self.to_control);
        self.control_end += (self.to_control.len() - before) as u64;
        self.control_end
    }

    pub fn send_message(&mut self, message: Message) {
        self.send_on_control(&Frame::Message(message));
    }

    /// The bytes for the control connection. The caller removes those that it has sent.
    #[inline]
    pub fn control_output(&mut self) -> &mut Vec<u8> {
        &mut self.to_control
    }

    /// Sends the updates that should not wait for the next tick, if there are any, and all others with them.
    #[inline]
    pub fn flush(&mut self) {
        if self.wants_flush {
            self.flush_all();
        }
    }

    pub fn flush_all(&mut self) {
        self.wants_flush = false;
        let mut dirty = std::mem::take(&mut self.dirty);
        // This says whether the rail has taken every update, if there is a rail.
        let mut taken = None;
        if let Some(rail) = self.rail.as_mut().filter(|_| self.is_rail_up) {
            rail.push(false);
            let (mut confirms, count) = (false, if rail.has_backlog() { 0 } else { dirty.len() });
            for index in &dirty[..count] {
                let Some(slot) = self.slots[*index].as_mut().filter(|slot| slot.is_dirty) else { continue };
                let end = rail.queue(&slot.next_frame());
                slot.delivery.on_rail.get_or_insert(end);
                slot.is_dirty = false;
                confirms |= slot.awaits_delivery() && !slot.delivery.is_done;
            }
            rail.push(confirms);
            taken = Some(!rail.has_backlog());
        }
        dirty.retain(|index| {
            let Some(slot) = &mut self.slots[*index] else { return false };
            let is_urgent = std::mem::take(&mut slot.is_urgent);
            if taken.map_or_else(|| std::mem::take(&mut slot.is_dirty), |has_taken| is_urgent && !has_taken) {
                let frame = slot.next_frame();
                let end = self.send_on_control(&frame);
                if let Some(slot) = &mut self.slots[*index] {
                    slot.delivery.on_control.get_or_insert(end);
                }
            }
            self.slots[*index].as_ref().is_some_and(|slot| slot.is_dirty)
        });
        self.dirty = dirty;
    }

    /// How far the rail has delivered.
    #[inline]
    pub(super) fn confirmed(&self) -> u64 {
        self.rail.as_ref().map_or(0, |rail| rail.confirmed)
    }

    /// For the watchdog: how far the rail should be able to confirm, and how far it has.
    #[inline]
    pub fn rail_progress(&self) -> (u64, u64) {
        self.rail.as_ref().map_or((0, 0), |rail| (rail.taken, rail.confirmed))
    }

    /// Whether anything is on its way or has yet to be sent, so that ticks are needed.
    #[inline]
    pub fn is_unsettled(&self) -> bool {
        let (sent, confirmed) = self.rail_progress();
        confirmed < sent || !self.dirty.is_empty()
    }

    pub fn ask_for_confirmation(&mut self) {
        if let Some(rail) = &mut self.rail {
            rail.push(true);
        }
    }

    /// How much of what the control connection was given has arrived, if not all of it.
    #[inline]
    pub fn control_progress(&self) -> Option<u64> {
        Some(self.control_delivered).filter(|delivered| *delivered < self.control_end)
    }

    /// The peer's kernel has acknowledged all but `in_flight` of the bytes that the control connection has taken.
    pub fn handle_control_progress(&mut self, in_flight: u64) {
        let delivered = self.control_end.saturating_sub(self.to_control.len() as u64 + in_flight);
        if delivered > self.control_delivered {
            self.control_delivered = delivered;
            self.review_deliveries();
        }
    }

    /// Tells the lanes whose status has arrived, and frees the slots of those that have left.
    pub(super) fn review_deliveries(&mut self) {
        let (mut waiting, confirmed) = (std::mem::take(&mut self.awaiting_delivery), self.confirmed());
        waiting.retain(|index| {
            let Some(slot) = self.slots[*index].as_mut().filter(|slot| slot.wants_delivery) else {
                return false;
            };
            let is_delivered = slot.is_delivered(confirmed, self.control_delivered);
            if slot.mine.has_left && slot.delivery.is_done && !slot.is_dirty {
                self.remove(*index);
            } else if is_delivered && !slot.mine.has_left {
                slot.wants_delivery = false;
                self.tell(*index, News::Change);
            } else {
                return true;
            }
            false
        });
        self.awaiting_delivery = waiting;
    }

    /// Starts on a new rail, which carries lanes once the probes of both ends have arrived.
    pub fn attach(&mut self, rail: R) {
        self.rail = Some(Outgoing::new(rail));
    }

    /// Whether the rail has carried a small probe, though it is not up.
    pub fn has_passed_only_small_packets(&self) -> bool {
        !self.is_rail_up && self.rail.as_ref().is_some_and(|rail| rail.has_passed_probe(false))
    }

    /// Gives the rail up, which must have been read to its end. Each lane's update is repeated on the control connection,
    /// and each round that is open must end.
    pub fn detach(&mut self) -> Option<R> {
        let Outgoing { rail, confirmed, .. } = self.rail.take()?;
        self.is_rail_up = false;
        self.events.retain(|event| *event != Event::RailUp);
        self.from_rail = Decoder::default();
        self.payload = None;
        self.awaiting_rail.clear();
        for index in 0..self.slots.len() {
            if let Some(slot) = &mut self.slots[index] {
                slot.handle_cut(confirmed);
                slot.wants_room = false;
            }
            self.mark(index, true);
        }
        self.tell_all();
        Some(rail)
    }

    /// Moves on to a later phase.
    pub fn enter(&mut self, phase: Phase) {
        if phase <= self.phase {
            return;
        }
        self.phase = phase;
        self.events.push(Event::Ending);
        self.offers.clear();
        self.offered.clear();
        if let Some(rail) = self.rail.as_mut().filter(|_| phase == Phase::Ending && self.live > 0) {
            rail.queue(&Frame::Ending);
            rail.push(false);
        }
        self.tell_all();
    }

    /// Gives back the empty buffers of lanes that have moved nothing since the last call. True if some lane has.
    pub fn trim_idle_lanes(&mut self) -> bool {
        let mut is_any_busy = false;
        for slot in self.slots.iter_mut().flatten() {
            if std::mem::take(&mut slot.is_busy) {
                is_any_busy = true;
            } else {
                slot.kept.release_if_empty();
                slot.unread.release_if_empty();
            }
        }
        is_any_busy
    }
}
