//! `rsock bench`: one plain sockets program, run over each transport in turn.
//!
//! The two `bench` processes (`session` and `service`) only coordinate, over TCP. For each run both start a `worker` with
//! that transport's preload, and the workers (`measure` and `server`) make the traffic.

mod arguments;
mod c_api;
mod case;
mod chart;
mod checks;
mod child;
mod client;
mod control;
mod figures;
mod job;
mod latency;
mod load;
mod measure;
mod options;
mod path;
mod report;
mod server;
mod service;
mod session;
mod text;
mod usage;
mod wire;
pub mod worker;

use std::env;
use std::fs::File;
use std::io::Write;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::process::ExitCode;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use rsock::config::Settings;

pub use arguments::{Arguments, PORT};
use case::{Case, Test};
pub use client::STAYED_ON_TCP;
use control::Versions;
pub use job::Check;
use job::Timing;
use options::SocketOptions;
pub use options::{BenchTransport, parse_seconds};
use report::Column;
pub use report::Report;
use service::Service;
use session::{Progress, Session};

use crate::table;

pub fn resolve(host: &str, port: u16) -> Result<SocketAddr> {
    let found = (host, port).to_socket_addrs().with_context(|| format!("cannot resolve {host:?}"))?.next();
    found.with_context(|| format!("{host:?} has no address"))
}

fn listen(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))
}

/// Starts a server for one client, on any port of this address.
fn serve_here(mut address: SocketAddr) -> Result<SocketAddr> {
    address.set_port(0);
    let listener = listen(address)?;
    let address = listener.local_addr()?;
    std::thread::spawn(move || Service::new(listener, 0, false).run(true));
    Ok(address)
}

fn open(server: SocketAddr) -> Result<Session> {
    Session::open(server, None, SocketOptions::default())
}

pub fn check(server: SocketAddr, transport: BenchTransport, check: Check, seconds: f64) -> Result<()> {
    open(server)?.check(transport, check, seconds)
}

/// Makes one short run, and returns its round trips and gigabits in a second. With `is_local` it starts the server too.
pub fn try_out(transport: BenchTransport, server: SocketAddr, is_local: bool) -> Result<Vec<f64>> {
    let mut session = open(if is_local { serve_here(server)? } else { server })?;
    let (cases, mut figures) = ([Test::Latency, Test::Throughput].map(Case::plain), Vec::new());
    session.measure(transport, &cases, Timing::of(0.05), |progress| {
        if let Progress::Run(case, run) = progress {
            figures.push(case.headline(run.per_second));
        }
    })?;
    Ok(figures)
}

/// Runs the default tests.
pub fn compare(server: SocketAddr, transports: &[BenchTransport], seconds: f64, runs: u32) -> Report {
    let plan = Plan { server, transports, cases: &Case::defaults(), timing: Timing::of(seconds), runs };
    plan.run(open(server), |_| {})
}

struct Plan<'a> {
    server: SocketAddr,
    transports: &'a [BenchTransport],
    cases: &'a [Case],
    timing: Timing,
    runs: u32,
}

impl Plan<'_> {
    /// Measures the transports in turns. One that fails keeps the runs that it has finished, and makes no more.
    fn run(&self, mut session: Result<Session>, say: impl Fn(&str)) -> Report {
        let started_at = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let mut columns: Vec<_> =
            self.transports.iter().map(|transport| (*transport, Vec::new(), None)).collect();
        for _ in 0..self.runs {
            for (transport, runs, error) in columns.iter_mut().filter(|(_, _, error)| error.is_none()) {
                let cases: Vec<_> =
                    self.cases.iter().copied().filter(|case| case.test.runs_on(*transport)).collect();
                let report = |progress| match progress {
                    Progress::Run(case, run) => runs.push((case, *run)),
                    Progress::Interval(case, interval) => {
                        let (name, figure) = (transport.name(), case.headline_text(interval.per_second));
                        say(&format!(
                            "{name:8} {:7.2}-{:<7.2} s {figure:>12}  {}\n",
                            interval.from,
                            interval.to,
                            case.label()
                        ));
                    }
                };
                *error = match &mut session {
                    Ok(_) if cases.is_empty() => Some("none of these tests runs on this transport".into()),
                    Ok(session) => session
                        .measure(*transport, &cases, self.timing, report)
                        .err()
                        .map(|error| format!("{error:#}")),
                    Err(error) => Some(format!("{error:#}")),
                };
            }
        }
        Report {
            version: 1,
            server: self.server.ip(),
            seconds: self.timing.seconds,
            warm_up: self.timing.warm_up,
            runs: self.runs,
            started_at,
            client_versions: Versions::here(),
            server_versions: session.ok().map(|session| session.server_versions.clone()),
            cases: self.cases.to_vec(),
            results: columns
                .into_iter()
                .map(|(transport, runs, error)| Column::new(transport, self.cases, runs, error))
                .collect(),
        }
    }
}

