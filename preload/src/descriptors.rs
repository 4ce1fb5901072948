//! Duplicating, configuring and closing descriptors.
//!
//! `fcntl` and `ioctl` are variadic in C. Linux passes such an argument like any other on x86-64 and
//! AArch64, so they are defined with a fixed third one.

use std::ffi::{c_char, c_int, c_uint, c_ulong, c_void};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;

use libc::FILE;
use rsock::hooks as ours;
use rustix::fs::{Mode, OFlags, RawDir};

use crate::opening::{ioctl_opens, opening};

hooks! {
    fn close_range(first: c_uint, last: c_uint, flags: c_uint) -> c_int = ours::close_range(first, last, flags);
}

wrappers! {
    fn close | __close(fd: c_int) -> c_int = |real| ours::closing(fd, real);
    fn dup(fd: c_int) -> c_int = |real| ours::dup(fd, None, real).unwrap_or_else(real);
    fn dup2 | __dup2(fd: c_int, target: c_int) -> c_int = |real|
        ours::note_redirect(ours::dup(fd, Some(target), real).unwrap_or_else(real));
    fn dup3(fd: c_int, target: c_int, flags: c_int) -> c_int = |real|
        if flags & !libc::O_CLOEXEC == 0 {
            ours::note_redirect(ours::dup(fd, Some(target), real).unwrap_or_else(real))
        } else {
            real()
        };
    fn fcntl | fcntl64 | __fcntl(fd: c_int, command: c_int, argument: usize) -> c_int = |real|
        ours::fcntl(fd, command, real).unwrap_or_else(real);
    fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int = |real|
        if ioctl_opens(request) { opening(real) } else { ours::ioctl(fd, request, argument, real).unwrap_or_else(real) };

    // The C library makes its ioctl past the hook.
    fn sockatmark(fd: c_int) -> c_int = |real| ours::sockatmark(fd).unwrap_or_else(real);

    // These close descriptors inside the C library, where no hook sees it.
    fn fclose | _IO_fclose(stream: *mut FILE) -> c_int = |real| { forget(stream); real() };
    fn freopen | freopen64(path: *const c_char, mode: *const c_char, stream: *mut FILE) -> *mut FILE = |real|
        { forget(stream); reopened(real()) };
}

unsafe fn reopened(stream: *mut FILE) -> *mut FILE {
    if !stream.is_null() {
        // SAFETY: `freopen` has just opened a file for this stream.
        ours::note_redirect(unsafe { libc::fileno(stream) });
    }
    stream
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
            Some(_) => close_listed(first.max(0)),
            None => _ = rsock::call_next!(closefrom(first: c_int) -> c_int),
        }
    }
}

/// `closefrom` where the kernel lacks or refuses `close_range`. The limit on descriptors is no guide to what is
/// open: it may be a billion, or may have been lowered below a descriptor that is still open.
///
/// # Safety
/// The descriptors from `first` upwards must be the caller's to close.
unsafe fn close_listed(first: c_int) {
    // SAFETY: the caller's contract. The hook leaves the library's own descriptors open.
    let close_one = |fd| _ = unsafe { close(fd) };
    let mut unlisted = first
        ..rustix::process::getrlimit(rustix::process::Resource::Nofile)
            .maximum
            .map_or(c_int::MAX, |limit| limit.try_into().unwrap_or(c_int::MAX));
    let folder = loop {
        match rustix::fs::open(c"/proc/self/fd", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()) {
            Ok(folder) => break folder,
            // Closing makes room for the listing. Without /proc, this loop ends up trying every number.
            Err(_) if unlisted.is_empty() => return,
            Err(_) => unlisted.by_ref().take(1024).for_each(close_one),
        }
    };
    let mut buffer = [MaybeUninit::uninit(); 1024];
    let mut entries = RawDir::new(&folder, &mut buffer);
    while let Some(Ok(entry)) = entries.next() {
        let fd = entry.file_name().to_str().ok().and_then(|name| name.parse::<c_int>().ok());
        fd.filter(|fd| *fd >= first && *fd != folder.as_raw_fd()).into_iter().for_each(close_one);
    }
}
