//! Making sockets, and taking on those that the kernel has made.

use std::os::fd::RawFd;

use super::anchored::handover;
use super::plan::{Policy, is_tcp, is_udp};
use super::{anchored, datagram, lifecycle, native};
use crate::cm::loading;
use crate::config::Transport;
use crate::runtime::{Outcome, Stop, guard};
use crate::status::{FallbackCause, totals};
use crate::sys::{descendants, process};

/// Makes a native socket. Anything but TCP over IP, or the C API's stream over AF_IB, is left to the kernel.
pub fn native(domain: i32, kind: i32, protocol: i32, policy: Policy) -> Outcome<RawFd> {
    let is_ib = domain == libc::AF_IB && policy == Policy::Api;
    if !is_tcp(if is_ib { libc::AF_INET6 } else { domain }, kind, protocol) {
        return Err(Stop::Pass);
    }
    lifecycle::on_use();
    loading::load();
    native::create(domain, kind, policy)
}

/// Makes a datagram socket. Anything but UDP over IP is left to the kernel.
pub fn datagram(domain: i32, kind: i32, protocol: i32, policy: Policy) -> Outcome<RawFd> {
    if !is_udp(domain, kind, protocol) || guard::is_inside() {
        return Err(Stop::Pass);
    }
    lifecycle::on_use();
    loading::load();
    datagram::create(domain, kind, policy)
}

/// Makes an anchored socket of one that the kernel has just made, or has just accepted from `listener`.
/// `transport` is what the program has asked for, in place of the settings.
pub fn anchor(fd: RawFd, listener: Option<RawFd>, transport: Option<Transport>) {
    if !anchored::are_lanes_disabled() {
        lifecycle::on_use();
    }
    guard::enter(|| anchored::watch(fd, listener, transport));
}

/// Takes on a socket that the C library's `accept` has just given the program.
pub fn accepted(fd: RawFd, listener: RawFd) {
    if !native::fork_scheme::adopt(listener, fd) && anchored::is_enabled() {
        anchor(fd, Some(listener), None);
    }
}

/// Takes on a descriptor that has just come over the Unix socket `channel`, if it is a socket that rsock can follow.
pub fn received(fd: RawFd, channel: RawFd, is_peek: bool) {
    let is_wanted =
        || anchored::is_enabled() && !anchored::are_lanes_disabled() && !process::skipped_fork_handlers();
    if guard::run(|| Ok(is_wanted() && handover::may_matter(fd))) == Ok(true) {
        lifecycle::on_use();
        guard::enter(|| handover::after_receiving(fd, channel, is_peek));
    }
}

/// Has `rsock run --summary` count the connections that this program has got through `exec`.
pub fn inherited() {
    let sockets = guard::within(|| Ok(totals::are_kept().then(descendants::own_sockets).unwrap_or_default()));
    for fd in sockets.unwrap_or_default() {
        lifecycle::on_use();
        guard::enter(|| handover::count_in_summary(fd, FallbackCause::Exec));
    }
}
