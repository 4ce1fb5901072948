//! Functions that start another program from inside the C library, with no hook between the fork and the exec.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null;

use libc::FILE;
use rsock::hooks::{Next, Strings, before_spawn, before_unwatched_spawn, with_preload};

use crate::opening::{note_opened, opening_stream};

/// Whether `wordexp` may run a shell for these words.
unsafe fn substitutes_command(words: *const c_char, flags: c_int) -> bool {
    const WRDE_NOCMD: c_int = 1 << 2;
    // SAFETY: the caller passes a C string.
    let words = unsafe { CStr::from_ptr(words) }.to_bytes();
    flags & WRDE_NOCMD == 0 && (words.contains(&b'`') || words.windows(2).any(|pair| pair == b"$("))
}

wrappers! {
    fn system(command: *const c_char) -> c_int = |real| { let _spawning = before_spawn(null()); real() };
    fn popen | _IO_popen(command: *const c_char, mode: *const c_char) -> *mut FILE = |real|
        { let _spawning = before_spawn(null()); opening_stream(real) };
}

detours! {
    fn _IO_proc_open = |_| before_unwatched_spawn();
    fn wordexp = |[words, _, flags, _]| if substitutes_command(words as _, flags as c_int) { before_unwatched_spawn() };
}

type Spawn = unsafe extern "C-unwind" fn(
    *mut c_int,
    *const c_char,
    *const c_void,
    *const c_void,
    Strings,
    Strings,
) -> c_int;

/// Hooks `"name@VERSION"` of the `posix_spawn` family. Each goes on to the same version of the next definition.
macro_rules! spawn_hooks {
    ($($symbol:literal)|+) => {$(
        const _: () = {
            // Assembly can only be placed in a module.
            mod symbol {
                use super::*;

                unsafe extern "C-unwind" fn hook(
                    child: *mut c_int, program: *const c_char, actions: *const c_void, attributes: *const c_void,
                    arguments: Strings, environment: Strings,
                ) -> c_int {
                    static NEXT: Next = Next::new($symbol);
                    // SAFETY: the caller keeps the C function's contract, and the next definition has this type.
                    unsafe {
                        let Some(real) = std::mem::transmute::<*mut c_void, Option<Spawn>>(NEXT.address()) else {
                            return libc::ENOSYS;
                        };
                        let _spawning = before_spawn(actions);
                        with_preload(program, environment, |list| real(child, program, actions, attributes, arguments, list))
                    }
                }
                versioned!($symbol, hook);
            }
        };
    )+};
}

// The older version runs a file that is no program through the shell, and the newer one fails with ENOEXEC.
#[cfg(target_arch = "x86_64")]
spawn_hooks!(
    "posix_spawn@GLIBC_2.2.5"
        | "posix_spawnp@GLIBC_2.2.5"
        | "posix_spawn@@GLIBC_2.15"
        | "posix_spawnp@@GLIBC_2.15"
);
#[cfg(target_arch = "aarch64")]
spawn_hooks!("posix_spawn@@GLIBC_2.17" | "posix_spawnp@@GLIBC_2.17");

/// Makes a call of the `pidfd_spawn` family, which returns an error number.
unsafe fn spawn_with_pidfd(pidfd: *const c_int, actions: *const c_void, real: impl Fn() -> c_int) -> c_int {
    // SAFETY: the caller keeps the C function's contract, and a call that succeeds has stored the descriptor.
    unsafe {
        let _spawning = before_spawn(actions);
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
