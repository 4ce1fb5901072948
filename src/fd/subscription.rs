//! One file's readiness, for an event loop that watches the kernel's descriptor itself.

use std::os::fd::RawFd;
use std::sync::Arc;

use super::file::{Backing, Entry};
use super::readiness::Hint;
use super::table;
use crate::runtime::notify::{Events, Watcher};
use crate::runtime::{guard, progress, wait};
use crate::sys::kernel;

/// While it exists, a watcher hears of each change that only the library knows of.
pub struct Subscription<W: Watcher> {
    fd: RawFd,
    /// This is `None` for a file that is only the kernel's.
    file: Option<Entry>,
    pub watcher: Arc<W>,
}

impl<W: Watcher + 'static> Subscription<W> {
    pub fn new(fd: RawFd, watcher: Arc<W>) -> Self {
        let subscribe = |file: &Entry| file.file().source.subscribe(watcher.clone());
        let file = guard::run(|| Ok(table::get(fd).inspect(subscribe))).ok().flatten();
        Self { fd, file, watcher }
    }

    /// Says who knows whether the file is ready. The watcher hears when that changes.
    pub fn backing(&self) -> Backing {
        self.file.as_ref().map_or(Backing::Kernel, |file| file.backing())
    }

    /// Returns those of the `wanted` events that hold, for a file whose backing is not the kernel. If there are none, the
    /// watcher will hear of the next. It spins first for as long as that pays, and the loop `is_idle`.
    pub fn events(&self, wanted: Events, has_kernel_news: bool, is_idle: impl Fn() -> bool) -> Events {
        let Some(file) = &self.file else { return wanted };
        let look = || {
            let interest = kernel::interest(self.fd, wanted as i16);
            let soon = wait::without_sleeping(!has_kernel_news && is_idle(), |turn| {
                let events = wanted & file.poll(&interest, None, turn);
                if events == 0 {
                    progress::drive();
                }
                (events != 0 || !is_idle()).then_some(events)
            });
            Ok(match (soon, file.backing()) {
                (Some(events @ 1..), _) if !has_kernel_news => events,
                (_, Backing::Library) => wanted & file.events(),
                _ => {
                    wanted
                        & file.epoll(
                            wanted,
                            if has_kernel_news { Hint::Ready } else { Hint::Unchanged },
                            None,
                        )
                }
            })
        };
        guard::run(look).unwrap_or(wanted)
    }
}

impl<W: Watcher> Drop for Subscription<W> {
    fn drop(&mut self) {
        guard::enter(|| {
            if let Some(file) = self.file.take() {
                file.file().source.unsubscribe(&self.watcher);
            }
        });
    }
}
