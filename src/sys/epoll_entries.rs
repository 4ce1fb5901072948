//! The entries of an epoll set. The kernel shows them only in /proc.

use std::collections::BTreeMap;
use std::os::fd::RawFd;

use super::{Result, files, low_fd};

/// The kernel clears all but these bits of an entry's events when it fires.
const FLAGS: u32 = (libc::EPOLLONESHOT | libc::EPOLLET | libc::EPOLLWAKEUP | libc::EPOLLEXCLUSIVE) as u32;

/// Gives `visit` the descriptor number, the events and the data of each entry.
pub fn for_each(set: RawFd, mut visit: impl FnMut(RawFd, u32, u64)) -> Result<()> {
    let parse = |line: &[u8]| {
        let mut words = str::from_utf8(line.strip_prefix(b"tfd:")?).ok()?.split_whitespace();
        let fd = words.next()?.parse().ok()?;
        let events = u32::from_str_radix(words.nth(1)?, 16).ok()?;
        Some((fd, events, u64::from_str_radix(words.nth(1)?, 16).ok()?))
    };
    let visit_line = |line: &[u8]| {
        if let Some((fd, events, data)) = parse(line) {
            visit(fd, events, data);
        }
    };
    low_fd::opening_own_fds(|| files::for_each_line(format!("/proc/thread-self/fdinfo/{set}"), visit_line))
}

/// The descriptor numbers under which every entry of the set has fired, and has not been armed since.
pub fn fired(set: RawFd) -> Vec<RawFd> {
    let mut events_by_number = BTreeMap::new();
    match for_each(set, |fd, events, _| *events_by_number.entry(fd).or_insert(0) |= events) {
        Ok(()) => events_by_number
            .into_iter()
            .filter(|(_, events)| events & !FLAGS == 0)
            .map(|(fd, _)| fd)
            .collect(),
        Err(_) => Vec::new(),
    }
}
