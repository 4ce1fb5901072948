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
//! For a poll loop, make them non-blocking and watch [`Stream::poll_fd`]. With the feature `tokio`, the module
//! of that name does so.

mod listener;
mod mirror;
mod outcome;
mod socket;
mod stream;
#[cfg(test)]
mod tests;
#[cfg(feature = "tokio")]
pub mod tokio;

pub use listener::Listener;
pub use stream::Stream;
