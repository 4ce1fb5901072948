//! Lanes: fast paths beside a TCP connection. docs/lanes.md describes the protocol.
//!
//! Each direction of the stream moves from TCP to the lane and back in *rounds*. The state machines in `sender` and
//! `reader` decide when, from the status that each end publishes, and [`Control`] runs the two together. `ring` and
//! `wake_bitmap` are the shared-memory lane's formats, `replay` is the RDMA lane's bookkeeping, and `handshake` is how
//! two ends find each other.

mod burst;
mod control;
pub mod handshake;
mod heartbeat;
mod reader;
mod replay;
pub mod ring;
mod sender;
mod shared;
mod status;
#[cfg(test)]
mod tests;
mod timers;
mod view;
pub mod wake_bitmap;

pub use burst::{Burst, Room};
pub use control::Control;
pub use heartbeat::{Heartbeat, Sample, Verdict};
pub use reader::Source;
pub use replay::{ReliableStream, ReplayState};
pub use sender::{LEAST_TCP_ROOM, Sink};
pub use shared::Shared;
pub use status::{LaneStatus, REPORT_LEN, Report, Stage, WINDOW};
pub use view::{Action, Health, SendWindow, View};
