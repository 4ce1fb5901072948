//! Sending and receiving on a socket that has a lane: flags, short counts and waiting.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use libc::{MSG_DONTWAIT, MSG_ERRQUEUE, MSG_OOB, MSG_PEEK, MSG_WAITALL};

use super::{Anchor, Phase, fall_back};
use crate::config::settings;
use crate::fd::readiness::Hint;
use crate::lane::{Effort, Lane, Path, Room, Way};
use crate::runtime::notify::{Events, READ_ENDED, READABLE, WRITABLE};
use crate::runtime::wait::{self, Step, Turn};
use crate::runtime::{Outcome, Stop, guard, progress, spin};
use crate::socket::file_source::{self, FileSource};
use crate::socket::handle::Handle;
use crate::socket::io::{conclude, signal_broken_pipe};
use crate::socket::options::timeout;
use crate::socket::table::{self, Entry};
use crate::status::Reason;
use crate::sys::{Errno, Result, kernel};

const PROMISE_LIMIT: Duration = Duration::from_secs(1);
/// A read that empties the lane and gets less than this is keeping pace with small writes.
const TRICKLE: usize = 8 << 10;

/// How the socket's calls behave, as the kernel last said.
#[derive(Default)]
pub(super) struct Blocking {
    /// How many changes the socket's claim had counted by then.
    changes: AtomicU64,
    /// In microseconds by [`Way`], with 0 for none.
    timeouts: [AtomicU64; 2],
    pub adds_control_data: AtomicBool,
    /// A write has had its wait for the lane.
    has_written: AtomicBool,
}

impl Anchor {
    pub(super) fn read_flags(&self, fd: RawFd) {
        let blocking = &self.blocking;
        blocking
            .changes
            .store(self.traffic.fork_owner.get().map_or(0, |fork_owner| fork_owner.changes()), Relaxed);
        self.traffic.is_nonblocking.store(kernel::is_nonblocking(fd) == Ok(true), Relaxed);
        blocking.adds_control_data.store(super::control::adds_control_data(fd), Relaxed);
        for (micros, name) in blocking.timeouts.iter().zip([libc::SO_RCVTIMEO, libc::SO_SNDTIMEO]) {
            let time = timeout(fd, name).ok().flatten().unwrap_or_default();
            micros.store(time.as_micros().try_into().unwrap_or(0), Relaxed);
        }
    }

    /// Flags and options belong to the open file, so another process that holds it may have changed them.
    #[inline]
    pub(super) fn follow_flags(&self, fd: RawFd) {
        if self
            .traffic
            .fork_owner
            .get()
            .is_some_and(|fork_owner| fork_owner.changes() != self.blocking.changes.load(Relaxed))
        {
            self.read_flags(fd);
        }
    }

    #[inline]
    fn timeout(&self, fd: RawFd, way: Way, flags: i32) -> Option<Duration> {
        self.follow_flags(fd);
        if flags & MSG_DONTWAIT != 0 || self.traffic.is_nonblocking.load(Relaxed) {
            return Some(Duration::ZERO);
        }
        Some(self.blocking.timeouts[way as usize].load(Relaxed))
            .filter(|micros| *micros > 0)
            .map(Duration::from_micros)
    }
}

/// One blocking call.
struct Call {
    handle: Handle,
    way: Way,
    flags: i32,
    done: usize,
    has_begun: bool,
}

impl Call {
    fn new(fd: RawFd, way: Way, flags: i32) -> Self {
        Self { handle: Handle::new(fd), way, flags, done: 0, has_begun: false }
    }

    /// Calls `attempt` with the count so far, until it has all that it
    /// wants. It returns the new count, and whether that is enough.
    #[inline]
    fn run(
        mut self,
        mut attempt: impl FnMut(&Lane, usize, Effort) -> Result<(usize, bool)>,
    ) -> Outcome<usize> {
        loop {
            let outcome = self.run_until_refused(&mut attempt);
            if outcome != Ok(None) || self.way == Way::In || !self.await_room() {
                return conclude(outcome, self.done);
            }
        }
    }

