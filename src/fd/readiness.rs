//! What `poll` and `epoll` tell a file when they ask whether it is ready.

use crate::runtime::notify::Events;

/// What the caller knows about the kernel's side of a file. It lets the file avoid a system call of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hint {
    /// The kernel has reported an event.
    Ready,
    /// The kernel has reported nothing, or must not be asked now.
    Quiet,
    /// The kernel has reported nothing new since the file was last asked, but an earlier event may still hold.
    Unchanged,
}

/// What an edge-triggered epoll item has reported since it was armed. The item stores this record, and its file
/// updates it to tell a new edge from an old one.
#[derive(Clone, Copy, Default)]
pub struct Reported {
    /// The stream offset up to which bytes had arrived when the item was last checked.
    pub arrived: u64,
    /// How often the program had found the socket empty when the item last reported it readable.
    pub bytes: Option<u64>,
    /// How often the program had found the socket full when the item last reported it writable.
    pub room: Option<u64>,
    /// The ends of stream and errors that the item has reported.
    pub endings: Events,
}
