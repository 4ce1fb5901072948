//! `poll` over any mix of our descriptors and the kernel's.

use std::time::Duration;

use libc::{pollfd, sigset_t};
use smallvec::SmallVec;

use super::table::{self, Backing, Entry};
use crate::runtime::notify::{ERROR, Events, HUNG_UP};
use crate::runtime::wait::{self, Step, Turn};
use crate::runtime::{Outcome, Stop, progress};
use crate::sys::kernel;

fn wanted(fd: &pollfd) -> Events {
    Events::from(fd.events as u16)
}

/// What to ask the kernel about this descriptor, if anything.
fn kernel_interest(fd: &pollfd, entry: Option<&Entry>) -> Option<i16> {
    match entry {
        Some(Entry::Anchor(anchor)) => {
            anchor.managing_lane().map_or(Some(fd.events), |lane| lane.watch(wanted(fd), false))
        }
        Some(entry) if entry.backing() == Backing::Library => None,
        _ => Some(fd.events),
    }
}

/// Readiness, given what the kernel was asked, if anything, and has said.
fn events(fd: &pollfd, entry: Option<&Entry>, polled: Option<&pollfd>, turn: &mut Turn) -> i16 {
    let from_kernel = polled.map_or(0, |polled| polled.revents);
    let Some(entry) = entry else { return from_kernel };
    let events = match entry {
        Entry::Anchor(anchor) => match anchor.managing_lane() {
            Some(lane) => anchor.poll(lane, wanted(fd), from_kernel != 0, turn),
            // The kernel was asked the lane's question.
            None if polled.is_some_and(|polled| (polled.fd, polled.events) != (fd.fd, fd.events)) => {
                return kernel::events_now(fd.fd, fd.events);
            }
            None => return from_kernel,
        },
        Entry::Datagram(socket) if entry.backing() == Backing::Both => {
            turn.needs_completions();
            socket.events()
        }
        _ => {
            if entry.needs_completions() {
                turn.needs_completions();
            }
            entry.events() | Events::from(from_kernel as u16)
        }
    };
    (events & (wanted(fd) | ERROR | HUNG_UP | libc::POLLNVAL as Events)) as i16
}

pub fn poll(fds: &mut [pollfd], timeout: Option<Duration>, mask: Option<&sigset_t>) -> Outcome<usize> {
    let mut is_ours = false;
    super::fork_scheme::before_wait(fds.iter().map(|fd| fd.fd));
    let ready = wait::block(mask, |turn| {
        progress::drive();
        let entries: SmallVec<[Option<Entry>; 16]> = fds.iter().map(|fd| table::get(fd.fd)).collect();
        is_ours |= entries
            .iter()
            .flatten()
            .any(|entry| matches!(entry, Entry::Anchor(_)) || entry.backing() != Backing::Kernel);
        if !is_ours {
            return Err(Stop::Pass);
        }
        entries.iter().flatten().for_each(|entry| turn.watch(&entry.file().source));
        let mut for_kernel: SmallVec<[pollfd; 16]> = SmallVec::new();
        if turn.checks_kernel || turn.is_before_sleep() {
            for_kernel.extend(fds.iter().zip(&entries).map(|(fd, entry)| {
                kernel_interest(fd, entry.as_ref())
                    .map_or(kernel::interest(-1, 0), |events| kernel::interest(fd.fd, events))
            }));
        }
        let asked = || for_kernel.iter().filter(|fd| fd.fd >= 0);
        asked().for_each(|fd| turn.watch_fd(fd.fd, fd.events));
        if turn.checks_kernel && asked().next().is_some() {
            kernel::poll_now(&mut for_kernel)?;
        }
        for (place, (fd, entry)) in fds.iter_mut().zip(&entries).enumerate() {
            fd.revents = events(fd, entry.as_ref(), for_kernel.get(place), turn);
        }
        Ok(match fds.iter().filter(|fd| fd.revents != 0).count() {
            0 => Step::Wait { timeout, restarts: false },
            ready => Step::Done(ready),
        })
    });
    Ok(ready?.unwrap_or(0))
}
