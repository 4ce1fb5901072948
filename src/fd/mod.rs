//! The descriptor table, `poll` and `epoll`.
//!
//! Each descriptor in the table is a real kernel file, with an object of ours behind it. This layer knows that
//! object only through [`FileOps`]. An operation takes a descriptor number, and gives a result, an errno, or
//! [`Stop::Pass`](crate::runtime::Stop::Pass) if the kernel should carry out the call.
//!
//! Locks are taken in this order: a socket's own, an epoll set's `items`, one item, and then the transport's.

pub mod epoll;
mod file;
pub mod fork_owner;
mod handle;
pub mod poll;
pub mod readiness;
#[allow(unsafe_code)]
mod slot;
#[cfg(feature = "tokio")]
pub mod subscription;
#[allow(unsafe_code)]
pub mod table;
#[cfg(test)]
mod tests;

pub use file::{Backing, File, FileOps, Kind, downcast};
pub use handle::Handle;

/// What `slot` is built from. Its test replaces these with loom's.
mod sync {
    pub use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicUsize};

    pub use crate::sys::Lock;
}
