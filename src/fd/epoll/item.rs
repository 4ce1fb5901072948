//! One of our descriptors in one epoll set, and how the kernel's set is kept in line with it.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Weak};
use std::time::Instant;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD};

use super::set::{EDGE, ONE_SHOT, Set};
use crate::fd::file::{Backing, Entry, Registration};
use crate::fd::readiness::{Hint, Reported};
use crate::runtime::notify::{ANY, ERROR, Events, HUNG_UP, READABLE, URGENT, WRITABLE, Watcher};
use crate::sys::{Errno, Lock, Result, epoll_entries};

const QUESTIONS_BEFORE_SEARCH: u32 = 8;

pub type Epoll = Set<Item>;

impl Epoll {
    /// Lets a process that contests the set go on, if the kernel has all of the set's sockets again.
    pub fn finish_answer(&self) {
        let is_kernels =
            |item: &Arc<Item>| !item.target.is_switchable() || item.target.backing() == Backing::Kernel;
        if let Some(owner) = self.owner.get().filter(|_| self.is_contested_here())
            && self.by_token.lock().values().all(is_kernels)
        {
            owner.end();
        }
    }

    /// Finds out which of the kernel's one-shot entries have fired. Only /proc says, and for the whole set at once, so
    /// this takes no more than a small share of the time.
    fn find_fired_entries(&self) {
        // The lock keeps the program from arming an entry between the reading and the noting.
        let (Some(mut next_search), Some(items)) = (self.next_search.try_lock(), self.items.try_lock())
        else {
            return;
        };
        let start = Instant::now();
        if next_search.is_some_and(|time| start < time) {
            return;
        }
        for fd in self.file.with_fd(epoll_entries::fired).unwrap_or_default() {
            // Two files can be in the set under one number, if the program has closed the first and kept a duplicate.
            let mut under_number = items.range((fd, 0)..=(fd, u64::MAX));
            if let (Some((_, item)), None) = (under_number.next(), under_number.next()) {
                item.state.lock().has_fired_in_kernel = true;
            }
        }
        *next_search = Some(start + start.elapsed() * 100);
    }
}

pub struct Item {
    pub set: Weak<Epoll>,
    pub target: Entry,
    pub fd: RawFd,
    /// The events that may be reported now. It is 0 for a one-shot item that has fired, and for a removed one.
    armed: AtomicU32,
    /// The item is on the ready list.
    pub is_queued: AtomicBool,
    /// The kernel has reported the item's token since the item was last checked.
    pub has_token_fired: AtomicBool,
    /// The kernel reports the item under the program's own data, so it must stay off the ready list.
    is_kernels: AtomicBool,
    pub state: Lock<ItemState>,
}

pub struct ItemState {
    /// What the program passed to `epoll_ctl`.
    pub events: Events,
    pub data: u64,
    /// The backing that the kernel's set was last made to match. It is `None` once the item is detached.
    pub backing: Option<Backing>,
    pub token: Option<u64>,
    /// The events for which the kernel reports the token.
    token_events: Events,
    /// The program has removed the item. The kernel keeps its token, since event loops often add it again at once.
    pub is_removed: bool,
    pub reported: Reported,
    /// How often a lane has asked about the kernel's one-shot entry since it was armed, and whether that has been seen
    /// to have fired.
    pub questions: u32,
    pub has_fired_in_kernel: bool,
}

impl ItemState {
    fn drop_token(&mut self, set: &Epoll) {
        if let Some(token) = self.token.take() {
            set.remove_token(token);
        }
    }
}

impl Watcher for Item {
    fn notify(self: Arc<Self>, events: Events) {
        if events & self.armed.load(SeqCst) != 0
            && !self.is_kernels.load(SeqCst)
            && !self.is_queued.load(SeqCst)
            && let Some(set) = self.set.upgrade()
            && !self.is_queued.swap(true, SeqCst)
        {
            set.ready.lock().push_back(self);
            set.file.source.notify(READABLE);
            set.raise();
        }
    }
}

