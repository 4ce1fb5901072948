//! The exec family.

use std::ffi::{c_char, c_int};
use std::ptr::null;

use rsock::call_next;
use rsock::hooks::{self as ours, Strings};

/// Has `start` replace the process with `program`. It is given the environment to use in place of `environment`.
unsafe fn replace(
    program: *const c_char,
    environment: Strings,
    start: impl FnOnce(Strings) -> c_int,
) -> c_int {
    ours::before_exec();
    // SAFETY: the caller keeps the C function's contract.
    unsafe { ours::with_preload(program, environment, start) }
}

detours! {
    fn execl | execlp = |[program, ..]| { ours::before_exec(); ours::check_environment(program as _) };
    fn execle = |_| ours::before_exec();
}

wrappers! {
    fn execve(path: *const c_char, arguments: Strings, given: Strings) -> c_int = |_real| replace(path, given, |list|
        call_next!(execve(path: *const c_char, arguments: Strings, list: Strings) -> c_int));
    fn execvpe(file: *const c_char, arguments: Strings, given: Strings) -> c_int = |_real| replace(file, given, |list|
        call_next!(execvpe(file: *const c_char, arguments: Strings, list: Strings) -> c_int));
    fn fexecve(fd: c_int, arguments: Strings, given: Strings) -> c_int = |_real| replace(null(), given, |list|
        call_next!(fexecve(fd: c_int, arguments: Strings, list: Strings) -> c_int));
    fn execveat(folder: c_int, path: *const c_char, arguments: Strings, given: Strings, flags: c_int) -> c_int = |_real|
        replace(path, given, |list| call_next!(
            execveat(folder: c_int, path: *const c_char, arguments: Strings, list: Strings, flags: c_int) -> c_int));

    fn execv(path: *const c_char, arguments: Strings) -> c_int = |real| replace(path, ours::environment(), |list|
        if list == ours::environment() { real() }
        else { call_next!(execve(path: *const c_char, arguments: Strings, list: Strings) -> c_int) });
    fn execvp(file: *const c_char, arguments: Strings) -> c_int = |real| replace(file, ours::environment(), |list|
        if list == ours::environment() { real() }
        else { call_next!(execvpe(file: *const c_char, arguments: Strings, list: Strings) -> c_int) });
}
