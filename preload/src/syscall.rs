//! `syscall()`, through which runtimes such as libuv close descriptors and move data.

#![allow(non_upper_case_globals)]

use std::ffi::c_long;

use libc::*;
use rsock::hooks as ours;

hooks! {
    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long =
        offer(number, [a, b, c, d, e, f]);
}

#[inline]
unsafe fn offer(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> Option<c_long> {
    let fd = a as c_int;
    let int = |result: Option<c_int>| result.map(c_long::from);
    let size = |result: Option<ssize_t>| result.map(|result| result as c_long);
    // SAFETY: the caller keeps the system call's contract, which is that of the function of its name.
    unsafe {
        match number {
            SYS_close => int(ours::close(fd)),
            SYS_close_range => int(ours::close_range(a as _, b as _, c as _)),
            SYS_dup3 => Some(dup3(fd, b as _, c as _).into()),
            SYS_accept4 => int(ours::accept4(fd, b as _, c as _, d as _)),
            SYS_read => size(ours::read(fd, b as _, c)),
            SYS_write => size(ours::send(fd, b as _, c, 0)),
            SYS_readv => size(ours::readv(fd, b as _, c as _)),
            SYS_writev => size(ours::writev(fd, b as _, c as _)),
            SYS_recvfrom => size(ours::recvfrom(fd, b as _, c, d as _, e as _, f as _)),
            SYS_sendto => size(ours::send(fd, b as _, c, d as _)),
            SYS_recvmsg => size(ours::recvmsg(fd, b as _, c as _)),
            SYS_sendmsg => size(ours::sendmsg(fd, b as _, c as _)),
            SYS_recvmmsg => int(ours::recvmmsg(fd, b as _, c as _, d as _, e as _)),
            SYS_sendmmsg => int(ours::sendmmsg(fd, b as _, c as _, d as _)),
            SYS_epoll_ctl => int(ours::epoll_ctl(fd, b as _, c as _, d as _)),
            SYS_epoll_pwait => int(ours::epoll_pwait(fd, b as _, c as _, ours::from_millis(d as _), e as _)),
            SYS_epoll_pwait2 => int(ours::epoll_pwait2(fd, b as _, c as _, d as _, e as _)),
            // libuv would make its epoll changes through a ring, out of our sight. Without one it calls us.
            SYS_io_uring_setup if ours::is_active() => Some(ours::refuse(ENOSYS)),
            _ => None,
        }
    }
}
