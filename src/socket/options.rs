//! Passes socket options, ioctls and changes of flags to the kind of socket that they are for.

use std::os::fd::RawFd;

use libc::{IPPROTO_TCP, SOL_SOCKET};

use super::plan::Plan;
use super::sockopt::{RDMA_ROUTE, RSOCK_WINDOW, SOL_RDMA, copy_out, get_rdma, set_size};
use super::{anchored, datagram, native};
use crate::fd::table::{self, Kind};
use crate::proto::route::Route;
use crate::rdma::{self, Tuning};
use crate::runtime::{Outcome, Stop, guard};
use crate::sys::{Result, kernel};

pub fn set(fd: RawFd, level: i32, name: i32, value: &[u8]) -> Outcome<()> {
    match table::kind(fd) {
        Kind::Native => guard::run(|| table::find::<native::Socket>(fd)?.set_option(fd, level, name, value)),
        Kind::Datagram if level == SOL_RDMA => datagram::with_sizes(fd, |sizes| set_size(sizes, name, value)),
        _ => anchored::set_option(fd, level, name, value),
    }
}

/// Returns the length of the value.
pub fn get(fd: RawFd, level: i32, name: i32, into: &mut [u8]) -> Outcome<usize> {
    let is_anchored = match table::kind(fd) {
        Kind::Datagram => return datagram::get_option(fd, level, name, into),
        Kind::Foreign | Kind::Native | Kind::Closing => false,
        Kind::Watched | Kind::Managed | Kind::Plain => true,
    };
    if is_anchored && level != SOL_RDMA {
        return anchored::get_option(fd, level, name, into);
    }
    if (level, name) == (SOL_RDMA, RSOCK_WINDOW) {
        return guard::run(|| Ok(copy_out(&(window(fd)? as i32).to_ne_bytes(), into)));
    }
    let route = if is_anchored && name == RDMA_ROUTE { anchored::route(fd)? } else { Route::default() };
    // Under the preload, any TCP socket answers at the level SOL_RDMA with what a lane would use.
    let answers_as_lane = level == SOL_RDMA && (is_anchored || Plan::get().is_active());
    guard::run(|| match table::find::<native::Socket>(fd) {
        Ok(socket) => socket.get_option(fd, level, name, into),
        Err(_)
            if answers_as_lane && kernel::get_int(fd, SOL_SOCKET, libc::SO_PROTOCOL) == Ok(IPPROTO_TCP) =>
        {
            Ok(get_rdma(name, &Tuning::DEFAULT, &route, into)?)
        }
        Err(stop) => Err(stop),
    })
}

fn window(fd: RawFd) -> Outcome<usize> {
    let tuning = match table::find::<native::Socket>(fd) {
        Ok(socket) => socket.tuning(),
        Err(_) => table::find::<anchored::Anchor>(fd)?.tuning(),
    };
    Ok(tuning.map_or(0, |tuning| tuning.sizes.receive_buffer.min(rdma::growth_limit())))
}

/// Carries out FIONREAD if `incoming`, and otherwise SIOCOUTQ.
pub fn queued(fd: RawFd, incoming: bool) -> Outcome<usize> {
    match table::kind(fd) {
        Kind::Native => guard::run(|| table::find::<native::Socket>(fd)?.queued(incoming)),
        // What is on a lane has reached the peer, so the kernel's count of unsent bytes is right.
        _ if !incoming => Err(Stop::Pass),
        Kind::Datagram => datagram::next_len(fd),
        _ => anchored::unread(fd),
    }
}

/// Carries out SIOCATMARK.
pub fn is_at_mark(fd: RawFd) -> Outcome<bool> {
    guard::run(|| table::find::<native::Socket>(fd)?.is_at_mark())
}

/// Makes a call that may change O_NONBLOCK or O_ASYNC, and notes the new flags.
pub fn change_flags(fd: RawFd, call: impl FnOnce() -> Result<i32>) -> Outcome<i32> {
    if table::kind(fd) == Kind::Native {
        guard::run(|| Ok(table::find::<native::Socket>(fd)?.change_flags(fd, call)?))
    } else {
        anchored::change_flags(fd, call)
    }
}
