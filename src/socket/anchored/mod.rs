//! Anchored sockets: the program's own TCP connection, which gets a lane once it has proved busy.
//!
//! Until then the kernel makes each call, and the library only counts it (`kernel_call`). A socket that is busy, or is
//! expected to be (`forecast`), looks for its peer (`upgrade`), and its calls then go through the lane (`io`). Before anything that only the kernel can carry
//! out, the stream falls back to TCP (`fall_back`). A child may have it for a time (`lending`), and another process for good
//! (`handover`).
//!
//! An anchor's `control` lock is taken before the locks of epoll sets and of its lane.

mod anchor;
mod control;
pub mod fall_back;
mod file_ops;
mod first_write;
mod forecast;
pub mod fork;
pub mod handover;
mod info;
pub mod io;
pub mod kernel_call;
mod kernel_options;
pub mod lending;
mod questions;
mod report;
mod upgrade;

pub use anchor::{Anchor, are_lanes_disabled, is_enabled, watch};
pub use control::{
    before_bind, before_connect, before_control_data, before_disconnect, change_flags, get_option,
    left_after_read, name, route, set_option, shutdown, stop_watching, take_error, unread,
};
pub use upgrade::LEAST_DESCRIPTOR_LIMIT;
