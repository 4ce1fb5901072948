//! Waits that the kernel carries out, while a set has nothing in it that only we could report.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use libc::epoll_event;

use super::Epoll;
use super::moves::Mark;
use crate::runtime::{Stop, guard};
use crate::socket::anchored;
use crate::socket::table::{self, Entry};

/// The threads that were waiting are gone, and the parent may have lanes for what is in the sets.
pub fn after_fork_in_child() {
    for entry in table::within(0, RawFd::MAX).filter_map(table::get) {
        if let Entry::Epoll(set) = entry {
            set.visitors.store(0, Relaxed);
            set.is_inherited.store(true, Relaxed);
            set.is_parents.store(true, Relaxed);
            *set.recall.lock() = None;
        }
    }
}

/// Closes the descriptors by which sets recall their waiting threads, where no recall is under way.
pub fn close_idle_descriptors() {
    for entry in table::within(0, RawFd::MAX).filter_map(table::get) {
        if let Entry::Epoll(set) = entry {
            set.recall.lock().take_if(|_| set.visitors.load(SeqCst) == 0 || !set.is_managed());
        }
    }
}

/// A thread's wait in the kernel. It ends when dropped, by cancellation too.
pub struct KernelCall(Option<(Arc<Epoll>, Mark)>);

impl KernelCall {
    /// `None` if the wait is ours to carry out.
    pub fn begin(fd: RawFd) -> Option<Self> {
        let mut inherited = Vec::new();
        loop {
            let kernel_call = guard::run(|| {
                let Some(Entry::Epoll(set)) = table::get(fd) else { return Err(Stop::Pass) };
                if set.is_inherited.load(Relaxed) && set.is_inherited.swap(false, Relaxed) {
                    inherited = set.anchors().into_iter().map(|(fd, _)| fd).collect();
                } else if !set.is_managed() {
                    set.visitors.fetch_add(1, SeqCst);
                    let mark = set.moves.mark();
                    let mut kernel_call = Self(Some((set, mark)));
                    kernel_call
                        .0
                        .as_ref()
                        .is_some_and(|(set, _)| set.is_managed())
                        .then(|| kernel_call.end());
                    return Ok(kernel_call.0.is_some().then_some(kernel_call));
                }
                Ok(None)
            });
            if inherited.is_empty() {
                return kernel_call.unwrap_or(Some(Self(None)));
            }
            inherited.drain(..).for_each(anchored::kernel_call::touch);
        }
    }

    /// Takes our tokens out of what the kernel gave. Returns how many events are left, or `None` if the
    /// wait must go on.
    pub fn finish(mut self, events: &mut [epoll_event]) -> Option<usize> {
        let sift = || {
            let Some((set, mark)) = &self.0 else { return Ok(Some(events.len())) };
            let count = set.sift(events);
            let is_over = count > 0 || (events.is_empty() && !set.moves.any_since(*mark));
            self.end();
            Ok(is_over.then_some(count))
        };
        guard::run(sift).unwrap_or(Some(events.len()))
    }

    fn end(&mut self) {
        if let Some((set, _)) = self.0.take()
            && set.visitors.fetch_sub(1, SeqCst) > 1
            && set.is_managed()
        {
            set.recall_visitors();
        }
    }
}

impl Drop for KernelCall {
    fn drop(&mut self) {
        if self.0.is_some() {
            guard::enter(|| self.end());
        }
    }
}
