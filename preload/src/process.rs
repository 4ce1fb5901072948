//! Signal handlers, credentials, exec and exit.

use std::ffi::{c_char, c_int};

use libc::{gid_t, sighandler_t, size_t, uid_t};
use rsock::hooks as ours;

type Strings = *const *const c_char;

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
