//! Sockets for tokio, with the methods of those in [`tokio::net`]. Each takes one descriptor, and no thread.
//!
//! ```
//! use rsock::net::tokio::{Listener, Stream};
//! use tokio::io::{AsyncReadExt, AsyncWriteExt};
//!
//! # tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
//! let listener = Listener::bind("127.0.0.1:0")?;
//! let mut client = Stream::connect(listener.local_addr()?).await?;
//! let (mut server, _) = listener.accept().await?;
//! client.write_u32(7).await?;
//! assert_eq!(server.read_u32().await?, 7);
//! # Ok::<(), std::io::Error>(()) })?;
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! A task that finds nothing to read may spin for a moment, as a blocking call would. It does so only while that has
//! been paying, and while no other of these sockets in its runtime is ready. The setting `spin_us` bounds it.

#[macro_use]
mod methods;

mod datagram;
mod listener;
mod reactor;
mod registration;
mod split;
mod stream;

pub use datagram::Datagram;
pub use listener::Listener;
pub use split::{OwnedReadHalf, OwnedWriteHalf, ReadHalf, ReuniteError, WriteHalf};
pub use stream::Stream;
