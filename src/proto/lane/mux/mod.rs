//! The lanes of a link group between two hosts, multiplexed over one RDMA connection, which is called the *rail*.
//!
//! A lane's bytes travel only on the rail. Its status travels there too, or on the group's TCP control connection when the
//! rail is full or has failed. That is how the two ends agree on where the stream goes on after a failure.
//!
//! [`Mux`] is one end of a group. `lanes` has what a lane asks of it, and `input` what it does with the peer's frames.

mod bytes;
pub mod frame;
mod input;
mod lanes;
mod rail;
mod slot;
mod table;
mod watchdog;
pub mod will;

pub use input::Violation;
pub use rail::Rail;
pub use table::{Event, Mux, News, Phase};
pub use watchdog::{TICK, Verdict, Watchdog, retry_pause};
