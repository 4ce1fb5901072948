//! The one way to block: try, spin briefly, then sleep in the kernel.
//!
//! Each try runs inside the guard and the sleep outside it, with nothing held. A thread can therefore be
//! cancelled there, or leave through a signal handler's `longjmp`.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use libc::{POLLIN, sigset_t};

use super::guard::{self, THREAD};
use super::notify::{Source, Waker};
use super::progress::{self, PollSet};
use super::sleeper::{self, Held, Sleeper, with_sleeper};
use super::{Outcome, Stop, handlers, restart, signals};
use crate::sys::futex::{self, Futex};
use crate::sys::shared::Probe;
use crate::sys::{self, Errno, clock, kernel, real, signal};

/// How long a thread sleeps at a time when it could get no descriptor to be woken by.
const NAP: Duration = Duration::from_millis(2);
/// While spinning, the kernel's descriptors are looked at once in this many tries.
const KERNEL_EVERY: u32 = 16;

/// A sleep on a futex is blind to the kernel's descriptors, so a wait sleeps there only for a time. That time grows to
/// cover the thread's usual waits, between these bounds.
const FUTEX_LIMITS: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(250)];

/// The result of one try.
pub enum Step<T> {
    Done(T),
    /// The call must wait. The time-out counts from its first try, and `restarts` says whether SA_RESTART applies.
    Wait {
        timeout: Option<Duration>,
        restarts: bool,
    },
}

/// The context of one try, through which it says what it waits for. It must say so before it looks at the state, or it
/// could miss a change. Only the last try before a sleep is listened to, so the others cost little.
pub struct Turn<'a> {
    /// This is false in most tries of a spin, which should then make no system call.
    pub checks_kernel: bool,
    /// The thread has slept since the last try, and one of the kernel's descriptors may be why it woke.
    pub has_slept: bool,
    needs_completions: bool,
    /// The sleep must be a short one.
    naps: bool,
    probe: Option<Probe>,
    before_sleep: Option<Watching<'a>>,
}

struct Watching<'a> {
    waker: &'a Arc<Waker>,
    sources: &'a mut Vec<Arc<Source>>,
    fds: &'a mut PollSet,
    held: &'a mut Option<Held>,
    has_wake_fd: bool,
    may_use_futex: bool,
    futex: Option<Futex>,
}

impl Turn<'_> {
    #[inline]
    fn new(checks_kernel: bool) -> Self {
        Self {
            checks_kernel,
            has_slept: false,
            needs_completions: false,
            naps: false,
            probe: None,
            before_sleep: None,
        }
    }

    /// Whether this is the last try before a sleep.
    #[inline]
    pub fn is_before_sleep(&self) -> bool {
        self.before_sleep.is_some()
    }

    /// Whether the thread is about to sleep with no descriptor by which another could wake it.
    pub fn is_out_of_descriptors(&self) -> bool {
        self.before_sleep.as_ref().is_some_and(|watching| !watching.has_wake_fd)
    }

    /// Names a word of shared memory. A spin need not try again until that word changes.
    #[inline]
    pub fn spin_on(&mut self, probe: impl FnOnce() -> Option<Probe>) {
        if !self.is_before_sleep() {
            self.probe = probe();
        }
    }

    /// Offers a futex to sleep on, for a wait that only one peer is expected to end. If that is taken up, this returns
    /// true. The sleep then ends only through the futex or a [`Source`], and a later one will watch everything.
    #[inline]
    pub fn sleep_on(&mut self, futex: impl FnOnce() -> Option<Futex>) -> bool {
        let Some(watching) = self.before_sleep.as_mut().filter(|watching| watching.may_use_futex) else {
            return false;
        };
        watching.futex = futex();
        watching.futex.is_some()
    }

    /// Keeps the sleep short, because nothing can be watched for what the wait needs.
    pub fn look_again_soon(&mut self) {
        self.naps = true;
    }

    /// Has a notification from `source` end the sleep.
    #[inline]
    pub fn watch(&mut self, source: &Arc<Source>) {
        if let Some(Watching { waker, sources, .. }) = &mut self.before_sleep {
            source.subscribe(Arc::clone(waker) as _);
            sources.push(source.clone());
        }
    }

    /// Keeps something from the first sleep until the call ends, or a signal handler may have ended it.
    #[inline]
    pub fn hold(&mut self, value: Held) {
        if let Some(Watching { held, .. }) = &mut self.before_sleep {
            **held = Some(value);
        }
    }

    /// Has `events` on one of the kernel's descriptors end the sleep.
    #[inline]
    pub fn watch_fd(&mut self, fd: RawFd, events: i16) {
        if let Some(Watching { fds, .. }) = &mut self.before_sleep {
            fds.push(kernel::interest(fd, events));
        }
    }

    /// Says that a completion may end the wait, so that somebody reaps them meanwhile.
    #[inline]
    pub fn needs_completions(&mut self) {
        self.needs_completions = true;
    }
}

