//! Decides when the kernel should probe the TCP connection, whose bytes are taking the lane.
//!
//! A stateful firewall forgets a connection that is silent, and a new rule can only cut one that sends. So while the
//! program writes to the lane, the kernel sends keep-alive probes on the anchor. If those go unanswered while the
//! lane works, the stream returns to TCP, where it meets the same fate as it would without rsock.

use std::time::{Duration, Instant};

use super::timers::Timer;

const INTERVAL: Duration = Duration::from_secs(2);
/// An outage of the whole network can look like a firewall in the interval in which it begins, and in the one in
/// which it ends.
const MAX_STRIKES: u8 = 3;
/// The kernel would end the connection at 127 unanswered probes, far sooner than TCP gives up on data.
const MAX_PROBES: u8 = 60;

/// What the driver finds at a beat.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    /// The bytes that the program has written to the lane.
    pub written: u64,
    /// The peer's cursor and the bytes read from the lane. Either moves only if the link works.
    pub peer_progress: (u32, u64),
    pub unanswered_probes: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Probe until the next beat. With `is_flowing`, the program's bytes have crossed the lane since the last.
    Probe { is_flowing: bool },
    /// Stop probing, so that the program's own keep-alive options count. There is no next beat until it writes again.
    Rest,
    /// Something drops the probes and lets the lane through.
    FallBack,
}

#[derive(Debug, Default)]
pub struct Heartbeat {
    pub timer: Timer,
    last: Sample,
    /// The number of beats that found the lane moving and a probe unanswered.
    strikes: u8,
}

impl Heartbeat {
    /// Makes sure that another beat is due.
    pub fn start(&mut self, now: Instant) {
        if !self.timer.is_set() {
            self.timer.set(now + INTERVAL);
        }
    }

    /// Call this when the timer has expired.
    pub fn beat(&mut self, sample: Sample, now: Instant) -> Verdict {
        let last = std::mem::replace(&mut self.last, sample);
        let (is_busy, has_moved) =
            (sample.written != last.written, sample.peer_progress != last.peer_progress);
        let probes = sample.unanswered_probes;
        self.strikes = if probes == 0 { 0 } else { self.strikes + u8::from(has_moved) };
        if self.strikes >= MAX_STRIKES {
            Verdict::FallBack
        } else if (is_busy || (probes > 0 && has_moved)) && probes < MAX_PROBES {
            self.start(now);
            Verdict::Probe { is_flowing: is_busy && has_moved }
        } else {
            Verdict::Rest
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The verdicts on a series of beats, each given as the bytes written, the peer's cursor and the probes unanswered.
    fn verdicts(beats: &[(u64, u32, u8)]) -> Vec<Verdict> {
        let (mut heartbeat, now) = (Heartbeat::default(), Instant::now());
        let sample = |&(written, cursor, unanswered_probes)| Sample {
            written,
            peer_progress: (cursor, 0),
            unanswered_probes,
        };
        beats.iter().map(|beat| heartbeat.beat(sample(beat), now)).collect()
    }

    #[test]
    fn a_lane_is_probed_only_while_it_is_written() {
        assert_eq!(verdicts(&[(1, 1, 0), (1, 1, 0)]), [Verdict::Probe { is_flowing: true }, Verdict::Rest]);
    }

    #[test]
    fn unanswered_probes_end_a_lane_that_moves_and_not_one_whose_network_is_down() {
        assert_eq!(verdicts(&[(1, 1, 1), (2, 2, 3), (3, 3, 5)])[2], Verdict::FallBack);
        let outage = verdicts(&[(1, 1, 1), (2, 1, 3), (2, 1, 5), (2, 1, 7), (3, 3, 9), (4, 4, 0)]);
        assert!(!outage.contains(&Verdict::FallBack));
        assert_eq!(outage[2], Verdict::Rest);
    }
}
