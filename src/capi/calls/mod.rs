//! One function for each C call, with that call's arguments. It returns the call's result with errno set
//! on failure, or `None` when the C library should have the call.
//!
//! Every function has the safety contract of its C namesake. A null pointer is left to the kernel, or
//! gives EFAULT; any other bad pointer cannot be told from a good one.

#![allow(clippy::missing_safety_doc, missing_docs)]

mod connection;
mod data;
mod descriptors;
mod kernel_calls;
mod kernel_only;
mod placement;
mod process;
mod readiness;

use std::ffi::{c_int, c_void};

pub use crate::sys::stderr::note_redirect;
pub use connection::*;
pub use data::*;
pub use descriptors::*;
pub use kernel_calls::*;
pub use kernel_only::*;
pub use placement::*;
pub use process::*;
pub use readiness::*;

use crate::runtime::{Outcome, Stop};
use crate::socket::table;
pub use crate::socket::table::is_tracked;
use crate::sys::{self, Errno};

/// The one place where errno is set.
#[inline]
fn finish<T: From<i8>>(outcome: Outcome<T>) -> Option<T> {
    match outcome {
        Ok(value) => Some(value),
        Err(Stop::Pass) => None,
        Err(Stop::Fail(errno)) => {
            sys::set_errno(errno.raw_os_error());
            Some((-1).into())
        }
    }
}

/// Runs `call` only for a descriptor of ours.
#[inline]
fn on<T: From<i8>>(fd: c_int, call: impl FnOnce() -> Outcome<T>) -> Option<T> {
    let result = finish(table::is_tracked(fd).then(call)?);
    if result.is_none() {
        crate::socket::anchored::fall_back::if_in_vfork_child(fd);
    }
    result
}

/// Fails with `errno`.
pub fn refuse<T: From<i8>>(errno: c_int) -> T {
    sys::set_errno(errno);
    (-1).into()
}

/// Turns the C library's -1 and errno into a result.
fn checked(result: c_int) -> sys::Result<c_int> {
    if result < 0 { Err(sys::to_errno(sys::errno())) } else { Ok(result) }
}

/// The caller's array. With a null pointer the call is the kernel's, which knows which error comes first.
#[inline]
pub(super) unsafe fn slice<'a, T>(start: *const T, len: usize) -> Outcome<&'a [T]> {
    match len {
        0 => Ok(&[]),
        _ if start.is_null() || len > isize::MAX as usize / size_of::<T>() => Err(Stop::Pass),
        // SAFETY: the caller's contract covers this many elements.
        _ => Ok(unsafe { std::slice::from_raw_parts(start, len) }),
    }
}

#[inline]
pub(super) unsafe fn slice_mut<'a, T>(start: *mut T, len: usize) -> Outcome<&'a mut [T]> {
    match len {
        0 => Ok(&mut []),
        _ if start.is_null() || len > isize::MAX as usize / size_of::<T>() => Err(Stop::Pass),
        // SAFETY: the caller's contract covers this many elements.
        _ => Ok(unsafe { std::slice::from_raw_parts_mut(start, len) }),
    }
}

/// A buffer whose length is passed by pointer, as for `getsockname` and `getsockopt`.
unsafe fn sized_buffer<'a>(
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
