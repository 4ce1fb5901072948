//! The control connection between the two `bench` processes. docs/protocol.md has the format.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::options::{BenchTransport, SocketOptions};
use super::usage::Usage;

pub const GREETING: &str = "rsock-bench 2";
/// A client speaks this often while a test runs.
pub const HEARTBEAT: Duration = Duration::from_secs(1);
/// Either end gives up on the other after a silence of this length.
pub const SILENCE: Duration = Duration::from_secs(10);
const MAX_LINE: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Request {
    /// The server starts a worker, for at most this many seconds, and answers with its port.
    Start {
        transport: BenchTransport,
        options: SocketOptions,
        has_datagrams: bool,
        seconds: f64,
    },
    Usage,
    Ping,
    Stop,
}

/// The answer to a greeting.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Versions {
    pub rsock: String,
    pub kernel: String,
}

impl Versions {
    pub fn here() -> Self {
        let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        Self { rsock: env!("CARGO_PKG_VERSION").into(), kernel: kernel.trim().into() }
    }
}

/// The answer to [`Request::Usage`], which is `None` while there is no worker.
pub type UsageAnswer = Option<Usage>;

pub struct Channel(BufReader<TcpStream>);

impl Channel {
    pub fn new(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(SILENCE))?;
        stream.set_write_timeout(Some(SILENCE))?;
        Ok(Self(BufReader::new(stream)))
    }

    pub fn stream(&self) -> &TcpStream {
        self.0.get_ref()
    }

    pub fn write_line(&self, line: &str) -> Result<()> {
        Ok(self.stream().write_all(format!("{line}\n").as_bytes())?)
    }

    /// Returns `None` once the other end has hung up.
    pub fn read_line(&mut self) -> Result<Option<String>> {
        let mut line = String::new();
        match self.0.by_ref().take(MAX_LINE).read_line(&mut line) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => bail!("the other end has gone silent"),
            len => ensure!(len? < MAX_LINE as usize, "a line is too long"),
        }
        Ok(line.strip_suffix('\n').map(|line| line.trim_end().into()))
    }

    pub fn answer(&self, answer: Result<impl Serialize>) -> Result<()> {
        self.write_line(&match answer {
            Ok(value) => format!("ok {}", serde_json::to_string(&value)?),
            Err(error) => format!("error {error:#}").replace(char::is_control, " "),
        })
    }

    /// Sends a line, and reads the server's answer.
    pub fn ask<T: DeserializeOwned>(&mut self, line: &str) -> Result<T> {
        self.write_line(line)?;
        let Some(answer) = self.read_line()? else { bail!("the server has hung up") };
        match answer.split_once(' ') {
            Some(("ok", value)) => Ok(serde_json::from_str(value)?),
            Some(("error", text)) => bail!("the server says {:.300}", format!("{text:?}")),
            _ => bail!("that port does not belong to `rsock bench --server`"),
        }
    }
}
