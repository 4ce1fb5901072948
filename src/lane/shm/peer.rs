//! Another process with which this one has lanes: their board, and the socket that wakes either.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};

use libc::{POLLIN, pollfd};
use rustix::event::epoll;

use super::ENGINE;
use crate::lane::link::{Observer, tell_change};
use crate::proto::lane::wake_bitmap::{MARKS, WakeBitmap};
use crate::runtime::progress::{self, PollSet};
use crate::sys::own_fd::OwnFd;
use crate::sys::packet::{Credentials, Port};
use crate::sys::shared::Mapping;
use crate::sys::{Errno, Lock, Result, kernel};

/// A seat has one mark for data and one for everything else.
const WAKE_SLOTS: usize = MARKS / 2;

/// The two sides of a board have different names for it, since one process may be both.
pub fn other_name(name: u64) -> u64 {
    name ^ 2
}

pub struct Peer {
    /// This side's name for the board. See [`other_name`].
    pub name: u64,
    pub credentials: Credentials,
    wake_bitmap: WakeBitmap<Arc<Mapping>>,
    port: Port,
    is_gone: AtomicBool,
    slots: Lock<WakeSlots>,
}

#[derive(Default)]
struct WakeSlots {
    all: Vec<Option<Occupant>>,
    free: Vec<u16>,
}

struct Occupant {
    observer: Weak<dyn Observer>,
    /// The word in which the peer notes when it called for this lane's data.
    stamp: Option<(Arc<Mapping>, usize)>,
}

/// Lanes that have new data, each with the time of its sender's call.
type Arrivals = Vec<(u64, Arc<dyn Observer>)>;

/// Passes arrivals on in the order in which they were written, which is the order in which epoll reports them.
fn announce(arrivals: &mut Arrivals) {
    arrivals.sort_unstable_by_key(|(time, _)| *time);
    arrivals.drain(..).for_each(|(_, observer)| observer.handle_data());
}

/// A lane's place on a board. The peer is forgotten with its last seat.
pub struct WakeSlot {
    pub peer: Arc<Peer>,
    pub index: u16,
}

impl Peer {
    pub fn is_gone(&self) -> bool {
        self.is_gone.load(SeqCst)
    }

    /// Asks the kernel, where [`Self::is_gone`] knows only what the last sleep found.
    pub fn has_hung_up(&self) -> bool {
        kernel::events_now(self.port.fd(), 0) & libc::POLLHUP != 0
    }

    /// Sets a mark of the seat that the lane has on the peer's side.
    #[inline]
    pub fn call(&self, slot: u16, for_attention: bool) {
        if self.wake_bitmap.mark(usize::from(slot) * 2 + usize::from(for_attention)) {
            // A full socket will wake the peer anyway.
            let _ = self.port.send(&0_u8, None);
        }
    }

    fn slot(self: &Arc<Self>, observer: &Weak<dyn Observer>) -> Option<WakeSlot> {
        let WakeSlots { all, free } = &mut *self.slots.lock();
        if free.is_empty() && all.len() < WAKE_SLOTS {
            free.push(all.len() as u16);
            all.push(None);
        }
        let index = free.pop()?;
        all[usize::from(index)] = Some(Occupant { observer: observer.clone(), stamp: None });
        Some(WakeSlot { peer: self.clone(), index })
    }

    fn collect(&self, arrivals: &mut Arrivals) {
        self.wake_bitmap.collect(|mark| {
            let found = self.slots.lock().all.get(mark / 2).and_then(|slot| {
                let Occupant { observer, stamp } = slot.as_ref()?;
                let time = stamp.as_ref().map_or(0, |(memory, word)| memory.word(*word).load(Relaxed));
                Some((time, observer.upgrade()?))
            });
            match found {
                Some(arrival) if mark % 2 == 0 => arrivals.push(arrival),
                Some((_, observer)) => observer.handle_change(),
                None => {}
            }
        });
    }
}

impl WakeSlot {
    /// Names the word by which this lane's arrivals are put in order with those of others.
    pub fn order_by(&self, memory: Arc<Mapping>, word: usize) {
        if let Some(occupant) = &mut self.peer.slots.lock().all[usize::from(self.index)] {
            occupant.stamp = Some((memory, word));
        }
    }
}

impl Drop for WakeSlot {
    fn drop(&mut self) {
        let peers = &ENGINE.get().peers;
        let mut list = peers.list.lock();
        let WakeSlots { all, free } = &mut *self.peer.slots.lock();
        all[usize::from(self.index)] = None;
        free.push(self.index);
        if free.len() == all.len() {
            list.retain(|peer| !Arc::ptr_eq(peer, &self.peer));
            peers.unwatch(&self.peer);
        }
    }
}

