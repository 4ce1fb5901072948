//! Errors in `recvmmsg`. Linux reports a pending error ahead of any data. If an error comes after a message, it
//! returns the message and keeps the error for the next call.

use std::os::fd::RawFd;

use super::io::kind_for_io;
use super::{anchored, datagram, native};
use crate::fd::table::{self, Kind};
use crate::lane::KEEPS_ERROR;
use crate::runtime::{Outcome, guard};
use crate::sys::Errno;

/// Runs before the first message, and fails with the socket's pending error.
pub fn begin(fd: RawFd) -> Outcome<()> {
    match kind_for_io(fd) {
        Kind::Native => {
            if let Ok(Some(errno)) = guard::run(|| Ok(table::find::<native::Socket>(fd)?.take_error())) {
                return Err(errno.into());
            }
        }
        Kind::Managed => {
            if let Some(errno) = anchored::take_error(fd) {
                return Err(errno.into());
            }
        }
        _ => {}
    }
    Ok(())
}

/// The flags for a message after the first. An anchored socket keeps the error of such a read by itself.
pub fn later_flags(fd: RawFd, flags: i32) -> i32 {
    if table::kind(fd) == Kind::Managed { flags | KEEPS_ERROR } else { flags }
}

/// Puts back the socket's error, if that is what a later message failed with.
pub fn keep_error(fd: RawFd, errno: Errno) {
    guard::enter(|| match table::kind(fd) {
        Kind::Native if errno == Errno::CONNRESET => {
            if let Ok(socket) = table::find::<native::Socket>(fd) {
                socket.keep_error();
            }
        }
        Kind::Datagram if errno != Errno::AGAIN && errno != Errno::INTR => datagram::keep_error(fd, errno),
        _ => {}
    });
}
