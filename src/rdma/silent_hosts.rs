//! The hosts that have lately let an RDMA connect time out, so that the next connect need not wait for them too.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use crate::sys::Lock;
use crate::sys::process::PerProcess;

const REMEMBERED_FOR: Duration = Duration::from_secs(60);
const MAX_HOSTS: usize = 4096;

/// The time at which each host is forgotten.
static HOSTS: PerProcess<Lock<BTreeMap<IpAddr, Instant>>> = PerProcess::new();

pub fn remember(host: IpAddr, now: Instant) {
    let mut hosts = HOSTS.get().lock();
    hosts.retain(|_, until| *until > now);
    if hosts.len() < MAX_HOSTS {
        hosts.insert(host, now + REMEMBERED_FOR);
    }
}

pub fn has_been_silent(host: IpAddr) -> bool {
    HOSTS.get().lock().get(&host).is_some_and(|until| Instant::now() < *until)
}
