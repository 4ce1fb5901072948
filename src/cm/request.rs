//! The accepting side.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Endpoints;
use crate::sys::Result;
use crate::sys::rdmacm::{Id, QpState};
use crate::sys::verbs::{QueuePair, Transition};

/// The most private data that a request between IP addresses carries on InfiniBand or RoCE.
const REQUEST_DATA: usize = 56;

/// All that it takes to prepare an answer, in plain bytes that can be passed to a worker process.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Offer {
    pub endpoints: Endpoints,
    steps: [Transition; 3],
    data: [u8; REQUEST_DATA],
    data_len: u64,
}

impl Offer {
    pub fn data(&self) -> &[u8] {
        &self.data[..REQUEST_DATA.min(self.data_len as usize)]
    }

    /// Takes a new queue pair to the state in which receives can be posted.
    pub fn initialise(&self, queue_pair: &QueuePair) -> Result<()> {
        queue_pair.modify(self.steps[0])
    }

    /// Takes it on to the state in which it sends.
    pub fn activate(&self, queue_pair: &QueuePair) -> Result<()> {
        self.steps[1..].iter().try_for_each(|step| queue_pair.modify(*step))
    }
}

/// An unanswered request. Dropping it rejects it.
pub struct Request {
    id: Option<Id>,
    pub offer: Offer,
}

impl Request {
    /// `key` is what the connection's events will carry.
    pub fn new(mut id: Id, key: u64, data: &[u8]) -> Result<Self> {
        id.set_key(key);
        let steps =
            [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend].map(|state| id.transition(state));
        let len = data.len().min(REQUEST_DATA);
        let mut offer = Offer {
            endpoints: Endpoints::of(&id)?,
            steps: [steps[0]?, steps[1]?, steps[2]?],
            data: [0; REQUEST_DATA],
            data_len: len as u64,
        };
        offer.data[..len].copy_from_slice(&data[..len]);
        Ok(Self { id: Some(id), offer })
    }

    pub fn id_mut(&mut self) -> Option<&mut Id> {
        self.id.as_mut()
    }

    /// Sends the reply for an activated queue pair. It fails if the peer has given up meanwhile.
    pub fn accept(mut self, queue_pair: u32, data: &[u8]) -> Result<Id> {
        let mut id = self.id.take().ok_or(crate::sys::Errno::INVAL)?;
        id.accept(queue_pair, data).map(|()| id)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if let Some(id) = &mut self.id {
            id.reject();
        }
    }
}
