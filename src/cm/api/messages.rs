//! A queue pair for a program that has no verbs library of its own.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::types::{Info, QueuePair};
use crate::runtime::guard::{self, Guarded};
use crate::runtime::wait;
use crate::sys::verbs::{
    self, Capacity, CompletionQueue, Context, Domain, Opcode, Outcome, PeerAccess, Registered, SendRequest,
    Span, Transition,
};
use crate::sys::{Errno, Lock, Result};

/// A queue pair that sends and receives whole messages, through buffers of its own.
pub struct Messages {
    inner: Guarded<Lock<Inner>>,
    number: u32,
}

struct Inner {
    /// Declared first, so that it is destroyed before its buffers.
    queue_pair: verbs::QueuePair,
    completions: Arc<CompletionQueue>,
    context: Arc<Context>,
    /// There is one buffer for each receive, and then one to send from.
    buffers: Registered,
    size: usize,
    depth: usize,
    /// How many receives have been posted, and how many the program has read.
    posted: usize,
    read: usize,
    /// The lengths of the messages that have arrived and are unread.
    arrived: std::collections::VecDeque<usize>,
    is_sending: bool,
    has_failed: bool,
}

impl Inner {
    fn buffer(&self, slot: usize, len: usize) -> Span {
        self.buffers.span(slot * self.size, len)
    }

    fn post_receives(&mut self) -> Result<()> {
        let numbers = self.posted..self.read + self.depth;
        self.posted = numbers.end;
        self.queue_pair.post_receives(numbers.map(|number| self.buffer(number % self.depth, self.size)))
    }

    fn reap(&mut self) -> Result<()> {
        let _ = self.context.take_completion_event();
        self.completions.arm()?;
        while self.completions.poll(|batch| {
            for completion in batch {
                match completion.outcome() {
                    Outcome::Sent => self.is_sending = false,
                    Outcome::Received { len, .. } => self.arrived.push_back(self.size.min(len as usize)),
                    Outcome::Failed(_) => self.has_failed = true,
                }
            }
        }) {}
        Ok(())
    }
}

impl Messages {
    /// Makes one on the connection's device, with `depth` receives of `size` bytes. They are posted at its first step.
    pub fn new(connection: &Info, depth: u16, size: u32) -> io::Result<Self> {
        let (name, depth, size) =
            (connection.device.as_bytes(), usize::from(depth.max(1)), size.max(1) as usize);
        let made = guard::within(|| {
            let context = Context::open(&std::array::from_fn(|at| name.get(at).copied().unwrap_or(0)))?;
            let (domain, completions) =
                (Domain::new(&context)?, CompletionQueue::new(&context, depth as u32 + 1, 0)?);
            let queue_pair = verbs::QueuePair::new(
                &domain,
                &completions,
                0,
                Capacity { sends: 1, receives: depth as u32, inline: 0 },
            )?;
            let (buffers, number) =
                (Registered::new(&domain, (depth + 1) * size, PeerAccess::None)?, queue_pair.number());
            let (posted, read, arrived, is_sending, has_failed) = Default::default();
            let inner = Inner {
                queue_pair,
                completions,
                context,
                buffers,
                size,
                depth,
                posted,
                read,
                arrived,
                is_sending,
                has_failed,
            };
            Ok(Self { inner: Guarded::new(Lock::new(inner)), number })
        });
        Ok(made?)
    }

    fn wait<T>(
        &self,
        timeout: Option<Duration>,
        mut look: impl FnMut(&mut Inner) -> Option<T>,
    ) -> io::Result<T> {
        let outcome = wait::until(timeout, |attempt| {
            let inner = &mut *self.inner.lock();
            attempt.watch_fd(inner.context.completion_channel(), libc::POLLIN);
            inner.reap()?;
            look(inner).map_or(if inner.has_failed { Err(Errno::CONNRESET) } else { Ok(None) }, |found| {
                Ok(Some(found))
            })
        });
        Ok(outcome?)
    }

    /// Sends a message, and returns once the peer's device has it.
    pub fn send(&mut self, message: &[u8]) -> io::Result<()> {
        guard::within(|| {
            let inner = &mut *self.inner.lock();
            inner.buffers.write(
                inner.depth * inner.size,
                Some(message).filter(|_| message.len() <= inner.size).ok_or(Errno::MSGSIZE)?,
            );
            let source = inner.buffer(inner.depth, message.len());
            inner.is_sending = true;
            inner.queue_pair.post_sends(&[SendRequest {
                opcode: Opcode::Send,
                source,
                target: source,
                signalled: true,
            }])
        })?;
        self.wait(None, |inner| (!inner.is_sending).then_some(()))
    }

    /// Waits for the next message. ETIMEDOUT if none comes in time.
    pub fn receive(&mut self, timeout: Option<Duration>) -> io::Result<Vec<u8>> {
        self.wait(timeout, |inner| {
            let mut message = vec![0; inner.arrived.pop_front()?];
            inner.buffers.read(inner.read % inner.depth * inner.size, &mut message);
            inner.read += 1;
            inner.has_failed |= inner.post_receives().is_err();
            Some(message)
        })
    }
}

impl QueuePair for Messages {
    fn number(&self) -> u32 {
        self.number
    }

    fn modify(&mut self, step: &Transition) -> io::Result<()> {
        let modified = guard::within(|| {
            let mut inner = self.inner.lock();
            inner.queue_pair.modify(*step).and_then(|()| inner.post_receives())
        });
        Ok(modified?)
    }
}
