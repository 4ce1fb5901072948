//! A stream and a listener like those of `std::net`, on rsock's fast paths. They need no preload.
//!
//! ```
//! use std::io::{Read, Write};
//! use rsock::net::{Listener, Stream};
//!
//! let listener = Listener::bind("127.0.0.1:0")?;
//! let mut client = Stream::connect(listener.local_addr()?)?;
//! let (mut server, _) = listener.accept()?;
//! client.write_all(b"hello")?;
//! let mut greeting = [0; 5];
//! server.read_exact(&mut greeting)?;
//! assert_eq!(&greeting, b"hello");
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! [`Builder`] sets options before a socket connects or listens. For a poll loop, make the sockets non-blocking and watch
//! [`Stream::poll_fd`]. With the feature `tokio`, the module of that name has asynchronous ones.

#[macro_use]
mod options;

mod builder;
mod datagram;
mod listener;
mod mirror;
mod outcome;
mod placement;
mod socket;
mod status;
mod stream;
#[cfg(test)]
mod tests;
#[cfg(feature = "tokio")]
pub mod tokio;

pub use builder::Builder;
pub use datagram::Datagram;
pub use listener::Listener;
pub use placement::{Region, SendBuffer};
pub use status::{Status, TcpReason};
pub use stream::Stream;
