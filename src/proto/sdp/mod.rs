//! The Sockets Direct Protocol, as docs/sdp.md describes it.

mod credits;
mod receives;
mod stream;
#[cfg(test)]
mod tests;
mod transfer;
mod unread;
pub mod wire;

pub use receives::MAX_RECEIVES;
pub use stream::{Config, Stream};
pub use unread::Mark;
pub use wire::Hello;