/// The signals that a call's mask blocks and the thread's own does not. They stay blocked between the call's sleeps.
struct AddedToMask(signal::Set);

impl AddedToMask {
    fn new(mask: &sigset_t) -> Self {
        let bits = signal::bits_of(mask);
        Self(if bits == 0 { 0 } else { bits & !signal::block(bits) })
    }
}

impl Drop for AddedToMask {
    fn drop(&mut self) {
        if self.0 != 0 {
            signal::unblock(self.0);
        }
    }
}

/// Sleeps in `ppoll`, and returns true if a signal handler ended the sleep.
fn sleep(fds: &mut PollSet, timeout: Option<Duration>, mask: Option<&sigset_t>) -> sys::Result<bool> {
    let errno = sys::errno();
    let slept = match real::ppoll(fds, timeout, mask) {
        // Our descriptors may have taken the set past RLIMIT_NOFILE, or past what the kernel has memory for.
        Err(Errno::INVAL | Errno::NOMEM) => real::ppoll(&mut [], Some(timeout.unwrap_or(NAP).min(NAP)), mask),
        slept => slept,
    };
    sys::set_errno(errno);
    slept.map(|_| false).or_else(|errno| if errno == Errno::INTR { Ok(true) } else { Err(errno) })
}

/// What a wait does when it leaves the guard.
enum Next<T> {
    Return(Option<T>),
    Retry,
    Sleep(Option<Duration>),
    SleepOnFutex(futex::Sleep, Duration),
}

type Attempt<'a, T> = dyn FnMut(&mut Turn) -> Outcome<Step<T>> + 'a;

/// The state of a call whose first try has failed.
#[derive(Default)]
struct Waiting {
    /// This is `None` until the call first has to wait, and `Some(None)` if it may wait for ever.
    deadline: Option<Option<Instant>>,
    /// The descriptors of the current sleep. It is empty between sleeps.
    fds: PollSet,
    has_spun: bool,
    /// When the call must stop sleeping on futexes, once it has begun to.
    futex_deadline: Option<Instant>,
    has_slept_on_futex: bool,
    /// The thread's CPU time and the clock before a sleep that is being measured.
    measured_sleep: Option<(u64, u64)>,
    /// The call may have left something with the thread's sleeper, which it must release when it ends.
    may_hold: bool,
    /// The kernel ended the last sleep for a signal handler.
    was_interrupted: bool,
    /// The call has a signal mask of its own.
    has_mask: bool,
    /// The signals that this mask lets in have had their chance.
    has_tried_mask: bool,
    /// When the call first planned a sleep with handlers that are not wrapped, the last such plan, and its mask.
    first_plan: Option<Instant>,
    plan: restart::Plan,
    planned_mask: Option<signal::Set>,
}

