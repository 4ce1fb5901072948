//! What a worker is told to do, and what it reports. Both travel as JSON between two processes of one program.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::case::Case;
use super::figures::{Interval, Run};
use super::options::{BenchTransport, SocketOptions};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
pub enum Check {
    Sizes,
    Stream,
    SlowReader,
    HalfClose,
    Idle,
    Pool,
    ShortConnections,
    KilledPeer,
}

/// All in seconds.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Timing {
    pub seconds: f64,
    pub warm_up: f64,
    pub interval: Option<f64>,
}

impl Timing {
    pub fn of(seconds: f64) -> Self {
        Self { seconds, warm_up: (seconds / 10.0).min(1.0), interval: None }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Task {
    Serve { has_datagrams: bool },
    Measure(Vec<Case>, Timing),
    Check(Check, f64),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub transport: BenchTransport,
    /// Where the server's worker listens.
    pub address: SocketAddr,
    pub source: Option<IpAddr>,
    pub options: SocketOptions,
    pub task: Task,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    Listening(u16),
    /// The server's worker has answered a first connection.
    Connected,
    /// The measured part of a case has begun.
    Began,
    Interval(Interval),
    Ended,
    /// This follows `Ended`.
    Measured(Box<Run>),
    Done,
    Failed(String),
}

impl Event {
    pub fn print(&self) {
        crate::table::print(&(serde_json::to_string(self).unwrap_or_default() + "\n"));
    }
}
