//! A lane's link over shared memory. It owns the data plane's two halves, and lends them out while the lane is steady.

use std::os::fd::RawFd;
use std::sync::{Arc, Weak};

use super::slot::Slot;
use super::space::Blocks;
use crate::lane::link::{Link, Observer, Reads};
use crate::lane::rx::{RECEIVERS, Rx};
use crate::lane::traffic::{LaneCounter, Traffic, Way};
use crate::lane::tx::{SENDERS, Tx};
use crate::proto::lane::chain::{Block, End, Place, Reader, Request, Windows, Writer};
use crate::proto::lane::group::arena::{self, SMALL_BLOCK};
use crate::proto::lane::{LaneStatus, View, WINDOW};
use crate::proto::parts::{window, window_mut};
use crate::rdma::Take;
use crate::runtime::short_spin::ShortSpin;
use crate::sys::Result;
use crate::sys::futex::Futex;
use crate::sys::lease::Lease;
use crate::sys::shared::{Pages, Probe};

/// The largest window is as much as Linux lets a send buffer grow to by default.
const WINDOWS: Windows = Windows { usual: WINDOW as u32, largest: 4 << 20 };
/// A write of up to this many bytes is never split, as on loopback.
const WHOLE_WRITE: usize = 4096;
/// A lane takes small blocks until it has this many.
const SMALL_BLOCKS: usize = 2;

/// The lane that a link is for.
#[derive(Clone)]
pub struct Owner {
    pub observer: Weak<dyn Observer>,
    pub traffic: Arc<Traffic>,
}

pub struct ShmLink {
    tx: Lease<Tx>,
    rx: Lease<Rx>,
    slot: Slot,
    published: LaneStatus,
    /// The group has this lane on its list of those with large blocks.
    is_holder: bool,
    /// Room to recall a grown lane's bytes, which the heap's reserve could not give. It is empty until the lane grows.
    for_recall: Vec<u8>,
}

impl ShmLink {
    pub fn new(slot: Slot, owner: &Owner) -> Self {
        let tx = Tx {
            chain: Writer::new(slot.header, WINDOWS),
            memory: slot.memory.clone(),
            waker: slot.waker.clone(),
            counter: LaneCounter::new(owner.traffic.clone()),
            lane: owner.observer.clone(),
        };
        let rx = Rx {
            chain: Reader::new(slot.header, WINDOWS),
            memory: slot.memory.clone(),
            waker: slot.waker.clone(),
            counter: LaneCounter::new(owner.traffic.clone()),
            spin: ShortSpin::new(),
            reads: Reads::default(),
        };
        let (tx, rx, published) = (Lease::new(tx), Lease::new(rx), LaneStatus::default());
        Self { tx, rx, slot, published, is_holder: false, for_recall: Vec::new() }
    }

    fn end(&mut self) -> End<'_, Pages<'_>> {
        let (writer, reader) = (&mut self.tx.reclaim().chain, &mut self.rx.reclaim().chain);
        End { memory: self.slot.memory.get(), writer, reader }
    }

    /// Moves to the group's largest mapping. False if the lane has that already.
    #[cold]
    fn follow_growth(&mut self) -> bool {
        let memory = self.slot.group.space().memory.clone();
        let has_grown = memory.size() > self.slot.memory.size();
        self.tx.reclaim().memory = memory.clone();
        self.rx.reclaim().memory = memory.clone();
        self.slot.memory = memory;
        has_grown
    }

    /// Takes blocks until there is room for `len` bytes, as far as the window and the group allow. Returns the room.
    fn provide(&mut self, len: usize) -> usize {
        let chain = &mut self.tx.reclaim().chain;
        chain.recycle(&self.slot.memory.get());
        let wanted = len.min(chain.window_room());
        loop {
            let chain = &mut self.tx.reclaim().chain;
            let missing = wanted.saturating_sub(chain.block_room());
            let is_large = missing > SMALL_BLOCK || chain.blocks().len() >= SMALL_BLOCKS;
            let Some(block) = (missing > 0).then(|| self.slot.group.take_block(is_large)).flatten() else {
                return wanted - missing;
            };
            self.add_block(block);
        }
    }

    fn add_block(&mut self, block: Block) {
        if block.start as usize >= self.slot.memory.size() {
            self.follow_growth();
        }
        let tx = self.tx.reclaim();
        tx.chain.add_block(block);
        if arena::is_large(block) && !std::mem::replace(&mut self.is_holder, true) {
            self.slot.group.add_holder(tx.lane.clone());
        }
    }

