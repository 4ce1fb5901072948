//! The accepting side of a connection: a request, until it is accepted or rejected.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::endpoints::Endpoints;
use crate::sys::rdmacm::{Event, EventKind, Id, Parameters, QpState};
use crate::sys::verbs::Transition;
use crate::sys::{Errno, Result};

/// The most private data that a request carries on any fabric, rounded up.
const REQUEST_DATA: usize = 256;

/// All that it takes to prepare an answer, in plain bytes that can be passed to a worker process.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RequestInfo {
    pub endpoints: Endpoints,
    steps: [Transition; 3],
    data: [u8; REQUEST_DATA],
    data_len: u64,
}

impl RequestInfo {
    pub fn private_data(&self) -> &[u8] {
        &self.data[..REQUEST_DATA.min(self.data_len as usize)]
    }

    /// The steps that take a new queue pair to INIT, where receives are posted, and on to RTR and RTS.
    pub fn steps(&self, granted: &Parameters) -> [Transition; 3] {
        self.steps.map(|step| step.limited(granted.responder_resources, granted.initiator_depth))
    }
}

/// An unanswered request. Dropping it rejects it.
pub struct Request {
    id: Option<Id>,
    pub info: RequestInfo,
    /// What the peer has asked for.
    pub asked: Parameters,
    /// The number of the peer's queue pair.
    pub queue_pair: u32,
}

impl Request {
    /// Takes the id out of a request event. `key` is what the connection's events will carry.
    pub fn new(event: Event, key: u64) -> Result<Self> {
        let Event { kind: EventKind::Request(mut id), data, parameters: asked, queue_pair, .. } = event
        else {
            return Err(Errno::INVAL);
        };
        id.set_key(key);
        let steps =
            [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend].map(|state| id.transition(state));
        let len = data.len().min(REQUEST_DATA);
        let mut info = RequestInfo {
            endpoints: Endpoints::of(&id)?,
            steps: [steps[0]?, steps[1]?, steps[2]?],
            data: [0; REQUEST_DATA],
            data_len: len as u64,
        };
        info.data[..len].copy_from_slice(&data[..len]);
        Ok(Self { id: Some(id), info, asked, queue_pair })
    }

    pub fn id_mut(&mut self) -> Option<&mut Id> {
        self.id.as_mut()
    }

    /// Sends the reply for a queue pair that has been through its steps. It grants no more reads than the peer asked
    /// for, and fails if the peer has given up meanwhile.
    pub fn accept(mut self, queue_pair: u32, granted: &Parameters, data: &[u8]) -> Result<Id> {
        let mut id = self.id.take().ok_or(Errno::INVAL)?;
        let responder_resources = granted.responder_resources.min(self.asked.responder_resources);
        let initiator_depth = granted.initiator_depth.min(self.asked.initiator_depth);
        id.accept(queue_pair, &Parameters { responder_resources, initiator_depth, ..*granted }, data)
            .map(|()| id)
    }

    pub fn reject(mut self, data: &[u8]) -> Result<()> {
        self.id.take().ok_or(Errno::INVAL)?.reject(data)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if let Some(id) = &mut self.id {
            let _ = id.reject(&[]);
        }
    }
}
