//! Decides who reaps the transports' completions, and runs the thread that does so when nobody else will.
//!
//! The program's threads reap completions in their own calls. Each back end also has *wake-up descriptors*, such
//! as a completion channel or a lane's wake-up socket. Of the threads that sleep in a wait, one, the *leader*, polls
//! those too, so a message wakes the program directly. The progress thread runs connection management and timers. It
//! polls the wake-up descriptors only when the program has stopped calling.

use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use libc::{POLLIN, pollfd};
use smallvec::SmallVec;

use super::notify::{STATE_CHANGED, Source, Waker};
use super::{guard, signals};
use crate::sys::event_fd::EventFd;
use crate::sys::kernel;
use crate::sys::process::{self, PerProcess, ThreadExitHook};
use crate::sys::thread::{self, Thread};
use crate::sys::{Lock, Result, real};

/// How often the progress thread checks that a busy program is still calling in.
const TICK: Duration = Duration::from_millis(20);
/// The shortest interval at which it sends writes that are being held back to merge with later ones.
const FASTEST_FLUSH: Duration = Duration::from_micros(100);
/// It keeps that pace until this many flushes in a row have had nothing to do.
const IDLE_FLUSHES: u32 = 4;

/// How long the progress thread is given to finish with connections that have just ended.
const WINDING_DOWN: Duration = Duration::from_secs(1);

/// How often the progress thread checks whether it is the last one, once the main thread has ended.
const LAST_THREAD_CHECK: Duration = Duration::from_millis(200);

pub type PollSet = SmallVec<[pollfd; 8]>;

/// What this module needs from a transport. All of it is called inside the guard, with no lock held.
pub trait Backend: Sync {
    /// Reaps what has completed, unless another thread is doing so.
    fn drive(&self);
    /// Sends the writes that are being held.
    fn flush(&self) {}
    /// Has the next completion signal a wake-up descriptor, reaps the earlier ones, and lists those descriptors.
    fn arm(&self, wake_fds: &mut PollSet);
    /// Notes which wake-up descriptors are readable. The next `arm` drains them, when the thread has time to spare.
    fn acknowledge(&self, _polled: &[pollfd]) {}
    /// The thread that had called `arm` is awake, and nobody polls the wake-up descriptors just now.
    fn disarm(&self) {}
    fn has_connections(&self) -> bool;
    /// Ends what it keeps only for connections that have yet to come.
    fn end_lingering(&self) {}
    /// Whether it could do without the progress thread until it next calls [`start`].
    fn is_idle(&self) -> bool;
    /// Does the progress thread's own work. It lists what to watch, and returns the latest time to be called again.
    fn service(&self, polled: &[pollfd], watch: &mut PollSet) -> Option<Instant>;
    /// Replaces what the kernel no longer lets this process use.
    fn credentials_changed(&self) {}
    /// Closes the descriptors that it can open again later. It is idle, and the progress thread has ended.
    fn close_idle_descriptors(&self) {}
}

/// Back ends are called in this order, so that lanes act on what the others have just found.
#[derive(Clone, Copy)]
pub enum Place {
    Resolve,
    Rdma,
    RdmaGroups,
    Shm,
    Lanes,
}

#[derive(Default)]
struct Sleepers {
    leader: Option<Arc<Waker>>,
    followers: Vec<Arc<Waker>>,
    /// The progress thread has no timer running, so it must be told when the leader leaves.
    is_thread_idle: bool,
}

#[derive(Default)]
struct Progress {
    backends: [OnceLock<&'static dyn Backend>; 5],
    wake_fd: Lock<Option<EventFd>>,
    thread: Lock<Option<Thread>>,
    stopping: AtomicBool,
    /// While this is set, the thread does no work.
    is_parked: AtomicBool,
    sleepers: Lock<Sleepers>,
    /// The event loops that poll the wake-up descriptors for themselves.
    lookouts: Source,
    /// The program has reaped completions since the last tick.
    attended: AtomicBool,
    /// The flush interval in nanoseconds that a held write asked for since the last flush, or 0.
    flush_wanted: AtomicU64,
    /// The progress thread is waking at short intervals to flush held writes.
    is_flushing: AtomicBool,
}

static HAS_MAIN_LEFT: AtomicBool = AtomicBool::new(false);
/// How many event loops may be sleeping in the kernel, where they poll no wake-up descriptor. A child inherits them.
static FOREIGN_LOOPS: AtomicUsize = AtomicUsize::new(0);
static PROGRESS: PerProcess<Progress> = PerProcess::new();

impl Progress {
    #[inline]
    fn backends(&self) -> impl Iterator<Item = &'static dyn Backend> {
        self.backends.iter().filter_map(|backend| backend.get().copied())
    }

