//! The C library's own versions of functions that the preload replaces.

use std::ffi::c_void;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::{pollfd, sigset_t};

use super::{Result, check, symbols};

/// A symbol from the next library in the search order, found on first use.
///
/// It takes no lock and needs no constructor: other libraries' constructors run before ours.
pub struct Next {
    symbol: &'static str,
    address: AtomicUsize,
}

impl Next {
    /// `symbol` is a name, which may be followed by `@` and a version.
    pub const fn new(symbol: &'static str) -> Self {
        Self { symbol, address: AtomicUsize::new(0) }
    }

    /// Null if no later library has the symbol.
    #[inline]
    pub fn address(&self) -> *mut c_void {
        let known = self.address.load(Relaxed);
        std::ptr::with_exposed_provenance_mut(if known == 0 { self.resolve() } else { known })
    }

    #[cold]
    fn resolve(&self) -> usize {
        let address = symbols::next(self.symbol.as_bytes()).unwrap_or(0);
        self.address.store(address, Relaxed);
        address
    }
}

/// Calls the C library's function of this name and type, or fails with ENOSYS where there is none.
/// The caller supplies the `unsafe` block.
#[doc(hidden)]
#[macro_export]
macro_rules! call_next {
    ($name:ident($($arg:ident: $type:ty),*) -> $result:ty) => {{
        static NEXT: $crate::hooks::Next = $crate::hooks::Next::new(stringify!($name));
        type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
        match ::std::mem::transmute::<*mut ::std::ffi::c_void, Option<Function>>(NEXT.address()) {
            Some(function) => function($($arg),*),
            None => $crate::hooks::missing() as $result,
        }
    }};
}

/// What a hook returns in place of a function that this C library lacks.
#[cold]
pub fn missing() -> isize {
    super::set_errno(libc::ENOSYS);
    -1
}

unsafe extern "C-unwind" {
    #[link_name = "ppoll"]
    fn first_ppoll(
        fds: *mut pollfd,
        count: libc::nfds_t,
        time: *const libc::timespec,
        mask: *const sigset_t,
    ) -> i32;
}

/// Calls the C library's `ppoll`. A program's thread sleeps nowhere else. This is a cancellation point, so it may
/// unwind.
pub fn ppoll(fds: &mut [pollfd], timeout: Option<Duration>, mask: Option<&sigset_t>) -> Result<usize> {
    type Function =
        unsafe extern "C-unwind" fn(*mut pollfd, libc::nfds_t, *const libc::timespec, *const sigset_t) -> i32;
    static NEXT: Next = Next::new("ppoll");
    let time = timeout.map(|time| libc::timespec {
        tv_sec: time.as_secs().min(i32::MAX as u64) as libc::time_t,
        tv_nsec: time.subsec_nanos().into(),
    });
    let time = time.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
    let mask = mask.map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: the symbol has this type, and each pointer is null or borrowed for the call. The symbol
    // is missing only in a static program, where nothing is hooked.
    let ready = unsafe {
        let function = std::mem::transmute::<*mut c_void, Option<Function>>(NEXT.address());
        function.unwrap_or(first_ppoll)(fds.as_mut_ptr(), fds.len() as libc::nfds_t, time, mask)
    };
    check(ready).map(|ready| ready as usize)
}