    /// Gives the group back the spare blocks for which `is_chosen` holds. Returns whether no such block is left.
    fn release(&mut self, is_chosen: impl Fn(Block) -> bool) -> bool {
        let (chain, mut released) = (&mut self.tx.reclaim().chain, Blocks::new());
        chain.recycle(&self.slot.memory.get());
        chain.release_spares(|block| is_chosen(block).then(|| released.push(block)).is_some());
        if chain.window() == WINDOW {
            self.for_recall = Vec::new();
        }
        self.slot.group.free_blocks(released);
        !chain.blocks().any(is_chosen)
    }

    fn commit(&mut self) {
        let (tx, memory) = (self.tx.reclaim(), self.slot.memory.get());
        let attention = tx.chain.commit(&memory);
        if let Some(requests) = self.slot.header.take_requests(&memory, attention, Request::FOR_DATA) {
            tx.waker.wake(memory, requests);
        }
    }

    /// Copies out, or passes over, the next `len` bytes. Returns where they end, unless the chain leads out of the memory.
    fn walk(&mut self, into: &mut [&mut [u8]], skip: usize, len: usize, copies: bool) -> Option<Place> {
        let (mut place, memory) = (self.rx.reclaim().chain.place(), self.slot.memory.get());
        let is_whole = if copies {
            window_mut(into, skip, len).all(|part| place.copy(&memory, part))
        } else {
            place.pass(&memory, len)
        };
        is_whole.then_some(place)
    }
}

impl Drop for ShmLink {
    fn drop(&mut self) {
        self.release(|_| true);
        self.slot.blocks = self.tx.reclaim().chain.blocks().collect();
        // Neither half may be in use once the slot has been left.
        self.rx.reclaim();
    }
}

impl Link for ShmLink {
    fn lend(&mut self, [reads_at, writes_at]: [Option<RawFd>; 2]) {
        self.tx.reclaim().counter.find_status_row(Way::Out);
        self.rx.reclaim().counter.find_status_row(Way::In);
        self.tx.lend(writes_at.and_then(|fd| SENDERS.slot(fd)));
        self.rx.lend(reads_at.and_then(|fd| RECEIVERS.slot(fd)));
    }

    fn reclaim(&mut self) -> Reads {
        self.tx.reclaim();
        std::mem::take(&mut self.rx.reclaim().reads)
    }

    fn is_within_process(&self) -> bool {
        self.slot.group.is_this_process()
    }

    fn has_news(&self) -> bool {
        let (Some(tx), Some(rx)) = (self.tx.get(), self.rx.get()) else { return true };
        rx.chain.has_news(&self.slot.memory.get()) || tx.chain.is_spoiled()
    }

    fn view(&mut self) -> View {
        if self.slot.group.is_gone() {
            self.lose();
        }
        self.end().view()
    }

    fn publish(&mut self, status: LaneStatus) {
        self.end().publish(status);
        if status.only_opens(std::mem::replace(&mut self.published, status)) {
            self.slot.waker.wake_if_asked(self.slot.memory.get(), Request::FOR_ROOM);
        } else {
            self.slot.waker.wake_in_any_case(self.slot.memory.get());
        }
    }

    fn lose(&mut self) {
        self.rx.reclaim().chain.handle_desertion();
    }

    fn check_peer(&mut self) {
        if self.slot.group.has_hung_up() {
            self.lose();
        }
    }

    fn want(&self, way: Way) {
        let request = if way == Way::In { Request::MARK_FOR_DATA } else { Request::MARK_FOR_ROOM };
        self.slot.header.request(&self.slot.memory.get(), request);
    }

    fn futex(&self, way: Way) -> Option<Futex> {
        let request = if way == Way::In { Request::FUTEX_FOR_DATA } else { Request::FUTEX_FOR_ROOM };
        let Slot { header, memory, .. } = &self.slot;
        let value = header.request(&memory.get(), request);
        Some(Futex::new(memory.mapping().clone(), header.futexes()[1], value, request.0))
    }

