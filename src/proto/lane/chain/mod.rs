//! A shared-memory lane: a chain of blocks for each direction, with a cursor at each of its ends.
//!
//! Each process has a [`Writer`] for its outgoing chain and a [`Reader`] for the incoming one. The two share no state,
//! so different threads can use them at once. An [`End`] borrows both, to exchange statuses with the peer.
//!
//! The peer can write all of the memory at any time. Every word is read once and checked, and so is every block that
//! the peer names, so a peer that scribbles spoils only its own connections.

mod block;
pub mod challenge;
mod end;
mod header;
mod reader;
mod writer;

pub use block::{Block, Windows};
pub use end::End;
pub use header::{HEADER_LEN, Header, OFFER, Request, Side};
pub use reader::{Place, Reader};
pub use writer::Writer;
