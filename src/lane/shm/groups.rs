//! The link groups of this process. This file passes on what their peers have marked, sleeps on their sockets, and ends
//! those that are no longer used.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use libc::{POLLIN, pollfd};
use rustix::event::epoll;

use super::group::{Group, IS_TENDING, start_tending};
use super::index::{Index, PeerOffer};
use super::space::{SlotState, Space};
use crate::lane::link::{Observer, tell_change};
use crate::proto::lane::group::directory::{self, News, SlotId};
use crate::proto::lane::group::offer::Tenancy;
use crate::proto::lane::handshake::Pair;
use crate::runtime::progress::{self, PollSet};
use crate::sys::netlink::Netlink;
use crate::sys::own_fd::OwnFd;
use crate::sys::packet::Credentials;
use crate::sys::process::PerProcess;
use crate::sys::tcp::{self, Identity};
use crate::sys::{Errno, Lock, Result, heap, kernel};

/// How often idle memory is looked for, while there may be any.
const TENDING_INTERVAL: Duration = Duration::from_millis(500);
/// A group ends when it has had no lane for this many of those intervals.
const LINGER_TICKS: u32 = 20;
/// With no more groups than this, a thread that wakes tells each peer that it need not be woken again.
const FEW: usize = 4;

pub static GROUPS: PerProcess<Groups> = PerProcess::new();

/// Whether this process has any group.
#[inline]
pub fn any_exists() -> bool {
    GROUPS.existing().is_some_and(|groups| groups.has_any.load(Relaxed))
}

/// See [`Groups::collect`].
pub fn collect_marks() {
    if let Some(groups) = GROUPS.existing() {
        groups.collect();
    }
}

/// Lanes that have new data, each with the time at which its sender marked it.
type Arrivals = Vec<(u64, Arc<dyn Observer>)>;

#[derive(Default)]
struct List {
    groups: Vec<Arc<Group>>,
    /// An epoll set of every group's wake-up socket.
    sockets: Option<OwnFd>,
    /// This is empty between uses, and is kept for its memory.
    arrivals: Arrivals,
}

#[derive(Default)]
pub struct Groups {
    list: Lock<List>,
    has_any: AtomicBool,
    index: Lock<Index>,
    /// A sleep has found the set of sockets readable.
    is_woken: AtomicBool,
    next_tending: Lock<Option<Instant>>,
    /// A socket for sock_diag, which is kept while there are groups because every join needs one.
    diagnostics: Lock<Option<Netlink>>,
}

