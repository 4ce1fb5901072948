//! One function for each C call, with that call's arguments. It returns the call's result with errno set
//! on failure, or `None` when the C library should have the call.
//!
//! Every function has the safety contract of its C namesake. A null pointer is left to the kernel, or
//! gives EFAULT; any other bad pointer cannot be told from a good one.

#![allow(clippy::missing_safety_doc, missing_docs)]

mod connection;
mod convert;
mod data;
mod descriptors;
mod environment;
mod io_uring;
mod kernel_calls;
mod kernel_only;
mod placement;
mod process;
mod readiness;
mod select;

pub use crate::fd::table::is_tracked;
pub use crate::sys::stderr::note_redirect;
pub use connection::*;
pub(super) use convert::{finish, slice, slice_mut};
pub use convert::{from_millis, from_timespec, refuse};
pub use data::*;
pub use descriptors::*;
pub use environment::*;
pub use io_uring::*;
pub use kernel_calls::*;
pub use kernel_only::*;
pub use placement::*;
pub use process::*;
pub use readiness::*;
pub use select::*;
