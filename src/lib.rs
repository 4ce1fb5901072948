//! Sockets over RDMA and shared memory, compatible with rdma-core's rsocket in its C API and on the wire.
//!
//! - [`net`] has a stream and a listener like std's.
//! - [`cm`] is the connection manager, for programs with queue pairs of their own.
//! - [`resolve`] finds paths and the addresses behind GIDs.
//!
//! This crate is also the engine inside `librsock.so` and `librsock_preload.so`. docs/architecture.md
//! explains the layers; each imports only from those after it in this list: `capi` and `net`, `socket`,
//! `lane`, `rdma`, `resolve`, `cm`, `fd`, `runtime`, `status` and `config`, `proto`, `sys`.

#[allow(unsafe_code)]
mod capi;
pub mod cm;
pub mod config;
mod fd;
mod lane;
pub mod net;
mod proto;
mod rdma;
pub mod resolve;
mod runtime;
mod socket;
mod status;
mod sys;

pub use proto::route::{Path, Route, RouteError};

/// The fuzz targets.
#[cfg(any(test, fuzzing))]
#[allow(missing_docs)]
pub mod fuzz {
    pub use crate::config::fuzz as settings;
    pub use crate::proto::fuzz::{acm, chain, group, parsers, sdp, stream};
    pub use crate::proto::fuzz_remote::{handshake, mux};
    pub use crate::resolve::fuzz as acm_files;
    pub use crate::sys::netlink::route::fuzz as netlink;
}

/// What the `rsock` command reads from other processes. It is not part of this crate's API.
#[doc(hidden)]
pub mod observed {
    pub use crate::status::{FallbackCause, Reason, connection_table, counters, text_of, totals};
    pub use crate::sys::netlink::ipsec::outgoing_ipsec_policies;
    pub use crate::sys::process::pin_limit;
    pub use crate::sys::rdmacm::is_present as has_rdma;
    pub use crate::sys::tcp::byte_counts;
}

/// What the two shared libraries are built from. It is not part of this crate's API.
#[doc(hidden)]
pub mod hooks {
    pub use crate::capi::calls::*;
    pub use crate::capi::{detour, lookup, rsocket, shared_library};
    pub use crate::runtime::heap::Heap;
    pub use crate::sys::real::{Next, missing};
    pub use crate::sys::symbols;
}
