//! Sending and receiving, with TCP's rules for flags, short counts, errors and signals.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use libc::{
    MSG_DONTWAIT, MSG_ERRQUEUE, MSG_FASTOPEN, MSG_NOSIGNAL, MSG_OOB, MSG_PEEK, MSG_TRUNC, MSG_WAITALL,
};

use super::file_source::FileSource;
use super::handle::Handle;
use super::options::Options;
use super::stream::Stream;
use super::table::{self, Kind};
use super::{Mode, Policy, Socket, anchored, datagram, fork_scheme, lifecycle};
use crate::proto::parts::window;
use crate::rdma::{Peer, Protocol, Take};
use crate::runtime::wait::{self, Step, Turn};
use crate::runtime::{Outcome, Stop, guard, progress};
use crate::sys::heap::Untouched;
use crate::sys::{Errno, Result, signal};

/// The most that a write to a closed peer appears to send, as if into the kernel's send buffer.
const BOUNCE_LIMIT: usize = 64 << 10;
/// A shorter write is not worth offering as a loan.
const LARGE: usize = 64 << 10;
/// How long a send waits for the peer to answer a loan, before it counts all of the loan as sent.
const LOAN_WAIT: Duration = Duration::from_millis(200);

enum Ready<'a> {
    Stream(&'a Stream),
    Connecting,
    /// A connect failed, and its error has been reported.
    Dead,
}

impl Socket {
    #[inline]
    fn for_io(&self, turn: &mut Turn) -> Outcome<Ready<'_>> {
        match (self.mode(), self.stream.get()) {
            (_, Some(stream)) => {
                turn.needs_completions();
                Ok(Ready::Stream(stream.here()?))
            }
            (Mode::Connecting, _) => Ok(Ready::Connecting),
            (Mode::Failed, _) => self.take_connect_error().map_or(Ok(Ready::Dead), |errno| Err(errno.into())),
            _ => Err(Stop::Pass),
        }
    }

    pub(super) fn wait<T>(
        &self,
        flags: i32,
        done: usize,
        timeout: fn(&Options) -> Option<Duration>,
    ) -> Step<T> {
        let is_nonblocking = flags & MSG_DONTWAIT != 0 || self.is_nonblocking.load(Relaxed);
        let timeout = if is_nonblocking { Some(Duration::ZERO) } else { timeout(&self.options.lock()) };
        Step::Wait { timeout, restarts: timeout.is_none() && done == 0 }
    }
}

/// A call that has moved bytes reports them, whatever stopped it.
#[inline]
pub(super) fn conclude(outcome: Outcome<Option<()>>, done: usize) -> Outcome<usize> {
    match outcome {
        Ok(Some(())) => Ok(done),
        _ if done > 0 => Ok(done),
        Ok(None) => Err(Errno::AGAIN.into()),
        Err(stop) => Err(stop),
    }
}

#[inline]
fn conclude_native(outcome: Outcome<Option<()>>, done: usize) -> Outcome<usize> {
    if done == 0 && outcome != Err(Stop::Pass) {
        lifecycle::wait_out_exit();
    }
    conclude(outcome, done)
}

#[inline]
pub(super) fn signal_broken_pipe(result: Outcome<usize>, flags: i32) -> Outcome<usize> {
    if result == Err(Errno::PIPE.into()) && flags & MSG_NOSIGNAL == 0 {
        signal::raise(libc::SIGPIPE);
    }
    result
}

/// What one try at sending achieved.
enum Fed {
    /// `left` is what is still to come, and 0 ends the call.
    Sent { len: usize, left: usize },
    /// The peer has been offered a loan, and its answer will say how much was sent.
    Lent,
}

