//! Listening and connecting for native sockets, which speak rsocket's protocol or SDP straight over the CM.
//!
//! `manager` is their handler in the CM event loop, and holds the tables that `dials`, `accept_queue`, `prefork` and
//! `open` define. `connect` and `listener` are the handles that the socket layer holds.

mod accept_queue;
mod connect;
mod dials;
mod listener;
mod local;
mod manager;
mod open;
mod port;
mod prefork;
mod shared_queue;

pub use connect::{Dial, Reservation, Target};
pub use listener::Listener;
pub use local::Local;
