//! Lanes: fast paths beside a TCP connection. docs/lanes.md describes the protocol.
//!
//! Each direction of the stream moves from TCP to the lane and back in *rounds*. The state machines in `sender` and
//! `reader` decide when, from the status that each end publishes, and [`Control`] runs the two together. `chain` is
//! the shared-memory lane, and `group` is what all the lanes between two processes share. `replay` is the RDMA lane's
//! bookkeeping. `history` decides when two ends look for each other, and `handshake` is how they do.

mod burst;
pub mod chain;
mod control;
pub mod group;
pub mod handshake;
mod heartbeat;
pub mod history;
mod reader;
mod replay;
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
pub use reader::Source;
pub use replay::{ReliableStream, ReplayState};
pub use sender::{LEAST_TCP_ROOM, Sink};
pub use shared::Shared;
pub use status::{LaneStatus, REPORT_LEN, Report, Stage, WINDOW};
pub use view::{Action, Health, SendWindow, View};