/// Calls `feed` with the count sent so far, until it has no more.
fn send_with(
    fd: RawFd,
    flags: i32,
    mut sent: usize,
    mut feed: impl FnMut(&Socket, &Stream, usize) -> Result<Fed>,
) -> Outcome<usize> {
    let (mut handle, mut lent_at) = (Handle::new(fd), None::<Instant>);
    let outcome = wait::block(None, |turn| {
        let socket = handle.socket(turn)?;
        let stream = match socket.for_io(turn) {
            Ok(Ready::Stream(stream)) => stream,
            Ok(Ready::Connecting) => return Ok(socket.wait(flags, sent, |options| options.send_timeout)),
            Ok(Ready::Dead) => return Err(Errno::PIPE.into()),
            // The kernel would connect over TCP. This errno tells the program to call `connect`.
            Err(Stop::Pass) if flags & MSG_FASTOPEN != 0 && socket.policy != Policy::Fallback => {
                return Err(Errno::OPNOTSUPP.into());
            }
            Err(stop) => return Err(stop),
        };
        if flags & MSG_OOB != 0 && stream.transport.description().tuning.protocol != Protocol::Sdp {
            return Err(Errno::OPNOTSUPP.into());
        }
        let mut has_reaped = false;
        loop {
            if let Some(start) = lent_at {
                progress::drive();
                let Some(len) = stream.transport.poll_loan(start.elapsed() >= LOAN_WAIT) else {
                    turn.look_again_soon();
                    return Ok(Step::Wait { timeout: None, restarts: false });
                };
                (sent, lent_at, has_reaped) = (sent + len, None, false);
            }
            let Fed::Sent { len, left } = feed(&socket, stream, sent)? else {
                lent_at = Some(Instant::now());
                continue;
            };
            sent += len;
            if len > 0 && left == 0 {
                return Ok(Step::Done(()));
            }
            let status = stream.transport.status();
            if len == 0 && stream.has_write_ended(&status) {
                let error = if sent == 0 { stream.take_error(&status) } else { None };
                return Err(error.unwrap_or(Errno::PIPE).into());
            }
            if left > 0 && status.peer == Peer::Closed {
                sent += left.min(BOUNCE_LIMIT);
                stream.bounce();
            }
            if left == 0 || status.peer == Peer::Closed {
                return Ok(Step::Done(()));
            }
            if len == 0 && has_reaped {
                return Ok(socket.wait(flags, sent, |options| options.send_timeout));
            }
            has_reaped = len == 0;
            if has_reaped {
                progress::drive();
            }
        }
    });
    // A signal has ended the wait, and the peer may still read what it was offered.
    if lent_at.is_some() {
        let commit = |turn: &mut Turn| {
            Ok(Step::Done(
                handle.socket(turn)?.stream.get().and_then(|stream| stream.transport.poll_loan(true)),
            ))
        };
        sent += wait::block(None, commit).ok().flatten().flatten().unwrap_or(0);
    }
    signal_broken_pipe(conclude_native(outcome, sent), flags)
}

#[inline]
pub fn send(fd: RawFd, data: &[&[u8]], flags: i32) -> Outcome<usize> {
    match table::kind(fd) {
        Kind::Native => fork_scheme::before_use(fd),
        Kind::Datagram => return datagram::send(fd, data, flags, &[]),
        _ => return anchored::io::send(fd, data, flags),
    }
    let total: usize = data.iter().map(|part| part.len()).sum();
    let at_once = if total < LARGE && flags & MSG_OOB == 0 { send_at_once(fd, data)? } else { 0 };
    if at_once == total && total > 0 { Ok(total) } else { send_the_rest(fd, data, flags, at_once, total) }
}

/// Takes what it can of `data`, if the socket is connected.
#[inline]
fn send_at_once(fd: RawFd, data: &[&[u8]]) -> Outcome<usize> {
    guard::test_cancel();
    guard::run(|| {
        let socket = table::socket(fd)?;
        let transport = socket.stream.get().map(|stream| &stream.transport);
        Ok(transport.filter(|transport| transport.is_here()).map_or(0, |transport| transport.send(data, 0)))
    })
}

#[inline(never)]
fn send_the_rest(fd: RawFd, data: &[&[u8]], flags: i32, sent: usize, total: usize) -> Outcome<usize> {
    send_with(fd, flags, sent, |socket, stream, sent| {
        let len = match total - sent {
            1.. if flags & MSG_OOB != 0 => send_urgently(stream, data, sent)?,
            LARGE.. if lend(socket, stream, data, sent, flags) => return Ok(Fed::Lent),
            _ => stream.transport.send(data, sent),
        };
        Ok(Fed::Sent { len, left: total - sent - len })
    })
}

/// The last byte is the urgent one.
#[cold]
fn send_urgently(stream: &Stream, data: &[&[u8]], sent: usize) -> Result<usize> {
    let mut parts: Vec<&[u8]> = data.iter().copied().filter(|part| !part.is_empty()).collect();
    let byte = *parts.last_mut().and_then(|last| last.split_off_last()).ok_or(Errno::INVAL)?;
    if parts.iter().map(|part| part.len()).sum::<usize>() > sent {
        return Ok(stream.transport.send(&parts, sent));
    }
    Ok(stream.transport.send_urgent(byte)?.into())
}

