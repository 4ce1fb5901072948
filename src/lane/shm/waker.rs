//! Wakes the other end of one shared-memory lane, in the way that it has asked for.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::group::Group;
use crate::proto::lane::chain::{Header, Request};
use crate::proto::lane::group::directory::{News, SlotId};
use crate::proto::lane::group::wake_bitmap::Mark;
use crate::runtime::spin_budget;
use crate::sys::shared::Pages;
use crate::sys::{clock, futex};

#[derive(Clone)]
pub struct PeerWaker {
    group: Arc<Group>,
    header: Header,
    for_data: Mark,
    for_other: Mark,
}

impl PeerWaker {
    pub(super) fn new(group: Arc<Group>, slot: SlotId, header: Header) -> Self {
        let [for_data, for_other] = [News::Data, News::Other].map(|news| group.peer_mark(slot, news));
        Self { group, header, for_data, for_other }
    }

    /// Carries out requests that have been taken from the attention word.
    #[inline(always)]
    pub fn wake(&self, memory: Pages<'_>, requests: Request) {
        if requests.has_any_of(Request::FUTEXES) {
            spin_budget::note_peer_woken();
            futex::wake_all(memory.word(self.header.futexes()[0]));
        }
        if requests.has_any_of(Request::MARKS) {
            self.set_marks(memory, requests);
        }
    }

    #[inline(never)]
    fn set_marks(&self, memory: Pages<'_>, requests: Request) {
        if requests.has_any_of(Request::MARK_FOR_DATA) {
            // epoll reports sockets in the order in which their bytes were written.
            memory.word(self.header.woken_at()[0]).store(clock::nanos(), Relaxed);
            self.group.wake(&self.for_data);
        }
        if requests.has_any_of(Request::MARK_FOR_ROOM) {
            self.group.wake(&self.for_other);
        }
    }

    /// Wakes only a peer that has made one of these requests.
    pub(super) fn wake_if_asked(&self, memory: Pages<'_>, kinds: Request) {
        if let Some(requests) = self.header.take_requests(&memory, self.header.attention(&memory), kinds) {
            self.wake(memory, requests);
        }
    }

    /// Has the peer look at the lane, whether or not its program is waiting for anything.
    pub(super) fn wake_in_any_case(&self, memory: Pages<'_>) {
        self.group.wake(&self.for_other);
        self.wake_if_asked(memory, Request::FUTEXES);
    }

    /// Has the peer look at the lane when it next looks at any. That is not worth waking it for, unless it `is_urgent`.
    pub(super) fn mark(&self, is_urgent: bool) {
        if is_urgent {
            self.group.wake(&self.for_other);
        } else {
            self.group.bitmap().set_quietly(&self.for_other);
        }
    }
}
