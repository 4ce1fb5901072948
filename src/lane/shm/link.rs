//! A lane's link over shared memory. It owns the data plane's two halves, and lends them out while the lane is steady.

use std::os::fd::RawFd;
use std::sync::{Arc, Weak};

use super::peer::{PeerWaker, WakeSlot};
use crate::lane::link::{Link, Observer, Reads};
use crate::lane::rx::{RECEIVERS, Rx};
use crate::lane::traffic::{LaneCounter, Traffic, Way};
use crate::lane::tx::{SENDERS, Tx};
use crate::proto::lane::ring::{End, HEADER, Reader, Side, Sizes, Writer};
use crate::proto::lane::{LaneStatus, View, WINDOW};
use crate::proto::parts::{window, window_mut};
use crate::rdma::{Description, Take};
use crate::runtime::short_spin::ShortSpin;
use crate::sys::lease::Lease;
use crate::sys::shared::{Mapping, Pages, Probe, SharedPages};

const RINGS_END: usize = HEADER + 2 * WINDOW;
/// Each direction's extension is as large as Linux lets a send buffer grow by default. It takes memory only when used.
const EXTENSION: usize = 4 << 20;
/// The extensions start on a page boundary, whatever the size of a page.
const EXTENSIONS_START: usize = RINGS_END.next_multiple_of(64 << 10);

pub const fn mapping_len(has_extensions: bool) -> usize {
    if has_extensions { EXTENSIONS_START + 2 * EXTENSION } else { RINGS_END }
}

/// The lane that a link is for.
#[derive(Clone)]
pub struct Owner {
    pub observer: Weak<dyn Observer>,
    pub traffic: Arc<Traffic>,
}

pub struct ShmLink {
    tx: Lease<Tx>,
    rx: Lease<Rx>,
    memory: SharedPages,
    side: Side,
    slot: WakeSlot,
    /// Room to recall a grown lane's bytes, which the heap's reserve could not give. It is empty until the lane grows.
    for_recall: Vec<u8>,
    has_used_extension: bool,
}

impl ShmLink {
    pub fn new(memory: Mapping, side: Side, slot: WakeSlot, their_slot: u16, owner: &Owner) -> Self {
        let extension = if memory.size() == mapping_len(true) { EXTENSION } else { 0 };
        let sizes = Sizes { ring: WINDOW, extensions_start: EXTENSIONS_START, extension };
        let (memory, waker) = (SharedPages::new(memory), PeerWaker::new(slot.peer.clone(), their_slot));
        slot.order_by(memory.mapping().clone(), side.other().woken_at());
        let tx = Tx {
            ring: Writer::new(side, sizes),
            memory: memory.clone(),
            waker: waker.clone(),
            counter: LaneCounter::new(owner.traffic.clone()),
            lane: owner.observer.clone(),
        };
        let rx = Rx {
            ring: Reader::new(side, sizes),
            memory: memory.clone(),
            waker,
            counter: LaneCounter::new(owner.traffic.clone()),
            spin: ShortSpin::new(),
            reads: Reads::default(),
        };
        let (tx, rx) = (Lease::new(tx), Lease::new(rx));
        Self { tx, rx, memory, side, slot, for_recall: Vec::new(), has_used_extension: false }
    }

    fn end(&mut self) -> End<'_, Pages<'_>> {
        End {
            memory: self.memory.get(),
            writer: &mut self.tx.reclaim().ring,
            reader: &mut self.rx.reclaim().ring,
        }
    }
}

impl Drop for ShmLink {
    fn drop(&mut self) {
        self.end().leave();
        self.tx.reclaim().waker.wake_for_attention();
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
        self.slot.peer.is_this_process()
    }

    fn has_news(&self) -> bool {
        let (Some(tx), Some(rx)) = (self.tx.get(), self.rx.get()) else { return true };
        rx.ring.has_news(&self.memory.get()) || tx.ring.is_spoiled()
    }

    fn view(&mut self) -> View {
        if self.slot.peer.is_gone() {
            self.lose();
        }
        self.end().view()
    }

    fn is_down(&self) -> bool {
        false
    }

