//! Sockets over RDMA and shared memory, compatible with rdma-core's rsocket in its C API and on the wire.
//!
//! This crate builds `librsock.so`, and is the engine inside `librsock_preload.so`.
//! docs/architecture.md explains the layers; each imports only from those after it in this list:
//! `capi`, `socket`, `transport`, `cm`, `runtime`, `status` and `config`, `proto`, `sys`.

#[allow(unsafe_code)]
mod capi;
mod cm;
pub mod config;
mod proto;
mod runtime;
mod socket;
mod status;
mod sys;
mod transport;

/// The fuzz targets.
#[cfg(fuzzing)]
#[allow(missing_docs)]
pub mod fuzz {
    pub use crate::config::fuzz as settings;
    pub use crate::proto::fuzz::{parsers, ring, stream};
}

/// What the preload is built from. It is not part of this crate's API.
#[doc(hidden)]
pub mod hooks {
    pub use crate::capi::calls::*;
    pub use crate::sys::real::{Next, missing};
}
