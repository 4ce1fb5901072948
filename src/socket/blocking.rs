//! The loop in which every kind of socket sends and receives.
//!
//! A socket supplies one try that never waits. This file adds Linux's rules for MSG_DONTWAIT and O_NONBLOCK, for
//! time-outs, for signals and SA_RESTART, for short counts, and for a `close` by another thread.

use std::os::fd::RawFd;
use std::time::Duration;

use crate::fd::table::{self, Kind};
use crate::fd::{FileOps, Handle};
use crate::lane::Way;
use crate::runtime::wait::{self, Step, Turn};
use crate::runtime::{Outcome, Stop};
use crate::sys::{Errno, Result};

pub trait Blocking: FileOps {
    /// How long a call in this direction may wait. That is zero for a non-blocking socket, and `None` for no limit.
    fn timeout(&self, fd: RawFd, way: Way) -> Result<Option<Duration>>;
}

/// How one try has ended.
pub enum Tried {
    Done,
    /// The call would have to wait for bytes or for room.
    WouldBlock,
    /// The call must wait for the outcome of something that it has begun, whatever its flags and time-out say.
    InProgress,
}

/// One call of the program's that sends or receives.
pub struct Call {
    pub handle: Handle,
    pub way: Way,
    pub flags: i32,
    /// The bytes that the call has moved so far.
    pub done: usize,
    /// As in Linux, a call reads its time-out once. It does so only when it first needs it.
    timeout: Option<Option<Duration>>,
}

impl Call {
    #[inline]
    pub fn new(fd: RawFd, way: Way, flags: i32) -> Self {
        Self { handle: Handle::new(fd), way, flags, done: 0, timeout: None }
    }

    /// How long the call may wait.
    #[inline]
    pub fn timeout(&mut self, socket: &impl Blocking) -> Result<Option<Duration>> {
        match self.timeout {
            _ if self.flags & libc::MSG_DONTWAIT != 0 => Ok(Some(Duration::ZERO)),
            Some(known) => Ok(known),
            None => Ok(*self.timeout.insert(socket.timeout(self.handle.fd, self.way)?)),
        }
    }

    /// Calls `attempt` until it is done, and waits in between. Returns false if the call's time ran out.
    #[inline]
    pub fn run<S: Blocking>(
        &mut self,
        mut attempt: impl FnMut(&S, &mut Self, &mut Turn) -> Outcome<Tried>,
    ) -> Outcome<bool> {
        let finished = wait::block(None, |turn| {
            let socket = self.handle.get::<S>(turn).map_err(|stop| self.without_socket(stop))?;
            Ok(match attempt(&socket, self, turn)? {
                Tried::Done => Step::Done(()),
                Tried::InProgress => Step::Wait { timeout: None, restarts: false },
                Tried::WouldBlock => {
                    let timeout = self.timeout(&*socket)?;
                    // signal(7): a call is restarted only if it has no time-out and has moved nothing.
                    Step::Wait { timeout, restarts: timeout.is_none() && self.done == 0 }
                }
            })
        });
        finished.map(|finished| finished.is_some())
    }

    /// Another thread has closed or replaced the descriptor. Nobody can tell that a call had begun if it was not
    /// asleep by then, so such a call goes to whatever the kernel has under that number now.
    #[cold]
    fn without_socket(&self, stop: Stop) -> Stop {
        let is_kernels = matches!(table::kind(self.handle.fd), Kind::Foreign | Kind::Plain | Kind::Closing);
        if is_kernels && !self.handle.is_bound { Stop::Pass } else { stop }
    }

    /// Turns the outcome of [`Self::run`] into the call's. A call that has moved bytes reports them, whatever stopped
    /// it.
    #[inline]
    pub fn result(&self, outcome: Outcome<bool>) -> Outcome<usize> {
        match outcome {
            _ if self.done > 0 => Ok(self.done),
            Ok(true) => Ok(0),
            Ok(false) => Err(Errno::AGAIN.into()),
            Err(stop) => Err(stop),
        }
    }
}

#[inline(always)]
pub fn total_len(parts: &[impl AsRef<[u8]>]) -> usize {
    match parts {
        [only] => only.as_ref().len(),
        _ => parts.iter().map(|part| part.as_ref().len()).sum(),
    }
}