    fn is_unreliable(&self) -> bool {
        false
    }

    fn publish(&mut self, status: LaneStatus) {
        self.end().publish(status);
        self.tx.reclaim().waker.wake_for_attention();
    }

    fn lose(&mut self) {
        self.rx.reclaim().ring.handle_desertion();
    }

    fn check_peer(&mut self) {
        if self.slot.peer.has_hung_up() {
            self.lose();
        }
    }

    fn want(&self, data: bool, room: bool) {
        self.side.want(&self.memory.get(), data, room);
    }

    fn want_order(&self) {
        self.side.want_times(&self.memory.get());
    }

    fn probe(&self, for_data: bool) -> Option<Probe> {
        let (word, seen, next) = if for_data {
            self.rx.get()?.ring.next_data()
        } else {
            let ring = &self.tx.get()?.ring;
            (ring.room_word(), ring.acknowledged(), ring.room_word())
        };
        Some(Probe { memory: self.memory.mapping().clone(), word, seen, next })
    }

    fn write(&mut self, data: &[&[u8]], skip: usize, limit: usize) -> usize {
        let (tx, memory) = (self.tx.reclaim(), self.memory.get());
        let mut sent = 0;
        for part in window(data, skip, limit) {
            let len = tx.ring.write(&memory, part);
            sent += len;
            if len < part.len() {
                break;
            }
        }
        if sent > 0 {
            let attention = tx.ring.commit(&memory);
            if attention.takes_wake_up(&memory, self.side) {
                tx.waker.wake_for_data(&memory, self.side, attention);
            }
        }
        sent
    }

    fn is_writable(&mut self) -> bool {
        self.tx.reclaim().ring.is_writable(&self.memory.get())
    }

    fn acknowledged(&mut self) -> u32 {
        let ring = &mut self.tx.reclaim().ring;
        ring.look_for_room(&self.memory.get());
        ring.acknowledged()
    }

    fn has_unconsumed(&mut self) -> Option<bool> {
        self.acknowledged();
        Some(self.tx.reclaim().ring.unacknowledged() > 0)
    }

    fn grow(&mut self, limit: usize) -> usize {
        let ring = &mut self.tx.reclaim().ring;
        let limit = limit.min(ring.extension().1);
        if limit > ring.window() && self.for_recall.try_reserve_exact(limit).is_ok() {
            ring.grow(&self.memory.get(), limit);
            self.has_used_extension = true;
        }
        ring.window()
    }

    fn trim(&mut self) -> bool {
        if self.has_used_extension && self.has_unconsumed() == Some(false) {
            let ring = &mut self.tx.reclaim().ring;
            let (start, len) = ring.extension();
            self.memory.mapping().discard(start, len);
            ring.shrink();
            self.for_recall = Vec::new();
            self.has_used_extension = false;
        }
        !self.has_used_extension
    }

    fn recall(&mut self) -> Vec<u8> {
        let (ring, mut bytes) = (&self.tx.reclaim().ring, std::mem::take(&mut self.for_recall));
        bytes.resize(ring.unacknowledged(), 0);
        ring.recall(&self.memory.get(), &mut bytes);
        bytes
    }

    fn unread(&mut self) -> usize {
        self.rx.reclaim().ring.unread(&self.memory.get(), usize::MAX)
    }

    fn read(&mut self, into: &mut [&mut [u8]], skip: usize, take: Take) -> usize {
        let (rx, memory) = (self.rx.reclaim(), self.memory.get());
        let wanted = into.iter().map(|part| part.len()).sum::<usize>() - skip;
        let (mut got, unread) = (0, rx.ring.unread(&memory, wanted));
        for part in window_mut(into, skip, unread) {
            if take.copy {
                rx.ring.peek(&memory, got, part);
            }
            got += part.len();
        }
        if got > 0 && take.consume {
            let Some(wakes_sender) = rx.ring.consume(&memory, got) else { return 0 };
            if wakes_sender {
                rx.waker.wake_for_attention();
            }
        }
        got
    }

    fn skip(&mut self) {
        self.rx.reclaim().ring.skip();
    }

    fn description(&self) -> Option<&Description> {
        None
    }
}