impl Registration for Item {
    fn follow_backing(self: Arc<Self>) {
        let Some(set) = self.set.upgrade() else { return };
        let mut state = self.state.lock();
        if state.backing.is_none() {
            return;
        }
        if self.target.was_handed_back() {
            // This copy of the item dates from a fork, and the entry in the kernel's set is newer.
            state.drop_token(&set);
            state.backing = Some(Backing::Kernel);
            state.is_removed = false;
            self.is_kernels.store(true, SeqCst);
            return;
        }
        // The number may be another file's by now, if the program closed it and kept a duplicate.
        if !self.target.file().fds.lock().contains(&self.fd) {
            return;
        }
        let backing = self.target.backing();
        let has_fired = self.armed.load(SeqCst) == 0;
        let is_kernels_one_shot = state.events & ONE_SHOT != 0 && state.backing == Some(Backing::Kernel);
        if state.is_removed {
            let _ = self.place(&set, &mut state, Backing::Library);
        } else if let Some(token) = state.token.filter(|_| has_fired && backing == Backing::Kernel) {
            // The kernel cannot be given an entry that has fired, since it would report a hang-up. The token stays.
            state.token_events = ONE_SHOT;
            let _ = set.kernel_ctl(EPOLL_CTL_MOD, self.fd, ONE_SHOT, token);
            set.silence_token(token);
        } else if is_kernels_one_shot && self.target.is_switchable() {
            // Only the kernel knows whether the entry has fired, so the item moves when it is next armed.
        } else if self.place(&set, &mut state, backing) == Err(Errno::NOENT) {
            // Another process that shares the set has removed the entry.
            state.is_removed = true;
            self.disarm();
        }
        set.finish_answer();
    }

    fn take_set_ownership(&self) -> bool {
        self.set.upgrade().is_none_or(|set| set.take_ownership())
    }

    fn forget(self: Arc<Self>) {
        if let Some(set) = self.set.upgrade() {
            let mut items = set.items.lock();
            let key = (self.fd, self.target.file().serial);
            if items.get(&key).is_some_and(|item| Arc::ptr_eq(item, &self)) {
                items.remove(&key);
            }
        }
        self.detach();
    }

    fn is_managed(&self) -> bool {
        self.state.lock().backing != Some(Backing::Kernel)
            && self.set.upgrade().is_none_or(|set| !set.mode().has_kernel_waiters())
    }

    fn is_spent(&self) -> bool {
        let mut state = self.state.lock();
        if state.events & ONE_SHOT == 0 || state.backing != Some(Backing::Kernel) {
            return false;
        }
        state.questions = state.questions.saturating_add(1);
        let is_spent = state.has_fired_in_kernel || state.events & (READABLE | WRITABLE) == 0;
        // Most programs arm the entry again after each event, and are spared the search.
        let is_due = !is_spent && state.questions >= QUESTIONS_BEFORE_SEARCH;
        drop(state);
        if let Some(set) = self.set.upgrade().filter(|_| is_due) {
            set.find_fired_entries();
        }
        is_spent
    }

    fn is_registered(&self) -> bool {
        !self.state.lock().is_removed
    }

    fn has_token_at(&self, fd: RawFd) -> bool {
        self.fd == fd && self.state.lock().token.is_some()
    }
}

impl Item {
    /// Makes an item that is not in the kernel's set yet.
    pub fn new(set: &Arc<Epoll>, target: Entry, fd: RawFd, events: Events, data: u64) -> Arc<Self> {
        Arc::new(Self {
            set: Arc::downgrade(set),
            target,
            fd,
            armed: AtomicU32::new(ANY),
            is_queued: AtomicBool::new(false),
            has_token_fired: AtomicBool::new(false),
            is_kernels: AtomicBool::new(false),
            state: Lock::new(ItemState {
                events,
                data,
                backing: Some(Backing::Library),
                token: None,
                token_events: 0,
                is_removed: false,
                reported: Reported::default(),
                questions: 0,
                has_fired_in_kernel: false,
            }),
        })
    }

    /// Finds out whether another process that shares the set has removed the item. That matters for a one-shot
    /// item that has fired, because it keeps its token after the kernel has taken its file back.
    pub fn follow_removal(&self, set: &Epoll, state: &mut ItemState) {
        if let (Some(token), Backing::Kernel) = (state.token, self.target.backing())
            && set.kernel_ctl(EPOLL_CTL_MOD, self.fd, state.token_events, token) == Err(Errno::NOENT)
        {
            state.drop_token(set);
            state.backing = Some(Backing::Library);
            state.is_removed = true;
        }
    }

