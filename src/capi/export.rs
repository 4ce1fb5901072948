//! Defines a function of the C API, which gives way to the preload's if both libraries are loaded.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::sys::symbols;

/// Only the preload exports this.
const MARKER: &[u8] = b"rsock_preload_marker";
pub const UNKNOWN: usize = usize::MAX;

/// The address of the preload's `symbol`, or 0 if the preload is absent or is this very library.
///
/// With both libraries in a process, it must be the preload's engine that gets every call.
pub fn in_preload(symbol: &str) -> usize {
    symbols::in_other_interposer(MARKER, symbol.as_bytes()).unwrap_or(0)
}

/// Whether the preload is in this process. If so, it is the library that runs the functions of the C API.
#[inline]
pub fn has_preload() -> bool {
    static IS_THERE: AtomicUsize = AtomicUsize::new(UNKNOWN);
    if IS_THERE.load(Relaxed) == UNKNOWN {
        IS_THERE.store(symbols::is_interposed(MARKER).into(), Relaxed);
    }
    IS_THERE.load(Relaxed) == 1
}

/// `fn name(arguments) -> result = ours, else the C library's;` where `ours` is `None` to pass the call on. Without the
/// `else`, `ours` is the result itself.
///
/// The functions are exported under their names, unless the list starts with `unexported:`.
macro_rules! api {
    (unexported: $($functions:tt)*) => { api!(#[inline(never)] pub, $($functions)*); };
    (fn $($functions:tt)*) => { api!(#[unsafe(no_mangle)] pub(in crate::capi), fn $($functions)*); };
    (
        #[$attribute:meta] $visibility:vis,
        $(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty = $ours:expr $(, else $otherwise:expr)?;)*
    ) => {$(
        #[$attribute]
        $visibility unsafe extern "C-unwind" fn $name($($arg: $type),*) -> $result {
            use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
            use $crate::capi::export::{UNKNOWN, in_preload};
            // Not a `OnceLock`, which a fork could catch half way.
            static PRELOAD: AtomicUsize = AtomicUsize::new(UNKNOWN);
            if PRELOAD.load(Relaxed) == UNKNOWN {
                // A function that the preload exports without a version matches this one too.
                PRELOAD.store(in_preload(concat!(stringify!($name), "@RDMACM_1.0")), Relaxed);
            }
            let forward = PRELOAD.load(Relaxed);
            // SAFETY: the caller keeps the C function's contract, and the preload's has the same type.
            unsafe {
                match std::mem::transmute::<usize, Option<unsafe extern "C-unwind" fn($($type),*) -> $result>>(forward) {
                    Some(function) => function($($arg),*),
                    None => $ours $(.unwrap_or_else(|| $otherwise))?,
                }
            }
        }
    )*};
}
