//! What each end of a lane tells the other. A status replaces the one before, so some may go unseen.

use zerocopy::network_endian::U64;

use super::obstacle::Obstacle;

/// The most that a sender may have on a lane unconsumed. The kernel must be able to take it all at once.
pub const WINDOW: usize = 256 << 10;

/// How far a sender is in its current round.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Stage {
    /// The sender has not joined the lane, and owes no word of what it does on TCP.
    #[default]
    Absent,
    /// The round is over. Every byte that the reader had not consumed follows on TCP.
    Idle,
    /// The sender's bytes after `tcp_start` are on the lane.
    Taken,
    /// The sender writes no more to the lane, and asks the reader to freeze.
    Leaving,
    /// The sender got no answer. What is on the lane stays there, and the rest follows on TCP.
    Final,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct SenderStatus {
    pub round: u16,
    pub stage: Stage,
    /// The sender will take no later round.
    pub is_last_round: bool,
    /// Bytes written to TCP before this round.
    pub tcp_start: u64,
    /// Why this end is falling back, or is not using the lane, if it says. It is only for the peer's user, and decides nothing.
    pub obstacle: Option<Obstacle>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ReaderStatus {
    pub round: u16,
    /// The round is granted. Once this is false the reader is frozen, and its cursor stands.
    pub is_open: bool,
    /// The reader will grant no later round.
    pub is_last_round: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct LaneStatus {
    pub sending: SenderStatus,
    pub reading: ReaderStatus,
}

impl LaneStatus {
    /// Whether all that has happened since `before` is that the end has joined, granted a round or taken one. The
    /// peer need not hear of that before its next call, or before the round's first bytes.
    pub fn only_opens(self, before: Self) -> bool {
        let Self { sending, reading } = self;
        let has_joined = before.sending.stage == Stage::Absent && sending.round == 0;
        let is_sender_opening = sending == before.sending
            || (!sending.is_last_round && (has_joined || sending.stage == Stage::Taken));
        is_sender_opening && (reading == before.reading || (reading.is_open && !reading.is_last_round))
    }
}

// A status and its cursor share a word, so that they are seen together.
const ROUND_SHIFT: u32 = 32;
const STATE_SHIFT: u32 = 48;
const LAST_ROUND: u64 = 1 << 56;
const OBSTACLE_SHIFT: u32 = 57;
pub(super) const OPEN: u64 = 1 << STATE_SHIFT;

#[inline]
fn word(cursor: u32, round: u16, state: u8, is_last_round: bool) -> u64 {
    u64::from(cursor)
        | u64::from(round) << ROUND_SHIFT
        | u64::from(state) << STATE_SHIFT
        | if is_last_round { LAST_ROUND } else { 0 }
}

impl SenderStatus {
    #[inline]
    pub(super) fn to_word(self, written: u32) -> u64 {
        word(written, self.round, self.stage as u8, self.is_last_round)
            | u64::from(Obstacle::code(self.obstacle)) << OBSTACLE_SHIFT
    }

    pub(super) fn parse(word: u64, tcp_start: u64) -> Option<Self> {
        use Stage::*;
        let stage = *[Absent, Idle, Taken, Leaving, Final].get(usize::from((word >> STATE_SHIFT) as u8))?;
        Some(Self {
            round: (word >> ROUND_SHIFT) as u16,
            stage,
            is_last_round: word & LAST_ROUND != 0,
            tcp_start,
            obstacle: Obstacle::parse((word >> OBSTACLE_SHIFT) as u8),
        })
    }

    /// Whether the reader's cursor counts for anything.
    pub fn is_on_lane(self) -> bool {
        matches!(self.stage, Stage::Taken | Stage::Leaving | Stage::Final)
    }
}

impl ReaderStatus {
    #[inline]
    pub(super) fn to_word(self, consumed: u32) -> u64 {
        word(consumed, self.round, self.is_open.into(), self.is_last_round)
    }

    pub(super) fn parse(word: u64) -> Self {
        Self {
            round: (word >> ROUND_SHIFT) as u16,
            is_open: word & OPEN != 0,
            is_last_round: word & LAST_ROUND != 0,
        }
    }
}

pub const REPORT_LEN: usize = 24;

/// A status with its cursors, as it travels over RDMA. Cursors count a lane's bytes, and wrap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Report {
    pub status: LaneStatus,
    pub written: u32,
    pub consumed: u32,
}

impl Report {
    pub fn to_bytes(self) -> [u8; REPORT_LEN] {
        let LaneStatus { sending, reading } = self.status;
        let words = [sending.to_word(self.written), sending.tcp_start, reading.to_word(self.consumed)];
        zerocopy::transmute!(words.map(U64::new))
    }

    pub fn parse(bytes: [u8; REPORT_LEN]) -> Option<Self> {
        let words: [U64; 3] = zerocopy::transmute!(bytes);
        let [sending, tcp_start, reading] = words.map(U64::get);
        let status = LaneStatus {
            sending: SenderStatus::parse(sending, tcp_start)?,
            reading: ReaderStatus::parse(reading),
        };
        Some(Self { status, written: sending as u32, consumed: reading as u32 })
    }
}
