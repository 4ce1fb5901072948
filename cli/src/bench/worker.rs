//! The measured program: blocking sockets, with only the calls that stock's preload also carries.

use std::net::SocketAddr;
use std::process::{ExitCode, Output};
use std::time::Duration;

use anyhow::Result;

use super::checks::Check;
use super::client::{Client, STAYED_ON_TCP};
use super::options::{BenchTransport, parse_seconds};
use super::server::serve;

#[derive(clap::Args)]
pub struct Arguments {
    transport: BenchTransport,
    address: SocketAddr,
    /// Be the client
    #[arg(long, value_parser = parse_seconds)]
    seconds: Option<f64>,
    /// Be the client, and make this check instead of measuring
    #[arg(long)]
    check: Option<Check>,
}

/// Why a worker failed, in one line.
pub fn failure_message(output: &Output) -> String {
    let text = String::from_utf8_lossy(&output.stderr);
    let line = text.lines().find(|line| line.contains(STAYED_ON_TCP)).or(text.lines().next());
    let message = line.map(|line| line.split_once(": ").map_or(line, |(_, message)| message));
    message.map_or_else(|| format!("the worker ended with {}", output.status), str::to_owned)
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    let client = Client { transport: arguments.transport, address: arguments.address };
    match (arguments.check, arguments.seconds.map(Duration::from_secs_f64)) {
        (Some(check), Some(time)) => check.run(&client, time)?,
        (_, Some(time)) => println!("{}", serde_json::to_string(&client.measure(time)?)?),
        (_, None) => serve(arguments.address)?,
    }
    Ok(ExitCode::SUCCESS)
}
