//! Totals that only grow. Processes and their connections come and go, so each look adds what is new since the last one,
//! and a file remembers what that was.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rsock::observed::counters::Event;
use serde::{Deserialize, Serialize};

use super::connection::{Connection, Counters, Snapshot};

const VERSION: u32 = 1;
/// Past this many totals, further programs are counted under the name `other`.
const MOST_TOTALS: usize = 10_000;
/// The name of the totals of bytes. The others have those of their events.
pub const BYTES: &str = "bytes";

/// The words of a key are joined by this, which no name that `rsock status` reads can contain.
const SEPARATOR: &str = "\t";

/// What has been counted of one process.
#[derive(Default, Serialize, Deserialize)]
struct Counted {
    /// The count and the bytes of each of its counters.
    counters: BTreeMap<String, [u64; 2]>,
    /// The bytes on and off the fast path of each open connection, by its inode.
    open: BTreeMap<u64, [u64; 2]>,
    /// The same for connections that went just before the last look, and that the process had yet to count.
    owed: [u64; 2],
}

#[derive(Serialize, Deserialize)]
pub struct Totals {
    version: u32,
    /// Each key has a name, a program, a path and a reason.
    totals: BTreeMap<String, u64>,
    /// Each key has a pid and a start time.
    processes: BTreeMap<String, Counted>,
}

impl Default for Totals {
    fn default() -> Self {
        Self { version: VERSION, totals: BTreeMap::new(), processes: BTreeMap::new() }
    }
}

impl Totals {
    /// Each total of this name, with its program, path and reason.
    pub fn named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = ([&'a str; 3], u64)> {
        self.totals.iter().filter_map(
            move |(key, total)| match key.split(SEPARATOR).collect::<Vec<_>>()[..] {
                [own, program, path, reason] if own == name => Some(([program, path, reason], *total)),
                _ => None,
            },
        )
    }

    fn add(&mut self, words: [&str; 4], more: u64) {
        if more > 0 {
            let mut key = words.join(SEPARATOR);
            if self.totals.len() >= MOST_TOTALS && !self.totals.contains_key(&key) {
                key =
                    [words[0], "other", if words[2] == "tcp" { "tcp" } else { "other" }, ""].join(SEPARATOR);
            }
            let total = self.totals.entry(key).or_default();
            *total = total.saturating_add(more);
        }
    }

    fn add_process(
        &mut self,
        process: &Counters,
        connections: &[&Connection],
        mut before: Counted,
    ) -> Counted {
        let mut now = Counted::default();
        for row in connections {
            let (bytes, last) = (row.totals(), before.open.remove(&row.inode).unwrap_or_default());
            let fast_path = if row.path != "tcp" { &row.path } else { row.last_fast_path() };
            let reason = row.reason_code.as_deref().unwrap_or("not_busy");
            self.add([BYTES, &process.program, fast_path, ""], bytes[0].saturating_sub(last[0]));
            self.add([BYTES, &process.program, "tcp", reason], bytes[1].saturating_sub(last[1]));
            now.open.insert(row.inode, [0, 1].map(|path| bytes[path].max(last[path])));
        }
        // A process counts the whole of a connection at its end, so the part that has been added already is taken off.
        now.owed =
            [0, 1].map(|path| before.open.values().fold(0, |sum, bytes| bytes[path].saturating_add(sum)));
        for counter in &process.all {
            let key = [&*counter.event, &counter.path, &counter.reason].join(SEPARATOR);
            let mut last = before.counters.remove(&key).unwrap_or_default();
            // The counters start again after `exec`.
            if counter.count < last[0] || counter.bytes < last[1] {
                last = [0; 2];
            }
            let (mut bytes, path) = (counter.bytes - last[1], usize::from(counter.path == "tcp"));
            for owed in [&mut before.owed[path], &mut now.owed[path]] {
                let paid = bytes.min(*owed);
                (*owed, bytes) = (*owed - paid, bytes - paid);
            }
            self.add(
                [&counter.event, &process.program, &counter.path, &counter.reason],
                counter.count - last[0],
            );
            self.add([BYTES, &process.program, &counter.path, &counter.reason], bytes);
            now.counters.insert(key, [counter.count, counter.bytes]);
        }
        // A process hides its table while it is out of descriptors.
        now.counters.append(&mut before.counters);
        now
    }

    pub fn update(&mut self, snapshot: &Snapshot) {
        let mut by_pid = BTreeMap::<u32, Vec<&Connection>>::new();
        snapshot.connections.iter().for_each(|row| by_pid.entry(row.pid).or_default().push(row));
        let mut earlier = std::mem::take(&mut self.processes);
        for process in &snapshot.counters {
            let key = format!("{}{SEPARATOR}{}", process.pid, process.started_at);
            let connections = by_pid.remove(&process.pid).unwrap_or_default();
            let counted = self.add_process(process, &connections, earlier.remove(&key).unwrap_or_default());
            self.processes.insert(key, counted);
        }
    }
}

/// The events that have totals, with the name and the help of each one's series.
pub const EVENTS: [(Event, &str, &str); 3] = [
    (
        Event::Ended,
        "rsock_closed_connections_total",
        "Connections that have ended, by the path that they ended on.",
    ),
    (
        Event::Fallback,
        "rsock_fallbacks_total",
        "Times that a connection went from a fast path to TCP, failovers aside.",
    ),
    (
        Event::Failover,
        "rsock_failovers_total",
        "Times that a connection went to TCP because its RDMA path failed.",
    ),
];

/// The file that remembers the totals. It is locked for as long as this exists.
pub struct StateFile {
    path: PathBuf,
    _lock: File,
}

impl StateFile {
    /// Each user has a file of their own, since each sees other processes.
    pub fn default_path() -> Option<PathBuf> {
        let absolute = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let cache = || absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")));
        // A home folder may be shared between hosts.
        let name = format!(
            "rsock/totals-{}.json",
            rustix::system::uname().nodename().to_string_lossy().replace('/', "_")
        );
        if rustix::process::geteuid().is_root() {
            Some("/run/rsock-totals.json".into())
        } else {
            Some(cache()?.join(name))
        }
    }

