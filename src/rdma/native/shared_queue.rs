//! The queue of requests that all the processes of a prefork server inherit with their listener.
//!
//! It is a socket pair. Requests travel one way, from the owner of the port to whichever process accepts next. The other
//! way holds a single message, which readers only peek at: the owner's id, and a socket on which to register with it.
//! All these processes are forks of one image, so the messages need no version.

use std::sync::Arc;

use libc::{POLLHUP, POLLIN};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::cm::event_loop::{Key, Owner};
use crate::cm::request::RequestInfo;
use crate::sys::own_fd::AtFork;
use crate::sys::packet::Port;
use crate::sys::{Errno, Result, kernel, process};

/// Names one process's time as the owner of the port: its pid, and a number that it never uses again.
pub type OwnerId = [u64; 2];

/// A request that waits for a process to accept it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct QueuedRequest {
    pub owner: OwnerId,
    /// The owner's key for the request.
    pub key: Key,
    pub info: RequestInfo,
}

pub struct SharedQueue {
    owner_end: Arc<Port>,
    worker_end: Port,
}

/// The sockets that only the owner of the port has. They stay open after the owner has closed its own listener.
pub struct OwnerSockets {
    /// Each worker sends one end of its control socket here.
    pub registrations: Port,
    /// The end of the shared queue to which requests are written.
    pub requests: Arc<Port>,
}

impl OwnerSockets {
    /// Whether any process still has the end of the queue from which requests are taken.
    pub fn has_takers(&self) -> bool {
        kernel::events_now(self.requests.fd(), 0) & POLLHUP == 0
    }
}

impl SharedQueue {
    pub fn new() -> Result<Self> {
        let (owner_end, worker_end) = Port::pair(AtFork::Keep)?;
        Ok(Self { owner_end: Arc::new(owner_end), worker_end })
    }

    /// Discards what an earlier owner has left in the queue, and announces this process as the owner.
    pub fn become_owner(&self) -> Result<(OwnerId, OwnerSockets)> {
        while self.owner_end.receive::<OwnerId>().is_ok() {}
        while self.take().is_some() {}
        let (registrations, for_workers) = Port::pair(AtFork::Close)?;
        let id = [process::pid() as u64, Owner::Native.new_key()];
        self.worker_end.send(&id, Some(&for_workers))?;
        Ok((id, OwnerSockets { registrations, requests: self.owner_end.clone() }))
    }

    /// Registers with the owner, and returns our end of the new control socket. It fails if the owner has exited.
    pub fn register_with_owner(&self) -> Result<(OwnerId, Port)> {
        let (id, registrations) = self.owner_end.peek::<OwnerId>()?;
        let (mine, theirs) = Port::pair(AtFork::Close)?;
        registrations.ok_or(Errno::MFILE)?.send(&0_u8, Some(&theirs))?;
        Ok((id, mine))
    }

    pub fn has_request(&self) -> bool {
        kernel::events_now(self.worker_end.fd(), POLLIN) & POLLIN != 0
    }

    pub fn take(&self) -> Option<QueuedRequest> {
        self.worker_end.receive().ok().map(|(request, _)| request)
    }
}
