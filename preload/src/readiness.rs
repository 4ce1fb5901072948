//! The poll, select and epoll families.

use std::ffi::c_int;
use std::ptr::null;

use libc::{epoll_event, fd_set, nfds_t, pollfd, sigset_t, size_t, timespec, timeval};
use rsock::hooks::{self as ours, epolling, from_millis, polling, pselecting, selecting};

fn fits(count: nfds_t, size: size_t) -> bool {
    count as size_t <= size / size_of::<pollfd>()
}

cancellation_points! {
    fn poll | __poll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int = |real|
        polling(fds, count, || ours::poll(fds, count, timeout), real);
    fn __poll_chk(fds: *mut pollfd, count: nfds_t, timeout: c_int, size: size_t) -> c_int = |real|
        if fits(count, size) { poll(fds, count, timeout) } else { real() };
    fn ppoll(fds: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t) -> c_int = |real|
        polling(fds, count, || ours::ppoll(fds, count, timeout, mask), real);
    fn __ppoll_chk(fds: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t, size: size_t)
        -> c_int = |real| if fits(count, size) { ppoll(fds, count, timeout, mask) } else { real() };

    fn select | __select(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval)
        -> c_int = |real| match ours::select_count(count) {
            less if less < count => select(less, read, write, except, timeout),
            _ => selecting(count, [read, write, except], timeout, real),
        };
    fn pselect(
        count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *const timespec,
        mask: *const sigset_t
    ) -> c_int = |real| match ours::select_count(count) {
        less if less < count => pselect(less, read, write, except, timeout, mask),
        _ => pselecting(count, [read, write, except], timeout, mask, real),
    };

    fn epoll_wait(set: c_int, events: *mut epoll_event, count: c_int, timeout: c_int) -> c_int = |real|
        epolling(set, (events, count), from_millis(timeout), null(), real);
    fn epoll_pwait(set: c_int, events: *mut epoll_event, count: c_int, timeout: c_int, mask: *const sigset_t) -> c_int =
        |real| epolling(set, (events, count), from_millis(timeout), mask, real);
    fn epoll_pwait2(set: c_int, events: *mut epoll_event, count: c_int, timeout: *const timespec, mask: *const sigset_t)
        -> c_int = |real|
        ours::from_timespec(timeout).map_or_else(real, |timeout| epolling(set, (events, count), timeout, mask, real));
}

/// `epoll_create1`, or `epoll_create` if `flags` is from [`flags_for_size`]. `real` makes the call itself.
pub fn make_epoll_set(flags: Option<c_int>, real: impl Fn() -> c_int) -> c_int {
    flags.and_then(ours::epoll_create1).unwrap_or_else(|| crate::opening::opening(real))
}

/// The kernel ignores the size that `epoll_create` is given, but refuses one that is not positive.
pub fn flags_for_size(size: c_int) -> Option<c_int> {
    (size > 0).then_some(0)
}

wrappers! {
    fn epoll_create(size: c_int) -> c_int = |real| make_epoll_set(flags_for_size(size), real);
    fn epoll_create1(flags: c_int) -> c_int = |real| make_epoll_set(Some(flags), real);
}

hooks! {
    fn epoll_ctl(set: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int =
        ours::epoll_ctl(set, operation, fd, event);
}
