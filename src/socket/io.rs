//! Passes a send or a receive to the kind of socket that it is for.

use std::os::fd::RawFd;

use super::file_source::FileSource;
use super::native::fork_scheme;
use super::{anchored, datagram, native};
use crate::fd::table::{self, Kind};
use crate::runtime::Outcome;
use crate::sys::heap::LazyPages;
use crate::sys::{Errno, signal};

/// Returns the kind of a socket that the program is about to send or receive on.
#[inline(always)]
pub(super) fn kind_for_io(fd: RawFd) -> Kind {
    let kind = table::kind(fd);
    if kind == Kind::Native {
        fork_scheme::before_use(fd);
    }
    kind
}

#[inline(always)]
fn signal_broken_pipe(result: Outcome<usize>, flags: i32) -> Outcome<usize> {
    if result == Err(Errno::PIPE.into()) && flags & libc::MSG_NOSIGNAL == 0 {
        signal::raise(libc::SIGPIPE);
    }
    result
}

#[inline(always)]
pub fn send(fd: RawFd, data: &[&[u8]], flags: i32) -> Outcome<usize> {
    let sent = match kind_for_io(fd) {
        Kind::Native => native::io::send(fd, data, flags),
        Kind::Datagram => return datagram::send(fd, data, flags, &[]),
        _ => anchored::io::send(fd, data, flags),
    };
    signal_broken_pipe(sent, flags)
}

pub fn send_file(fd: RawFd, file: FileSource) -> Outcome<usize> {
    let sent = match kind_for_io(fd) {
        Kind::Native => native::io::send_file(fd, file),
        Kind::Datagram => return datagram::refuse_file(fd),
        _ => anchored::io::send_file(fd, file),
    };
    signal_broken_pipe(sent, 0)
}

#[inline(always)]
pub fn receive(fd: RawFd, into: &mut [&mut [u8]], flags: i32) -> Outcome<usize> {
    match kind_for_io(fd) {
        Kind::Native => native::io::receive(fd, into, flags),
        Kind::Datagram => datagram::receive(fd, into, flags).map(|received| received.len),
        _ => anchored::io::receive(fd, into, flags),
    }
}

/// Receives up to `len` bytes with MSG_TRUNC. The buffer that stands in for the program's is never written.
pub fn discard(fd: RawFd, len: usize, flags: i32) -> Outcome<usize> {
    let mut small = [0; 4096];
    let mut large = if len > small.len() { LazyPages::new(len.min(i32::MAX as usize)) } else { None };
    let buffer = large.as_mut().map_or(&mut small[..len.min(4096)], LazyPages::bytes);
    receive(fd, &mut [buffer], flags)
}
