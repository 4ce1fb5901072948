//! Sending and receiving on a socket that has a lane.

use std::cell::Cell;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use libc::{MSG_ERRQUEUE, MSG_OOB, MSG_PEEK, MSG_WAITALL};

use super::anchor::{Anchor, Phase};
use super::{fall_back, first_write, lending, questions};
use crate::fd::readiness::Hint;
use crate::fd::{Handle, table};
use crate::lane::{self, Effort, KEEPS_ERROR, Lane, Path, Room, Way};
use crate::runtime::notify::{READ_ENDED, READABLE, WRITABLE};
use crate::runtime::wait::{self, Step, Turn};
use crate::runtime::{Outcome, Stop, guard, progress};
use crate::socket::blocking::{Blocking, Call, Tried, total_len};
use crate::socket::file_source::{self, FileSource};
use crate::status::Reason;
use crate::sys::{Errno, Result};

/// The longest that a call waits for bytes that the program has been told are there.
const REPORTED_BYTES_LIMIT: Duration = Duration::from_secs(1);

impl Blocking for Anchor {
    #[inline]
    fn timeout(&self, _: RawFd, way: Way) -> Result<Option<Duration>> {
        Ok(self.cached_timeout(way))
    }
}

#[inline(never)]
pub fn send(fd: RawFd, data: &[&[u8]], flags: i32) -> Outcome<usize> {
    lane::send_or_else((fd, data, flags), Ok, || send_by_driver(fd, data, flags))
}

#[inline]
fn send_by_driver(fd: RawFd, data: &[&[u8]], flags: i32) -> Outcome<usize> {
    let total = total_len(data);
    guard::test_cancel();
    // A write to an RDMA lane has no data plane. It usually fits, and then needs nothing of the blocking loop.
    let at_once = guard::run(|| match table::find::<Anchor>(fd) {
        Ok(anchor) if !anchor.counts_calls() && anchor.traffic.are_sets_clear.load(Relaxed) => {
            let Some(lane) = anchor.managing_lane() else { return Ok(0) };
            follow_descriptor(&anchor, lane, fd, Way::Out);
            Ok(lane.send_at_once(data))
        }
        _ => Ok(0),
    })?;
    if at_once == total && total > 0 { Ok(total) } else { send_the_rest(fd, data, flags, at_once) }
}

#[inline(never)]
fn send_the_rest(fd: RawFd, data: &[&[u8]], flags: i32, mut at_once: usize) -> Outcome<usize> {
    let total = total_len(data);
    if at_once == 0 {
        at_once = first_write::prepare(fd, total, data, flags);
    }
    let mut call = Call::new(fd, Way::Out, flags);
    call.done = at_once;
    let step = |_: &Anchor, lane: &Lane, sent, effort| {
        lane.send(data, sent, flags, effort).map(|len| (sent + len, sent + len == total))
    };
    questions::around(fd, || transfer(call, step))
}

pub fn send_file(fd: RawFd, mut file: FileSource) -> Outcome<usize> {
    first_write::prepare(fd, file.count(), &[], 0);
    let step = |_: &Anchor, lane: &Lane, sent, effort: Effort| {
        if let Some(len) =
            file.copy_with(sent, |file, offset, limit| lane.send_file_at_once(file, offset, limit))
        {
            return file.advance(sent + len).map(|left| (sent + len, left == 0));
        }
        // The file is read even when there is no room, since that finds its end or a bad descriptor.
        let has_room = lane.events(WRITABLE, Hint::Unchanged, false) & WRITABLE != 0;
        let chunk = match file.read(sent, if has_room { file_source::CHUNK } else { 1 }) {
            Err(_) if sent > 0 => return Ok((sent, true)),
            chunk => chunk?,
        };
        if chunk.is_empty() {
            return Ok((sent, true));
        } else if !has_room && (sent > 0 || !effort.asks_kernel) {
            return Err(Errno::AGAIN);
        }
        let sent = sent + lane.send(&[&chunk], 0, 0, effort)?;
        file.advance(sent).map(|left| (sent, left == 0))
    };
    questions::around(fd, || transfer(Call::new(fd, Way::Out, 0), step))
}

