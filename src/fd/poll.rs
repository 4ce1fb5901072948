//! `poll` over any mix of our descriptors and the kernel's.

use std::time::Duration;

use libc::{pollfd, sigset_t};
use smallvec::SmallVec;

use super::file::Backing;
use super::table::{self, Ref};
use crate::runtime::notify::{ERROR, Events, HUNG_UP};
use crate::runtime::wait::{self, Step, Turn};
use crate::runtime::{Outcome, Stop, progress};
use crate::sys::kernel;

/// `poll` reports these events whether or not they were asked for.
const ALWAYS_REPORTED: Events = ERROR | HUNG_UP | libc::POLLNVAL as Events;

/// The call is the kernel's if its first try finds no descriptor that needs the library.
pub fn poll(fds: &mut [pollfd], timeout: Option<Duration>, mask: Option<&sigset_t>) -> Outcome<usize> {
    let mut is_ours = false;
    let ready = wait::block(mask, |turn| {
        progress::drive();
        let mut entries = SmallVec::<[Option<Ref>; 16]>::new();
        for fd in &*fds {
            entries.push(if table::is_tracked(fd.fd) { table::lookup(fd.fd) } else { None });
        }
        is_ours = is_ours
            || entries
                .iter()
                .flatten()
                .any(|entry| entry.is_switchable() || entry.backing() != Backing::Kernel);
        if !is_ours {
            return Err(Stop::Pass);
        }
        Ok(match check(fds, &entries, turn)? {
            0 => Step::Wait { timeout, restarts: false },
            ready => Step::Done(ready),
        })
    });
    Ok(ready?.unwrap_or(0))
}

/// Fills in every `revents` without waiting, and returns how many descriptors are ready.
fn check(fds: &mut [pollfd], entries: &[Option<Ref>], turn: &mut Turn) -> Outcome<usize> {
    if turn.is_before_sleep() {
        for entry in entries.iter().flatten() {
            turn.watch(&entry.file().source);
        }
    }
    // This has one place for each of `fds`, or none in a try that does not involve the kernel.
    let mut for_kernel = SmallVec::<[pollfd; 16]>::new();
    if turn.checks_kernel || turn.is_before_sleep() {
        let mut has_questions = false;
        for (fd, entry) in fds.iter().zip(entries) {
            let events = entry.as_ref().map_or(Some(fd.events), |entry| entry.kernel_interest(fd));
            let question = events.map_or(kernel::interest(-1, 0), |events| kernel::interest(fd.fd, events));
            if question.fd >= 0 {
                turn.watch_fd(question.fd, question.events);
                has_questions = true;
            }
            for_kernel.push(question);
        }
        if turn.checks_kernel && has_questions {
            kernel::poll_now(&mut for_kernel)?;
        }
    }
    let mut ready = 0;
    for (index, (fd, entry)) in fds.iter_mut().zip(entries).enumerate() {
        let asked = for_kernel.get(index);
        fd.revents = match entry {
            Some(entry) => {
                (entry.poll(fd, asked, turn) & (Events::from(fd.events as u16) | ALWAYS_REPORTED)) as i16
            }
            None => asked.map_or(0, |asked| asked.revents),
        };
        ready += usize::from(fd.revents != 0);
    }
    Ok(ready)
}
