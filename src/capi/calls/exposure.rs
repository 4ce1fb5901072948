//! Calls that take a socket where no hook can follow. Each of these comes before the call itself.

use std::ffi::{c_int, c_void};

use libc::{CMSG_DATA, CMSG_FIRSTHDR, CMSG_LEN, CMSG_NXTHDR, msghdr};

use crate::runtime::{guard, progress};
use crate::socket::anchor::{self, expose as sockets};
use crate::socket::lifecycle;
pub use crate::status::Exposure;
use crate::status::Reason;
use crate::sys::{Lock, process};

/// The descriptors that each list of `posix_spawn` actions duplicates, by the list's address.
static SPAWN_SOURCES: Lock<Vec<(usize, c_int)>> = Lock::new(Vec::new());

#[inline]
pub fn expose(fd: c_int, how: Exposure) {
    sockets::socket(fd, Reason::Exposed(how));
}

/// Descriptors in a message's control data go to another process, and no lane carries any other kind.
#[inline]
pub unsafe fn before_message(fd: c_int, message: *const msghdr) {
    // SAFETY: the caller's contract covers the message and its control data. Each length is checked.
    unsafe {
        let Some(message) = message.as_ref().filter(|message| message.msg_controllen > 0) else { return };
        if message.msg_control.is_null() || !lifecycle::is_in_use() {
            return;
        }
        expose(fd, Exposure::Option);
        let mut next = CMSG_FIRSTHDR(message);
        while !next.is_null() {
            let (header, offset) = (next.read_unaligned(), next.addr() - message.msg_control.addr());
            if header.cmsg_len < CMSG_LEN(0) as usize || header.cmsg_len > message.msg_controllen - offset {
                return;
            }
            if (header.cmsg_level, header.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
                for index in 0..(header.cmsg_len - CMSG_LEN(0) as usize) / size_of::<c_int>() {
                    expose(CMSG_DATA(next).cast::<c_int>().add(index).read_unaligned(), Exposure::Passing);
                }
            }
            next = CMSG_NXTHDR(message, next);
        }
    }
}

pub fn before_exec() {
    sockets::at_exec(Reason::Exposed(Exposure::Exec));
    lifecycle::settle(false);
}

/// Before `system`, `popen` and `posix_spawn`, whose children run no hook. `actions` may be null.
pub fn before_spawn(actions: *const c_void) {
    sockets::inherited(Reason::Exposed(Exposure::Exec));
    let named = || {
        Ok(SPAWN_SOURCES
            .lock()
            .iter()
            .filter(|named| named.0 == actions.addr())
            .map(|named| named.1)
            .collect())
    };
    guard::run::<Vec<c_int>>(named).into_iter().flatten().for_each(|fd| expose(fd, Exposure::Exec));
}

/// A list of spawn actions now duplicates `fd`; or with `None`, is empty.
pub fn note_spawn_action(actions: *const c_void, fd: Option<c_int>) {
    guard::visit(|| match fd {
        Some(fd) => SPAWN_SOURCES.lock().push((actions.addr(), fd)),
        None => SPAWN_SOURCES.lock().retain(|named| named.0 != actions.addr()),
    });
}

/// Before a child is made without fork handlers. It could not tell its sockets' lanes from its own.
pub fn before_raw_fork() {
    sockets::all(Reason::Exposed(Exposure::RawCall));
}

/// The C library ends the parent without a hook.
pub fn before_daemon() {
    sockets::lanes(Reason::SharedWithAnotherProcess, None);
    lifecycle::settle(false);
}

/// Before `unshare` and `setns`, which the kernel may refuse to a process with a second thread.
pub fn before_new_namespaces() {
    if !process::is_borrowed() {
        sockets::all(Reason::Exposed(Exposure::Namespaces));
        lifecycle::settle(false);
        progress::stop_if_idle();
    }
}

/// From here on the library makes no system call of its own for a TCP socket, and starts no thread.
pub fn before_seccomp() {
    if anchor::is_enabled() && !process::is_borrowed() {
        sockets::for_good(Reason::Exposed(Exposure::Seccomp));
        lifecycle::settle(false);
        progress::stop_if_idle();
        process::confine();
    }
}

/// Before a call that waits on descriptors in a way that we do not follow.
pub fn before_raw_wait() {
    sockets::for_good(Reason::Exposed(Exposure::RawCall));
}

/// Whether the program may have an io_uring, through which any socket can be used out of our sight.
/// libuv only wants one for its epoll changes, and does as well without.
pub fn allow_io_uring() -> bool {
    let plan = crate::socket::plan::Plan::get();
    let is_allowed =
        !(plan.has_native || plan.has_datagrams || (plan.has_lanes && process::has_symbol(c"uv_version")));
    if is_allowed {
        sockets::for_good(Reason::Exposed(Exposure::AsyncIo));
    }
    is_allowed
}
