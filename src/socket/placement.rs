//! `riomap`, `riounmap` and `riowrite`.

use std::os::fd::RawFd;
use std::time::Duration;

use super::handle::Handle;
use super::stream::Stream;
use super::{Socket, table};
use crate::rdma::{Placed, Placement};
use crate::runtime::wait::{self, Step, Turn};
use crate::runtime::{Outcome, Stop, guard, progress};
use crate::sys::verbs::UserMemory;
use crate::sys::{Errno, Result};

/// How long an unmap waits for the peer. One that is stopped finds the entry gone when it goes on.
const FENCE_LIMIT: Duration = Duration::from_secs(2);

impl Socket {
    fn placement(&self) -> Result<(&Stream, &dyn Placement)> {
        let stream = self.stream.get().ok_or(Errno::INVAL)?.here()?;
        Ok((stream, stream.transport.placement()))
    }
}

/// Neither kind of wait ends for a signal, since the device may be using the program's memory meanwhile.
fn without_interruption<T>(
    is_due: impl Fn() -> bool,
    mut attempt: impl FnMut(&mut Turn) -> Outcome<Step<T>>,
) -> Outcome<Option<T>> {
    loop {
        let outcome = wait::block(None, |turn| {
            turn.needs_completions();
            progress::drive();
            attempt(turn)
        });
        if !matches!(outcome, Err(Stop::Fail(Errno::INTR))) || !is_due() {
            return outcome;
        }
    }
}

pub fn map(fd: RawFd, memory: UserMemory, offset: u64) -> Outcome<()> {
    guard::run(|| Ok(table::socket(fd)?.placement()?.1.map(memory, offset)?))
}

pub fn unmap(fd: RawFd, address: usize, len: usize) -> Outcome<()> {
    let fence = guard::run(|| Ok(table::socket(fd)?.placement()?.1.unmap(address, len)?))?;
    let mut handle = Handle::new(fd);
    for is_late in [false, true] {
        let attempt = |turn: &mut Turn| match handle.socket(turn)?.placement()?.1.release(fence, is_late) {
            true => Ok(Step::Done(())),
            false => Ok(Step::Wait { timeout: Some(FENCE_LIMIT), restarts: true }),
        };
        if without_interruption(|| true, attempt)?.is_some() {
            break;
        }
    }
    Ok(())
}

pub fn write(fd: RawFd, data: &[u8], offset: u64, flags: i32) -> Outcome<usize> {
    let (mut handle, mut done, lent) = (Handle::new(fd), 0, std::cell::Cell::new(None::<Placed>));
    let attempt = |turn: &mut Turn| {
        let socket = handle.socket(turn)?;
        let (stream, placement) = socket.placement()?;
        loop {
            if let Some(Placed { len, loan }) = lent.get() {
                if !loan.map_or(Ok(true), |loan| placement.is_back(loan))? {
                    return Ok(Step::Wait { timeout: None, restarts: true });
                }
                done += len;
                lent.set(None);
            }
            let status = stream.transport.status();
            if done == data.len() {
                return Ok(Step::Done(()));
            } else if stream.has_write_ended(&status) || !status.peer.reads() {
                return Err(stream.take_error(&status).unwrap_or(Errno::PIPE).into());
            }
            match placement.place(&data[done..], offset.checked_add(done as u64).ok_or(Errno::INVAL)?)? {
                Placed { len: 0, .. } => return Ok(socket.wait(flags, done, |options| options.send_timeout)),
                placed => lent.set(Some(placed)),
            }
        }
    };
    let outcome = without_interruption(|| lent.get().is_some(), attempt);
    super::io::conclude(outcome, done)
}
