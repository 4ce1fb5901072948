//! Functions that read and write descriptors inside the C library or the kernel, where no hook sees it.

use std::ffi::{c_char, c_int, c_uint, c_void};

use libc::{FILE, aiocb, loff_t, size_t, ssize_t};
use rsock::hooks::{Exposure, expose};

unsafe fn expose_requests(requests: *const *mut aiocb, count: c_int) {
    for index in 0..if requests.is_null() { 0 } else { count.max(0) as usize } {
        // SAFETY: the caller passes this many requests, of which any may be null.
        if let Some(request) = unsafe { (*requests.add(index)).as_ref() } {
            expose(request.aio_fildes, Exposure::AsyncIo);
        }
    }
}

wrappers! {
    fn fdopen(fd: c_int, mode: *const c_char) -> *mut FILE = |real| { expose(fd, Exposure::Stdio); real() };
    fn vdprintf(fd: c_int, format: *const c_char, arguments: *mut c_void) -> c_int = |real|
        { expose(fd, Exposure::Stdio); real() };
    fn __vdprintf_chk(fd: c_int, flag: c_int, format: *const c_char, arguments: *mut c_void) -> c_int = |real|
        { expose(fd, Exposure::Stdio); real() };
    fn backtrace_symbols_fd(addresses: *const *mut c_void, count: c_int, fd: c_int) -> c_int = |real|
        { expose(fd, Exposure::Stdio); real() };

    fn splice(from: c_int, from_at: *mut loff_t, to: c_int, to_at: *mut loff_t, len: size_t, flags: c_uint) -> ssize_t =
        |real| { [from, to].into_iter().for_each(|fd| expose(fd, Exposure::Splice)); real() };

    fn aio_read(request: *mut aiocb) -> c_int = |real| { expose_requests(&request, 1); real() };
    fn aio_write(request: *mut aiocb) -> c_int = |real| { expose_requests(&request, 1); real() };
    fn lio_listio(mode: c_int, requests: *const *mut aiocb, count: c_int, event: *mut c_void) -> c_int = |real|
        { expose_requests(requests, count); real() };
}

aliases! {
    fn aio_read64 = aio_read(request: *mut aiocb) -> c_int;
    fn aio_write64 = aio_write(request: *mut aiocb) -> c_int;
    fn lio_listio64 = lio_listio(mode: c_int, requests: *const *mut aiocb, count: c_int, event: *mut c_void) -> c_int;
}

detours! {
    fn dprintf = |[fd, ..]| expose(fd as c_int, Exposure::Stdio);
    fn __dprintf_chk = |[fd, ..]| expose(fd as c_int, Exposure::Stdio);
}
