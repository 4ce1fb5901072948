//! Sending and receiving on a native socket, with TCP's rules for flags and errors.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use libc::{MSG_ERRQUEUE, MSG_FASTOPEN, MSG_OOB, MSG_PEEK, MSG_TRUNC, MSG_WAITALL};

use super::socket::{Mode, Socket};
use super::stream::Stream;
use crate::fd::table;
use crate::lane::Way;
use crate::proto::parts::window;
use crate::rdma::{Peer, Protocol, Take};
use crate::runtime::wait::Turn;
use crate::runtime::{Outcome, Stop, guard, progress};
use crate::socket::blocking::{Blocking, Call, Tried, total_len};
use crate::socket::file_source::FileSource;
use crate::socket::plan::Policy;
use crate::socket::process_state::wait_out_exit;
use crate::sys::{Errno, Result};

/// The most that a write to a closed peer appears to send, as if into the kernel's send buffer.
const BOUNCE_LIMIT: usize = 64 << 10;
/// A write of this size may be offered for the peer to fetch by RDMA read, as SDP allows.
const LARGE: usize = 64 << 10;
/// How long a send waits for the peer to answer such an offer, before it counts all of the offer as sent.
const OFFER_WAIT: Duration = Duration::from_millis(200);

impl Blocking for Socket {
    fn timeout(&self, _: RawFd, way: Way) -> Result<Option<Duration>> {
        if self.is_nonblocking.load(Relaxed) {
            return Ok(Some(Duration::ZERO));
        }
        let options = self.options.lock();
        Ok(if way == Way::In { options.receive_timeout } else { options.send_timeout })
    }
}

enum Connection<'a> {
    Open(&'a Stream),
    Connecting,
    /// A connect has failed, and its error has been reported.
    Failed,
}

#[inline]
fn connection<'a>(socket: &'a Socket, turn: &mut Turn) -> Outcome<Connection<'a>> {
    // The mode is read first. A connect that finishes in between then shows as a stream.
    match (socket.mode(), socket.stream.get()) {
        (_, Some(stream)) => {
            turn.needs_completions();
            Ok(Connection::Open(stream.here()?))
        }
        (Mode::Connecting, _) => Ok(Connection::Connecting),
        (Mode::Failed, _) => {
            socket.take_connect_error().map_or(Ok(Connection::Failed), |errno| Err(errno.into()))
        }
        _ => Err(Stop::Pass),
    }
}

#[inline]
fn conclude(call: &Call, outcome: Outcome<bool>) -> Outcome<usize> {
    if call.done == 0 && outcome != Err(Stop::Pass) {
        wait_out_exit();
    }
    call.result(outcome)
}

#[inline(always)]
pub fn send(fd: RawFd, data: &[&[u8]], flags: i32) -> Outcome<usize> {
    let total = total_len(data);
    let mut sent = 0;
    // A small write usually fits, and then needs nothing of the blocking loop.
    if total < LARGE && flags & MSG_OOB == 0 {
        guard::test_cancel();
        sent = guard::run(|| {
            let socket = table::find::<Socket>(fd)?;
            Ok(socket.usable_stream().map_or(0, |stream| stream.transport.send(data, 0)))
        })?;
    }
    if sent == total && total > 0 { Ok(total) } else { send_the_rest(fd, data, flags, sent) }
}

#[inline(never)]
fn send_the_rest(fd: RawFd, data: &[&[u8]], flags: i32, sent: usize) -> Outcome<usize> {
    let total = total_len(data);
    let mut call = Call::new(fd, Way::Out, flags);
    call.done = sent;
    send_with(call, |socket, stream, call| {
        let left = total - call.done;
        let len = if left > 0 && flags & MSG_OOB != 0 {
            send_urgently(stream, data, call.done)?
        } else if left >= LARGE
            // Only a call that may block can make an offer, since it has to wait for the peer's answer.
            && call.timeout(socket)?.is_none()
            && window(data, call.done, usize::MAX).next().is_some_and(|part| stream.transport.advertise(part))
        {
            return Ok(Fed::Offered);
        } else {
            stream.transport.send(data, call.done)
        };
        Ok(Fed::Sent { len, left: left - len })
    })
}

