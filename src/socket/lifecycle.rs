//! What becomes of sockets at `fork`, `exec` and `exit`, and when the process changes its credentials.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::anchored::{self, Anchor, fall_back};
use super::native;
use super::process_state;
pub use super::process_state::is_in_use;
use crate::cm::loading;
use crate::fd::{epoll, table};
use crate::lane::{self, Path};
use crate::rdma;
use crate::runtime::{guard, progress, sleeper};
use crate::status::{self, FallbackCause, Reason};
use crate::sys::{low_fd, own_fd, process};

/// The longest that `exit` or `exec` waits for the peers' devices to acknowledge what was sent.
const DRAIN_LIMIT: Duration = Duration::from_secs(10);
/// The longest that a change of credentials waits for the progress thread to destroy the queue pairs of link groups.
const GROUPS_LIMIT: Duration = Duration::from_secs(2);

thread_local! {
    /// Which set of fork handlers has closed the guard on this thread. Signal handlers never touch it.
    static FORKING: Cell<Option<u8>> = const { Cell::new(None) };
}

fn watch_forks<const SET: u8>() {
    process::follow_forks();
    process::at_fork(before_fork::<SET>, after_fork_in_parent::<SET>, after_fork_in_child::<SET>);
}

/// Runs when the library is loaded. A fork runs only the handlers that existed when it began, so one set of them
/// must be there before the first socket.
pub fn on_load() {
    crate::sys::stderr::record_current_file();
    watch_forks::<0>();
    progress::follow_main_thread();
    sleeper::on_load();
}

/// Runs before each new socket or epoll set, outside the guard. It registers a second set of fork handlers, which
/// takes over from the first because it runs before an allocator's handlers take their locks.
pub(super) fn on_use() {
    if process_state::note_use() {
        watch_forks::<1>();
    }
}

extern "C" fn before_fork<const SET: u8>() {
    if guard::is_inside() {
        return;
    }
    process_state::note_child();
    loading::before_fork();
    loop {
        let mut is_ready = true;
        guard::close(|| {
            is_ready = anchored::fork::before_fork();
            if is_ready {
                native::fork::before_fork();
            }
        });
        if is_ready {
            break;
        }
        guard::reopen(false, || {});
        fall_back::await_leaving_lanes();
    }
    FORKING.set(Some(SET));
}

extern "C" fn after_fork_in_parent<const SET: u8>() {
    if FORKING.get() == Some(SET) {
        FORKING.set(None);
        loading::after_fork(false);
        guard::reopen(false, native::fork::after_fork_in_parent);
    }
}

extern "C" fn after_fork_in_child<const SET: u8>() {
    if FORKING.get() == Some(SET) {
        FORKING.set(None);
        loading::after_fork(true);
        guard::reopen(true, || {
            table::after_fork_in_child();
            own_fd::close_in_child();
            low_fd::after_fork_in_child();
            epoll::after_fork_in_child();
            native::fork::after_fork_in_child();
        });
    }
}

/// Reads what `chroot` is about to put out of reach.
pub fn before_new_root() {
    if anchored::is_enabled() && !process::skipped_fork_handlers() {
        guard::enter(lane::prepare);
    }
}

/// Ends the RDMA lanes and their groups, since the kernel ties queue pairs to credentials. It also reads the site key, which may be
/// out of reach afterwards.
pub fn before_new_credentials() {
    if anchored::is_enabled() {
        guard::enter(lane::prepare);
        fall_back::lanes(Reason::Exposed(FallbackCause::Credentials), Some(Path::Rdma));
        drain();
        let start = Instant::now();
        let has_groups = || {
            lane::end_idle_rdma_groups();
            Ok(lane::has_rdma_groups())
        };
        while !guard::is_vfork_child() && guard::run(has_groups) == Ok(true) && start.elapsed() < GROUPS_LIMIT
        {
            process::nap(Duration::from_micros(200));
        }
    }
}

/// The new user may be at a limit that has kept the progress thread from starting again. No lane can do without it.
pub fn after_new_credentials() {
    if is_in_use() && guard::run(|| Ok(progress::is_missing())) == Ok(true) {
        guard::enter(|| status::warn(format_args!("{}", Reason::NoThread)));
        fall_back::lanes(Reason::NoThread, None);
    }
}

/// Closes every connection in good order, since the kernel would cut them off, and then calls [`drain`].
pub fn before_exit() {
    if !is_in_use() || process::skipped_fork_handlers() {
        return;
    }
    process_state::begin_exit();
    guard::enter(|| {
        for (fd, socket) in table::all::<native::Socket>() {
            socket.close_at_exit(fd);
        }
        for (_, anchor) in table::all::<Anchor>() {
            anchor.finish(true);
        }
    });
    drain();
}

/// Waits until what closed connections have sent is safe with their peers.
pub fn drain() {
    if !is_in_use() || process::skipped_fork_handlers() {
        return;
    }
    fall_back::await_leaving_lanes();
    let start = Instant::now();
    let mut pause = Duration::from_micros(20);
    while guard::run(|| Ok(rdma::is_settling())) == Ok(true) && start.elapsed() < DRAIN_LIMIT {
        process::nap(pause);
        pause = (pause * 2).min(Duration::from_millis(2));
    }
    process_state::note_drained();
}
