//! What a lane's state machines are told about their link, and what they ask their driver to do.

use super::status::LaneStatus;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Health {
    /// The link works, or may work again.
    Up,
    /// The peer has gone, and its last status, cursors and bytes are all here.
    Deserted,
    /// The link has failed for good, and what the peer did last is unknown.
    Broken,
}

/// What the link knows at one moment. `is_delivered` must be sampled before `peer`.
#[derive(Clone, Copy, Debug)]
pub struct View {
    /// Our latest status, and every byte before it, is where the peer will find it.
    pub is_delivered: bool,
    pub peer: LaneStatus,
    pub health: Health,
    /// The link can carry bytes. While it cannot, statuses still reach the peer.
    pub has_path: bool,
    /// The peer has written bytes to the lane that we have not consumed.
    pub has_pending: bool,
    /// Some of those bytes have arrived.
    pub has_unread: bool,
    /// A sender sees a freeze in the very call that writes past it, as it does in shared memory.
    pub is_immediate: bool,
}

/// How far the peer has come with our bytes. It matters only while writes go to the lane.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendWindow {
    /// The peer's cursor, which moves when it consumes.
    pub acknowledged: u32,
    /// The lane has enough room to be worth waking a writer for.
    pub has_room: bool,
}

/// I/O that a state machine needs. Where it needs an answer, the variant names the method that takes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Our status has changed. Publish it, and take a new view.
    Publish,
    /// Bytes may have been lost. Reset the TCP connection.
    Reset,
    /// The peer has set up a link and never joined it. Fall back to TCP.
    GiveUpOnPeer,
    /// Both directions are on TCP for good, and the peer needs nothing more. Drop the link.
    End,

    /// Take back the bytes that the reader has not consumed, and answer with `Sender::handle_recalled`. Before the
    /// new status is published, make sure that the death of this process would reset the connection.
    Recall,
    /// Offer the recalled bytes to TCP, and call `Sender::handle_resent` if it has taken the last of them. With
    /// `is_urgent`, the program cannot go on until then.
    Resend { is_urgent: bool },
    /// Find out whether the killed peer's socket has closed. If so, reset the connection as the peer's kernel would
    /// have. Otherwise answer with `Sender::handle_no_fin`.
    CheckKilledPeer,
    /// Ask the link whether the reader has unconsumed bytes, and answer with `Sender::handle_unconsumed`.
    CheckReader,
    /// A writer that found the lane full has room again.
    WakeWriter,
    /// Let the kernel send the FIN that the program has asked for.
    SendFin,

    /// Call `Reader::grant` if no thread is reading in the kernel, and the kernel's count of bytes read is ours.
    OfferGrant,
    /// Discard the lane's unconsumed bytes, which follow on TCP. Answer with `Reader::handle_skipped`.
    Skip,
    /// Call `Reader::handle_arrival` if the kernel has the resent bytes that it would have had without a lane.
    CheckArrival,
    /// The sender will resend nothing, and the next reader may not run rsock. If the connection is over, put the
    /// lane's unread bytes into the socket at this offset of TCP's stream, and drop the link. Otherwise reset.
    Refill { tcp_start: u64 },
}
