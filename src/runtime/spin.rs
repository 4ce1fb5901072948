//! How long a thread polls before it sleeps.
//!
//! Spinning pays while an answer comes sooner than a sleep and a wake-up would take. That cost scales
//! with the machine, so a spin is measured in system calls as well as in time. After its first moments
//! it offers the CPU between tries, since the peer or a software device may need this very one.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use crate::config::settings;
use crate::sys::process;

/// A round trip on RDMA hardware fits in this, and is not worth a system call.
const WITHOUT_YIELDING: Duration = Duration::from_micros(10);
/// About what a sleep and a wake-up cost together, counted in yields.
const YIELDS: u32 = 64;
/// A yield that takes this long gave the CPU to a thread that kept it. A sleeper would have been woken.
const CROWDED: Duration = Duration::from_millis(1);
/// Waits that go straight to sleep: at most, after spins that found nothing, and after a crowded one.
const MAX_PENALTY: u32 = 32;
const CROWDED_PENALTY: u32 = 256;

/// One thread's recent luck.
pub struct Spinner {
    failures: u32,
    skips: u32,
}

impl Spinner {
    pub const NEW: Self = Self { failures: 0, skips: 0 };

    /// Calls `attempt` with a count of the tries, until it finds something or it is time to sleep.
    #[inline]
    pub fn spin<T>(
        &mut self,
        deadline: Option<Instant>,
        mut attempt: impl FnMut(u32) -> Option<T>,
    ) -> Option<T> {
        static HAS_OTHER_CPU: LazyLock<bool> = LazyLock::new(|| process::online_cpus() > 1);
        let limit = settings().spin;
        if self.skips > 0 || limit.is_zero() || !*HAS_OTHER_CPU {
            self.skips = self.skips.saturating_sub(1);
            return None;
        }
        let start = Instant::now();
        let (mut last, mut yields) = (start, 0);
        for tries in 1.. {
            if last - start >= WITHOUT_YIELDING {
                std::thread::yield_now();
                yields += 1;
            }
            let found = attempt(tries);
            if found.is_some() && yields == 0 {
                self.failures = 0;
                return found;
            }
            let now = Instant::now();
            if now - std::mem::replace(&mut last, now) >= CROWDED {
                self.failures += 1;
                self.skips = if self.failures > 2 { CROWDED_PENALTY } else { 0 };
                return found;
            }
            if found.is_some() {
                self.failures = 0;
                return found;
            }
            if (now - start >= limit && yields >= YIELDS) || deadline.is_some_and(|deadline| now >= deadline)
            {
                break;
            }
        }
        self.skips = (2_u32.saturating_pow(self.failures) - 1).min(MAX_PENALTY);
        self.failures = self.failures.saturating_add(1);
        None
    }
}
