//! The results of one run of one case. The names are those of the JSON output.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The path that a run's bytes really took.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Path {
    /// A transport's name, or `udp`.
    pub name: String,
    /// The share of the bytes that went around the kernel's TCP and UDP.
    pub fast_share: f64,
    /// Why a part or all of them did not.
    pub reason: Option<String>,
    pub device: Option<String>,
    pub mtu: Option<u32>,
    pub traffic_class: Option<u8>,
    /// Over RDMA, the most that the server may have in flight. On TCP, the client's congestion window at the end.
    pub window_bytes: Option<u64>,
}

impl Path {
    pub fn is_rdma(&self) -> bool {
        !matches!(&*self.name, "tcp" | "udp" | "shm")
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Interval {
    /// In seconds from the start of the run.
    pub from: f64,
    pub to: f64,
    pub per_second: f64,
}

/// What a run has cost one end.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Cost {
    /// The worker's CPU time, as a percentage of one core.
    pub cpu_percent: f64,
    /// How far the counters of retransmissions and congestion have moved, for all programs on the host.
    pub counters: BTreeMap<String, u64>,
    /// `ulimit -l`, where that applies.
    pub locked_memory_limit: Option<u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Run {
    pub seconds: f64,
    pub operations: u64,
    pub per_second: f64,
    /// The part of that which the server sent.
    pub reverse_per_second: f64,
    /// The datagrams whose echo did not come.
    pub lost: u64,
    /// Each round-trip time in nanoseconds, and how often it occurred. The report has a summary in place of this.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub times: Vec<(u64, u64)>,
    pub path: Path,
    pub intervals: Vec<Interval>,
    pub client: Cost,
    pub server: Cost,
}
