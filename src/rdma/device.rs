//! One open device: the completion queues that its queue pairs share, and their one completion channel.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use libc::pollfd;

use super::pool::Pool;
use crate::runtime::progress::PollSet;
use crate::sys::verbs::{AsyncEvent, Completion, CompletionQueue, Context, DeviceName};
use crate::sys::{Errno, Lock, Result, kernel};

/// Each further queue is twice the last. Sizes are one short of a power of two, because providers round up.
const FIRST_QUEUE: u32 = 2047;
const LARGEST_QUEUE: u32 = 65535;
/// The most batches that [`Device::poll`] takes from one queue, so that a flood cannot keep a thread from its own call.
const BATCHES_PER_POLL: u32 = 8;

/// The owner of a queue pair. It is called with the device's queues locked.
pub trait CompletionHandler: Send + Sync {
    fn handle_completions(&self, completions: &[Completion]);
    fn handle_device_failure(&self);
}

/// One queue pair's entries in a completion queue. An overflow is fatal to the queue, so every work request that could
/// be in flight has an entry reserved.
#[derive(Clone, Copy)]
pub struct CqReservation {
    queue: usize,
    entries: u32,
    /// The id for the queue pair's work requests. Its low half is an index into [`Queues::owners`], and its high half
    /// tells the successive users of that index apart.
    pub work_id: u64,
}

struct Queue {
    queue: Arc<CompletionQueue>,
    size: u32,
    /// The entries that no queue pair has reserved.
    free: u32,
}

struct Owner {
    work_id: u64,
    /// `None` until the queue pair is ready for completions.
    handler: Option<Arc<dyn CompletionHandler>>,
}

#[derive(Default)]
struct Queues {
    list: Vec<Queue>,
    owners: Vec<Option<Owner>>,
    reservations_made: u32,
}

pub struct Device {
    pub name: DeviceName,
    pub context: Arc<Context>,
    pub pool: Arc<Pool>,
    queues: Lock<Queues>,
    /// The device takes no new queue pairs, and is closed once the last has gone.
    is_obsolete: AtomicBool,
    /// It is being removed, or it or its completion channel has given an error.
    has_failed: AtomicBool,
    /// Its completion channel was readable at the last sleep.
    has_event: AtomicBool,
}

fn owner_index(work_id: u64) -> usize {
    work_id as u32 as usize
}

impl Device {
    pub fn open(name: &DeviceName) -> Result<Self> {
        let context = Context::open(name)?;
        Ok(Self {
            name: *name,
            pool: Pool::new(&context),
            context,
            queues: Lock::default(),
            is_obsolete: AtomicBool::new(false),
            has_failed: AtomicBool::new(false),
            has_event: AtomicBool::new(false),
        })
    }

    /// Whether a new queue pair for the device of this name can be made here.
    pub fn serves(&self, name: &DeviceName) -> bool {
        self.name == *name && !self.is_obsolete.load(SeqCst)
    }

    pub fn mark_obsolete(&self) {
        self.is_obsolete.store(true, SeqCst);
    }

    /// The device is being removed, or has reported a fatal error. Every connection on it ends.
    pub fn fail(&self) {
        self.fail_queues(&self.queues.lock());
    }

    fn fail_queues(&self, queues: &Queues) {
        self.mark_obsolete();
        self.has_failed.store(true, SeqCst);
        for handler in queues.owners.iter().flatten().filter_map(|owner| owner.handler.as_ref()) {
            handler.handle_device_failure();
        }
    }

    pub fn is_gone(&self) -> bool {
        self.has_failed.load(SeqCst)
    }

    /// Acts on the device's asynchronous events, and lists their descriptor again. True if a path may have changed.
    pub fn read_async_events(&self, polled: &[pollfd], watch: &mut PollSet) -> bool {
        let (fd, mut has_changed) = (self.context.async_event_fd(), false);
        if polled.iter().any(|polled| polled.fd == fd && polled.revents != 0) {
            match self.context.take_async_event() {
                Ok(AsyncEvent::Other) | Err(Errno::AGAIN | Errno::INTR) => {}
                Ok(AsyncEvent::PortChange | AsyncEvent::Reregister(_)) => has_changed = true,
                Ok(AsyncEvent::Fatal) | Err(_) => self.fail(),
            }
        }
        watch.extend((!self.is_gone()).then(|| kernel::interest(fd, libc::POLLIN)));
        has_changed
    }

    pub fn can_close(&self) -> bool {
        self.is_obsolete.load(SeqCst) && self.queues.lock().owners.iter().all(Option::is_none)
    }

