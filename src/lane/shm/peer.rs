//! The other processes with which this one has lanes. With each it shares a wake bitmap and a wake-up socket.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};

use libc::{POLLIN, pollfd};
use rustix::event::epoll;

use crate::lane::link::{Observer, tell_change};
use crate::proto::lane::ring::{Attention, Side};
use crate::proto::lane::wake_bitmap::{MARKS, Mark, WakeBitmap};
use crate::runtime::progress::{self, PollSet};
use crate::sys::own_fd::OwnFd;
use crate::sys::packet::{Credentials, Port};
use crate::sys::process::{self, PerProcess};
use crate::sys::shared::{Mapping, Pages, SharedPages};
use crate::sys::{Errno, Lock, Result, clock, kernel};

/// Each lane has a slot of two marks. The even one is for data, and the odd one for anything else.
const WAKE_SLOTS: usize = MARKS / 2;

pub static PEERS: PerProcess<Peers> = PerProcess::new();

/// The two sides of a wake bitmap have different names for it, since one process may be both.
pub fn other_name(name: u64) -> u64 {
    name ^ 2
}

pub struct Peer {
    /// This side's name for the wake bitmap. See [`other_name`].
    pub name: u64,
    credentials: Credentials,
    bitmap: SharedPages,
    side: Side,
    socket: Port,
    is_gone: AtomicBool,
    slots: Lock<WakeSlots>,
}

#[derive(Default)]
struct WakeSlots {
    all: Vec<Option<SlotUser>>,
    free: Vec<u16>,
}

struct SlotUser {
    observer: Weak<dyn Observer>,
    /// The word in which the peer notes when it woke us for this lane's data.
    stamp: Option<(Arc<Mapping>, usize)>,
}

/// Lanes that have new data, each with the time at which its sender woke us.
type Arrivals = Vec<(u64, Arc<dyn Observer>)>;

impl Peer {
    /// Whether a sleep has found the peer's process gone.
    pub fn is_gone(&self) -> bool {
        self.is_gone.load(SeqCst)
    }

    pub fn is_this_process(&self) -> bool {
        self.credentials.process as i32 == process::pid()
    }

    /// Asks the kernel whether the peer's process is gone.
    pub fn has_hung_up(&self) -> bool {
        kernel::events_now(self.socket.fd(), 0) & libc::POLLHUP != 0
    }

