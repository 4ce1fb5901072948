//! A lane's two rings, and its calls to the peer.

use std::sync::Arc;

use super::peer::WakeSlot;
use crate::lane::link::Link;
use crate::proto::lane::ring::{self, End};
use crate::proto::lane::{Notes, View, WINDOW};
use crate::proto::parts::{window, window_mut};
use crate::rdma::{Description, Take};
use crate::sys::clock;
use crate::sys::shared::{Mapping, Probe};

const RINGS_END: usize = ring::HEADER + 2 * WINDOW;
/// Each direction's extension is as large as Linux lets a send buffer grow by default. It takes memory only when used.
const EXTENSION: usize = 4 << 20;
/// The extensions start on a page boundary, whatever the size of a page.
const EXTENSIONS_START: usize = RINGS_END.next_multiple_of(64 << 10);

pub const fn mapping_len(has_extensions: bool) -> usize {
    if has_extensions { EXTENSIONS_START + 2 * EXTENSION } else { RINGS_END }
}

pub struct ShmLink {
    end: End<Arc<Mapping>>,
    slot: WakeSlot,
    their_slot: u16,
    /// Room to recall a grown lane's bytes, which the heap's reserve could not give. It is empty until the lane grows.
    for_recall: Vec<u8>,
    has_used_extension: bool,
}

impl ShmLink {
    pub fn new(memory: Mapping, is_host: bool, slot: WakeSlot, their_slot: u16) -> Self {
        let extension = if memory.size() == mapping_len(true) { EXTENSION } else { 0 };
        let end = End::new(Arc::new(memory), is_host, WINDOW).with_extensions(EXTENSIONS_START, extension);
        slot.order_by(end.memory().clone(), end.peer_stamp());
        Self { end, slot, their_slot, for_recall: Vec::new(), has_used_extension: false }
    }

    #[inline]
    fn make_calls(&mut self) {
        let calls = self.end.poll_calls();
        if calls.for_data {
            self.end.stamp_call(clock::nanos());
            self.slot.peer.call(self.their_slot, false);
        }
        if calls.for_attention {
            self.slot.peer.call(self.their_slot, true);
        }
    }
}

impl Drop for ShmLink {
    fn drop(&mut self) {
        self.end.leave();
        self.make_calls();
    }
}

impl Link for ShmLink {
    fn has_news(&self) -> bool {
        self.end.has_news()
    }

    fn view(&mut self) -> View {
        if self.slot.peer.is_gone() {
            self.end.handle_desertion();
        }
        self.end.view()
    }

    fn is_down(&self) -> bool {
        false
    }

    fn is_unreliable(&self) -> bool {
        false
    }

    fn publish(&mut self, notes: Notes) {
        self.end.publish(notes);
        self.make_calls();
    }

    fn lose(&mut self) {
        self.end.handle_desertion();
    }

    fn check_peer(&mut self) {
        if self.slot.peer.has_hung_up() {
            self.end.handle_desertion();
        }
    }

    fn want(&self, data: bool, room: bool) {
        self.end.want(data, room);
    }

    fn probe(&self, for_data: bool) -> Option<Probe> {
        let (word, seen, next) = if for_data { self.end.next_data() } else { self.end.next_room() };
        Some(Probe { memory: self.end.memory().clone(), word, seen, next })
    }

    fn write(&mut self, data: &[&[u8]], skip: usize, limit: usize) -> usize {
        let mut sent = 0;
        for part in window(data, skip, limit) {
            let len = self.end.write(part);
            sent += len;
            if len < part.len() {
                break;
            }
        }
        if sent > 0 {
            self.end.commit();
            self.make_calls();
        }
        sent
    }

    fn is_writable(&mut self) -> bool {
        let enough = self.end.writable_room();
        self.end.room(enough) >= enough
    }

    fn acknowledged(&mut self) -> u32 {
        self.end.room(usize::MAX);
        self.end.acknowledged()
    }

    fn has_unconsumed(&mut self) -> Option<bool> {
        Some(self.end.room(usize::MAX) < self.end.window())
    }

    fn grow(&mut self, limit: usize) -> usize {
        let limit = limit.min(self.end.extension().1);
        if limit > self.end.window() && self.for_recall.try_reserve_exact(limit).is_ok() {
            self.end.grow(limit);
            self.has_used_extension = true;
        }
        self.end.window()
    }

    fn trim(&mut self) -> bool {
        if self.has_used_extension && self.has_unconsumed() == Some(false) {
            let (start, len) = self.end.extension();
            self.end.memory().discard(start, len);
            self.end.shrink();
            (self.for_recall, self.has_used_extension) = (Vec::new(), false);
        }
        !self.has_used_extension
    }

    fn recall(&mut self) -> Vec<u8> {
        let mut bytes = std::mem::take(&mut self.for_recall);
        bytes.resize(self.end.unacknowledged(), 0);
        self.end.recall(&mut bytes);
        bytes
    }

    fn unread(&mut self) -> usize {
        self.end.unread(usize::MAX)
    }

    fn read(&mut self, into: &mut [&mut [u8]], skip: usize, take: Take) -> usize {
        let wanted = into.iter().map(|part| part.len()).sum::<usize>() - skip;
        let (mut got, unread) = (0, self.end.unread(wanted));
        for part in window_mut(into, skip, unread) {
            if take.copy {
                self.end.peek(got, part);
            }
            got += part.len();
        }
        if got > 0 && take.consume {
            got = if self.end.consume(got) { got } else { 0 };
            self.make_calls();
        }
        got
    }

    fn skip(&mut self) {
        self.end.skip();
    }

    fn description(&self) -> Option<&Description> {
        None
    }
}
