//! Netlink, through which the kernel answers questions about routes, interfaces and sockets.
//!
//! `netlink-packet-core` builds and splits the messages and their attributes. `netlink-packet-route` is not used,
//! since its decoders for every kind of interface would make the preload much larger.

pub mod ipsec;
mod message;
pub mod route;
mod socket;

pub use message::attribute;
pub use socket::Netlink;
