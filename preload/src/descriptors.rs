//! Duplicating, configuring and closing descriptors.
//!
//! `fcntl` and `ioctl` are variadic in C. Linux passes such an argument like any other on x86-64 and
//! AArch64, so they are defined with a fixed third one.

use std::ffi::{c_char, c_int, c_uint, c_ulong, c_void};

use libc::FILE;
use rsock::hooks as ours;

hooks! {
    fn close(fd: c_int) -> c_int = ours::close(fd);
    fn close_range(first: c_uint, last: c_uint, flags: c_uint) -> c_int = ours::close_range(first, last, flags);
}

wrappers! {
    fn dup(fd: c_int) -> c_int = |real| ours::dup(fd, None, real).unwrap_or_else(real);
    fn dup2(fd: c_int, target: c_int) -> c_int = |real| ours::dup(fd, Some(target), real).unwrap_or_else(real);
    fn dup3(fd: c_int, target: c_int, flags: c_int) -> c_int = |real|
        if flags & !libc::O_CLOEXEC == 0 { ours::dup(fd, Some(target), real).unwrap_or_else(real) } else { real() };
    fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_int = |real|
        ours::fcntl(fd, command, real).unwrap_or_else(real);
    fn fcntl64(fd: c_int, command: c_int, argument: usize) -> c_int = |real|
        ours::fcntl(fd, command, real).unwrap_or_else(real);
    fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int = |real|
        ours::ioctl(fd, request, argument, real).unwrap_or_else(real);

    // The C library makes its ioctl past the hook.
    fn sockatmark(fd: c_int) -> c_int = |real| ours::sockatmark(fd).unwrap_or_else(real);

    // These close descriptors inside the C library, where no hook sees it.
    fn fclose(stream: *mut FILE) -> c_int = |real| { forget(stream); real() };
    fn freopen(path: *const c_char, mode: *const c_char, stream: *mut FILE) -> *mut FILE = |real|
        { forget(stream); real() };
    fn freopen64(path: *const c_char, mode: *const c_char, stream: *mut FILE) -> *mut FILE = |real|
        { forget(stream); real() };
}

unsafe fn forget(stream: *mut FILE) {
    if !stream.is_null() {
        // SAFETY: the caller passes an open stream. One without a descriptor sets errno, which is put back.
        unsafe {
            let errno = *libc::__errno_location();
            ours::close(libc::fileno(stream));
            *libc::__errno_location() = errno;
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn closefrom(first: c_int) {
    // SAFETY: the program asked for these descriptors to be closed, and the next definition has this type.
    unsafe {
        match ours::close_range(first.max(0) as c_uint, c_uint::MAX, 0) {
            Some(0) => {}
            // This kernel has no close_range.
            Some(_) => (first.max(0)..libc::getdtablesize()).for_each(|fd| _ = close(fd)),
            None => _ = rsock::call_next!(closefrom(first: c_int) -> c_int),
        }
    }
}
