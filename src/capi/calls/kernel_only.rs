//! Calls that take a socket where no hook can follow. Each of these comes before the call itself.

use std::ffi::{c_int, c_void};

use libc::{CMSG_DATA, CMSG_FIRSTHDR, CMSG_LEN, CMSG_NXTHDR, msghdr};

use crate::runtime::{guard, progress};
pub use crate::socket::anchored::lending::Spawning;
use crate::socket::anchored::{self, fall_back as sockets, handover, lending};
use crate::socket::{lifecycle, process_state};
pub use crate::status::FallbackCause;
use crate::status::Reason;
use crate::sys::process;

/// The start of glibc's `posix_spawn_file_actions_t`, from <spawn.h>.
#[repr(C)]
struct SpawnActions {
    allocated: c_int,
    used: c_int,
    actions: *const SpawnAction,
}

/// glibc's `struct __spawn_action`, from posix/spawn_int.h, as it is for a `dup2`.
#[repr(C)]
struct SpawnAction {
    kind: c_int,
    _padding: c_int,
    source: c_int,
    _rest: [c_int; 5],
}

const SPAWN_DUP2: c_int = 1;

#[inline]
pub fn fall_back(fd: c_int, how: FallbackCause) {
    sockets::socket(fd, Reason::Exposed(how));
}

/// Runs before `sendmsg`. A lane cannot carry control data, so `fd` falls back if there is any. So does every socket
/// that the message passes to another process.
#[inline]
pub unsafe fn before_message(fd: c_int, message: *const msghdr) {
    // SAFETY: the caller's contract covers the message and its control data. Each length is checked.
    unsafe {
        let Some(message) = message.as_ref().filter(|message| message.msg_controllen > 0) else { return };
        if message.msg_control.is_null() || !lifecycle::is_in_use() {
            return;
        }
        fall_back(fd, FallbackCause::ControlData);
        let mut next = CMSG_FIRSTHDR(message);
        while !next.is_null() {
            let (header, offset) = (next.read_unaligned(), next.addr() - message.msg_control.addr());
            if header.cmsg_len < CMSG_LEN(0) as usize || header.cmsg_len > message.msg_controllen - offset {
                return;
            }
            if (header.cmsg_level, header.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
                for index in 0..(header.cmsg_len - CMSG_LEN(0) as usize) / size_of::<c_int>() {
                    let passed = CMSG_DATA(next).cast::<c_int>().add(index).read_unaligned();
                    guard::enter(|| handover::before_sending(passed));
                    fall_back(passed, FallbackCause::Passing);
                }
            }
            next = CMSG_NXTHDR(message, next);
        }
    }
}

pub fn before_exec() {
    sockets::at_exec(Reason::Exposed(FallbackCause::Exec));
    lifecycle::drain();
}

/// Runs before `system`, `popen` and `posix_spawn`, whose children run no hook. `actions` may be null. The result must
/// be kept until the call has returned.
///
/// The list itself is read, since a program may have moved it, or have built it before the socket existed.
pub unsafe fn before_spawn(actions: *const c_void) -> Spawning {
    // SAFETY: the caller passes a list that the C library has built, which holds this many actions.
    unsafe {
        if let Some(list) = actions.cast::<SpawnActions>().as_ref() {
            for action in (0..list.used.max(0) as usize).map(|index| list.actions.add(index)) {
                if (*action).kind == SPAWN_DUP2 {
                    fall_back((*action).source, FallbackCause::Exec);
                }
            }
        }
    }
    lending::before_spawn()
}

/// As [`before_spawn`], for a call whose return no hook will see.
pub fn before_unwatched_spawn() {
    process_state::note_child();
    sockets::inherited(Reason::Exposed(FallbackCause::Exec));
}

/// Runs before the process runs code that could use any socket where no hook can follow.
pub fn fall_back_for_good(how: FallbackCause) {
    sockets::for_good(how);
}

/// Runs before a child is made without fork handlers. Such a child would take its parent's lanes for its own.
pub fn before_raw_fork() {
    process_state::note_child();
    sockets::all(Reason::Exposed(FallbackCause::RawFork));
}

/// Runs before `daemon`, in which the C library ends the parent without calling a hook.
pub fn before_daemon() {
    sockets::lanes(Reason::SharedWithAnotherProcess, None);
    lifecycle::drain();
}

/// Runs before `unshare` and `setns`, which the kernel may refuse to a process with a second thread.
pub fn before_new_namespaces() {
    if !process::skipped_fork_handlers() {
        sockets::all(Reason::Exposed(FallbackCause::Namespaces));
        lifecycle::drain();
        progress::stop_if_idle();
        process::forget_user_map();
    }
}

/// Runs before a seccomp filter is installed. From then on the library makes no system call of its own for a TCP
/// socket, and starts no thread.
pub fn before_seccomp() {
    if anchored::is_enabled() && !process::skipped_fork_handlers() {
        sockets::for_good(FallbackCause::Seccomp);
        lifecycle::drain();
        progress::stop_if_idle();
        process::confine();
    }
}

/// Runs before a call that waits on descriptors in a way that we do not follow.
pub fn before_raw_wait() {
    sockets::for_good(FallbackCause::RawWait);
}
