//! The time limits of a lane's state machines. The caller supplies the time.

use std::time::{Duration, Instant};

/// A deadline that may be set or not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Timer(Option<Instant>);

impl Timer {
    pub fn set(&mut self, deadline: Instant) {
        self.0 = Some(deadline);
    }

    pub fn stop(&mut self) {
        self.0 = None;
    }

    #[inline]
    pub fn deadline(self) -> Option<Instant> {
        self.0
    }

    #[inline]
    pub fn is_set(self) -> bool {
        self.0.is_some()
    }

    /// Stops the timer if its time has come, and says whether it has.
    pub fn take_expired(&mut self, now: Instant) -> bool {
        self.0.take_if(|deadline| *deadline <= now).is_some()
    }
}

/// How long a fallback has been waiting for the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Delay {
    Short,
    /// Go on without the peer's answer, where that is safe.
    Long,
    /// Reset the connection.
    TooLong,
}

/// A fallback's delay is long after the first of these periods. It is too long after the second if the peer has been
/// told, and after the third in any case. That makes 1 s, 5 s and 30 s in all.
const PERIODS: [Duration; 3] = [Duration::from_secs(1), Duration::from_secs(4), Duration::from_secs(25)];

/// Measures the delay of a fallback that the program is waiting for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct FallbackTimer {
    pub timer: Timer,
    periods_passed: u8,
}

impl FallbackTimer {
    pub fn started_at(now: Instant) -> Self {
        Self { timer: Timer(Some(now + PERIODS[0])), periods_passed: 0 }
    }

    pub fn is_started(self) -> bool {
        self.timer.is_set() || self.periods_passed > 0
    }

    pub fn delay(&mut self, now: Instant, is_peer_told: bool) -> Delay {
        while let Some(deadline) = self.timer.0.take_if(|deadline| *deadline <= now) {
            self.periods_passed += 1;
            self.timer.0 = PERIODS.get(usize::from(self.periods_passed)).map(|period| deadline + *period);
        }
        match self.periods_passed {
            0 => Delay::Short,
            1 => Delay::Long,
            2 if !is_peer_told => Delay::Long,
            _ => Delay::TooLong,
        }
    }
}
