//! The numbers and value formats of socket options, for every kind of socket.

use std::os::fd::RawFd;
use std::time::Duration;

use libc::SOL_SOCKET;
use rustix::net::sockopt::Timeout;

use crate::config::Sizes;
use crate::proto::route::Route;
use crate::proto::rsocket::round_iomap_size;
use crate::rdma::{Protocol, Tuning};
use crate::sys::{Errno, Result, by_number};

pub const SOL_RDMA: i32 = 0x10000;
pub const RDMA_SQSIZE: i32 = 0;
pub const RDMA_RQSIZE: i32 = 1;
pub const RDMA_INLINE: i32 = 2;
pub const RDMA_IOMAPSIZE: i32 = 3;
pub const RDMA_ROUTE: i32 = 4;
/// An option that stock rsocket lacks. It is 0 for rsocket's protocol, and 1 for SDP.
pub const RSOCK_PROTOCOL: i32 = 0x100;

/// Another, which can only be read: the bytes that the peer may have in flight over RDMA at most, or 0 without RDMA.
pub const RSOCK_WINDOW: i32 = 0x101;

pub fn parse_int(value: &[u8]) -> Result<i32> {
    value.first_chunk().map(|bytes| i32::from_ne_bytes(*bytes)).ok_or(Errno::INVAL)
}

/// Copies as much of `value` as fits, as the kernel does, and returns how much that was.
pub fn copy_out(value: &[u8], into: &mut [u8]) -> usize {
    let len = value.len().min(into.len());
    into[..len].copy_from_slice(&value[..len]);
    len
}

/// Returns SO_RCVTIMEO or SO_SNDTIMEO, if the option is one of those under its old or its new number.
pub fn timeout_name(level: i32, name: i32) -> Option<i32> {
    const SO_RCVTIMEO_NEW: i32 = 66;
    const SO_SNDTIMEO_NEW: i32 = 67;
    match (level, name) {
        (SOL_SOCKET, libc::SO_RCVTIMEO | SO_RCVTIMEO_NEW) => Some(libc::SO_RCVTIMEO),
        (SOL_SOCKET, libc::SO_SNDTIMEO | SO_SNDTIMEO_NEW) => Some(libc::SO_SNDTIMEO),
        _ => None,
    }
}

/// Whether a `timeval` is valid and has negative seconds, which tell the kernel not to wait at all.
pub fn is_negative_time(value: &[u8]) -> bool {
    let [seconds, microseconds, ..] = value.as_chunks().0 else { return false };
    i64::from_ne_bytes(*seconds) < 0 && u64::from_ne_bytes(*microseconds) < 1_000_000
}

/// Reads SO_RCVTIMEO or SO_SNDTIMEO from the kernel's socket.
pub fn timeout(fd: RawFd, name: i32) -> Result<Option<Duration>> {
    by_number::timeout(fd, if name == libc::SO_RCVTIMEO { Timeout::Recv } else { Timeout::Send })
}

/// Sets one of the sizes at the level SOL_RDMA.
pub fn set_size(sizes: &mut Sizes, name: i32, value: &[u8]) -> Result<()> {
    let size = || parse_int(value).map(|size| (size as u32).min(Sizes::MAX_QUEUE) as u16);
    match name {
        RDMA_SQSIZE => sizes.send_queue = size()?,
        RDMA_RQSIZE => sizes.receive_queue = size()?,
        RDMA_INLINE => sizes.inline = size()?,
        RDMA_IOMAPSIZE => sizes.iomap_size = round_iomap_size(size()?),
        _ => return Err(Errno::NOPROTOOPT),
    }
    Ok(())
}

/// Reads an option at the level SOL_RDMA, and returns the length of its value.
pub fn get_rdma(name: i32, tuning: &Tuning, route: &Route, into: &mut [u8]) -> Result<usize> {
    let size = match name {
        RDMA_SQSIZE => tuning.sizes.send_queue,
        RDMA_RQSIZE => tuning.sizes.receive_queue,
        RDMA_INLINE => tuning.sizes.inline,
        RDMA_IOMAPSIZE => tuning.sizes.iomap_size,
        RSOCK_PROTOCOL => (tuning.protocol == Protocol::Sdp).into(),
        RDMA_ROUTE => return Ok(copy_out(route.fit(into.len()).ok_or(Errno::INVAL)?, into)),
        _ => return Err(Errno::NOPROTOOPT),
    };
    Ok(copy_out(&i32::from(size).to_ne_bytes(), into))
}
