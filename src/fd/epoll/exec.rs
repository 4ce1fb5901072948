//! Epoll sets that stay open across `exec`.
//!
//! The next program has lost the set's record of its owner, and most such programs are helpers that never touch the set.
//! So the `exec` only marks the set, and a program that does use it changes the mark, which contests the set. The mark
//! is the open file's signal for I/O: every holder sees that, and an epoll set has no use for it.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use super::item::{Epoll, Item};
use super::set::{RECALL_TOKEN, USED_AFTER_EXEC, is_token};
use super::sharing::await_answer;
use crate::fd::{fork_owner, table};
use crate::runtime::guard;
use crate::runtime::notify::READABLE;
use crate::sys::{epoll_entries, kernel, seccomp};

/// The mark of a set that a process has kept across `exec` while others may hold it.
const KEPT_ACROSS_EXEC: i32 = USED_AFTER_EXEC - 1;

/// Marks the sets that survive `exec`, and takes our tokens out of them, since the next program may not understand those.
///
/// A child leaves the tokens in a set that it has never waited on. That set is still its parent's, for which they keep
/// one-shot entries that have fired from reporting a hang-up.
pub fn before_exec() {
    for (fd, set) in table::all::<Epoll>().filter(|(fd, _)| kernel::is_close_on_exec(*fd) == Ok(false)) {
        if let Some(owner) = set.owner.get() {
            owner.note_exec();
            if kernel::io_signal(fd) == Ok(0) {
                let _ = kernel::set_io_signal(fd, KEPT_ACROSS_EXEC);
            }
        }
        if !set.is_unused_since_fork.load(Relaxed) {
            let items: Vec<_> = set.by_token.lock().values().cloned().collect();
            items.iter().for_each(Item::give_up_token);
        }
    }
}

/// Runs before a call on a set that this process does not know, outside the guard.
#[inline]
pub fn before_unknown_set(fd: RawFd) {
    static LAST_SEEN: AtomicI32 = AtomicI32::new(-1);
    if LAST_SEEN.load(Relaxed) != fd {
        LAST_SEEN.store(fd, Relaxed);
        contest_if_marked(fd);
    }
}

/// Has the owner of a set that came through `exec` return its sockets to the kernel, and waits for that.
#[cold]
fn contest_if_marked(fd: RawFd) {
    let ask = || {
        if !matches!(kernel::io_signal(fd)?, KEPT_ACROSS_EXEC | USED_AFTER_EXEC) {
            return Ok(false);
        }
        kernel::set_io_signal(fd, USED_AFTER_EXEC)?;
        let must_ask = seccomp::allows_own_calls() && has_lanes(fd);
        if must_ask {
            fork_owner::ask_every_holder();
        }
        Ok(must_ask)
    };
    if guard::run(ask) == Ok(true) {
        await_answer(|| Ok(!has_lanes(fd)));
    }
}

/// Whether the set has a token that stands for events which only its owner can see.
fn has_lanes(fd: RawFd) -> bool {
    let mut is_found = false;
    let _ = epoll_entries::for_each(fd, |_, events, data| {
        is_found |= is_token(data) && data != RECALL_TOKEN && events & READABLE != 0;
    });
    is_found
}
