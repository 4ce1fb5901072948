//! A connection as the socket layer sees it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Connection;
use crate::cm::event_loop;
use crate::proto::queue::Machine;
use crate::rdma::stream::{Description, Placement, Status, Take, Transport};
use crate::runtime::notify::Source;
use crate::status::connection_table::StatusRow;
use crate::sys::{Errno, Result};

impl Transport for Connection {
    fn send(&self, data: &[&[u8]], skip: usize) -> usize {
        self.write(data, skip)
    }

    fn receive(&self, into: &mut [&mut [u8]], skip: usize, take: Take) -> (usize, Status) {
        let mut state = self.state.lock();
        (self.read_locked(&mut state, into, skip, take), state.status())
    }

    fn status(&self) -> Status {
        self.state.lock().status()
    }

    fn advertise(&self, data: &[u8]) -> bool {
        self.start_advert(data)
    }

    fn poll_advert(&self, is_late: bool) -> Option<usize> {
        self.finish_advert(is_late)
    }

    fn send_urgent(&self, byte: u8) -> Result<bool> {
        self.update(|state| {
            let is_sent = state.stream.sdp().ok_or(Errno::OPNOTSUPP)?.write_urgent(byte);
            state.is_blocked |= !state.stream.is_writable();
            Ok(is_sent)
        })
    }

    fn receive_urgent(&self, consume: bool) -> Option<u8> {
        let mut state = self.state.lock();
        let stream = state.stream.sdp().filter(|stream| !stream.is_urgent_inline)?;
        let byte = stream.mark()?.byte?;
        if consume {
            stream.forget_urgent_byte();
        }
        Some(byte)
    }

    fn set_urgent_inline(&self, is_inline: bool) {
        if let Some(stream) = self.state.lock().stream.sdp() {
            stream.is_urgent_inline = is_inline;
        }
    }

    fn placement(&self) -> &dyn Placement {
        self
    }

    fn status_row(&self) -> &StatusRow {
        &self.status_row
    }

    fn shutdown(&self, reading_too: bool) {
        self.update(|state| state.stream.shutdown(reading_too));
    }

    fn close(&self, abort: bool) {
        // Unread data turns a close into a reset, so everything that has arrived must be counted first.
        self.device.drain();
        self.update(|state| {
            state.mappings.clear();
            state.stream.close(Instant::now(), abort);
        });
        event_loop::notify(self.key);
    }

    fn set_keepalive(&self, interval: Option<Duration>) {
        self.update(|state| state.stream.timers().set_keepalive(Instant::now(), interval));
        event_loop::notify(self.key);
    }

    fn description(&self) -> &Description {
        &self.description
    }

    fn source(&self) -> &Arc<Source> {
        &self.source
    }

    fn is_here(&self) -> bool {
        self.birth.is_here()
    }
}
