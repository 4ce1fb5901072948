//! The read, write, send and receive families.
//!
//! A fortified call whose buffer is too small goes to the C library, which ends the program for it.

use std::ffi::{c_int, c_uint, c_void};

use libc::{iovec, mmsghdr, msghdr, off64_t, size_t, sockaddr, socklen_t, ssize_t, timespec};
use rsock::hooks::{self as ours, FallbackCause, reading, writing};

/// The flags of `preadv2` and `pwritev2` as those of a socket call. `None` for what only the kernel knows.
fn socket_flags(fd: c_int, offset: off64_t, flags: c_int) -> Option<c_int> {
    if flags & !libc::RWF_NOWAIT != 0 {
        ours::fall_back(fd, FallbackCause::TransferFlags);
    }
    (offset == -1 && flags & !libc::RWF_NOWAIT == 0).then_some(if flags == 0 {
        0
    } else {
        libc::MSG_DONTWAIT
    })
}

/// `recvmsg`, which `real` makes. The kernel may deliver descriptors with the message.
#[inline]
pub unsafe fn receive_message(
    fd: c_int,
    message: *mut msghdr,
    flags: c_int,
    real: impl Fn() -> ssize_t,
) -> ssize_t {
    // SAFETY: the caller keeps the contract of `recvmsg`, and a call that succeeds has filled in the message.
    unsafe {
        let from_kernel = || {
            let got = real();
            if got >= 0 {
                ours::after_message(fd, message, flags);
            }
            got
        };
        reading(fd, flags, || ours::recvmsg(fd, message, flags), from_kernel)
    }
}

/// As [`receive_message`], for `recvmmsg`.
pub unsafe fn receive_messages(
    fd: c_int,
    (messages, count): (*mut mmsghdr, c_uint),
    flags: c_int,
    timeout: *mut timespec,
    real: impl Fn() -> c_int,
) -> c_int {
    // SAFETY: the caller keeps the contract of `recvmmsg`, which returns how many messages it has filled in.
    unsafe {
        let from_kernel = || {
            let got = real();
            (0..got.max(0) as usize)
                .for_each(|index| ours::after_message(fd, &raw const (*messages.add(index)).msg_hdr, flags));
            got
        };
        ours::reading_many(
            fd,
            messages,
            flags,
            || ours::recvmmsg(fd, messages, count, flags, timeout),
            from_kernel,
        )
    }
}

/// Makes a call that the data plane has not served.
///
/// A descriptor that is not ours goes straight on to the C library, because one more return after a system call would
/// be mispredicted. The rest of the general path is kept out of the data plane's way.
macro_rules! apart {
    ($fd:ident, $real:ident, $general_path:expr) => {{
        #[inline(never)]
        fn out_of_line(general_path: impl FnOnce() -> ssize_t) -> ssize_t {
            general_path()
        }
        #[inline(always)]
        move || if ours::is_foreign($fd) { $real() } else { out_of_line(move || $general_path) }
    }};
}

cancellation_points! {
    fn read | __read(fd: c_int, buffer: *mut c_void, len: size_t) -> ssize_t = |real|
        ours::recv_or_else((fd, buffer, len, 0), apart!(fd, real, reading(fd, 0, || ours::read(fd, buffer, len), real)));
    fn __read_chk(fd: c_int, buffer: *mut c_void, len: size_t, size: size_t) -> ssize_t = |real|
        if len > size { real() } else { read(fd, buffer, len) };
    fn readv(fd: c_int, vectors: *const iovec, count: c_int) -> ssize_t = |real|
        reading(fd, 0, || ours::readv(fd, vectors, count, 0), real);
    fn preadv2 | preadv64v2(fd: c_int, vectors: *const iovec, count: c_int, offset: off64_t, flags: c_int) -> ssize_t = |real|
        socket_flags(fd, offset, flags).map_or_else(real, |flags| reading(fd, 0, || ours::readv(fd, vectors, count, flags), real));
    fn recv(fd: c_int, buffer: *mut c_void, len: size_t, flags: c_int) -> ssize_t = |real|
        ours::recv_or_else((fd, buffer, len, flags), apart!(fd, real, reading(fd, flags, || ours::recv(fd, buffer, len, flags), real)));
    fn __recv_chk(fd: c_int, buffer: *mut c_void, len: size_t, size: size_t, flags: c_int) -> ssize_t = |real|
        if len > size { real() } else { recv(fd, buffer, len, flags) };
    fn recvfrom(fd: c_int, buffer: *mut c_void, len: size_t, flags: c_int, from: *mut sockaddr, from_len: *mut socklen_t)
        -> ssize_t = |real| reading(fd, flags, || ours::recvfrom(fd, buffer, len, flags, from, from_len), real);
    fn __recvfrom_chk(
        fd: c_int, buffer: *mut c_void, len: size_t, size: size_t, flags: c_int, from: *mut sockaddr,
        from_len: *mut socklen_t
    ) -> ssize_t = |real| if len > size { real() } else { recvfrom(fd, buffer, len, flags, from, from_len) };
    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> ssize_t = |real|
        receive_message(fd, message, flags, real);
    fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int = |real|
        receive_messages(fd, (messages, count), flags, timeout, real);

    fn write | __write(fd: c_int, buffer: *const c_void, len: size_t) -> ssize_t = |real|
        ours::send_or_else((fd, buffer, len, 0), apart!(fd, real, writing(fd, 0, || ours::send(fd, buffer, len, 0), real)));
    fn writev(fd: c_int, vectors: *const iovec, count: c_int) -> ssize_t = |real|
        writing(fd, 0, || ours::writev(fd, vectors, count, 0), real);
    fn pwritev2 | pwritev64v2(fd: c_int, vectors: *const iovec, count: c_int, offset: off64_t, flags: c_int) -> ssize_t = |real|
        socket_flags(fd, offset, flags).map_or_else(real, |flags| writing(fd, 0, || ours::writev(fd, vectors, count, flags), real));
    fn send | __send(fd: c_int, buffer: *const c_void, len: size_t, flags: c_int) -> ssize_t = |real|
        ours::send_or_else((fd, buffer, len, flags), apart!(fd, real, writing(fd, flags, || ours::send(fd, buffer, len, flags), real)));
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
}

wrappers! {
    fn sendfile | sendfile64(fd: c_int, file: c_int, offset: *mut off64_t, count: size_t) -> ssize_t = |real| {
        ours::fall_back(file, FallbackCause::Splice);
        writing(fd, 0, || ours::sendfile(fd, file, offset, count), real)
    };
}
