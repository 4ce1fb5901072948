//! `librsock_preload.so`: replaces the C library's socket functions. It also exports rsock's C API.
//!
//! A hook only translates. It offers the call to `rsock::hooks`, and gives the C library whatever that
//! declines. Hooks are "C-unwind" so that `pthread_cancel` can pass through them.

#![allow(unsafe_code)]

/// `fn name(arguments) -> result = offer;` where `offer` is `None` to pass the call on.
macro_rules! hooks {
    ($(fn $($name:ident)|+ ($($parameters:tt)*) -> $result:ty = $offer:expr;)*) => {
        wrappers! { $(fn $($name)|+ ($($parameters)*) -> $result = |real| $offer.unwrap_or_else(real);)* }
    };
}

/// `fn name(arguments) -> result = |real| body;` where `real()` calls the C library's function.
///
/// `name | second_name` hooks both. Each goes on to the next definition of its own name, because an interposer of
/// `close` may reach the C library through `__close`, and would otherwise be called again without end.
macro_rules! wrappers {
    (@one $name:ident [($($arg:ident: $type:ty),*) -> $result:ty = |$real:ident| $body:expr]) => {
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C-unwind" fn $name($($arg: $type),*) -> $result {
            // SAFETY: the caller keeps the C function's contract, and the next definition has this type.
            unsafe {
                let $real = move || rsock::call_next!($name($($arg: $type),*) -> $result);
                $body
            }
        }
    };
    (@all [$($name:ident)+] $definition:tt) => { $(wrappers!(@one $name $definition);)+ };
    ($(fn $($name:ident)|+ ($($parameters:tt)*) -> $result:ty = |$real:ident| $body:expr;)*) => {
        $(wrappers!(@all [$($name)+] [($($parameters)*) -> $result = |$real| $body]);)*
    };
}

/// As [`wrappers`], for functions that are cancellation points. See `cancel`.
macro_rules! cancellation_points {
    (@one $name:ident [($($arg:ident: $type:ty),*) -> $result:ty = |$real:ident| $body:expr]) => {
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C-unwind" fn $name($($arg: $type),*) -> $result {
            #[inline(never)]
            unsafe extern "C-unwind" fn hook($($arg: $type),*) -> $result {
                // SAFETY: the caller keeps the C function's contract, and the next definition has this type.
                unsafe {
                    let $real = move || rsock::call_next!($name($($arg: $type),*) -> $result);
                    $body
                }
            }
            #[cold]
            #[inline(never)]
            unsafe extern "C-unwind" fn deferred_hook($($arg: $type),*) -> $result {
                let kind = $crate::cancel::defer();
                // SAFETY: the caller keeps the C function's contract.
                let result = unsafe { hook($($arg),*) };
                $crate::cancel::restore(kind);
                result
            }
            // SAFETY: the caller keeps the C function's contract.
            unsafe { if $crate::cancel::may_be_asynchronous() { deferred_hook($($arg),*) } else { hook($($arg),*) } }
        }
    };
    (@all [$($name:ident)+] $definition:tt) => { $(cancellation_points!(@one $name $definition);)+ };
    ($(fn $($name:ident)|+ ($($parameters:tt)*) -> $result:ty = |$real:ident| $body:expr;)*) => {
        $(cancellation_points!(@all [$($name)+] [($($parameters)*) -> $result = |$real| $body]);)*
    };
}

/// Exports a function as `name@VERSION`, which only a reference to that version can reach, or as `name@@VERSION`,
/// which is also the default. The version must be in versions.map.
macro_rules! versioned {
    ($symbol:expr, $function:path) => {
        rsock::define_symbol!(".globl", $symbol, $function);
    };
}

/// The version that the C library's oldest functions have on this architecture.
#[cfg(target_arch = "x86_64")]
macro_rules! oldest_version {
    () => {
        "GLIBC_2.2.5"
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! oldest_version {
    () => {
        "GLIBC_2.17"
    };
}

/// As [`wrappers`], after a version. The hooks are reached only by programs that were linked with that version of the
/// C library's function, and not by one that probes for the name or has its own function of that name.
macro_rules! hidden_wrappers {
    ($version:expr; $(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty = |$real:ident| $body:expr;)*) => {$(
        unsafe extern "C-unwind" fn $name($($arg: $type),*) -> $result {
            // SAFETY: the caller keeps the C function's contract, and the next definition has this type.
            unsafe {
                let $real = || rsock::call_next!($name($($arg: $type),*) -> $result);
                $body
            }
        }
        versioned!(concat!(stringify!($name), "@", $version), $name);
    )*};
}

#[macro_use]
mod detour;

mod cancel;
mod data;
mod descriptors;
mod exec;
mod kernel_only;
mod loading;
mod opening;
mod process;
mod readiness;
mod sanitizers;
mod sockets;
mod spawn;
mod syscall;
#[cfg(target_arch = "x86_64")]
mod tls;

rsock::shared_library!();

/// Tells librsock.so, if it is loaded too, where the process's one engine is.
#[unsafe(no_mangle)]
extern "C" fn rsock_preload_marker() {}

/// Reads the settings before the program can change its environment.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

extern "C" fn on_load() {
    #[cfg(target_arch = "x86_64")]
    tls::on_load();
    rsock::hooks::start();
    rsock::hooks::rely_on_cancel_hook();
    sanitizers::on_load();
}
