//! The dynamic loader's interface: plug-ins that bind past the hooks, and symbols whose versions are hidden.

use std::ffi::{CStr, c_char, c_int, c_void};

use rsock::hooks::{FallbackCause, Next, fall_back_for_good, symbols};

/// A deeply bound plug-in, like one in another namespace, calls the C library without passing our hooks. It could be
/// handed any socket at any time, so all of them return to TCP before its constructors run.
fn before_loading(namespace: libc::Lmid_t, flags: c_int) {
    let binds_past_hooks = flags & libc::RTLD_DEEPBIND != 0 || namespace != libc::LM_ID_BASE;
    if binds_past_hooks && flags & libc::RTLD_NOLOAD == 0 {
        fall_back_for_good(FallbackCause::DeepBinding);
    }
}

detours! {
    fn dlopen = |[_, flags, ..]| before_loading(libc::LM_ID_BASE, flags as c_int);
    fn dlmopen = |[namespace, _, flags, _]| before_loading(namespace as _, flags as c_int);
}

/// A program may have an `rread` of its own, so ours has a hidden version that only a program linked with librdmacm
/// asks for. A program linked with librsock.so calls that library, which forwards to this one.
macro_rules! export_rsocket {
    ($($name:ident)*) => {
        $(versioned!(concat!(stringify!($name), "@RDMACM_1.0"), rsock::hooks::rsocket::$name);)*

        const RSOCKET_NAMES: &[&str] = &[$(stringify!($name)),*];
    };
}

rsock::with_rsocket_names!(export_rsocket);

/// Measures a C string without `strlen`, which a sanitizer replaces, and which fails while that is looking up symbols.
unsafe fn bytes_of<'a>(name: *const c_char) -> &'a [u8] {
    // SAFETY: the caller passes a C string. The reads are volatile so that the compiler does not call `strlen`.
    unsafe {
        std::slice::from_raw_parts(
            name.cast(),
            (0..).take_while(|at| name.add(*at).read_volatile() != 0).count(),
        )
    }
}

/// The hidden version in which `dlsym` should look for `name`, since by itself it passes over hidden versions.
fn hidden_version(name: &[u8]) -> Option<&'static CStr> {
    let is_among = |names: &[&str]| names.iter().any(|known| known.bytes().eq(name.iter().copied()));
    if is_among(&["pidfd_spawn", "pidfd_spawnp"]) {
        return symbols::in_libc(name).map(|_| c"GLIBC_2.39");
    }
    let is_namesake = |object: &symbols::Object| {
        object.defines(name) && !object.is_named("librdmacm.so.1") && !object.defines(b"rsock_resolve")
    };
    (is_among(RSOCKET_NAMES) && !symbols::any_object(is_namesake)).then_some(c"RDMACM_1.0")
}

unsafe extern "C-unwind" fn find_hidden(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the caller keeps the contract of `dlsym`, and the next definition has this type.
    unsafe {
        let version = hidden_version(bytes_of(name));
        let found = version.map(|version| libc::dlvsym(handle, name, version.as_ptr()));
        found.filter(|found| !found.is_null()).unwrap_or_else(
            || rsock::call_next!(dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void),
        )
    }
}

/// Every other lookup goes on with the program's own return address, by which `dlsym` chooses where to search.
unsafe extern "C" fn choose_lookup(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    static NEXT: Next = Next::new("dlsym");
    // SAFETY: the caller passes a C string.
    if handle != libc::RTLD_NEXT && hidden_version(unsafe { bytes_of(name) }).is_some() {
        return find_hidden as *mut c_void;
    }
    NEXT.address()
}

detour_entry!(look_up, choose_lookup);
// The plain name is taken by the linker's `--wrap`.
versioned!("dlsym@GLIBC_2.34", look_up);
#[cfg(target_arch = "x86_64")]
versioned!("dlsym@GLIBC_2.2.5", look_up);
#[cfg(target_arch = "aarch64")]
versioned!("dlsym@GLIBC_2.17", look_up);
