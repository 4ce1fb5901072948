//! Calls that make, duplicate and close descriptors of any kind.

use std::ffi::c_int;

use libc::{CMSG_DATA, CMSG_FIRSTHDR, CMSG_LEN, CMSG_NXTHDR, msghdr};

use super::convert::{checked, finish};
use crate::fd::table;
use crate::runtime::guard;
use crate::socket::{descriptor, lifecycle, limits, open};
use crate::sys::{self, low_fd};

/// Makes a call that gives the program descriptors, which `made` lists, with -1 for none. If the program is out of
/// descriptors, the library gives its own back and the call is made again.
#[inline]
pub(super) fn with_room<R>(call: impl Fn() -> R, made: impl Fn(&R) -> [c_int; 2]) -> R {
    if !lifecycle::is_in_use() || guard::is_inside() {
        return call();
    }
    let errno = sys::errno();
    let mut result = call();
    if made(&result) == [-1, -1] && sys::errno() == libc::EMFILE && limits::give_back_descriptors() {
        sys::set_errno(errno);
        result = call();
    }
    made(&result).into_iter().filter(|fd| *fd >= 0).for_each(limits::note_new_descriptor);
    result
}

/// Lists the new descriptor of a call that returns it, for use as `made`.
pub(super) fn returned(fd: &c_int) -> [c_int; 2] {
    [(*fd).max(-1), -1]
}

/// Runs a call that takes the lowest free number, at a moment when the library does not hold that.
#[inline]
pub(super) fn opening_program_fd<R>(call: impl FnOnce() -> R) -> R {
    if lifecycle::is_in_use() && !guard::is_inside() { low_fd::opening_program_fd(call) } else { call() }
}

/// Makes a call of the C library's that opens files of any kind. `made` lists the new descriptors, with -1 for none.
#[inline]
pub fn making<R>(real: impl Fn() -> R, made: impl Fn(&R) -> [c_int; 2]) -> R {
    let call = || {
        let result = opening_program_fd(&real);
        made(&result).into_iter().for_each(descriptor::forget_earlier_file);
        result
    };
    with_room(call, &made)
}

/// Completes a `recvmsg` that has succeeded, and may have brought descriptors.
pub unsafe fn after_message(channel: c_int, message: *const msghdr, flags: c_int) {
    // SAFETY: the kernel has just filled in the message and its control data.
    unsafe {
        let mut next = CMSG_FIRSTHDR(message);
        while !next.is_null() {
            let header = next.read_unaligned();
            if (header.cmsg_level, header.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
                for index in 0..(header.cmsg_len - CMSG_LEN(0) as usize) / size_of::<c_int>() {
                    let fd = CMSG_DATA(next).cast::<c_int>().add(index).read_unaligned();
                    descriptor::forget_earlier_file(fd);
                    limits::note_new_descriptor(fd);
                    open::received(fd, channel, flags & libc::MSG_PEEK != 0);
                }
            }
            next = CMSG_NXTHDR(message, next);
        }
    }
}

/// Makes any call of the `dup` family. `target` is the number asked for, and `real` makes the call itself.
#[inline]
pub fn dup(fd: c_int, target: Option<c_int>, real: impl Fn() -> c_int) -> Option<c_int> {
    let matters = descriptor::may_matter(fd) || target.is_some_and(descriptor::may_matter);
    let call = || {
        let ours = if matters { finish(descriptor::duplicate(fd, target, || checked(real()))) } else { None };
        ours.unwrap_or_else(|| {
            let new = real();
            if target.is_none() {
                descriptor::forget_earlier_file(new);
            }
            new
        })
    };
    Some(if target.is_some() {
        opening_program_fd(call)
    } else {
        with_room(|| opening_program_fd(call), returned)
    })
}

/// `close`, which `real` makes.
#[inline]
pub fn closing(fd: c_int, real: impl FnOnce() -> c_int) -> c_int {
    let result = close(fd).unwrap_or_else(real);
    table::finish_closing(fd);
    result
}

/// Our part of `close`.
#[inline]
pub fn close(fd: c_int) -> Option<c_int> {
    if (0..=2).contains(&fd) {
        // The library may have found this number in use, and be about to open a descriptor without plugging it.
        opening_program_fd(|| {});
    }
    if descriptor::may_matter(fd) { finish(descriptor::close(fd).map(|()| 0)) } else { None }
}

/// # Safety
/// The descriptors must be the caller's to close.
pub unsafe fn close_range(first: u32, last: u32, flags: u32) -> Option<c_int> {
    // SAFETY: the caller's contract.
    let close = |first, last, flags| unsafe { sys::kernel::close_range(first, last, flags) };
    finish(descriptor::close_range(first, last, flags, close).map(|()| 0))
}
