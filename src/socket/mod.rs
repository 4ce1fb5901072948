//! Linux's socket semantics, for three kinds of socket.
//!
//! - `anchored`: the program's own TCP connection, which gets a lane once it is busy.
//! - `native`: an RDMA connection that speaks rsocket's protocol or SDP.
//! - `datagram`: a UDP socket whose datagrams may travel over RDMA.
//!
//! Every descriptor is a real kernel socket, which holds the flags and options. The files at this level find out
//! which kind a descriptor is and pass the call down, and all three kinds wait in the loop of `blocking`. An
//! operation gives a result, an errno, or [`Stop::Pass`](crate::runtime::Stop::Pass) if the call is the kernel's.
//!
//! A socket's `control` lock is taken before the locks of epoll sets and of transports.

pub mod anchored;
pub mod batch;
mod blocking;
pub mod connect;
pub mod datagram;
pub mod descriptor;
pub mod file_source;
pub mod io;
pub mod lifecycle;
pub mod limits;
pub mod native;
pub mod open;
pub mod options;
pub mod plan;
pub mod process_state;
pub mod readiness;
pub mod ring;
pub mod sockopt;

pub use connect::{is_anchored, is_connected, path_of};
pub use plan::Policy;
