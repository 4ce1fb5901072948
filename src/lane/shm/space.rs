//! One process's records of how a group's memory is divided among its lanes.

use std::collections::VecDeque;
use std::sync::Weak;

use smallvec::SmallVec;

use crate::lane::link::Observer;
use crate::proto::lane::chain::{Block, Side};
use crate::proto::lane::group::arena::Arena;
use crate::proto::lane::group::directory::{self, SLOTS, SLOTS_PER_CHUNK, SlotId};
use crate::proto::lane::group::offer::Tenancy;
use crate::proto::lane::handshake::Pair;
use crate::sys::shared::{Pages, SharedPages};

pub type Blocks = SmallVec<[Block; 4]>;

/// What this process knows of a slot.
#[derive(Default)]
pub enum SlotState {
    #[default]
    Vacant,
    /// The peer has offered it for this connection, and the index says so.
    Offered(Pair),
    /// A lane of this process has it. The peer notes in the word `woken_at` when it marks the slot for data.
    Used { observer: Weak<dyn Observer>, woken_at: usize },
}

/// A slot that this end has left before the peer. The peer may still be reading its blocks.
pub struct Vacating {
    pub slot: SlotId,
    pub tenancy: Tenancy,
    pub blocks: Blocks,
}

pub struct Space {
    side: Side,
    /// The largest mapping of the memory. Lanes keep an earlier, shorter one until they need more.
    pub memory: SharedPages,
    /// The memory cannot be mapped any further.
    pub is_full_grown: bool,
    pub arena: Arena,
    /// The slots of each side, by their index.
    slots: [Vec<SlotState>; 2],
    header_chunks: Vec<usize>,
    free_slots: Vec<u16>,
    last_generation: u64,
    /// How many slots are in the state `Used`.
    pub in_use: usize,
    /// How often the group has been tended since it last had a lane.
    pub idle_ticks: u32,
    vacating: VecDeque<Vacating>,
    /// The lanes that have large blocks, in the order in which they were last asked for them.
    pub holders: VecDeque<Weak<dyn Observer>>,
}

impl Space {
    pub fn new(side: Side, memory: SharedPages) -> Self {
        Self {
            side,
            arena: Arena::new(side, memory.size()),
            memory,
            is_full_grown: false,
            slots: [vec![SlotState::Vacant], vec![SlotState::Vacant]],
            header_chunks: Vec::new(),
            free_slots: Vec::new(),
            last_generation: 0,
            in_use: 0,
            idle_ticks: 0,
            vacating: VecDeque::new(),
            holders: VecDeque::new(),
        }
    }

    pub fn state(&self, slot: SlotId) -> &SlotState {
        self.slots[slot.owner as usize].get(usize::from(slot.index)).unwrap_or(&SlotState::Vacant)
    }

    /// Returns the state from before, or `None` if there is no memory for the record.
    pub fn set_state(&mut self, slot: SlotId, state: SlotState) -> Option<SlotState> {
        let (states, index) = (&mut self.slots[slot.owner as usize], usize::from(slot.index));
        if index >= states.len() {
            states.try_reserve(index + 1 - states.len()).ok()?;
            states.resize_with(index + 1, SlotState::default);
        }
        let is_used = |state: &SlotState| usize::from(matches!(state, SlotState::Used { .. }));
        self.in_use = self.in_use + is_used(&state) - is_used(&states[index]);
        if self.in_use > 0 {
            self.idle_ticks = 0;
        }
        Some(std::mem::replace(&mut states[index], state))
    }

    pub fn states(&self) -> impl Iterator<Item = (SlotId, &SlotState)> {
        [Side::Host, Side::Guest].into_iter().flat_map(|owner| {
            self.slots[owner as usize]
                .iter()
                .zip(0..)
                .map(move |(state, index)| (SlotId { owner, index }, state))
        })
    }

    /// Takes one of this side's slots for a new offer.
    pub fn take_slot(&mut self) -> Option<(SlotId, Tenancy)> {
        self.reap(2);
        let next = self.slots[self.side as usize].len();
        let index = self.free_slots.pop().or((next < SLOTS).then_some(next as u16))?;
        let slot = SlotId { owner: self.side, index };
        if usize::from(index) / SLOTS_PER_CHUNK == self.header_chunks.len() {
            let chunk = self.arena.take_chunk()?;
            directory::publish_chunk(&self.memory.get(), slot, chunk);
            self.header_chunks.push(chunk);
        }
        self.last_generation += 1;
        let header = directory::header_in(self.header_chunks[usize::from(index) / SLOTS_PER_CHUNK], slot);
        Some((slot, Tenancy { header, generation: self.last_generation }))
    }

    /// Frees a slot that neither end uses any more, and the blocks that its lane had.
    pub fn free(&mut self, slot: SlotId, blocks: Blocks) {
        if slot.owner == self.side {
            self.free_slots.push(slot.index);
        }
        blocks.into_iter().for_each(|block| self.arena.free(block));
    }

    /// Frees a slot and its blocks as soon as the peer has left it too.
    pub fn vacate(&mut self, vacating: Vacating) {
        if self.has_peer_left(&self.memory.get(), &vacating) {
            self.free(vacating.slot, vacating.blocks);
        } else if vacating.slot.owner == self.side || !vacating.blocks.is_empty() {
            self.vacating.push_back(vacating);
        }
    }

    fn has_peer_left(&self, memory: &Pages<'_>, vacating: &Vacating) -> bool {
        vacating.tenancy.has_peer_left(memory, vacating.slot.owner == self.side)
    }

    /// Looks at up to `count` of the slots that wait for the peer to leave. Returns whether any still does.
    pub fn reap(&mut self, count: usize) -> bool {
        for _ in 0..count.min(self.vacating.len()) {
            if let Some(vacating) = self.vacating.pop_front() {
                self.vacate(vacating);
            }
        }
        !self.vacating.is_empty()
    }
}
