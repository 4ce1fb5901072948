//! The RDMA connection manager, for programs that bring their own queue pairs.
//!
//! A [`Listener`] hands out each [`Request`]. Accepting takes two steps: [`Request::format`] checks the reply and
//! gives the queue pair's attributes, and [`Reply::send`] finishes. [`Dialer`] and [`Response`] are the mirror
//! image. Each step takes the value of the one before, so a wrong order does not compile, and a value that is
//! dropped rejects the connection.
//!
//! ```no_run
//! use rsock::cm::{Listener, Messages, Options, Parameters, QueuePair};
//!
//! let listener = Listener::bind("0.0.0.0:7471".parse().unwrap(), Options::default())?;
//! let request = listener.next(None)?;
//! let mut messages = Messages::new(request.info(), 4, 64)?;
//! let reply = request.format(Parameters::NO_READS, b"welcome")?;
//! reply.steps().iter().try_for_each(|step| messages.modify(step))?;
//! let _connection = reply.send(messages.number())?;
//! println!("{:?}", messages.receive(None)?);
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! ```compile_fail
//! fn too_soon(request: rsock::cm::Request) {
//!     request.send(7);
//! }
//! ```

// librdmacm is told only a queue pair's number. The queue pair can then live in a verbs context of our own, or even
// in another process, which is what lets a forked worker accept.
//
// `connector` is the one connect and `request` the one accept. `event_loop` brings them their events, for the public API
// in `api` as for native sockets and lanes.
mod api;
pub(crate) mod connector;
pub(crate) mod deferred;
pub(crate) mod endpoints;
pub(crate) mod event_loop;
pub(crate) mod loading;
pub(crate) mod request;

pub use api::connection::Connection;
pub use api::incoming::{Listener, Options, Reply, Request};
pub use api::messages::Messages;
pub use api::outgoing::{Dialer, Rejection, Response};
pub use api::types::{Event, Info, QueuePair, Refused};

pub use crate::sys::rdmacm::{Parameters, PortSpace};
pub use crate::sys::verbs::Transition;
