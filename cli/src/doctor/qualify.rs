//! `--qualify` checks and measures each transport between two hosts, for a report on their hardware.

use std::fs;
use std::net::SocketAddr;

use clap::ValueEnum;
use rsock::resolve::Device;

use super::findings::{Findings, Level};
use crate::bench::{self, BenchTransport, Check, Report};

const RUNS: u32 = 3;

fn line_of(path: &str) -> String {
    fs::read_to_string(path).map_or("unknown".into(), |text| text.trim().into())
}

impl Findings {
    pub fn versions(&mut self, devices: &[Device]) {
        let (version, kernel) = (env!("CARGO_PKG_VERSION"), line_of("/proc/sys/kernel/osrelease"));
        self.ok(
            "system",
            format!(
                "rsock {version}, Linux {kernel}, {}, pages of {} bytes",
                std::env::consts::ARCH,
                procfs::page_size()
            ),
        );
        for Device { name, .. } in devices {
            let facts = ["board_id", "fw_ver", "ports/1/rate"]
                .map(|fact| format!("{fact} {}", line_of(&format!("/sys/class/infiniband/{name}/{fact}"))));
            self.ok(name, facts.join(", "));
        }
    }

    /// Kernel TCP takes the same checks, so that a fault of the network or of a check shows as such.
    pub fn qualify(&mut self, server: SocketAddr, transports: &[BenchTransport], seconds: f64) -> Report {
        for &transport in transports {
            eprintln!("rsock: checking {}", transport.name());
            for &check in Check::value_variants().iter().filter(|check| check.applies_to(transport)) {
                let topic = &format!("{}: {}", transport.name(), check.name());
                match bench::check(server, transport, check, seconds) {
                    Ok(()) => self.ok(topic, check.claim()),
                    Err(error) => self.add(
                        Level::Fail,
                        topic,
                        format!("{error:#}"),
                        "send this report to rsock's maintainers",
                    ),
                }
            }
        }
        eprintln!("rsock: measuring");
        let report = bench::compare(server, transports, seconds / 4.0, RUNS);
        if !report.is_complete() {
            self.add(
                Level::Fail,
                "speed",
                "a measurement has failed",
                "send this report to rsock's maintainers",
            );
        }
        report
    }
}
