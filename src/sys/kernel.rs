//! System calls on descriptors that the program owns, which we know only by number.
//!
//! Call these inside [`crate::runtime::guard`], where our own hooks pass every call through.

use std::os::fd::{IntoRawFd, OwnedFd, RawFd};

use libc::{epoll_event, pollfd};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};

use super::{Errno, Result, check};

/// # Safety
/// The descriptor must be the caller's to close.
pub unsafe fn close(fd: RawFd) {
    // SAFETY: the caller's contract.
    unsafe { rustix::io::close(fd) }
}

/// Calls `dup2`, so that `target` refers to the same file as `fd`.
///
/// # Safety
/// `target` must be the caller's to replace.
pub unsafe fn duplicate_onto(fd: RawFd, target: RawFd) -> Result<()> {
    // SAFETY: the caller's contract.
    check(unsafe { libc::dup2(fd, target) }).map(drop)
}

/// The device and inode numbers, which tell the socket behind `fd` from every other that is open.
pub fn inode(fd: RawFd) -> Result<(u64, u64)> {
    rustix::fs::fstat(borrowed!(fd)).map(|file| (file.st_dev, file.st_ino))
}

/// Sends a signal to the process or group that F_SETOWN has made the socket's owner.
pub fn signal_owner(fd: RawFd, signal: i32) {
    // SAFETY: neither call takes a pointer.
    unsafe {
        let owner = libc::fcntl(fd, libc::F_GETOWN);
        if !matches!(owner, 0 | -1) {
            libc::kill(owner, signal);
        }
    }
}

// The libc crate lacks these two commands of `fcntl`, which are the same on every architecture that rsock runs on.
const F_SETSIG: i32 = 10;
const F_GETSIG: i32 = 11;

/// The signal that the open file sends when I/O is possible, or 0 for SIGIO.
pub fn io_signal(fd: RawFd) -> Result<i32> {
    // SAFETY: the call takes no pointer.
    check(unsafe { libc::fcntl(fd, F_GETSIG) })
}

pub fn set_io_signal(fd: RawFd, signal: i32) -> Result<()> {
    // SAFETY: the call takes no pointer.
    check(unsafe { libc::fcntl(fd, F_SETSIG, signal) }).map(drop)
}

/// Hands a new descriptor to the program.
pub fn release(fd: OwnedFd) -> RawFd {
    fd.into_raw_fd()
}

/// Fails with EBADF if the descriptor is not open.
pub fn is_close_on_exec(fd: RawFd) -> Result<bool> {
    Ok(rustix::io::fcntl_getfd(borrowed!(fd))?.contains(rustix::io::FdFlags::CLOEXEC))
}

pub fn is_nonblocking(fd: RawFd) -> Result<bool> {
    Ok(fcntl_getfl(borrowed!(fd))?.contains(OFlags::NONBLOCK))
}

/// Lets `listen` take a bound socket's port. Linux allows that while both sockets have SO_REUSEADDR.
pub fn sharing_port<T>(fd: RawFd, listen: impl FnOnce() -> Result<T>) -> Result<T> {
    let before = get_int(fd, libc::SOL_SOCKET, libc::SO_REUSEADDR)?;
    set_int(fd, libc::SOL_SOCKET, libc::SO_REUSEADDR, 1)?;
    let listener = listen();
    set_int(fd, libc::SOL_SOCKET, libc::SO_REUSEADDR, before)?;
    listener
}

pub fn set_nonblocking(fd: RawFd, on: bool) -> Result<()> {
    let mut flags = fcntl_getfl(borrowed!(fd))?;
    flags.set(OFlags::NONBLOCK, on);
    fcntl_setfl(borrowed!(fd), flags)
}

/// Calls `getsockopt`, and returns the length that the kernel wrote.
pub fn get_option(fd: RawFd, level: i32, name: i32, value: &mut [u8]) -> Result<usize> {
    let mut len = value.len() as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes to `value`.
    check(unsafe { libc::getsockopt(fd, level, name, value.as_mut_ptr().cast(), &mut len) })?;
    Ok(len as usize)
}

pub fn get_int(fd: RawFd, level: i32, name: i32) -> Result<i32> {
    let mut value = [0; 4];
    get_option(fd, level, name, &mut value).map(|_| i32::from_ne_bytes(value))
}

pub fn set_option(fd: RawFd, level: i32, name: i32, value: &[u8]) -> Result<()> {
    // SAFETY: the kernel reads at most the given length from `value`.
    check(unsafe { libc::setsockopt(fd, level, name, value.as_ptr().cast(), value.len() as libc::socklen_t) })
        .map(drop)
}

pub fn set_int(fd: RawFd, level: i32, name: i32, value: i32) -> Result<()> {
    set_option(fd, level, name, &value.to_ne_bytes())
}

pub const fn interest(fd: RawFd, events: i16) -> pollfd {
    pollfd { fd, events, revents: 0 }
}

/// Fills in `revents` without waiting.
pub fn poll_now(fds: &mut [pollfd]) -> Result<usize> {
    loop {
        // SAFETY: the pointer and the count describe `fds`.
        match check(unsafe { libc::poll(fds.as_mut_ptr(), fds.len() as libc::nfds_t, 0) }) {
            Err(Errno::INTR) => {}
            // The kernel polls no more descriptors at once than RLIMIT_NOFILE, though `select` has no such limit.
            Err(Errno::INVAL) if fds.len() > 1 => {
                let (first, second) = fds.split_at_mut(fds.len() / 2);
                return Ok(poll_now(first)? + poll_now(second)?);
            }
            result => return result.map(|ready| ready as usize),
        }
    }
}

/// Polls one descriptor without waiting. Returns those of `events` that are ready, and any error or hang-up.
pub fn events_now(fd: RawFd, events: i16) -> i16 {
    let mut fds = [interest(fd, events)];
    poll_now(&mut fds).map_or(0, |_| fds[0].revents)
}

pub fn epoll_ctl(set: RawFd, operation: i32, fd: RawFd, events: u32, data: u64) -> Result<()> {
    // SAFETY: the event lives for the call.
    check(unsafe { libc::epoll_ctl(set, operation, fd, &mut epoll_event { events, u64: data }) }).map(drop)
}

/// Collects events without waiting.
pub fn epoll_now(set: RawFd, events: &mut [epoll_event]) -> Result<usize> {
    // SAFETY: the pointer and the count describe `events`.
    check(unsafe { libc::epoll_wait(set, events.as_mut_ptr(), events.len() as i32, 0) }).map(|n| n as usize)
}

/// # Safety
/// The descriptors must be the caller's to close.
pub unsafe fn close_range(first: u32, last: u32, flags: u32) -> Result<()> {
    // SAFETY: the caller's contract.
    check(unsafe { libc::syscall(libc::SYS_close_range, first, last, flags) } as i32).map(drop)
}
