//! The state of one epoll set, and its dealings with the kernel's set. It does not look inside its items.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, MutexGuard, OnceLock};
use std::time::Instant;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_MOD, epoll_event};
use zerocopy::transmute;

use super::exposure::Exposure;
use super::mode::Mode;
use crate::fd::file::File;
use crate::fd::fork_owner::{self, ForkOwner, Use};
use crate::runtime::notify::{Events, READABLE};
use crate::sys::event_fd::EventFd;
use crate::sys::kernel;
use crate::sys::{Errno, Lock, Result, clock};

pub const EDGE: Events = libc::EPOLLET as Events;
pub const ONE_SHOT: Events = libc::EPOLLONESHOT as Events;
pub const EXCLUSIVE: Events = libc::EPOLLEXCLUSIVE as Events;

/// The top half of every token. No pointer, descriptor or counter of the program's looks like this.
const TOKEN_PREFIX: u64 = 0x9F72_736B_0000_0000;
const TOKEN_MASK: u64 = !0 << 32;
/// The token of the event that recalls a thread from the kernel.
pub const RECALL_TOKEN: u64 = TOKEN_PREFIX;
/// A thread that has not answered a recall for this long is taken to have jumped out of its wait.
const RECALL_MILLIS: u64 = 1000;
/// The mark that a program puts on a set which it got through `exec`, when it first uses that. `exec` has the rules.
pub const USED_AFTER_EXEC: i32 = 64;

#[inline]
pub fn is_token(data: u64) -> bool {
    data & TOKEN_MASK == TOKEN_PREFIX
}

/// Moves the program's own events to the front, and returns their number. Each token among them goes to `take`.
#[inline]
pub fn keep_programs_events(events: &mut [epoll_event], mut take: impl FnMut(u64)) -> usize {
    let mut count = 0;
    for index in 0..events.len() {
        let event = events[index];
        if is_token(event.u64) {
            take(event.u64);
        } else {
            events[count] = event;
            count += 1;
        }
    }
    count
}

pub struct Set<Item> {
    pub file: File,
    /// The key is the descriptor's number and the file's serial number, since the kernel too goes by both.
    pub items: Lock<BTreeMap<(RawFd, u64), Arc<Item>>>,
    pub by_token: Lock<BTreeMap<u64, Arc<Item>>>,
    /// The tokens of items that have nothing to report, and so need no wait in the library. Lock `by_token` first.
    silent_tokens: Lock<BTreeSet<u64>>,
    pub ready: Lock<VecDeque<Arc<Item>>>,
    /// The set has held a file that needs somebody to reap completions.
    pub needs_completions: AtomicBool,
    /// Waits take turns at putting the kernel's events first, so that a small array starves neither side.
    pub kernel_first: AtomicBool,
    /// The kernel may still have the first event of a new token. That is no edge, and must not be left for later.
    pub has_new_tokens: AtomicBool,
    /// This process got the set through a fork.
    pub is_inherited: AtomicBool,
    /// The set may have come through `exec`, so nothing says which other processes use it.
    pub has_unknown_users: AtomicBool,
    /// The set is inherited, and this process has not waited on it yet.
    pub is_unused_since_fork: AtomicBool,
    /// Which process may manage the sockets in the set. It exists from the first fork on.
    pub owner: OnceLock<ForkOwner>,
    /// The earliest time at which the kernel may be asked again which one-shot entries have fired.
    pub next_search: Lock<Option<Instant>>,
    /// It exists if the kernel must find the set readable whenever the library does.
    pub exposure: Option<Exposure>,
    mode: AtomicU64,
    /// It is held for the length of a move, and taken after an item's lock.
    mover: Lock<()>,
    /// An eventfd that is always readable. Arming it in the kernel's set wakes one thread there.
    pub recall_event: Lock<Option<EventFd>>,
    /// When a thread was last recalled, by [`clock::coarse_millis`].
    recalled_at: AtomicU64,
}

/// The move of an item. It ends when this is dropped.
pub struct Move<'a, Item> {
    set: &'a Set<Item>,
    _mover: MutexGuard<'a, ()>,
}

impl<Item> Drop for Move<'_, Item> {
    fn drop(&mut self) {
        self.set.change_mode(Mode::count_move);
    }
}

impl<Item> Set<Item> {
    /// Makes a set that the kernel's `poll` and `epoll` can watch.
    pub fn exposed() -> Self {
        let exposure = Exposure::default();
        exposure.set_watched(true);
        Self { exposure: Some(exposure), ..Self::new(false) }
    }

    pub fn new(may_wait_in_kernel: bool) -> Self {
        Self {
            file: File::new(Arc::default()),
            items: Lock::default(),
            by_token: Lock::default(),
            silent_tokens: Lock::default(),
            ready: Lock::default(),
            needs_completions: AtomicBool::new(false),
            kernel_first: AtomicBool::new(false),
            has_new_tokens: AtomicBool::new(false),
            is_inherited: AtomicBool::new(false),
            has_unknown_users: AtomicBool::new(false),
            is_unused_since_fork: AtomicBool::new(false),
            mode: AtomicU64::new(transmute!(Mode::new(may_wait_in_kernel))),
            owner: OnceLock::new(),
            exposure: None,
            next_search: Lock::default(),
            mover: Lock::default(),
            recall_event: Lock::default(),
            recalled_at: AtomicU64::new(0),
        }
    }

