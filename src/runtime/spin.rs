//! How long a thread polls before it sleeps.
//!
//! Spinning pays while an answer comes sooner than a sleep and a wake-up would take. On shared memory, `spin_budget`
//! keeps the account of that. With RDMA a sleep costs an interrupt as well, which scales with the machine, so there a
//! spin is measured in system calls as well as in time. After its first moments a spin offers the CPU between tries,
//! since the peer or a software device may need this very one.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use super::progress;
use super::spin_budget::SpinBudget;
use crate::config::settings;
use crate::sys::process;
use crate::sys::shared::Probe;

/// A round trip on RDMA hardware fits in this, and is not worth a system call.
const WITHOUT_YIELDING: Duration = Duration::from_micros(10);
/// A sleep and a wake-up together cost about as much as this many yields.
const YIELDS: u32 = 64;
/// A yield that takes this long gave the CPU to a thread that kept it. A sleeper would have been woken.
const CROWDED: Duration = Duration::from_millis(1);
/// After spins on RDMA that found nothing, up to this many waits go straight to sleep.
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
    pub budget: SpinBudget,
}

impl Spinner {
    pub const NEW: Self =
        Self { failures: 0, skips: 0, yielding_spins: 0, preemptions: 0, budget: SpinBudget::NEW };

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
        let (most, has_rdma) = (settings().spin, progress::has_rdma());
        let allowed = if has_rdma { Some(most) } else { self.budget.allowance(most) };
        let Some(limit) = allowed.filter(|limit| self.skips == 0 && !limit.is_zero()) else {
            self.skips = self.skips.saturating_sub(1);
            return None;
        };
        let (least_yields, patience) =
            if has_rdma { (YIELDS, WITHOUT_YIELDING) } else { (1, self.budget.saving() / 2) };
        let yields_after = if self.shares_cpu() || !*HAS_OTHER_CPU { Duration::ZERO } else { patience };
        let dearest_try = if has_rdma { Duration::MAX } else { self.budget.dearest_try() };
        let (mut last, mut spent) = (Instant::now(), Duration::ZERO);
        let (mut tries, mut yields) = (0, 0);
        let (found, is_crowded) = loop {
            if spent >= yields_after {
                std::thread::yield_now();
                yields += 1;
            } else if let Some(probe) = &probe {
                (0..PROBE_LOOKS).take_while(|_| !probe.has_moved()).for_each(|_| std::hint::spin_loop());
            }
            tries += 1;
            let (found, now) = (attempt(tries, &mut probe), Instant::now());
            let time = now - std::mem::replace(&mut last, now);
            spent += time.min(dearest_try);
            let is_crowded = time >= CROWDED && yields > 0;
            let is_over = (spent >= limit && yields >= least_yields) || deadline.is_some_and(|at| now >= at);
            if found.is_some() || is_crowded || is_over {
                break (found, is_crowded);
            }
        };
        if !has_rdma {
            self.budget.record(spent, found.is_some(), most);
        }
        if is_crowded {
            self.failures += 1;
            self.skips = if self.failures > 2 { CROWDED_PENALTY } else { 0 };
        } else if found.is_some() {
            self.failures = 0;
            if self.yielding_spins == 0 && (1..=2).contains(&yields) {
                self.yielding_spins = YIELDING_SPINS;
                self.preemptions = process::preemptions();
            }
        } else if has_rdma {
            self.skips = (2_u32.saturating_pow(self.failures) - 1).min(MAX_PENALTY);
            self.failures = self.failures.saturating_add(1);
        }
        found
    }
}
