//! How much shared memory the library may map, so that the program keeps the room that its limits give it.
//!
//! Three limits count: the address space, locked memory once `mlockall` locks every new mapping, and the
//! number of mappings. Of each, the library takes at most an eighth of the limit, and at most a quarter of
//! what the program has left unused.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use super::low_fd::opening_own_fds;
use super::process::{ForkGeneration, PerProcess};
use super::{Errno, Lock, Result, files};

/// The error for a mapping that would take more than the library's share.
pub const EXCEEDED: Errno = Errno::DQUOT;

const STATUS: &std::ffi::CStr = c"/proc/self/status";
/// The kernel's default for `vm.max_map_count`.
const DEFAULT_MAP_LIMIT: u64 = 65530;
/// With fewer mappings than this left, the program may need every one of them.
const LAST_MAPPINGS: u64 = 1024;
/// Counting many mappings is slow, so a count is reused for this many times as long as it took.
const COUNT_LIFE: u32 = 50;

/// What a mapping is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Lane,
    /// The status table may go on to twice the share, so that it can say why lanes have stopped.
    Status,
}

#[derive(Default)]
struct Usage {
    bytes: AtomicU64,
    mappings: AtomicU64,
    /// How many mappings the library may have, and when to count again.
    mapping_share: Lock<Option<(u64, Instant)>>,
}

static USAGE: PerProcess<Usage> = PerProcess::new();

/// One mapping's part of the share. It is given back when dropped.
pub struct Charge {
    bytes: u64,
    generation: ForkGeneration,
}

impl Charge {
    pub fn new(len: usize, purpose: Purpose) -> Result<Self> {
        opening_own_fds(|| Self::take(len, purpose))
    }

    fn take(len: usize, purpose: Purpose) -> Result<Self> {
        let (usage, bytes) = (USAGE.get(), len.next_multiple_of(page_size()) as u64);
        let (mapped, mappings) =
            (usage.bytes.fetch_add(bytes, Relaxed), usage.mappings.fetch_add(1, Relaxed));
        let charge = Self { bytes, generation: ForkGeneration::now() };
        let factor = if purpose == Purpose::Status { 2 } else { 1 };
        let byte_share = [address_share(mapped), locked_share(mapped)].into_iter().flatten().min();
        let fits = byte_share.is_none_or(|share| mapped + bytes <= share * factor)
            && mappings < usage.mapping_share(mappings) + factor - 1;
        if fits { Ok(charge) } else { Err(EXCEEDED) }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if let Some(usage) = USAGE.existing().filter(|_| self.generation.is_here()) {
            usage.bytes.fetch_sub(self.bytes, Relaxed);
            usage.mappings.fetch_sub(1, Relaxed);
        }
    }
}

/// Whether the library has mapped more than its share of an address space of `limit` bytes.
pub fn exceeds_share_of(limit: u64) -> bool {
    USAGE.existing().is_some_and(|usage| usage.bytes.load(Relaxed) > limit / 8)
}

/// The library's share of `limit`, when the whole process uses `used` and `ours` of that is the library's.
fn share(limit: u64, used: u64, ours: u64) -> u64 {
    (limit / 8).min(limit.saturating_sub(used.saturating_sub(ours)) / 4)
}

fn status_bytes(label: &str) -> u64 {
    files::number_after(STATUS, label, 10).ok().flatten().unwrap_or(0) << 10
}

fn address_share(ours: u64) -> Option<u64> {
    getrlimit(Resource::As).current.map(|limit| share(limit, status_bytes("VmSize:"), ours))
}

fn locked_share(ours: u64) -> Option<u64> {
    let limit = getrlimit(Resource::Memlock).current?;
    (are_new_mappings_locked() && !may_lock_without_limit())
        .then(|| share(limit, status_bytes("VmLck:"), ours))
}

/// No call reports `MCL_FUTURE`, but the kernel refuses to discard the pages of a locked mapping.
pub(super) fn are_new_mappings_locked() -> bool {
    // SAFETY: the kernel chooses the address, and only that new page is discarded and unmapped.
    unsafe {
        let mapped = mm::mmap_anonymous(std::ptr::null_mut(), 1, ProtFlags::empty(), MapFlags::PRIVATE);
        let Ok(page) = mapped else { return mapped == Err(Errno::AGAIN) };
        let is_locked = mm::madvise(page, 1, Advice::LinuxDontNeed) == Err(Errno::INVAL);
        let _ = mm::munmap(page, 1);
        is_locked
    }
}

/// `CAP_IPC_LOCK` lifts the limit, but only in the first user namespace, which maps every user.
fn may_lock_without_limit() -> bool {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let mut maps_every_user = false;
    let _ =
        files::for_each_line(c"/proc/self/uid_map", |line| maps_every_user |= line.ends_with(b" 4294967295"));
    let capabilities = files::number_after(STATUS, "CapEff:", 16).ok().flatten();
    maps_every_user && capabilities.is_some_and(|set| set & CAP_IPC_LOCK != 0)
}

impl Usage {
    /// Only the rule of a quarter applies here: an eighth of the usual limit is too few for a large server.
    fn mapping_share(&self, ours: u64) -> u64 {
        let (mut known, start) = (self.mapping_share.lock(), Instant::now());
        if let Some((share, _)) = known.filter(|(_, until)| start < *until) {
            return share;
        }
        let limit = files::number(c"/proc/sys/vm/max_map_count").unwrap_or(DEFAULT_MAP_LIMIT);
        let mut used = 0_u64;
        let _ = files::for_each_line(c"/proc/self/maps", |_| used += 1);
        let left = limit.saturating_sub(used.saturating_sub(ours));
        let share = if left < LAST_MAPPINGS { 0 } else { left / 4 };
        *known = Some((share, start + start.elapsed() * COUNT_LIFE));
        share
    }
}
