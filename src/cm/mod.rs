//! Connection management, with the caller's own queue pair on either side.
//!
//! librdmacm is told only a queue pair's number. The queue pair can then live in a verbs context of our
//! own, or even in another process, which is what lets a forked worker accept.

mod connector;
mod endpoints;
mod request;

pub use connector::{Connector, Progress};
pub use endpoints::Endpoints;
pub use request::{Offer, Request};

pub use crate::sys::rdmacm::{Channel, Event, EventKind, Id, PortSpace, is_present};
