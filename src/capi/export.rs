//! Exports a function, which gives way to the preload's if both libraries are loaded.

use std::ffi::{CStr, c_void};

pub const UNKNOWN: usize = usize::MAX;

/// The preload's definition of `name`, if the preload is loaded and is not this very library.
///
/// With both libraries in a process, it must be the preload's engine that gets every call.
pub fn in_preload(name: &str) -> usize {
    let library_of = |address: *const c_void| {
        // SAFETY: all-zero is a valid `Dl_info`, and dladdr only looks the address up.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            (libc::dladdr(address, &mut info) != 0).then_some(info)
        }
    };
    let errno = crate::sys::errno();
    // SAFETY: the names are C strings, and RTLD_NOLOAD loads nothing.
    let found = unsafe {
        let marker = libc::dlsym(libc::RTLD_DEFAULT, c"rsock_preload_marker".as_ptr());
        let own = library_of(in_preload as *const c_void).map(|info| info.dli_fbase);
        library_of(marker).filter(|preload| Some(preload.dli_fbase) != own).and_then(|preload| {
            let handle = libc::dlopen(preload.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            let name = CStr::from_bytes_with_nul(name.as_bytes()).ok().filter(|_| !handle.is_null())?;
            Some(libc::dlsym(handle, name.as_ptr()).expose_provenance())
        })
    };
    crate::sys::set_errno(errno);
    found.unwrap_or(0)
}

/// `fn name(arguments) -> result = ours, else the C library's;`
macro_rules! api {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty = $ours:expr, else $otherwise:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($arg: $type),*) -> $result {
            use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
            use $crate::capi::export::{UNKNOWN, in_preload};
            // Not a `OnceLock`, which a fork could catch half way.
            static PRELOAD: AtomicUsize = AtomicUsize::new(UNKNOWN);
            if PRELOAD.load(Relaxed) == UNKNOWN {
                PRELOAD.store(in_preload(concat!(stringify!($name), "\0")), Relaxed);
            }
            let forward = PRELOAD.load(Relaxed);
            // SAFETY: the caller keeps the C function's contract, and the preload's has the same type.
            unsafe {
                match std::mem::transmute::<usize, Option<unsafe extern "C-unwind" fn($($type),*) -> $result>>(forward) {
                    Some(function) => function($($arg),*),
                    None => match $ours {
                        Some(result) => result,
                        None => $otherwise,
                    },
                }
            }
        }
    )*};
}
