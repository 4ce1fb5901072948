//! The read, write, send and receive families.
//!
//! A fortified call whose buffer is too small goes to the C library, which ends the program for it.

use std::ffi::{c_int, c_uint, c_void};

use libc::{iovec, mmsghdr, msghdr, off64_t, size_t, sockaddr, socklen_t, ssize_t, timespec};
use rsock::hooks as ours;

hooks! {
    fn read(fd: c_int, buffer: *mut c_void, len: size_t) -> ssize_t = ours::read(fd, buffer, len);
    fn __read_chk(fd: c_int, buffer: *mut c_void, len: size_t, size: size_t) -> ssize_t =
        if len > size { None } else { ours::read(fd, buffer, len) };
    fn readv(fd: c_int, vectors: *const iovec, count: c_int) -> ssize_t = ours::readv(fd, vectors, count);
    fn preadv2(fd: c_int, vectors: *const iovec, count: c_int, offset: off64_t, flags: c_int) -> ssize_t =
        if (offset, flags) == (-1, 0) { ours::readv(fd, vectors, count) } else { None };
    fn preadv64v2(fd: c_int, vectors: *const iovec, count: c_int, offset: off64_t, flags: c_int) -> ssize_t =
        Some(preadv2(fd, vectors, count, offset, flags));
    fn recv(fd: c_int, buffer: *mut c_void, len: size_t, flags: c_int) -> ssize_t = ours::recv(fd, buffer, len, flags);
    fn __recv_chk(fd: c_int, buffer: *mut c_void, len: size_t, size: size_t, flags: c_int) -> ssize_t =
        if len > size { None } else { ours::recv(fd, buffer, len, flags) };
    fn recvfrom(fd: c_int, buffer: *mut c_void, len: size_t, flags: c_int, from: *mut sockaddr, from_len: *mut socklen_t)
        -> ssize_t = ours::recvfrom(fd, buffer, len, flags, from, from_len);
    fn __recvfrom_chk(
        fd: c_int, buffer: *mut c_void, len: size_t, size: size_t, flags: c_int, from: *mut sockaddr,
        from_len: *mut socklen_t
    ) -> ssize_t = if len > size { None } else { ours::recvfrom(fd, buffer, len, flags, from, from_len) };
    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> ssize_t = ours::recvmsg(fd, message, flags);
    fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int =
        ours::recvmmsg(fd, messages, count, flags, timeout);

    fn write(fd: c_int, buffer: *const c_void, len: size_t) -> ssize_t = ours::send(fd, buffer, len, 0);
    fn writev(fd: c_int, vectors: *const iovec, count: c_int) -> ssize_t = ours::writev(fd, vectors, count);
    fn pwritev2(fd: c_int, vectors: *const iovec, count: c_int, offset: off64_t, flags: c_int) -> ssize_t =
        if (offset, flags) == (-1, 0) { ours::writev(fd, vectors, count) } else { None };
    fn pwritev64v2(fd: c_int, vectors: *const iovec, count: c_int, offset: off64_t, flags: c_int) -> ssize_t =
        Some(pwritev2(fd, vectors, count, offset, flags));
    fn send(fd: c_int, buffer: *const c_void, len: size_t, flags: c_int) -> ssize_t = ours::send(fd, buffer, len, flags);
    fn sendto(fd: c_int, buffer: *const c_void, len: size_t, flags: c_int, to: *const sockaddr, to_len: socklen_t)
        -> ssize_t = ours::send(fd, buffer, len, flags);
    fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> ssize_t = ours::sendmsg(fd, message, flags);
    fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int =
        ours::sendmmsg(fd, messages, count, flags);
    fn sendfile(fd: c_int, file: c_int, offset: *mut off64_t, count: size_t) -> ssize_t =
        ours::sendfile(fd, file, offset, count);
    fn sendfile64(fd: c_int, file: c_int, offset: *mut off64_t, count: size_t) -> ssize_t =
        ours::sendfile(fd, file, offset, count);
}
