//! The read, write, send and receive families.
//!
//! A fortified call whose buffer is too small goes to the C library, which ends the program for it.

use std::ffi::{c_int, c_uint, c_void};

use libc::{iovec, mmsghdr, msghdr, off64_t, size_t, sockaddr, socklen_t, ssize_t, timespec};
use rsock::hooks::{self as ours, Exposure, reading, writing};

/// The flags of `preadv2` and `pwritev2` as those of a socket call. `None` for what only the kernel knows.
fn socket_flags(fd: c_int, offset: off64_t, flags: c_int) -> Option<c_int> {
    if flags & !libc::RWF_NOWAIT != 0 {
        ours::expose(fd, Exposure::Option);
    }
    (offset == -1 && flags & !libc::RWF_NOWAIT == 0).then_some(if flags == 0 {
        0
    } else {
        libc::MSG_DONTWAIT
    })
}

wrappers! {
    fn read(fd: c_int, buffer: *mut c_void, len: size_t) -> ssize_t = |real|
        reading(fd, 0, || ours::read(fd, buffer, len), real);
    fn __read_chk(fd: c_int, buffer: *mut c_void, len: size_t, size: size_t) -> ssize_t = |real|
        if len > size { real() } else { read(fd, buffer, len) };
    fn readv(fd: c_int, vectors: *const iovec, count: c_int) -> ssize_t = |real|
        reading(fd, 0, || ours::readv(fd, vectors, count, 0), real);
    fn preadv2(fd: c_int, vectors: *const iovec, count: c_int, offset: off64_t, flags: c_int) -> ssize_t = |real|
        socket_flags(fd, offset, flags).map_or_else(real, |flags| reading(fd, 0, || ours::readv(fd, vectors, count, flags), real));
    fn recv(fd: c_int, buffer: *mut c_void, len: size_t, flags: c_int) -> ssize_t = |real|
        reading(fd, flags, || ours::recv(fd, buffer, len, flags), real);
    fn __recv_chk(fd: c_int, buffer: *mut c_void, len: size_t, size: size_t, flags: c_int) -> ssize_t = |real|
        if len > size { real() } else { recv(fd, buffer, len, flags) };
    fn recvfrom(fd: c_int, buffer: *mut c_void, len: size_t, flags: c_int, from: *mut sockaddr, from_len: *mut socklen_t)
        -> ssize_t = |real| reading(fd, flags, || ours::recvfrom(fd, buffer, len, flags, from, from_len), real);
    fn __recvfrom_chk(
        fd: c_int, buffer: *mut c_void, len: size_t, size: size_t, flags: c_int, from: *mut sockaddr,
        from_len: *mut socklen_t
    ) -> ssize_t = |real| if len > size { real() } else { recvfrom(fd, buffer, len, flags, from, from_len) };
    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> ssize_t = |real|
        reading(fd, flags, || ours::recvmsg(fd, message, flags), real);
    fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int = |real|
        ours::reading_many(fd, messages, flags, || ours::recvmmsg(fd, messages, count, flags, timeout), real);

    fn write(fd: c_int, buffer: *const c_void, len: size_t) -> ssize_t = |real|
        writing(fd, 0, || ours::send(fd, buffer, len, 0), real);
    fn writev(fd: c_int, vectors: *const iovec, count: c_int) -> ssize_t = |real|
        writing(fd, 0, || ours::writev(fd, vectors, count, 0), real);
    fn pwritev2(fd: c_int, vectors: *const iovec, count: c_int, offset: off64_t, flags: c_int) -> ssize_t = |real|
        socket_flags(fd, offset, flags).map_or_else(real, |flags| writing(fd, 0, || ours::writev(fd, vectors, count, flags), real));
    fn send(fd: c_int, buffer: *const c_void, len: size_t, flags: c_int) -> ssize_t = |real|
        writing(fd, flags, || ours::send(fd, buffer, len, flags), real);
    fn sendto(fd: c_int, buffer: *const c_void, len: size_t, flags: c_int, to: *const sockaddr, to_len: socklen_t)
        -> ssize_t = |real| writing(fd, flags, || ours::sendto(fd, buffer, len, flags, to, to_len), real);
    fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> ssize_t = |real| {
        ours::before_message(fd, message);
        writing(fd, flags, || ours::sendmsg(fd, message, flags), real)
    };
    fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int = |real| {
        for index in 0..if messages.is_null() { 0 } else { count.min(libc::UIO_MAXIOV as c_uint) } {
            ours::before_message(fd, &raw const (*messages.add(index as usize)).msg_hdr);
        }
        ours::writing_many(fd, messages, flags, || ours::sendmmsg(fd, messages, count, flags), real)
    };
    fn sendfile(fd: c_int, file: c_int, offset: *mut off64_t, count: size_t) -> ssize_t = |real| {
        ours::expose(file, Exposure::Splice);
        writing(fd, 0, || ours::sendfile(fd, file, offset, count), real)
    };
}

aliases! {
    fn __read = read(fd: c_int, buffer: *mut c_void, len: size_t) -> ssize_t;
    fn __write = write(fd: c_int, buffer: *const c_void, len: size_t) -> ssize_t;
    fn __send = send(fd: c_int, buffer: *const c_void, len: size_t, flags: c_int) -> ssize_t;
    fn preadv64v2 = preadv2(fd: c_int, vectors: *const iovec, count: c_int, offset: off64_t, flags: c_int) -> ssize_t;
    fn pwritev64v2 = pwritev2(fd: c_int, vectors: *const iovec, count: c_int, offset: off64_t, flags: c_int) -> ssize_t;
    fn sendfile64 = sendfile(fd: c_int, file: c_int, offset: *mut off64_t, count: size_t) -> ssize_t;
}