impl Groups {
    pub fn index(&self) -> MutexGuard<'_, Index> {
        self.index.lock()
    }

    /// Asks the kernel about the socket at `local` that is connected to `peer`. See [`tcp::identify`].
    pub fn identify(&self, local: SocketAddr, peer: SocketAddr) -> Result<Identity> {
        let mut kept = self.diagnostics.lock();
        let socket = kept.take().map_or_else(Netlink::socket_diagnostics, Ok)?;
        let identity = tcp::identify(&socket, local, peer);
        *kept = self.has_any.load(SeqCst).then_some(socket);
        identity
    }

    /// A group that this process already has with another. With a `name`, only that group will do.
    pub fn find(&self, with: Credentials, name: Option<u64>) -> Option<Arc<Group>> {
        let is_wanted = |group: &&Arc<Group>| {
            group.credentials == with && name.is_none_or(|name| name == group.name) && group.is_open()
        };
        let group = self.list.lock().groups.iter().find(is_wanted)?.clone();
        group.space().idle_ticks = 0;
        Some(group)
    }

    pub fn add(&self, group: Group) -> Result<Arc<Group>> {
        let mut list = self.list.lock();
        let create = || OwnFd::open(|| epoll::create(epoll::CreateFlags::CLOEXEC));
        let set = list.sockets.take().map_or_else(create, Ok)?;
        let data = epoll::EventData::new_u64(group.fd() as u64);
        epoll::add(list.sockets.insert(set), group.socket(), data, epoll::EventFlags::IN)?;
        let group = Arc::new(group);
        list.groups.push(group.clone());
        self.has_any.store(true, SeqCst);
        drop(list);
        progress::wake_fds_changed();
        start_tending();
        Ok(group)
    }

    /// Forgets the groups that have no lane, and for which `is_over` agrees.
    fn remove_unused(&self, list: &mut List, is_over: impl Fn(&Group, &Space) -> bool) {
        let is_removed = |group: &mut Arc<Group>| {
            let space = group.space();
            let is_removed = space.in_use == 0 && is_over(group, &space);
            if is_removed {
                // This keeps out a lane that has found the group in the index just now.
                group.set_gone();
            }
            is_removed
        };
        for group in list.groups.extract_if(.., is_removed) {
            self.index().remove_group(&group);
            if let Some(sockets) = &list.sockets {
                let _ = epoll::delete(sockets, group.socket());
            }
        }
        if list.groups.is_empty() {
            self.has_any.store(false, SeqCst);
            self.diagnostics.lock().take();
        }
    }

    /// Ends the groups that are only lingering.
    pub fn end_unused(&self) {
        self.remove_unused(&mut self.list.lock(), |_, _| true);
    }

    /// Forgets the groups whose peers have gone, without waiting for them to be tended.
    pub fn forget_ended(&self) {
        self.remove_unused(&mut self.list.lock(), |group, _| group.is_gone());
    }

    pub fn close_idle_descriptors(&self) {
        let List { groups, sockets, .. } = &mut *self.list.lock();
        sockets.take_if(|_| groups.is_empty());
    }

    pub fn follow_credentials(&self) {
        self.list.lock().groups.iter().for_each(|group| group.follow_credentials());
    }

    /// The progress thread's turn. Returns when it should come back.
    pub fn tend(&self, now: Instant) -> Option<Instant> {
        let (mut next, is_tending) = (self.next_tending.lock(), IS_TENDING.get());
        if next.take_if(|next| *next <= now).is_some() {
            is_tending.store(false, SeqCst);
            let groups = self.list.lock().groups.clone();
            let with_more_to_do = groups.iter().filter(|group| group.tend()).count();
            is_tending.fetch_or(with_more_to_do > 0, SeqCst);
            let is_over = |group: &Group, space: &Space| space.idle_ticks > LINGER_TICKS || group.is_gone();
            self.remove_unused(&mut self.list.lock(), is_over);
        }
        if next.is_none() && is_tending.load(SeqCst) {
            *next = Some(now + TENDING_INTERVAL);
        }
        *next
    }

    /// Tells the lanes that have been marked.
    #[inline]
    pub fn collect(&self) {
        // This waits for another thread's collection, or a mark that the other has just cleared would be missed.
        self.collect_from(&mut self.list.lock());
    }

    #[inline]
    fn collect_from(&self, List { groups, arrivals, .. }: &mut List) {
        let Some(first) = groups.iter().position(|group| group.bitmap().has_marks()) else { return };
        for group in groups[first..].iter().filter(|group| group.bitmap().has_marks()) {
            let space = &mut *group.space();
            group.bitmap().collect(|mark| self.handle_mark(group, space, SlotId::of_mark(mark), arrivals));
        }
        // epoll reports sockets in the order in which their bytes were written.
        arrivals.sort_unstable_by_key(|(time, _)| *time);
        arrivals.drain(..).for_each(|(_, observer)| observer.handle_data());
    }

    fn handle_mark(
        &self,
        group: &Arc<Group>,
        space: &mut Space,
        (slot, news): (SlotId, News),
        arrivals: &mut Arrivals,
    ) {
        match (space.state(slot), news) {
            (SlotState::Used { observer, woken_at }, News::Data) => {
                let time = space.memory.get().word(*woken_at).load(Relaxed);
                arrivals.extend(observer.upgrade().map(|observer| (time, observer)));
            }
            (SlotState::Used { observer, .. }, News::Other) => tell_change(observer),
            _ if slot == SlotId::GROUP => group.follow_growth(space),
            (_, News::Other) if slot.owner != group.side && slot.index > 0 => {
                self.read_offer(group, space, slot)
            }
            _ => {}
        }
    }

    /// Replaces what the index has for one of the peer's slots.
    fn read_offer(&self, group: &Arc<Group>, space: &mut Space, slot: SlotId) {
        let memory = space.memory.get();
        let found = directory::find_header(&memory, slot).and_then(|header| Tenancy::read(&memory, header));
        let found = found.filter(|_| heap::has_room() && !group.is_gone());
        let state = found.map_or(SlotState::Vacant, |(_, offer)| SlotState::Offered(offer.pair));
        let (Some(before), mut index) = (space.set_state(slot, state), self.index()) else { return };
        if let SlotState::Offered(pair) = before {
            index.remove_offer(pair, group, slot);
        }
        if let Some((tenancy, offer)) = found {
            index.add_offer(
                offer.pair,
                PeerOffer { group: group.clone(), slot, tenancy, cookie: offer.cookie },
            );
        }
    }

    /// The offers that peers have made for this connection, and that still stand.
    pub fn offers_for(&self, pair: Pair) -> impl Iterator<Item = PeerOffer> {
        let offers = self.index().offers_for(pair);
        offers.into_iter().filter(|offer| offer.tenancy.is_offered(&offer.group.space().memory.get()))
    }

    /// Asks every peer for a wake-up, and adds the descriptor that will show one to `wake_fds`.
    pub fn arm(&self, wake_fds: &mut PollSet) {
        let list = &mut *self.list.lock();
        let Some(wake_fd) = list.sockets.as_ref().map(OwnFd::as_raw_fd) else { return };
        if self.is_woken.swap(false, SeqCst) {
            self.drain_sockets(list, wake_fd);
        }
        list.groups.iter().for_each(|group| group.bitmap().fall_asleep());
        self.collect_from(list);
        wake_fds.push(kernel::interest(wake_fd, POLLIN));
    }

    /// Drains up to 64 groups' wake-up sockets. Any others stay readable, so the next sleep returns at once.
    fn drain_sockets(&self, list: &mut List, set: RawFd) {
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; 64];
        let count = if let [only] = &list.groups[..] {
            events[0].u64 = only.fd() as u64;
            1
        } else {
            // rustix's `epoll::wait` leaves an argument of the system call unset, which valgrind reports.
            kernel::epoll_now(set, &mut events).unwrap_or(0)
        };
        let mut has_any_gone = false;
        for event in &events[..count] {
            let Some(group) = list.groups.iter().find(|group| group.fd() as u64 == { event.u64 }) else {
                continue;
            };
            if !matches!(group.socket().skip(), Ok(()) | Err(Errno::AGAIN)) {
                self.handle_hang_up(group, list.sockets.as_ref());
                has_any_gone = true;
            }
        }
        if has_any_gone {
            self.remove_unused(list, |group, _| group.is_gone());
        }
    }

    /// Finds the peers that have gone. A program that keeps calling and never sleeps on the sockets would not.
    pub fn look_for_hang_ups(&self) {
        let list = &mut *self.list.lock();
        let Some(set) = list.sockets.as_ref().filter(|_| !list.groups.is_empty()) else { return };
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; 64];
        let count = kernel::epoll_now(set.as_raw_fd(), &mut events).unwrap_or(0);
        for event in events[..count].iter().filter(|event| event.events & libc::EPOLLHUP as u32 != 0) {
            if let Some(group) = list.groups.iter().find(|group| group.fd() as u64 == { event.u64 }) {
                self.handle_hang_up(group, Some(set));
            }
        }
    }

    fn handle_hang_up(&self, group: &Arc<Group>, sockets: Option<&OwnFd>) {
        group.set_gone();
        if let Some(sockets) = sockets {
            let _ = epoll::delete(sockets, group.socket());
        }
        for (_, state) in group.space().states() {
            if let SlotState::Used { observer, .. } = state {
                tell_change(observer);
            }
        }
        self.index().remove_group(group);
        start_tending();
    }

    pub fn acknowledge(&self, polled: &[pollfd]) {
        let list = self.list.lock();
        let wake_fd = list.sockets.as_ref().map(OwnFd::as_raw_fd);
        if polled.iter().any(|fd| Some(fd.fd) == wake_fd && fd.revents != 0) {
            self.is_woken.store(true, SeqCst);
        }
    }

    /// Nobody sleeps on the sockets any more, so the peers can save their system calls.
    pub fn disarm(&self) {
        let list = self.list.lock();
        if list.groups.len() <= FEW {
            list.groups.iter().for_each(|group| group.bitmap().wake_up());
        }
    }
}
