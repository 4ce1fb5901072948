//! `rsock doctor` finds what keeps this host from using each fast path, and prints the command that fixes it.

mod findings;
mod host;
mod qualify;
mod transfer;

use std::net::{IpAddr, Ipv4Addr};
use std::process::ExitCode;

use anyhow::Result;
use rsock::config::Key;

use crate::bench::{self, BenchTransport};
use crate::{preload, table};
use findings::{Findings, Level};

#[derive(clap::Args)]
pub struct Arguments {
    /// Also try transfers to this host, which must be running `rsock bench --server`
    host: Option<String>,
    /// That server's port
    #[arg(long, short, default_value_t = bench::PORT)]
    port: u16,
    /// Spend a few minutes checking and measuring each transport to that host, for a report on the hardware
    #[arg(long, requires = "host")]
    qualify: bool,
    /// Length of each of the timed checks
    #[arg(long, requires = "qualify", default_value_t = 5.0, value_parser = bench::parse_seconds)]
    seconds: f64,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    let mut findings = Findings::default();
    let mut own: Vec<IpAddr> = Vec::new();
    let has_preload = preload::find().map(|path| findings.ok("preload", path.display())).map_err(|error| {
        findings.add(
            Level::Fail,
            "preload",
            format!("{error:#}"),
            "install rsock again, or in a checkout: cargo build --release --workspace",
        );
    });
    let settings = findings.settings();
    let (devices, mut speed) = (findings.devices(), None);
    if arguments.qualify {
        findings.versions(&devices);
    }
    for device in &devices {
        for port in &device.ports {
            let addresses = host::addresses(device, port);
            findings.port(device, port, &addresses);
            own.extend(addresses.first());
        }
    }
    findings.locked_memory();
    findings.ipsec();
    if !devices.is_empty() {
        findings.listeners();
    }
    if let (Ok(()), Some(settings)) = (has_preload, settings) {
        let has_key = settings.key_path().is_some_and(|path| Key::read(path).is_ok());
        let over_rdma = |ip| {
            (has_key || settings.trusted.iter().any(|subnet| subnet.contains(ip)))
                .then_some(BenchTransport::Rdma)
                .into_iter()
                .chain([BenchTransport::Rsocket, BenchTransport::Sdp])
        };
        for transport in [BenchTransport::Tcp, BenchTransport::Shm] {
            findings.transfer(transport, (Ipv4Addr::LOCALHOST, 0).into(), true);
        }
        for &ip in &own {
            for transport in over_rdma(ip) {
                findings.transfer(transport, (ip, 0).into(), true);
            }
        }
        let unresolved = |error| {
            findings.add(Level::Fail, "host", format!("{error:#}"), "check the name, or give an address")
        };
        if let Some(server) =
            arguments.host.and_then(|host| bench::resolve(&host, arguments.port).map_err(unresolved).ok())
            && findings.transfer(BenchTransport::Tcp, server, false)
        {
            let has_rdma = !own.is_empty() && !server.ip().is_loopback();
            let tried = over_rdma(server.ip())
                .filter(|transport| has_rdma && findings.transfer(*transport, server, false));
            let working: Vec<_> = [BenchTransport::Tcp].into_iter().chain(tried).collect();
            speed = arguments.qualify.then(|| findings.qualify(server, &working, arguments.seconds));
        }
    }
    if arguments.json {
        let mut report = serde_json::json!({"version": 1, "passed": findings.passes(), "findings": findings});
        if let Some(speed) = speed {
            report["speed"] = serde_json::to_value(speed)?;
        }
        table::print(&format!("{report:#}\n"));
    } else {
        table::print(&(findings.to_table() + &speed.map_or(String::new(), |speed| format!("\n{speed}"))));
    }
    Ok(if findings.passes() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
