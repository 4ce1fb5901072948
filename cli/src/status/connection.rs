//! What `rsock status` finds: connections, and what each process has counted.

use serde::Serialize;

/// One row of the output. The fields have the names of the JSON output.
#[derive(Debug, Default, Serialize)]
pub struct Connection {
    pub pid: u32,
    pub program: String,
    pub inode: u64,
    pub local: String,
    pub peer: String,
    pub path: String,
    pub device: Option<String>,
    pub fast_received: u64,
    pub fast_sent: u64,
    /// The TCP counts are unknown for a socket that has been reset, or is in another network namespace.
    pub tcp_received: Option<u64>,
    pub tcp_sent: Option<u64>,
    pub reason_code: Option<String>,
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fast_bytes_per_second: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tcp_bytes_per_second: Option<u64>,
}

impl Connection {
    /// The kind of lane that a connection on TCP has had, going by whether its ends have the same address.
    pub fn last_fast_path(&self) -> &'static str {
        let [local, peer] =
            [&self.local, &self.peer].map(|end| end.parse::<std::net::SocketAddr>().ok().map(|end| end.ip()));
        if local == peer || peer.is_some_and(|peer| peer.is_loopback()) { "shm" } else { "rdma" }
    }

    /// The bytes moved on the fast path, and those moved on TCP.
    pub fn totals(&self) -> [u64; 2] {
        [
            self.fast_received.saturating_add(self.fast_sent),
            self.tcp_received.unwrap_or(0) + self.tcp_sent.unwrap_or(0),
        ]
    }
}

/// How often an event has happened in one process, on one path or for one reason.
#[derive(Debug, Default)]
pub struct Counter {
    pub event: String,
    pub path: String,
    pub reason: String,
    pub count: u64,
    pub bytes: u64,
}

#[derive(Debug, Default)]
pub struct Counters {
    pub pid: u32,
    /// This tells the process from an earlier one with its pid.
    pub started_at: u64,
    pub program: String,
    pub all: Vec<Counter>,
}

#[derive(Debug, Default)]
pub struct Snapshot {
    pub connections: Vec<Connection>,
    pub counters: Vec<Counters>,
}
