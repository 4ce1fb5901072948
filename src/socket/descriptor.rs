//! Duplicating and closing descriptors, with the library's own kept out of reach.

use std::mem::MaybeUninit;
use std::os::fd::RawFd;

use rustix::fs::{Mode, OFlags, RawDir};

use super::native::fork_scheme;
use super::{anchored, lifecycle, limits};
use crate::fd::table;
use crate::runtime::{Outcome, Stop, guard};
use crate::status::{FallbackCause, Reason};
use crate::sys::{Errno, Result, kernel, own_fd, process};

/// Whether closing or replacing `fd` could concern us. It needs no guard.
#[inline]
pub fn may_matter(fd: RawFd) -> bool {
    table::is_tracked(fd) || own_fd::may_be_own(fd)
}

fn is_own(fd: RawFd) -> bool {
    own_fd::may_be_own(fd) && !own_fd::within(fd, fd).is_empty()
}

/// Runs `operation` inside the guard, except in a child that was made without fork handlers. Such a child has its own
/// descriptors, but its parent's table.
fn run_as_owner<T>(operation: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    guard::run(|| if process::skipped_fork_handlers() { Err(Stop::Pass) } else { operation() })
}

/// Runs when the kernel has just given the program `fd`. If the table still has that number, its last file was closed
/// where no hook saw it.
#[inline]
pub fn forget_earlier_file(fd: RawFd) {
    if table::is_tracked(fd) {
        guard::enter(|| {
            if !process::skipped_fork_handlers() {
                table::remove_closed(fd);
            }
        });
    }
}

/// Does our part of `close`. The kernel's part comes after, so success is `Stop::Pass`.
pub fn close(fd: RawFd) -> Outcome<()> {
    // A child of `vfork` needs our descriptors to reach its parent's progress thread. Its `exec` closes them.
    if guard::is_vfork_child() && guard::within(|| Ok(is_own(fd)))? {
        return Err(Errno::BADF.into());
    }
    anchored::fall_back::before_close(fd);
    run_as_owner(|| {
        if is_own(fd) {
            return Err(Errno::BADF.into());
        }
        table::close(fd);
        Err(Stop::Pass)
    })
}

/// Carries out `close_range`. `close` makes the system call, and is given only the parts of the range that are not the
/// library's own.
pub fn close_range(
    first: u32,
    last: u32,
    flags: u32,
    close: impl Fn(u32, u32, u32) -> Result<()>,
) -> Outcome<()> {
    if !lifecycle::is_in_use()
        || first > last
        || first > RawFd::MAX as u32
        || flags & !libc::CLOSE_RANGE_UNSHARE != 0
    {
        return Err(Stop::Pass);
    }
    let (low, high) = (first as RawFd, last.min(RawFd::MAX as u32) as RawFd);
    let close_around_ours = || {
        let mut next = first;
        for own in own_fd::within(low, high).into_iter().map(|fd| fd as u32) {
            if own > next {
                close(next, own - 1, 0)?;
            }
            next = own + 1;
        }
        if next <= last { close(next, last, 0) } else { Ok(()) }
    };
    if guard::is_vfork_child() {
        return Ok(guard::within(close_around_ours)?);
    }
    // An empty range finds out whether the kernel has the call, before anything is forgotten.
    run_as_owner(|| Ok(close(u32::MAX, u32::MAX, flags)?))?;
    table::within(low, high).for_each(anchored::fall_back::before_close);
    run_as_owner(|| {
        table::within(low, high).filter(|fd| !is_own(*fd)).for_each(table::close);
        let closed = close_around_ours();
        table::within(low, high).for_each(table::finish_closing);
        Ok(closed?)
    })
}

/// Makes a call that duplicates `old`, onto `target` if there is one.
pub fn duplicate(old: RawFd, target: Option<RawFd>, call: impl FnOnce() -> Result<RawFd>) -> Outcome<RawFd> {
    if target == Some(old) {
        return Err(Stop::Pass);
    }
    fork_scheme::before_use(old);
    anchored::fall_back::if_in_vfork_child(old);
    if let Some(target) = target {
        if guard::run(|| Ok(is_own(target))) == Ok(true) {
            limits::give_back_descriptors();
        }
        anchored::fall_back::before_close(target);
    }
    let (new, is_followed) = run_as_owner(|| {
        if is_own(old) {
            return Err(Errno::BADF.into());
        }
        if let Some(target) = target {
            kernel::is_close_on_exec(old)?;
            if is_own(target) {
                return Err(Errno::BUSY.into());
            }
            table::close(target);
        }
        let new = call()?;
        table::remove_closed(new);
        Ok((new, table::get(old).is_none_or(|entry| table::insert(new, entry).is_ok())))
    })?;
    // No hook would see the calls on the new descriptor if it is one of the first three, which the C library reads and
    // writes by itself, or if it is past the end of the table.
    if new <= 2 {
        anchored::fall_back::socket(new, Reason::Exposed(FallbackCause::StandardDescriptor));
    } else if !is_followed {
        anchored::fall_back::socket(old, Reason::OutOfDescriptors);
    }
    Ok(new)
}

/// Says how many bits of its sets a `select` of `count` descriptors may read, or `None` if no descriptor is ours.
///
/// Programs pass their descriptor limit with sets of 1,024 bits, which works because the kernel stops at
/// the end of its table. Our own high descriptors have made that table longer.
pub fn select_limit(count: usize) -> Option<usize> {
    if !lifecycle::is_in_use() {
        return None;
    }
    // Usually `count` is one more than a descriptor that is open.
    let is_open = |fd: usize| kernel::is_close_on_exec(fd as RawFd).is_ok();
    if count <= libc::FD_SETSIZE || (!own_fd::may_be_own(count as RawFd - 1) && is_open(count - 1)) {
        return Some(count);
    }
    let list = || {
        // `opendir` would call the program's `malloc`.
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let Ok(folder) = rustix::fs::open(c"/proc/self/fd", flags, Mode::empty()) else {
            return Ok(count);
        };
        let (mut buffer, mut highest) = ([MaybeUninit::uninit(); 2048], 0);
        let mut entries = RawDir::new(&folder, &mut buffer);
        while let Some(Ok(entry)) = entries.next() {
            let fd = entry.file_name().to_str().ok().and_then(|name| name.parse().ok());
            highest = highest.max(fd.filter(|fd| own_fd::is_programs(*fd)).unwrap_or(0));
        }
        Ok(highest as usize)
    };
    let highest = guard::run(|| own_fd::opening_own_fds(list));
    Some(count.min((highest.ok()? + 1).max(libc::FD_SETSIZE)))
}
