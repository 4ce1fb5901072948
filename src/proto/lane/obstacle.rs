//! What one end of a connection tells the other, when it cannot use a lane.

/// The values are those on the wire. They have seven bits, and 0 stands for no obstacle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Obstacle(pub(crate) u8);

#[allow(missing_docs)]
impl Obstacle {
    /// A value that a later version has added reads as this one does.
    pub const OTHER: Self = Self(1);
    pub const VERSION: Self = Self(2);
    pub const NO_KEY: Self = Self(3);
    pub const FAILED_PROOF: Self = Self(4);
    /// The listener has no connection with the addresses that the dialler has named.
    pub const UNKNOWN_CONNECTION: Self = Self(5);
    pub const PROTECTED: Self = Self(6);
    pub const NO_DEVICE: Self = Self(7);
    /// No pair of the two hosts' RDMA addresses has a route between them.
    pub const NO_ROUTE: Self = Self(8);
    pub const NO_ANSWER: Self = Self(9);
    /// Small packets arrive, and those of the full MTU do not.
    pub const PATH_MTU: Self = Self(10);
    /// A path that worked has stopped working.
    pub const FAILED: Self = Self(11);
    pub const OUT_OF_MEMORY: Self = Self(12);
    pub const OUT_OF_DESCRIPTORS: Self = Self(13);
    pub const SETTINGS: Self = Self(14);
    pub const NO_THREAD: Self = Self(15);
    pub const BYPASSED: Self = Self(16);
    pub const SHARED: Self = Self(17);
    pub const ANCHOR_SILENT: Self = Self(18);
    pub const OVER_QUOTA: Self = Self(19);
    pub const DEVICE_HIDDEN: Self = Self(23);
    /// These three do not end the lane.
    pub const CHILD: Self = Self(20);
    pub const EPOLL: Self = Self(21);
    pub const KERNEL_CALL: Self = Self(22);
    // From 32 on, a value names something that the program has done. See `FallbackCause`.

    pub(crate) fn parse(code: u8) -> Option<Self> {
        (code != 0).then_some(Self(code))
    }

    pub(crate) fn code(obstacle: Option<Self>) -> u8 {
        obstacle.map_or(0, |obstacle| obstacle.0)
    }
}
