//! epoll over any mix of our descriptors and the kernel's, in time proportional to what is ready.
//!
//! The program's epoll descriptor is a real one, and the kernel's descriptors live in it as usual. Ours
//! have an [`Item`], which puts itself on the set's ready list when notified. One that is ready through
//! either, like a socket with a lane, is in the kernel's set under a token that leads to its item.
//!
//! While a set holds nothing but the kernel's descriptors and watched sockets, the kernel does the waiting.

mod item;
mod kernel_call;
mod moves;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, POLLIN, epoll_event, sigset_t};
use rustix::event::epoll::{self, CreateFlags};

pub(super) use item::Item;
use item::ItemState;
pub use kernel_call::{KernelCall, after_fork_in_child, close_idle_descriptors};
use moves::Moves;

use super::anchored::{self, Anchor};
use super::handle::Handle;
use super::table::{self, Backing, Entry, File, Kind};
use crate::fd::readiness::Reported;
use crate::runtime::notify::{ANY, Events, READABLE, Watcher};
use crate::runtime::wait::{self, Step};
use crate::runtime::{Outcome, Stop, guard, progress};
use crate::status::Reason;
use crate::sys::kernel::{self, Bell};
use crate::sys::{Errno, Lock, Result, heap, process};

const EDGE: Events = libc::EPOLLET as Events;
const ONE_SHOT: Events = libc::EPOLLONESHOT as Events;
const EXCLUSIVE: Events = libc::EPOLLEXCLUSIVE as Events;
/// The top bits of a token. No pointer, descriptor or counter of the program's looks like this.
const TOKEN: u64 = 0x9F72_736B_0000_0000;
const TOKEN_MASK: u64 = !0 << 32;

pub(super) struct Epoll {
    pub file: File,
    /// By descriptor number and file, as the kernel tells them apart.
    items: Lock<BTreeMap<(RawFd, u64), Arc<Item>>>,
    by_token: Lock<BTreeMap<u64, Arc<Item>>>,
    ready: Lock<VecDeque<Arc<Item>>>,
    /// It has held a connection, or another set.
    needs_completions: AtomicBool,
    /// Whose events come first alternates, so that a small array starves neither.
    kernel_first: AtomicBool,
    /// The kernel alone cannot tell when it is ready: always, or while it has tokens.
    is_always_managed: AtomicBool,
    has_tokens: AtomicBool,
    /// The kernel may still have a new token's first event, which is no edge of its own.
    has_new_tokens: AtomicBool,
    moves: Moves,
    /// Threads that wait in the kernel, and the bell that calls them out.
    visitors: AtomicU32,
    recall: Lock<Option<Bell>>,
    /// A forked child has not used it yet.
    is_inherited: AtomicBool,
    /// This process got it through a fork.
    is_parents: AtomicBool,
}

impl Epoll {
    fn new_entry() -> Entry {
        Entry::Epoll(Arc::new(Self {
            file: File::new(Arc::default()),
            items: Lock::default(),
            by_token: Lock::default(),
            ready: Lock::default(),
            needs_completions: AtomicBool::new(false),
            kernel_first: AtomicBool::new(false),
            is_always_managed: AtomicBool::new(!anchored::is_enabled()),
            has_tokens: AtomicBool::new(false),
            has_new_tokens: AtomicBool::new(false),
            moves: Moves::default(),
            visitors: AtomicU32::new(0),
            recall: Lock::default(),
            is_inherited: AtomicBool::new(false),
            is_parents: AtomicBool::new(false),
        }))
    }

