//! `syscall()`, through which runtimes such as libuv close descriptors and move data.

#![allow(non_upper_case_globals)]

use std::ffi::c_long;

use libc::*;
use rsock::hooks::{self as ours, FallbackCause};

use crate::data::{receive_message, receive_messages};
use crate::opening::{ioctl_opens, opening, opening_pair};
use crate::process::{around_prctl, before_clone, before_limit};
use crate::readiness::make_epoll_set;

wrappers! {
    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long = |real|
        offer(number, [a, b, c, d, e, f], real).unwrap_or_else(real);
}

#[inline]
unsafe fn offer(number: c_long, arguments: [usize; 6], real: impl Fn() -> c_long) -> Option<c_long> {
    let ([a, b, c, d, e, _], fd) = (arguments, arguments[0] as c_int);
    let real_int = || real() as c_int;
    let int = |result: c_int| Some(c_long::from(result));
    // SAFETY: the caller keeps the system call's contract, which is that of the function of its name.
    unsafe {
        match number {
            SYS_futex | SYS_gettid => None,
            SYS_close => int(ours::closing(fd, real_int)),
            SYS_close_range => ours::close_range(a as _, b as _, c as _).and_then(int),
            SYS_dup3 => int(dup3(fd, b as _, c as _)),
            #[cfg(target_arch = "x86_64")]
            SYS_dup2 => int(dup2(fd, b as _)),
            SYS_dup => ours::dup(fd, None, real_int).and_then(int),
            SYS_fcntl if matches!(b as c_int, F_DUPFD | F_DUPFD_CLOEXEC) => {
                ours::dup(fd, None, real_int).and_then(int)
            }
            SYS_socket => int(ours::socket(fd, b as _, c as _, real_int)),
            SYS_accept | SYS_accept4 => {
                let flags = if number == SYS_accept { 0 } else { d as c_int };
                int(ours::accept4(fd, b as _, c as _, flags).unwrap_or_else(|| ours::accepting(fd, real_int)))
            }
            SYS_epoll_create1 => int(make_epoll_set(Some(fd), real_int)),
            #[cfg(target_arch = "x86_64")]
            SYS_epoll_create => int(make_epoll_set(crate::readiness::flags_for_size(fd), real_int)),
            #[cfg(target_arch = "x86_64")]
            SYS_pipe => int(opening_pair(a as _, real_int)),
            SYS_pipe2 => int(opening_pair(a as _, real_int)),
            SYS_socketpair => int(opening_pair(d as _, real_int)),
            SYS_recvmsg => Some(receive_message(fd, b as _, c as _, || real() as ssize_t) as c_long),
            SYS_recvmmsg => int(receive_messages(fd, (b as _, c as _), d as _, e as _, real_int)),
            SYS_sendmsg => Some(sendmsg(fd, b as _, c as _) as c_long),
            SYS_sendmmsg => int(sendmmsg(fd, b as _, c as _, d as _)),
            SYS_sendfile => Some(sendfile(fd, b as _, c as _, d) as c_long),
            SYS_splice => Some(splice(fd, b as _, c as _, d as _, e, arguments[5] as _) as c_long),
            SYS_epoll_ctl => ours::epoll_ctl(fd, b as _, c as _, d as _).and_then(int),
            SYS_setuid | SYS_setgid | SYS_setreuid | SYS_setregid | SYS_setresuid | SYS_setresgid
            | SYS_setgroups | SYS_setfsuid | SYS_setfsgid | SYS_capset => {
                int(ours::set_credentials(real_int))
            }
            SYS_prctl => int(around_prctl(fd, b, c, real_int)),
            SYS_io_uring_setup if !ours::allow_io_uring() => Some(ours::refuse(ENOSYS)),
            SYS_io_uring_setup => {
                let ring = opening(real_int);
                ours::after_io_uring_setup(ring, b as _);
                int(ring)
            }
            SYS_exit_group => {
                ours::shared_library::finish_process();
                None
            }
            _ if returns_descriptor(number, arguments) => int(opening(real_int)),
            _ if prepare(number, arguments) => None,
            _ if ours::is_tracked(fd) => on_our_descriptor(number, arguments),
            _ => None,
        }
    }
}

