//! The poll, select and epoll families.

use std::ffi::c_int;
use std::ptr::null;

use libc::{epoll_event, fd_set, nfds_t, pollfd, sigset_t, size_t, timespec, timeval};
use rsock::hooks as ours;

fn fits(count: nfds_t, size: size_t) -> bool {
    count as size_t <= size / size_of::<pollfd>()
}

hooks! {
    fn poll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int = ours::poll(fds, count, timeout);
    fn __poll_chk(fds: *mut pollfd, count: nfds_t, timeout: c_int, size: size_t) -> c_int =
        if fits(count, size) { ours::poll(fds, count, timeout) } else { None };
    fn ppoll(fds: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t) -> c_int =
        ours::ppoll(fds, count, timeout, mask);
    fn __ppoll_chk(fds: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t, size: size_t)
        -> c_int = if fits(count, size) { ours::ppoll(fds, count, timeout, mask) } else { None };

    fn select(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval)
        -> c_int = ours::select(count, read, write, except, timeout);
    fn pselect(
        count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *const timespec,
        mask: *const sigset_t
    ) -> c_int = ours::pselect(count, [read, write, except], timeout, mask);

    fn epoll_create(size: c_int) -> c_int = if size > 0 { ours::epoll_create1(0) } else { None };
    fn epoll_create1(flags: c_int) -> c_int = ours::epoll_create1(flags);
    fn epoll_ctl(set: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int =
        ours::epoll_ctl(set, operation, fd, event);
    fn epoll_wait(set: c_int, events: *mut epoll_event, count: c_int, timeout: c_int) -> c_int =
        ours::epoll_pwait(set, events, count, ours::from_millis(timeout), null());
    fn epoll_pwait(set: c_int, events: *mut epoll_event, count: c_int, timeout: c_int, mask: *const sigset_t) -> c_int =
        ours::epoll_pwait(set, events, count, ours::from_millis(timeout), mask);
    fn epoll_pwait2(set: c_int, events: *mut epoll_event, count: c_int, timeout: *const timespec, mask: *const sigset_t)
        -> c_int = ours::epoll_pwait2(set, events, count, timeout, mask);
}