    #[inline]
    fn bitmap(&self) -> WakeBitmap<Pages<'_>> {
        WakeBitmap { memory: self.bitmap.get(), side: self.side }
    }

    fn take_slot(self: &Arc<Self>, observer: &Weak<dyn Observer>) -> Option<WakeSlot> {
        let WakeSlots { all, free } = &mut *self.slots.lock();
        if free.is_empty() && all.len() < WAKE_SLOTS {
            free.push(all.len() as u16);
            all.push(None);
        }
        let index = free.pop()?;
        all[usize::from(index)] = Some(SlotUser { observer: observer.clone(), stamp: None });
        Some(WakeSlot { peer: self.clone(), index })
    }

    fn collect(&self, arrivals: &mut Arrivals) {
        self.bitmap().collect(|mark| {
            let found = self.slots.lock().all.get(mark / 2).and_then(|slot| {
                let SlotUser { observer, stamp } = slot.as_ref()?;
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

/// Wakes the other end of one lane.
#[derive(Clone)]
pub struct PeerWaker {
    peer: Arc<Peer>,
    /// The two marks of the slot that the lane has on the peer's side.
    for_data: Mark,
    for_attention: Mark,
}

impl PeerWaker {
    pub fn new(peer: Arc<Peer>, slot: u16) -> Self {
        let [for_data, for_attention] =
            [0, 1].map(|kind| Mark::new(peer.side.other(), usize::from(slot) * 2 + kind));
        Self { peer, for_data, for_attention }
    }

    /// A reader that waits on several sockets reports them in the order of their bytes, and is told the time for that.
    #[inline(always)]
    pub fn wake_for_data(&self, lane: &Pages<'_>, side: Side, attention: Attention) {
        if attention.wants_times() {
            lane.word(side.woken_at()).store(clock::nanos(), Relaxed);
        }
        self.wake(&self.for_data);
    }

    #[inline(never)]
    pub fn wake_for_attention(&self) {
        self.wake(&self.for_attention);
    }

    #[inline(always)]
    fn wake(&self, mark: &Mark) {
        if self.peer.bitmap().set(mark) {
            // If this fails, the socket is full, and will wake the peer anyway.
            let _ = self.peer.socket.send_byte();
        }
    }
}

/// A lane's place in a wake bitmap. The peer is forgotten when its last slot is dropped.
pub struct WakeSlot {
    pub peer: Arc<Peer>,
    pub index: u16,
}

impl WakeSlot {
    /// Names the word by which this lane's arrivals are put in order with those of others.
    pub fn order_by(&self, memory: Arc<Mapping>, word: usize) {
        if let Some(user) = &mut self.peer.slots.lock().all[usize::from(self.index)] {
            user.stamp = Some((memory, word));
        }
    }
}

impl Drop for WakeSlot {
    fn drop(&mut self) {
        let peers = PEERS.get();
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
    /// An epoll set of every peer's wake-up socket.
    sockets: Lock<Option<OwnFd>>,
    /// A sleep has found that set readable.
    is_woken: AtomicBool,
    /// This is empty between uses. It is kept for its memory, and used only under the lock of `list`.
    arrivals: Lock<Arrivals>,
}

impl Peers {
    pub fn is_empty(&self) -> bool {
        self.list.lock().is_empty()
    }

    /// A slot in a wake bitmap that this process already shares with another. With a `name`, only that bitmap will do.
    pub fn join(
        &self,
        with: Credentials,
        name: Option<u64>,
        observer: &Weak<dyn Observer>,
    ) -> Option<WakeSlot> {
        let is_wanted = |peer: &&Arc<Peer>| {
            peer.credentials == with && !peer.is_gone() && name.is_none_or(|name| name == peer.name)
        };
        self.list.lock().iter().filter(is_wanted).find_map(|peer| peer.take_slot(observer))
    }

    /// Adds a peer with a new wake bitmap, and returns slot 0 of that.
    pub fn add(
        &self,
        name: u64,
        (bitmap, side): (Mapping, Side),
        socket: Port,
        observer: &Weak<dyn Observer>,
    ) -> Result<WakeSlot> {
        let (credentials, mut list) = (socket.credentials()?, self.list.lock());
        let mut sockets = self.sockets.lock();
        let set =
            sockets.take().map_or_else(|| OwnFd::open(|| epoll::create(epoll::CreateFlags::CLOEXEC)), Ok)?;
        let data = epoll::EventData::new_u64(socket.fd() as u64);
        epoll::add(sockets.insert(set), &socket, data, epoll::EventFlags::IN)?;
        drop(sockets);
        let bitmap = SharedPages::new(bitmap);
        let peer = Arc::new(Peer {
            name,
            credentials,
            bitmap,
            side,
            socket,
            is_gone: false.into(),
            slots: Lock::default(),
        });
        let slot = peer.take_slot(observer).ok_or(Errno::IO)?;
        list.push(peer);
        drop(list);
        progress::wake_fds_changed();
        Ok(slot)
    }

    fn unwatch(&self, peer: &Peer) {
        if let Some(sockets) = &*self.sockets.lock() {
            let _ = epoll::delete(sockets, &peer.socket);
        }
    }

    pub fn close_idle_descriptors(&self) {
        let list = self.list.lock();
        self.sockets.lock().take_if(|_| list.is_empty());
    }

    fn wake_fd(&self) -> Option<RawFd> {
        self.sockets.lock().as_ref().map(OwnFd::as_raw_fd)
    }

    /// Tells the lanes that have been marked.
    #[inline]
    pub fn collect(&self) {
        // This waits for another thread's collection, or a mark that the other has just cleared would be missed.
        self.collect_from(&self.list.lock());
    }

    #[inline]
    fn collect_from(&self, list: &[Arc<Peer>]) {
        let Some(first) = list.iter().position(|peer| peer.bitmap().has_marks()) else { return };
        let mut arrivals = self.arrivals.lock();
        for peer in list[first..].iter().filter(|peer| peer.bitmap().has_marks()) {
            peer.collect(&mut arrivals);
        }
        // epoll reports sockets in the order in which their bytes were written.
        arrivals.sort_unstable_by_key(|(time, _)| *time);
        arrivals.drain(..).for_each(|(_, observer)| observer.handle_data());
    }

    /// Asks every peer for a wake-up, and adds the descriptor that will show one to `wake_fds`.
    pub fn arm(&self, wake_fds: &mut PollSet) {
        let (list, Some(wake_fd)) = (self.list.lock(), self.wake_fd()) else { return };
        if self.is_woken.swap(false, SeqCst) {
            self.drain_sockets(&list);
        }
        list.iter().for_each(|peer| peer.bitmap().fall_asleep());
        self.collect_from(&list);
        wake_fds.push(kernel::interest(wake_fd, POLLIN));
    }

    /// Drains up to 64 peers' wake-up sockets. Any others stay readable, so the next sleep returns at once.
    fn drain_sockets(&self, list: &[Arc<Peer>]) {
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; 64];
        // rustix's `epoll::wait` leaves an argument of the system call unset, which valgrind reports.
        let ready = self.sockets.lock().as_ref().map(|set| kernel::epoll_now(set.as_raw_fd(), &mut events));
        let Some(Ok(count)) = ready else { return };
        let peer_of =
            |event: &libc::epoll_event| list.iter().find(|peer| peer.socket.fd() as u64 == { event.u64 });
        for peer in events[..count].iter().filter_map(peer_of) {
            if !matches!(peer.socket.skip(), Ok(()) | Err(Errno::AGAIN)) {
                peer.is_gone.store(true, SeqCst);
                self.unwatch(peer);
                peer.slots.lock().all.iter().flatten().for_each(|user| tell_change(&user.observer));
            }
        }
    }

    pub fn acknowledge(&self, polled: &[pollfd]) {
        let wake_fd = self.wake_fd();
        if polled.iter().any(|fd| Some(fd.fd) == wake_fd && fd.revents != 0) {
            self.is_woken.store(true, SeqCst);
        }
    }
}
