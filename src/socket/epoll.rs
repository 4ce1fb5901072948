//! epoll over any mix of our descriptors and the kernel's, in time proportional to what is ready.
//!
//! The program's epoll descriptor is a real one, and the kernel's descriptors live in it as usual. Ours
//! have an [`Item`], which puts itself on the set's ready list when notified. One that is ready through
//! either, like a listener for RDMA and TCP, is in the kernel's set under a token that leads to its item.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Duration;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, POLLIN, epoll_event, sigset_t};
use rustix::event::epoll::{self, CreateFlags};

use super::table::{self, Backing, Entry, File, Handle};
use crate::runtime::notify::{ANY, ERROR, Events, HUNG_UP, READABLE, Watcher};
use crate::runtime::wait::{self, Step};
use crate::runtime::{Outcome, Stop, guard, progress};
use crate::sys::{Errno, Lock, Result, kernel, process};

const EDGE: Events = libc::EPOLLET as Events;
const ONE_SHOT: Events = libc::EPOLLONESHOT as Events;
const EXCLUSIVE: Events = libc::EPOLLEXCLUSIVE as Events;
/// The top bits of a token. No pointer, descriptor or counter of the program's looks like this.
const TOKEN: u64 = 0x9F72_736B_E100_0000;
const TOKEN_MASK: u64 = !0 << 24;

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
}

pub(super) struct Item {
    set: Weak<Epoll>,
    target: Entry,
    fd: RawFd,
    /// The events to report now: 0 for a one-shot that has fired, or an item that is gone.
    armed: AtomicU32,
    is_queued: AtomicBool,
    state: Lock<ItemState>,
}

struct ItemState {
    events: Events,
    data: u64,
    /// What the kernel's set was last made to match; `None` once the item is gone.
    backing: Option<Backing>,
    token: Option<u64>,
}

impl Watcher for Item {
    fn notify(self: Arc<Self>, events: Events) {
        if events & self.armed.load(SeqCst) != 0
            && let Some(set) = self.set.upgrade()
            && !self.is_queued.swap(true, SeqCst)
        {
            set.ready.lock().push_back(self);
            set.file.source.notify(READABLE);
        }
    }
}

impl Item {
    /// Moves the item into or out of the kernel's set, after its socket has changed mode.
    pub fn follow_backing(self: &Arc<Self>) {
        let Some(set) = self.set.upgrade() else { return };
        let mut state = self.state.lock();
        // The number may by now be another file's, if the program closed it and kept a duplicate.
        let is_open = self.target.file().fds.lock().contains(&self.fd);
        if is_open && state.backing.is_some() {
            let _ = self.place(&set, &mut state, self.target.backing());
        }
    }

    fn place(self: &Arc<Self>, set: &Epoll, state: &mut ItemState, backing: Backing) -> Result<()> {
        static NEXT_TOKEN: AtomicU64 = AtomicU64::new(0);
        if self.target.needs_completions() {
            set.needs_completions.store(true, Relaxed);
        }
        if state.backing == Some(backing) {
            return Ok(());
        }
        if state.backing.replace(Backing::Library) != Some(Backing::Library) {
            state.token.take().into_iter().for_each(|token| drop(set.by_token.lock().remove(&token)));
            set.tell_kernel(EPOLL_CTL_DEL, self.fd, 0, 0)?;
        }
        match backing {
            Backing::Library => {}
            Backing::Kernel => {
                let events = if self.armed.load(SeqCst) == 0 { state.events & !ANY } else { state.events };
                set.tell_kernel(EPOLL_CTL_ADD, self.fd, events, state.data)?;
            }
            Backing::Both => {
                let token = *state.token.insert(TOKEN | NEXT_TOKEN.fetch_add(1, Relaxed) & !TOKEN_MASK);
                set.by_token.lock().insert(token, self.clone());
                set.tell_kernel(EPOLL_CTL_ADD, self.fd, READABLE | EDGE, token)?;
            }
        }
        state.backing = Some(backing);
        Ok(())
    }

    /// Drops every reference to the item. The kernel's set is left as it is.
    pub fn forget(self: &Arc<Self>) {
        if let Some(set) = self.set.upgrade() {
            let (mut items, key) = (set.items.lock(), (self.fd, self.target.file().serial));
            if items.get(&key).is_some_and(|item| Arc::ptr_eq(item, self)) {
                items.remove(&key);
            }
        }
        self.detach();
    }

