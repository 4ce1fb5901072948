//! `rsock status`: the connections of the processes that run rsock.

mod connection;
mod gather;
mod groups;
mod prometheus;
mod totals;

pub use connection::Connection;
pub use gather::connections;

use std::collections::HashMap;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::table;
use totals::{StateFile, Totals};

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
    /// Sum the connections by program, path and reason. With --prometheus, leave out the series of each connection
    #[arg(long, short)]
    summary: bool,
    /// The file in which --prometheus remembers its totals [default: /run/rsock-totals.json for root, else in ~/.cache/rsock]
    #[arg(long, value_name = "FILE", requires = "prometheus", conflicts_with = "pid")]
    state: Option<PathBuf>,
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

fn metrics(arguments: &Arguments) -> Result<String> {
    let path = arguments.state.clone().or_else(StateFile::default_path).filter(|_| arguments.pid.is_none());
    let open =
        |path: &PathBuf| StateFile::open(path).with_context(|| format!("cannot keep the totals in {path:?}"));
    // The look is taken under the file's lock, so that an older one cannot follow a newer.
    let (file, mut totals) = match path.as_ref().map(open) {
        Some(Ok((file, totals))) => (Some(file), totals),
        Some(Err(error)) if arguments.state.is_some() => return Err(error),
        Some(Err(error)) => {
            eprintln!("rsock: {error:#}; they cover only the processes that run now");
            (None, Totals::default())
        }
        None => (None, Totals::default()),
    };
    let snapshot = gather::snapshot(arguments.pid)?;
    totals.update(&snapshot);
    file.map(|file| file.save(&totals)).transpose().context("cannot save the totals")?;
    let each = if arguments.summary { String::new() } else { prometheus::each(&snapshot.connections) };
    Ok(each + &prometheus::totals(&snapshot.connections, &totals))
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    if arguments.prometheus {
        table::print(&metrics(&arguments)?);
        return Ok(ExitCode::SUCCESS);
    }
    let mut last: Option<(Instant, HashMap<u64, [u64; 2]>)> = None;
    loop {
        let (now, mut connections) = (Instant::now(), connections(arguments.pid)?);
        if let Some((then, earlier)) = &last {
            let seconds = (now - *then).as_secs_f64();
            for row in &mut connections {
                let before = earlier.get(&row.inode).unwrap_or(&[0; 2]);
                let [fast, tcp] =
                    [0, 1].map(|path| row.totals()[path].saturating_sub(before[path]) as f64 / seconds);
                row.fast_bytes_per_second = Some(fast as u64);
                row.tcp_bytes_per_second = Some(tcp as u64);
            }
        }
        let json = || match arguments.summary {
            true => serde_json::json!({"version": 1, "groups": groups::of(&connections)}),
            false => serde_json::json!({"version": 1, "connections": connections}),
        };
        let rows = || match (arguments.summary, arguments.watch.is_some()) {
            (true, has_rates) => groups::as_table(&groups::of(&connections), has_rates),
            (false, has_rates) => as_table(&connections, has_rates),
        };
        let text = match arguments {
            Arguments { json: true, watch: None, .. } => format!("{:#}\n", json()),
            Arguments { json: true, .. } => format!("{}\n", json()),
            Arguments { watch: None, .. } => rows(),
            _ if std::io::stdout().is_terminal() => format!("\x1b[H\x1b[2J{}", rows()),
            _ => rows() + "\n",
        };
        let (true, Some(interval)) = (table::print(&text), arguments.watch) else {
            return Ok(ExitCode::SUCCESS);
        };
        last = Some((now, connections.iter().map(|row| (row.inode, row.totals())).collect()));
        std::thread::sleep(interval);
    }
}
