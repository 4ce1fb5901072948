//! Does the I/O of a lane's control plane, whose decisions are made in `proto::lane`.
//!
//! Each file calls only those before it in this list: `state`, `ending`, `step`, `send`, and then the program's other
//! calls in `receive`, `readiness` and `closing`.

mod closing;
mod ending;
mod readiness;
mod receive;
mod send;
mod state;
mod step;
mod trial;

pub use send::Effort;
pub use state::{Driver, LaneState};
