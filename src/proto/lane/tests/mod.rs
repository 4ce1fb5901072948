mod formats;
mod interleavings;
mod model;
mod schedules;
mod time_limits;

use super::notes::{Notes, Reading, Sending, Stage};

/// The status of an end that has both directions on the lane.
const TAKEN: Notes = Notes {
    sending: Sending { round: 1, stage: Stage::Taken, is_retired: false, tcp_start: 0 },
    reading: Reading { round: 1, is_open: true, is_retired: false },
};