    #[inline]
    fn attend(&self) {
        if !self.attended.load(Relaxed) {
            self.attended.store(true, Relaxed);
        }
    }

    fn spawn(&'static self) -> Result<()> {
        let mut thread = self.thread.lock();
        if thread.is_some() || self.stopping.load(SeqCst) {
            return Ok(());
        }
        if self.wake_fd.lock().is_none() {
            *self.wake_fd.lock() = Some(EventFd::new()?);
        }
        *thread = Some(Thread::spawn(|| Worker::new(PROGRESS.get()).run())?);
        Ok(())
    }

    fn is_idle(&self) -> bool {
        self.backends().all(Backend::is_idle)
    }

    /// Ends the thread, if `should` agrees. The thread cannot be started again until [`Self::resume`].
    fn pause(&self, should: impl FnOnce() -> bool) -> bool {
        let take = || {
            if !should() {
                return Ok(None);
            }
            Ok(self.thread.lock().take().inspect(|_| self.stopping.store(true, SeqCst)))
        };
        let Ok(Some(thread)) = guard::run(take) else { return false };
        kick();
        let id = thread.join();
        while guard::run(|| Ok(process::has_thread(id))) == Ok(true) {
            process::nap(Duration::from_micros(20));
        }
        true
    }

    fn resume(&'static self) {
        self.stopping.store(false, SeqCst);
        if !self.is_idle() {
            let _ = self.spawn();
        }
    }
}

/// Starts the progress thread, unless it runs already or will once credentials have changed.
pub fn start(place: Place, backend: &'static dyn Backend) -> Result<()> {
    let progress = PROGRESS.get();
    progress.backends[place as usize].get_or_init(|| backend);
    progress.spawn()
}

/// Starts the progress thread before anything needs it.
pub fn start_early() -> Result<()> {
    PROGRESS.get().spawn()
}

/// Whether a back end needs the progress thread, and that could not be started again.
pub fn is_missing() -> bool {
    PROGRESS.existing().is_some_and(|progress| !progress.is_idle() && progress.spawn().is_err())
}

/// Runs `change`, which alters credentials, without the progress thread. The kernel ties RDMA descriptors
/// to one set of credentials, and the C library would give each thread a set of its own.
pub fn across_credentials<T>(change: impl FnOnce() -> T) -> T {
    let Some(progress) = PROGRESS.existing() else { return change() };
    let was_paused = progress.pause(|| true);
    let result = change();
    guard::enter(|| {
        progress.backends().for_each(Backend::credentials_changed);
        if was_paused {
            progress.resume();
        }
    });
    result
}

/// Makes the C library's `fork`.
///
/// In a process that has ever had a second thread, the C library's `fork` takes `malloc`'s locks, and so hangs in a
/// handler that has interrupted `malloc`. Where ours is the only second thread, the C library is told to overlook it.
#[allow(unsafe_code)]
pub fn forking<T>(fork: impl FnOnce() -> T) -> T {
    let Some(progress) = PROGRESS.existing() else { return fork() };
    let is_only_other = || {
        let threads = 1 + usize::from(progress.thread.lock().is_some());
        Ok(!process::is_confined()
            && signals::may_be_in_handler()
            && process::thread_count() == Some(threads))
    };
    if guard::run(is_only_other) != Ok(true) {
        return fork();
    }
    // Closing the guard waits for the thread's current turn to end.
    guard::close(|| progress.is_parked.store(true, SeqCst));
    guard::reopen(false, || {});
    // SAFETY: the only other thread now does nothing but sleep.
    let result = unsafe { thread::as_only_thread(fork) };
    progress.is_parked.store(false, SeqCst);
    result
}

/// Ends the progress thread if it has nothing to do. Some calls are refused to a process with threads.
pub fn stop_if_idle() {
    let start = Instant::now();
    let is_done = || {
        end_lingering();
        Ok(is_idle())
    };
    while guard::run(is_done) == Ok(false) && start.elapsed() < WINDING_DOWN {
        kick();
        process::nap(Duration::from_micros(200));
    }
    if let Some(progress) = PROGRESS.existing()
        && progress.pause(|| progress.is_idle())
    {
        guard::enter(|| progress.resume());
    }
}

/// Ends what the back ends keep only for connections that have yet to come.
pub fn end_lingering() {
    if let Some(progress) = PROGRESS.existing() {
        progress.backends().for_each(Backend::end_lingering);
    }
}

