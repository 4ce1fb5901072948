mod chains;
mod formats;
mod interleavings;
mod model;
mod offers;
mod schedules;
mod time_limits;

use super::status::{LaneStatus, ReaderStatus, SenderStatus, Stage};

/// The status of an end that has both directions on the lane.
const TAKEN: LaneStatus = LaneStatus {
    sending: SenderStatus {
        round: 1,
        stage: Stage::Taken,
        is_last_round: false,
        tcp_start: 0,
        obstacle: None,
    },
    reading: ReaderStatus { round: 1, is_open: true, is_last_round: false },
};
