//! The socket options that only the kernel can honour. A socket that has one of them stays on TCP.

use std::os::fd::RawFd;

use libc::{IPPROTO_TCP, SOL_SOCKET};
use rustix::fs::OFlags;

use crate::socket::sockopt;
use crate::sys::{by_number, kernel};

const SO_MAX_PACING_RATE: i32 = 47;
const SO_ATTACH_BPF: i32 = 50;
const SO_ZEROCOPY: i32 = 60;
const SO_TIMESTAMP_NEW: i32 = 63;
const SO_TIMESTAMPNS_NEW: i32 = 64;
const SO_TIMESTAMPING_NEW: i32 = 65;
/// A `getsockopt` that consumes bytes.
pub const TCP_ZEROCOPY_RECEIVE: i32 = 35;

/// Options that act on the kernel's own copy of the bytes. Each has its level, its name, and the greatest value at
/// which it does nothing.
const ACT_ON_BYTES: &[(i32, i32, i32)] = &[
    (SOL_SOCKET, libc::SO_RCVLOWAT, 1),
    (SOL_SOCKET, libc::SO_PEEK_OFF, -1),
    (SOL_SOCKET, libc::SO_TIMESTAMPING, 0),
    (SOL_SOCKET, SO_TIMESTAMPING_NEW, 0),
    (SOL_SOCKET, SO_ZEROCOPY, 0),
    (IPPROTO_TCP, libc::TCP_REPAIR, 0),
    (IPPROTO_TCP, libc::TCP_ULP, 0),
];
/// Options that act on the kernel's packets, whatever their value.
const ACT_ON_PACKETS: &[i32] = &[libc::SO_ATTACH_FILTER, SO_ATTACH_BPF, SO_MAX_PACING_RATE];
/// Options that matter only to a read that has room for control data.
pub const ADD_CONTROL_DATA: &[(i32, i32)] = &[
    (SOL_SOCKET, libc::SO_TIMESTAMP),
    (SOL_SOCKET, libc::SO_TIMESTAMPNS),
    (SOL_SOCKET, SO_TIMESTAMP_NEW),
    (SOL_SOCKET, SO_TIMESTAMPNS_NEW),
    (IPPROTO_TCP, libc::TCP_INQ),
];
/// A program that asks for a smaller SO_RCVBUF wants its peer held back, which a lane would not do.
const LEAST_RECEIVE_BUFFER: i32 = 16 << 10;

pub fn has_control_data_option(fd: RawFd) -> bool {
    ADD_CONTROL_DATA
        .iter()
        .any(|(level, name)| kernel::get_int(fd, *level, *name).is_ok_and(|value| value != 0))
}

/// Asks the kernel whether the socket has an option or a flag that needs it.
pub fn needs_kernel(fd: RawFd) -> bool {
    let is_set = |(level, name, harmless): &(i32, i32, i32)| {
        kernel::get_int(fd, *level, *name).is_ok_and(|value| value > *harmless)
    };
    // The kernel doubles the buffer size that it is asked for.
    kernel::get_int(fd, SOL_SOCKET, libc::SO_RCVBUF).is_ok_and(|size| size < 2 * LEAST_RECEIVE_BUFFER)
        || ACT_ON_BYTES.iter().any(is_set)
        || by_number::flags(fd).is_ok_and(|flags| flags.contains(OFlags::ASYNC))
}

/// Whether this setting needs the kernel, though [`needs_kernel`] could not find that out afterwards.
pub fn is_hidden(level: i32, name: i32, value: &[u8]) -> bool {
    // A negative time-out means that calls do not wait, but it reads back as no time-out.
    (sockopt::timeout_name(level, name).is_some() && sockopt::is_negative_time(value))
        || (level == SOL_SOCKET && ACT_ON_PACKETS.contains(&name))
}

/// Whether this setting needs the kernel, in a way that [`needs_kernel`] will see.
pub fn is_visible(level: i32, name: i32, value: &[u8]) -> bool {
    let number = sockopt::parse_int(value).unwrap_or(i32::MAX);
    match (level, name) {
        (SOL_SOCKET, libc::SO_RCVBUF) => (0..LEAST_RECEIVE_BUFFER).contains(&number),
        // The kernel takes a negative value for the greatest.
        (SOL_SOCKET, libc::SO_RCVLOWAT) if number < 0 => true,
        _ => ACT_ON_BYTES.iter().any(|option| (option.0, option.1) == (level, name) && number > option.2),
    }
}