fn serve(arguments: &Arguments) -> Result<()> {
    let listener = match &arguments.host {
        Some(host) => listen(resolve(host, arguments.port)?)?,
        None => listen(SocketAddr::new(IpAddr::V6(Ipv6Addr::UNSPECIFIED), arguments.port))
            .or_else(|_| listen(([0; 4], arguments.port).into()))?,
    };
    let address = listener.local_addr()?;
    let next_port = if arguments.port == 0 { Some(0) } else { arguments.port.checked_add(1) };
    let data_port = arguments.data_port.or(next_port).context("the last port needs --data-port")?;
    ensure!(data_port != address.port(), "--data-port must differ from --port");
    let data = if data_port == 0 { "any port".into() } else { format!("port {data_port}") };
    let _ =
        writeln!(std::io::stderr(), "rsock: serving on {address}\nrsock: the measured traffic uses {data}");
    Service::new(listener, data_port, true).run(arguments.once);
    Ok(())
}

/// Kernel TCP, the native transports where they may work, and whatever `rsock run` would use.
fn default_transports(server: SocketAddr, cases: &[Case]) -> Result<Vec<BenchTransport>> {
    use BenchTransport::{Auto, Rsocket, Sdp, Tcp};
    let has_rdma = rsock::observed::has_rdma() && !server.ip().is_loopback();
    let is_of_use = |transport: &BenchTransport| {
        (has_rdma || !transport.is_native()) && cases.iter().any(|case| case.test.runs_on(*transport))
    };
    let transports: Vec<_> = [Tcp, Rsocket, Sdp, Auto].into_iter().filter(is_of_use).collect();
    ensure!(!transports.is_empty(), "that test needs an RDMA device, and the address of one");
    Ok(transports)
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    crate::run::make_key(&Settings::read(|name| env::var_os(name))?);
    let (Some(host), false) = (&arguments.host, arguments.server) else {
        return serve(&arguments).map(|()| ExitCode::SUCCESS);
    };
    let (options, mut server) = (&arguments.client, resolve(host, arguments.port)?);
    let cases = &options.cases()?;
    let transports = &if options.transport.is_empty() {
        default_transports(server, cases)?
    } else {
        options.transport.clone()
    };
    let create = |path| File::create(path).with_context(|| format!("cannot write {path:?}"));
    let chart_file = options.chart.as_ref().map(create).transpose()?;
    if options.local {
        server = serve_here(server)?;
    }
    let mut timing = Timing { interval: options.interval, ..Timing::of(options.seconds) };
    timing.warm_up = options.warm_up.unwrap_or(timing.warm_up);
    let session =
        Session::open(server, options.source, SocketOptions { buffer: options.buffer, tos: options.tos });
    // A program that reads the JSON finds the error there.
    let session = if options.json { session } else { Ok(session?) };
    let say = |line: &str| {
        _ = if options.json {
            std::io::stderr().write_all(line.as_bytes()).is_ok()
        } else {
            table::print(line)
        }
    };
    let report = Plan { server, transports, cases, timing, runs: options.runs }.run(session, say);
    table::print(&if options.json {
        serde_json::to_string_pretty(&report)? + "\n"
    } else {
        report.to_string()
    });
    if let Some(mut file) = chart_file {
        file.write_all(chart::draw(&report)?.as_bytes()).context("cannot write the chart")?;
    }
    Ok(if report.is_complete() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