    fn detach(self: &Arc<Self>) {
        let mut state = self.state.lock();
        state.backing = None;
        self.armed.store(0, SeqCst);
        if let Some((set, token)) = self.set.upgrade().zip(state.token.take()) {
            set.by_token.lock().remove(&token);
        }
        let file = self.target.file();
        file.source.unsubscribe(self);
        file.items.lock().retain(|item| !Arc::ptr_eq(item, self));
    }

    fn arm(self: &Arc<Self>, events: Events) {
        self.armed.store(events & ANY | ERROR | HUNG_UP, SeqCst);
        self.clone().notify(ANY);
    }

    /// The events to report, for an item that has been taken off the ready list.
    fn look(&self, state: &ItemState) -> Events {
        let armed = self.armed.load(SeqCst);
        armed
            & match state.backing {
                _ if armed == 0 => 0,
                Some(Backing::Library) => self.target.events(),
                Some(Backing::Both) => {
                    self.target.events() | Events::from(kernel::events_now(self.fd, READABLE as i16) as u16)
                }
                Some(Backing::Kernel) | None => 0,
            }
    }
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
        }))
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
            let state = Lock::new(ItemState { events, data, backing: Some(Backing::Library), token: None });
            let (armed, is_queued) = (AtomicU32::new(ANY), AtomicBool::new(false));
            let item = Arc::new(Item { set: Arc::downgrade(self), target, fd, armed, is_queued, state });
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
        match operation {
            EPOLL_CTL_ADD => return Err(Errno::EXIST.into()),
            EPOLL_CTL_MOD if (events | state.events) & EXCLUSIVE != 0 => return Err(Errno::INVAL.into()),
            EPOLL_CTL_MOD => {
                if state.backing == Some(Backing::Kernel) {
                    self.tell_kernel(operation, fd, events, data)?;
                }
                (state.events, state.data) = (events, data);
                item.arm(events);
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

    fn collect_ours(&self, into: &mut [epoll_event]) -> usize {
        let (mut count, queued) = (0, self.ready.lock().len());
        for _ in 0..queued {
            let Some(item) = (count < into.len()).then(|| self.next_ready()).flatten() else { break };
            let state = item.state.lock();
            let events = item.look(&state);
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
        let (got, mut count) = (if into.is_empty() { 0 } else { kernel::epoll_now(fd, into)? }, 0);
        for index in 0..got {
            let event = into[index];
            if event.u64 & TOKEN_MASK == TOKEN {
                let item = self.by_token.lock().get(&{ event.u64 }).cloned();
                item.into_iter().for_each(|item| item.notify(ANY));
            } else {
                into[count] = event;
                count += 1;
            }
        }
        Ok(count)
    }

    /// Whether one of our items is ready, for a set that is itself polled or nested.
    pub fn events(&self) -> Events {
        let queued = self.ready.lock().len();
        for item in std::iter::from_fn(|| self.next_ready()).take(queued) {
            if item.look(&item.state.lock()) != 0 {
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

pub fn create(flags: i32) -> Outcome<RawFd> {
    super::lifecycle::on_use();
    guard::run(|| {
        if process::is_borrowed() {
            return Err(Stop::Pass);
        }
        Ok(table::adopt(epoll::create(CreateFlags::from_bits_retain(flags as u32))?, Epoll::new_entry())?)
    })
}

pub fn control(set_fd: RawFd, operation: i32, fd: RawFd, events: Events, data: u64) -> Outcome<()> {
    if set_fd == fd || !matches!(operation, EPOLL_CTL_ADD | EPOLL_CTL_MOD | EPOLL_CTL_DEL) {
        return Err(Stop::Pass);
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
        let Entry::Epoll(set) = handle.entry()? else { return Err(Stop::Pass) };
        turn.watch(&set.file.source);
        turn.watch_fd(fd, POLLIN);
        if set.needs_completions.load(Relaxed) {
            turn.needs_completions();
            progress::drive();
        }
        let mut count = 0;
        if turn.checks_kernel {
            // The kernel goes first, since its tokens add to our list, but in turn leaves us room.
            let has_priority = set.kernel_first.fetch_xor(true, Relaxed);
            let reserved = if has_priority { 0 } else { set.ready.lock().len().min(into.len()) };
            let room = into.len() - reserved;
            count = set.collect_kernel(fd, &mut into[..room])?;
            count += set.collect_ours(&mut into[count..]);
            if count == 0 && room == 0 {
                count = set.collect_kernel(fd, into)?;
            }
        }
        if count == 0 {
            count = set.collect_ours(into);
        }
        Ok(if count == 0 { Step::Wait { timeout, restarts: false } } else { Step::Done(count) })
    });
    Ok(count?.unwrap_or(0))
}
