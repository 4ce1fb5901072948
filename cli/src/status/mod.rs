//! `rsock status`: the connections of the processes that run rsock.

mod connection;
mod gather;
mod prometheus;

pub use connection::Connection;
pub use gather::connections;

use std::collections::HashMap;
use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::table;

#[derive(clap::Args)]
pub struct Arguments {
    /// Show only this process
    pid: Option<u32>,
    /// Print again every so many seconds, with rates
    #[arg(long, short, value_name = "SECONDS", num_args = 0..=1, require_equals = true, default_missing_value = "1", value_parser = parse_interval)]
    watch: Option<Duration>,
    /// Print JSON; with --watch, one line each time
    #[arg(long)]
    json: bool,
    /// Print Prometheus's text format
    #[arg(long, conflicts_with_all = ["json", "watch"])]
    prometheus: bool,
}

fn parse_interval(text: &str) -> Result<Duration, &'static str> {
    text.parse()
        .ok()
        .filter(|seconds| (0.05..=86400.0).contains(seconds))
        .map(Duration::from_secs_f64)
        .ok_or("expected a number from 0.05 to 86400")
}

fn as_table(connections: &[Connection], has_rates: bool) -> String {
    let rates = |cells: [String; 2]| cells.into_iter().filter(|_| has_rates);
    let head = ["PID", "PROGRAM", "LOCAL", "PEER", "PATH", "DEVICE", "FAST", "TCP"].map(String::from);
    let mut rows: Vec<Vec<_>> = vec![
        head.into_iter()
            .chain(rates(["FAST/S", "TCP/S"].map(String::from)))
            .chain(["REASON".into()])
            .collect(),
    ];
    for row in connections {
        let ([fast, tcp], size) = (row.totals(), |bytes: Option<u64>| bytes.map_or("-".into(), table::size));
        let names = [
            &row.pid.to_string(),
            &row.program,
            &row.local,
            &row.peer,
            &row.path,
            row.device.as_deref().unwrap_or("-"),
        ]
        .map(String::from);
        let sizes = [Some(fast), row.tcp_sent.map(|_| tcp)]
            .map(size)
            .into_iter()
            .chain(rates([row.fast_bytes_per_second, row.tcp_bytes_per_second].map(size)));
        rows.push(names.into_iter().chain(sizes).chain(row.reason.clone()).collect());
    }
    table::render(&rows)
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    let mut last: Option<(Instant, HashMap<u64, [u64; 2]>)> = None;
    loop {
        let (now, mut connections) = (Instant::now(), connections(arguments.pid)?);
        if let Some((then, earlier)) = &last {
            let seconds = (now - *then).as_secs_f64();
            for row in &mut connections {
                let Some(before) = earlier.get(&row.inode) else { continue };
                let [fast, tcp] =
                    [0, 1].map(|path| row.totals()[path].saturating_sub(before[path]) as f64 / seconds);
                row.fast_bytes_per_second = Some(fast as u64);
                row.tcp_bytes_per_second = Some(tcp as u64);
            }
        }
        let json = || serde_json::json!({"version": 1, "connections": connections});
        let text = match arguments {
            Arguments { prometheus: true, .. } => prometheus::render(&connections),
            Arguments { json: true, watch: None, .. } => format!("{:#}\n", json()),
            Arguments { json: true, .. } => format!("{}\n", json()),
            Arguments { watch: None, .. } => as_table(&connections, false),
            _ if std::io::stdout().is_terminal() => format!("\x1b[H\x1b[2J{}", as_table(&connections, true)),
            _ => as_table(&connections, true) + "\n",
        };
        let (true, Some(interval)) = (table::print(&text), arguments.watch) else {
            return Ok(ExitCode::SUCCESS);
        };
        last = Some((now, connections.iter().map(|row| (row.inode, row.totals())).collect()));
        std::thread::sleep(interval);
    }
}
