//! One device: its completion queues, which all its connections share, and their single doorbell.

use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use libc::pollfd;
use smallvec::SmallVec;

use super::Key;
use super::pool::Pool;
use crate::sys::verbs::{Completion, CompletionQueue, Context, DeviceName};
use crate::sys::{Errno, Lock, Result};

/// Each further queue is twice the last. Sizes are one short of a power of two, as providers round up.
const FIRST_QUEUE: u32 = 2047;
const LARGEST_QUEUE: u32 = 65535;
/// Batches reaped from one queue in passing, so that a flood cannot keep a thread from its own call.
const CASUAL_BATCHES: u32 = 8;

/// A completion queue overflows fatally, so every work request that could be in flight has a place.
struct Queue {
    queue: Arc<CompletionQueue>,
    size: u32,
    free: u32,
}

/// A queue pair's owner.
pub trait Member: Send + Sync {
    fn complete(&self, completions: &[Completion]);
    /// The device has failed.
    fn fail(&self);
}

/// One connection's share of a queue.
#[derive(Clone, Copy)]
pub struct Seat {
    queue: usize,
    entries: u32,
}

#[derive(Default)]
struct Queues {
    list: Vec<Queue>,
    members: BTreeMap<Key, Arc<dyn Member>>,
}

pub struct Device {
    name: DeviceName,
    pub context: Arc<Context>,
    pub pool: Arc<Pool>,
    queues: Lock<Queues>,
    /// It takes no new connections, and is closed once the last has gone.
    is_retired: AtomicBool,
    is_removed: AtomicBool,
    is_dead: AtomicBool,
    has_rung: AtomicBool,
}

impl Device {
    pub fn open(name: &DeviceName) -> Result<Self> {
        let context = Context::open(name)?;
        let (is_retired, is_removed, is_dead, has_rung) = Default::default();
        Ok(Self {
            name: *name,
            pool: Pool::new(&context),
            context,
            queues: Lock::default(),
            is_retired,
            is_removed,
            is_dead,
            has_rung,
        })
    }

    pub fn serves(&self, name: &DeviceName) -> bool {
        self.name == *name && !self.is_retired.load(SeqCst)
    }

    pub fn retire(&self) {
        self.is_retired.store(true, SeqCst);
    }

    /// The kernel has removed it.
    pub fn lose(&self) {
        self.retire();
        self.is_removed.store(true, SeqCst);
    }

    pub fn is_gone(&self) -> bool {
        self.is_removed.load(SeqCst) || self.is_dead.load(SeqCst)
    }

    pub fn is_spent(&self) -> bool {
        self.is_retired.load(SeqCst) && self.queues.lock().members.is_empty()
    }

    pub fn reserve(&self, entries: u32) -> Result<(Seat, Arc<CompletionQueue>)> {
        let list = &mut self.queues.lock().list;
        let index = list.iter().position(|queue| queue.free >= entries).unwrap_or(list.len());
        if index == list.len() {
            let size = list.last().map_or(FIRST_QUEUE, |last| last.size * 2 + 1).min(LARGEST_QUEUE);
            let size = size.min(self.context.max_completions).max(entries);
            let queue = CompletionQueue::new(&self.context, size, index)?;
            queue.arm()?;
            list.push(Queue { queue, size, free: size });
        }
        list[index].free -= entries;
        Ok((Seat { queue: index, entries }, list[index].queue.clone()))
    }

    pub fn join(&self, key: Key, member: Arc<dyn Member>) {
        self.queues.lock().members.insert(key, member);
    }

    /// Gives a seat back, once its queue pair is gone.
    pub fn leave(&self, key: Key, seat: Seat) {
        let mut queues = self.queues.lock();
        queues.members.remove(&key);
        queues.reap(u32::MAX);
        queues.list[seat.queue].free += seat.entries;
    }

    pub fn drive(&self) {
        if let Some(queues) = self.queues.try_lock() {
            queues.reap(CASUAL_BATCHES);
        }
    }

    /// Reaps all that has completed by now.
    pub fn drain(&self) {
        self.queues.lock().reap(u32::MAX);
    }

    /// Returns the doorbell, unless the device has failed.
    pub fn arm(&self) -> Option<RawFd> {
        let queues = self.queues.lock();
        let armed = self.rearm(&queues.list);
        queues.reap(u32::MAX);
        if armed.is_err() {
            self.fail(&queues);
        }
        (!self.is_dead.load(SeqCst)).then(|| self.context.completion_channel())
    }

    /// A queue stays armed until it rings. With several rings waiting, the next sleep ends at once.
    fn rearm(&self, queues: &[Queue]) -> Result<()> {
        if !self.has_rung.swap(false, SeqCst) {
            return Ok(());
        }
        match self.context.take_ring() {
            Ok(index) => queues.get(index).map_or(Ok(()), |queue| queue.queue.arm()),
            Err(Errno::AGAIN | Errno::INTR) => Ok(()),
            Err(errno) => Err(errno),
        }
    }

    pub fn acknowledge(&self, polled: &[pollfd]) {
        let completion_channel = self.context.completion_channel();
        if polled.iter().any(|fd| fd.fd == completion_channel && fd.revents != 0) {
            self.has_rung.store(true, SeqCst);
        }
    }

    fn fail(&self, queues: &Queues) {
        self.retire();
        self.is_dead.store(true, SeqCst);
        queues.members.values().for_each(|connection| connection.fail());
    }
}

impl Queues {
    #[inline]
    fn reap(&self, batches: u32) {
        for queue in self.list.iter().filter(|queue| queue.free < queue.size) {
            // What was there at the start cannot be more than the queue holds.
            for _ in 0..batches.min(queue.size / 16 + 1) {
                let mut batch: SmallVec<[Completion; 32]> = SmallVec::new();
                let has_more = queue.queue.poll(|completion| batch.push(completion));
                for run in batch.chunk_by(|a, b| a.id == b.id) {
                    if let Some(connection) = self.members.get(&run[0].id) {
                        connection.complete(run);
                    }
                }
                if !has_more {
                    break;
                }
            }
        }
    }
}