/// Calls `attempt` until it is done, and returns `None` if its time runs out. `mask` applies once a try has failed.
///
/// A call whose first try succeeds pays for nothing but the guard.
#[inline]
pub fn block<T>(
    mask: Option<&sigset_t>,
    mut attempt: impl FnMut(&mut Turn) -> Outcome<Step<T>>,
) -> Outcome<Option<T>> {
    // The library's own calls come back through the hooks, and must not disturb the wait that made them.
    if guard::is_inside() {
        return Err(Stop::Pass);
    }
    guard::test_cancel();
    THREAD.with(|thread| thread.handled.store(0, Relaxed));
    let mut waiting = None;
    let next = guard::run(|| {
        let mut turn = Turn::new(true);
        match attempt(&mut turn)? {
            Step::Done(value) => Ok(Next::Return(Some(value))),
            step => {
                let waiting = waiting.insert(Waiting { has_mask: mask.is_some(), ..Waiting::default() });
                waiting.after_first_try(step, turn, &mut attempt)
            }
        }
    })?;
    match (next, &mut waiting) {
        (Next::Return(value), _) => Ok(value),
        (next, waiting) => waiting.get_or_insert_default().finish(next, mask, &mut attempt),
    }
}

/// Tries `attempt` once, and then for as long as a call would spin if it `may_spin`. It is for an event loop that
/// sleeps by itself, and is called inside the guard.
#[cfg(feature = "tokio")]
pub fn without_sleeping<T>(may_spin: bool, mut attempt: impl FnMut(&mut Turn) -> Option<T>) -> Option<T> {
    let mut turn = Turn::new(false);
    attempt(&mut turn).or_else(|| {
        progress::flush();
        let spin =
            |sleeper: &mut Sleeper| sleeper.spinner.spin(None, None, |_, _| attempt(&mut Turn::new(false)));
        (may_spin && turn.needs_completions).then(|| with_sleeper(spin))?
    })
}

/// Tries `attempt` until it has something, whatever signals come. Fails with ETIMEDOUT if its time runs out.
pub fn until<T>(
    timeout: Option<Duration>,
    mut attempt: impl FnMut(&mut Turn) -> sys::Result<Option<T>>,
) -> sys::Result<T> {
    let start = Instant::now();
    loop {
        let timeout = timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
        match block(
            None,
            |turn| Ok(attempt(turn)?.map_or(Step::Wait { timeout, restarts: true }, Step::Done)),
        ) {
            Ok(found) => return found.ok_or(Errno::TIMEDOUT),
            Err(Stop::Fail(Errno::INTR)) => {}
            Err(Stop::Fail(errno)) => return Err(errno),
            Err(Stop::Pass) => return Err(Errno::DEADLK),
        }
    }
}

impl Waiting {
    #[inline(never)]
    fn after_first_try<T>(
        &mut self,
        step: Step<T>,
        turn: Turn,
        attempt: &mut Attempt<T>,
    ) -> Outcome<Next<T>> {
        let next = self.after_try(step, turn, attempt);
        self.release_if_over(next)
    }

    /// Sleeps and tries by turns until the call is over. This runs outside the guard.
    #[inline(never)]
    fn finish<T>(
        &mut self,
        mut next: Next<T>,
        mask: Option<&sigset_t>,
        attempt: &mut Attempt<T>,
    ) -> Outcome<Option<T>> {
        let mut added_to_mask = None;
        loop {
            match next {
                Next::Return(value) => return Ok(value),
                Next::Retry => {}
                Next::SleepOnFutex(sleep, timeout) => self.was_interrupted = sleep.run(timeout),
                Next::Sleep(timeout) => {
                    if added_to_mask.is_none() {
                        added_to_mask = mask.map(AddedToMask::new);
                    }
                    let planned_mask = self.planned_mask.map(signal::set_of);
                    let mask = mask.or(planned_mask.as_ref());
                    self.was_interrupted =
                        sleep(&mut self.fds, timeout, mask).inspect_err(|_| sleeper::stop_sleeping())?;
                }
            }
            next = guard::run(|| {
                let next = self.try_again(attempt);
                self.release_if_over(next)
            })?;
        }
    }

    fn release_if_over<T>(&self, next: Outcome<Next<T>>) -> Outcome<Next<T>> {
        if self.may_hold && matches!(next, Ok(Next::Return(_)) | Err(_)) {
            sleeper::release_held();
        }
        next
    }

