//! Lanes: fast paths beside a TCP connection. docs/lanes.md describes the protocol.
//!
//! Each direction of the stream moves from TCP to the lane and back in *rounds*. The state machines in `sender` and
//! `reader` decide when, from the status that each end publishes, and [`Control`] runs the two together. `chain` is
//! the shared-memory lane, and `group` is what all the lanes between two processes share. `mux` is a
//! group between two hosts. `history` decides when two ends look for each other, and the two handshakes are how they do.

mod burst;
pub mod chain;
mod control;
pub mod group;
pub mod handshake;
mod heartbeat;
pub mod history;
pub mod key_exchange;
pub mod mux;
mod obstacle;
mod reader;
pub mod remote_handshake;
mod sender;
mod shared;
mod status;
#[cfg(test)]
mod tests;
mod timers;
mod view;

pub use burst::{Burst, Room};
pub use control::Control;
pub use heartbeat::{Heartbeat, Sample, Verdict};
pub use obstacle::Obstacle;
pub use reader::Source;
pub use sender::{LEAST_TCP_ROOM, Sink};
pub use shared::Shared;
pub use status::{LaneStatus, Stage, WINDOW};
pub use view::{Action, Health, SendWindow, View};
