//! The system calls that the library makes on its own account, and how to try each one harmlessly.
//!
//! A filter sees a call's number and its plain arguments, but nothing behind a pointer. Each call is therefore
//! tried with the flags that it really gets, and with a null pointer or a closed descriptor to make it fail.
//! docs/system-calls.md lists the same calls, and tests/host/sandbox-tests compares both with a real trace.

use libc::*;

pub struct Call {
    pub number: c_long,
    pub arguments: [isize; 6],
    /// The library copes if the filter refuses this call with an error, as long as it does not kill.
    is_optional: bool,
}

impl Call {
    /// Whether the result, which is a negative errno on failure, lets the trial go on. The errors named here
    /// are the kernel's own answers to the arguments. Any other error is taken for the filter's refusal.
    pub fn accepts(&self, result: isize) -> bool {
        self.is_optional
            || result >= 0
            || matches!(-result as i32, EBADF | EFAULT | EINVAL | ESRCH | EMFILE | ENFILE | ENOMEM)
    }
}

const fn call(number: c_long, given: &[isize], is_optional: bool) -> Call {
    let mut arguments = [0; 6];
    arguments.split_at_mut(given.len()).0.copy_from_slice(given);
    Call { number, arguments, is_optional }
}

macro_rules! needed {
    ($number:ident $(, $argument:expr)*) => { call($number, &[$($argument as isize),*], false) };
}

macro_rules! optional {
    ($number:ident $(, $argument:expr)*) => { call($number, &[$($argument as isize),*], true) };
}

/// A descriptor that is never open, and an id that no thread has.
const NONE: c_int = c_int::MAX;
const PRIVATE: c_int = SOCK_CLOEXEC | SOCK_NONBLOCK;
const READ_WRITE: c_int = PROT_READ | PROT_WRITE;
/// The flags with which the C library starts a thread, less `CLONE_SIGHAND`, without which the call fails.
const THREAD: c_int = CLONE_VM
    | CLONE_FS
    | CLONE_FILES
    | CLONE_THREAD
    | CLONE_SYSVSEM
    | CLONE_SETTLS
    | CLONE_PARENT_SETTID
    | CLONE_CHILD_CLEARTID;

/// The calls that are needed to write a line to standard error.
pub const LOGGING: &[Call] = &[
    needed!(SYS_getpid),
    needed!(SYS_write, NONE),
    needed!(SYS_sendto, NONE, 0, 0, MSG_DONTWAIT | MSG_NOSIGNAL),
    needed!(SYS_ppoll, 1, 1, 1),
    needed!(SYS_prlimit64, 0, RLIMIT_FSIZE),
    needed!(SYS_rt_sigprocmask, SIG_BLOCK, 0, 0, 8),
    optional!(SYS_rt_sigpending, 0, 8),
    optional!(SYS_rt_sigtimedwait, 0, 0, 0, 8),
    optional!(SYS_lseek, NONE, 0, SEEK_CUR),
    optional!(SYS_fcntl, NONE, F_GETPIPE_SZ),
    optional!(SYS_ioctl, NONE, FIONREAD),
    optional!(SYS_getsockopt, NONE, SOL_SOCKET, SO_DOMAIN),
];

