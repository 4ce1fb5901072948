//! Where the functions of <rdma/rsocket.h> differ from the preload's hooks.
//!
//! A socket with a lane must hear of each call that the kernel makes on it. With the preload in the process, such a call
//! reaches a hook, which sees to that. Without it, the functions here do.

use std::ffi::{c_int, c_void};

use libc::{fd_set, iovec, nfds_t, pollfd, sockaddr, socklen_t, ssize_t, timeval};

use super::calls::{self, finish, slice};
use super::export::has_preload;
use crate::config::{Sizes, Transport, settings};
use crate::fd::table::{self, Kind};
use crate::runtime::guard;
use crate::socket::plan::{Policy, is_tcp, is_udp};
use crate::socket::sockopt::{SOL_RDMA, set_size};
use crate::socket::{self, open};
use crate::sys::{kernel, stock};

/// rsock.h's value for the `protocol` of `rsocket`.
const RSOCK_AUTO: c_int = 0x7273;

pub fn socket(domain: c_int, kind: c_int, protocol: c_int) -> Option<c_int> {
    let is_auto = protocol == RSOCK_AUTO || guard::within(|| Ok(settings().c_api)) == Ok(Transport::Auto);
    let protocol = if protocol == RSOCK_AUTO { 0 } else { protocol };
    if is_auto && (is_tcp(domain, kind, protocol) || is_udp(domain, kind, protocol)) {
        // SAFETY: the call takes no pointers.
        let real = || unsafe { libc::socket(domain, kind, protocol) };
        if has_preload() {
            return Some(real());
        }
        let fd = calls::making(real, |fd| [*fd, -1]);
        if fd >= 0 && is_tcp(domain, kind, protocol) {
            open::anchor(fd, None, None);
        }
        return Some(fd);
    }
    finish(open::native(domain, kind, protocol, Policy::Api))
        .or_else(|| finish(open::datagram(domain, kind, protocol, Policy::Api)))
}

pub unsafe fn accept(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int {
    let inherits =
        || Ok(table::is_tracked(fd) && stock::inherits_nonblocking() && kernel::is_nonblocking(fd)?);
    let flags = if guard::within(inherits) == Ok(true) { libc::SOCK_NONBLOCK } else { 0 };
    // SAFETY: the caller's contract.
    let (offer, real) =
        unsafe { (calls::accept4(fd, address, len, flags), || libc::accept4(fd, address, len, flags)) };
    // A program uses the C library's own functions on what an ordinary listener gives it, so that must get no lane.
    offer.unwrap_or_else(|| {
        if has_preload() || !table::is_tracked(fd) { real() } else { calls::accepting(fd, real) }
    })
}

#[inline]
pub fn reading(
    fd: c_int,
    flags: c_int,
    offer: impl FnOnce() -> Option<ssize_t>,
    real: impl FnOnce() -> ssize_t,
) -> ssize_t {
    if has_preload() { offer().unwrap_or_else(real) } else { calls::reading(fd, flags, offer, real) }
}

/// Stock never raises SIGPIPE, so its programs do not guard against that. Both closures are given the flags to use.
#[inline]
pub fn writing(
    fd: c_int,
    flags: c_int,
    offer: impl FnOnce(c_int) -> Option<ssize_t>,
    real: impl FnOnce(c_int) -> ssize_t,
) -> ssize_t {
    let flags = if table::is_tracked(fd) { flags | libc::MSG_NOSIGNAL } else { flags };
    let (offer, real) = (|| offer(flags), || real(flags));
    if has_preload() && table::kind(fd) != Kind::Native {
        return real();
    }
    calls::writing(fd, flags, offer, real)
}

/// The C library's `writev`, with the flags of `sendmsg` if there are any.
pub unsafe fn kernel_writev(fd: c_int, vectors: *const iovec, count: c_int, flags: c_int) -> ssize_t {
    // SAFETY: the caller's contract. All zeros make an empty message.
    unsafe {
        let is_empty =
            || slice(vectors, count as usize).is_ok_and(|all| all.iter().all(|one| one.iov_len == 0));
        if flags == 0 || !(1..=libc::UIO_MAXIOV).contains(&count) || is_empty() {
            return libc::writev(fd, vectors, count);
        }
        let message =
            libc::msghdr { msg_iov: vectors.cast_mut(), msg_iovlen: count as _, ..std::mem::zeroed() };
        libc::sendmsg(fd, &message, flags)
    }
}

pub unsafe fn poll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        let real = || libc::poll(fds, count, timeout);
        if has_preload() {
            real()
        } else {
            calls::polling(fds, count, || calls::poll(fds, count, timeout), real)
        }
    }
}

pub unsafe fn select(count: c_int, sets: [*mut fd_set; 3], timeout: *mut timeval) -> c_int {
    // SAFETY: the caller's contract.
    unsafe {
        let real = || libc::select(count, sets[0], sets[1], sets[2], timeout);
        if has_preload() { real() } else { calls::selecting(calls::select_count(count), sets, timeout, real) }
    }
}

/// A lane sizes its own queues, so a socket that may get one takes the sizes at SOL_RDMA and leaves it at that.
pub unsafe fn setsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *const c_void,
    len: socklen_t,
) -> Option<c_int> {
    // SAFETY: the caller's contract.
    unsafe {
        if level == SOL_RDMA && socket::is_anchored(fd) {
            let checked = |value| Ok(set_size(&mut { Sizes::DEFAULT }, name, value)?);
            return finish(slice(value.cast(), len as usize).and_then(checked).map(|()| 0));
        }
        calls::setsockopt(fd, level, name, value, len)
    }
}
