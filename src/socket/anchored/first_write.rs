//! The two cases in which a write waits for a lane that is about to start, even on a non-blocking socket.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::anchor::Anchor;
use crate::config::settings;
use crate::fd::readiness::Hint;
use crate::fd::{Handle, table};
use crate::lane::{Effort, Lane, Way};
use crate::runtime::notify::READABLE;
use crate::runtime::wait::{self, Step};
use crate::runtime::{Stop, guard};

/// From this size on, a write gains more from the lane than it loses by waiting for the reader to wake.
const LARGE: usize = 256 << 10;
/// So much of it goes ahead on TCP, which is what wakes the reader.
const AHEAD: usize = 4096;
/// It waits for about half of the time that TCP would take over it, and no longer than this.
const BYTES_PER_NANOSECOND: u64 = 8;
const LONGEST_WAIT: Duration = Duration::from_micros(500);

/// Runs before a write of `len` bytes that begin with `data`. Returns how many of them it has sent.
#[inline]
pub fn prepare(fd: RawFd, len: usize, data: &[&[u8]], flags: i32) -> usize {
    if settings().upgrade_after == 0 {
        let is_first = guard::run(|| Ok(!table::find::<Anchor>(fd)?.has_written.swap(true, Relaxed)));
        if is_first == Ok(true) {
            await_grant(fd, Lane::wait_left);
        }
        0
    } else if len >= LARGE {
        before_large_write(fd, len, data, flags)
    } else {
        0
    }
}

/// A connection that has only just joined its group would otherwise send its one large reply over TCP.
#[cold]
fn before_large_write(fd: RawFd, len: usize, data: &[&[u8]], flags: i32) -> usize {
    let send_ahead = || {
        let anchor = table::find::<Anchor>(fd)?;
        let lane = anchor.managing_lane().filter(|lane| lane.is_about_to_start()).ok_or(Stop::Pass)?;
        let Some(first) = data.iter().find(|part| !part.is_empty()) else { return Ok(0) };
        // The lane keeps an error for the rest of the write to find.
        let effort = Effort { asks_kernel: false, announces: false, has_moved: true };
        Ok(lane.send(&[&first[..first.len().min(AHEAD)]], 0, flags & !libc::MSG_MORE, effort)?)
    };
    let Ok(sent) = guard::run(send_ahead) else { return 0 };
    await_grant(fd, |_| LONGEST_WAIT.min(Duration::from_nanos(len as u64 / BYTES_PER_NANOSECOND)));
    sent
}

fn await_grant(fd: RawFd, limit: impl Fn(&Lane) -> Duration) {
    let mut handle = Handle::new(fd);
    let _ = wait::block(None, |turn| {
        let anchor = handle.get::<Anchor>(turn)?;
        let lane = anchor.managing_lane().ok_or(Stop::Pass)?;
        anchor.before_look(lane, turn);
        // The peer may be waiting in just this way, so it is shown that this end would read from the lane.
        lane.events(READABLE, Hint::Quiet, false);
        if !lane.is_worth_waiting_for(turn.is_before_sleep()) {
            return Ok(Step::Done(()));
        }
        turn.spin_on(|| lane.probe(Way::Out));
        Ok(Step::Wait { timeout: Some(limit(lane)), restarts: true })
    });
}