/// Sends `data` after its first `sent` bytes, with the last byte as the urgent one.
#[cold]
fn send_urgently(stream: &Stream, data: &[&[u8]], sent: usize) -> Result<usize> {
    let mut parts: Vec<&[u8]> = data.iter().copied().filter(|part| !part.is_empty()).collect();
    let byte = *parts.last_mut().and_then(|last| last.split_off_last()).ok_or(Errno::INVAL)?;
    if total_len(&parts) > sent {
        return Ok(stream.transport.send(&parts, sent));
    }
    Ok(stream.transport.send_urgent(byte)?.into())
}

pub fn send_file(fd: RawFd, mut file: FileSource) -> Outcome<usize> {
    send_with(Call::new(fd, Way::Out, 0), |_, stream, call| {
        // The file is read even when there is no room, since that finds its end or a bad descriptor.
        let chunk = file.read(call.done, stream.transport.status().room)?;
        let len = stream.transport.send(&[&chunk], 0);
        let left = file.advance(call.done + len)?;
        // How much of the file is left is unknown, so a write to a closed peer counts for one chunk.
        let is_last = chunk.is_empty() || stream.transport.status().peer == Peer::Closed;
        Ok(Fed::Sent { len, left: if is_last { chunk.len() - len } else { left } })
    })
}

/// What became of the bytes that a send gave to the transport.
enum Fed {
    /// The transport took `len` bytes, and the call has `left` more.
    Sent { len: usize, left: usize },
    /// The peer has been offered the bytes, and its answer will say how many were sent.
    Offered,
}

/// Calls `feed` until it has no more to send.
fn send_with(
    mut call: Call,
    mut feed: impl FnMut(&Socket, &Stream, &mut Call) -> Result<Fed>,
) -> Outcome<usize> {
    let mut offered_at = None::<Instant>;
    let outcome = call.run(|socket: &Socket, call, turn| {
        let stream = match connection(socket, turn) {
            Ok(Connection::Open(stream)) => stream,
            Ok(Connection::Connecting) => return Ok(Tried::WouldBlock),
            Ok(Connection::Failed) => return Err(Errno::PIPE.into()),
            // The kernel would connect over TCP. This errno tells the program to call `connect`.
            Err(Stop::Pass) if call.flags & MSG_FASTOPEN != 0 && socket.policy != Policy::Fallback => {
                return Err(Errno::OPNOTSUPP.into());
            }
            Err(stop) => return Err(stop),
        };
        if call.flags & MSG_OOB != 0 && stream.transport.description().tuning.protocol != Protocol::Sdp {
            return Err(Errno::OPNOTSUPP.into());
        }
        let mut has_reaped = false;
        loop {
            if let Some(start) = offered_at {
                progress::drive();
                let Some(len) = stream.transport.poll_advert(start.elapsed() >= OFFER_WAIT) else {
                    turn.look_again_soon();
                    return Ok(Tried::InProgress);
                };
                call.done += len;
                offered_at = None;
                has_reaped = false;
            }
            let Fed::Sent { len, left } = feed(socket, stream, call)? else {
                offered_at = Some(Instant::now());
                continue;
            };
            call.done += len;
            if len > 0 && left == 0 {
                return Ok(Tried::Done);
            }
            let status = stream.transport.status();
            if len == 0 && stream.has_write_ended(&status) {
                let error = if call.done == 0 { stream.take_error(&status) } else { None };
                return Err(error.unwrap_or(Errno::PIPE).into());
            }
            if left > 0 && status.peer == Peer::Closed {
                call.done += left.min(BOUNCE_LIMIT);
                stream.bounce();
            }
            if left == 0 || status.peer == Peer::Closed {
                return Ok(Tried::Done);
            }
            if len == 0 && has_reaped {
                return Ok(Tried::WouldBlock);
            }
            // Completions that have not been reaped yet may make room.
            has_reaped = len == 0;
            if has_reaped {
                progress::drive();
            }
        }
    });
    // A signal has ended the wait for an answer. The peer may still read what it was offered, so that counts as sent.
    if offered_at.is_some() {
        let _ = call.run(|socket: &Socket, call, _| {
            call.done +=
                socket.stream.get().and_then(|stream| stream.transport.poll_advert(true)).unwrap_or(0);
            Ok(Tried::Done)
        });
    }
    conclude(&call, outcome)
}

