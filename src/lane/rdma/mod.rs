//! Lanes over RDMA. Each runs on an rsocket connection of its own, which the two ends set up in a rendezvous.
//!
//! The TCP client listens on its own address and port, in a CM port space apart from rsocket's. The TCP server dials
//! it, since only the process that holds the accepted socket knows that it does. Each end proves that it has the site
//! key: the client in its reply, and the server in the first bytes of the stream.

mod attempt;
mod connections;
mod link;
mod listeners;
mod rendezvous;

pub use link::find_peer;
