//! Direct data placement: `riomap`, `riounmap` and `riowrite`.
//!
//! A signal does not end a wait here while the device may still be using the program's memory.

use std::os::fd::RawFd;
use std::time::Duration;

use super::socket::Socket;
use super::stream::Stream;
use crate::fd::{Handle, table};
use crate::lane::Way;
use crate::rdma::{Placed, Placement};
use crate::runtime::wait::{self, Step, Turn};
use crate::runtime::{Outcome, Stop, guard, progress};
use crate::socket::blocking::{Call, Tried};
use crate::sys::verbs::UserMemory;
use crate::sys::{Errno, Result};

/// How long an unmap waits for the peer. A peer that is stopped finds the region gone when it continues.
const FENCE_LIMIT: Duration = Duration::from_secs(2);

fn placement(socket: &Socket) -> Result<(&Stream, &dyn Placement)> {
    let stream = socket.stream.get().ok_or(Errno::INVAL)?.here()?;
    Ok((stream, stream.transport.placement()))
}

fn reap(turn: &mut Turn) {
    turn.needs_completions();
    progress::drive();
}

pub fn map(fd: RawFd, memory: UserMemory, offset: u64) -> Outcome<()> {
    guard::run(|| Ok(placement(&*table::find(fd)?)?.1.map(memory, offset)?))
}

pub fn unmap(fd: RawFd, address: usize, len: usize) -> Outcome<()> {
    let fence = guard::run(|| Ok(placement(&*table::find(fd)?)?.1.unmap(address, len)?))?;
    let mut handle = Handle::new(fd);
    let mut is_late = false;
    loop {
        let released = wait::block(None, |turn| {
            reap(turn);
            Ok(match placement(&*handle.get(turn)?)?.1.release(fence, is_late) {
                true => Step::Done(()),
                false => Step::Wait { timeout: Some(FENCE_LIMIT), restarts: true },
            })
        });
        match released {
            Err(Stop::Fail(Errno::INTR)) => {}
            Ok(None) if !is_late => is_late = true,
            other => return other.map(drop),
        }
    }
}

pub fn write(fd: RawFd, data: &[u8], offset: u64, flags: i32) -> Outcome<usize> {
    let mut call = Call::new(fd, Way::Out, flags);
    // The write that the device has not finished with.
    let mut in_flight = None::<Placed>;
    loop {
        let outcome = call.run(|socket: &Socket, call, turn| {
            reap(turn);
            let (stream, placement) = placement(socket)?;
            loop {
                if let Some(Placed { len, zero_copy }) = in_flight {
                    if !zero_copy.map_or(Ok(true), |zero_copy| placement.is_write_complete(zero_copy))? {
                        return Ok(Tried::InProgress);
                    }
                    call.done += len;
                    in_flight = None;
                }
                let status = stream.transport.status();
                if call.done == data.len() {
                    return Ok(Tried::Done);
                } else if stream.has_write_ended(&status) || !status.peer.reads() {
                    return Err(stream.take_error(&status).unwrap_or(Errno::PIPE).into());
                }
                let target = offset.checked_add(call.done as u64).ok_or(Errno::INVAL)?;
                match placement.place(&data[call.done..], target)? {
                    Placed { len: 0, .. } => return Ok(Tried::WouldBlock),
                    placed => in_flight = Some(placed),
                }
            }
        });
        if outcome != Err(Errno::INTR.into()) || in_flight.is_none() {
            return call.result(outcome);
        }
    }
}
