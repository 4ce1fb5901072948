//! Errors in `recvmmsg`. Linux reports a pending one ahead of any data, and keeps one that follows a message
//! for the next call.

use std::os::fd::RawFd;

use super::table::{self, Kind};
use super::{anchored, datagram, fork_scheme};
use crate::runtime::{Outcome, guard};
use crate::status::{FallbackCause, Reason};
use crate::sys::Errno;

/// Comes before the first message.
pub fn begin(fd: RawFd) -> Outcome<()> {
    match table::kind(fd) {
        Kind::Native => {
            fork_scheme::before_use(fd);
            if let Ok(Some(errno)) = guard::run(|| Ok(table::socket(fd)?.take_error())) {
                return Err(errno.into());
            }
        }
        // Only the kernel can put an error back into its own socket.
        Kind::Managed => anchored::fall_back::socket(fd, Reason::Exposed(FallbackCause::Option)),
        _ => {}
    }
    Ok(())
}

/// Puts back the socket's error, if that is what a later message failed with.
pub fn keep_error(fd: RawFd, errno: Errno) {
    guard::enter(|| match (table::kind(fd), errno) {
        (Kind::Native, Errno::CONNRESET) => {
            table::socket(fd)
                .iter()
                .flat_map(|socket| socket.stream.get())
                .for_each(|stream| stream.keep_error());
        }
        (Kind::Datagram, errno) if errno != Errno::AGAIN && errno != Errno::INTR => {
            datagram::keep_error(fd, errno)
        }
        _ => {}
    });
}
