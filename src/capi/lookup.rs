//! `dlsym` and `dlvsym`, for programs that load librdmacm by name and ask it for the rsocket API. They get ours, and
//! every other function of that library stays rdma-core's.

use std::ffi::{CStr, c_char, c_void};

use super::rsocket;
use crate::sys::real::Next;
use crate::sys::stock;
use crate::sys::symbols::{self, Object, c_string};

macro_rules! table {
    ($($name:ident)*) => {
        /// Our function of this name, if it belongs to the rsocket API.
        fn ours(name: &[u8]) -> Option<*mut c_void> {
            // `==` would call `memcmp`, which may belong to a sanitizer that is still starting up.
            let is = |known: &str| known.bytes().eq(name.iter().copied());
            $(if is(stringify!($name)) { return Some(rsocket::$name as *mut c_void); })*
            None
        }
    };
}

crate::with_rsocket_names!(table, repoll_create repoll_ctl repoll_wait);

/// Hooks the two functions in a shared library, under every version that programs may have been linked with.
#[doc(hidden)]
#[macro_export]
macro_rules! hook_lookups {
    () => {
        $crate::detour_entry!(look_up, $crate::hooks::lookup::choose_for_dlsym);
        $crate::detour_entry!(look_up_version, $crate::hooks::lookup::choose_for_dlvsym);
        $crate::hook_lookups!("GLIBC_2.34");
        #[cfg(target_arch = "x86_64")]
        $crate::hook_lookups!("GLIBC_2.2.5");
        #[cfg(target_arch = "aarch64")]
        $crate::hook_lookups!("GLIBC_2.17");
    };
    ($version:literal) => {
        $crate::define_symbol!(".globl", concat!("dlsym@", $version), look_up);
        $crate::define_symbol!(".globl", concat!("dlvsym@", $version), look_up_version);
    };
}

/// The hidden version in which `dlsym` should look for `name`, since by itself it passes over the preload's.
fn hidden_version(name: &[u8]) -> Option<&'static CStr> {
    if ["pidfd_spawn", "pidfd_spawnp"].iter().any(|known| known.bytes().eq(name.iter().copied())) {
        return symbols::in_libc(name).map(|_| c"GLIBC_2.39");
    }
    let is_namesake = |object: &Object| {
        object.defines(name) && !object.is_named(stock::SONAME) && !object.defines(b"rsock_resolve")
    };
    (ours(name).is_some() && !symbols::any_object(is_namesake)).then_some(c"RDMACM_1.0")
}

/// Returns what a lookup has `found`, unless that is stock's function and we have one in its place.
fn replace_stock(name: &[u8], found: *mut c_void) -> *mut c_void {
    let is_stock =
        |object: &Object| object.is_named(stock::SONAME) && object.address_of(name) == Some(found.addr());
    ours(name).filter(|_| symbols::any_object(is_stock)).unwrap_or(found)
}

unsafe extern "C-unwind" fn find(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the caller keeps the contract of `dlsym`, and the next definition has this type.
    unsafe {
        let bytes = c_string(name).to_bytes();
        let hidden = hidden_version(bytes).map(|version| find_version(handle, name, version.as_ptr()));
        hidden.filter(|found| !found.is_null()).unwrap_or_else(|| {
            replace_stock(
                bytes,
                crate::call_next!(dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void),
            )
        })
    }
}

unsafe extern "C-unwind" fn find_version(
    handle: *mut c_void,
    name: *const c_char,
    version: *const c_char,
) -> *mut c_void {
    // SAFETY: the caller keeps the contract of `dlvsym`, and the next definition has this type.
    unsafe {
        let found = crate::call_next!(dlvsym(handle: *mut c_void, name: *const c_char, version: *const c_char) -> *mut c_void);
        replace_stock(c_string(name).to_bytes(), found)
    }
}

/// Says who makes a `dlsym`. A lookup that is none of our business goes on with the program's own return address, by
/// which the C library chooses where to search.
///
/// # Safety
/// `name` must be a C string.
pub unsafe extern "C" fn choose_for_dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    static NEXT: Next = Next::new("dlsym");
    // SAFETY: the caller's contract.
    let name = unsafe { c_string(name) }.to_bytes();
    let is_ours = hidden_version(name).is_some() || (handle != libc::RTLD_DEFAULT && ours(name).is_some());
    if handle != libc::RTLD_NEXT && is_ours { find as *mut c_void } else { NEXT.address() }
}

/// The same for `dlvsym`.
///
/// # Safety
/// `name` must be a C string.
pub unsafe extern "C" fn choose_for_dlvsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    static NEXT: Next = Next::new("dlvsym");
    // SAFETY: the caller's contract.
    let is_ours = ours(unsafe { c_string(name) }.to_bytes()).is_some();
    if is_ours && ![libc::RTLD_DEFAULT, libc::RTLD_NEXT].contains(&handle) {
        find_version as *mut c_void
    } else {
        NEXT.address()
    }
}
