//! The one way to block: try, spin briefly, then sleep in the kernel.
//!
//! Each try runs inside the guard and the sleep outside it, with nothing held. A thread can therefore be
//! cancelled there, or leave through a signal handler's `longjmp`.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use libc::{POLLIN, sigset_t};

use super::guard::{self, THREAD};
use super::notify::{Source, Waker};
use super::progress::{self, PollSet};
use super::spin::Spinner;
use super::{Outcome, Stop, signals};
use crate::sys::process::ThreadExitHook;
use crate::sys::shared::Probe;
use crate::sys::{self, Errno, kernel, real, signal};

/// How long a thread sleeps at a time when it could get no descriptor to be woken by.
const NAP: Duration = Duration::from_millis(2);
/// While spinning, the kernel's descriptors are looked at once in this many tries.
const KERNEL_EVERY: u32 = 16;

/// The result of one try.
pub enum Step<T> {
    Done(T),
    /// Not yet. The timeout counts from the first try; `restarts` says whether SA_RESTART applies.
    Wait {
        timeout: Option<Duration>,
        restarts: bool,
    },
}

/// One try's chance to say what it waits for. It must do so before it looks.
pub struct Turn<'a> {
    /// False in most tries of a spin, which should then make no system call.
    pub checks_kernel: bool,
    /// The thread has slept since the last try, and one of the kernel's descriptors may be why it woke.
    pub has_slept: bool,
    needs_completions: bool,
    naps: bool,
    probe: Option<Probe>,
    before_sleep: Option<Watching<'a>>,
}

struct Watching<'a> {
    waker: &'a Arc<Waker>,
    sources: &'a mut Vec<Arc<Source>>,
    fds: &'a mut PollSet,
    held: &'a mut Option<Held>,
    has_bell: bool,
}

pub type Held = Arc<dyn Any + Send + Sync>;

impl Turn<'_> {
    fn new(checks_kernel: bool) -> Self {
        let (has_slept, needs_completions, naps) = Default::default();
        Self { checks_kernel, has_slept, needs_completions, naps, probe: None, before_sleep: None }
    }

    /// Whether this is the try whose watches count.
    #[inline]
    pub fn is_before_sleep(&self) -> bool {
        self.before_sleep.is_some()
    }

    /// Whether the thread is about to sleep with no descriptor by which another could wake it.
    pub fn is_out_of_descriptors(&self) -> bool {
        self.before_sleep.as_ref().is_some_and(|watching| !watching.has_bell)
    }

    /// Until this moves, a spin need not try again.
    #[inline]
    pub fn spin_on(&mut self, probe: impl FnOnce() -> Option<Probe>) {
        if !self.is_before_sleep() {
            self.probe = probe();
        }
    }

    /// Nothing can be watched for what the wait needs, so it must look again soon.
    pub fn look_again_soon(&mut self) {
        self.naps = true;
    }

    #[inline]
    pub fn watch(&mut self, source: &Arc<Source>) {
        if let Some(Watching { waker, sources, .. }) = &mut self.before_sleep {
            source.subscribe(Arc::clone(waker) as _);
            sources.push(source.clone());
        }
    }

    /// Keeps something from the first sleep until the call ends, or a signal handler may have ended it.
    #[inline]
    pub fn hold(&mut self, make: impl FnOnce() -> Held) {
        if let Some(Watching { held, .. }) = &mut self.before_sleep {
            **held = Some(make());
        }
    }

    pub fn watch_fd(&mut self, fd: RawFd, events: i16) {
        if let Some(Watching { fds, .. }) = &mut self.before_sleep {
            fds.push(kernel::interest(fd, events));
        }
    }

    /// The wait may end through a completion, so somebody has to reap them.
    pub fn needs_completions(&mut self) {
        self.needs_completions = true;
    }
}

/// What a thread leaves behind while it sleeps. It is borrowed only inside the guard.
struct Sleeper {
    waker: Option<Arc<Waker>>,
    sources: Vec<Arc<Source>>,
    /// What the call needs for as long as it goes on.
    held: Option<Held>,
    is_enlisted: bool,
    spinner: Spinner,
}

thread_local! {
    static SLEEPER: RefCell<ManuallyDrop<Sleeper>> = const { RefCell::new(ManuallyDrop::new(Sleeper::NEW)) };
}

fn with_sleeper<T>(work: impl FnOnce(&mut Sleeper) -> T) -> T {
    SLEEPER.with_borrow_mut(|sleeper| work(sleeper))
}

static EXIT_HOOK: LazyLock<Option<ThreadExitHook>> = LazyLock::new(|| ThreadExitHook::new(on_thread_exit));

extern "C" fn on_thread_exit(_: *mut c_void) {
    guard::enter(|| with_sleeper(|sleeper| std::mem::replace(sleeper, Sleeper::NEW).get_up(&[])));
}

/// Takes a thread key while low ones are free. The C library calls `malloc` when a thread first uses a high one.
pub fn on_load() {
    LazyLock::force(&EXIT_HOOK);
}

impl Sleeper {
    const NEW: Self =
        Self { waker: None, sources: Vec::new(), held: None, is_enlisted: false, spinner: Spinner::NEW };

    fn waker(&mut self) -> Arc<Waker> {
        let new = || {
            EXIT_HOOK.iter().for_each(ThreadExitHook::enable_for_this_thread);
            Arc::default()
        };
        self.waker.get_or_insert_with(new).clone()
    }