/// Whether the process has a queue pair.
#[inline]
pub(super) fn has_rdma() -> bool {
    let backend = PROGRESS.existing().and_then(|progress| progress.backends[Place::Rdma as usize].get());
    backend.is_some_and(|backend| backend.has_connections())
}

/// Whether no back end needs the progress thread.
pub fn is_idle() -> bool {
    PROGRESS.existing().is_none_or(Progress::is_idle)
}

/// Closes the descriptors that are of no use while the progress thread does not run.
pub fn close_idle_descriptors() {
    let Some(progress) = PROGRESS.existing().filter(|progress| progress.is_idle()) else { return };
    let thread = progress.thread.lock();
    if thread.is_none() && !progress.stopping.load(SeqCst) {
        progress.wake_fd.lock().take();
        drop(thread);
        progress.backends().for_each(Backend::close_idle_descriptors);
    }
}

/// Arranges to hear if the main thread, which calls this, ends through `pthread_exit`. The process then ends with its
/// last thread, and the progress thread must not keep it alive.
pub fn follow_main_thread() {
    extern "C" fn on_exit(_: *mut std::ffi::c_void) {
        HAS_MAIN_LEFT.store(true, SeqCst);
        kick();
    }
    if process::thread_id() == process::pid()
        && let Some(hook) = ThreadExitHook::new(on_exit)
    {
        hook.enable_for_this_thread();
    }
}

/// Makes the progress thread look again.
pub fn kick() {
    if let Some(progress) = PROGRESS.existing() {
        guard::uninterrupted(|| progress.wake_fd.lock().as_ref().map(EventFd::signal));
    }
}

/// Makes sure that the progress thread looks again within a tick.
pub fn nudge() {
    if PROGRESS
        .existing()
        .is_some_and(|progress| std::mem::take(&mut progress.sleepers.lock().is_thread_idle))
    {
        kick();
    }
}

/// Reaps completions on the program's thread.
#[inline]
pub fn drive() {
    if let Some(progress) = PROGRESS.existing() {
        progress.attend();
        progress.backends().for_each(Backend::drive);
    }
}

/// Notes that the program has reaped one back end's completions by itself.
#[inline]
pub fn attend() {
    if let Some(progress) = PROGRESS.existing() {
        progress.attend();
    }
}

/// Sends the writes that are being held.
#[inline]
pub fn flush() {
    if let Some(progress) = PROGRESS.existing() {
        progress.backends().for_each(Backend::flush);
    }
}

/// Makes sure that a write that is being held leaves within about `delay`, whatever the program does.
pub fn flush_within(delay: Duration) {
    let progress = PROGRESS.get();
    progress.flush_wanted.store(delay.max(FASTEST_FLUSH).as_nanos() as u64, SeqCst);
    if !progress.is_flushing.load(SeqCst) && !progress.is_flushing.swap(true, SeqCst) {
        kick();
    }
}

/// Has whoever polls the wake-up descriptors list them again, because the list has changed.
pub fn wake_fds_changed() {
    if let Some(leader) = &PROGRESS.get().sleepers.lock().leader {
        leader.wake();
    }
    lookouts().notify(STATE_CHANGED);
    kick();
}

/// Announces each change in the list of wake-up descriptors. While it has watchers, those descriptors stay armed.
pub(super) fn lookouts() -> &'static Source {
    &PROGRESS.get().lookouts
}

/// Drains the wake-up descriptors that were `polled` readable, arms all of them, and lists them.
#[cfg(feature = "tokio")]
pub(super) fn arm_for_lookout(polled: &[pollfd]) -> PollSet {
    let (progress, mut wake_fds) = (PROGRESS.get(), PollSet::new());
    progress.attend();
    progress.backends().for_each(|backend| backend.acknowledge(polled));
    progress.backends().for_each(|backend| backend.arm(&mut wake_fds));
    wake_fds
}

/// Counts an event loop in or out. While there is one, the progress thread polls the wake-up descriptors whenever no
/// leader does.
pub fn count_foreign_loop(is_new: bool) {
    if !is_new {
        FOREIGN_LOOPS.fetch_sub(1, SeqCst);
    } else if FOREIGN_LOOPS.fetch_add(1, SeqCst) == 0 {
        kick();
    }
}

/// Notes that a thread is about to sleep until a completion. The first becomes the leader, and gets the wake-up
/// descriptors to poll.
pub(super) fn add_sleeper(waker: &Arc<Waker>, wake_fds: &mut PollSet) {
    let Some(progress) = PROGRESS.existing() else { return };
    {
        let mut sleepers = progress.sleepers.lock();
        if sleepers.leader.is_some() {
            sleepers.followers.push(waker.clone());
            return;
        }
        sleepers.leader = Some(waker.clone());
    }
    progress.backends().for_each(|backend| backend.arm(wake_fds));
}

