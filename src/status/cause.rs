//! The things that a program does with a socket and that only the kernel can carry out.

use std::fmt;

use zerocopy::TryFromBytes;

use crate::proto::lane::Obstacle;

/// What has made a connection fall back to TCP. The values are those that the peer is told, so none may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
#[allow(missing_docs)]
pub enum FallbackCause {
    Exec = 32,
    Passing,
    Stdio,
    StandardDescriptor,
    Splice,
    UrgentData,
    Aio,
    IoUring,
    ControlData,
    TransferFlags,
    SunRpc,
    EventFd,
    RawFork,
    RawWait,
    Credentials,
    Namespaces,
    Seccomp,
    DeepBinding,
    Sanitizer,
    SignalDriven,
    ReceiveBuffer,
    LowWater,
    PeekOffset,
    Timestamp,
    Timestamping,
    ZeroCopy,
    ZeroCopyReceive,
    Repair,
    UpperLayer,
    Filter,
    Pacing,
    NegativeTimeout,
}

impl FallbackCause {
    pub(crate) fn obstacle(self) -> Obstacle {
        Obstacle(self as u8)
    }

    pub(crate) fn of(obstacle: Obstacle) -> Option<Self> {
        Self::try_read_from_bytes(&[obstacle.0]).ok()
    }

    /// What the program did, and what would give it a lane.
    fn words(self) -> (&'static str, &'static str) {
        const TURN_OFF: &str = "turn that off in the program";
        const PLAIN_CALLS: &str = "use read and write";
        match self {
            Self::Exec => ("another program inherited the socket through exec", "make it close-on-exec"),
            Self::Passing => {
                ("the socket was passed by SCM_RIGHTS", "its sender must run rsock, and close it unused")
            }
            Self::Stdio => ("the socket is used through stdio, as by fdopen or dprintf", PLAIN_CALLS),
            Self::StandardDescriptor => {
                ("the socket is descriptor 0, 1 or 2, as under inetd", "let the program accept for itself")
            }
            Self::Splice => ("the program uses splice on the socket", TURN_OFF),
            Self::UrgentData => ("the program sends urgent data (MSG_OOB)", "only TCP carries that"),
            Self::Aio => ("the program uses aio on the socket", PLAIN_CALLS),
            Self::IoUring => ("the program uses io_uring with SQPOLL, or for more than files", TURN_OFF),
            Self::ControlData => ("the program gives sendmsg control data", TURN_OFF),
            Self::TransferFlags => ("the program gives preadv2 or pwritev2 an RWF flag", PLAIN_CALLS),
            Self::SunRpc => ("the socket is used by the C library's Sun RPC", "link with libtirpc"),
            Self::EventFd => ("the program uses eventfd_read or eventfd_write on the socket", PLAIN_CALLS),
            Self::RawFork => ("the program made a child with clone or _Fork", "use fork"),
            Self::RawWait => ("the program calls poll or select through syscall()", "use the C library's"),
            Self::Credentials => (
                "the process changed its user or capabilities",
                "do so before connecting, or share a site key",
            ),
            Self::Namespaces => ("the process called unshare or setns", "do so before connecting"),
            Self::Seccomp => (
                "a seccomp filter may forbid rsock's system calls",
                "allow them, in a filter set before exec",
            ),
            Self::DeepBinding => ("a library was loaded with RTLD_DEEPBIND or dlmopen", TURN_OFF),
            Self::Sanitizer => ("the program has a thread or memory sanitizer", "build it without"),
            Self::SignalDriven => ("the program set O_ASYNC", TURN_OFF),
            Self::ReceiveBuffer => ("the program set SO_RCVBUF under 16 KiB", "raise it"),
            Self::LowWater => ("the program set SO_RCVLOWAT", TURN_OFF),
            Self::PeekOffset => ("the program set SO_PEEK_OFF", TURN_OFF),
            Self::Timestamp => ("the program reads the time stamps of SO_TIMESTAMP", TURN_OFF),
            Self::Timestamping => ("the program set SO_TIMESTAMPING", TURN_OFF),
            Self::ZeroCopy => ("the program sends with MSG_ZEROCOPY", TURN_OFF),
            Self::ZeroCopyReceive => ("the program uses TCP_ZEROCOPY_RECEIVE", TURN_OFF),
            Self::Repair => ("the program set TCP_REPAIR", TURN_OFF),
            Self::UpperLayer => ("the program set TCP_ULP, as for kernel TLS", TURN_OFF),
            Self::Filter => ("the program set SO_ATTACH_FILTER or SO_ATTACH_BPF", TURN_OFF),
            Self::Pacing => ("the program set SO_MAX_PACING_RATE", TURN_OFF),
            Self::NegativeTimeout => {
                ("the program set a negative SO_RCVTIMEO or SO_SNDTIMEO", "use O_NONBLOCK")
            }
        }
    }
}

impl fmt::Display for FallbackCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (what, remedy) = self.words();
        write!(f, "{what}; {remedy}")
    }
}
