//! `rsock bench`: one plain sockets program, run over each transport in turn.
//!
//! The two `bench` processes only coordinate, over TCP. For each run both start a worker with that
//! transport's preload, and the workers do the measuring.

mod checks;
mod client;
mod control;
mod options;
mod report;
mod server;
mod wire;
pub mod worker;

use std::env;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use rsock::config::Settings;

pub use checks::Check;
use client::Figures;
pub use client::STAYED_ON_TCP;
pub use options::{BenchTransport, parse_seconds};
pub use report::Report;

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

pub fn resolve(host: &str, port: u16) -> Result<SocketAddr> {
    let found = (host, port).to_socket_addrs().with_context(|| format!("cannot resolve {host:?}"))?.next();
    found.with_context(|| format!("{host:?} has no address"))
}

/// Runs a client's worker against one of the server's, and returns what it prints.
fn run_worker(
    server: SocketAddr,
    transport: BenchTransport,
    seconds: f64,
    arguments: &[&str],
) -> Result<Vec<u8>> {
    let (_session, address) = control::request(server, transport)?;
    let output =
        transport.worker(address)?.args(["--seconds", &seconds.to_string()]).args(arguments).output()?;
    ensure!(output.status.success(), "{}", worker::failure_message(&output));
    Ok(output.stdout)
}

fn measure(server: SocketAddr, transport: BenchTransport, seconds: f64) -> Result<Figures> {
    Ok(serde_json::from_slice(&run_worker(server, transport, seconds, &[])?)?)
}

pub fn check(server: SocketAddr, transport: BenchTransport, check: Check, seconds: f64) -> Result<()> {
    run_worker(server, transport, seconds, &["--check", &check.name()]).map(drop)
}

/// Measures the transports in turns.
pub fn compare(server: SocketAddr, transports: &[BenchTransport], seconds: f64, runs: u32) -> Report {
    let mut samples: Vec<_> = transports.iter().map(|_| Vec::new()).collect();
    for _ in 0..runs {
        for (transport, samples) in transports.iter().zip(&mut samples) {
            samples.push(measure(server, *transport, seconds));
        }
    }
    Report::new(server.ip(), seconds, runs, transports.iter().map(|transport| transport.name()).zip(samples))
}

/// Makes one short run. If `is_local` is set, it starts the server too.
pub fn try_out(transport: BenchTransport, mut server: SocketAddr, is_local: bool) -> Result<Figures> {
    if is_local {
        let listener = TcpListener::bind(server)?;
        server = listener.local_addr()?;
        std::thread::spawn(move || control::serve(&listener, 1));
    }
    measure(server, transport, 0.05)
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
    let report = compare(server, &arguments.transport, arguments.seconds, arguments.runs);
    if let Some(thread) = local_server {
        let _ = thread.join();
    }
    if arguments.json {
        println!("{}", serde_json::to_string_pretty(&report)?);
    } else {
        print!("{report}");
    }
    Ok(if report.is_complete() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