#[inline(never)]
pub fn receive(fd: RawFd, into: &mut [&mut [u8]], flags: i32) -> Outcome<usize> {
    if flags & (MSG_ERRQUEUE | MSG_OOB) != 0 {
        return Err(Stop::Pass);
    } else if let Some(got) = lane::receive_or_else((fd, &mut *into, flags), Some, || None) {
        return Ok(got);
    }
    let total = total_len(into);
    if total > 0 && flags & !(libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) == 0 {
        guard::test_cancel();
        // An RDMA lane has no data plane, but a read that finds bytes needs nothing of the blocking loop either.
        let at_once = guard::run(|| {
            let anchor = table::find::<Anchor>(fd)?;
            let lane =
                anchor.managing_lane().filter(|lane| lane.path == Path::Rdma && !anchor.counts_calls());
            Ok(lane.map_or(0, |lane| {
                progress::drive();
                lane.receive_at_once(into, total)
            }))
        })?;
        if at_once > 0 {
            return Ok(at_once);
        }
    }
    let (was_reported_readable, is_behind) = (Cell::new(false), Cell::new(false));
    let mut read_after = |done| {
        let mut call = Call::new(fd, Way::In, flags);
        call.done = done;
        transfer(call, |anchor, lane, got, effort| {
            let skip = if flags & MSG_PEEK == 0 { got } else { 0 };
            let len = if total == 0 {
                lane.receive_nothing(effort)
            } else {
                lane.receive(into, skip, flags, effort)
            };
            if len.is_err() {
                was_reported_readable.set(effort.asks_kernel && lane.owes_bytes());
            }
            is_behind.set(anchor.traffic.is_behind_vain_copy() && flags & MSG_PEEK == 0);
            let len = len?;
            // A peek never reaches the end of the stream, so it has to ask.
            let has_ended =
                || flags & MSG_PEEK != 0 && lane.events(READ_ENDED, Hint::Ready, false) & READ_ENDED != 0;
            Ok((skip + len, len == 0 || skip + len == total || flags & MSG_WAITALL == 0 || has_ended()))
        })
    };
    let mut result = read_after(0);
    while let Ok(got @ 1..) = result
        && got < total
        && is_behind.take()
        && await_resent_bytes(fd)
    {
        result = read_after(got);
    }
    match result {
        Err(Stop::Fail(Errno::AGAIN)) if was_reported_readable.get() && await_reported_bytes(fd) => {
            receive(fd, into, flags)
        }
        // Linux ends a read of no bytes with 0 once it has slept, whatever has woken it.
        Err(Stop::Fail(Errno::AGAIN | Errno::INTR)) if total == 0 && may_block(fd, flags) => Ok(0),
        result => result,
    }
}

#[cold]
fn may_block(fd: RawFd, flags: i32) -> bool {
    let timeout = guard::run(|| Ok(table::find::<Anchor>(fd)?.cached_timeout(Way::In)));
    flags & libc::MSG_DONTWAIT == 0 && timeout.is_ok_and(|timeout| timeout != Some(Duration::ZERO))
}

/// Runs a send or receive in the blocking loop. `step` is given the count of bytes so far, and returns the new count
/// and whether that is enough.
#[inline]
fn transfer(
    mut call: Call,
    mut step: impl FnMut(&Anchor, &Lane, usize, Effort) -> Result<(usize, bool)>,
) -> Outcome<usize> {
    let fd = call.handle.fd;
    // A call that has begun on the lane also ends here, even if the lane does not last.
    let mut has_begun = call.done > 0;
    loop {
        let outcome = call.run(|anchor: &Anchor, call, turn| {
            if !std::mem::replace(&mut has_begun, true) {
                begin(anchor, fd)?;
            }
            let lane = anchor.lane().ok_or(Stop::Pass)?;
            follow_descriptor(anchor, lane, call.handle.fd, call.way);
            anchor.refresh_flags(call.handle.fd);
            let timeout = call.timeout(anchor)?;
            let may_spin = timeout != Some(Duration::ZERO) && lane.path == Path::Shm;
            if turn.is_out_of_descriptors() {
                // The kernel can wait on TCP with no second descriptor, whereas this thread could only poll.
                lane.fall_back(Reason::OutOfDescriptors);
                if anchor.phase() == Phase::Plain
                    && call.done == 0
                    && timeout.is_none()
                    && call.handle.fd == fd
                {
                    return Err(Stop::Pass);
                }
            }
            anchor.before_look(lane, turn);
            // The room that ends a blocked write is an edge for epoll too, and a futex would wake only this thread.
            let is_sole_waiter = || call.way == Way::In || anchor.file.items.lock().is_empty();
            let is_on_futex = call.flags & MSG_PEEK == 0
                && turn.sleep_on(|| is_sole_waiter().then(|| lane.futex(call.way))?);
            if turn.is_before_sleep() && !is_on_futex {
                watch_kernel(lane, call, turn);
            }
            loop {
                let effort = Effort {
                    asks_kernel: turn.has_slept || (timeout == Some(Duration::ZERO) && call.done == 0),
                    announces: timeout.is_some() || (turn.is_before_sleep() && !is_on_futex),
                    has_moved: call.done > 0 || (call.way == Way::In && call.flags & KEEPS_ERROR != 0),
                };
                match step(anchor, lane, call.done, effort) {
                    Ok((done, true)) => {
                        call.done = done;
                        return Ok(Tried::Done);
                    }
                    Ok((done, false)) if done != call.done => call.done = done,
                    Ok(_) | Err(Errno::AGAIN) => break,
                    Err(Errno::BADF | Errno::NOTSOCK) if lane.has_lost_socket() => return Err(Stop::Pass),
                    Err(errno) => return Err(errno.into()),
                }
            }
            if may_spin {
                turn.spin_on(|| lane.probe(call.way));
            }
            Ok(Tried::WouldBlock)
        });
        if outcome != Ok(false) || call.way == Way::In || !await_room(&mut call.handle) {
            return call.result(outcome);
        }
    }
}

