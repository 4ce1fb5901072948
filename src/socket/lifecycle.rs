//! What becomes of sockets at fork, exec and exit.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use super::{Socket, table};
use crate::runtime::notify::READABLE;
use crate::runtime::{Stop, guard};
use crate::sys::{Errno, Lock, own_fd, process};
use crate::transport::rdma;

/// The longest that exit or exec waits for peers' devices to acknowledge what was sent.
const SETTLE_LIMIT: Duration = Duration::from_secs(10);
/// How long other threads are kept from seeing that exit has closed their connections.
const EXIT_GRACE: Duration = Duration::from_secs(1);

static INSTALLED: Once = Once::new();
/// Sockets that listen or are connecting, by serial number. Only they need attention at a fork.
static PENDING: Lock<BTreeMap<u64, Arc<Socket>>> = Lock::new(BTreeMap::new());
static IS_EXITING: AtomicBool = AtomicBool::new(false);
static IS_SETTLING: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// This thread has closed the guard for a fork. Handlers of signals never touch it.
    static IS_FORKING: Cell<bool> = const { Cell::new(false) };
    /// This thread is the one that exits, or has already waited for it.
    static SEES_EXIT: Cell<bool> = const { Cell::new(false) };
}

/// As late as possible, so that our handlers run before an allocator's take its locks.
pub(super) fn install() {
    INSTALLED.call_once(|| process::at_fork(before_fork, after_fork_in_parent, after_fork_in_child));
}

/// Whether any descriptor has ever been ours.
pub(super) fn is_installed() -> bool {
    INSTALLED.is_completed()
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

extern "C" fn before_fork() {
    if !guard::is_inside() {
        guard::close(|| {
            pending().iter().filter_map(|socket| socket.listener()).for_each(|l| l.before_fork())
        });
        IS_FORKING.set(true);
    }
}

extern "C" fn after_fork_in_parent() {
    if IS_FORKING.take() {
        guard::reopen(false, || {
            pending().iter().filter_map(|socket| socket.listener()).for_each(|l| l.after_fork_in_parent());
        });
    }
}

extern "C" fn after_fork_in_child() {
    if IS_FORKING.take() {
        guard::reopen(true, || {
            own_fd::close_in_child();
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
    if !is_installed() || process::is_borrowed() {
        return;
    }
    if close_all {
        SEES_EXIT.set(true);
        IS_SETTLING.store(true, Relaxed);
        IS_EXITING.store(true, SeqCst);
        guard::visit(|| {
            for socket in table::within(0, RawFd::MAX).filter_map(|fd| table::socket(fd).ok()) {
                socket.stream.get().into_iter().for_each(|_| socket.close());
            }
        });
    }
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
