//! What `librsock.so` and the preload both need as guests in a C program, and the Rust library must not have.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::calls;
use crate::runtime::progress;
use crate::socket::lifecycle;
use crate::sys::{process, symbols};

/// Whether this code stays loaded until the process ends, so that the C library may keep pointers to it.
static IS_RESIDENT: AtomicBool = AtomicBool::new(false);

type ExitHandler = extern "C" fn(*mut c_void);

unsafe extern "C" {
    fn __cxa_atexit(handler: ExitHandler, argument: *mut c_void, owner: *mut c_void) -> c_int;
    fn __cxa_at_quick_exit(handler: ExitHandler, owner: *mut c_void) -> c_int;
    fn fcloseall() -> c_int;
}

/// Makes the crate that calls it one of rsock's shared libraries. That crate must be linked with the arguments in
/// preload/link.rs, which send its own calls of `clock_gettime` and `dlsym` to the functions of this module.
#[doc(hidden)]
#[macro_export]
macro_rules! shared_library {
    () => {
        #[global_allocator]
        static HEAP: $crate::hooks::Heap = $crate::hooks::Heap;

        #[used]
        #[unsafe(link_section = ".init_array")]
        static WATCH_EXIT: extern "C" fn() = $crate::hooks::shared_library::watch_exit;

        $crate::define_symbol!(".hidden", "__wrap_clock_gettime", $crate::hooks::shared_library::read_clock);
        $crate::define_symbol!(".hidden", "__wrap_dlsym", $crate::hooks::shared_library::find_symbol);
        $crate::hook_lookups!();
    };
}

/// Defines a symbol that jumps to a function. The assembler directive `$scope` says who may see the symbol.
#[doc(hidden)]
#[macro_export]
macro_rules! define_symbol {
    ($scope:literal, $symbol:expr, $function:path) => {
        ::std::arch::global_asm!(
            ".pushsection .text.rsock_symbols, \"ax\", %progbits",
            ".balign 4",
            concat!(".globl \"", $symbol, "\""),
            concat!($scope, " \"", $symbol, "\""),
            concat!(".type \"", $symbol, "\", %function"),
            concat!("\"", $symbol, "\":"),
            $crate::jump!(),
            ".popsection",
            sym $function,
        );
    };
}

/// The assembly template of a jump to the first operand.
#[doc(hidden)]
#[macro_export]
#[cfg(target_arch = "x86_64")]
macro_rules! jump {
    () => {
        "jmp {}"
    };
}

/// The assembly template of a jump to the first operand.
#[doc(hidden)]
#[macro_export]
#[cfg(target_arch = "aarch64")]
macro_rules! jump {
    () => {
        "b {}"
    };
}

/// The `clock_gettime` behind every `Instant`. It reads the kernel's clock, which libfaketime cannot stop.
pub extern "C" fn read_clock(
    clock: libc::clockid_t,
    time: &mut std::mem::MaybeUninit<libc::timespec>,
) -> c_int {
    use rustix::time::{ClockId, clock_gettime};
    let Ok(clock) = ClockId::try_from(clock) else { return calls::refuse(libc::EINVAL) };
    let now = clock_gettime(clock);
    time.write(libc::timespec { tv_sec: now.tv_sec, tv_nsec: now.tv_nsec });
    0
}

/// The `dlsym` of this library's own code. std and rustix ask it for optional functions of the C library, at their
/// first use and so inside a hook, where the loader must not be called.
///
/// # Safety
/// The arguments must be valid for `dlsym`.
pub unsafe extern "C-unwind" fn find_symbol(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the caller's contract.
    unsafe {
        if handle == libc::RTLD_DEFAULT {
            return with_exposed_provenance_mut(
                symbols::in_libc(CStr::from_ptr(name).to_bytes()).unwrap_or(0),
            );
        }
        crate::call_next!(dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void)
    }
}

/// The library's last work, whichever way the process ends.
pub fn finish_process() {
    calls::before_exit();
    // valgrind reports the C library's records of a thread that is still running as a leak.
    if lifecycle::is_in_use() && symbols::is_interposed(b"_vgnU_freeres") && !process::skipped_fork_handlers()
    {
        progress::stop_if_idle();
    }
}

/// Arranges for connections to be closed when the process ends by `exit` or `quick_exit`. The handlers of
/// `quick_exit` run in reverse order, so this must be called before the program registers any.
pub extern "C" fn watch_exit() {
    extern "C" fn after_quick_exit_handlers(_: *mut c_void) {
        finish_process();
    }
    if !IS_RESIDENT.swap(true, Relaxed) {
        // SAFETY: the handler is a safe function of a library that is never unloaded.
        unsafe { __cxa_at_quick_exit(after_quick_exit_handlers, null_mut()) };
    }
}

/// Called from this library's destructor, after which other libraries' destructors may still use sockets. All
/// destructors are run by one exit handler, so a handler that is registered now runs after the last of them.
/// Returns false if the caller must do the exit work itself.
pub(super) fn postpone_exit_work() -> bool {
    extern "C" fn after_destructors(_: *mut c_void) {
        if lifecycle::is_in_use() {
            // A stream from `fopencookie` may hold bytes for a socket. glibc's `fcloseall` closes nothing: it is
            // the very flush that `exit` would make after this handler.
            // SAFETY: it has no preconditions.
            unsafe { fcloseall() };
        }
        finish_process();
    }
    // SAFETY: the handler is a safe function of a library that is never unloaded.
    IS_RESIDENT.load(Relaxed) && unsafe { __cxa_atexit(after_destructors, null_mut(), null_mut()) } == 0
}