    /// Finds room for a new queue pair's completions, in a new queue if need be.
    pub fn reserve(&self, entries: u32) -> Result<(CqReservation, Arc<CompletionQueue>)> {
        let Queues { list, owners, reservations_made } = &mut *self.queues.lock();
        let index = list.iter().position(|queue| queue.free >= entries).unwrap_or(list.len());
        if index == list.len() {
            let size = list.last().map_or(FIRST_QUEUE, |last| last.size * 2 + 1).min(LARGEST_QUEUE);
            let size = size.min(self.context.max_completions).max(entries);
            let queue = CompletionQueue::new(&self.context, size, index)?;
            queue.arm()?;
            list.push(Queue { queue, size, free: size });
        }
        list[index].free -= entries;
        let vacant = owners.iter().position(Option::is_none).unwrap_or(owners.len());
        if vacant == owners.len() {
            owners.push(None);
        }
        *reservations_made = reservations_made.wrapping_add(1);
        let work_id = u64::from(*reservations_made) << 32 | vacant as u64;
        owners[vacant] = Some(Owner { work_id, handler: None });
        Ok((CqReservation { queue: index, entries, work_id }, list[index].queue.clone()))
    }

    pub fn set_handler(&self, reservation: CqReservation, handler: Arc<dyn CompletionHandler>) {
        let CqReservation { work_id, .. } = reservation;
        self.queues.lock().owners[owner_index(work_id)] = Some(Owner { work_id, handler: Some(handler) });
    }

    /// Gives a reservation back. Its queue pair must have been destroyed.
    pub fn release(&self, reservation: CqReservation) {
        let mut queues = self.queues.lock();
        queues.owners[owner_index(reservation.work_id)] = None;
        queues.reap_all();
        queues.list[reservation.queue].free += reservation.entries;
    }

    /// Reaps some completions, unless another thread is doing so.
    #[inline]
    pub fn poll(&self) {
        if let Some(queues) = self.queues.try_lock() {
            queues.reap(|_| BATCHES_PER_POLL);
        }
    }

    /// Reaps all that has completed by now.
    pub fn drain(&self) {
        self.queues.lock().reap_all();
    }

    /// Prepares for a sleep, and returns the completion channel to sleep on, unless the device has failed.
    pub fn arm(&self) -> Option<RawFd> {
        let queues = self.queues.lock();
        let armed = self.rearm(&queues.list);
        queues.reap_all();
        if armed.is_err() {
            self.fail_queues(&queues);
        }
        (!self.has_failed.load(SeqCst)).then(|| self.context.completion_channel())
    }

    /// A queue stays armed until it has raised an event, so only the queue named by an event needs arming. If several
    /// events wait, the channel stays readable, and the next sleep returns at once.
    fn rearm(&self, queues: &[Queue]) -> Result<()> {
        if !self.has_event.swap(false, SeqCst) {
            return Ok(());
        }
        match self.context.take_completion_event() {
            Ok(index) => queues.get(index).map_or(Ok(()), |queue| queue.queue.arm()),
            Err(Errno::AGAIN | Errno::INTR) => Ok(()),
            Err(errno) => Err(errno),
        }
    }

    /// Notes whether a sleep found the completion channel readable. The next [`Self::arm`] reads the event.
    pub fn acknowledge(&self, polled: &[pollfd]) {
        let completion_channel = self.context.completion_channel();
        if polled.iter().any(|fd| fd.fd == completion_channel && fd.revents != 0) {
            self.has_event.store(true, SeqCst);
        }
    }
}

impl Queues {
    /// Reaps at least what the queues hold now, which cannot be more than their sizes.
    fn reap_all(&self) {
        self.reap(|queue| queue.size / 16 + 1);
    }

    #[inline]
    fn reap(&self, max_batches: impl Fn(&Queue) -> u32) {
        for queue in self.list.iter().filter(|queue| queue.free < queue.size) {
            for _ in 0..max_batches(queue) {
                if !queue.queue.poll(|batch| self.dispatch(batch)) {
                    break;
                }
            }
        }
    }

    #[inline(never)]
    fn dispatch(&self, batch: &[Completion]) {
        for run in batch.chunk_by(|a, b| a.work_id() == b.work_id()) {
            if let Some(Some(Owner { work_id, handler: Some(handler) })) =
                self.owners.get(owner_index(run[0].work_id()))
                && *work_id == run[0].work_id()
            {
                handler.handle_completions(run);
            }
        }
    }
}
