//! The conformance checks of `rsock doctor --qualify`. Each runs in a worker of its own, against a mirror.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use clap::ValueEnum;
use socket2::Socket;

use super::client::Client;
use super::job::Check;
use super::options::BenchTransport;
use super::wire::{LAST_WORDS, MIRROR};

/// A call that waits this much longer than its check should last has hung.
const HANG: Duration = Duration::from_secs(30);

/// A connection to a mirror, whose bytes depend on their offset and on the connection.
struct Mirrored {
    socket: Socket,
    offset: u64,
}

fn pattern(offset: u64, len: usize) -> Vec<u8> {
    (offset..).take(len).map(|at| (at.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8).collect()
}

/// Repeats `step` for `time`, and at least once.
fn repeat(time: Duration, mut step: impl FnMut() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    step()?;
    while start.elapsed() < time {
        step()?;
    }
    Ok(())
}

impl Mirrored {
    fn open(client: &Client, number: u64, time: Duration) -> Result<Self> {
        let socket = client.open(&[MIRROR])?;
        socket.set_tcp_nodelay(true)?;
        socket.set_read_timeout(Some(time + HANG))?;
        socket.set_write_timeout(Some(time + HANG))?;
        Ok(Self { socket, offset: number << 40 })
    }

    fn expect(&self, bytes: &[u8]) -> Result<()> {
        let mut echo = vec![0; bytes.len()];
        (&self.socket).read_exact(&mut echo)?;
        ensure!(echo == bytes, "the echo of {} bytes differs from what was sent", bytes.len());
        Ok(())
    }

    fn expect_end(&self) -> Result<()> {
        ensure!((&self.socket).read(&mut [0])? == 0, "bytes came after the end");
        Ok(())
    }

    /// Sends bytes, and starts to read their echo after a pause.
    fn echo(&mut self, len: usize, pause: Duration) -> Result<()> {
        let bytes = pattern(self.offset, len);
        self.offset += len as u64;
        if len <= 4096 {
            (&self.socket).write_all(&bytes)?;
            return self.expect(&bytes);
        }
        thread::scope(|scope| {
            let writer = scope.spawn(|| (&self.socket).write_all(&bytes));
            thread::sleep(pause);
            self.expect(&bytes)?;
            Ok(writer.join().map_err(|_| anyhow!("the writer has failed"))??)
        })
    }

    fn reach_fast_path(&self, client: &Client) -> Result<()> {
        client.reach_fast_path(&self.socket, || {
            let bytes = pattern(self.offset, 64);
            (&self.socket).write_all(&bytes)?;
            self.expect(&bytes)
        })
    }
}

impl Check {
    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }

    /// What a pass shows.
    pub fn claim(self) -> &'static str {
        match self {
            Self::Sizes => "messages from 1 byte to 4 MiB come back whole",
            Self::Stream => "a stream that is busy both ways keeps every byte",
            Self::SlowReader => "a reader that pauses loses nothing",
            Self::HalfClose => "the answer and the end follow a shutdown",
            Self::Idle => "an idle connection still works",
            Self::Pool => "50 connections take this path at once",
            Self::ShortConnections => "connections of 20 requests each all work",
            Self::KilledPeer => "a killed peer's last bytes arrive, and then the end",
        }
    }

    /// A native connection has no kernel behind it that could end it in good order.
    pub fn applies_to(self, transport: BenchTransport) -> bool {
        self != Self::KilledPeer || matches!(transport, BenchTransport::Tcp | BenchTransport::Rdma)
    }

    /// A check that leaves the connection open must also leave it on the fast path, or able to return there.
    pub(super) fn run(self, client: &Client, time: Duration) -> Result<()> {
        let (mut first, at_once) = (Mirrored::open(client, 0, time)?, Duration::ZERO);
        first.reach_fast_path(client)?;
        match self {
            Self::Sizes => (1..=22)
                .flat_map(|power| (1 << power) - 1..=(1 << power) + 1)
                .try_for_each(|len| first.echo(len, at_once))?,
            Self::Stream => repeat(time, || first.echo(3_000_017, at_once))?,
            Self::SlowReader => first.echo(16 << 20, time)?,
            Self::Idle => thread::sleep(time),
            Self::Pool => {
                let pool =
                    (1..50).map(|number| Mirrored::open(client, number, time)).collect::<Result<Vec<_>>>()?;
                (0..2).try_for_each(|_| pool.iter().try_for_each(|member| member.reach_fast_path(client)))?;
            }
            Self::ShortConnections => {
                let requests = |mut short: Mirrored| (0..20).try_for_each(|_| short.echo(200, at_once));
                repeat(time, || Mirrored::open(client, 1, time).and_then(requests))?;
            }
            Self::HalfClose => {
                let bytes = pattern(0, 3000);
                (&first.socket).write_all(&bytes)?;
                first.socket.shutdown(Shutdown::Write)?;
                return first.expect(&bytes).and_then(|()| first.expect_end());
            }
            Self::KilledPeer => {
                (&first.socket).write_all(LAST_WORDS)?;
                return first.expect(LAST_WORDS).and_then(|()| first.expect_end());
            }
        }
        first.echo(64, at_once)?;
        first.reach_fast_path(client)
    }
}