    /// `TOKEN` itself is the recall bell's.
    fn add_token(&self, item: &Arc<Item>) -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let mut tokens = self.by_token.lock();
        let mut fresh = std::iter::repeat_with(|| TOKEN | NEXT.fetch_add(1, Relaxed) & !TOKEN_MASK);
        let token = fresh.find(|token| *token != TOKEN && !tokens.contains_key(token)).unwrap_or(TOKEN);
        tokens.insert(token, item.clone());
        self.has_tokens.store(true, SeqCst);
        token
    }

    fn remove_token(&self, token: u64) {
        let mut tokens = self.by_token.lock();
        tokens.remove(&token);
        self.has_tokens.store(!tokens.is_empty(), SeqCst);
    }

    fn is_managed(&self) -> bool {
        self.has_tokens.load(SeqCst) || self.is_always_managed.load(SeqCst)
    }

    /// Wakes one of the threads that wait in the kernel. It passes the call on.
    fn recall_visitors(&self) {
        if self.visitors.load(SeqCst) == 0 {
            return;
        }
        let mut recall = self.recall.lock();
        let operation = if recall.is_some() { EPOLL_CTL_MOD } else { EPOLL_CTL_ADD };
        *recall = recall.take().or_else(|| Bell::new().ok().inspect(Bell::ring));
        if let Some(bell) = &*recall {
            let _ = self.tell_kernel(operation, bell.0.as_raw_fd(), READABLE | ONE_SHOT, TOKEN);
        }
    }

    pub fn anchors(&self) -> Vec<(RawFd, Arc<Anchor>)> {
        let anchor = |item: &Arc<Item>| match &item.target {
            Entry::Anchor(anchor) if !item.state.lock().is_parked => Some((item.fd, anchor.clone())),
            _ => None,
        };
        self.items.lock().values().filter_map(anchor).collect()
    }

    fn tell_kernel(&self, operation: i32, fd: RawFd, events: Events, data: u64) -> Result<()> {
        kernel::epoll_ctl(*self.file.fds.lock().first().ok_or(Errno::BADF)?, operation, fd, events, data)
    }

    fn control(
        self: &Arc<Self>,
        operation: i32,
        fd: RawFd,
        target: Entry,
        events: Events,
        data: u64,
    ) -> Outcome<()> {
        let (mut items, key) = (self.items.lock(), (fd, target.file().serial));
        let Some(item) = items.get(&key).cloned() else {
            if operation != EPOLL_CTL_ADD {
                return Err(if target.backing() == Backing::Kernel {
                    Stop::Pass
                } else {
                    Errno::NOENT.into()
                });
            }
            let state = Lock::new(ItemState {
                events,
                data,
                backing: Some(Backing::Library),
                token: None,
                token_events: 0,
                is_parked: false,
                reported: Reported::default(),
            });
            if matches!(target, Entry::Socket(_)) && !self.is_always_managed.swap(true, SeqCst) {
                self.recall_visitors();
            }
            let (armed, (is_queued, is_stirred, is_kernels)) = (AtomicU32::new(ANY), Default::default());
            let item = Arc::new(Item {
                set: Arc::downgrade(self),
                target,
                fd,
                armed,
                is_queued,
                is_stirred,
                is_kernels,
                state,
            });
            item.target.file().items.lock().push(item.clone());
            let placed = {
                let mut state = item.state.lock();
                item.place(self, &mut state, item.target.backing())
            };
            placed.inspect_err(|_| item.detach())?;
            item.target.file().source.subscribe(item.clone());
            item.arm(events);
            items.insert(key, item);
            return Ok(());
        };
        let mut state = item.state.lock();
        // Another process that shares the set may have removed the kernel's entry.
        item.follow_removal(self, &mut state);
        let is_kernels = state.backing == Some(Backing::Kernel) && target.backing() == Backing::Kernel;
        match operation {
            EPOLL_CTL_ADD if !state.is_parked && !is_kernels => return Err(Errno::EXIST.into()),
            EPOLL_CTL_MOD | EPOLL_CTL_DEL if state.is_parked => return Err(Errno::NOENT.into()),
            EPOLL_CTL_MOD if (events | state.events) & EXCLUSIVE != 0 => return Err(Errno::INVAL.into()),
            EPOLL_CTL_DEL
                if matches!(&target, Entry::Anchor(anchor) if !anchor.is_shared())
                    && target.backing() == Backing::Both
                    && state.token.is_some() =>
            {
                state.is_parked = true;
                item.armed.store(0, SeqCst);
            }
            EPOLL_CTL_ADD | EPOLL_CTL_MOD => {
                let backing = item.target.backing();
                if state.backing == Some(Backing::Kernel) && (is_kernels || backing == Backing::Kernel) {
                    self.tell_kernel(operation, fd, events, data)?;
                }
                (state.events, state.data, state.is_parked, state.reported) =
                    (events, data, false, Reported::default());
                item.arm(events);
                item.place(self, &mut state, backing)?;
                item.clone().notify(ANY);
            }
            _ => {
                let removed = item.place(self, &mut state, Backing::Library);
                drop(state);
                item.detach();
                items.remove(&key);
                removed?;
            }
        }
        Ok(())
    }

    /// Takes one item off the ready list. A notification from now on puts it back.
    fn next_ready(&self) -> Option<Arc<Item>> {
        self.ready.lock().pop_front().inspect(|item| item.is_queued.store(false, SeqCst))
    }

    /// `earlier` is what the kernel has reported in the same call.
    fn collect_ours(
        &self,
        must_wait: impl FnOnce() -> bool,
        earlier: &[epoll_event],
        into: &mut [epoll_event],
    ) -> usize {
        let (mut count, queued) = (0, self.ready.lock().len());
        for _ in 0..if must_wait() { 0 } else { queued } {
            let Some(item) = (count < into.len()).then(|| self.next_ready()).flatten() else { break };
            let mut state = item.state.lock();
            // Another process that shares the set may have handed the item back to the kernel.
            let is_shared = matches!(&item.target, Entry::Anchor(anchor) if anchor.is_contested());
            if is_shared && earlier.iter().any(|event| { event.u64 } == state.data) {
                continue;
            }
            let events = item.look(&mut state);
            if events != 0 {
                into[count] = epoll_event { events, u64: state.data };
                count += 1;
                match state.events & (EDGE | ONE_SHOT) {
                    0 => item.clone().notify(events),
                    EDGE => {}
                    _ => item.armed.store(0, SeqCst),
                }
            }
        }
        count
    }

    fn collect_kernel(&self, fd: RawFd, into: &mut [epoll_event]) -> Result<usize> {
        let got = if into.is_empty() { 0 } else { kernel::epoll_now(fd, into)? };
        let count = self.sift(&mut into[..got]);
        if count > 0 || got < into.len() {
            self.has_new_tokens.store(false, SeqCst);
        }
        Ok(count)
    }

    fn collect_all(&self, fd: RawFd, into: &mut [epoll_event]) -> Result<usize> {
        loop {
            // The kernel goes first, since its tokens add to our list, but in turn leaves us room.
            let has_priority = self.kernel_first.fetch_xor(true, Relaxed) || self.has_new_tokens.load(SeqCst);
            let reserved = if has_priority { 0 } else { self.ready.lock().len().min(into.len()) };
            let (room, mark) = (into.len() - reserved, self.moves.mark());
            let mut count = self.collect_kernel(fd, &mut into[..room])?;
            // An item that the kernel has just reported may be ours by now, and must not come twice.
            let (earlier, rest) = into.split_at_mut(count);
            count += self.collect_ours(|| count > 0 && self.moves.mark() != mark, earlier, rest);
            if count == 0 && room == 0 {
                count = self.collect_kernel(fd, into)?;
            }
            if count > 0 || !self.moves.any_since(mark) {
                return Ok(count);
            }
        }
    }

    /// Takes the tokens out of the kernel's events. Returns how many are left.
    fn sift(&self, events: &mut [epoll_event]) -> usize {
        let mut count = 0;
        for index in 0..events.len() {
            let event = events[index];
            if event.u64 & TOKEN_MASK == TOKEN {
                let item = self.by_token.lock().get(&{ event.u64 }).cloned();
                if let Some(item) = item {
                    item.is_stirred.store(true, SeqCst);
                    item.notify(ANY);
                }
            } else {
                events[count] = event;
                count += 1;
            }
        }
        count
    }

    /// Whether one of our items is ready, for a set that is itself polled or nested.
    pub fn events(&self) -> Events {
        let queued = self.ready.lock().len();
        for item in std::iter::from_fn(|| self.next_ready()).take(queued) {
            let mut state = item.state.lock();
            let reported = state.reported;
            let is_ready = item.look(&mut state) != 0;
            // Nothing has been reported to the program.
            state.reported = reported;
            drop(state);
            if is_ready {
                // Quietly, since whoever watches this set is the one looking.
                if !item.is_queued.swap(true, SeqCst) {
                    self.ready.lock().push_front(item);
                }
                return READABLE;
            }
        }
        0
    }

    pub fn close(&self) {
        let items = std::mem::take(&mut *self.items.lock());
        items.values().for_each(Item::detach);
        self.ready.lock().clear();
    }
}