    /// Takes the token out of a set that another program is about to get, if the kernel has the file back.
    pub fn give_up_token(self: &Arc<Self>) {
        let mut state = self.state.lock();
        if let (Some(set), Some(_), Backing::Kernel) =
            (self.set.upgrade(), state.token, self.target.backing())
        {
            let backing = if state.is_removed { Backing::Library } else { Backing::Kernel };
            let _ = self.place(&set, &mut state, backing);
        }
    }

    /// The events that the token needs. It gets no others, since the set itself looks ready whenever a token fires.
    fn token_events(&self, state: &ItemState) -> Events {
        READABLE | EDGE | if self.target.is_switchable() { state.events & (ANY | URGENT) } else { 0 }
    }

    /// Makes the kernel's set hold the item as `backing` needs: under the program's data, under a token, or not at all.
    pub fn place(self: &Arc<Self>, set: &Epoll, state: &mut ItemState, backing: Backing) -> Result<()> {
        if self.target.needs_completions() {
            set.needs_completions.store(true, Relaxed);
        }
        if state.backing == Some(backing) {
            let events = self.token_events(state);
            if let Some(token) = state.token.filter(|_| events & !state.token_events != 0) {
                state.token_events |= events;
                set.kernel_ctl(EPOLL_CTL_MOD, self.fd, state.token_events, token)?;
            }
            return Ok(());
        }
        let mut moving = None;
        if state.backing.replace(Backing::Library) != Some(Backing::Library) {
            moving = Some(set.begin_move());
            state.drop_token(set);
            set.kernel_ctl(EPOLL_CTL_DEL, self.fd, 0, 0)?;
            // A wait may take the new token's first event at once, and that must queue the item.
            self.is_kernels.store(false, SeqCst);
        }
        match backing {
            Backing::Library => {}
            Backing::Kernel => {
                let events = if self.armed.load(SeqCst) == 0 { state.events & !ANY } else { state.events };
                set.kernel_ctl(EPOLL_CTL_ADD, self.fd, events, state.data)?;
            }
            Backing::Both => {
                let token = *state.token.insert(set.add_token(self));
                state.token_events = self.token_events(state);
                set.kernel_ctl(EPOLL_CTL_ADD, self.fd, state.token_events, token)?;
                set.has_new_tokens.store(true, SeqCst);
                if set.mode().needs_recall() {
                    set.recall();
                }
            }
        }
        drop(moving);
        state.backing = Some(backing);
        self.is_kernels.store(backing == Backing::Kernel, SeqCst);
        Ok(())
    }

    /// Drops the references to the item that its file and its token hold.
    pub fn detach(self: &Arc<Self>) {
        let mut state = self.state.lock();
        state.backing = None;
        self.disarm();
        if let (Some(set), Some(token)) = (self.set.upgrade(), state.token.take()) {
            set.remove_token(token);
        }
        let file = self.target.file();
        file.source.unsubscribe(self);
        file.items.lock().retain(|item| !std::ptr::addr_eq(Arc::as_ptr(item), Arc::as_ptr(self)));
    }

    /// Lets the item report `events`, and queues it in case one of them holds already.
    pub fn arm(self: &Arc<Self>, events: Events) {
        self.armed.store(events & (ANY | URGENT) | ERROR | HUNG_UP, SeqCst);
        self.clone().notify(ANY);
    }

    pub fn disarm(&self) {
        self.armed.store(0, SeqCst);
    }

    /// Returns the events to report, for an item that has been taken off the ready list.
    pub fn check(&self, state: &mut ItemState) -> Events {
        let armed = self.armed.load(SeqCst);
        match state.backing {
            _ if armed == 0 => 0,
            Some(Backing::Library) => armed & self.target.events(),
            Some(Backing::Both) => {
                let has_fired =
                    self.has_token_fired.load(Relaxed) && self.has_token_fired.swap(false, SeqCst);
                let hint = if has_fired { Hint::Ready } else { Hint::Unchanged };
                armed
                    & self.target.epoll(
                        armed,
                        hint,
                        (state.events & EDGE != 0).then_some(&mut state.reported),
                    )
            }
            Some(Backing::Kernel) | None => 0,
        }
    }
}
