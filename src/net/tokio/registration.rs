//! One socket's readiness in a runtime. tokio watches the kernel's socket, and the library tells of everything else.

use std::io::{self, ErrorKind};
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker, ready};

use smallvec::SmallVec;
use tokio::io::unix::AsyncFd;
use tokio::io::{Interest, Ready};
use tokio::task::coop;

use super::reactor::Reactor;
use crate::fd::Backing;
use crate::fd::subscription::Subscription;
pub use crate::lane::Way;
use crate::runtime::notify::{ERROR, Events, HUNG_UP, READ_ENDED, READABLE, WRITABLE, Watcher};
use crate::sys::Lock;

/// Past this many, the wakers that cancelled waits have left behind are cleared out by waking them all.
const MOST_WAKERS: usize = 1024;

fn events_of(way: Way) -> Events {
    ERROR | HUNG_UP | if way == Way::In { READABLE | READ_ENDED } else { WRITABLE }
}

/// The tasks that wait for one direction. tokio wakes them through this, since it keeps only one waker itself.
struct Direction {
    wakers: Lock<SmallVec<[Waker; 1]>>,
    /// How often something has happened that may let a call succeed.
    news: AtomicU64,
    /// What that count was when the last call began that found that it would have to wait.
    exhausted_at: AtomicU64,
    /// The direction counts in [`Reactor::runnable`].
    is_runnable: AtomicBool,
    reactor: Arc<Reactor>,
}

impl Direction {
    fn new(reactor: Arc<Reactor>) -> Arc<Self> {
        Arc::new(Self {
            wakers: Lock::default(),
            news: 1.into(),
            exhausted_at: 0.into(),
            is_runnable: false.into(),
            reactor,
        })
    }

    fn add(&self, waker: &Waker) {
        let mut wakers = self.wakers.lock();
        let stale = if wakers.len() >= MOST_WAKERS { std::mem::take(&mut *wakers) } else { SmallVec::new() };
        if !wakers.iter().any(|other| other.will_wake(waker)) {
            wakers.push(waker.clone());
        }
        drop(wakers);
        stale.into_iter().for_each(Waker::wake);
    }

    fn note_poll(&self) {
        if self.is_runnable.load(Relaxed) && self.is_runnable.swap(false, SeqCst) {
            self.reactor.runnable.fetch_sub(1, SeqCst);
        }
    }
}

impl Wake for Direction {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let wakers = std::mem::take(&mut *self.wakers.lock());
        if !wakers.is_empty() && !self.is_runnable.swap(true, SeqCst) {
            self.reactor.runnable.fetch_add(1, SeqCst);
        }
        wakers.into_iter().for_each(Waker::wake);
    }
}

impl Drop for Direction {
    fn drop(&mut self) {
        self.note_poll();
    }
}

struct Directions([Arc<Direction>; 2]);

impl Watcher for Directions {
    fn notify(self: Arc<Self>, events: Events) {
        for way in [Way::In, Way::Out].into_iter().filter(|way| events & events_of(*way) != 0) {
            self.0[way as usize].news.fetch_add(1, SeqCst);
            self.0[way as usize].wake_by_ref();
        }
    }
}

/// It must be dropped before its socket.
pub struct Registration {
    fd: RawFd,
    /// It is made late, because an unconnected socket looks hung up, and tokio would never forget that.
    kernel: OnceLock<AsyncFd<RawFd>>,
    library: Subscription<Directions>,
    /// The directions as wakers.
    wakers: [Waker; 2],
    reactor: Arc<Reactor>,
}

impl Registration {
    pub fn new(fd: RawFd) -> Self {
        let reactor = Reactor::current();
        let directions = [(); 2].map(|()| Direction::new(reactor.clone()));
        let wakers = directions.clone().map(Waker::from);
        let library = Subscription::new(fd, Arc::new(Directions(directions)));
        Self { fd, kernel: OnceLock::new(), library, wakers, reactor }
    }

    fn direction(&self, way: Way) -> &Direction {
        &self.library.watcher.0[way as usize]
    }

    fn kernel(&self) -> io::Result<&AsyncFd<RawFd>> {
        static REGISTERING: Lock<()> = Lock::new(());
        if let Some(kernel) = self.kernel.get() {
            return Ok(kernel);
        }
        let _registering = REGISTERING.lock();
        let new = || self.reactor.watch(self.fd, Interest::READABLE | Interest::WRITABLE);
        self.kernel.get().map_or_else(|| new().map(|new| self.kernel.get_or_init(|| new)), Ok)
    }

