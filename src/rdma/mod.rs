//! RDMA devices, registered memory, and the byte streams and datagram ports that run on queue pairs.
//!
//! - [`Connection`] is a stream on one queue pair, and [`setup`] connects or accepts one.
//! - `native` has the listeners and connects of sockets that speak rsocket's protocol or SDP.
//! - [`exchange`] has datagram sockets.
//!
//! Locks are taken in this order: a handler of the CM event loop, the engine's set-up lock, its list of devices, a
//! device's queues, a connection, and then only locks under which no other is taken.

mod connection;
mod datagram;
mod device;
mod engine;
pub mod exchange;
mod native;
mod pool;
mod protocol;
mod route;
pub mod setup;
mod silent_hosts;
mod stream;

pub use connection::Connection;
pub use engine::{close_obsolete_devices, handle_device_removal, has_connections, is_settling};
pub use native::{Dial, Listener, Local, Reservation, Target};
pub use pool::growth_limit;
pub use protocol::Hello;
pub use route::RouteQuery;
pub use silent_hosts::has_been_silent;
pub use stream::*;

pub use crate::sys::rdmacm::is_present as is_available;