    fn try_again<T>(&mut self, attempt: &mut Attempt<T>) -> Outcome<Next<T>> {
        let mut turn = Turn { has_slept: !self.fds.is_empty(), ..Turn::new(true) };
        if turn.has_slept {
            with_sleeper(|sleeper| {
                sleeper.unsubscribe(&self.fds);
                if let Some((cpu_time, start)) = self.measured_sleep.take() {
                    let cost = clock::thread_cpu_nanos().saturating_sub(cpu_time);
                    sleeper.spinner.budget.record_sleep(cost, clock::nanos().saturating_sub(start));
                }
            });
            self.fds.clear();
        }
        // A program that lets signals in only during this call may look for their effect only after EINTR.
        if self.has_mask && self.was_interrupted {
            return Err(Errno::INTR.into());
        }
        let step = attempt(&mut turn)?;
        self.after_try(step, turn, attempt)
    }

    /// Decides whether the call is over. If not, it spins, and then prepares to sleep.
    fn after_try<T>(&mut self, step: Step<T>, turn: Turn, attempt: &mut Attempt<T>) -> Outcome<Next<T>> {
        let (timeout, restarts) = match step {
            Step::Done(value) => return Ok(Next::Return(Some(value))),
            Step::Wait { timeout, restarts } => (timeout, restarts),
        };
        progress::flush();
        // Spinning might otherwise find work every time, and a pending signal would never get in.
        if self.has_mask && !std::mem::replace(&mut self.has_tried_mask, true) {
            return Ok(Next::Sleep(Some(Duration::ZERO)));
        }
        if timeout == Some(Duration::ZERO) {
            return Ok(Next::Return(None));
        }
        self.check_signals(restarts)?;
        let deadline =
            *self.deadline.get_or_insert_with(|| timeout.and_then(|time| Instant::now().checked_add(time)));
        let time_left = || deadline.map(|at| at.saturating_duration_since(Instant::now()));
        if time_left() == Some(Duration::ZERO) {
            return Ok(Next::Return(None));
        }
        with_sleeper(|sleeper| {
            if turn.needs_completions
                && !std::mem::replace(&mut self.has_spun, true)
                && let Some(next) = spin(sleeper, deadline, turn.probe, attempt)
            {
                return next;
            }
            let longest = self.plan_for_signals(restarts);
            let next = self.prepare_sleep(sleeper, attempt, || time_left().into_iter().chain(longest).min());
            if !matches!(next, Ok(Next::Sleep(_) | Next::SleepOnFutex(..))) {
                sleeper.unsubscribe(&[]);
                self.fds.clear();
            }
            next
        })
    }

    /// Fails with EINTR if a signal handler has run, unless the call `restarts` and the handler has SA_RESTART.
    fn check_signals(&mut self, restarts: bool) -> Outcome<()> {
        let was_interrupted = std::mem::take(&mut self.was_interrupted);
        let goes_on = match THREAD.with(|thread| thread.handled.swap(0, Relaxed)) {
            0 if was_interrupted => restarts && self.plan.restarts(self.planned_mask.is_some()),
            0 => true,
            handled => restarts && signals::restarting(handled) == handled,
        };
        if goes_on { Ok(()) } else { Err(Errno::INTR.into()) }
    }

    /// Prepares to tell the two kinds of handler apart, if no wrapper will. Returns the longest that the sleep may last.
    fn plan_for_signals(&mut self, restarts: bool) -> Option<Duration> {
        if handlers::are_wrapped() {
            self.plan = restart::Plan::WITH_WRAPPER;
        } else if restarts {
            self.plan = restart::Plan::new(*self.first_plan.get_or_insert_with(Instant::now));
            self.planned_mask = self.plan.mask();
        }
        self.plan.is_stale.then_some(restart::TRUSTED_FOR)
    }

