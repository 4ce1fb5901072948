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
// in another process, which is what lets a forked worker accept. rsock's sockets take `connector` and `request`
// from step to step on the progress thread; `incoming` and `outgoing` do the same for a program.
mod connection;
mod connector;
mod endpoints;
mod event_loop;
mod incoming;
pub(crate) mod loading;
mod messages;
mod outgoing;
mod request;

pub use connection::{Connection, Event, Info, QueuePair};
pub use incoming::{Listener, Options, Refused, Reply, Request};
pub use messages::Messages;
pub use outgoing::{Dialer, Rejection, Response};

pub use crate::sys::rdmacm::{Parameters, PortSpace};
pub use crate::sys::verbs::Transition;

/// The steps themselves.
pub(crate) mod steps {
    pub use super::connector::{Connector, Progress};
    pub use super::endpoints::Endpoints;
    pub use super::request::{Offer, Request};
    pub use crate::sys::rdmacm::{Channel, Event, EventKind, Id, Parameters, PortSpace, QpState, is_present};
}
