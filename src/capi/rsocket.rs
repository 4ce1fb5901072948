//! The functions of <rdma/rsocket.h>. A descriptor that is not ours goes to the C library's namesake.
//!
//! The whole family is defined, so that no call can reach librdmacm with one of our descriptors.

#![allow(clippy::missing_safety_doc, missing_docs)]

use std::ffi::{c_int, c_void};
use std::ptr::null;

use libc::{
    epoll_event, fd_set, iovec, msghdr, nfds_t, off_t, pollfd, size_t, sockaddr, socklen_t, ssize_t, timeval,
};

use super::api_calls::{self, reading, writing};
use super::calls::{self, refuse};

/// Gives `$callback!` the names of the functions below that rdma-core exports with the version `RDMACM_1.0`.
/// Programs use such short names for functions of their own, so each shared library decides how to export them.
#[doc(hidden)]
#[macro_export]
macro_rules! with_rsocket_names {
    ($callback:ident $(, $($more:ident)*)?) => {
        $callback! {
            rsocket rbind rlisten raccept rconnect rshutdown rclose rrecv rrecvfrom rrecvmsg rread rreadv rsend rsendto
            rsendmsg rwrite rwritev rpoll rselect rgetpeername rgetsockname rsetsockopt rgetsockopt rfcntl riomap
            riounmap riowrite $($($more)*)?
        }
    };
}

api! {
    fn repoll_create(flags: c_int) -> c_int = calls::repoll_create(flags), else libc::epoll_create1(flags);
    fn repoll_ctl(set: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int =
        calls::epoll_ctl(set, operation, fd, event), else libc::epoll_ctl(set, operation, fd, event);
    fn repoll_wait(set: c_int, events: *mut epoll_event, count: c_int, timeout: c_int) -> c_int =
        calls::epoll_pwait(set, events, count, calls::from_millis(timeout), null()),
        else libc::epoll_wait(set, events, count, timeout);
}

api! {
    unexported:
    fn rsocket(domain: c_int, kind: c_int, protocol: c_int) -> c_int =
        api_calls::socket(domain, kind, protocol), else refuse(libc::ENOTSUP);
    fn rbind(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int =
        calls::bind(fd, address, len), else libc::bind(fd, address, len);
    fn rlisten(fd: c_int, backlog: c_int) -> c_int = calls::listen(fd, backlog), else libc::listen(fd, backlog);
    fn raccept(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int = api_calls::accept(fd, address, len);
    fn rconnect(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int =
        calls::connect(fd, address, len), else libc::connect(fd, address, len);
    fn rshutdown(fd: c_int, how: c_int) -> c_int = calls::shutdown(fd, how), else libc::shutdown(fd, how);
    fn rclose(fd: c_int) -> c_int = calls::closing(fd, || libc::close(fd));

    fn rrecv(fd: c_int, buffer: *mut c_void, len: size_t, flags: c_int) -> ssize_t =
        reading(fd, flags, || calls::recv(fd, buffer, len, flags), || libc::recv(fd, buffer, len, flags));
    fn rrecvfrom(fd: c_int, buffer: *mut c_void, len: size_t, flags: c_int, from: *mut sockaddr, from_len: *mut socklen_t)
        -> ssize_t = reading(
            fd, flags, || calls::recvfrom(fd, buffer, len, flags, from, from_len),
            || libc::recvfrom(fd, buffer, len, flags, from, from_len)
        );
    fn rrecvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> ssize_t =
        reading(fd, flags, || calls::recvmsg(fd, message, flags), || libc::recvmsg(fd, message, flags));
    fn rread(fd: c_int, buffer: *mut c_void, len: size_t) -> ssize_t =
        reading(fd, 0, || calls::read(fd, buffer, len), || libc::read(fd, buffer, len));
    fn rreadv(fd: c_int, vectors: *const iovec, count: c_int) -> ssize_t =
        reading(fd, 0, || calls::readv(fd, vectors, count, 0), || libc::readv(fd, vectors, count));

    fn rsend(fd: c_int, buffer: *const c_void, len: size_t, flags: c_int) -> ssize_t =
        writing(fd, flags, |flags| calls::send(fd, buffer, len, flags), |flags| libc::send(fd, buffer, len, flags));
    fn rsendto(fd: c_int, buffer: *const c_void, len: size_t, flags: c_int, to: *const sockaddr, to_len: socklen_t)
        -> ssize_t = writing(
            fd, flags, |flags| calls::sendto(fd, buffer, len, flags, to, to_len),
            |flags| libc::sendto(fd, buffer, len, flags, to, to_len)
        );
    fn rsendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> ssize_t =
        writing(fd, flags, |flags| calls::sendmsg(fd, message, flags), |flags| libc::sendmsg(fd, message, flags));
    fn rwrite(fd: c_int, buffer: *const c_void, len: size_t) -> ssize_t = writing(
        fd, 0, |flags| calls::send(fd, buffer, len, flags),
        |flags| if flags == 0 { libc::write(fd, buffer, len) } else { libc::send(fd, buffer, len, flags) }
    );
    fn rwritev(fd: c_int, vectors: *const iovec, count: c_int) -> ssize_t = writing(
        fd, 0, |flags| calls::writev(fd, vectors, count, flags), |flags| api_calls::kernel_writev(fd, vectors, count, flags)
    );

    fn rpoll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int = api_calls::poll(fds, count, timeout);
    fn rselect(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval) -> c_int =
        api_calls::select(count, [read, write, except], timeout);

    fn rgetpeername(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int =
        calls::getpeername(fd, address, len), else libc::getpeername(fd, address, len);
    fn rgetsockname(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int =
        calls::getsockname(fd, address, len), else libc::getsockname(fd, address, len);
    fn rsetsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, len: socklen_t) -> c_int =
        api_calls::setsockopt(fd, level, name, value, len), else libc::setsockopt(fd, level, name, value, len);
    fn rgetsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_void, len: *mut socklen_t) -> c_int =
        calls::getsockopt(fd, level, name, value, len), else libc::getsockopt(fd, level, name, value, len);
    // Variadic in C. Linux passes such an argument like any other on x86-64 and AArch64.
    fn rfcntl(fd: c_int, command: c_int, argument: usize) -> c_int =
        calls::fcntl(fd, command, || libc::fcntl(fd, command, argument)), else libc::fcntl(fd, command, argument);

    fn riomap(fd: c_int, buffer: *mut c_void, len: size_t, protection: c_int, _flags: c_int, offset: off_t) -> off_t =
        calls::iomap(fd, buffer, len, protection, offset), else refuse(libc::EBADF);
    fn riounmap(fd: c_int, buffer: *mut c_void, len: size_t) -> c_int = calls::iounmap(fd, buffer, len), else refuse(libc::EBADF);
    // Its result is a size_t in C, of the same bits.
    fn riowrite(fd: c_int, buffer: *const c_void, len: size_t, offset: off_t, flags: c_int) -> ssize_t =
        calls::iowrite(fd, buffer, len, offset, flags), else refuse(libc::EBADF);
}
