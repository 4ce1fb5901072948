//! `rsock run --summary` runs the command as a child, and prints the totals when it has ended.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use libc::{SIGCHLD, SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU};
use rsock::config::Transport;
use rsock::observed::totals::{self, Line, Totals};

use crate::signals::{self, Signals};
use crate::table;

fn report(mut lines: Vec<Line>) -> String {
    let is_fast = |line: &Line| line.words.parse::<Transport>().is_ok();
    let total: u64 = lines.iter().map(|line| line.bytes).sum();
    if total == 0 {
        return "rsock: no TCP traffic was seen\n".into();
    }
    // Rounded down, so that 100% means all.
    let share = |bytes: u64| format!("{:.1}%", (bytes as f64 * 1000.0 / total as f64).floor() / 10.0);
    let fast = lines.iter().filter(|line| is_fast(line)).map(|line| line.bytes).sum();
    lines.sort_by_key(|line| (!is_fast(line), std::cmp::Reverse(line.bytes)));
    let row = |line: &Line| {
        let path = if is_fast(line) { line.words.clone() } else { format!("tcp ({})", line.words) };
        let connections =
            format!("{} connection{}", line.connections, if line.connections == 1 { "" } else { "s" });
        vec![String::new(), share(line.bytes), table::size(line.bytes), connections, path]
    };
    format!(
        "rsock: {} of {} accelerated\n{}",
        share(fast),
        table::size(total),
        table::render(&lines.iter().map(row).collect::<Vec<_>>())
    )
}

/// Runs the command and prints the summary. The inner error means that the command could not be started.
pub fn run(command: &mut Command) -> Result<io::Result<ExitCode>> {
    let totals = Totals::new().context("cannot share memory for the summary")?;
    // Job control stops and continues both processes by itself.
    let all = (1..32).chain(libc::SIGRTMIN()..=libc::SIGRTMAX());
    let signals = Signals::block(all.filter(|signal| ![SIGTSTP, SIGTTIN, SIGTTOU, SIGCONT].contains(signal)));
    signals.restore_in(command);
    let mut child = match command.env(totals::VARIABLE, totals.path()).spawn() {
        Ok(child) => child,
        Err(error) => return Ok(Err(error)),
    };
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        // Only signals that a process sent are forwarded, since a terminal sends its own to the command too.
        if let (signal, true) = signals.wait()
            && signal != SIGCHLD
        {
            signals::send(child.id(), signal);
        }
    };
    let _ = io::Write::write_all(&mut io::stderr(), report(totals.lines()).as_bytes());
    if let Some(signal) = status.signal() {
        signals::die_of(signal);
    }
    Ok(Ok(ExitCode::from(status.code().unwrap_or(128 + status.signal().unwrap_or(0)) as u8)))
}
