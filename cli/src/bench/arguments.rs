//! The command's flags, and the cases that they ask for.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::case::{Case, Direction, MAX_DATAGRAM, MAX_SIZE, Test};
use super::options::{BenchTransport, parse_seconds};
use super::wire::MAX_BUFFERS;

pub const PORT: u16 = 18520;

#[derive(clap::Args)]
pub struct Arguments {
    /// The host that runs `rsock bench --server`; with --server, the address to listen on
    #[arg(required_unless_present = "server")]
    pub host: Option<String>,
    /// The server's TCP port. The measured traffic uses the one after it
    #[arg(long, short, default_value_t = PORT)]
    pub port: u16,
    /// Serve clients, one at a time, until stopped
    #[arg(long, short, conflicts_with = "Client", help_heading = "Server")]
    pub server: bool,
    /// End after the first client
    #[arg(long, short = '1', requires = "server", help_heading = "Server")]
    pub once: bool,
    /// The port for the measured traffic, over TCP, UDP and RDMA
    #[arg(long, requires = "server", help_heading = "Server")]
    pub data_port: Option<u16>,
    #[command(flatten)]
    pub client: Client,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Client")]
pub struct Client {
    /// Run the server too. For RDMA, HOST is then this machine's address on an RDMA interface
    #[arg(long)]
    pub local: bool,
    /// The transports to compare [default: tcp and auto, and rsocket and sdp where there is a device]
    #[arg(long, short, value_delimiter = ',', value_name = "T,...")]
    pub transport: Vec<BenchTransport>,
    /// The tests to run [default: the first four; with --size or --sweep, latency and throughput]
    #[arg(long, value_delimiter = ',', value_name = "TEST,...")]
    test: Vec<Test>,
    /// The sizes of messages, such as 64,4K,1M
    #[arg(long, short = 'l', value_delimiter = ',', value_parser = parse_size, value_name = "SIZE,...")]
    size: Vec<u32>,
    /// Run every size in this range, doubling each time
    #[arg(long, short = 'a', conflicts_with = "size", value_name = "LEAST-MOST", num_args = 0..=1, require_equals = true, default_missing_value = "1-1M", value_parser = parse_range)]
    sweep: Option<RangeInclusive<u32>>,
    /// The number of streams, each with a thread at both ends
    #[arg(long, short = 'P', default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=128))]
    parallel: u32,
    /// Have the server send in the writes and throughput tests
    #[arg(long, short = 'R')]
    reverse: bool,
    /// Send both ways at once in those tests
    #[arg(long, conflicts_with = "reverse")]
    bidir: bool,
    /// Start this many operations in a second, over all streams, and not as many as possible
    #[arg(long, conflicts_with_all = ["reverse", "bidir"], value_parser = parse_rate)]
    rate: Option<f64>,
    /// Length of each test
    #[arg(long, default_value_t = 1.0, value_parser = parse_seconds)]
    pub seconds: f64,
    /// Run each test for this long before it is measured [default: a tenth of its length, and at most 1]
    #[arg(long, short = 'O', value_name = "SECONDS", value_parser = parse_warm_up)]
    pub warm_up: Option<f64>,
    /// Print the rate so often while a test runs
    #[arg(long, short, value_name = "SECONDS", value_parser = parse_seconds)]
    pub interval: Option<f64>,
    /// Take the median of this many runs, with the transports taking turns
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=1000))]
    pub runs: u32,
    /// Connect from this address, which also chooses the device
    #[arg(long, short = 'B', value_name = "ADDRESS")]
    pub source: Option<IpAddr>,
    /// SO_SNDBUF and SO_RCVBUF, at both ends
    #[arg(long, short = 'w', value_name = "SIZE", value_parser = parse_size)]
    pub buffer: Option<u32>,
    /// The type of service or traffic class, at both ends
    #[arg(long, short = 'S', value_name = "NUMBER")]
    pub tos: Option<u8>,
    /// Print JSON instead of a table
    #[arg(long)]
    pub json: bool,
    /// Also draw each test against the message size, as SVG
    #[arg(long, value_name = "FILE")]
    pub chart: Option<PathBuf>,
}

/// K and M count in powers of two, as they do for iperf3 and perftest.
fn parse_size(text: &str) -> Result<u32, &'static str> {
    let suffix = if text.ends_with(['k', 'K', 'm', 'M']) { "iB" } else { "" };
    let size =
        format!("{text}{suffix}").parse().ok().and_then(|size: bytesize::ByteSize| size.0.try_into().ok());
    size.filter(|size| (1..=MAX_SIZE).contains(size)).ok_or("expected a size from 1 to 64M")
}

fn parse_range(text: &str) -> Result<RangeInclusive<u32>, &'static str> {
    const EXPECTED: &str = "expected two sizes, the smaller first, such as 64-1M";
    let (least, most) = text.split_once('-').ok_or(EXPECTED)?;
    Some(parse_size(least)?..=parse_size(most)?).filter(|range| !range.is_empty()).ok_or(EXPECTED)
}

fn parse_rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate| (1.0..=1e9).contains(rate)).ok_or("expected a number from 1 to 1e9")
}

fn parse_warm_up(text: &str) -> Result<f64, String> {
    if text.parse() == Ok(0.0) { Ok(0.0) } else { parse_seconds(text) }
}

impl Client {
    pub fn cases(&self) -> Result<Vec<Case>> {
        let doubling = |range: &RangeInclusive<u32>| {
            std::iter::successors(Some(*range.start()), |size| {
                Some(size * 2).filter(|size| range.contains(size))
            })
            .collect()
        };
        let sizes: Vec<u32> = self.sweep.as_ref().map_or(self.size.clone(), doubling);
        let direction = match (self.reverse, self.bidir) {
            (true, _) => Direction::Reverse,
            (_, true) => Direction::Both,
            _ => Direction::Forward,
        };
        let has_direction = |test: &Test| matches!(test, Test::Writes | Test::Throughput);
        let mut tests = match (&self.test[..], sizes.is_empty()) {
            ([], true) => Case::defaults().map(|case| case.test).into(),
            ([], false) => vec![Test::Latency, Test::Throughput],
            (named, _) => named.to_vec(),
        };
        if direction != Direction::Forward {
            ensure!(
                self.test.iter().all(has_direction),
                "--reverse and --bidir are for the tests writes and throughput"
            );
            tests.retain(has_direction);
        }
        let mut cases = Vec::new();
        for test in tests {
            let mut sizes = if sizes.is_empty() || test == Test::Connect {
                vec![test.default_size()]
            } else {
                sizes.clone()
            };
            if test == Test::Datagram {
                sizes.retain(|size| self.sweep.is_none() || *size <= MAX_DATAGRAM);
                let fits = sizes.iter().max().is_some_and(|size| *size <= MAX_DATAGRAM);
                ensure!(fits, "a datagram has at most {MAX_DATAGRAM} bytes");
            }
            cases.extend(sizes.iter().map(|&size| Case {
                test,
                size,
                streams: self.parallel,
                direction,
                rate: self.rate,
            }));
        }
        let fits = |case: &Case| u64::from(case.size) * u64::from(case.streams) <= MAX_BUFFERS / 4;
        ensure!(
            cases.iter().all(fits),
            "the size times the number of streams must not pass {} MiB",
            MAX_BUFFERS >> 22
        );
        Ok(cases)
    }
}