#[derive(Default)]
pub struct Peers {
    list: Lock<Vec<Arc<Peer>>>,
    /// An epoll set of every peer's port.
    completion_channel: Lock<Option<OwnFd>>,
    has_rung: AtomicBool,
    /// Empty between uses. It is kept for its memory, and used only under `list`.
    arrivals: Lock<Arrivals>,
}

impl Peers {
    pub fn is_empty(&self) -> bool {
        self.list.lock().is_empty()
    }

    /// A seat on a board that this process already shares with another: the one of that name, if given.
    pub fn join(
        &self,
        with: Credentials,
        name: Option<u64>,
        observer: &Weak<dyn Observer>,
    ) -> Option<WakeSlot> {
        let is_wanted = |peer: &&Arc<Peer>| {
            peer.credentials == with && !peer.is_gone() && name.is_none_or(|name| name == peer.name)
        };
        self.list.lock().iter().filter(is_wanted).find_map(|peer| peer.slot(observer))
    }

    /// Seat 0 on a new board.
    pub fn found(
        &self,
        name: u64,
        wake_bitmap: WakeBitmap<Arc<Mapping>>,
        port: Port,
        observer: &Weak<dyn Observer>,
    ) -> Result<WakeSlot> {
        let (credentials, mut list) = (port.credentials()?, self.list.lock());
        let mut completion_channel = self.completion_channel.lock();
        let set = completion_channel
            .take()
            .map_or_else(|| OwnFd::open(|| epoll::create(epoll::CreateFlags::CLOEXEC)), Ok)?;
        epoll::add(
            completion_channel.insert(set),
            &port,
            epoll::EventData::new_u64(port.fd() as u64),
            epoll::EventFlags::IN,
        )?;
        drop(completion_channel);
        let peer = Arc::new(Peer {
            name,
            credentials,
            wake_bitmap,
            port,
            is_gone: false.into(),
            slots: Lock::default(),
        });
        let slot = peer.slot(observer).ok_or(Errno::IO)?;
        list.push(peer);
        drop(list);
        progress::wake_fds_changed();
        Ok(slot)
    }

    fn unwatch(&self, peer: &Peer) {
        if let Some(completion_channel) = &*self.completion_channel.lock() {
            let _ = epoll::delete(completion_channel, &peer.port);
        }
    }

    pub fn close_idle_descriptors(&self) {
        let list = self.list.lock();
        self.completion_channel.lock().take_if(|_| list.is_empty());
    }

    fn completion_channel(&self) -> Option<RawFd> {
        self.completion_channel.lock().as_ref().map(OwnFd::as_raw_fd)
    }

    #[inline]
    pub fn collect(&self) {
        // It waits for another thread's round, or a mark that the other has just cleared would be missed.
        self.collect_from(&self.list.lock());
    }

    #[inline]
    fn collect_from(&self, list: &[Arc<Peer>]) {
        if let Some(first) = list.iter().position(|peer| peer.wake_bitmap.has_marks()) {
            let mut arrivals = self.arrivals.lock();
            list[first..]
                .iter()
                .filter(|peer| peer.wake_bitmap.has_marks())
                .for_each(|peer| peer.collect(&mut arrivals));
            announce(&mut arrivals);
        }
    }

    pub fn arm(&self, wake_fds: &mut PollSet) {
        let (list, Some(completion_channel)) = (self.list.lock(), self.completion_channel()) else { return };
        if self.has_rung.swap(false, SeqCst) {
            self.silence(&list);
        }
        list.iter().for_each(|peer| peer.wake_bitmap.fall_asleep());
        self.collect_from(&list);
        wake_fds.push(kernel::interest(completion_channel, POLLIN));
    }

    /// Drains up to 64 peers' wake-up sockets. Any others stay readable, so the next sleep returns at once.
    fn silence(&self, list: &[Arc<Peer>]) {
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; 64];
        // rustix's `epoll::wait` leaves an argument of the system call unset, which valgrind reports.
        let ready = self
            .completion_channel
            .lock()
            .as_ref()
            .map(|set| kernel::epoll_now(set.as_raw_fd(), &mut events));
        let Some(Ok(count)) = ready else { return };
        let peer_of =
            |event: &libc::epoll_event| list.iter().find(|peer| peer.port.fd() as u64 == { event.u64 });
        for peer in events[..count].iter().filter_map(peer_of) {
            if !matches!(peer.port.skip(), Ok(()) | Err(Errno::AGAIN)) {
                peer.is_gone.store(true, SeqCst);
                self.unwatch(peer);
                peer.slots.lock().all.iter().flatten().for_each(|occupant| tell_change(&occupant.observer));
            }
        }
    }

    pub fn acknowledge(&self, polled: &[pollfd]) {
        let completion_channel = self.completion_channel();
        if polled.iter().any(|fd| Some(fd.fd) == completion_channel && fd.revents != 0) {
            self.has_rung.store(true, SeqCst);
        }
    }
}
