//! `librsock_preload.so`: replaces the C library's socket functions. It also exports rsock's C API.
//!
//! A hook only translates. It offers the call to `rsock::hooks`, and gives the C library whatever that
//! declines. Hooks are "C-unwind" so that `pthread_cancel` can pass through them.

#![allow(unsafe_code)]

/// `fn name(arguments) -> result = offer;` where `offer` is `None` to pass the call on.
macro_rules! hooks {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty = $offer:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C-unwind" fn $name($($arg: $type),*) -> $result {
            // SAFETY: the caller keeps the C function's contract, and the next definition has this type.
            unsafe {
                match $offer {
                    Some(result) => result,
                    None => rsock::call_next!($name($($arg: $type),*) -> $result),
                }
            }
        }
    )*};
}

/// `fn name(arguments) -> result = |real| body;` where `real()` calls the C library's function.
macro_rules! wrappers {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty = |$real:ident| $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C-unwind" fn $name($($arg: $type),*) -> $result {
            // SAFETY: the caller keeps the C function's contract, and the next definition has this type.
            unsafe {
                let $real = || rsock::call_next!($name($($arg: $type),*) -> $result);
                $body
            }
        }
    )*};
}

/// `fn alias = name(arguments) -> result;` for a second name of the same function.
macro_rules! aliases {
    ($(fn $alias:ident = $name:ident($($arg:ident: $type:ty),*) -> $result:ty;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $alias($($arg: $type),*) -> $result {
            // SAFETY: both have one contract.
            unsafe { $name($($arg),*) }
        }
    )*};
}

#[macro_use]
mod detour;

mod data;
mod descriptors;
mod exposure;
mod process;
mod readiness;
mod sockets;
mod syscall;

#[global_allocator]
static HEAP: rsock::hooks::Heap = rsock::hooks::Heap;

/// Tells librsock.so, if it is loaded too, where the process's one engine is.
#[unsafe(no_mangle)]
extern "C" fn rsock_preload_marker() {}

/// Reads the settings before the program can change its environment.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

extern "C" fn on_load() {
    rsock::hooks::is_active();
    rsock::hooks::expect_word_of_cancel();
}
