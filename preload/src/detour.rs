//! Hooks for functions that Rust cannot define or wrap: those that are variadic, `vfork`, which returns twice, and
//! `dlopen`, whose search depends on who calls it.

/// Defines `choose` for [`rsock::detour_entry`], so that it does the work and goes on to the next definition of `symbol`.
macro_rules! work_then_next {
    ($symbol:expr, [|$arguments:pat_param| $work:expr]) => {
        #[allow(unused_unsafe)]
        unsafe extern "C" fn choose(a: usize, b: usize, c: usize, d: usize) -> *mut std::ffi::c_void {
            static NEXT: rsock::hooks::Next = rsock::hooks::Next::new($symbol);
            let $arguments = [a, b, c, d];
            // SAFETY: the caller keeps the contract of the C function whose arguments these are.
            unsafe { $work };
            NEXT.address()
        }
    };
}

/// `fn name = |[first four arguments]| work;` does the work and goes on to the C library's function.
macro_rules! detours {
    (@all [$($name:ident)+] $work:tt) => {$(
        const _: () = {
            work_then_next!(stringify!($name), $work);
            rsock::detour_entry!(#[unsafe(no_mangle)] $name, choose);
        };
    )+};
    ($(fn $($name:ident)|+ = |$arguments:pat_param| $work:expr;)*) => {
        $(detours!(@all [$($name)+] [|$arguments| $work]);)*
    };
}

/// As [`detours`], for `"name@VERSION"`. Each goes on to the same version of the next definition.
macro_rules! versioned_detours {
    (@all [$($symbol:literal)+] $work:tt) => {$(
        const _: () = {
            // Assembly can only be placed in a module.
            mod symbol {
                use super::*;
                work_then_next!($symbol, $work);
                rsock::detour_entry!(entry, choose);
                versioned!($symbol, entry);
            }
        };
    )+};
    ($($(#[$condition:meta])? $($symbol:literal)|+ = |$arguments:pat_param| $work:expr;)*) => {
        $($(#[$condition])? versioned_detours!(@all [$($symbol)+] [|$arguments| $work]);)*
    };
}