    fn probe(&self, way: Way) -> Option<Probe> {
        let (word, seen, next) = if way == Way::In {
            self.rx.get()?.chain.next_data()
        } else {
            let chain = &self.tx.get()?.chain;
            (chain.room_word(), chain.acknowledged(), chain.room_word())
        };
        Some(Probe { memory: self.slot.memory.mapping().clone(), word, seen, next })
    }

    fn has_buffer(&mut self) -> bool {
        let chain = &mut self.tx.reclaim().chain;
        chain.recycle(&self.slot.memory.get());
        chain.block_room() >= WHOLE_WRITE
            || !chain.is_window_open(&self.slot.memory.get())
            || self.slot.group.has_free_chunk()
    }

    fn write(&mut self, data: &[&[u8]], skip: usize, limit: usize) -> usize {
        let len = data.iter().map(|part| part.len()).sum::<usize>() - skip;
        let room = self.provide(len.min(limit));
        if room == 0 || (room < len && len <= WHOLE_WRITE) {
            return 0;
        }
        let (chain, memory) = (&mut self.tx.reclaim().chain, self.slot.memory.get());
        let mut sent = 0;
        for part in window(data, skip, room) {
            let len = chain.write(&memory, part);
            sent += len;
            if len < part.len() {
                break;
            }
        }
        self.commit();
        sent
    }

    fn write_file(&mut self, file: RawFd, offset: u64, limit: usize) -> Option<Result<usize>> {
        if self.provide(limit) == 0 {
            return None;
        }
        let (chain, memory) = (&mut self.tx.reclaim().chain, self.slot.memory.get());
        let (at, run) = chain.next_run(&memory)?;
        let sent = memory.read_file(at, run.min(limit), file, offset).inspect(|len| chain.advance(*len));
        self.commit();
        Some(sent)
    }

    /// A lane counts as writable even without a buffer, since its next write then goes to TCP.
    fn is_writable(&mut self) -> bool {
        self.tx.reclaim().chain.is_window_open(&self.slot.memory.get())
    }

    fn acknowledged(&mut self) -> u32 {
        let chain = &mut self.tx.reclaim().chain;
        chain.look_for_room(&self.slot.memory.get());
        chain.acknowledged()
    }

    fn has_unconsumed(&mut self) -> Option<bool> {
        Some(self.unconsumed() > 0)
    }

    fn unconsumed(&mut self) -> usize {
        self.acknowledged();
        self.tx.reclaim().chain.unacknowledged()
    }

    fn grow(&mut self, limit: usize) -> usize {
        let (chain, limit) = (&mut self.tx.reclaim().chain, limit.min(WINDOWS.largest as usize));
        if limit > chain.window() && self.for_recall.try_reserve_exact(limit).is_ok() {
            chain.grow(limit);
        }
        chain.window()
    }

    fn release_large_buffers(&mut self) -> bool {
        self.is_holder = !self.release(arena::is_large);
        !self.is_holder
    }

    fn trim(&mut self) -> bool {
        self.release(|_| true)
    }

    fn recall(&mut self) -> Vec<u8> {
        let (chain, mut bytes) = (&self.tx.reclaim().chain, std::mem::take(&mut self.for_recall));
        bytes.resize(chain.unacknowledged(), 0);
        chain.recall(&self.slot.memory.get(), &mut bytes);
        bytes
    }

    fn unread(&mut self) -> usize {
        self.rx.reclaim().chain.unread(&self.slot.memory.get(), usize::MAX)
    }

    fn read(&mut self, into: &mut [&mut [u8]], skip: usize, take: Take) -> usize {
        let wanted = into.iter().map(|part| part.len()).sum::<usize>() - skip;
        let len = wanted.min(self.rx.reclaim().chain.unread(&self.slot.memory.get(), wanted));
        let place = loop {
            match self.walk(into, skip, len, take.copy) {
                Some(place) => break place,
                None if self.follow_growth() => {}
                None => {
                    self.rx.reclaim().chain.spoil();
                    return 0;
                }
            }
        };
        let (rx, memory) = (self.rx.reclaim(), self.slot.memory.get());
        if len > 0 && take.consume {
            if !rx.chain.consume(&memory, len, place) {
                rx.counter.traffic.note_vain_copy(len);
                return 0;
            } else if let Some(requests) = rx.chain.take_room_requests(&memory) {
                rx.waker.wake(memory, requests);
            }
        }
        len
    }

    fn skip(&mut self) {
        self.rx.reclaim().chain.skip(&self.slot.memory.get());
    }
}
