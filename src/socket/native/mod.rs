//! Native sockets: RDMA connections that speak rsocket's protocol or SDP.
//!
//! The program's descriptor is a kernel TCP socket that stays unconnected. It keeps the flags and options, holds a
//! listener's TCP port, and becomes the connection if the socket falls back to TCP.

mod connect;
mod control;
pub mod fork;
pub mod fork_scheme;
pub mod io;
mod listen;
mod options;
pub mod placement;
mod rules;
mod socket;
mod stream;

pub use connect::{bind, connect, disconnect};
pub use control::shutdown;
pub use listen::{accept, listen};
pub use rules::apply_rules;
pub use socket::{Socket, create};
