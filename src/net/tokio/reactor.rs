//! The one task in each runtime that reaps completions, so that a peer wakes the runtime's own threads directly.

use std::future::poll_fn;
use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Handle, Id};

use crate::runtime::guard;
use crate::runtime::lookout::Lookout;
use crate::sys::{Errno, Lock};

static REACTORS: Lock<Vec<(Id, Weak<Reactor>)>> = Lock::new(Vec::new());

/// What the sockets of one runtime share.
pub struct Reactor {
    runtime: Handle,
    has_task: AtomicBool,
    /// How many directions of sockets have had their tasks woken, and have not been polled since.
    pub runnable: AtomicUsize,
}

impl Reactor {
    /// # Panics
    /// Outside a runtime, as tokio's own sockets do.
    pub fn current() -> Arc<Self> {
        let runtime = Handle::current();
        let mut reactors = REACTORS.lock();
        reactors.retain(|(_, reactor)| reactor.strong_count() > 0);
        let known =
            reactors.iter().find(|(id, _)| *id == runtime.id()).and_then(|(_, reactor)| reactor.upgrade());
        known.unwrap_or_else(|| {
            let new =
                Arc::new(Self { runtime, has_task: AtomicBool::new(false), runnable: AtomicUsize::new(0) });
            reactors.push((new.runtime.id(), Arc::downgrade(&new)));
            new
        })
    }

    /// Has the runtime watch a descriptor, which must stay open until the result is dropped.
    // The replacement for `with_interest` is unsafe, and older releases lack it.
    #[allow(deprecated)]
    pub fn watch(&self, fd: RawFd, interest: Interest) -> io::Result<AsyncFd<RawFd>> {
        let _entered = self.runtime.enter();
        AsyncFd::with_interest(fd, interest)
    }

    /// Starts the task, which then lasts as long as the runtime. If it fails, the progress thread stands in for it until
    /// the next call.
    pub fn start(self: &Arc<Self>) {
        if !self.has_task.load(Relaxed) && !self.has_task.swap(true, Relaxed) {
            let reactor = self.clone();
            self.runtime.spawn(async move {
                let _ = reactor.reap().await;
                reactor.has_task.store(false, Relaxed);
            });
        }
    }

    async fn reap(&self) -> io::Result<()> {
        let waker = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
        let lookout = guard::within(|| Lookout::new(move || waker.wake_by_ref()))?;
        let fd = lookout.fd();
        let mut lookout = Closing(Some(lookout));
        let watched = self.watch(fd, Interest::READABLE)?;
        poll_fn(|context: &mut Context<'_>| {
            while let Poll::Ready(edge) = watched.poll_read_ready(context) {
                edge?.clear_ready();
            }
            if !guard::within(|| lookout.0.as_mut().map(Lookout::arm).ok_or(Errno::BADF))? {
                context.waker().wake_by_ref();
            }
            Poll::Pending
        })
        .await
    }
}

/// Closes the lookout when the runtime drops the task.
struct Closing(Option<Lookout>);

impl Drop for Closing {
    fn drop(&mut self) {
        guard::enter(|| self.0.take().into_iter().for_each(Lookout::close));
    }
}
