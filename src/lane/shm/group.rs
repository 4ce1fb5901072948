//! A link group: the memory and the wake-up socket that this process shares with one other, for all their lanes.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{MutexGuard, Weak};

use super::space::{Blocks, Space};
use crate::lane::link::Observer;
use crate::proto::lane::chain::{Block, Side};
use crate::proto::lane::group::arena::CHUNK;
use crate::proto::lane::group::directory::{self, News, SlotId};
use crate::proto::lane::group::wake_bitmap::{Mark, WakeBitmap};
use crate::runtime::{progress, spin_budget};
use crate::sys::own_fd::{self, OwnFd};
use crate::sys::packet::{Credentials, Port};
use crate::sys::process::{self, PerProcess};
use crate::sys::shared::{self, Mapping, Pages, SharedPages};
use crate::sys::{Lock, Result, kernel};

/// The length of a group's memfd, and so the most that its lanes can hold between them.
pub const FILE_LEN: usize = 256 << 20;
/// How much of that is mapped at first, and at most. The second figure of each is for a process that pays even for
/// pages that it never touches.
const FIRST_LEN: [usize; 2] = [4 << 20, 12 * CHUNK];
const LARGEST_LEN: [usize; 2] = [FILE_LEN, 16 << 20];
const GROWTH: usize = 4;
/// Before a lane touches new pages, this many others are asked for blocks that they have finished with.
const HOLDERS_ASKED: usize = 4;

/// Whether the progress thread is calling [`Group::tend`] at intervals.
pub static IS_TENDING: PerProcess<AtomicBool> = PerProcess::new();

pub fn start_tending() {
    let is_tending = IS_TENDING.get();
    if !is_tending.load(SeqCst) && !is_tending.swap(true, SeqCst) {
        progress::kick();
    }
}

/// The two sides of a group have different names for it, since one process may be both.
pub fn other_name(name: u64) -> u64 {
    name ^ 2
}

pub struct Group {
    /// This side's name for the group. See [`other_name`].
    pub name: u64,
    /// This tells the group from the process's others. The name cannot, since a peer may have chosen it.
    pub serial: u64,
    pub side: Side,
    /// The peer, as it was when it made its end of the socket.
    pub credentials: Credentials,
    /// The user that the peer takes this process for.
    own_user: u32,
    socket: Port,
    file: OwnFd,
    /// The first mapping, for the wake bitmap.
    first_pages: SharedPages,
    is_gone: AtomicBool,
    space: Lock<Space>,
}

/// Maps the start of a group's memory. It `is_sparse` if untouched pages cost neither process anything.
pub fn map_first(file: &OwnFd, is_sparse: bool) -> Result<Mapping> {
    Mapping::start_of(file, FIRST_LEN[usize::from(!is_sparse)])
}

