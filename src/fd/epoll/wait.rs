//! `epoll_wait` in the library, which merges the kernel's events with those of the ready list.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use libc::{POLLIN, epoll_event, pollfd, sigset_t};

use super::exposure::Exposure;
use super::item::{Epoll, Item};
use super::mode::Mark;
use super::set::{EDGE, ONE_SHOT, RECALL_TOKEN, keep_programs_events};
use crate::fd::file::{Backing, File, FileOps, Kind};
use crate::fd::handle::Handle;
use crate::fd::readiness::{Hint, Reported};
use crate::fd::table;
use crate::runtime::notify::{ANY, Events, READABLE, Watcher};
use crate::runtime::wait::{self, Step, Turn};
use crate::runtime::{Outcome, guard, progress};
use crate::sys::{Result, kernel};

/// Waits for events on the set `fd`, and returns how many it has put in `into`.
pub fn wait(
    fd: RawFd,
    into: &mut [epoll_event],
    timeout: Option<Duration>,
    mask: Option<&sigset_t>,
) -> Outcome<usize> {
    let mut handle = Handle::new(fd);
    let mut took_recall = false;
    let count = wait::block(mask, |turn| {
        let set = handle.get::<Epoll>(turn)?;
        turn.watch_fd(handle.fd, POLLIN);
        let count = set.looking(|| -> Result<usize> {
            if set.needs_completions.load(Relaxed) {
                turn.needs_completions();
                progress::drive();
            }
            let count =
                if turn.checks_kernel { set.collect_all(handle.fd, into, &mut took_recall)? } else { 0 };
            Ok(if count == 0 { set.collect_ours(set.mode().mark(), &[], into) } else { count })
        })?;
        if let Some(exposure) = &set.exposure {
            exposure.note_wait(timeout, count);
        }
        Ok(if count == 0 { Step::Wait { timeout, restarts: false } } else { Step::Done(count) })
    });
    // While this thread waited, it would have reported what the thread in the kernel cannot see.
    if took_recall {
        let _ = guard::run(|| table::find::<Epoll>(handle.fd).map(|set| set.repeat_recall()));
    }
    Ok(count?.unwrap_or(0))
}

impl Epoll {
    /// Runs `work`, which may put items on the ready list. An exposed set is then raised only if one of them is ready.
    #[inline]
    pub(super) fn looking<T>(&self, work: impl FnOnce() -> T) -> T {
        let Some(exposure) = &self.exposure else { return work() };
        let (result, is_ready) = exposure.during(|| (work(), self.events() != 0));
        if !is_ready {
            self.lower();
        }
        if !self.ready.lock().is_empty() {
            self.raise();
        }
        result
    }

    fn collect_all(&self, fd: RawFd, into: &mut [epoll_event], took_recall: &mut bool) -> Result<usize> {
        loop {
            // The kernel is always asked first, since its tokens add to the ready list. On every other call it
            // must leave room for the items that are on that list already.
            let has_priority = self.kernel_first.fetch_xor(true, Relaxed) || self.has_new_tokens.load(SeqCst);
            let reserved = if has_priority { 0 } else { self.ready.lock().len().min(into.len()) };
            let room = into.len() - reserved;
            let mark = self.mode().mark();
            let mut count = self.collect_kernel(fd, &mut into[..room], took_recall)?;
            let (from_kernel, rest) = into.split_at_mut(count);
            count += self.collect_ours(mark, from_kernel, rest);
            if count == 0 && room == 0 {
                count = self.collect_kernel(fd, into, took_recall)?;
            }
            if count > 0 || !self.mode().has_moved_since(mark) {
                return Ok(count);
            }
            self.await_move();
        }
    }

    fn collect_kernel(&self, fd: RawFd, into: &mut [epoll_event], took_recall: &mut bool) -> Result<usize> {
        let got = if into.is_empty() { 0 } else { kernel::epoll_now(fd, into)? };
        let has_recall = into[..got].iter().any(|event| { event.u64 } == RECALL_TOKEN);
        *took_recall |= has_recall;
        let count = self.take_tokens(&mut into[..got]);
        // The event that had raised the set must not keep one of the kernel's from a call with room for only one.
        if has_recall && self.exposure.as_ref().is_some_and(Exposure::lower) && into.len() == 1 {
            return self.collect_kernel(fd, into, took_recall);
        }
        if count > 0 || got < into.len() {
            self.has_new_tokens.store(false, SeqCst);
        }
        Ok(count)
    }

