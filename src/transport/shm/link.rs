//! A lane's two rings, and its calls to the peer.

use std::sync::Arc;

use super::peer::Seat;
use crate::proto::lane::ring::{self, End};
use crate::proto::lane::{Notes, View, WINDOW};
use crate::sys::clock;
use crate::sys::shared::{Mapping, Probe};
use crate::transport::link::Link;
use crate::transport::parts::{window, window_mut};
use crate::transport::{Description, Take};

pub const MAPPING_LEN: usize = ring::HEADER + 2 * WINDOW;

pub struct ShmLink {
    end: End<Arc<Mapping>>,
    seat: Seat,
    their_seat: u16,
}

impl ShmLink {
    pub fn new(memory: Mapping, is_host: bool, seat: Seat, their_seat: u16) -> Self {
        let end = End::new(Arc::new(memory), is_host, WINDOW);
        seat.order_by(end.memory().clone(), end.peer_stamp());
        Self { end, seat, their_seat }
    }

    #[inline]
    fn make_calls(&mut self) {
        let calls = self.end.poll_calls();
        if calls.for_data {
            self.end.stamp_call(clock::nanos());
            self.seat.peer.call(self.their_seat, false);
        }
        if calls.for_attention {
            self.seat.peer.call(self.their_seat, true);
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
        if self.seat.peer.is_gone() {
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
        if self.seat.peer.has_hung_up() {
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
        Some(self.end.room(usize::MAX) < WINDOW)
    }

    fn recall(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.end.unacknowledged()];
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