/// Has `replace` put `new` behind each descriptor of `old`, and gives it the same places in epoll sets.
pub(super) fn carry_over(old: &Entry, new: Entry, replace: impl Fn(RawFd, &Entry) -> Result<()>) {
    let (items, fds) = (old.file().items.lock().clone(), old.file().fds.lock().clone());
    let place = |item: &Arc<Item>| {
        let (set, state) = (item.set.upgrade()?, item.state.lock());
        Some((set, item.fd, state.events, state.data))
    };
    let places: Vec<_> = items.iter().filter_map(place).collect();
    places.iter().for_each(|(set, fd, ..)| _ = set.control(EPOLL_CTL_DEL, *fd, old.clone(), 0, 0));
    fds.into_iter().for_each(|fd| _ = replace(fd, &new));
    for (set, fd, events, data) in places {
        table::get(fd).map(|entry| set.control(EPOLL_CTL_ADD, fd, entry, events, data));
    }
}

/// The sets that survive `exec` must hold nothing that only this library understands.
pub(super) fn before_exec() {
    for fd in table::within(0, RawFd::MAX) {
        if let (Some(Entry::Epoll(set)), Ok(false)) = (table::get(fd), kernel::is_close_on_exec(fd)) {
            let items: Vec<_> = set.by_token.lock().values().cloned().collect();
            items.iter().for_each(Item::give_up_token);
        }
    }
}

