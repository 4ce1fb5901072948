//! The `rsock` command.

#![allow(clippy::print_stdout)]

mod bench;
mod run;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Moves unmodified TCP programs onto RDMA.
#[derive(Parser)]
#[command(name = "rsock", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command with its TCP sockets on RDMA
    Run(run::Arguments),
    /// Measure transports side by side
    Bench(bench::Arguments),
    #[command(hide = true)]
    BenchWorker(bench::worker::Arguments),
}

fn main() -> ExitCode {
    let (result, failure) = match Cli::parse().command {
        Command::Run(arguments) => (run::main(arguments), run::OWN_FAILURE),
        Command::Bench(arguments) => (bench::main(arguments), 1),
        Command::BenchWorker(arguments) => (bench::worker::main(arguments), 1),
    };
    result.unwrap_or_else(|error| {
        eprintln!("rsock: {error:#}");
        ExitCode::from(failure)
    })
}