    #[inline]
    pub fn mode(&self) -> Mode {
        transmute!(self.mode.load(SeqCst))
    }

    /// Makes one transition atomically.
    #[inline]
    pub fn change_mode<T>(&self, transition: impl Fn(&mut Mode) -> T) -> T {
        loop {
            let before = self.mode();
            let mut after = before;
            let result = transition(&mut after);
            if after == before
                || self
                    .mode
                    .compare_exchange_weak(transmute!(before), transmute!(after), SeqCst, Relaxed)
                    .is_ok()
            {
                return result;
            }
        }
    }

    /// Records that this process manages a socket in the set. False if it must not, since another uses the set too.
    pub fn take_ownership(&self) -> bool {
        if self.has_unknown_users.load(Relaxed) {
            return false;
        }
        self.follow_exec();
        self.owner.get().is_none_or(|owner| {
            if owner.note_use() != Use::Mine || fork_owner::listen_for_contests().is_err() {
                return false;
            }
            owner.link();
            !owner.is_contested()
        })
    }

    /// Contests the set on behalf of a program that uses it after an `exec`, and so cannot reach its record.
    pub fn follow_exec(&self) {
        if let Some(owner) = self.owner.get().filter(|owner| owner.has_seen_exec() && !owner.is_contested())
            && self.file.with_fd(kernel::io_signal) == Some(Ok(USED_AFTER_EXEC))
        {
            owner.contest();
        }
    }

    /// Whether this process owns the set, and another wants its sockets back in the kernel.
    pub fn is_contested_here(&self) -> bool {
        self.owner.get().is_some_and(|owner| owner.is_contested() && owner.is_mine())
    }

    pub fn begin_move(&self) -> Move<'_, Item> {
        let mover = self.mover.lock();
        self.change_mode(Mode::count_move);
        Move { set: self, _mover: mover }
    }

    /// Waits for the end of a move that is under way.
    pub fn await_move(&self) {
        drop(self.mover.lock());
    }

    pub fn add_token(&self, item: &Arc<Item>) -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let mut tokens = self.by_token.lock();
        let mut token = RECALL_TOKEN;
        while token == RECALL_TOKEN || tokens.contains_key(&token) {
            token = TOKEN_PREFIX | NEXT.fetch_add(1, Relaxed) & !TOKEN_MASK;
        }
        tokens.insert(token, item.clone());
        self.change_mode(|mode| mode.set_has_tokens(true));
        token
    }

    pub fn remove_token(&self, token: u64) {
        let mut tokens = self.by_token.lock();
        let mut silent = self.silent_tokens.lock();
        tokens.remove(&token);
        silent.remove(&token);
        self.change_mode(|mode| mode.set_has_tokens(tokens.len() > silent.len()));
    }

    /// The token's item will report nothing before the token is removed.
    pub fn silence_token(&self, token: u64) {
        let (tokens, mut silent) = (self.by_token.lock(), self.silent_tokens.lock());
        silent.insert(token);
        self.change_mode(|mode| mode.set_has_tokens(tokens.len() > silent.len()));
    }

    /// Wakes one of the threads that wait in the kernel.
    pub fn recall(&self) {
        self.recalled_at.store(clock::coarse_millis(), Relaxed);
        self.arm_recall();
    }

    /// Repeats a recall that a wait in the library has taken from the thread that it was meant for.
    pub fn repeat_recall(&self) {
        if self.mode().needs_recall()
            && clock::coarse_millis() < self.recalled_at.load(Relaxed) + RECALL_MILLIS
        {
            self.arm_recall();
        }
    }

    /// Makes an exposed set readable for the kernel, if it is not yet.
    #[inline]
    pub fn raise(&self) {
        if self.exposure.as_ref().is_some_and(Exposure::must_raise) {
            self.arm_recall();
        }
    }

    /// Undoes [`Self::raise`], and says whether there was anything to undo.
    pub fn lower(&self) -> bool {
        let event = self.recall_event.lock();
        let was_raised = self.exposure.as_ref().is_some_and(Exposure::lower);
        if let (Some(event), true) = (&*event, was_raised) {
            let _ = self.kernel_ctl(EPOLL_CTL_MOD, event.0.as_raw_fd(), ONE_SHOT, RECALL_TOKEN);
        }
        was_raised
    }

    fn arm_recall(&self) {
        let mut event = self.recall_event.lock();
        let operation = if event.is_some() { EPOLL_CTL_MOD } else { EPOLL_CTL_ADD };
        if event.is_none() {
            *event = EventFd::new().ok().inspect(EventFd::signal);
        }
        if let Some(event) = &*event {
            let _ = self.kernel_ctl(operation, event.0.as_raw_fd(), READABLE | ONE_SHOT, RECALL_TOKEN);
        }
    }

    /// Calls `epoll_ctl` on the kernel's set.
    pub fn kernel_ctl(&self, operation: i32, fd: RawFd, events: Events, data: u64) -> Result<()> {
        self.file.with_fd(|set| kernel::epoll_ctl(set, operation, fd, events, data)).ok_or(Errno::BADF)?
    }
}