/// Whether the result of this call is a new descriptor of a kind that the library has no other interest in.
fn returns_descriptor(number: c_long, [a, b, c, ..]: [usize; 6]) -> bool {
    match number {
        #[cfg(target_arch = "x86_64")]
        SYS_open | SYS_creat | SYS_eventfd | SYS_signalfd | SYS_inotify_init => true,
        SYS_openat
        | SYS_openat2
        | SYS_open_by_handle_at
        | SYS_open_tree
        | SYS_fsopen
        | SYS_fsmount
        | SYS_fspick => true,
        SYS_eventfd2 | SYS_signalfd4 | SYS_timerfd_create | SYS_inotify_init1 | SYS_fanotify_init => true,
        SYS_memfd_create | SYS_memfd_secret | SYS_mq_open | SYS_pidfd_open | SYS_pidfd_getfd => true,
        SYS_userfaultfd | SYS_perf_event_open => true,
        SYS_ioctl => ioctl_opens(b as _),
        // With a flag, it returns a version number.
        SYS_landlock_create_ruleset => c as c_int == 0,
        // These are the commands of <linux/bpf.h> that create, load, open or get an object.
        SYS_bpf => matches!(a as c_int, 0 | 5 | 7 | 13 | 14 | 17..=19 | 28 | 30 | 32 | 33 | 36),
        _ => false,
    }
}

/// Does what must come before a call that the kernel will make. False if there is nothing to do.
unsafe fn prepare(number: c_long, [a, b, c, d, ..]: [usize; 6]) -> bool {
    /// Where `struct iocb` has its descriptor.
    const IOCB_FD: usize = 5;
    // SAFETY: the caller's contract covers the arguments of `clone3`, and the requests of `io_submit`.
    unsafe {
        match number {
            SYS_execve | SYS_execveat => ours::before_exec(),
            SYS_io_uring_enter => ours::before_io_uring_enter(a as _, b as _, d as _),
            SYS_io_uring_register => ours::before_io_uring_register(b as _),
            SYS_chroot => ours::before_new_root(),
            SYS_clone => before_clone(a),
            SYS_clone3 if a != 0 => before_clone(*(a as *const usize)),
            SYS_setrlimit => before_limit(0, a as _, b as _),
            SYS_mlockall => ours::before_locking_memory(a as _),
            SYS_prlimit64 => before_limit(a as _, b as _, c as _),
            SYS_unshare | SYS_setns => ours::before_new_namespaces(),
            // Libraries probe with arguments that the kernel refuses.
            SYS_seccomp if (a, b) == (SECCOMP_SET_MODE_STRICT as usize, 0) => ours::before_seccomp(),
            SYS_seccomp if a == SECCOMP_SET_MODE_FILTER as usize && c != 0 => ours::before_seccomp(),
            SYS_ppoll | SYS_pselect6 => ours::before_raw_wait(),
            #[cfg(target_arch = "x86_64")]
            SYS_poll | SYS_select => ours::before_raw_wait(),
            #[cfg(target_arch = "x86_64")]
            SYS_fork => ours::before_raw_fork(),
            SYS_io_submit if c != 0 => (0..(b as isize).max(0))
                .map(|index| *(c as *const *const c_int).offset(index))
                .filter(|request| !request.is_null())
                .for_each(|request| ours::fall_back(*request.add(IOCB_FD), FallbackCause::Aio)),
            _ => return false,
        }
    }
    true
}

/// Makes the call through the hook of its name.
unsafe fn on_our_descriptor(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> Option<c_long> {
    let fd = a as c_int;
    // SAFETY: as in `offer`.
    Some(unsafe {
        match number {
            SYS_read => read(fd, b as _, c) as c_long,
            SYS_write => write(fd, b as _, c) as c_long,
            SYS_readv => readv(fd, b as _, c as _) as c_long,
            SYS_writev => writev(fd, b as _, c as _) as c_long,
            SYS_preadv2 => preadv2(fd, b as _, c as _, d as _, f as _) as c_long,
            SYS_pwritev2 => pwritev2(fd, b as _, c as _, d as _, f as _) as c_long,
            SYS_recvfrom => recvfrom(fd, b as _, c, d as _, e as _, f as _) as c_long,
            SYS_sendto => sendto(fd, b as _, c, d as _, e as _, f as _) as c_long,
            SYS_bind => bind(fd, b as _, c as _).into(),
            SYS_listen => listen(fd, b as _).into(),
            SYS_getsockname => getsockname(fd, b as _, c as _).into(),
            SYS_getpeername => getpeername(fd, b as _, c as _).into(),
            SYS_fcntl => fcntl(fd, b as _, c).into(),
            SYS_ioctl => ioctl(fd, b as _, c).into(),
            SYS_shutdown => shutdown(fd, b as _).into(),
            SYS_connect => connect(fd, b as _, c as _).into(),
            SYS_setsockopt => setsockopt(fd, b as _, c as _, d as _, e as _).into(),
            SYS_getsockopt => getsockopt(fd, b as _, c as _, d as _, e as _).into(),
            #[cfg(target_arch = "x86_64")]
            SYS_epoll_wait => epoll_wait(fd, b as _, c as _, d as _).into(),
            SYS_epoll_pwait => epoll_pwait(fd, b as _, c as _, d as _, e as _).into(),
            SYS_epoll_pwait2 => crate::readiness::epoll_pwait2(fd, b as _, c as _, d as _, e as _).into(),
            _ => return None,
        }
    })
}
