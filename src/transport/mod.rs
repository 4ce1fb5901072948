//! The back ends that carry a connected socket's bytes.

pub mod lane;
mod link;
mod parts;
pub mod rdma;
mod shm;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::proto::route::Route;
pub use crate::proto::rsocket::Peer;
use crate::runtime::notify::Source;

/// A stream's state at one moment. The socket layer turns it into readiness and error numbers.
#[derive(Clone, Copy, Debug)]
pub struct Status {
    pub unread: usize,
    /// Bytes accepted and not yet handed to the device.
    pub unsent: usize,
    /// At most this many bytes would be accepted now.
    pub room: usize,
    pub is_writable: bool,
    pub peer: Peer,
}

/// What a receive does with the bytes.
#[derive(Clone, Copy, Debug)]
pub struct Take {
    pub copy: bool,
    pub consume: bool,
}

/// What does not change in a connection's life.
#[derive(Clone, Debug)]
pub struct Description {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub route: Route,
    /// The sizes in force, which the device may have changed from those asked for.
    pub tuning: Tuning,
}

/// Sizes that a program can choose before it connects or listens.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    pub send_queue: u16,
    pub receive_queue: u16,
    pub inline: u16,
    pub iomap_size: u16,
    /// Bytes that the send ring and the receive buffers may each grow to. They are pinned.
    pub send_buffer: usize,
    pub receive_buffer: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            send_queue: 384,
            receive_queue: 384,
            inline: 64,
            iomap_size: 0,
            send_buffer: 256 << 10,
            receive_buffer: 1 << 20,
        }
    }
}

/// A reliable byte stream. No call blocks, and every change is announced on [`Self::source`].
pub trait Transport: Send + Sync {
    /// Takes what it can of `data` after its first `skip` bytes.
    fn send(&self, data: &[&[u8]], skip: usize) -> (usize, Status);
    /// Fills what it can of `into` after its first `skip` bytes.
    fn receive(&self, into: &mut [&mut [u8]], skip: usize, take: Take) -> (usize, Status);
    fn status(&self) -> Status;
    /// Ends the outgoing stream; with `reading_too`, the peer may stop sending.
    fn shutdown(&self, reading_too: bool);
    /// Ends the connection in the background. With `abort` the peer sees a reset.
    fn close(&self, abort: bool);
    fn set_keepalive(&self, interval: Option<Duration>);
    fn description(&self) -> &Description;
    fn source(&self) -> &Arc<Source>;
    /// False in a forked child that cannot use the stream. Only the two calls above may then be made.
    fn is_here(&self) -> bool;
}
