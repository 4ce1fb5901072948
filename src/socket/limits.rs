//! The program's needs come first. When it runs short of descriptors or address space, the library gives its own back.

use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use super::anchored::{self, Anchor};
use super::lifecycle;
use crate::fd::{epoll, table};
use crate::lane::{self, Path};
use crate::runtime::{guard, notify, progress};
use crate::status::{self, Reason};
use crate::sys::{own_fd, process, quota};

/// This many numbers are kept free for the C library's own use, as in `getaddrinfo`, where no hook could retry.
const LEAST_FREE: usize = 4;
/// How long sleeping threads are given to wake and close their wake-up descriptors.
const WAKING_LIMIT: Duration = Duration::from_millis(500);

fn own_count() -> usize {
    guard::run(|| Ok(own_fd::count())).unwrap_or(0)
}

/// Returns every lane to TCP, and closes the descriptors that the library then has no use for. Those of native
/// connections stay. Returns true if any was closed.
#[cold]
pub fn give_back_descriptors() -> bool {
    let before = own_count();
    if before == 0 || process::skipped_fork_handlers() {
        return false;
    }
    own_fd::note_shortage();
    let had_lanes = guard::run(|| Ok(lane::any_is_active() || lane::has_rdma_groups())) == Ok(true);
    anchored::fall_back::lanes(Reason::OutOfDescriptors, None);
    anchored::fall_back::await_leaving_lanes();
    guard::enter(|| {
        lane::close_listeners();
        progress::end_lingering();
    });
    if had_lanes || guard::run(|| Ok(progress::is_idle())) == Ok(true) {
        progress::stop_if_idle();
    }
    guard::enter(|| {
        progress::close_idle_descriptors();
        epoll::close_idle_descriptors();
        notify::close_wake_fds();
        crate::status::connection_table::give_back_descriptor();
    });
    let start = Instant::now();
    while guard::run(|| Ok(notify::is_closing_wake_fds())) == Ok(true) && start.elapsed() < WAKING_LIMIT {
        process::nap(Duration::from_micros(100));
    }
    own_count() < before
}

/// Gives our descriptors back if few numbers are left. The program has just been given `fd`, so every lower one is in
/// use.
#[inline]
pub fn note_new_descriptor(fd: RawFd) {
    let is_near_ours = own_fd::may_be_own(fd.saturating_add(LEAST_FREE as RawFd));
    if is_near_ours && guard::run(|| Ok(own_fd::leaves_too_few(fd, LEAST_FREE))) == Ok(true) {
        give_back_descriptors();
    }
}

/// Runs before the process sets one of its soft limits.
pub fn before_new_limit(resource: u32, limit: u64) {
    if resource == libc::RLIMIT_NOFILE && limit < anchored::LEAST_DESCRIPTOR_LIMIT && lifecycle::is_in_use() {
        // Asking another process for a shared socket's lane takes a descriptor, so that too must come first.
        anchored::fall_back::all(Reason::OutOfDescriptors);
        epoll::before_descriptors_run_out();
        give_back_descriptors();
    } else if resource == libc::RLIMIT_AS && quota::exceeds_share_of(limit) {
        give_back_shared_memory();
    } else if resource == libc::RLIMIT_NPROC && limit <= 1 {
        // A server forbids itself new processes once it has its own threads, so this is the last chance to have ours.
        let has_socket = || table::all::<Anchor>().next().is_some();
        if lifecycle::is_in_use() && anchored::is_enabled() && !process::skipped_fork_handlers() {
            guard::enter(|| {
                if has_socket() && status::check_seccomp().is_ok() && own_fd::spare() > 0 {
                    let _ = progress::start_early();
                }
            });
        }
    }
}

fn give_back_shared_memory() {
    anchored::fall_back::lanes(quota::EXCEEDED.into(), Some(Path::Shm));
    guard::enter(progress::end_lingering);
}

/// Runs before `mlockall`, which would count the groups' untouched pages against its limit, and pin them.
pub fn before_locking_memory(flags: i32) {
    if flags & libc::MCL_CURRENT != 0 && lifecycle::is_in_use() {
        give_back_shared_memory();
    }
}
