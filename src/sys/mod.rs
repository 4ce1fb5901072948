//! Safe wrappers over the kernel, the C library and rdma-core.

#![allow(unsafe_code)]

/// Lends a descriptor that is known only by its number to one system call. It is private to this layer, which never
/// lets the borrow out, and closes or replaces no descriptor through it.
macro_rules! borrowed {
    ($fd:expr) => {{
        let fd: std::os::fd::RawFd = $fd;
        // SAFETY: the value is never -1, and a number that is not open only makes the system call fail.
        unsafe { std::os::fd::BorrowedFd::borrow_raw(if fd < 0 { std::os::fd::RawFd::MAX } else { fd }) }
    }};
}

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;
pub mod by_number;
pub mod clock;
pub mod descendants;
pub mod epoll_entries;
pub mod event_fd;
pub mod files;
pub mod futex;
pub mod heap;
pub mod io_uring;
pub mod kernel;
pub mod lease;
mod library;
pub mod low_fd;
pub mod netlink;
pub mod own_fd;
pub mod own_tcp;
pub mod packet;
pub mod process;
pub mod program_file;
pub mod quota;
pub mod rdmacm;
pub mod real;
pub mod seccomp;
pub mod shared;
pub mod signal;
pub mod sockaddr;
pub mod stamp;
pub mod stderr;
pub mod stock;
pub mod symbols;
pub mod tcp;
pub mod thread;
pub mod verbs;

use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

pub use rustix::io::{Errno, Result};

/// A mutex that stays usable after a panic, which must not spread to the program's other calls.
///
/// Every `Lock` is taken only inside [`crate::runtime::guard`]. That keeps signal handlers out, and lets
/// `fork` wait for a moment when none is held.
#[derive(Debug, Default)]
pub struct Lock<T>(Mutex<T>);

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

pub fn errno() -> i32 {
    // SAFETY: the C library returns a valid pointer to this thread's errno.
    unsafe { *libc::__errno_location() }
}

pub fn set_errno(value: i32) {
    // SAFETY: as in `errno`.
    unsafe { *libc::__errno_location() = value }
}

/// Bytes that nobody can guess.
pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()).map(|_| bytes)
}

/// Converts an error number from C. Zero, or a value that is no error number, becomes EIO.
pub fn to_errno(code: i32) -> Errno {
    if (1..4096).contains(&code) { Errno::from_raw_os_error(code) } else { Errno::IO }
}

/// Converts a C result, in which -1 means that errno holds the error.
fn check(result: i32) -> Result<i32> {
    if result < 0 { Err(to_errno(errno())) } else { Ok(result) }
}

/// Converts a C result, in which NULL means that errno holds the error.
fn check_pointer<T>(pointer: *mut T) -> Result<std::ptr::NonNull<T>> {
    std::ptr::NonNull::new(pointer).ok_or_else(|| to_errno(errno()))
}
