//! The rsocket stream protocol, as docs/protocol.md describes it.
//!
//! [`Stream`] is one end of a connection. Its owner feeds it completions (`handle_*`) and carries out
//! the work requests that it hands back (`poll_*`). Buffers come through [`Memory`], so the same code
//! runs on registered memory and in the simulator.

mod mailbox;
mod memory;
mod receiver;
mod sender;
mod stream;
#[cfg(test)]
mod tests;
mod wire;

pub use mailbox::Note;
pub use memory::{Access, Block, Memory};
pub use stream::{Arrival, Config, Mode, Operation, Peer, Post, SPARE_RECEIVES, Stream};
pub use wire::{Endian, HELLO_LEN, Hello, Region};

/// A way in which the peer broke the protocol. Each one ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Violation {
    /// It used an opcode that no version defines, or the wrong kind of work request.
    BadMessage,
    /// It sent a message for which it had no credit.
    CreditOverrun,
    /// It claimed more bytes than the advertised buffer holds.
    BufferOverrun,
    /// It advertised more buffers than our table holds, or one that wraps the address space.
    BadAdvertisement,
}