/// Only a call that may block can lend, since it has to wait for the peer's answer.
fn lend(socket: &Socket, stream: &Stream, data: &[&[u8]], sent: usize, flags: i32) -> bool {
    let may_lend = matches!(
        socket.wait::<()>(flags, 0, |options| options.send_timeout),
        Step::Wait { timeout: None, .. }
    );
    may_lend && window(data, sent, usize::MAX).next().is_some_and(|part| stream.transport.lend(part))
}

pub fn send_file(fd: RawFd, mut file: FileSource) -> Outcome<usize> {
    match table::kind(fd) {
        Kind::Native => fork_scheme::before_use(fd),
        Kind::Datagram => return datagram::refuse_file(fd),
        _ => return anchored::io::send_file(fd, file),
    }
    send_with(fd, 0, 0, |_, stream, sent| {
        // Reading even without room is what finds the end of the file, or a bad descriptor.
        let chunk = file.read(sent, stream.transport.status().room)?;
        let len = stream.transport.send(&[&chunk], 0);
        let left = file.advance(sent + len)?;
        // How much of the file is left is unknown, so a write to a closed peer counts for one chunk.
        let is_last = chunk.is_empty() || stream.transport.status().peer == Peer::Closed;
        Ok(Fed::Sent { len, left: if is_last { chunk.len() - len } else { left } })
    })
}

/// A receive of up to `len` bytes with MSG_TRUNC. The buffer that stands in for the program's is never written.
pub fn discard(fd: RawFd, len: usize, flags: i32) -> Outcome<usize> {
    let mut small = [0; 4096];
    let mut large = (len > small.len()).then(|| Untouched::new(len.min(i32::MAX as usize))).flatten();
    let buffer = large.as_mut().map_or(&mut small[..len.min(4096)], Untouched::bytes);
    receive(fd, &mut [buffer], flags)
}

#[inline]
pub fn receive(fd: RawFd, into: &mut [&mut [u8]], flags: i32) -> Outcome<usize> {
    match table::kind(fd) {
        Kind::Native => fork_scheme::before_use(fd),
        Kind::Datagram => return datagram::receive(fd, into, flags).map(|received| received.len),
        _ => return anchored::io::receive(fd, into, flags),
    }
    if flags & MSG_ERRQUEUE != 0 {
        return Err(Stop::Pass);
    }
    let total: usize = into.iter().map(|part| part.len()).sum();
    let take = Take { copy: flags & MSG_TRUNC == 0, consume: flags & MSG_PEEK == 0 };
    let (mut handle, mut got) = (Handle::new(fd), 0);
    let outcome = wait::block(None, |turn| {
        let socket = handle.socket(turn)?;
        let stream = match socket.for_io(turn)? {
            Ready::Stream(stream) => stream,
            Ready::Connecting => return Ok(socket.wait(flags, got, |options| options.receive_timeout)),
            Ready::Dead => return Ok(Step::Done(())),
        };
        progress::drive();
        if flags & MSG_OOB != 0 {
            let byte = stream.transport.receive_urgent(take.consume).ok_or(Errno::INVAL)?;
            got = into
                .iter_mut()
                .find_map(|part| part.first_mut())
                .map(|first| *first = byte)
                .map_or(0, |()| 1);
            return Ok(Step::Done(()));
        }
        let skip = if take.consume { got } else { 0 };
        let (len, status) = stream.transport.receive(into, skip, take);
        got = skip + len;
        let enough = if flags & MSG_WAITALL != 0 { total } else { socket.low_water.load(Relaxed).min(total) };
        let is_at_mark =
            got > 0 && status.mark.is_some_and(|mark| mark.ahead == if take.consume { 0 } else { got });
        if got >= enough.max(1) || is_at_mark || (total == 0 && status.unread > 0) {
            return Ok(Step::Done(()));
        }
        if stream.has_read_ended(&status) {
            let error = if got == 0 { stream.take_read_error(&status) } else { None };
            return error.map_or(Ok(Step::Done(())), |errno| Err(errno.into()));
        }
        Ok(socket.wait(flags, got, |options| options.receive_timeout))
    });
    conclude_native(outcome, got)
}
