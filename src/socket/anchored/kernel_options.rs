//! The socket options that only the kernel can honour. A socket that has one of them stays on TCP.

use std::os::fd::RawFd;

use libc::{IPPROTO_TCP, SOL_SOCKET};
use rustix::fs::OFlags;

use crate::socket::sockopt;
use crate::status::FallbackCause;
use crate::sys::{by_number, kernel};

const SO_MAX_PACING_RATE: i32 = 47;
const SO_ATTACH_BPF: i32 = 50;
const SO_TIMESTAMP_NEW: i32 = 63;
const SO_TIMESTAMPNS_NEW: i32 = 64;
const SO_TIMESTAMPING_NEW: i32 = 65;
/// A `getsockopt` that consumes bytes.
pub const TCP_ZEROCOPY_RECEIVE: i32 = 35;

/// Options that act on the kernel's own copy of the bytes. Each has its level, its name, and the greatest value at
/// which it does nothing.
const ACT_ON_BYTES: &[(i32, i32, i32, FallbackCause)] = &[
    (SOL_SOCKET, libc::SO_RCVLOWAT, 1, FallbackCause::LowWater),
    (SOL_SOCKET, libc::SO_PEEK_OFF, -1, FallbackCause::PeekOffset),
    (SOL_SOCKET, libc::SO_TIMESTAMPING, 0, FallbackCause::Timestamping),
    (SOL_SOCKET, SO_TIMESTAMPING_NEW, 0, FallbackCause::Timestamping),
    (IPPROTO_TCP, libc::TCP_REPAIR, 0, FallbackCause::Repair),
    (IPPROTO_TCP, libc::TCP_ULP, 0, FallbackCause::UpperLayer),
];
/// Options that give time stamps to a read that has room for control data.
const TIMESTAMPS: [i32; 4] = [libc::SO_TIMESTAMP, libc::SO_TIMESTAMPNS, SO_TIMESTAMP_NEW, SO_TIMESTAMPNS_NEW];
/// A program that asks for a smaller SO_RCVBUF wants its peer held back, which a lane would not do.
const LEAST_RECEIVE_BUFFER: i32 = 16 << 10;

/// Whether the option changes what a read gives as control data.
pub fn adds_control_data(level: i32, name: i32) -> bool {
    (level, name) == (IPPROTO_TCP, libc::TCP_INQ) || (level == SOL_SOCKET && TIMESTAMPS.contains(&name))
}

pub fn is_on(fd: RawFd, level: i32, name: i32) -> bool {
    kernel::get_int(fd, level, name).is_ok_and(|value| value != 0)
}

pub fn has_timestamps(fd: RawFd) -> bool {
    TIMESTAMPS.into_iter().any(|name| is_on(fd, SOL_SOCKET, name))
}

/// Asks the kernel whether the socket has an option or a flag that needs it.
pub fn needs_kernel(fd: RawFd) -> Option<FallbackCause> {
    // The kernel doubles the buffer size that it is asked for.
    if kernel::get_int(fd, SOL_SOCKET, libc::SO_RCVBUF).is_ok_and(|size| size < 2 * LEAST_RECEIVE_BUFFER) {
        return Some(FallbackCause::ReceiveBuffer);
    } else if by_number::flags(fd).is_ok_and(|flags| flags.contains(OFlags::ASYNC)) {
        return Some(FallbackCause::SignalDriven);
    }
    ACT_ON_BYTES.iter().find_map(|&(level, name, harmless, cause)| {
        kernel::get_int(fd, level, name).is_ok_and(|value| value > harmless).then_some(cause)
    })
}

/// Whether this setting needs the kernel, though [`needs_kernel`] could not find that out afterwards.
pub fn hidden_cause(level: i32, name: i32, value: &[u8]) -> Option<FallbackCause> {
    match (level, name) {
        (SOL_SOCKET, libc::SO_ATTACH_FILTER | SO_ATTACH_BPF) => Some(FallbackCause::Filter),
        (SOL_SOCKET, SO_MAX_PACING_RATE) => Some(FallbackCause::Pacing),
        // A negative time-out means that calls do not wait, but it reads back as no time-out.
        _ => (sockopt::timeout_name(level, name).is_some() && sockopt::is_negative_time(value))
            .then_some(FallbackCause::NegativeTimeout),
    }
}

/// Whether this setting needs the kernel, in a way that [`needs_kernel`] will see.
pub fn visible_cause(level: i32, name: i32, value: &[u8]) -> Option<FallbackCause> {
    let number = sockopt::parse_int(value).unwrap_or(i32::MAX);
    match (level, name) {
        (SOL_SOCKET, libc::SO_RCVBUF) => {
            (0..LEAST_RECEIVE_BUFFER).contains(&number).then_some(FallbackCause::ReceiveBuffer)
        }
        // The kernel takes a negative value for the greatest.
        (SOL_SOCKET, libc::SO_RCVLOWAT) if number < 0 => Some(FallbackCause::LowWater),
        _ => ACT_ON_BYTES
            .iter()
            .find(|option| (option.0, option.1) == (level, name) && number > option.2)
            .map(|option| option.3),
    }
}
