//! The rsocket stream protocol, as docs/protocol.md describes it.
//!
//! [`Stream`] is one end of a connection. Its buffers come through `queue::Memory`, so the same code runs on
//! registered memory and in the simulator.

mod iomap;
mod receiver;
mod sender;
mod stream;
#[cfg(test)]
mod tests;
mod wire;

pub use stream::{Config, Mode, SPARE_RECEIVES, Stream};
pub use wire::{Endian, HELLO_LEN, Hello, Window, round_iomap_size};
