//! Duplicating and closing descriptors, with the library's own kept out of reach.

use std::os::fd::RawFd;

use super::{anchor, lifecycle, table};
use crate::runtime::{Outcome, Stop, guard};
use crate::status::{Exposure, Reason};
use crate::sys::{Errno, Result, kernel, own_fd, process};

/// Whether closing or replacing `fd` could concern us. It needs no guard.
#[inline]
pub fn may_matter(fd: RawFd) -> bool {
    table::is_tracked(fd) || own_fd::may_be_own(fd)
}

fn is_own(fd: RawFd) -> bool {
    own_fd::may_be_own(fd) && !own_fd::within(fd, fd).is_empty()
}

/// A vfork child has its own descriptors but its parent's table.
fn run_as_owner<T>(operation: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    guard::run(|| if process::is_borrowed() { Err(Stop::Pass) } else { operation() })
}

/// Our part of `close`. The kernel's part comes after, so success is `Err(Pass)`.
pub fn close(fd: RawFd) -> Outcome<()> {
    run_as_owner(|| {
        if is_own(fd) {
            return Err(Errno::BADF.into());
        }
        table::close(fd);
        Err(Stop::Pass)
    })
}

pub fn close_range(first: u32, last: u32, flags: u32) -> Outcome<()> {
    if !lifecycle::is_in_use()
        || first > last
        || first > RawFd::MAX as u32
        || flags & !libc::CLOSE_RANGE_UNSHARE != 0
    {
        return Err(Stop::Pass);
    }
    run_as_owner(|| {
        // An empty range finds out whether the kernel has the call, before anything is forgotten.
        kernel::close_range(u32::MAX, u32::MAX, flags)?;
        let (low, high) = (first as RawFd, last.min(RawFd::MAX as u32) as RawFd);
        table::within(low, high).filter(|fd| !is_own(*fd)).for_each(table::close);
        let mut next = first;
        for own in own_fd::within(low, high).into_iter().map(|fd| fd as u32) {
            if own > next {
                kernel::close_range(next, own - 1, 0)?;
            }
            next = own + 1;
        }
        if next <= last {
            kernel::close_range(next, last, 0)?;
        }
        Ok(())
    })
}

/// Makes a call that duplicates `old`, onto `target` if there is one.
pub fn duplicate(old: RawFd, target: Option<RawFd>, call: impl FnOnce() -> Result<RawFd>) -> Outcome<RawFd> {
    if target == Some(old) {
        return Err(Stop::Pass);
    }
    super::fork_scheme::before_use(old);
    let new = run_as_owner(|| {
        if is_own(old) {
            return Err(Errno::BADF.into());
        }
        if let Some(target) = target {
            rustix::io::fcntl_getfd(kernel::borrow(old))?;
            if is_own(target) {
                return Err(Errno::BUSY.into());
            }
            table::close(target);
        }
        let new = call()?;
        if let Some(entry) = table::get(old) {
            table::insert(new, entry).inspect_err(|_| kernel::close(new))?;
        }
        Ok(new)
    })?;
    // The C library reads and writes these three by itself.
    if new <= 2 {
        anchor::expose::socket(new, Reason::Exposed(Exposure::Stdio));
    }
    Ok(new)
}

/// How many bits of its sets a `select` of `count` descriptors may read; `None` if none is ours.
///
/// Programs pass their descriptor limit with sets of 1,024 bits, which works because the kernel stops at
/// the end of its table. Our own high descriptors have made that table longer.
pub fn select_limit(count: usize) -> Option<usize> {
    if !lifecycle::is_in_use() {
        return None;
    }
    // Usually `count` is one more than a descriptor that is open.
    let is_open = |fd: usize| rustix::io::fcntl_getfd(kernel::borrow(fd as RawFd)).is_ok();
    if count <= libc::FD_SETSIZE || (!own_fd::may_be_own(count as RawFd - 1) && is_open(count - 1)) {
        return Some(count);
    }
    let highest = guard::run(|| {
        let Ok(open) = std::fs::read_dir("/proc/self/fd") else { return Ok(count) };
        let numbers = open.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<RawFd>().ok());
        Ok(numbers.filter(|fd| !is_own(*fd)).max().unwrap_or(0) as usize)
    });
    Some(count.min((highest.ok()? + 1).max(libc::FD_SETSIZE)))
}
