//! `poll` over any mix of our descriptors and the kernel's.

use std::time::Duration;

use libc::{pollfd, sigset_t};
use smallvec::SmallVec;

use super::table::{self, Backing};
use crate::runtime::notify::{ERROR, Events, HUNG_UP};
use crate::runtime::wait::{self, Step};
use crate::runtime::{Outcome, Stop, progress};
use crate::sys::kernel;

pub fn poll(fds: &mut [pollfd], timeout: Option<Duration>, mask: Option<&sigset_t>) -> Outcome<usize> {
    let mut is_ours = false;
    let ready = wait::block(mask, |turn| {
        progress::drive();
        let mut for_kernel: SmallVec<[pollfd; 16]> = SmallVec::new();
        let mut places: SmallVec<[usize; 16]> = SmallVec::new();
        for (place, fd) in fds.iter_mut().enumerate() {
            fd.revents = 0;
            let mut backing = Backing::Kernel;
            if let Some(entry) = table::get(fd.fd) {
                turn.watch(&entry.file().source);
                backing = entry.backing();
                if entry.needs_completions() {
                    turn.needs_completions();
                }
                fd.revents = (entry.events() & (Events::from(fd.events as u16) | ERROR | HUNG_UP)) as i16;
            }
            is_ours |= backing != Backing::Kernel;
            if backing != Backing::Library && fd.fd >= 0 {
                turn.watch_fd(fd.fd, fd.events);
                for_kernel.push(kernel::interest(fd.fd, fd.events));
                places.push(place);
            }
        }
        if !is_ours {
            return Err(Stop::Pass);
        }
        if turn.checks_kernel && !for_kernel.is_empty() {
            kernel::poll_now(&mut for_kernel)?;
            places.iter().zip(&for_kernel).for_each(|(place, polled)| fds[*place].revents |= polled.revents);
        }
        Ok(match fds.iter().filter(|fd| fd.revents != 0).count() {
            0 => Step::Wait { timeout, restarts: false },
            ready => Step::Done(ready),
        })
    });
    Ok(ready?.unwrap_or(0))
}
