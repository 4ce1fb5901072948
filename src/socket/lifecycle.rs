//! What becomes of sockets at fork, exec and exit.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use super::{Socket, anchored, epoll, handle, table};
use crate::cm::loading;
use crate::rdma;
use crate::runtime::notify::READABLE;
use crate::runtime::{Stop, guard, progress, wait};
use crate::sys::{Errno, Lock, low_fd, own_fd, process};

/// The longest that exit or exec waits for peers' devices to acknowledge what was sent.
const SETTLE_LIMIT: Duration = Duration::from_secs(10);
/// How long other threads are kept from seeing that exit has closed their connections.
const EXIT_GRACE: Duration = Duration::from_secs(1);

static IS_IN_USE: AtomicBool = AtomicBool::new(false);
/// Sockets that listen or are connecting, by serial number. Only they need attention at a fork.
static PENDING: Lock<BTreeMap<u64, Arc<Socket>>> = Lock::new(BTreeMap::new());
static IS_EXITING: AtomicBool = AtomicBool::new(false);
static IS_SETTLING: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Which set of fork handlers has closed the guard on this thread. Signal handlers never touch it.
    static FORKING: Cell<Option<u8>> = const { Cell::new(None) };
    /// This thread is the one that exits, or has already waited for it.
    static SEES_EXIT: Cell<bool> = const { Cell::new(false) };
}

fn watch_forks<const SET: u8>() {
    process::follow_forks();
    process::at_fork(before_fork::<SET>, after_fork_in_parent::<SET>, after_fork_in_child::<SET>);
}

/// A fork runs only the handlers that existed when it began, so some must precede the first socket.
pub fn on_load() {
    crate::sys::stderr::note_choice();
    watch_forks::<0>();
    progress::follow_main_thread();
    wait::on_load();
}

/// Comes before each new socket or epoll set, outside the guard. The second set of fork handlers takes
/// over from the first, because it runs before those of an allocator take their locks.
pub(super) fn on_use() {
    if !IS_IN_USE.load(Relaxed) && !IS_IN_USE.swap(true, SeqCst) {
        watch_forks::<1>();
    }
}

/// Whether any descriptor has ever been ours.
pub fn is_in_use() -> bool {
    IS_IN_USE.load(Relaxed)
}

pub(super) fn note_pending(socket: &Arc<Socket>) {
    PENDING.lock().insert(socket.file.serial, socket.clone());
}

pub(super) fn note_settled(socket: &Socket) {
    PENDING.lock().remove(&socket.file.serial);
}

fn pending() -> Vec<Arc<Socket>> {
    PENDING.lock().values().cloned().collect()
}

extern "C" fn before_fork<const SET: u8>() {
    if !guard::is_inside() {
        loading::before_fork();
        let mut is_ready = false;
        while !is_ready {
            is_ready = true;
            guard::close(|| {
                is_ready = anchored::fork::before_fork();
                if is_ready {
                    pending().iter().filter_map(|socket| socket.listener()).for_each(|l| l.before_fork());
                }
            });
            if !is_ready {
                guard::reopen(false, || {});
                anchored::fall_back::finish_leaving();
            }
        }
        FORKING.set(Some(SET));
    }
}

extern "C" fn after_fork_in_parent<const SET: u8>() {
    if FORKING.get() == Some(SET) {
        FORKING.set(None);
        loading::after_fork(false);
        guard::reopen(false, || {
            pending().iter().filter_map(|socket| socket.listener()).for_each(|l| l.after_fork_in_parent());
        });
    }
}

extern "C" fn after_fork_in_child<const SET: u8>() {
    if FORKING.get() == Some(SET) {
        FORKING.set(None);
        loading::after_fork(true);
        guard::reopen(true, || {
            handle::pinned().for_each(table::remove);
            own_fd::close_in_child();
            low_fd::after_fork_in_child();
            epoll::after_fork_in_child();
            for socket in pending() {
                if socket.end_attempt(&mut socket.control.lock()).is_some() {
                    // Epoll sets are shared with the parent, so only our own record may change.
                    socket.error.store(Errno::NOTCONN.raw_os_error(), Relaxed);
                    socket.mode.store(super::Mode::Failed as u8, Relaxed);
                }
                // An inherited epoll set must look at a listener once, to make this process a worker.
                socket.file.source.notify(READABLE);
            }
        });
    }
}

/// Waits until what closed connections have sent is safe with their peers. With `close_all`, as at exit,
/// it first closes the open ones; the kernel would otherwise cut them off.
pub fn settle(close_all: bool) {
    if !is_in_use() || process::is_borrowed() {
        return;
    }
    if close_all {
        SEES_EXIT.set(true);
        IS_SETTLING.store(true, Relaxed);
        IS_EXITING.store(true, SeqCst);
        guard::enter(|| {
            for (fd, socket) in
                table::within(0, RawFd::MAX).filter_map(|fd| Some((fd, table::socket(fd).ok()?)))
            {
                socket.tally(fd);
                socket.stream.get().into_iter().for_each(|_| socket.close());
            }
            table::anchors().for_each(|(_, anchor)| anchor.close(true));
        });
    }
    anchored::fall_back::finish_leaving();
    let (start, mut pause) = (Instant::now(), Duration::from_micros(20));
    while guard::run(|| Ok::<_, Stop>(rdma::is_settling())) == Ok(true) && start.elapsed() < SETTLE_LIMIT {
        process::nap(pause);
        pause = (pause * 2).min(Duration::from_millis(2));
    }
    IS_SETTLING.store(false, Relaxed);
}

/// On TCP, a thread that reads or writes while another exits simply ends with the process. It must not
/// get to act on the close that `settle` has made. The wait is bounded, since exit may be joining it.
#[inline]
pub(super) fn wait_out_exit() {
    if IS_EXITING.load(SeqCst) && !SEES_EXIT.replace(true) && !guard::is_inside() {
        while IS_SETTLING.load(Relaxed) {
            process::nap(Duration::from_millis(1));
        }
        process::nap(EXIT_GRACE);
    }
}
