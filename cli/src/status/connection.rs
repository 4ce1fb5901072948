//! What `rsock status` reports of one connection.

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
    /// The TCP counts are unknown for a socket in another network namespace.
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
    /// The bytes moved on the fast path, and those moved on TCP.
    pub fn totals(&self) -> [u64; 2] {
        [
            self.fast_received.saturating_add(self.fast_sent),
            self.tcp_received.unwrap_or(0) + self.tcp_sent.unwrap_or(0),
        ]
    }
}
