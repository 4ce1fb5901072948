//! Signal handlers, credentials, sandboxes, children, exec and exit.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null;

use libc::{FILE, gid_t, pid_t, sighandler_t, size_t, uid_t};
use rsock::hooks as ours;

type Strings = *const *const c_char;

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

detours! {
    fn execl = |_| ours::before_exec();
    fn execle = |_| ours::before_exec();
    fn execlp = |_| ours::before_exec();
    fn vfork = |_| ours::before_vfork();
    fn clone = |[_, _, flags]| before_clone(flags);
}

hooks! {
    fn sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int =
        ours::sigaction(signal, new, old);
}

wrappers! {
    fn signal(number: c_int, handler: sighandler_t) -> sighandler_t = |real| ours::after_signal(number, real());
    fn bsd_signal(number: c_int, handler: sighandler_t) -> sighandler_t = |real| ours::after_signal(number, real());
    fn sysv_signal(number: c_int, handler: sighandler_t) -> sighandler_t = |real| ours::after_signal(number, real());
    fn __sysv_signal(number: c_int, handler: sighandler_t) -> sighandler_t = |real| ours::after_signal(number, real());
    fn sigset(number: c_int, handler: sighandler_t) -> sighandler_t = |real| ours::after_signal(number, real());

    fn pthread_cancel(thread: libc::pthread_t) -> c_int = |real| { ours::before_cancel(); real() };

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

    fn unshare(flags: c_int) -> c_int = |real| { ours::before_new_namespaces(); real() };
    fn setns(fd: c_int, kind: c_int) -> c_int = |real| { ours::before_new_namespaces(); real() };

    fn _Fork() -> pid_t = |real| { ours::before_raw_fork(); real() };
    fn daemon(keep_folder: c_int, keep_stdio: c_int) -> c_int = |real| { ours::before_daemon(); real() };
    fn system(command: *const c_char) -> c_int = |real| { ours::before_spawn(null()); real() };
    fn popen(command: *const c_char, mode: *const c_char) -> *mut FILE = |real| { ours::before_spawn(null()); real() };
    fn posix_spawn(
        child: *mut pid_t, path: *const c_char, actions: *const c_void, attributes: *const c_void, arguments: Strings,
        environment: Strings
    ) -> c_int = |real| { ours::before_spawn(actions); real() };
    fn posix_spawnp(
        child: *mut pid_t, file: *const c_char, actions: *const c_void, attributes: *const c_void, arguments: Strings,
        environment: Strings
    ) -> c_int = |real| { ours::before_spawn(actions); real() };
    fn posix_spawn_file_actions_adddup2(actions: *mut c_void, fd: c_int, target: c_int) -> c_int = |real|
        { ours::note_spawn_action(actions, Some(fd)); real() };
    fn posix_spawn_file_actions_destroy(actions: *mut c_void) -> c_int = |real|
        { ours::note_spawn_action(actions, None); real() };

    fn fexecve(fd: c_int, arguments: Strings, environment: Strings) -> c_int = |real| { ours::before_exec(); real() };
    fn execveat(folder: c_int, path: *const c_char, arguments: Strings, environment: Strings, flags: c_int) -> c_int =
        |real| { ours::before_exec(); real() };
    fn execve(path: *const c_char, arguments: Strings, environment: Strings) -> c_int = |real|
        { ours::before_exec(); real() };
    fn execv(path: *const c_char, arguments: Strings) -> c_int = |real| { ours::before_exec(); real() };
    fn execvp(file: *const c_char, arguments: Strings) -> c_int = |real| { ours::before_exec(); real() };
    fn execvpe(file: *const c_char, arguments: Strings, environment: Strings) -> c_int = |real|
        { ours::before_exec(); real() };

    // Neither returns.
    fn _exit(status: c_int) -> c_int = |real| { ours::before_exit(); real() };
    fn _Exit(status: c_int) -> c_int = |real| { ours::before_exit(); real() };
}
