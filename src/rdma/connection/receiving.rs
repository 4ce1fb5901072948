//! Giving the program the bytes that have arrived.

use super::Connection;
use super::state::State;
use crate::proto::parts::window_mut;
use crate::proto::queue::Machine;
use crate::rdma::protocol::AnyStream;
use crate::rdma::stream::{Status, Take};

impl Connection {
    /// Fills what it can of `into` after its first `skip` bytes.
    #[inline(always)]
    pub fn read(&self, into: &mut [&mut [u8]], skip: usize, take: Take) -> usize {
        self.read_locked(&mut self.state.lock(), into, skip, take)
    }

    #[inline(always)]
    pub(super) fn read_locked(
        &self,
        state: &mut State,
        into: &mut [&mut [u8]],
        skip: usize,
        take: Take,
    ) -> usize {
        if let AnyStream::Rsocket(stream) = &mut state.stream {
            if stream.unread() == 0 {
                return 0;
            }
            if let ([part], 0, Take { copy: true, consume: true }) = (&mut *into, skip, take)
                && let Some(got) = stream.try_read(part)
            {
                let has_posts = stream.has_posts_after_receiving();
                self.status_row.count(false, got);
                state.pacer.handle_pause();
                if has_posts {
                    self.post_pending(state, state.is_finished());
                }
                return got;
            }
        }
        self.read_any(state, into, skip, take)
    }

    /// The general case of [`Self::read`].
    #[inline(never)]
    fn read_any(&self, state: &mut State, into: &mut [&mut [u8]], skip: usize, take: Take) -> usize {
        let Status { unread, mark, .. } = state.status();
        // This is 1 if the next byte is an urgent one, which a read passes over.
        let hidden = state.stream.unread() - unread;
        // A read stops at the urgent mark, unless it starts there.
        let limit = mark.map(|mark| mark.ahead).filter(|ahead| *ahead > 0 || skip > 0).unwrap_or(unread);
        let mut got = 0;
        for part in window_mut(into, skip, limit) {
            if take.copy {
                state.stream.peek(hidden + got, part);
            }
            got += part.len();
        }
        if take.consume && got > 0 {
            let was_finished = state.is_finished();
            state.stream.consume(hidden + got);
            self.status_row.count(false, got);
            state.pacer.handle_pause();
            self.post_pending(state, was_finished);
        }
        got
    }
}
