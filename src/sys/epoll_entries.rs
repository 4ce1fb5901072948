//! Which one-shot entries of an epoll set have fired. The kernel shows that only in /proc.

use std::collections::BTreeMap;
use std::os::fd::RawFd;

use super::{files, low_fd};

/// The kernel clears all but these bits of an entry's events when it fires.
const FLAGS: u32 = (libc::EPOLLONESHOT | libc::EPOLLET | libc::EPOLLWAKEUP | libc::EPOLLEXCLUSIVE) as u32;

/// The descriptor numbers under which every entry of the set has fired, and has not been armed since.
pub fn list(set: RawFd) -> Vec<RawFd> {
    let parse = |line: &[u8]| {
        let mut words = str::from_utf8(line.strip_prefix(b"tfd:")?).ok()?.split_whitespace();
        Some((words.next()?.parse::<RawFd>().ok()?, u32::from_str_radix(words.nth(1)?, 16).ok()?))
    };
    let mut events_by_number = BTreeMap::new();
    let visit = |line: &[u8]| {
        if let Some((fd, events)) = parse(line) {
            *events_by_number.entry(fd).or_insert(0) |= events;
        }
    };
    match low_fd::opening_own_fds(|| files::for_each_line(format!("/proc/thread-self/fdinfo/{set}"), visit)) {
        Ok(()) => events_by_number
            .into_iter()
            .filter(|(_, events)| events & !FLAGS == 0)
            .map(|(fd, _)| fd)
            .collect(),
        Err(_) => Vec::new(),
    }
}
