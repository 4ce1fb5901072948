//! The choices that the command and its workers share: the transport, and the length of each test.

use std::env;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use clap::ValueEnum;
use rsock::config::{STRICT_VARIABLE, TRANSPORT_VARIABLE, Transport};

pub const MAX_SECONDS: f64 = 600.0;

pub fn parse_seconds(text: &str) -> Result<f64, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.01..=MAX_SECONDS).contains(seconds));
    seconds.ok_or(format!("expected a number from 0.01 to {MAX_SECONDS}"))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum BenchTransport {
    /// Kernel TCP
    Tcp,
    /// rsock's shared-memory lanes, on one host
    Shm,
    /// rsock's RDMA lanes. Both ends need the same key, or RSOCK_TRUST
    Rdma,
    /// rsock's native connections
    Rsocket,
    /// rsock's native connections in SDP
    Sdp,
    /// rdma-core's own librspreload.so
    Stock,
}

impl BenchTransport {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => Transport::Tcp.name(),
            Self::Shm => Transport::Shm.name(),
            Self::Rdma => Transport::Rdma.name(),
            Self::Rsocket => Transport::Rsocket.name(),
            Self::Sdp => Transport::Sdp.name(),
            Self::Stock => "stock",
        }
    }

    /// A worker with this transport's preload and no other.
    pub fn worker(self, address: SocketAddr) -> Result<Command> {
        let mut command = Command::new(env::current_exe()?);
        command.args(["bench-worker", self.name(), &address.to_string()]).stdin(Stdio::null());
        match self {
            Self::Tcp => command.env_remove("LD_PRELOAD"),
            Self::Stock => command.env("LD_PRELOAD", find_stock()?),
            Self::Shm | Self::Rdma | Self::Rsocket | Self::Sdp => (command
                .env("LD_PRELOAD", crate::preload::find()?))
            .envs([(TRANSPORT_VARIABLE, self.name()), (STRICT_VARIABLE, "1")]),
        };
        Ok(command)
    }
}

fn find_stock() -> Result<PathBuf> {
    let folders =
        [format!("/usr/lib/{}-linux-gnu", env::consts::ARCH), "/usr/lib64".into(), "/usr/lib".into()];
    let mut places = folders.iter().map(|folder| PathBuf::from(folder).join("rsocket/librspreload.so"));
    places.find(|path| path.exists()).context("rdma-core's librspreload.so is not installed")
}