    pub fn open(path: &Path) -> Result<(Self, Totals)> {
        fs::create_dir_all(path.parent().context("it is not a file's name")?)?;
        let lock = File::create(path.with_added_extension("lock"))?;
        lock.lock()?;
        let totals: Totals = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Totals::default(),
            bytes => serde_json::from_slice(&bytes?)
                .context("it does not hold rsock's totals; remove it to start again")?,
        };
        ensure!(totals.version == VERSION, "a newer rsock has written it");
        Ok((Self { path: path.into(), _lock: lock }, totals))
    }

    pub fn save(self, totals: &Totals) -> Result<()> {
        use std::os::unix::fs::OpenOptionsExt;
        let draft = self.path.with_added_extension("new");
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        std::io::Write::write_all(&mut file, &serde_json::to_vec(totals)?)?;
        Ok(fs::rename(draft, &self.path)?)
    }
}

#[cfg(test)]
mod tests {
    use super::super::connection::Counter;
    use super::*;

    /// One process, with the bytes of each open connection by inode, and the count and bytes of those that have ended.
    fn snapshot(started_at: u64, open: &[(u64, u64)], [count, bytes]: [u64; 2]) -> Snapshot {
        let row = |&(inode, fast_sent): &(u64, u64)| Connection {
            inode,
            fast_sent,
            path: "shm".into(),
            ..Connection::default()
        };
        let all =
            vec![Counter { event: "ended".into(), path: "shm".into(), count, bytes, ..Counter::default() }];
        Snapshot {
            connections: open.iter().map(row).collect(),
            counters: vec![Counters { started_at, all, ..Counters::default() }],
        }
    }

    #[test]
    fn each_byte_counts_once_whatever_comes_and_goes_between_looks() {
        let steps = [
            (snapshot(1, &[(7, 100)], [0, 0]), [0, 100]),
            (snapshot(1, &[(7, 150), (8, 10)], [0, 0]), [0, 160]),
            // One has ended after 20 more, and one that was never seen after 1,000.
            (snapshot(1, &[(8, 10)], [2, 1170]), [2, 1180]),
            // This look falls between a close and its count.
            (snapshot(1, &[], [2, 1170]), [2, 1180]),
            (snapshot(1, &[], [3, 1185]), [3, 1185]),
            // The process has made an exec, and then another has taken its pid.
            (snapshot(1, &[], [1, 5]), [4, 1190]),
            (snapshot(2, &[(7, 1)], [1, 5]), [5, 1196]),
            (Snapshot::default(), [5, 1196]),
        ];
        let mut totals = Totals::default();
        for (snapshot, expected) in steps {
            totals.update(&snapshot);
            totals = serde_json::from_str(&serde_json::to_string(&totals).unwrap()).unwrap();
            assert_eq!(
                ["ended", BYTES].map(|name| totals.named(name).map(|(_, total)| total).sum::<u64>()),
                expected
            );
        }
    }
}