#[inline(always)]
pub fn receive(fd: RawFd, into: &mut [&mut [u8]], flags: i32) -> Outcome<usize> {
    let total = total_len(into);
    let mut got = 0;
    // A plain read often finds its bytes waiting, and then needs nothing of the blocking loop.
    if total > 0 && flags & (MSG_ERRQUEUE | MSG_OOB | MSG_PEEK | MSG_TRUNC | MSG_WAITALL) == 0 {
        guard::test_cancel();
        let is_enough = guard::run(|| {
            let socket = table::find::<Socket>(fd)?;
            let Some(stream) = socket.usable_stream() else { return Ok(false) };
            // Reaping completions cannot add to a read that the bytes left by the last one will fill.
            let reaps = stream.left_unread.load(Relaxed) < total;
            if reaps {
                progress::drive();
            }
            let (len, status) = stream.transport.receive(into, 0, Take { copy: true, consume: true });
            stream.left_unread.store(status.unread, Relaxed);
            got = len;
            Ok(len == total || (reaps && len >= socket.low_water.load(Relaxed)))
        })?;
        if is_enough {
            return Ok(got);
        }
    }
    receive_the_rest(fd, into, flags, got)
}

#[inline(never)]
fn receive_the_rest(fd: RawFd, into: &mut [&mut [u8]], flags: i32, got: usize) -> Outcome<usize> {
    if flags & MSG_ERRQUEUE != 0 {
        return Err(Stop::Pass);
    }
    let mut call = Call::new(fd, Way::In, flags);
    call.done = got;
    let outcome = call.run(|socket: &Socket, call, turn| match connection(socket, turn)? {
        Connection::Open(stream) if call.flags & MSG_OOB != 0 => receive_urgent(stream, into, call),
        Connection::Open(stream) => try_receive(socket, stream, into, call),
        Connection::Connecting => Ok(Tried::WouldBlock),
        Connection::Failed => Ok(Tried::Done),
    });
    conclude(&call, outcome)
}

#[inline]
fn try_receive(socket: &Socket, stream: &Stream, into: &mut [&mut [u8]], call: &mut Call) -> Outcome<Tried> {
    let total = total_len(into);
    let take = Take { copy: call.flags & MSG_TRUNC == 0, consume: call.flags & MSG_PEEK == 0 };
    progress::drive();
    let skip = if take.consume { call.done } else { 0 };
    let (len, status) = stream.transport.receive(into, skip, take);
    stream.left_unread.store(status.unread, Relaxed);
    let got = skip + len;
    call.done = got;
    let enough =
        if call.flags & MSG_WAITALL != 0 { total } else { socket.low_water.load(Relaxed).min(total) };
    let is_at_mark =
        got > 0 && status.mark.is_some_and(|mark| mark.ahead == if take.consume { 0 } else { got });
    if got >= enough.max(1) || is_at_mark || (total == 0 && status.unread > 0) {
        return Ok(Tried::Done);
    } else if !stream.has_read_ended(&status) {
        return Ok(Tried::WouldBlock);
    }
    let error = if got == 0 { stream.take_read_error(&status) } else { None };
    error.map_or(Ok(Tried::Done), |errno| Err(errno.into()))
}

#[cold]
fn receive_urgent(stream: &Stream, into: &mut [&mut [u8]], call: &mut Call) -> Outcome<Tried> {
    progress::drive();
    let byte = stream.transport.receive_urgent(call.flags & MSG_PEEK == 0).ok_or(Errno::INVAL)?;
    if let Some(first) = into.iter_mut().find_map(|part| part.first_mut()) {
        *first = byte;
        call.done = 1;
    }
    Ok(Tried::Done)
}
