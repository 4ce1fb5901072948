//! The dynamic loader's interface: plug-ins that bind past the hooks, and symbols whose versions are hidden.

use std::ffi::c_int;

use rsock::hooks::{FallbackCause, fall_back_for_good};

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
    };
}

rsock::with_rsocket_names!(export_rsocket);
