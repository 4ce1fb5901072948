//! How long a thread polls before it sleeps.
//!
//! Spinning pays while an answer comes sooner than a sleep and a wake-up would take. That cost scales
//! with the machine, so a spin is measured in system calls as well as in time. After its first moments
//! it offers the CPU between tries, since the peer or a software device may need this very one.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use crate::config::settings;
use crate::sys::process;
use crate::sys::shared::Probe;

/// A round trip on RDMA hardware fits in this, and is not worth a system call.
const WITHOUT_YIELDING: Duration = Duration::from_micros(10);
/// A sleep and a wake-up together cost about as much as this many yields.
const YIELDS: u32 = 64;
/// A yield that takes this long gave the CPU to a thread that kept it. A sleeper would have been woken.
const CROWDED: Duration = Duration::from_millis(1);
/// After spins that found nothing, up to this many waits go straight to sleep.
const MAX_PENALTY: u32 = 32;
/// After repeated spins on a crowded CPU, this many do.
const CROWDED_PENALTY: u32 = 256;

/// A spin looks at its probe this often between two tries, which takes about a microsecond.
const PROBE_LOOKS: u32 = 64;
/// Once a yield has helped, this many spins yield from the start. Then the thread checks that others did run.
const YIELDING_SPINS: u32 = 32;

/// How one thread's recent spins have gone.
pub(super) struct Spinner {
    /// How many spins in a row have found nothing.
    failures: u32,
    /// How many more waits go straight to sleep.
    skips: u32,
    /// How many more spins yield from the start.
    yielding_spins: u32,
    /// The thread's count of preemptions before those spins.
    preemptions: u64,
}

impl Spinner {
    pub const NEW: Self = Self { failures: 0, skips: 0, yielding_spins: 0, preemptions: 0 };

    /// Whether the thread seems to share its CPU with the one that it waits for.
    #[inline]
    fn shares_cpu(&mut self) -> bool {
        if self.yielding_spins == 1 {
            let before = std::mem::replace(&mut self.preemptions, process::preemptions());
            if self.preemptions.saturating_sub(before) >= u64::from(YIELDING_SPINS / 2) {
                self.yielding_spins += YIELDING_SPINS;
            }
        }
        self.yielding_spins = self.yielding_spins.saturating_sub(1);
        self.yielding_spins > 0
    }

    /// Calls `attempt` with a count of the tries and a place for the next probe, until it finds something or
    /// it is time to sleep.
    #[inline]
    pub fn spin<T>(
        &mut self,
        deadline: Option<Instant>,
        mut probe: Option<Probe>,
        mut attempt: impl FnMut(u32, &mut Option<Probe>) -> Option<T>,
    ) -> Option<T> {
        static HAS_OTHER_CPU: LazyLock<bool> = LazyLock::new(|| process::online_cpus() > 1);
        let limit = settings().spin;
        if self.skips > 0 || limit.is_zero() {
            self.skips = self.skips.saturating_sub(1);
            return None;
        }
        let yields_after =
            if self.shares_cpu() || !*HAS_OTHER_CPU { Duration::ZERO } else { WITHOUT_YIELDING };
        let start = Instant::now();
        let (mut last, mut yields) = (start, 0);
        for tries in 1.. {
            if last - start >= yields_after {
                std::thread::yield_now();
                yields += 1;
            } else if let Some(probe) = &probe {
                (0..PROBE_LOOKS).take_while(|_| !probe.has_moved()).for_each(|_| std::hint::spin_loop());
            }
            let found = attempt(tries, &mut probe);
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
                if self.yielding_spins == 0 && yields <= 2 {
                    self.yielding_spins = YIELDING_SPINS;
                    self.preemptions = process::preemptions();
                }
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
