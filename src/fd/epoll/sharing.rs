//! Epoll sets that several processes hold after a fork.
//!
//! The kernel shows a set's events to every process that waits on it, but a lane's events reach only the lane's own
//! process. So a set has an owner, as a socket does: the first process to wait on it, or to manage a socket in it. When
//! a second process does either, all the set's sockets return to the kernel, and stay there.

use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use super::item::Epoll;
use crate::fd::file::{Backing, Entry};
use crate::fd::fork_owner::{ForkOwner, ForkOwners, Use};
use crate::fd::table;
use crate::runtime::{Outcome, Stop, guard};
use crate::sys::clock;

/// How long a call is put off for an owner or a peer that does not answer. The events then come as soon as it does.
const ANSWER_LIMIT: Duration = Duration::from_secs(1);

/// Calls `is_done` inside the guard, with short sleeps in between, until it is true or fails, or the limit has passed.
pub(super) fn await_answer(mut is_done: impl FnMut() -> Outcome<bool>) {
    let start = Instant::now();
    while guard::run(&mut is_done) == Ok(false) && start.elapsed() < ANSWER_LIMIT {
        clock::nap(Duration::from_micros(100));
    }
}

fn managed_members(set: &Epoll) -> Vec<Entry> {
    let is_managed = |target: &&Entry| target.is_switchable() && target.backing() != Backing::Kernel;
    set.items.lock().values().map(|item| &item.target).filter(is_managed).cloned().collect()
}

pub fn is_any_open() -> bool {
    table::all::<Epoll>().next().is_some()
}

/// Gives each set a record of its owner. It runs while no other thread is in the library.
pub fn before_fork() {
    let count = table::all::<Epoll>().filter(|(_, set)| set.owner.get().is_none()).count();
    let mut records = (count > 0).then(|| ForkOwners::new(count).ok()).flatten();
    for (_, set) in table::all::<Epoll>() {
        if let Some(records) = &mut records {
            set.owner.get_or_init(|| records.next(false));
        }
        let managed = managed_members(&set);
        match set.owner.get() {
            Some(_) if !managed.is_empty() && set.take_ownership() => {}
            // Whichever process uses the set first may have it, as when a daemon leaves it to its child.
            Some(owner) if managed.is_empty() => {
                if !set.mode().has_kernel_waiters() && !set.file.has_sleepers() {
                    owner.release();
                }
            }
            _ => managed.iter().for_each(|member| member.return_to_kernel()),
        }
    }
}

/// Records that this process waits on the set. True if [`await_owner`] must come first.
#[inline]
pub(super) fn note_wait(set: &Epoll) -> bool {
    set.owner.get().is_some_and(|owner| !owner.is_mine() && owner.note_use() == Use::Wait)
}

/// Asks the set's owner to return its sockets to the kernel, and waits for that. It runs outside the guard.
#[cold]
pub(super) fn await_owner(fd: RawFd) {
    let (start, mut has_asked) = (Instant::now(), false);
    let mut is_done = || {
        let set = table::find::<Epoll>(fd)?;
        let Some(owner) = set.owner.get().filter(|_| note_wait(&set)) else { return Ok(true) };
        let gives_up = start.elapsed() >= ANSWER_LIMIT
            || !(std::mem::replace(&mut has_asked, true) || owner.ask_to_fall_back());
        if gives_up {
            owner.end();
        }
        Ok(gives_up)
    };
    while guard::run(&mut is_done) == Ok(false) {
        clock::nap(Duration::from_micros(100));
    }
}

/// Runs before this process arms `fd` in a set, outside the guard. The set's owner may have put a token in the place of a
/// socket that has no link yet. It must give that back first, or it would later restore the entry as it last knew it.
#[inline]
pub(super) fn before_arming(set_fd: RawFd, fd: RawFd) {
    let may_be_managed_elsewhere = || {
        let set = table::find::<Epoll>(set_fd)?;
        Ok(set.owner.get().is_some_and(ForkOwner::is_linked_elsewhere)
            && table::lookup(fd).is_some_and(|socket| socket.is_shared() && !socket.was_handed_back()))
    };
    if guard::run(may_be_managed_elsewhere) == Ok(true) {
        await_owner(set_fd);
    }
}

/// Returns to the kernel a socket that has just been added to a set which other processes wait on. They see none of its
/// events until then, so this waits for that. It runs outside the guard.
#[cold]
pub(super) fn return_new_member(fd: RawFd) {
    await_answer(|| {
        let socket = table::get(fd).ok_or(Stop::Pass)?;
        socket.return_to_kernel();
        Ok(socket.backing() == Backing::Kernel)
    });
}

/// Does now what a first wait on each set would, since that takes a descriptor and this process is about to have none.
pub fn before_descriptors_run_out() {
    let sets = guard::run(|| Ok(table::all::<Epoll>().map(|(fd, _)| fd).collect::<Vec<_>>()));
    sets.unwrap_or_default().into_iter().for_each(await_owner);
}

/// Another process has asked this one to look at the files that they share.
pub fn answer_contests() {
    for (_, set) in table::all::<Epoll>() {
        set.follow_exec();
        if set.is_contested_here() {
            managed_members(&set).iter().for_each(|member| member.return_to_kernel());
            set.finish_answer();
        }
    }
}