    /// Takes what the kernel has reported since the last call, and has its next report wake the direction.
    fn take_kernel_events(&self, way: Way) -> io::Result<Ready> {
        let (kernel, mut all) = (self.kernel()?, Ready::EMPTY);
        let context = &mut Context::from_waker(&self.wakers[way as usize]);
        // An end stays reported for good, and nothing can follow it.
        while !all.is_read_closed() && !all.is_write_closed() {
            let polled = if way == Way::In {
                kernel.poll_read_ready(context)
            } else {
                kernel.poll_write_ready(context)
            };
            let Poll::Ready(edge) = polled else { break };
            let mut edge = edge?;
            all |= edge.ready();
            edge.clear_ready();
        }
        Ok(all)
    }

    /// Returns what holds for this direction, which may prove false. If nothing does, the direction is woken by a change.
    fn look(&self, way: Way, may_spin: bool) -> io::Result<Ready> {
        let (direction, backing) = (self.direction(way), self.library.backing());
        let plain = if way == Way::In { Ready::READABLE } else { Ready::WRITABLE };
        let from_kernel =
            if backing == Backing::Library { Ready::EMPTY } else { self.take_kernel_events(way)? };
        if !from_kernel.is_empty() {
            direction.news.fetch_add(1, SeqCst);
        }
        // A read that finds a lane empty would cost a system call, but a write nearly always finds room.
        if backing == Backing::Kernel || (way == Way::Out && from_kernel.is_empty()) {
            if direction.news.load(SeqCst) > direction.exhausted_at.load(SeqCst) {
                return Ok(plain | from_kernel);
            } else if backing == Backing::Kernel {
                return Ok(Ready::EMPTY);
            }
        }
        self.reactor.start();
        let is_idle = || may_spin && self.reactor.runnable.load(Relaxed) == 0;
        let events = self.library.events(events_of(way), !from_kernel.is_empty(), is_idle);
        if way == Way::Out && events != 0 {
            direction.news.fetch_add(1, SeqCst);
        }
        Ok(match events {
            0 => Ready::EMPTY,
            events if way == Way::In && events & READ_ENDED != 0 => plain | Ready::READ_CLOSED,
            events if way == Way::Out && events & HUNG_UP != 0 => plain | Ready::WRITE_CLOSED,
            _ => plain,
        })
    }

    /// Waits for any of the directions.
    pub fn poll_ready(&self, context: &mut Context<'_>, ways: &[Way]) -> Poll<io::Result<Ready>> {
        ways.iter().for_each(|way| self.direction(*way).note_poll());
        let budget = ready!(coop::poll_proceed(context));
        let look = |may_spin| {
            ways.iter().try_fold(Ready::EMPTY, |all, way| self.look(*way, may_spin).map(|ready| all | ready))
        };
        let mut ready = look(ways.len() == 1)?;
        if ready.is_empty() {
            // The task is not listed during the first look, or what that reaps would wake it for nothing.
            ways.iter().for_each(|way| self.direction(*way).add(context.waker()));
            ready = look(false)?;
        }
        if ready.is_empty() {
            return Poll::Pending;
        }
        budget.made_progress();
        Poll::Ready(Ok(ready))
    }

    /// Makes a call that does not wait. `is_short` says whether its result shows that the next would have to.
    pub fn try_io<T>(
        &self,
        way: Way,
        call: impl FnOnce() -> io::Result<T>,
        is_short: impl FnOnce(&T) -> bool,
    ) -> io::Result<T> {
        let direction = self.direction(way);
        let (news, result) = (direction.news.load(SeqCst), call());
        if result.as_ref().map_or_else(|error| error.kind() == ErrorKind::WouldBlock, is_short) {
            direction.exhausted_at.fetch_max(news, SeqCst);
        }
        result
    }

    /// Repeats a call whenever the direction is ready, until that gives something other than `WouldBlock`.
    pub fn poll_io<T>(
        &self,
        context: &mut Context<'_>,
        way: Way,
        mut call: impl FnMut() -> io::Result<T>,
        is_short: impl Fn(&T) -> bool,
    ) -> Poll<io::Result<T>> {
        loop {
            ready!(self.poll_ready(context, &[way]))?;
            match self.try_io(way, &mut call, &is_short) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return Poll::Ready(result),
            }
        }
    }

    pub async fn io<T>(&self, way: Way, mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        std::future::poll_fn(|context| self.poll_io(context, way, &mut call, |_| false)).await
    }
}

/// The directions that an interest names. An error counts for reading.
pub fn ways_of(interest: Interest) -> &'static [Way] {
    match (interest.is_readable(), interest.is_writable()) {
        (true, true) => &[Way::In, Way::Out],
        (false, true) => &[Way::Out],
        (_, false) => &[Way::In],
    }
}
