//! Functions that start another program from inside the C library, with no hook between the fork and the exec.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null;

use libc::FILE;
use rsock::hooks::before_spawn;

use crate::opening::{note_opened, opening_stream};

type Strings = *const *const c_char;

/// Whether `wordexp` may run a shell for these words.
unsafe fn substitutes_command(words: *const c_char, flags: c_int) -> bool {
    const WRDE_NOCMD: c_int = 1 << 2;
    // SAFETY: the caller passes a C string.
    let words = unsafe { CStr::from_ptr(words) }.to_bytes();
    flags & WRDE_NOCMD == 0 && (words.contains(&b'`') || words.windows(2).any(|pair| pair == b"$("))
}

wrappers! {
    fn system(command: *const c_char) -> c_int = |real| { before_spawn(null()); real() };
    fn popen | _IO_popen(command: *const c_char, mode: *const c_char) -> *mut FILE = |real|
        { before_spawn(null()); opening_stream(real) };
}

detours! {
    fn _IO_proc_open = |_| before_spawn(null());
    fn wordexp = |[words, _, flags, _]| if substitutes_command(words as _, flags as c_int) { before_spawn(null()) };
}

// The older version runs a file that is no program through the shell, and the newer one fails with ENOEXEC.
versioned_detours! {
    #[cfg(target_arch = "x86_64")]
    "posix_spawn@GLIBC_2.2.5" | "posix_spawnp@GLIBC_2.2.5" | "posix_spawn@@GLIBC_2.15" | "posix_spawnp@@GLIBC_2.15" =
        |[_, _, actions, _]| before_spawn(actions as _);
    #[cfg(target_arch = "aarch64")]
    "posix_spawn@@GLIBC_2.17" | "posix_spawnp@@GLIBC_2.17" = |[_, _, actions, _]| before_spawn(actions as _);
}

/// Makes a call of the `pidfd_spawn` family, which returns an error number.
unsafe fn spawn_with_pidfd(pidfd: *const c_int, actions: *const c_void, real: impl Fn() -> c_int) -> c_int {
    // SAFETY: the caller keeps the C function's contract, and a call that succeeds has stored the descriptor.
    unsafe {
        before_spawn(actions);
        let error = real();
        note_opened([if error == 0 && !pidfd.is_null() { *pidfd } else { -1 }, -1]);
        error
    }
}

// These must not appear to exist on a C library that lacks them.
hidden_wrappers! {
    "GLIBC_2.39";
    fn pidfd_spawn(
        pidfd: *mut c_int, path: *const c_char, actions: *const c_void, attributes: *const c_void, arguments: Strings,
        environment: Strings
    ) -> c_int = |real| spawn_with_pidfd(pidfd, actions, real);
    fn pidfd_spawnp(
        pidfd: *mut c_int, file: *const c_char, actions: *const c_void, attributes: *const c_void, arguments: Strings,
        environment: Strings
    ) -> c_int = |real| spawn_with_pidfd(pidfd, actions, real);
}
