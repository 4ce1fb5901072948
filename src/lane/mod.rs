//! Lanes: fast paths beside TCP connections, over shared memory or RDMA.
//!
//! `tx` and `rx` are the data plane, which serves a steady write or read with no lock. Everything else goes through the
//! [`Lane`] that the socket layer holds (`handle`). Its `driver` runs the state machines of `proto::lane` over a
//! `link`, and sends each call to that link or to the kernel.
//!
//! Ends of stream and errors always come from the kernel, since
//! every way out of a lane leads back to TCP. A lane's lock comes before those of its link.

mod driver;
mod handle;
pub mod history;
pub mod link;
mod path;
pub mod protection;
mod rdma;
mod refill;
mod registry;
mod rx;
mod shm;
mod tcp;
mod traffic;
mod tx;

pub use driver::{Effort, LaneState};
pub use handle::{Holder, Lane, any_is_active, for_each};
pub use path::{Path, decline, has_groups, has_partner, has_rdma, prepare};
pub use rdma::{
    Listening, close_listeners, end_idle_groups as end_idle_rdma_groups,
    has_group_with as has_rdma_group_with, has_groups as has_rdma_groups, release_port,
};
pub use rx::receive_or_else;
pub use traffic::{Traffic, Way};
pub use tx::send_or_else;

pub use crate::proto::lane::Room;
pub use tcp::KEEPS_ERROR;
