//! `epoll_wait` in the kernel, for a set that is in kernel mode.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use libc::epoll_event;

use super::control::members;
use super::item::Epoll;
use super::mode::{Mark, Mode};
use super::set::keep_programs_events;
use super::sharing;
use crate::fd::file::downcast;
use crate::fd::table;
use crate::runtime::{Stop, guard};

/// Forgets the parent's waiting threads, and notes that the parent may manage what is in the sets.
pub fn after_fork_in_child() {
    for (_, set) in table::all::<Epoll>() {
        set.change_mode(Mode::forget_kernel_waiters);
        set.is_inherited.store(true, Relaxed);
        set.is_unused_since_fork.store(true, Relaxed);
        *set.recall_event.lock() = None;
        set.lower();
    }
}

/// Closes the descriptors by which sets recall their waiting threads, unless a recall is under way.
pub fn close_idle_descriptors() {
    for (_, set) in table::all::<Epoll>() {
        set.recall_event.lock().take_if(|_| !set.mode().needs_recall() && set.exposure.is_none());
    }
}

/// Takes the tokens out of the events of a set that this process does not know, and returns how many are left. A set that
/// came through `exec` may hold the tokens of another process that shares it.
#[inline]
pub fn drop_tokens(events: &mut [epoll_event]) -> usize {
    keep_programs_events(events, |_| {})
}

/// A thread's wait in the kernel. It ends when this is dropped, as it also is if the thread is cancelled.
pub struct KernelCall(Option<(Arc<Epoll>, Mark)>);

impl KernelCall {
    /// Announces a wait in the kernel. Returns `None` if the library must carry out the wait.
    ///
    /// A child's first wait on an inherited set is a use of each switchable file in it. `note_use` is called for
    /// those, outside the guard.
    pub fn begin(fd: RawFd, note_use: impl Fn(RawFd)) -> Option<Self> {
        let mut inherited = Vec::new();
        loop {
            let mut is_owned_elsewhere = false;
            let kernel_call = guard::run(|| {
                let set = table::find::<Epoll>(fd)?;
                is_owned_elsewhere = sharing::note_wait(&set);
                if is_owned_elsewhere {
                    return Ok(None);
                } else if set.is_unused_since_fork.load(Relaxed)
                    && set.is_unused_since_fork.swap(false, Relaxed)
                {
                    inherited = members(fd).into_iter().map(|(fd, _)| fd).collect();
                    return Ok(None);
                }
                // A thread that has lost its CPU in the middle of a move would keep the item from one wait after another.
                if set.mode().is_moving() {
                    set.await_move();
                }
                if set.mode().is_library() {
                    return Ok(None);
                }
                let set: Arc<Epoll> = table::get(fd).and_then(downcast).ok_or(Stop::Pass)?;
                Ok(set.change_mode(Mode::enter_kernel).map(|mark| Self(Some((set, mark)))))
            });
            if is_owned_elsewhere {
                sharing::await_owner(fd);
            } else if inherited.is_empty() {
                return kernel_call.unwrap_or(Some(Self(None)));
            }
            inherited.drain(..).for_each(&note_use);
        }
    }

    /// Takes our tokens out of what the kernel gave. Returns how many events are left, or `None` if the wait must
    /// go on in the library.
    pub fn finish(mut self, events: &mut [epoll_event]) -> Option<usize> {
        let finish = || {
            let Some((set, mark)) = &self.0 else { return Ok(Some(events.len())) };
            let kept = set.take_tokens(events);
            let is_over = set.mode().ends_kernel_wait(*mark, events.len(), kept);
            self.leave();
            Ok(is_over.then_some(kept))
        };
        guard::run(finish).unwrap_or(Some(events.len()))
    }

    fn leave(&mut self) {
        if let Some((set, _)) = self.0.take()
            && set.change_mode(Mode::leave_kernel)
        {
            set.recall();
        }
    }
}

impl Drop for KernelCall {
    fn drop(&mut self) {
        if self.0.is_some() {
            guard::enter(|| self.leave());
        }
    }
}
