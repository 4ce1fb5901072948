//! Decides when a rail has failed, and when to try for another.
//!
//! A device's own retries take from a second to minutes, and iWARP's are TCP's. So while a rail carries anything, its end
//! asks for a confirmation at each tick, and gives the rail up if that does not come.

use std::time::{Duration, Instant};

pub const TICK: Duration = Duration::from_millis(250);
/// With one tick before it, this keeps a failure's stall under 2 s.
const SILENCE_LIMIT: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// All has arrived.
    Quiet,
    /// Ask for a confirmation.
    Ask,
    Wait,
    Dead,
}

#[derive(Default)]
pub struct Watchdog {
    /// The position that was confirmed when the last question went out, and the time.
    asked: Option<(u64, Instant)>,
}

impl Watchdog {
    /// The rail has taken `sent` bytes, of which `confirmed` have arrived. A rail that makes any progress is alive.
    pub fn tick(&mut self, sent: u64, confirmed: u64, now: Instant) -> Verdict {
        match self.asked {
            Some((before, since)) if confirmed == before && now - since >= SILENCE_LIMIT => Verdict::Dead,
            Some((before, _)) if confirmed == before => Verdict::Wait,
            _ => {
                self.asked = (confirmed < sent).then_some((confirmed, now));
                if confirmed < sent { Verdict::Ask } else { Verdict::Quiet }
            }
        }
    }

    /// Since when the rail has left a question unanswered.
    pub fn silent_since(&self) -> Option<Instant> {
        self.asked.map(|(_, since)| since)
    }
}

/// How long to wait before trying every path again, when the group has been in trouble for this long. A short outage is
/// over soon after it heals, and a path that never works, or keeps failing, costs little.
pub fn retry_pause(in_trouble_for: Duration) -> Duration {
    (in_trouble_for / 4).clamp(TICK, Duration::from_secs(60))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The verdicts at successive ticks, each given as the bytes sent and confirmed.
    fn verdicts(ticks: &[(u64, u64)]) -> Vec<Verdict> {
        let (mut watchdog, start) = (Watchdog::default(), Instant::now());
        (0..)
            .zip(ticks)
            .map(|(tick, &(sent, confirmed))| watchdog.tick(sent, confirmed, start + TICK * tick))
            .collect()
    }

    #[test]
    fn a_silent_rail_is_dead_within_two_seconds_and_a_slow_one_never() {
        let silent = verdicts(&[(9, 0); 8]);
        assert_eq!(silent.iter().position(|verdict| *verdict == Verdict::Dead), Some(6));
        let slow: Vec<_> = (0..100).map(|tick| (1000, tick / 5)).collect();
        assert!(!verdicts(&slow).contains(&Verdict::Dead));
        assert_eq!(verdicts(&[(9, 0), (9, 9), (9, 9)]), [Verdict::Ask, Verdict::Quiet, Verdict::Quiet]);
    }
}
