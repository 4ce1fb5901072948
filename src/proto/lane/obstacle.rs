//! What one end of a control connection tells the other, when it cannot carry a connection over RDMA.

use zerocopy::TryFromBytes;

/// The values are those on the wire, where 0 stands for no obstacle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
#[allow(missing_docs)]
pub enum Obstacle {
    /// This also stands for a value that a later version has added.
    Other = 1,
    Version,
    NoKey,
    FailedProof,
    /// The listener has no connection with the addresses that the dialler has named.
    UnknownConnection,
    Protected,
    NoDevice,
    /// No pair of the two hosts' RDMA addresses has a route between them.
    NoRoute,
    NoAnswer,
    /// Small packets arrive, and those of the full MTU do not.
    PathMtu,
    /// A path that worked has stopped working.
    Failed,
    OutOfMemory,
    OutOfDescriptors,
}

impl Obstacle {
    pub(crate) fn parse(code: u8) -> Option<Self> {
        (code != 0).then(|| Self::try_read_from_bytes(&[code]).unwrap_or(Self::Other))
    }

    pub(crate) fn code(obstacle: Option<Self>) -> u8 {
        obstacle.map_or(0, |obstacle| obstacle as u8)
    }
}