/// Counts a new call, or leaves it to the kernel if the socket is not managed.
#[inline]
fn begin(anchor: &Anchor, fd: RawFd) -> Outcome<()> {
    let phase = anchor.phase();
    if phase != Phase::Managed {
        anchor.route_as(fd, phase);
        return Err(Stop::Pass);
    }
    if anchor.counts_calls() {
        anchor.count_call(0);
    }
    if anchor.traffic.is_lent.load(Relaxed) {
        lending::look_for_holders();
    }
    Ok(())
}

/// Moves one direction's data plane to the duplicate that the program is using for it.
#[inline]
fn follow_descriptor(anchor: &Anchor, lane: &Lane, fd: RawFd, way: Way) {
    if lane.served_fd(way) != fd {
        // Another thread may have closed the number by now. The lock keeps it from doing so after the check.
        let fds = anchor.file.fds.lock();
        if fds.contains(&fd) {
            lane.serve_on(fd, way);
        }
    }
}

/// Has the coming sleep end when the kernel's socket has news for the lane.
fn watch_kernel(lane: &Lane, call: &Call, turn: &mut Turn) {
    let Some(events) = lane.watch(if call.way == Way::In { READABLE } else { WRITABLE }, true) else {
        return;
    };
    // The bytes that a peek has already seen would end every sleep at once.
    if call.flags & MSG_PEEK != 0 && call.done > 0 {
        turn.look_again_soon();
    } else if call.way == Way::In && call.done > 0 {
        // An urgent byte ends the call, though it does not make the socket readable.
        turn.watch_fd(call.handle.fd, events | libc::POLLPRI);
    } else {
        turn.watch_fd(call.handle.fd, events);
    }
}

/// Runs when a write is out of time, or had none. If TCP would have taken more bytes, it waits until the lane has made
/// room for them and returns true.
fn await_room(handle: &mut Handle) -> bool {
    loop {
        let has_room = wait::block(None, |turn| {
            let anchor = handle.get::<Anchor>(turn)?;
            let lane = anchor.lane().ok_or(Stop::Pass)?;
            anchor.before_look(lane, turn);
            Ok(match lane.make_room() {
                Room::Later(time) => {
                    turn.spin_on(|| lane.probe(Way::Out));
                    Step::Wait { timeout: Some(time), restarts: true }
                }
                room => Step::Done(room == Room::Ready),
            })
        });
        if !matches!(has_room, Ok(None) | Err(Stop::Fail(Errno::INTR))) {
            return has_room == Ok(Some(true));
        }
    }
}

/// Waits for more of the bytes that a read has copied in vain, and returns true if some have come.
#[cold]
fn await_resent_bytes(fd: RawFd) -> bool {
    let (start, mut have_come) = (Instant::now(), false);
    fall_back::wait_until(|| {
        let Ok(anchor) = table::find::<Anchor>(fd) else { return true };
        let Some(lane) = anchor.lane() else { return true };
        have_come = lane.unread() > 0;
        let has_ended = || lane.events(READ_ENDED, Hint::Ready, false) & READ_ENDED != 0;
        have_come || has_ended() || start.elapsed() >= REPORTED_BYTES_LIMIT
    });
    have_come
}

/// Waits for bytes that are on their way back to TCP, and returns true if they have come. Even a call that must not
/// block does this, because some programs take EAGAIN from a readable socket for an error.
pub(super) fn await_reported_bytes(fd: RawFd) -> bool {
    let start = Instant::now();
    let mut have_come = false;
    fall_back::wait_until(|| {
        let Ok(anchor) = table::find::<Anchor>(fd) else { return true };
        let is_late = start.elapsed() >= REPORTED_BYTES_LIMIT;
        have_come = anchor.lane().is_some_and(|lane| lane.has_owed_bytes(is_late));
        have_come || is_late
    });
    have_come
}
