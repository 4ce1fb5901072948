//! Rings of io_uring that a program drives through `syscall()`.
//!
//! A ring can use any socket where no hook sees it, but many serve only files, or only batch the changes to an epoll set.
//! So each request is read before the kernel is given it. Sockets keep their lanes until one could concern them.

use std::ffi::{c_int, c_long};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use super::kernel_only::{FallbackCause, fall_back_for_good};
use super::readiness::epoll_ctl;
use crate::fd::table;
use crate::socket::plan::Plan;
use crate::socket::ring;
use crate::sys;
use crate::sys::io_uring::{Parameters, Request};

static HAS_GIVEN_UP: AtomicBool = AtomicBool::new(false);

fn give_up() {
    if !HAS_GIVEN_UP.load(SeqCst) {
        fall_back_for_good(FallbackCause::IoUring);
        HAS_GIVEN_UP.store(true, SeqCst);
    }
}

/// Whether the program may have a ring at all. A native socket could not follow one.
pub fn allow_io_uring() -> bool {
    !(Plan::get().has_native || Plan::get().has_datagrams)
}

fn is_watching() -> bool {
    Plan::get().has_lanes && !HAS_GIVEN_UP.load(SeqCst)
}

/// Runs when `io_uring_setup` has returned `fd`, and has filled in the parameters.
pub unsafe fn after_io_uring_setup(fd: c_int, parameters: *const Parameters) {
    // SAFETY: the caller's contract.
    if fd >= 0 && is_watching() && !ring::watch(fd, unsafe { &*parameters }) {
        give_up();
    }
}

/// Runs before `io_uring_register`. Files and rings that are registered go by numbers that no hook can follow.
pub fn before_io_uring_register(operation: u32) {
    // These register buffers or an eventfd, undo that, or only ask what the kernel can do.
    if is_watching() && !matches!(operation, 0 | 1 | 4 | 5 | 7 | 8) {
        give_up();
    }
}

/// Runs before `io_uring_enter`.
pub unsafe fn before_io_uring_enter(fd: c_int, count: u32, flags: u32) {
    /// The flags of a call that submits and waits, and no more.
    const PLAIN_FLAGS: u32 = 1 | 8;
    if !is_watching() {
        return;
    }
    for index in 0..count.max(u32::from(flags & !PLAIN_FLAGS != 0)) {
        match ring::pending(fd, index).filter(|_| flags & !PLAIN_FLAGS == 0) {
            Some(None) => return,
            // SAFETY: the program leaves a request alone once it has queued it, and has vouched for its pointers.
            Some(Some(request)) if unsafe { is_harmless(&mut *request) } => {}
            _ => return give_up(),
        }
    }
}

/// Whether the request leaves sockets alone. A change to an epoll set is made here, and the request then does nothing.
unsafe fn is_harmless(request: &mut Request) -> bool {
    if !request.is_epoll_change() {
        return request.needs_only_its_descriptor() && !table::is_tracked(request.fd);
    }
    let errno = sys::errno();
    // SAFETY: the caller's contract.
    let result = unsafe {
        epoll_ctl(request.fd, request.len as c_int, request.offset as c_long as c_int, request.address as _)
    };
    // The kernel's set has an entry wherever ours has, so the kernel will give that error too.
    let is_done = result.is_none_or(|result| result == 0 || sys::errno() == libc::EEXIST);
    if result == Some(0) {
        request.cancel();
    }
    sys::set_errno(errno);
    is_done
}
