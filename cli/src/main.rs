//! The `rsock` command.

#![allow(clippy::print_stdout)]

mod bench;
mod key;
mod run;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Moves unmodified TCP programs onto RDMA and shared memory.
#[derive(Parser)]
#[command(name = "rsock", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command with its TCP sockets on the fastest path
    Run(run::Arguments),
    /// Make the site key if there is none, and print its fingerprint and path
    Key(key::Arguments),
    /// Measure transports side by side
    Bench(bench::Arguments),
    #[command(hide = true)]
    BenchWorker(bench::worker::Arguments),
}

fn main() -> ExitCode {
    let (result, failure) = match Cli::parse().command {
        Command::Run(arguments) => (run::main(arguments), run::OWN_FAILURE),
        Command::Key(arguments) => (key::main(arguments), 1),
        Command::Bench(arguments) => (bench::main(arguments), 1),
        Command::BenchWorker(arguments) => (bench::worker::main(arguments), 1),
    };
    result.unwrap_or_else(|error| {
        eprintln!("rsock: {error:#}");
        ExitCode::from(failure)
    })
}
