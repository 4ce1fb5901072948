//! One end's hold on a slot of a group, from its offer or its claim until it leaves.

use std::sync::{Arc, Weak};

use super::group::{Group, start_tending};
use super::space::{Blocks, SlotState, Space, Vacating};
use super::waker::PeerWaker;
use crate::lane::link::Observer;
use crate::proto::lane::chain::{End, Header};
use crate::proto::lane::group::directory::SlotId;
use crate::proto::lane::group::offer::{Offer, Tenancy};
use crate::sys::shared::SharedPages;

pub struct Slot {
    pub group: Arc<Group>,
    id: SlotId,
    tenancy: Tenancy,
    pub header: Header,
    /// A mapping that reaches as far as the header.
    pub memory: SharedPages,
    pub waker: PeerWaker,
    /// The lane's blocks that the peer may not have finished with when this end leaves.
    pub blocks: Blocks,
}

impl Slot {
    /// Offers a slot to the peer, which must then be told through [`PeerWaker::mark`].
    pub fn offer(group: &Arc<Group>, offer: &Offer, observer: &Weak<dyn Observer>) -> Option<Self> {
        let space = &mut *group.space();
        let taken = space.take_slot();
        group.grow_if_low(space);
        let (id, tenancy) = taken?;
        Self::record(group, space, id, tenancy, observer)?;
        tenancy.offer(&space.memory.get(), group.side, offer);
        Some(Self::new(group, space, id, tenancy))
    }

    /// Takes a slot that the peer has offered, for the socket that has this cookie.
    pub fn claim(
        group: &Arc<Group>,
        (id, tenancy): (SlotId, Tenancy),
        cookie: u64,
        observer: &Weak<dyn Observer>,
    ) -> Option<Self> {
        let space = &mut *group.space();
        if matches!(space.state(id), SlotState::Used { .. }) || !tenancy.claim(&space.memory.get(), cookie) {
            return None;
        }
        Self::record(group, space, id, tenancy, observer)?;
        Some(Self::new(group, space, id, tenancy))
    }

    fn record(
        group: &Group,
        space: &mut Space,
        id: SlotId,
        tenancy: Tenancy,
        observer: &Weak<dyn Observer>,
    ) -> Option<SlotState> {
        let [_, woken_at] = Header::new(tenancy.header, group.side).woken_at();
        space.set_state(id, SlotState::Used { observer: observer.clone(), woken_at })
    }

    fn new(group: &Arc<Group>, space: &Space, id: SlotId, tenancy: Tenancy) -> Self {
        let header = Header::new(tenancy.header, group.side);
        let waker = PeerWaker::new(group.clone(), id, header);
        Self {
            group: group.clone(),
            id,
            tenancy,
            header,
            memory: space.memory.clone(),
            waker,
            blocks: Blocks::new(),
        }
    }

    pub fn has_peer_left(&self) -> bool {
        self.group.is_gone()
            || self.tenancy.has_peer_left(&self.memory.get(), self.id.owner == self.group.side)
    }

    /// The cookie of the socket for which the server has claimed this offer, if it has.
    pub fn answer(&self) -> Option<u64> {
        self.tenancy.answer(&self.memory.get())
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let (memory, is_client) = (self.memory.get(), self.id.owner == self.group.side);
        let is_withdrawn = is_client && self.tenancy.withdraw(&memory);
        if !is_withdrawn && !self.tenancy.has_peer_left(&memory, is_client) {
            End::leave(&memory, self.header);
            self.waker.wake_in_any_case(memory);
        }
        let (mut space, blocks) = (self.group.space(), std::mem::take(&mut self.blocks));
        // The record goes first, so that the client's next offer of this slot is not taken for news of this lane.
        space.set_state(self.id, SlotState::Vacant);
        if is_withdrawn {
            space.free(self.id, blocks);
        } else {
            self.tenancy.leave(&memory, is_client);
            space.vacate(Vacating { slot: self.id, tenancy: self.tenancy, blocks });
        }
        start_tending();
    }
}