impl Group {
    pub fn new(
        name: u64,
        side: Side,
        (socket, credentials): (Port, Credentials),
        file: OwnFd,
        memory: Mapping,
    ) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let first_pages = SharedPages::new(memory);
        Self {
            name,
            serial: NEXT.fetch_add(1, SeqCst),
            side,
            credentials,
            own_user: rustix::process::geteuid().as_raw(),
            socket,
            file,
            space: Lock::new(Space::new(side, first_pages.clone())),
            first_pages,
            is_gone: AtomicBool::new(false),
        }
    }

    pub fn space(&self) -> MutexGuard<'_, Space> {
        self.space.lock()
    }

    pub fn socket(&self) -> &Port {
        &self.socket
    }

    pub fn fd(&self) -> RawFd {
        self.socket.fd()
    }

    /// Whether a sleep has found the peer's end of the socket closed. The peer has then ended, or has no lane here.
    pub fn is_gone(&self) -> bool {
        self.is_gone.load(SeqCst)
    }

    pub fn set_gone(&self) {
        self.is_gone.store(true, SeqCst);
    }

    /// Asks the kernel the same.
    pub fn has_hung_up(&self) -> bool {
        kernel::events_now(self.fd(), 0) & libc::POLLHUP != 0
    }

    pub fn is_this_process(&self) -> bool {
        self.credentials.process as i32 == process::pid()
    }

    /// Whether the group may take further lanes. See [`Self::follow_credentials`].
    pub fn is_open(&self) -> bool {
        !self.is_gone() && !shared::has_last_seal(&self.file)
    }

    /// A process that has become another user must not go on joining the old user's connections. It says so with a
    /// seal, since nothing can take that off again.
    pub fn follow_credentials(&self) {
        if rustix::process::geteuid().as_raw() != self.own_user {
            shared::add_last_seal(&self.file);
        }
    }

    #[inline(always)]
    pub fn bitmap(&self) -> WakeBitmap<Pages<'_>> {
        WakeBitmap { memory: self.first_pages.get(), side: self.side }
    }

    pub fn peer_mark(&self, slot: SlotId, news: News) -> Mark {
        Mark::new(self.side.other(), slot.mark(news))
    }

    /// Sets one of the peer's marks, and wakes the peer if it sleeps.
    #[inline(always)]
    pub fn wake(&self, mark: &Mark) {
        if self.bitmap().set(mark) {
            spin_budget::note_peer_woken();
            // If this fails, the socket is full, and will wake the peer anyway.
            let _ = self.socket.send_byte();
        }
    }

    /// Takes a block for a lane, whose lock the caller holds. There is none if this side's half of the memory is full.
    pub fn take_block(&self, is_large: bool) -> Option<Block> {
        if is_large {
            self.gather_blocks();
        }
        let space = &mut *self.space();
        let block = if is_large { space.arena.take_large() } else { space.arena.take_small() };
        self.grow_if_low(space);
        block
    }

    pub fn free_blocks(&self, blocks: Blocks) {
        if !blocks.is_empty() {
            let mut space = self.space();
            blocks.into_iter().for_each(|block| space.arena.free(block));
            start_tending();
        }
    }

    /// Whether [`Self::take_block`] would give a block of either size.
    pub fn has_free_chunk(&self) -> bool {
        let has_any = || self.space().arena.free_chunks() > 0;
        has_any() || {
            self.gather_blocks();
            has_any()
        }
    }

    /// Tries to make sure that there is a free chunk which has its pages.
    fn gather_blocks(&self) {
        for _ in 0..HOLDERS_ASKED {
            let mut space = self.space();
            space.reap(1);
            if space.arena.has_warm_chunk() {
                return;
            }
            drop(space);
            self.ask_holder();
        }
    }

    /// Notes that a lane has large blocks, which it will be asked to give back.
    pub fn add_holder(&self, holder: Weak<dyn Observer>) {
        self.space().holders.push_back(holder);
        start_tending();
    }

    /// Has the lane that was asked longest ago give back what it can.
    fn ask_holder(&self) {
        let Some(holder) = self.space().holders.pop_front() else { return };
        if holder.upgrade().is_some_and(|lane| !lane.release_buffers()) {
            self.space().holders.push_back(holder);
        }
    }

    /// Maps more of the memory before it runs out. The new part is used only once the peer has mapped it too.
    pub fn grow_if_low(&self, space: &mut Space) {
        if space.arena.is_running_low() && space.memory.size() == space.arena.limit() {
            self.map_more(space);
        }
    }

    fn map_more(&self, space: &mut Space) {
        let len = space.memory.size() * GROWTH;
        let is_allowed = !space.is_full_grown && len <= LARGEST_LEN[usize::from(!shared::is_sparse_free())];
        let Some(Ok(memory)) = is_allowed.then(|| Mapping::start_of(&self.file, len)) else {
            space.is_full_grown = true;
            return;
        };
        space.memory = SharedPages::new(memory);
        directory::publish_mapped(&space.memory.get(), self.side, len);
        self.wake(&self.peer_mark(SlotId::GROUP, News::Other));
    }

    /// The peer has mapped more, either to ask for it or in answer.
    pub fn follow_growth(&self, space: &mut Space) {
        let theirs = directory::mapped(&self.first_pages.get(), self.side.other());
        if theirs > space.memory.size() {
            self.map_more(space);
        }
        if theirs >= space.memory.size() && space.memory.size() > space.arena.limit() {
            space.arena.extend(space.memory.size());
        }
    }

    /// Gives idle memory back. The caller holds no lock. Returns whether there may be more of that to do later.
    pub fn tend(&self) -> bool {
        let count = self.space().holders.len();
        for _ in 0..count {
            self.ask_holder();
        }
        let mut space = self.space();
        let (is_vacating, memory) = (space.reap(usize::MAX), space.memory.clone());
        let mut may_discard = None;
        space.arena.cool(|chunk| {
            // Under strict overcommit the kernel might refuse the page later, with a SIGBUS.
            if *may_discard.get_or_insert_with(|| !own_fd::opening_own_fds(shared::may_refuse_pages)) {
                memory.mapping().discard(chunk, CHUNK);
            }
        });
        space.idle_ticks += u32::from(space.in_use == 0);
        is_vacating || space.in_use == 0 || !space.holders.is_empty() || space.arena.has_warm_chunk()
    }
}
