//! `TCP_INFO`, with the bytes that took the lane counted in. Programs meter connections by it, and look for idle ones.
//!
//! The counts of segments and the estimates of the path stay those of the TCP connection.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;

use super::anchor::Anchor;
use crate::lane::Way;
use crate::sys::{Result, clock, kernel};

// These are offsets in the kernel's `struct tcp_info`. The C library's version ends before the counters of bytes.
const LAST_DATA_SENT: usize = 44;
const LAST_DATA_RECEIVED: usize = 52;
const LAST_ACK_RECEIVED: usize = 56;
const BYTES_ACKED: usize = 120;
const BYTES_RECEIVED: usize = 128;
const BYTES_SENT: usize = 200;

/// Borrows one field, unless the program's buffer ends before it.
fn field<const N: usize>(info: &mut [u8], offset: usize) -> Option<&mut [u8; N]> {
    info.get_mut(offset..)?.first_chunk_mut()
}

/// Returns the length of the value.
pub fn tcp_info(anchor: &Anchor, fd: RawFd, into: &mut [u8]) -> Result<usize> {
    let unread = anchor.lane().map_or(0, |lane| lane.unread_on_lane()) as u64;
    let len = kernel::get_option(fd, libc::IPPROTO_TCP, libc::TCP_INFO, into)?;
    let (info, traffic) = (&mut into[..len], &anchor.traffic);
    let [received, sent] = traffic.status_row.fast();
    // The kernel has counted the bytes that were resent.
    let sent = sent.saturating_sub(traffic.resent.load(Relaxed));
    // Lane bytes count as acknowledged, so the bytes before them must too, though the kernel's ACK for those is delayed.
    if let Some(before) = anchor
        .lane()
        .and_then(|lane| lane.sent_before_round())
        .filter(|_| traffic.resent.load(Relaxed) == 0 && sent > 0)
    {
        traffic.least_totals[1].fetch_max(before + sent, Relaxed);
    }
    let [least_received, least_sent] = [0, 1].map(|way| traffic.least_totals[way].load(Relaxed));
    let counts = [
        // The side that connected counts its SYN as a byte that was acknowledged.
        (BYTES_ACKED, sent, least_sent + u64::from(anchor.is_client)),
        (BYTES_SENT, sent + traffic.forgotten.load(Relaxed), least_sent),
        (BYTES_RECEIVED, received + unread, least_received),
    ];
    // A refill has connected the socket anew, and so has added a SYN that an accepted socket never sent.
    if let Some(acked) =
        field(info, BYTES_ACKED).filter(|_| traffic.is_refilled.load(Relaxed) && !anchor.is_client)
    {
        *acked = u64::from_ne_bytes(*acked).saturating_sub(1).to_ne_bytes();
    }
    for (offset, on_lane, least) in counts {
        if let Some(count) = field(info, offset) {
            *count = (u64::from_ne_bytes(*count) + on_lane).max(least).to_ne_bytes();
        }
    }
    let now = clock::coarse_millis();
    let last_sent = traffic.last_on_lane(Way::Out);
    let last_received = if unread > 0 { Some(now) } else { traffic.last_on_lane(Way::In) };
    let times = [
        (LAST_DATA_SENT, last_sent),
        (LAST_DATA_RECEIVED, last_received),
        (LAST_ACK_RECEIVED, last_sent.max(last_received)),
    ];
    for (offset, time) in times {
        if let Some((age, time)) = field(info, offset).zip(time) {
            *age = (now.saturating_sub(time).min(u32::from_ne_bytes(*age).into()) as u32).to_ne_bytes();
        }
    }
    Ok(len)
}
