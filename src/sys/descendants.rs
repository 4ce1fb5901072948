//! Which sockets a process's recent descendants hold. The kernel does not say who holds a socket, so this reads the
//! descriptors of every process that has started since a given moment. That covers a grandchild whose parent has ended.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use rustix::fs::{Dir, readlinkat};
use rustix::time::{ClockId, clock_gettime};

use super::{Errno, Result, files, low_fd, process};

/// Process ids cannot go round once in less than this, so until then the old ones need not be read.
const IDS_LAST: Duration = Duration::from_millis(250);
/// /proc counts in these, on every architecture that rsock runs on.
const TICKS_PER_SECOND: u64 = 100;

/// A moment before a child is made.
#[derive(Clone, Copy)]
pub struct Moment {
    at: Instant,
    ticks: u64,
    last_id: Option<u64>,
}

fn last_id() -> Option<u64> {
    files::number(c"/proc/sys/kernel/ns_last_pid")
}

/// The fields of /proc/ID/stat that matter here.
struct Stat {
    parent: u64,
    has_ended: bool,
    start_ticks: u64,
}

impl Stat {
    fn of(id: u64) -> Option<Self> {
        let mut bytes = [0; 1024];
        let len = rustix::io::read(files::open(format!("/proc/{id}/stat")).ok()?, &mut bytes).ok()?;
        let after_name = bytes[..len].rsplit(|byte| *byte == b')').next()?;
        let fields: Vec<_> = str::from_utf8(after_name).ok()?.split_whitespace().collect();
        let number = |index: usize| fields.get(index)?.parse().ok();
        let has_ended = fields.first() == Some(&"Z") && number(17)? <= 1;
        Some(Self { parent: number(1)?, has_ended, start_ticks: number(19)? })
    }
}

fn numbers_in(folder: &mut Dir) -> Result<Vec<u64>> {
    let parse = |entry: Result<rustix::fs::DirEntry>| {
        entry.map(|entry| entry.file_name().to_str().ok()?.parse().ok())
    };
    folder.map(parse).filter_map(Result::transpose).collect()
}

/// The descriptor and the inode of each of a process's sockets.
fn sockets_of(id: impl Display) -> Result<Vec<(RawFd, u64)>> {
    let (mut folder, mut sockets) = (Dir::new(files::open(format!("/proc/{id}/fd"))?)?, Vec::new());
    for fd in numbers_in(&mut folder)? {
        match readlinkat(folder.fd()?, fd.to_string(), Vec::new()) {
            Ok(target) => {
                let inode =
                    target.to_str().ok().and_then(|text| text.strip_prefix("socket:[")?.strip_suffix(']'));
                sockets.extend(inode.and_then(|inode| Some((fd as RawFd, inode.parse().ok()?))));
            }
            Err(Errno::NOENT) => {}
            Err(errno) => return Err(errno),
        }
    }
    Ok(sockets)
}

pub fn own_sockets() -> Vec<RawFd> {
    sockets_of("self").unwrap_or_default().into_iter().map(|(fd, _)| fd).collect()
}

impl Moment {
    /// `None` if /proc is missing, or is that of another PID namespace.
    pub fn now() -> Option<Self> {
        let own_id = readlinkat(rustix::fs::CWD, c"/proc/self", Vec::new()).ok()?;
        (own_id.to_str().ok()?.parse() == Ok(process::pid())).then_some(())?;
        let time = clock_gettime(ClockId::Boottime);
        let ticks =
            time.tv_sec as u64 * TICKS_PER_SECOND + time.tv_nsec as u64 * TICKS_PER_SECOND / 1_000_000_000;
        Some(Self { at: Instant::now(), ticks, last_id: low_fd::opening_own_fds(last_id) })
    }

    fn later_processes(self) -> Result<Vec<(u64, Stat)>> {
        let ids = numbers_in(&mut Dir::new(files::open(c"/proc")?)?)?;
        let range =
            self.last_id.zip(last_id()).filter(|(then, now)| then <= now && self.at.elapsed() < IDS_LAST);
        let may_be_later =
            |id: &u64| *id != process::pid() as u64 && range.is_none_or(|(then, _)| *id > then);
        let all = ids.into_iter().filter(may_be_later).filter_map(|id| Some((id, Stat::of(id)?)));
        Ok(all.filter(|(_, stat)| stat.start_ticks >= self.ticks).collect())
    }

    /// Whether a process's line of parents leads to this one, or to the one that takes in orphans.
    fn may_descend(self, stat: &Stat) -> bool {
        let is_ours = stat.parent == 1 || stat.parent == process::pid() as u64;
        let is_later = |parent: &Stat| parent.start_ticks >= self.ticks;
        is_ours
            || (stat.parent != 0
                && Stat::of(stat.parent).is_none_or(|parent| is_later(&parent) && self.may_descend(&parent)))
    }

    /// The inodes of the sockets that later processes hold. `None` if a descendant may hold others.
    pub fn sockets_held_since(self) -> Option<BTreeSet<u64>> {
        low_fd::opening_own_fds(|| {
            let (mut inodes, mut seen) = (BTreeSet::new(), BTreeSet::new());
            // A holder may fork and end while the others are read, so the list is read until it has no new
            // descendant. On a busy host it would never be without new processes.
            for round in 0..4 {
                let mut processes = self.later_processes().ok()?;
                processes.retain(|(id, _)| seen.insert(*id));
                for (id, stat) in processes.iter().filter(|(_, stat)| !stat.has_ended) {
                    match sockets_of(id) {
                        Ok(sockets) => inodes.extend(sockets.into_iter().map(|(_, inode)| inode)),
                        Err(Errno::NOENT | Errno::SRCH) => {}
                        Err(_) if self.may_descend(stat) => return None,
                        Err(_) => {}
                    }
                }
                if round > 0 && !processes.iter().any(|(_, stat)| self.may_descend(stat)) {
                    return Some(inodes);
                }
            }
            None
        })
    }
}