    /// Withdraws from everything. `polled` is what the sleep saw, with the thread's own bell first.
    fn get_up(&mut self, polled: &[libc::pollfd]) {
        THREAD.with(|thread| thread.sleeping.store(false, Relaxed));
        let Some(waker) = &self.waker else { return };
        waker.reset();
        waker.end_poll(polled.first().is_some_and(|fd| fd.revents != 0));
        self.sources.drain(..).for_each(|source| source.unsubscribe(waker));
        if std::mem::take(&mut self.is_enlisted) {
            progress::resign(waker, polled);
        }
    }
}

/// A signal handler is about to run on a sleeping thread, and may not come back.
pub(super) fn step_aside() {
    guard::enter(|| {
        with_sleeper(|sleeper| sleeper.get_up(&[]));
        release_held();
    });
}

/// Drops what this thread's last wait held, which is over even if it never returned.
pub fn release_held() {
    drop(with_sleeper(|sleeper| sleeper.held.take()));
}

/// The handler came back. If it ran just before the sleep began, the sleep must not last.
pub(super) fn cut_sleep_short() {
    guard::enter(|| with_sleeper(|sleeper| sleeper.waker.iter().for_each(|waker| waker.ring())));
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

/// True if a signal handler ended the sleep.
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

enum Next<T> {
    Return(Option<T>),
    Retry,
    Sleep(Option<Duration>),
}

struct Waiting {
    /// `None` until the first try has failed.
    deadline: Option<Option<Instant>>,
    fds: PollSet,
    has_spun: bool,
    may_hold: bool,
    /// The kernel ended the sleep for a signal handler.
    was_interrupted: bool,
    /// The call has a signal mask of its own, and whether the signals that it lets in have had their chance.
    has_mask: bool,
    has_tried_mask: bool,
}

/// Tries `attempt` until it is done; `None` if its time ran out. `mask` applies once a try has failed.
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
    let mut waiting = Waiting {
        deadline: None,
        fds: PollSet::new(),
        has_spun: false,
        may_hold: false,
        was_interrupted: false,
        has_mask: mask.is_some(),
        has_tried_mask: false,
    };
    let mut added_to_mask = None;
    loop {
        let advance = || {
            let next = waiting.advance(&mut attempt);
            if waiting.may_hold && matches!(next, Ok(Next::Return(_)) | Err(_)) {
                release_held();
            }
            next
        };
        match guard::run(advance)? {
            Next::Return(value) => return Ok(value),
            Next::Retry => {}
            Next::Sleep(timeout) => {
                if added_to_mask.is_none() {
                    added_to_mask = mask.map(AddedToMask::new);
                }
                waiting.was_interrupted =
                    sleep(&mut waiting.fds, timeout, mask).inspect_err(|_| step_aside())?;
            }
        }
    }
}

/// Tries `attempt` until it has something, whatever signals come. ETIMEDOUT if its time runs out.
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
    fn advance<T>(&mut self, attempt: &mut impl FnMut(&mut Turn) -> Outcome<Step<T>>) -> Outcome<Next<T>> {
        let mut turn = Turn { has_slept: !self.fds.is_empty(), ..Turn::new(true) };
        if turn.has_slept {
            with_sleeper(|sleeper| sleeper.get_up(&self.fds));
            self.fds.clear();
        }
        // A program that lets signals in only here may look for their effect only after EINTR.
        if self.has_mask && self.was_interrupted {
            return Err(Errno::INTR.into());
        }
        let (timeout, restarts) = match attempt(&mut turn)? {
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
            if turn.needs_completions && !std::mem::replace(&mut self.has_spun, true) {
                let found = sleeper.spinner.spin(deadline, turn.probe.take(), |tries, probe| {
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
                });
                if let Some(next) = found {
                    return next;
                }
            }
            let next = self.prepare_sleep(sleeper, attempt, time_left);
            if !matches!(next, Ok(Next::Sleep(_))) {
                sleeper.get_up(&[]);
                self.fds.clear();
            }
            next
        })
    }

    fn check_signals(&mut self, restarts: bool) -> Outcome<()> {
        let handled = match THREAD.with(|thread| thread.handled.swap(0, Relaxed)) {
            0 if self.was_interrupted => signals::unwrapped(),
            0 => return Ok(()),
            handled => handled,
        };
        self.was_interrupted = false;
        if restarts && signals::all_restart(handled) { Ok(()) } else { Err(Errno::INTR.into()) }
    }

    fn prepare_sleep<T>(
        &mut self,
        sleeper: &mut Sleeper,
        attempt: &mut impl FnMut(&mut Turn) -> Outcome<Step<T>>,
        time_left: impl Fn() -> Option<Duration>,
    ) -> Outcome<Next<T>> {
        // A handler that we could not wrap may have jumped out of an earlier sleep.
        sleeper.get_up(&[]);
        let waker = sleeper.waker();
        self.may_hold = true;
        let bell = waker.begin_poll();
        self.fds.push(kernel::interest(bell.unwrap_or(-1), POLLIN));
        let mut turn = Turn {
            before_sleep: Some(Watching {
                waker: &waker,
                sources: &mut sleeper.sources,
                fds: &mut self.fds,
                held: &mut sleeper.held,
                has_bell: bell.is_some(),
            }),
            ..Turn::new(false)
        };
        if let Step::Done(value) = attempt(&mut turn)? {
            return Ok(Next::Return(Some(value)));
        }
        let naps = turn.naps || bell.is_none();
        if turn.needs_completions {
            sleeper.is_enlisted = true;
            progress::enlist(&waker, &mut self.fds);
        }
        progress::flush();
        if !waker.fall_asleep() {
            return Ok(Next::Retry);
        }
        THREAD.with(|thread| thread.sleeping.store(true, Relaxed));
        Ok(Next::Sleep(time_left().into_iter().chain(naps.then_some(NAP)).min()))
    }
}