    /// A write has run out of time, or had none. True if TCP would have taken more, for which there is now room.
    fn await_room(&mut self) -> bool {
        loop {
            let has_room = wait::block(None, |turn| {
                let Entry::Anchor(anchor) = self.handle.entry(turn)? else { return Err(Stop::Pass) };
                let lane = anchor.lane().ok_or(Stop::Pass)?;
                anchor.prepare(lane, turn);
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

    /// `None` if the call's time runs out.
    #[inline]
    fn run_until_refused(
        &mut self,
        attempt: &mut impl FnMut(&Lane, usize, Effort) -> Result<(usize, bool)>,
    ) -> Outcome<Option<()>> {
        let fd = self.handle.fd;
        wait::block(None, |turn| {
            let Entry::Anchor(anchor) = self.handle.entry(turn)? else { return Err(Stop::Pass) };
            let is_first = !self.has_begun;
            let lane = self.lane_of(&anchor)?;
            let timeout = anchor.timeout(self.handle.fd, self.way, self.flags);
            if is_first && self.way == Way::In && timeout != Some(Duration::ZERO) && lane.path == Path::Shm {
                spin::let_trickle_gather();
            }
            if turn.is_out_of_descriptors() {
                // The kernel can wait on TCP without a second descriptor, where this thread could only nap.
                lane.fall_back(Reason::OutOfDescriptors);
                if anchor.phase() == Phase::Plain
                    && self.done == 0
                    && timeout.is_none()
                    && self.handle.fd == fd
                {
                    return Err(Stop::Pass);
                }
            }
            anchor.prepare(lane, turn);
            // An empty peek would otherwise end every sleep at once.
            let is_peeking = self.flags & MSG_PEEK != 0 && self.done > 0;
            if turn.is_before_sleep() {
                let interest = lane.watch(if self.way == Way::In { READABLE } else { WRITABLE }, true);
                interest.into_iter().for_each(|events| {
                    if is_peeking { turn.look_again_soon() } else { turn.watch_fd(self.handle.fd, events) }
                });
            }
            loop {
                let asks_kernel = turn.has_slept || (timeout == Some(Duration::ZERO) && self.done == 0);
                let announces = timeout.is_some() || turn.is_before_sleep();
                match attempt(lane, self.done, Effort { asks_kernel, announces, has_moved: self.done > 0 }) {
                    Ok((done, is_enough)) => {
                        let is_stuck = std::mem::replace(&mut self.done, done) == done;
                        if is_enough {
                            return Ok(Step::Done(()));
                        } else if is_stuck {
                            break;
                        }
                    }
                    Err(Errno::AGAIN) => break,
                    Err(Errno::BADF | Errno::NOTSOCK) if lane.has_lost_socket() => return Err(Stop::Pass),
                    Err(errno) => return Err(errno.into()),
                }
            }
            if timeout != Some(Duration::ZERO) && lane.path == Path::Shm {
                turn.spin_on(|| lane.probe(self.way));
            }
            Ok(Step::Wait { timeout, restarts: timeout.is_none() && self.done == 0 })
        })
    }

    /// A call that has begun here ends here, even if the lane does not last.
    #[inline]
    fn lane_of<'a>(&mut self, anchor: &'a Arc<Anchor>) -> Outcome<&'a Lane> {
        if !std::mem::replace(&mut self.has_begun, true) {
            let phase = anchor.phase();
            if phase != Phase::Managed {
                table::follow_phase(self.handle.fd, anchor, phase);
                return Err(Stop::Pass);
            }
            // It counts only towards another rendezvous, or a report.
            if anchor.busy_at.load(Relaxed) != u64::MAX || !anchor.is_busy() {
                anchor.count_call(0);
            }
        }
        anchor.lane().map(Arc::as_ref).ok_or(Stop::Pass)
    }
}

impl Anchor {
    /// Comes before each look at a lane in a wait.
    #[inline]
    fn prepare(&self, lane: &Lane, turn: &mut Turn) {
        self.check_sets();
        turn.needs_completions();
        if lane.path == Path::Rdma {
            progress::drive();
        }
    }

    /// Readiness for `poll`, which has found the kernel's socket stirred or not.
    pub(in crate::socket) fn poll(
        &self,
        lane: &Lane,
        wanted: Events,
        is_stirred: bool,
        turn: &mut Turn,
    ) -> Events {
        self.check_sets();
        turn.needs_completions();
        lane.events(wanted, if is_stirred { Hint::Ready } else { Hint::Quiet }, turn.is_before_sleep())
    }
}

/// With `RSOCK_UPGRADE_AFTER=0` the first write waits for the lane, whether or not the socket blocks.
#[inline]
fn await_lane(fd: RawFd) {
    if settings().upgrade_after > 0 {
        return;
    }
    let (mut handle, mut is_first) = (Handle::new(fd), false);
    let _ = wait::block(None, |turn| {
        let Entry::Anchor(anchor) = handle.entry(turn)? else { return Err(Stop::Pass) };
        is_first = is_first || !anchor.blocking.has_written.swap(true, Relaxed);
        let lane = anchor.managing_lane().filter(|_| is_first).ok_or(Stop::Pass)?;
        anchor.prepare(lane, turn);
        // The peer may be waiting in just this way.
        lane.events(READABLE, Hint::Quiet, false);
        let left = lane.is_worth_waiting_for().then(|| lane.wait_left()).ok_or(Stop::Pass)?;
        Ok(Step::<()>::Wait { timeout: Some(left), restarts: true })
    });
}

#[inline]
pub fn send(fd: RawFd, data: &[&[u8]], flags: i32) -> Outcome<usize> {
    let total: usize = data.iter().map(|part| part.len()).sum();
    spin::count_read(false);
    guard::test_cancel();
    let at_once = guard::run(|| match table::get(fd) {
        Some(Entry::Anchor(anchor)) if anchor.is_busy() && anchor.traffic.are_sets_clear.load(Relaxed) => {
            Ok(anchor.managing_lane().map_or(0, |lane| lane.send_at_once(data)))
        }
        _ => Ok(0),
    })?;
    if at_once == total && total > 0 {
        return Ok(total);
    } else if at_once == 0 {
        await_lane(fd);
    }
    let call = Call { done: at_once, has_begun: at_once > 0, ..Call::new(fd, Way::Out, flags) };
    let sent = call.run(|lane, sent, effort| {
        lane.send(data, sent, flags, effort).map(|len| (sent + len, sent + len == total))
    });
    signal_broken_pipe(sent, flags)
}

pub fn send_file(fd: RawFd, mut file: FileSource) -> Outcome<usize> {
    await_lane(fd);
    let sent = Call::new(fd, Way::Out, 0).run(|lane, sent, effort| {
        // Reading even without room is what finds the end of the file, or a bad descriptor.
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
    });
    signal_broken_pipe(sent, 0)
}

#[inline]
pub fn receive(fd: RawFd, into: &mut [&mut [u8]], flags: i32) -> Outcome<usize> {
    if flags & (MSG_ERRQUEUE | MSG_OOB) != 0 {
        return Err(Stop::Pass);
    }
    let total: usize = into.iter().map(|part| part.len()).sum();
    let mut is_owed = false;
    let mut attempt = |lane: &Lane, got: usize, effort: Effort| {
        let skip = if flags & MSG_PEEK == 0 { got } else { 0 };
        let len = match total {
            0 => lane.receive_nothing(effort),
            _ => lane.receive(into, skip, flags, effort),
        };
        let len = len.inspect_err(|_| is_owed = effort.asks_kernel && lane.reported_readable())?;
        let has_ended =
            || flags & MSG_PEEK != 0 && lane.events(READ_ENDED, Hint::Ready, false) & READ_ENDED != 0;
        Ok((skip + len, len == 0 || skip + len == total || flags & MSG_WAITALL == 0 || has_ended()))
    };
    match Call::new(fd, Way::In, flags).run(&mut attempt) {
        Err(Stop::Fail(Errno::AGAIN)) if is_owed && await_promise(fd) => receive(fd, into, flags),
        result => result.inspect(|got| spin::count_read(*got < total.min(TRICKLE))),
    }
}

/// Some programs take EAGAIN from a readable socket for an error, so even a call that must not block
/// waits for bytes that are on their way back to TCP. True if they have come.
pub(super) fn await_promise(fd: RawFd) -> bool {
    let (start, mut has_come) = (Instant::now(), false);
    fall_back::wait_until(|| {
        let Some(Entry::Anchor(anchor)) = table::get(fd) else { return true };
        let is_late = start.elapsed() >= PROMISE_LIMIT;
        has_come = anchor.lane().is_some_and(|lane| lane.keep_promise(is_late));
        has_come || is_late
    });
    has_come
}