pub fn create(flags: i32) -> Outcome<RawFd> {
    super::lifecycle::on_use();
    guard::run(|| {
        if process::is_borrowed() || !heap::has_room() {
            return Err(Stop::Pass);
        }
        Ok(table::adopt(epoll::create(CreateFlags::from_bits_retain(flags as u32))?, Epoll::new_entry())?)
    })
}

pub fn control(set_fd: RawFd, operation: i32, fd: RawFd, events: Events, data: u64) -> Outcome<()> {
    if set_fd == fd || !matches!(operation, EPOLL_CTL_ADD | EPOLL_CTL_MOD | EPOLL_CTL_DEL) {
        return Err(Stop::Pass);
    }
    if operation == EPOLL_CTL_ADD && !heap::has_room() {
        // A socket on TCP needs no item.
        anchored::fall_back::socket(fd, Reason::OutOfMemory);
        if matches!(table::kind(fd), Kind::Watched | Kind::Managed | Kind::Plain) {
            return Err(Stop::Pass);
        }
    }
    // Removing a socket is no use of it, unless that changes the set of a parent that may have its lane.
    let is_parents =
        || Ok(matches!(table::get(set_fd), Some(Entry::Epoll(set)) if set.is_parents.load(Relaxed)));
    if operation != EPOLL_CTL_DEL || (table::kind(fd) == Kind::Watched && guard::run(is_parents) == Ok(true))
    {
        anchored::kernel_call::touch(fd);
        super::fork_scheme::before_wait([fd].into_iter());
    }
    guard::run(|| {
        let target = table::get(fd).ok_or(Stop::Pass)?;
        // A set that no hook saw being made: only an epoll set gives ENOENT here.
        if operation == EPOLL_CTL_ADD
            && !table::is_tracked(set_fd)
            && kernel::epoll_ctl(set_fd, EPOLL_CTL_MOD, fd, events & !EXCLUSIVE, data) == Err(Errno::NOENT)
        {
            table::insert(set_fd, Epoll::new_entry())?;
        }
        match table::get(set_fd) {
            Some(Entry::Epoll(set)) => set.control(operation, fd, target, events, data),
            _ => Err(Stop::Pass),
        }
    })
}

pub fn wait(
    fd: RawFd,
    into: &mut [epoll_event],
    timeout: Option<Duration>,
    mask: Option<&sigset_t>,
) -> Outcome<usize> {
    let mut handle = Handle::new(fd);
    let count = wait::block(mask, |turn| {
        let Entry::Epoll(set) = handle.entry(turn)? else { return Err(Stop::Pass) };
        let fd = handle.fd;
        turn.watch_fd(fd, POLLIN);
        if set.needs_completions.load(Relaxed) {
            turn.needs_completions();
            progress::drive();
        }
        let mut count = if turn.checks_kernel { set.collect_all(fd, into)? } else { 0 };
        if count == 0 {
            count = set.collect_ours(|| false, &[], into);
        }
        Ok(if count == 0 { Step::Wait { timeout, restarts: false } } else { Step::Done(count) })
    });
    Ok(count?.unwrap_or(0))
}
