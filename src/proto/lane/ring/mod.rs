//! A shared-memory lane: a byte ring for each direction, with a cursor at each of its ends.
//!
//! Each process has a [`Writer`] for its outgoing ring and a [`Reader`] for the incoming one. The two share no state,
//! so different threads can use them at once. An [`End`] borrows both, to exchange statuses with the peer.
//!
//! The peer can write all of the memory at any time. Every word is read once and checked, and every position is
//! reduced to the ring, so a peer that scribbles spoils only its own connection.

mod end;
mod header;
mod layout;
mod reader;
mod writer;

pub use end::End;
pub use header::{Attention, HEADER, Side};
pub use layout::Sizes;
pub use reader::Reader;
pub use writer::Writer;
