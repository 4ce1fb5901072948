//! Signal handlers, credentials, limits, sandboxes, forks and exit.

use std::ffi::{c_char, c_int, c_uint, c_void};

use libc::{gid_t, pid_t, rlimit, sighandler_t, size_t, uid_t};
use rsock::hooks::{self as ours, Next, symbols};

pub fn before_clone(flags: usize) {
    if flags & libc::CLONE_THREAD as usize == 0 {
        ours::before_raw_fork();
    }
}

pub fn around_prctl(option: c_int, mode: usize, filter: usize, real: impl FnOnce() -> c_int) -> c_int {
    match option {
        libc::PR_SET_SECCOMP if mode == libc::SECCOMP_MODE_STRICT as usize || filter != 0 => {
            ours::before_seccomp()
        }
        libc::PR_CAP_AMBIENT if mode == libc::PR_CAP_AMBIENT_IS_SET as usize => {}
        libc::PR_SET_KEEPCAPS | libc::PR_SET_SECUREBITS | libc::PR_CAPBSET_DROP | libc::PR_CAP_AMBIENT => {
            return ours::set_credentials(real);
        }
        _ => {}
    }
    real()
}

/// Comes before a call that gives `process` the limit `new`. The process 0 is the caller's own.
pub unsafe fn before_limit(process: pid_t, resource: c_uint, new: *const rlimit) {
    let is_own = || process == 0 || process == rustix::process::getpid().as_raw_pid();
    if !new.is_null()
        && matches!(resource, libc::RLIMIT_NOFILE | libc::RLIMIT_AS | libc::RLIMIT_NPROC)
        && is_own()
    {
        // SAFETY: the caller passes a limit.
        ours::before_new_limit(resource, unsafe { (*new).rlim_cur });
    }
}

/// Whether a library between this one and the C library replaces `sigaction`. rsock installs handlers through that
/// library, which may in turn call `__sigaction`.
fn is_sigaction_interposed() -> bool {
    static NEXT: Next = Next::new("sigaction");
    Some(NEXT.address().addr()) != symbols::in_libc(b"sigaction")
}

detours! {
    fn vfork | __vfork = |_| ours::before_vfork();
    fn clone | __clone = |[_, _, flags, _]| before_clone(flags);

    // Other libraries' constructors may register handlers before ours has run.
    fn __cxa_at_quick_exit = |_| ours::shared_library::watch_exit();
}

hooks! {
    fn sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int =
        ours::sigaction(signal, new, old);
    fn __sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int =
        if is_sigaction_interposed() { None } else { ours::sigaction(signal, new, old) };
}

wrappers! {
    fn signal | ssignal | bsd_signal | sysv_signal | __sysv_signal | sigset(number: c_int, handler: sighandler_t)
        -> sighandler_t = |real| ours::after_signal(number, real());

    fn setrlimit | setrlimit64(resource: c_uint, new: *const rlimit) -> c_int = |real|
        { before_limit(0, resource, new); real() };
    fn mlockall(flags: c_int) -> c_int = |real| { ours::before_locking_memory(flags); real() };
    fn prlimit | prlimit64(process: pid_t, resource: c_uint, new: *const rlimit, old: *mut rlimit) -> c_int = |real|
        { before_limit(process, resource, new); real() };

    fn setuid(user: uid_t) -> c_int = |real| ours::set_credentials(real);
    fn seteuid(user: uid_t) -> c_int = |real| ours::set_credentials(real);
    fn setreuid(user: uid_t, effective: uid_t) -> c_int = |real| ours::set_credentials(real);
    fn setresuid(user: uid_t, effective: uid_t, saved: uid_t) -> c_int = |real| ours::set_credentials(real);
    fn setgid(group: gid_t) -> c_int = |real| ours::set_credentials(real);
    fn setegid(group: gid_t) -> c_int = |real| ours::set_credentials(real);
    fn setregid(group: gid_t, effective: gid_t) -> c_int = |real| ours::set_credentials(real);
    fn setresgid(group: gid_t, effective: gid_t, saved: gid_t) -> c_int = |real| ours::set_credentials(real);
    fn setgroups(count: size_t, groups: *const gid_t) -> c_int = |real| ours::set_credentials(real);
    fn initgroups(user: *const c_char, group: gid_t) -> c_int = |real| ours::set_credentials(real);
    fn setfsuid(user: uid_t) -> c_int = |real| ours::set_credentials(real);
    fn setfsgid(group: gid_t) -> c_int = |real| ours::set_credentials(real);
    fn prctl(option: c_int, a: usize, b: usize, c: usize, d: usize) -> c_int = |real| around_prctl(option, a, b, real);
    fn capset(header: *mut c_void, data: *const c_void) -> c_int = |real| ours::set_credentials(real);

    fn chroot(path: *const c_char) -> c_int = |real| { ours::before_new_root(); real() };
    fn unshare(flags: c_int) -> c_int = |real| { ours::before_new_namespaces(); real() };
    fn setns(fd: c_int, kind: c_int) -> c_int = |real| { ours::before_new_namespaces(); real() };

    fn fork | __fork() -> pid_t = |real| { ours::check_environment_for_fork(); ours::forking(real) };
    fn _Fork() -> pid_t = |real| { ours::before_raw_fork(); real() };
    fn daemon(keep_folder: c_int, keep_stdio: c_int) -> c_int = |real| { ours::before_daemon(); real() };

    // Neither returns.
    fn _exit | _Exit(status: c_int) -> c_int = |real| { ours::shared_library::finish_process(); real() };
}