    /// Makes the last try before a sleep, in which the call says what should wake it.
    fn prepare_sleep<T>(
        &mut self,
        sleeper: &mut Sleeper,
        attempt: &mut Attempt<T>,
        time_left: impl Fn() -> Option<Duration>,
    ) -> Outcome<Next<T>> {
        // A handler that we could not wrap may have jumped out of an earlier sleep.
        sleeper.unsubscribe(&[]);
        let waker = sleeper.waker();
        self.may_hold = true;
        let wake_fd = waker.begin_poll();
        self.fds.push(kernel::interest(wake_fd.unwrap_or(-1), POLLIN));
        let signal_fd = self.planned_mask.and(self.plan.signal_fd);
        self.fds.extend(signal_fd.map(|fd| kernel::interest(fd, POLLIN)));
        let futex_time = self.futex_time(sleeper).filter(|_| wake_fd.is_some() && signal_fd.is_none());
        let mut turn = Turn {
            before_sleep: Some(Watching {
                waker: &waker,
                sources: &mut sleeper.sources,
                fds: &mut self.fds,
                held: &mut sleeper.held,
                has_wake_fd: wake_fd.is_some(),
                may_use_futex: futex_time.is_some(),
                futex: None,
            }),
            ..Turn::new(false)
        };
        if let Step::Done(value) = attempt(&mut turn)? {
            return Ok(Next::Return(Some(value)));
        }
        let naps = turn.naps || wake_fd.is_none();
        let (needs_completions, futex) =
            (turn.needs_completions, turn.before_sleep.and_then(|watching| watching.futex));
        let mut next = Next::Sleep(time_left().into_iter().chain(naps.then_some(NAP)).min());
        if let Some((futex, limit)) = futex.zip(futex_time) {
            next = Next::SleepOnFutex(futex.sleep(), time_left().map_or(limit, |left| left.min(limit)));
            waker.use_futex(futex);
            self.has_slept_on_futex = true;
        } else if needs_completions {
            sleeper.awaits_completions = true;
            progress::add_sleeper(&waker, &mut self.fds);
        }
        progress::flush();
        if !waker.fall_asleep() {
            return Ok(Next::Retry);
        }
        THREAD.with(|thread| thread.sleeping.store(true, Relaxed));
        if needs_completions && sleeper.spinner.budget.wants_measurement() {
            self.measured_sleep = Some((clock::thread_cpu_nanos(), clock::nanos()));
        }
        Ok(next)
    }

    /// How much longer the call may sleep on futexes.
    fn futex_time(&mut self, sleeper: &mut Sleeper) -> Option<Duration> {
        let ([least, most], now) = (FUTEX_LIMITS, Instant::now());
        let deadline = *self.futex_deadline.get_or_insert_with(|| {
            sleeper.futex_limit = (sleeper.futex_limit - sleeper.futex_limit / 64).max(least);
            now + sleeper.futex_limit
        });
        let left = deadline.checked_duration_since(now).filter(|left| !left.is_zero());
        if left.is_none() && std::mem::take(&mut self.has_slept_on_futex) {
            sleeper.futex_limit = (sleeper.futex_limit * 4).min(most);
        }
        left.filter(|_| !self.has_mask && guard::is_cancel_unused())
    }
}

/// Repeats `attempt` without sleeping. Returns `None` once it is time to sleep.
fn spin<T>(
    sleeper: &mut Sleeper,
    deadline: Option<Instant>,
    probe: Option<Probe>,
    attempt: &mut Attempt<T>,
) -> Option<Outcome<Next<T>>> {
    sleeper.spinner.spin(deadline, probe, |tries, probe| {
        let mut turn = Turn::new(tries % KERNEL_EVERY == 0);
        let step = attempt(&mut turn);
        *probe = turn.probe;
        match step {
            Ok(Step::Wait { .. }) if THREAD.with(|thread| thread.deferred.is_empty()) => None,
            // A signal handler is waiting for this thread to leave the guard.
            Ok(Step::Wait { .. }) => Some(Ok(Next::Retry)),
            Ok(Step::Done(value)) => Some(Ok(Next::Return(Some(value)))),
            Err(stop) => Some(Err(stop)),
        }
    })
}
