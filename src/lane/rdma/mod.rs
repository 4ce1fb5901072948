//! Lanes over RDMA. Each runs on an rsocket connection of its own, which the two ends set up in a rendezvous.

mod link;

pub use link::find_peer;