/// Undoes [`add_sleeper`].
pub(super) fn remove_sleeper(waker: &Arc<Waker>, polled: &[pollfd]) {
    let Some(progress) = PROGRESS.existing() else { return };
    progress.backends().for_each(|backend| backend.acknowledge(polled));
    // This is done while the thread is still the leader, so that it cannot undo the next leader's `arm`.
    if progress.sleepers.lock().leader.as_ref().is_some_and(|leader| Arc::ptr_eq(leader, waker))
        && !progress.lookouts.is_watched()
    {
        progress.backends().for_each(Backend::disarm);
    }
    let mut sleepers = progress.sleepers.lock();
    sleepers.followers.retain(|follower| !Arc::ptr_eq(follower, waker));
    sleepers.leader.take_if(|leader| Arc::ptr_eq(leader, waker));
    if sleepers.leader.is_some() {
        return;
    }
    progress.attended.store(true, Relaxed);
    if let Some(successor) = sleepers.followers.last() {
        successor.wake();
    }
    if std::mem::take(&mut sleepers.is_thread_idle) {
        kick();
    }
}

struct Worker {
    progress: &'static Progress,
    fds: PollSet,
    flush_interval: Duration,
    idle_flushes: u32,
}

impl Worker {
    fn new(progress: &'static Progress) -> Self {
        Self { progress, fds: PollSet::new(), flush_interval: TICK, idle_flushes: 0 }
    }

    fn run(mut self) {
        thread::set_name(c"rsock");
        while !self.progress.stopping.load(SeqCst) {
            let mut timeout = guard::run(|| Ok(self.turn())).unwrap_or(Some(TICK));
            if HAS_MAIN_LEFT.load(SeqCst) {
                if guard::run(|| Ok(process::is_last_thread())) == Ok(true) {
                    break;
                }
                timeout = timeout.into_iter().chain([LAST_THREAD_CHECK]).min();
            }
            if !self.progress.stopping.load(SeqCst) && real::ppoll(&mut self.fds, timeout, None).is_err() {
                process::nap(TICK);
            }
        }
    }

    /// Does what is due, and returns how long to sleep on `self.fds`.
    fn turn(&mut self) -> Option<Duration> {
        let polled = std::mem::take(&mut self.fds);
        if self.progress.is_parked.load(SeqCst) {
            return Some(Duration::from_millis(1));
        }
        if let Some(wake_fd) = &*self.progress.wake_fd.lock() {
            if polled.first().is_some_and(|fd| fd.revents != 0) {
                wake_fd.drain();
            }
            self.fds.push(kernel::interest(wake_fd.0.as_raw_fd(), POLLIN));
        }
        self.progress.backends().for_each(|backend| backend.acknowledge(&polled));
        let deadline =
            self.progress.backends().filter_map(|backend| backend.service(&polled, &mut self.fds)).min();
        let waits = [self.flush_held(), self.watch_completions()];
        waits
            .into_iter()
            .flatten()
            .chain(deadline.map(|at| at.saturating_duration_since(Instant::now())))
            .min()
    }

    /// Sends held writes, and returns how soon to do so again.
    fn flush_held(&mut self) -> Option<Duration> {
        if !self.progress.is_flushing.load(SeqCst) {
            return None;
        }
        match self.progress.flush_wanted.swap(0, SeqCst) {
            0 => self.idle_flushes += 1,
            nanos => {
                self.flush_interval = Duration::from_nanos(nanos);
                self.idle_flushes = 0;
            }
        }
        let goes_on = self.idle_flushes < IDLE_FLUSHES;
        if !goes_on {
            self.progress.is_flushing.store(false, SeqCst);
        }
        flush();
        goes_on.then_some(self.flush_interval)
    }

    /// Takes over the wake-up descriptors if the program has stopped calling. Returns how soon to check again.
    fn watch_completions(&mut self) -> Option<Duration> {
        if !self.progress.backends().any(Backend::has_connections) {
            self.progress.sleepers.lock().is_thread_idle = true;
            return None;
        }
        let (is_attended, has_leader) = {
            let mut sleepers = self.progress.sleepers.lock();
            sleepers.is_thread_idle =
                !self.progress.attended.swap(false, Relaxed) || FOREIGN_LOOPS.load(SeqCst) > 0;
            (!sleepers.is_thread_idle, sleepers.leader.is_some())
        };
        if !is_attended && !has_leader {
            self.progress.backends().for_each(|backend| backend.arm(&mut self.fds));
        }
        is_attended.then_some(TICK)
    }
}
