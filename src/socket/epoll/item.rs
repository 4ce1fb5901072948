//! One descriptor of ours in one epoll set.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Weak};

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD};

use super::{EDGE, Epoll, ONE_SHOT};
use crate::fd::readiness::{Hint, Reported};
use crate::runtime::notify::{ANY, ERROR, Events, HUNG_UP, READABLE, URGENT, Watcher};
use crate::socket::table::{Backing, Entry};
use crate::sys::{Errno, Lock, Result, kernel};

pub(in crate::socket) struct Item {
    pub(super) set: Weak<Epoll>,
    pub(super) target: Entry,
    pub(super) fd: RawFd,
    /// The events to report now: 0 for a one-shot that has fired, or an item that is gone.
    pub(super) armed: AtomicU32,
    pub(super) is_queued: AtomicBool,
    /// The kernel has reported its token since the last look.
    pub(super) is_stirred: AtomicBool,
    /// The kernel reports it, so it has no place on our ready list.
    pub(super) is_kernels: AtomicBool,
    pub(super) state: Lock<ItemState>,
}

pub(super) struct ItemState {
    pub(super) events: Events,
    pub(super) data: u64,
    /// What the kernel's set was last made to match; `None` once the item is gone.
    pub(super) backing: Option<Backing>,
    pub(super) token: Option<u64>,
    /// What the kernel reports the token for.
    pub(super) token_events: Events,
    /// The program has removed it. Its token stays with the kernel, since event loops soon add it again.
    pub(super) is_parked: bool,
    /// With EPOLLET, what a lane has reported since the item was armed.
    pub(super) reported: Reported,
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
        // Only the kernel knows whether a one-shot has fired there, so an anchor's moves when it is next armed.
        let must_wait = state.events & ONE_SHOT != 0
            && state.backing == Some(Backing::Kernel)
            && matches!(self.target, Entry::Anchor(_));
        let has_fired = self.armed.load(SeqCst) == 0 && self.target.backing() == Backing::Kernel;
        if matches!(&self.target, Entry::Anchor(anchor) if anchor.was_handed_back())
            && state.backing.is_some()
        {
            // This copy of the item dates from a fork, and the kernel's entry is newer.
            state.token.take().into_iter().for_each(|token| set.remove_token(token));
            (state.backing, state.is_parked) = (Some(Backing::Kernel), false);
            self.is_kernels.store(true, SeqCst);
        } else if is_open && state.backing.is_some() && state.is_parked {
            let _ = self.place(&set, &mut state, Backing::Library);
        } else if let (true, true, Some(token)) = (is_open, has_fired, state.token) {
            // The kernel cannot be given an entry that has fired: it would report a hang-up. So the token stays.
            state.token_events = ONE_SHOT;
            let _ = set.tell_kernel(EPOLL_CTL_MOD, self.fd, ONE_SHOT, token);
        } else if is_open && state.backing.is_some() && !must_wait {
            // ENOENT means that another process that shares the set has removed it.
            if self.place(&set, &mut state, self.target.backing()) == Err(Errno::NOENT) {
                state.is_parked = true;
                self.armed.store(0, SeqCst);
            }
        }
    }

    /// A one-shot that fired on a lane keeps its token on TCP. Finds out whether the kernel still has that.
    pub(super) fn follow_removal(&self, set: &Epoll, state: &mut ItemState) {
        if let (Some(token), Backing::Kernel) = (state.token, self.target.backing())
            && set.tell_kernel(EPOLL_CTL_MOD, self.fd, state.token_events, token) == Err(Errno::NOENT)
        {
            set.remove_token(token);
            (state.token, state.backing, state.is_parked) = (None, Some(Backing::Library), true);
        }
    }

    /// Takes our token out of a set that another program is about to get, if the socket is on TCP.
    pub fn give_up_token(self: &Arc<Self>) {
        let mut state = self.state.lock();
        if let (Some(set), Some(_), Backing::Kernel) =
            (self.set.upgrade(), state.token, self.target.backing())
        {
            let backing = if state.is_parked { Backing::Library } else { Backing::Kernel };
            let _ = self.place(&set, &mut state, backing);
        }
    }

    /// Whether every thread that waits for it hears from us.
    pub fn is_managed(&self) -> bool {
        self.state.lock().backing != Some(Backing::Kernel)
            && self.set.upgrade().is_none_or(|set| set.visitors.load(SeqCst) == 0)
    }

    /// Whether the program has it in its set.
    pub fn is_registered(&self) -> bool {
        !self.state.lock().is_parked
    }

    /// Whether the kernel has it under our token and the number `fd`.
    pub fn has_token_at(&self, fd: RawFd) -> bool {
        self.fd == fd && self.state.lock().token.is_some()
    }

    /// A token that fires for nothing would make the set itself look ready.
    fn token_events(&self, state: &ItemState) -> Events {
        let is_anchor = matches!(self.target, Entry::Anchor(_));
        READABLE | EDGE | if is_anchor { state.events & (ANY | URGENT) } else { 0 }
    }

    pub(super) fn place(
        self: &Arc<Self>,
        set: &Epoll,
        state: &mut ItemState,
        backing: Backing,
    ) -> Result<()> {
        if self.target.needs_completions() {
            set.needs_completions.store(true, Relaxed);
        }
        if state.backing == Some(backing) {
            let events = self.token_events(state);
            if let Some(token) = state.token.filter(|_| events & !state.token_events != 0) {
                state.token_events |= events;
                set.tell_kernel(EPOLL_CTL_MOD, self.fd, state.token_events, token)?;
            }
            return Ok(());
        }
        let is_with_kernel = state.backing.replace(Backing::Library) != Some(Backing::Library);
        let moving = is_with_kernel.then(|| set.moves.begin());
        if is_with_kernel {
            state.token.take().into_iter().for_each(|token| set.remove_token(token));
            set.tell_kernel(EPOLL_CTL_DEL, self.fd, 0, 0)?;
        }
        match backing {
            Backing::Library => {}
            Backing::Kernel => {
                let events = if self.armed.load(SeqCst) == 0 { state.events & !ANY } else { state.events };
                set.tell_kernel(EPOLL_CTL_ADD, self.fd, events, state.data)?;
            }
            Backing::Both => {
                let token = *state.token.insert(set.add_token(self));
                state.token_events = self.token_events(state);
                set.tell_kernel(EPOLL_CTL_ADD, self.fd, state.token_events, token)?;
                set.has_new_tokens.store(true, SeqCst);
                set.recall_visitors();
            }
        }
        drop(moving);
        state.backing = Some(backing);
        self.is_kernels.store(backing == Backing::Kernel, SeqCst);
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

    pub(super) fn detach(self: &Arc<Self>) {
        let mut state = self.state.lock();
        state.backing = None;
        self.armed.store(0, SeqCst);
        if let Some((set, token)) = self.set.upgrade().zip(state.token.take()) {
            set.remove_token(token);
        }
        let file = self.target.file();
        file.source.unsubscribe(self);
        file.items.lock().retain(|item| !Arc::ptr_eq(item, self));
    }

    pub(super) fn arm(self: &Arc<Self>, events: Events) {
        self.armed.store(events & (ANY | URGENT) | ERROR | HUNG_UP, SeqCst);
        self.clone().notify(ANY);
    }

    /// The events to report, for an item that has been taken off the ready list.
    pub(super) fn look(&self, state: &mut ItemState) -> Events {
        let armed = self.armed.load(SeqCst);
        armed
            & match state.backing {
                _ if armed == 0 => 0,
                Some(Backing::Library) => self.target.events(),
                Some(Backing::Both) => self.look_at_both(armed, state),
                Some(Backing::Kernel) | None => 0,
            }
    }

    fn look_at_both(&self, armed: Events, state: &mut ItemState) -> Events {
        // The item lasts as long as its file, which may by now be open only under another number.
        let from_kernel = |events: Events| {
            let fd = self.target.file().fds.lock().first().copied();
            fd.map_or(0, |fd| Events::from(kernel::events_now(fd, events as i16) as u16))
        };
        let anchor = match &self.target {
            Entry::Anchor(anchor) => anchor,
            Entry::Datagram(socket) => return socket.events(),
            _ => return self.target.events() | from_kernel(READABLE),
        };
        let is_stirred = self.is_stirred.load(Relaxed) && self.is_stirred.swap(false, SeqCst);
        let hint = if is_stirred { Hint::Ready } else { Hint::Unchanged };
        match anchor.managing_lane() {
            Some(lane) if state.events & EDGE != 0 => lane.edge(armed, hint, &mut state.reported),
            Some(lane) => lane.events(armed, hint, true),
            None => from_kernel(armed),
        }
    }
}
