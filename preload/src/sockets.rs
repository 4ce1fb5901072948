//! Making, naming and configuring sockets.

use std::ffi::{c_int, c_void};

use libc::{sockaddr, socklen_t};
use rsock::hooks as ours;

wrappers! {
    fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int = |real| ours::socket(domain, kind, protocol, real);
}

cancellation_points! {
    fn accept(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int = |real|
        ours::accept4(fd, address, len, 0).unwrap_or_else(|| ours::accepting(fd, real));
    fn accept4(fd: c_int, address: *mut sockaddr, len: *mut socklen_t, flags: c_int) -> c_int = |real|
        ours::accept4(fd, address, len, flags).unwrap_or_else(|| ours::accepting(fd, real));
}

hooks! {
    fn bind(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int = ours::bind(fd, address, len);
    fn listen(fd: c_int, backlog: c_int) -> c_int = ours::listen(fd, backlog);
    fn connect | __connect(fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int = ours::connect(fd, address, len);
    fn shutdown(fd: c_int, how: c_int) -> c_int = ours::shutdown(fd, how);
    fn getsockname(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int =
        ours::getsockname(fd, address, len);
    fn getpeername(fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int =
        ours::getpeername(fd, address, len);
    fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, len: socklen_t) -> c_int =
        ours::setsockopt(fd, level, name, value, len);
    fn getsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_void, len: *mut socklen_t) -> c_int =
        ours::getsockopt(fd, level, name, value, len);
}
