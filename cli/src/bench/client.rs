//! The worker that connects and measures.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use socket2::Socket;

use super::options::BenchTransport;
use super::wire::{ECHO, HELLO, LARGE, SINK, SMALL, new_socket};

/// How long a connection has to get onto a lane.
const LANE_LIMIT: Duration = Duration::from_secs(10);
/// Latencies are kept for this many round trips at most.
const MAX_SAMPLES: usize = 1 << 24;
/// The start of the message for a connection that has found no lane. The reason's code and its text follow.
pub const STAYED_ON_TCP: &str = "the connection stayed on TCP";

/// The results of one run. The names are those of the JSON output.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Figures {
    pub round_trips_per_second: f64,
    pub round_trip_p50_us: f64,
    pub round_trip_p99_us: f64,
    pub round_trip_p999_us: f64,
    pub small_writes_per_second: f64,
    pub throughput_gbit_per_second: f64,
    pub connects_per_second: f64,
}

#[allow(unsafe_code)]
fn option<const N: usize>(fd: RawFd, level: i32, name: i32) -> Option<[u8; N]> {
    let (mut value, mut len) = ([0; N], N as libc::socklen_t);
    // SAFETY: the value has room for the length given.
    (unsafe { libc::getsockopt(fd, level, name, value.as_mut_ptr().cast(), &mut len) } == 0).then_some(value)
}

pub struct Client {
    pub transport: BenchTransport,
    pub address: SocketAddr,
}

/// Repeats `step` for `time`, looking at the clock once in `batch`. Returns the count.
pub fn repeat(time: Duration, batch: u64, mut step: impl FnMut() -> Result<()>) -> Result<u64> {
    let (start, mut count) = (Instant::now(), 0);
    while count == 0 || start.elapsed() < time {
        (0..batch).try_for_each(|_| step())?;
        count += batch;
    }
    Ok(count)
}

impl Client {
    pub fn open(&self, test: u8) -> Result<Socket> {
        let mut socket = new_socket(self.address)?;
        socket.connect(&self.address.into())?;
        socket.write_all(&[test])?;
        Ok(socket)
    }

    pub fn measure(&self, time: Duration) -> Result<Figures> {
        let (round_trips_per_second, latencies) = self.round_trips(time)?;
        let percentile =
            |share: f64| latencies[((latencies.len() - 1) as f64 * share) as usize].as_secs_f64() * 1e6;
        Ok(Figures {
            round_trips_per_second,
            round_trip_p50_us: percentile(0.5),
            round_trip_p99_us: percentile(0.99),
            round_trip_p999_us: percentile(0.999),
            small_writes_per_second: self.writes(time, SMALL, 64)?,
            throughput_gbit_per_second: self.writes(time, LARGE, 1)? * (LARGE * 8) as f64 / 1e9,
            connects_per_second: self.connects(time)?,
        })
    }

    fn is_on_fast_path(&self, fd: RawFd, exchange: impl FnOnce() -> Result<()>) -> Result<bool> {
        const SOL_RDMA: i32 = 0x10000;
        // These are `tcp_info`'s counts of segments with data. Unlike its byte counts, they exclude what a lane
        // carries.
        let on_tcp = || option::<160>(fd, libc::IPPROTO_TCP, libc::TCP_INFO).map(|info| info[152..].to_vec());
        match self.transport {
            BenchTransport::Tcp => Ok(true),
            BenchTransport::Shm | BenchTransport::Rdma => {
                let before = on_tcp();
                exchange().map(|()| on_tcp() == before)
            }
            _ if option::<4>(fd, SOL_RDMA, 0).is_some() => Ok(true),
            _ => bail!("the connection fell back to TCP"),
        }
    }

    /// Repeats an exchange on a socket until that takes the transport's path.
    pub fn reach_fast_path(&self, fd: RawFd, mut exchange: impl FnMut() -> Result<()>) -> Result<()> {
        let start = Instant::now();
        while !self.is_on_fast_path(fd, &mut exchange)? {
            if start.elapsed() > LANE_LIMIT {
                let rows = crate::status::connections(Some(std::process::id()))?;
                let reason = rows
                    .into_iter()
                    .find_map(|row| Some(format!(" ({}): {}", row.reason_code?, row.reason?)));
                bail!("{STAYED_ON_TCP}{}", reason.unwrap_or_default());
            }
        }
        Ok(())
    }

    fn round_trips(&self, time: Duration) -> Result<(f64, Vec<Duration>)> {
        let mut socket = self.open(ECHO)?;
        socket.set_tcp_nodelay(true)?;
        let probe = socket.as_raw_fd();
        let (mut message, mut sequence) = ([0; SMALL], 0_u8);
        let mut exchange = || {
            sequence = sequence.wrapping_add(1);
            socket.write_all(&[sequence; SMALL])?;
            socket.read_exact(&mut message)?;
            ensure!(message == [sequence; SMALL], "the echo differs from what was sent");
            Ok(())
        };
        repeat(time / 10, 1, &mut exchange)?;
        self.reach_fast_path(probe, &mut exchange)?;
        let (start, mut latencies) = (Instant::now(), Vec::new());
        let (mut last, mut count) = (start, 0_u64);
        while count == 0 || last - start < time {
            exchange()?;
            let now = Instant::now();
            if latencies.len() < MAX_SAMPLES {
                latencies.push(now - last);
            }
            last = now;
            count += 1;
        }
        latencies.sort_unstable();
        Ok((count as f64 / (last - start).as_secs_f64(), latencies))
    }

    /// Writes per second, up to when the server confirms that it has read every byte.
    fn writes(&self, time: Duration, size: usize, batch: u64) -> Result<f64> {
        let (mut socket, message, mut total) = (self.open(SINK)?, vec![0x5A; size], [0; 8]);
        let start = Instant::now();
        let count = repeat(time, batch, || Ok(socket.write_all(&message)?))?;
        socket.shutdown(Shutdown::Write)?;
        socket.read_exact(&mut total)?;
        ensure!(
            u64::from_be_bytes(total) == count * size as u64,
            "the server counted a different number of bytes"
        );
        Ok(count as f64 / start.elapsed().as_secs_f64())
    }

    fn connects(&self, time: Duration) -> Result<f64> {
        let start = Instant::now();
        let count = repeat(time, 1, || Ok(self.open(HELLO)?.read_exact(&mut [0])?))?;
        Ok(count as f64 / start.elapsed().as_secs_f64())
    }
}
