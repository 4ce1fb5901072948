//! A read that the data plane did not serve. It takes its bytes from TCP, from the lane, or from both in turn.

use libc::{MSG_PEEK, MSG_TRUNC};

use super::state::Driver;
use crate::lane::traffic::Way;
use crate::proto::lane::Source;
use crate::rdma::Take;
use crate::sys::{Errno, Result, tcp};

impl Driver {
    /// Consumes what has arrived, if reads come from the lane and nothing else needs doing.
    #[inline]
    pub fn receive_at_once(&mut self, into: &mut [&mut [u8]], wanted: usize) -> usize {
        self.catch_up();
        let is_steady =
            self.control.reader.is_steady(self.tcp.traffic.moved(Way::In)) && self.refill.is_none();
        let (Some(link), true) = (&mut self.link, is_steady) else { return 0 };
        let got = link.read(into, 0, Take { copy: true, consume: true });
        if got > 0 {
            self.bytes_read.count(Way::In, got);
            self.control.reader.handle_read();
            self.exhaustion.reads += u64::from(got < wanted);
        }
        got
    }

    /// Fills what it can of `into` after its first `skip` bytes, or gives EAGAIN. 0 is the end of the stream.
    #[inline]
    pub fn receive(
        &mut self,
        into: &mut [&mut [u8]],
        skip: usize,
        flags: i32,
        asks_kernel: bool,
    ) -> Result<usize> {
        let wanted = into.iter().map(|part| part.len()).sum::<usize>() - skip;
        let got = self.try_receive(into, skip, flags, asks_kernel);
        let is_short = got.is_ok_and(|got| got < wanted && flags & MSG_PEEK == 0);
        self.exhaustion.reads += u64::from(is_short || got.is_err());
        got
    }

    /// A read of no bytes. It gives 0 if a read would not have to wait, or else that read's error.
    pub fn receive_nothing(&mut self, asks_kernel: bool) -> Result<usize> {
        self.catch_up();
        // An urgent byte counts too, though a peek would pass over it.
        if self.control.reader.source() == Source::Tcp && self.tcp.error.is_none() && self.refill.is_none() {
            return self.tcp.receive(&mut [], 0, 0, 0);
        }
        self.try_receive(&mut [&mut [0]], 0, MSG_PEEK, asks_kernel).map(|_| 0)
    }

    #[inline]
    fn try_receive(
        &mut self,
        into: &mut [&mut [u8]],
        skip: usize,
        flags: i32,
        mut asks_kernel: bool,
    ) -> Result<usize> {
        self.control.reader.handle_interest();
        loop {
            self.catch_up();
            let before = self.control.states();
            match self.read(into, skip, flags) {
                // This end of the stream may have to become a reset.
                Ok(0) if self.control.sender.awaits_peer_fin() && !self.control.reader.is_shut() => {
                    self.step();
                    continue;
                }
                Ok(0) | Err(Errno::AGAIN) if self.tcp.error.is_some() => {
                    return Err(self.take_error().unwrap_or(Errno::CONNRESET));
                }
                Err(Errno::AGAIN) => {}
                result if result.is_ok() && flags & MSG_PEEK == 0 => {
                    self.control.reader.handle_read();
                    if matches!(self.control.reader.source(), Source::Tcp | Source::Granted)
                        && self.count_call_on_tcp(Way::In)
                    {
                        self.publish();
                    }
                    return result;
                }
                result => {
                    self.control.reader.set_reported_readable(result.is_ok_and(|got| got > 0));
                    return result;
                }
            }
            if self.control.reader.source() != Source::Tcp && std::mem::take(&mut asks_kernel) {
                self.ask_kernel();
            }
            self.catch_up();
            if self.control.states() == before {
                return Err(Errno::AGAIN);
            }
        }
    }

    #[inline]
    fn read(&mut self, into: &mut [&mut [u8]], skip: usize, flags: i32) -> Result<usize> {
        match self.control.reader.source() {
            _ if self.refill.is_some() => Err(Errno::AGAIN),
            // As in Linux, a call that has bytes already ends at the urgent mark.
            Source::Tcp if skip > 0 && tcp::is_at_mark(self.tcp.fd()) => Ok(0),
            Source::Lane { tcp_start } => self.read_across_switch(tcp_start, into, skip, flags),
            Source::Tcp => self
                .tcp
                .receive(into, skip, usize::MAX, flags)
                .inspect(|_| self.control.reader.handle_tcp_read()),
            Source::Granted => {
                let safe = self.tcp.unread();
                if safe > 0 {
                    self.step();
                }
                let is_safe = safe > 0 && self.control.reader.source() == Source::Granted;
                if is_safe { self.tcp.receive(into, skip, safe, flags) } else { Err(Errno::AGAIN) }
            }
            Source::Wait if self.control.reader.is_shut() => Ok(0),
            Source::Wait => Err(Errno::AGAIN),
        }
    }

    /// Reads TCP up to `tcp_start`, and then the lane. One call does both, since a program may take a short read for
    /// an empty socket.
    #[inline]
    fn read_across_switch(
        &mut self,
        tcp_start: u64,
        into: &mut [&mut [u8]],
        skip: usize,
        flags: i32,
    ) -> Result<usize> {
        let take = Take { copy: flags & MSG_TRUNC == 0, consume: flags & MSG_PEEK == 0 };
        let ahead = tcp_start.wrapping_sub(self.tcp.traffic.moved(Way::In)) as usize;
        let mut got = if ahead == 0 { 0 } else { self.tcp.receive(into, skip, ahead, flags)? };
        if ahead > isize::MAX as usize || (ahead > 0 && got == 0) {
            // The peer's count of its own bytes is wrong.
            self.reset();
            return Err(Errno::AGAIN);
        }
        if got == ahead {
            let from_lane = self.link.as_mut().map_or(0, |link| link.read(into, skip + got, take));
            if take.consume {
                self.bytes_read.count(Way::In, from_lane);
            }
            got += from_lane;
        }
        if self.control.reader.is_finishing() {
            self.step();
            let is_tcp_next =
                if take.consume { self.control.reader.source() == Source::Tcp } else { ahead == 0 };
            if is_tcp_next && got > 0 && self.refill.is_none() && self.tcp.unread() > 0 {
                got += self.tcp.receive(into, skip + got, usize::MAX, flags).unwrap_or(0);
            }
        }
        if got > 0 { Ok(got) } else { Err(Errno::AGAIN) }
    }
}