    /// Takes the tokens out of the kernel's events, and queues their items. Returns how many events are left.
    pub(super) fn take_tokens(&self, events: &mut [epoll_event]) -> usize {
        keep_programs_events(events, |token| {
            let item = self.by_token.lock().get(&token).cloned();
            if let Some(item) = item {
                item.has_token_fired.store(true, SeqCst);
                item.notify(ANY);
            }
        })
    }

    /// Reports items from the ready list. `from_kernel` is what the kernel has given the same call since `mark`.
    fn collect_ours(&self, mark: Mark, from_kernel: &[epoll_event], into: &mut [epoll_event]) -> usize {
        let mut count = 0;
        // A level-triggered item goes back on the list, and must not come round again.
        let queued = self.ready.lock().len();
        for _ in 0..queued {
            if count == into.len() {
                break;
            }
            let Some(item) = self.next_ready() else { break };
            let mut state = item.state.lock();
            if !self.mode().may_add_item(mark, from_kernel.len()) {
                item.clone().notify(ANY);
                break;
            }
            // Another process that shares the set may have handed the item back to the kernel.
            if item.target.is_contested() && from_kernel.iter().any(|event| { event.u64 } == state.data) {
                continue;
            }
            let events = item.check(&mut state);
            if events != 0 {
                into[count] = epoll_event { events, u64: state.data };
                count += 1;
                match state.events & (EDGE | ONE_SHOT) {
                    0 => item.clone().notify(events),
                    EDGE => {}
                    _ => item.disarm(),
                }
            }
        }
        count
    }

    /// Takes one item off the ready list. A notification from now on puts it back.
    fn next_ready(&self) -> Option<Arc<Item>> {
        self.ready.lock().pop_front().inspect(|item| item.is_queued.store(false, SeqCst))
    }
}

/// A set is itself a file, which can be polled or added to another set.
impl FileOps for Epoll {
    fn file(&self) -> &File {
        &self.file
    }

    fn kind(&self) -> Kind {
        Kind::Native
    }

    fn backing(&self) -> Backing {
        Backing::Both
    }

    fn needs_completions(&self) -> bool {
        true
    }

    fn events(&self) -> Events {
        let queued = self.ready.lock().len();
        for item in std::iter::from_fn(|| self.next_ready()).take(queued) {
            let mut state = item.state.lock();
            let reported = state.reported;
            let is_ready = item.check(&mut state) != 0;
            // Nothing has been reported to the program, so an edge must still count as new.
            state.reported = reported;
            drop(state);
            if is_ready {
                // The set's watchers are not notified, since one of them is the caller.
                if !item.is_queued.swap(true, SeqCst) {
                    self.ready.lock().push_front(item);
                }
                return READABLE;
            }
        }
        0
    }

    fn poll(&self, _: &pollfd, asked: Option<&pollfd>, turn: &mut Turn) -> Events {
        turn.needs_completions();
        match asked {
            Some(asked) if asked.revents != 0 && self.exposure.is_some() => {
                self.epoll(READABLE, Hint::Ready, None)
            }
            _ => self.events() | asked.map_or(0, |asked| Events::from(asked.revents as u16)),
        }
    }

    /// What has raised an exposed set may be over, so the kernel is asked once the set has been looked at.
    fn epoll(&self, _: Events, _: Hint, _: Option<&mut Reported>) -> Events {
        self.looking(|| self.events()) | self.file.kernel_events(READABLE)
    }

    fn close(&self) {
        if let Some(exposure) = &self.exposure {
            exposure.set_watched(false);
        }
        let items = std::mem::take(&mut *self.items.lock());
        items.values().for_each(Item::detach);
        self.ready.lock().clear();
    }
}
