//! Turns C arguments into Rust values, and outcomes into a C result and errno.

use std::ffi::{c_int, c_void};
use std::time::Duration;

use libc::timespec;

use crate::fd::table;
use crate::runtime::{Outcome, Stop};
use crate::socket::anchored::fall_back;
use crate::sys::{self, Errno};

/// Returns the C result of an operation and sets errno if it failed. `None` means that the C library gets the call.
#[inline]
pub fn finish<T: From<i8>>(outcome: Outcome<T>) -> Option<T> {
    match outcome {
        Ok(value) => Some(value),
        Err(Stop::Pass) => None,
        Err(Stop::Fail(errno)) => Some(refuse(errno.raw_os_error())),
    }
}

/// Runs `call` if `fd` is one of our descriptors, and converts its outcome as [`finish`] does.
#[inline(always)]
pub fn on<T: From<i8>>(fd: c_int, call: impl FnOnce() -> Outcome<T>) -> Option<T> {
    if !table::is_tracked(fd) {
        return None;
    }
    let result = finish(call());
    if result.is_none() {
        fall_back::if_in_vfork_child(fd);
    }
    result
}

/// Sets errno and returns -1.
pub fn refuse<T: From<i8>>(errno: c_int) -> T {
    sys::set_errno(errno);
    (-1).into()
}

/// Turns the C library's -1 and errno into a result.
pub fn checked(result: c_int) -> sys::Result<c_int> {
    if result < 0 { Err(sys::to_errno(sys::errno())) } else { Ok(result) }
}

/// Borrows the caller's array. A null pointer leaves the call to the kernel, which knows which error comes first.
#[inline]
pub unsafe fn slice<'a, T>(start: *const T, len: usize) -> Outcome<&'a [T]> {
    match len {
        0 => Ok(&[]),
        _ if start.is_null() || len > isize::MAX as usize / size_of::<T>() => Err(Stop::Pass),
        // SAFETY: the caller's contract covers this many elements.
        _ => Ok(unsafe { std::slice::from_raw_parts(start, len) }),
    }
}

/// Borrows the caller's array for writing, with the rules of [`slice`].
#[inline]
pub unsafe fn slice_mut<'a, T>(start: *mut T, len: usize) -> Outcome<&'a mut [T]> {
    match len {
        0 => Ok(&mut []),
        _ if start.is_null() || len > isize::MAX as usize / size_of::<T>() => Err(Stop::Pass),
        // SAFETY: the caller's contract covers this many elements.
        _ => Ok(unsafe { std::slice::from_raw_parts_mut(start, len) }),
    }
}

/// Borrows a buffer whose length is passed by pointer, as it is for `getsockname` and `getsockopt`.
pub unsafe fn sized_buffer<'a>(
    start: *mut c_void,
    len: *mut libc::socklen_t,
) -> Outcome<(&'a mut [u8], &'a mut libc::socklen_t)> {
    // SAFETY: the caller's contract covers the length, and that many bytes.
    unsafe {
        let len = len.as_mut().ok_or(Errno::FAULT)?;
        let size = usize::try_from(*len as c_int).map_err(|_| Errno::INVAL)?;
        Ok((slice_mut(start.cast(), size).map_err(|_| Errno::FAULT)?, len))
    }
}

/// Converts a time-out in milliseconds. A negative one means no limit.
pub fn from_millis(millis: c_int) -> Option<Duration> {
    u64::try_from(millis).ok().map(Duration::from_millis)
}

/// Converts a time-out for which null means no limit. An invalid one is left for the kernel to refuse.
pub unsafe fn to_duration(time: *const timespec) -> Outcome<Option<Duration>> {
    // SAFETY: the caller's contract.
    let Some(time) = (unsafe { time.as_ref() }) else { return Ok(None) };
    match (u64::try_from(time.tv_sec), u32::try_from(time.tv_nsec)) {
        (Ok(seconds), Ok(nanos @ ..1_000_000_000)) => Ok(Some(Duration::new(seconds, nanos))),
        _ => Err(Stop::Pass),
    }
}

/// Converts a time-out for which null means no limit. Returns `None` if the value is invalid.
pub unsafe fn from_timespec(time: *const timespec) -> Option<Option<Duration>> {
    // SAFETY: the caller's contract.
    unsafe { to_duration(time) }.ok()
}
