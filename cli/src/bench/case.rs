//! What is measured: a test, with its message size, streams, direction and pace.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::options::BenchTransport;

pub const SMALL: u32 = 64;
pub const LARGE: u32 = 64 << 10;
pub const MAX_SIZE: u32 = 64 << 20;
/// The most that a datagram rsocket carries over IPv6.
pub const MAX_DATAGRAM: u32 = 2020;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Test {
    /// Round trips, of 64 B by default
    Latency,
    /// Writes in a second, of 64 B by default
    Writes,
    /// Gigabits in a second, in writes of 64 KiB by default
    Throughput,
    /// Connections in a second, each with one round trip
    Connect,
    /// As throughput, by direct placement. It needs the transport rsocket
    Riowrite,
    /// Round trips of datagrams, by UDP under the transport tcp and by RDMA under rsocket
    Datagram,
}

impl Test {
    pub fn default_size(self) -> u32 {
        match self {
            Self::Connect => 1,
            Self::Latency | Self::Writes | Self::Datagram => SMALL,
            Self::Throughput | Self::Riowrite => LARGE,
        }
    }

    pub fn has_latency(self) -> bool {
        matches!(self, Self::Latency | Self::Datagram)
    }

    pub fn is_about_bytes(self) -> bool {
        matches!(self, Self::Throughput | Self::Riowrite)
    }

    pub fn runs_on(self, transport: BenchTransport) -> bool {
        match self {
            Self::Riowrite => transport == BenchTransport::Rsocket,
            Self::Datagram => matches!(transport, BenchTransport::Tcp | BenchTransport::Rsocket),
            _ => true,
        }
    }

    /// The name of the test's headline figure.
    pub fn figure(self) -> &'static str {
        match self {
            Self::Latency => "round trips/s",
            Self::Writes => "writes/s",
            Self::Throughput => "writes (Gb/s)",
            Self::Connect => "connects/s",
            Self::Riowrite => "riowrite (Gb/s)",
            Self::Datagram => "datagram trips/s",
        }
    }
}

/// Who sends, in a test whose bytes go one way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Forward,
    Reverse,
    /// Each way has its own streams.
    Both,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Case {
    pub test: Test,
    pub size: u32,
    pub streams: u32,
    pub direction: Direction,
    /// The operations in a second that the client's streams start together, if they are paced.
    pub rate: Option<f64>,
}

impl Case {
    /// The test as it is run without options.
    pub fn plain(test: Test) -> Self {
        Self { test, size: test.default_size(), streams: 1, direction: Direction::Forward, rate: None }
    }

    /// The four tests that run by default.
    pub fn defaults() -> [Self; 4] {
        [Test::Latency, Test::Writes, Test::Throughput, Test::Connect].map(Self::plain)
    }

    pub fn label(&self) -> String {
        let size = if self.test == Test::Connect { String::new() } else { size_text(self.size.into()) + " " };
        size + self.test.figure()
    }

    pub fn gigabits(&self, per_second: f64) -> f64 {
        per_second * f64::from(self.size) * 8.0 / 1e9
    }

    /// Turns operations in a second into the headline figure.
    pub fn headline(&self, per_second: f64) -> f64 {
        if self.test.is_about_bytes() { self.gigabits(per_second) } else { per_second }
    }

    pub fn headline_text(&self, per_second: f64) -> String {
        format!("{:.*}", if self.test.is_about_bytes() { 3 } else { 0 }, self.headline(per_second))
    }
}

/// Writes a size exactly, in the largest unit that divides it.
pub fn size_text(bytes: u64) -> String {
    let unit = [(20, "MiB"), (10, "KiB")]
        .into_iter()
        .find(|(shift, _)| bytes > 0 && bytes.trailing_zeros() >= *shift);
    let (shift, name) = unit.unwrap_or((0, "B"));
    format!("{} {name}", bytes >> shift)
}
