//! Address services: from an address to an RDMA path, and from a GID back to addresses.
//!
//! A [`Service`] runs inside the process, and `rsock acmd` serves one to others in ibacm's protocol.
//!
//! ```
//! use std::time::Duration;
//!
//! // RoCE v2 embeds an IPv4 address in its GID.
//! let gid = "::ffff:198.51.100.7".parse::<std::net::Ipv6Addr>().unwrap().octets();
//! assert_eq!(rsock::resolve::lookup(gid, Duration::ZERO)?, ["198.51.100.7:0".parse().unwrap()]);
//! # Ok::<(), std::io::Error>(())
//! ```

mod cache;
mod core;
mod daemon;
mod fabric;
mod files;
mod network;
mod provider;
mod providers;
mod reverse;
mod service;
#[cfg(test)]
mod tests;

pub use daemon::{Audience, DEFAULT_SOCKET, ask_daemon, serve_client};
pub use fabric::{Device, devices, interface_addresses};
pub use files::{ADDRESS_FILE, HOSTS_FILE, LocalName, parse_address_file};
pub use provider::{Endpoint, Found, Lookup, Provider, State};
pub use providers::{Hosts, Infiniband, Roce};
pub use reverse::{PendingLookup, lookup, lookup_async};
pub use service::{Counters, Service};
pub(crate) use service::{cached, doubt, preferred, remember};

pub use crate::proto::acm::{Address, Answer, Effort, Failure, Query};
pub use crate::sys::verbs::{GidEntry, Port};

/// Gives arbitrary bytes to the parsers of ibacm's two files.
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub fn fuzz(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let (names, skipped) = parse_address_file(&text);
    let lines = text.split(['\n', '\r']).count();
    assert!(names.len() + skipped.len() <= lines && Hosts::parse(&text).1.len() <= lines);
}
