//! `rsock bench`: one plain sockets program, run over each transport in turn.
//!
//! The two `bench` processes only coordinate, over TCP. For each run both start a worker with that
//! transport's preload, and the workers do the measuring.

mod control;
mod report;
pub mod worker;

use std::env;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use rsock::config::{STRICT_VARIABLE, Settings, TRANSPORT_VARIABLE, Transport};

use report::Report;
use worker::Figures;

#[derive(clap::Args)]
pub struct Arguments {
    /// The host that runs `rsock bench --server`; with --server, the address to listen on
    #[arg(required_unless_present = "server")]
    host: Option<String>,
    /// Serve clients, one at a time, until stopped
    #[arg(long, short, conflicts_with_all = ["local", "transport", "seconds", "runs", "json"])]
    server: bool,
    /// Run the server too. HOST is then this machine's address on an RDMA interface
    #[arg(long)]
    local: bool,
    /// The server's TCP port
    #[arg(long, short, default_value_t = PORT)]
    port: u16,
    /// The transports to compare
    #[arg(long, short, value_delimiter = ',', default_value = "tcp,rsocket,sdp", value_name = "T,...")]
    transport: Vec<BenchTransport>,
    /// Length of each of the four tests
    #[arg(long, default_value_t = 1.0, value_parser = parse_seconds)]
    seconds: f64,
    /// Take the median of this many runs, with the transports taking turns
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=1000))]
    runs: u32,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

pub const PORT: u16 = 18520;
const MAX_SECONDS: f64 = 600.0;

fn parse_seconds(text: &str) -> Result<f64, String> {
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
    fn worker(self, address: SocketAddr) -> Result<Command> {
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

pub fn resolve(host: &str, port: u16) -> Result<SocketAddr> {
    let found = (host, port).to_socket_addrs().with_context(|| format!("cannot resolve {host:?}"))?.next();
    found.with_context(|| format!("{host:?} has no address"))
}

fn measure(server: SocketAddr, contender: BenchTransport, seconds: f64) -> Result<Figures> {
    let (_session, address) = control::request(server, contender)?;
    let output = contender.worker(address)?.args(["--seconds", &seconds.to_string()]).output()?;
    ensure!(output.status.success(), "{}", worker::failure_message(&output));
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// Makes one short run. If `is_local` is set, it starts the server too.
pub fn try_out(contender: BenchTransport, mut server: SocketAddr, is_local: bool) -> Result<Figures> {
    if is_local {
        let listener = TcpListener::bind(server)?;
        server = listener.local_addr()?;
        std::thread::spawn(move || control::serve(&listener, 1));
    }
    measure(server, contender, 0.05)
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    crate::run::make_key(&Settings::read(|name| env::var_os(name))?);
    let listen = |address| TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"));
    let everywhere = SocketAddr::new(IpAddr::V6(Ipv6Addr::UNSPECIFIED), arguments.port);
    let mut server = arguments.host.as_ref().map_or(Ok(everywhere), |host| resolve(host, arguments.port))?;
    if arguments.server {
        let without_ipv6 =
            |error| if server == everywhere { listen(([0; 4], server.port()).into()) } else { Err(error) };
        let listener = listen(server).or_else(without_ipv6)?;
        eprintln!("rsock: serving on {}", listener.local_addr()?);
        control::serve(&listener, usize::MAX);
        return Ok(ExitCode::SUCCESS);
    }
    let mut local_server = None;
    if arguments.local {
        server.set_port(0);
        let (listener, sessions) = (listen(server)?, arguments.runs as usize * arguments.transport.len());
        server = listener.local_addr()?;
        local_server = Some(std::thread::spawn(move || control::serve(&listener, sessions)));
    }
    let mut samples: Vec<_> = arguments.transport.iter().map(|_| Vec::new()).collect();
    for _ in 0..arguments.runs {
        for (contender, samples) in arguments.transport.iter().zip(&mut samples) {
            samples.push(measure(server, *contender, arguments.seconds));
        }
    }
    if let Some(thread) = local_server {
        let _ = thread.join();
    }
    let names = arguments.transport.iter().map(|contender| contender.name());
    let report = Report::new(server.ip(), arguments.seconds, arguments.runs, names.zip(samples));
    if arguments.json {
        println!("{}", serde_json::to_string_pretty(&report)?);
    } else {
        print!("{report}");
    }
    Ok(if report.is_complete() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
