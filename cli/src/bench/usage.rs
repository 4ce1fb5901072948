//! What a worker has used of its host, and what that host's network has had to send again.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::c_api::cpu_seconds;
use super::figures::Cost;

/// Each driver has its own names for its counters. Those about loss and congestion have one of these in them.
const TELLING_WORDS: [&str; 8] =
    ["retr", "seq", "rnr", "nak", "cnp", "duplicate", "timeout", "out_of_buffer"];

#[derive(Debug, Serialize, Deserialize)]
pub struct Usage {
    seconds: f64,
    cpu_seconds: f64,
    counters: BTreeMap<String, u64>,
    locked_memory_limit: Option<u64>,
}

fn entries(folder: &Path) -> impl Iterator<Item = (String, std::path::PathBuf)> + use<> {
    let found = fs::read_dir(folder).into_iter().flatten().flatten();
    found.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))
}

/// One of the kernel's counts in /proc/net/snmp, which has a line of names and a line of values for each protocol.
pub fn snmp_counter(protocol: &str, name: &str) -> Option<u64> {
    let text = fs::read_to_string("/proc/net/snmp").ok()?;
    let mut lines = text
        .lines()
        .filter_map(|line| line.strip_prefix(protocol)?.strip_prefix(':'))
        .map(str::split_whitespace);
    lines.next()?.zip(lines.next()?).find(|(other, _)| *other == name)?.1.parse().ok()
}

fn counters() -> BTreeMap<String, u64> {
    let mut all = BTreeMap::from_iter(
        snmp_counter("Tcp", "RetransSegs").map(|count| ("tcp/retransmits".into(), count)),
    );
    for (device, folder) in entries(Path::new("/sys/class/infiniband")) {
        let files = entries(&folder.join("ports")).flat_map(|(_, port)| entries(&port.join("hw_counters")));
        for (name, file) in
            files.filter(|(name, _)| TELLING_WORDS.iter().any(|word| name.to_lowercase().contains(word)))
        {
            let count: Option<u64> = fs::read_to_string(file).ok().and_then(|text| text.trim().parse().ok());
            *all.entry(format!("{device}/{name}")).or_default() += count.unwrap_or(0);
        }
    }
    all
}

impl Usage {
    pub fn of(pid: u32) -> Self {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        Self {
            seconds: START.elapsed().as_secs_f64(),
            cpu_seconds: cpu_seconds(pid),
            counters: counters(),
            locked_memory_limit: rsock::observed::pin_limit().map(|limit| limit as u64),
        }
    }

    pub fn since(self, earlier: &Self) -> Cost {
        let moved = |(name, count): (String, u64)| {
            Some((name.clone(), count.saturating_sub(*earlier.counters.get(&name)?)))
        };
        Cost {
            cpu_percent: 100.0 * (self.cpu_seconds - earlier.cpu_seconds)
                / (self.seconds - earlier.seconds).max(1e-9),
            counters: self.counters.into_iter().filter_map(moved).collect(),
            locked_memory_limit: self.locked_memory_limit,
        }
    }
}