/// The further calls that lanes, native connections and the status table need.
pub const LANES: &[Call] = &[
    // Descriptors and files.
    needed!(SYS_read, NONE),
    needed!(SYS_close, NONE),
    needed!(SYS_openat, AT_FDCWD, 0, O_RDONLY | O_CLOEXEC),
    needed!(SYS_openat, AT_FDCWD, 0, O_PATH | O_CLOEXEC),
    needed!(SYS_fstat, NONE),
    needed!(SYS_newfstatat, NONE, 0, 0, AT_EMPTY_PATH),
    optional!(SYS_statx, NONE, 0, AT_EMPTY_PATH),
    needed!(SYS_fstatfs, NONE),
    needed!(SYS_lseek, NONE, 0, SEEK_END),
    needed!(SYS_fcntl, NONE, F_DUPFD_CLOEXEC),
    needed!(SYS_fcntl, NONE, F_GETFD),
    needed!(SYS_fcntl, NONE, F_GETFL),
    needed!(SYS_fcntl, NONE, F_ADD_SEALS),
    needed!(SYS_fcntl, NONE, F_GET_SEALS),
    optional!(SYS_fcntl, NONE, F_SETFD, FD_CLOEXEC),
    optional!(SYS_fcntl, NONE, F_SETFL, O_NONBLOCK),
    optional!(SYS_dup3, NONE, NONE, O_CLOEXEC),
    optional!(SYS_pipe2, 0, O_CLOEXEC),
    optional!(SYS_pread64, NONE),
    optional!(SYS_sendfile, NONE, NONE),
    optional!(SYS_getdents64, NONE),
    optional!(SYS_faccessat, AT_FDCWD),
    optional!(SYS_readlinkat, AT_FDCWD),
    // Memory.
    needed!(SYS_memfd_create, 0, MFD_CLOEXEC | MFD_ALLOW_SEALING),
    needed!(SYS_ftruncate, NONE),
    optional!(SYS_fallocate, NONE),
    needed!(SYS_mmap, 0, 0, READ_WRITE, MAP_SHARED, NONE),
    needed!(SYS_mmap, 0, 0, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1),
    needed!(SYS_mprotect, 0, 0, READ_WRITE),
    needed!(SYS_munmap),
    optional!(SYS_mremap, 1, 0, 0, MREMAP_MAYMOVE | MREMAP_FIXED),
    needed!(SYS_madvise, 0, 0, MADV_DONTFORK),
    optional!(SYS_madvise, 0, 0, MADV_DONTNEED),
    optional!(SYS_madvise, 0, 0, MADV_REMOVE),
    optional!(SYS_brk),
    // Sockets.
    needed!(SYS_socket, AF_UNIX, SOCK_SEQPACKET | PRIVATE),
    optional!(SYS_socket, AF_NETLINK, SOCK_DGRAM | PRIVATE, NETLINK_SOCK_DIAG),
    optional!(SYS_socket, AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE),
    optional!(SYS_socket, AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_RDMA),
    optional!(SYS_socket, AF_INET, SOCK_STREAM | PRIVATE),
    optional!(SYS_socket, AF_INET6, SOCK_STREAM | PRIVATE),
    optional!(SYS_socket, AF_INET, SOCK_DGRAM | SOCK_CLOEXEC),
    optional!(SYS_socketpair, AF_UNIX, SOCK_SEQPACKET | PRIVATE),
    needed!(SYS_bind, NONE),
    needed!(SYS_listen, NONE),
    needed!(SYS_accept4, NONE, 0, 0, PRIVATE),
    needed!(SYS_connect, NONE),
    needed!(SYS_shutdown, NONE),
    needed!(SYS_getsockname, NONE),
    needed!(SYS_getpeername, NONE),
    needed!(SYS_getsockopt, NONE, IPPROTO_TCP, TCP_INFO),
    needed!(SYS_getsockopt, NONE, SOL_SOCKET, SO_PEERCRED),
    needed!(SYS_getsockopt, NONE, SOL_SOCKET, SO_COOKIE),
    needed!(SYS_setsockopt, NONE, SOL_SOCKET, SO_LINGER),
    needed!(SYS_setsockopt, NONE, SOL_SOCKET, SO_SNDBUF),
    needed!(SYS_sendmsg, NONE, 0, MSG_DONTWAIT | MSG_NOSIGNAL),
    needed!(SYS_recvmsg, NONE, 0, MSG_DONTWAIT),
    needed!(SYS_recvfrom, NONE),
    needed!(SYS_ioctl, NONE, FIONREAD),
    needed!(SYS_ioctl, NONE, TIOCOUTQ),
    optional!(SYS_ioctl, NONE, SIOCOUTQNSD),
    optional!(SYS_ioctl, NONE, crate::sys::tcp::SIOCATMARK),
    // Waiting.
    needed!(SYS_eventfd2, 0, EFD_CLOEXEC | EFD_NONBLOCK),
    needed!(SYS_epoll_create1, EPOLL_CLOEXEC),
    needed!(SYS_epoll_ctl, NONE, EPOLL_CTL_ADD, NONE),
    needed!(SYS_epoll_pwait, NONE),
    needed!(SYS_futex, 0, FUTEX_WAKE | FUTEX_PRIVATE_FLAG),
    needed!(SYS_futex, 0, FUTEX_WAKE),
    needed!(SYS_futex, 0, FUTEX_WAIT),
    optional!(SYS_clock_gettime, CLOCK_THREAD_CPUTIME_ID),
    optional!(SYS_sched_yield),
    optional!(SYS_clock_nanosleep, CLOCK_MONOTONIC),
    needed!(SYS_clock_gettime, CLOCK_MONOTONIC),
    // The progress thread, and signals.
    optional!(SYS_clone3),
    needed!(SYS_set_robust_list),
    optional!(SYS_rseq),
    optional!(SYS_prctl, PR_SET_NAME),
    optional!(SYS_sched_getaffinity),
    needed!(SYS_rt_sigaction, 0, 0, 0, 8),
    needed!(SYS_rt_tgsigqueueinfo, NONE, NONE),
    needed!(SYS_tgkill, NONE, NONE),
    optional!(SYS_kill, NONE),
    // Facts about the process.
    needed!(SYS_gettid),
    needed!(SYS_geteuid),
    optional!(SYS_getuid),
    needed!(SYS_getrandom),
    needed!(SYS_prlimit64, 0, RLIMIT_NOFILE),
    optional!(SYS_getrusage, RUSAGE_THREAD),
    // The older forms, which the C library prefers where they exist.
    #[cfg(target_arch = "x86_64")]
    needed!(SYS_poll),
    #[cfg(target_arch = "x86_64")]
    needed!(SYS_epoll_wait, NONE),
    #[cfg(target_arch = "x86_64")]
    optional!(SYS_dup2, NONE, NONE),
    #[cfg(target_arch = "x86_64")]
    optional!(SYS_open),
    #[cfg(target_arch = "x86_64")]
    optional!(SYS_access),
    #[cfg(target_arch = "x86_64")]
    optional!(SYS_readlink),
    // The C library falls back on this when `clone3` is refused.
    optional!(SYS_clone, THREAD),
];

/// The calls that are needed to meet in the containers' folder, and to stamp a socket that is passed on.
pub const CHANGING_FILES: &[Call] =
    &[needed!(SYS_unlinkat, AT_FDCWD), needed!(SYS_fchmodat, AT_FDCWD), needed!(SYS_utimensat, NONE)];

/// The call that tells which kind of signal handler has interrupted a wait, where no hook wraps the handlers.
pub const SIGNALFD: &[Call] = &[needed!(SYS_signalfd4, NONE)];

/// The calls that `rsock run` needs to write a key file.
pub const MAKING_A_KEY: &[Call] = &[
    optional!(SYS_statx, AT_FDCWD),
    needed!(SYS_getrandom),
    needed!(SYS_openat, AT_FDCWD, 0, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC),
    needed!(SYS_write, NONE),
    needed!(SYS_fsync, NONE),
    needed!(SYS_linkat, AT_FDCWD, 0, AT_FDCWD),
    needed!(SYS_mkdirat, AT_FDCWD),
    needed!(SYS_unlinkat, AT_FDCWD),
    #[cfg(target_arch = "x86_64")]
    needed!(SYS_mkdir),
    #[cfg(target_arch = "x86_64")]
    needed!(SYS_unlink),
];
