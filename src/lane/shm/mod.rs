//! The shared-memory link, between two processes of one host.
//!
//! Each lane has a mapping of its own. Two processes also share a wake bitmap and a Unix socket, through which they
//! wake each other. Locks are taken in this order: the rendezvous queue, the list of peers, one peer's slots.

mod engine;
mod link;
mod memory;
pub(super) mod peer;
mod queue;
mod rendezvous;

pub use engine::find_peer;
pub use link::Owner;
