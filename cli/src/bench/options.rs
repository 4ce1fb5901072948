//! The choices that the command and its workers share: the transport, its options, and the length of each test.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use clap::ValueEnum;
use rsock::config::{STRICT_VARIABLE, TRANSPORT_VARIABLE, Transport};
use serde::{Deserialize, Serialize};

pub const MAX_SECONDS: f64 = 86_400.0;

pub fn parse_seconds(text: &str) -> Result<f64, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.01..=MAX_SECONDS).contains(seconds));
    seconds.ok_or(format!("expected a number from 0.01 to {MAX_SECONDS}"))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BenchTransport {
    /// Kernel TCP
    Tcp,
    /// Whatever `rsock run` would use, by the settings at each end
    Auto,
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
            Self::Auto => Transport::Auto.name(),
            Self::Shm => Transport::Shm.name(),
            Self::Rdma => Transport::Rdma.name(),
            Self::Rsocket => Transport::Rsocket.name(),
            Self::Sdp => Transport::Sdp.name(),
            Self::Stock => "stock",
        }
    }

    /// Whether its connections are RDMA connections from the start.
    pub fn is_native(self) -> bool {
        matches!(self, Self::Rsocket | Self::Sdp | Self::Stock)
    }

    /// This program, with this transport's preload and no other.
    pub fn command(self) -> Result<Command> {
        let mut command = Command::new(env::current_exe()?);
        match self {
            Self::Tcp => command.env_remove("LD_PRELOAD"),
            Self::Auto => command.env("LD_PRELOAD", crate::preload::find()?),
            Self::Stock => command.env("LD_PRELOAD", find_stock()?),
            Self::Shm | Self::Rdma | Self::Rsocket | Self::Sdp => (command
                .env("LD_PRELOAD", crate::preload::find()?))
            .envs([(TRANSPORT_VARIABLE, self.name()), (STRICT_VARIABLE, "1")]),
        };
        Ok(command)
    }
}

/// The options of every measured socket, at both ends.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct SocketOptions {
    pub buffer: Option<u32>,
    pub tos: Option<u8>,
}

fn find_stock() -> Result<PathBuf> {
    let folders =
        [format!("/usr/lib/{}-linux-gnu", env::consts::ARCH), "/usr/lib64".into(), "/usr/lib".into()];
    let mut places = folders.iter().map(|folder| PathBuf::from(folder).join("rsocket/librspreload.so"));
    places.find(|path| path.exists()).context("rdma-core's librspreload.so is not installed")
}
