//! Functions that read and write descriptors inside the C library or the kernel, where no hook sees it.

use std::ffi::{c_char, c_int, c_uint, c_void};

use libc::{FILE, aiocb, loff_t, size_t, ssize_t};
use rsock::hooks::{FallbackCause, fall_back};

unsafe fn expose_requests(requests: *const *mut aiocb, count: c_int) {
    for index in 0..if requests.is_null() { 0 } else { count.max(0) as usize } {
        // SAFETY: the caller passes this many requests, of which any may be null.
        if let Some(request) = unsafe { (*requests.add(index)).as_ref() } {
            fall_back(request.aio_fildes, FallbackCause::Aio);
        }
    }
}

unsafe fn expose_rpc_client(fd: *const c_int) {
    // SAFETY: the caller passes a pointer to its socket, or to -1 if the C library is to make one.
    fall_back(unsafe { *fd }, FallbackCause::SunRpc);
}

wrappers! {
    fn fdopen | _IO_fdopen(fd: c_int, mode: *const c_char) -> *mut FILE = |real| { fall_back(fd, FallbackCause::Stdio); real() };
    fn vdprintf(fd: c_int, format: *const c_char, arguments: *mut c_void) -> c_int = |real|
        { fall_back(fd, FallbackCause::Stdio); real() };
    fn __vdprintf_chk(fd: c_int, flag: c_int, format: *const c_char, arguments: *mut c_void) -> c_int = |real|
        { fall_back(fd, FallbackCause::Stdio); real() };
    fn backtrace_symbols_fd | __backtrace_symbols_fd(addresses: *const *mut c_void, count: c_int, fd: c_int) -> c_int = |real|
        { fall_back(fd, FallbackCause::Stdio); real() };

    fn splice(from: c_int, from_at: *mut loff_t, to: c_int, to_at: *mut loff_t, len: size_t, flags: c_uint) -> ssize_t =
        |real| { [from, to].into_iter().for_each(|fd| fall_back(fd, FallbackCause::Splice)); real() };

    fn aio_read | aio_read64(request: *mut aiocb) -> c_int = |real| { expose_requests(&request, 1); real() };
    fn aio_write | aio_write64(request: *mut aiocb) -> c_int = |real| { expose_requests(&request, 1); real() };
}

versioned_detours! {
    #[cfg(target_arch = "x86_64")]
    "lio_listio@GLIBC_2.2.5" | "lio_listio@GLIBC_2.4" | "lio_listio64@GLIBC_2.2.5" | "lio_listio64@GLIBC_2.4" =
        |[_, requests, count, _]| expose_requests(requests as _, count as c_int);
    #[cfg(target_arch = "aarch64")]
    "lio_listio@GLIBC_2.17" | "lio_listio64@GLIBC_2.17" =
        |[_, requests, count, _]| expose_requests(requests as _, count as c_int);
    "lio_listio@@GLIBC_2.34" | "lio_listio64@@GLIBC_2.34" =
        |[_, requests, count, _]| expose_requests(requests as _, count as c_int);

    // The C library keeps Sun RPC only for programs that were linked before libtirpc replaced it.
    #[cfg(target_arch = "x86_64")]
    "svcfd_create@GLIBC_2.2.5" | "svcunixfd_create@GLIBC_2.2.5" = |[fd, ..]| fall_back(fd as c_int, FallbackCause::SunRpc);
    #[cfg(target_arch = "x86_64")]
    "clnttcp_create@GLIBC_2.2.5" = |[.., fd]| expose_rpc_client(fd as _);
    #[cfg(target_arch = "aarch64")]
    "svcfd_create@GLIBC_2.17" | "svcunixfd_create@GLIBC_2.17" = |[fd, ..]| fall_back(fd as c_int, FallbackCause::SunRpc);
    #[cfg(target_arch = "aarch64")]
    "clnttcp_create@GLIBC_2.17" = |[.., fd]| expose_rpc_client(fd as _);
}

detours! {
    fn dprintf | __dprintf_chk = |[fd, ..]| fall_back(fd as c_int, FallbackCause::Stdio);
    fn _IO_file_attach = |[_, fd, ..]| fall_back(fd as c_int, FallbackCause::Stdio);
    fn eventfd_read | eventfd_write = |[fd, ..]| fall_back(fd as c_int, FallbackCause::EventFd);
}
