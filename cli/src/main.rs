//! The `rsock` command.

#![allow(clippy::print_stdout)]
#![cfg_attr(not(test), no_main)]

mod acmd;
mod addresses;
mod bench;
mod by_libc;
mod config;
mod doctor;
mod key;
mod preload;
mod run;
mod service;
mod signals;
mod status;
mod table;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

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
    /// Have a systemd service run under rsock, by a drop-in that loosens only what lanes need
    Enable(service::Arguments),
    /// Remove the drop-in that `enable` wrote
    Disable(service::Arguments),
    /// List the connections of processes under rsock, with their paths and the reasons for TCP
    Status(status::Arguments),
    /// Check this host's libraries, devices, limits and settings, and try each transport
    Doctor(doctor::Arguments),
    /// Show each setting in force, and where it came from
    Config(config::Arguments),
    /// Make the site key if there is none, and print its fingerprint and path
    Key(key::Arguments),
    /// Measure transports side by side
    Bench(bench::Arguments),
    /// Print the RDMA path to a host
    Route(addresses::Route),
    /// Print the IP addresses of the port that has a GID
    Lookup(addresses::Lookup),
    /// Serve paths to other programs, in ibacm's protocol
    Acmd(acmd::Arguments),
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    #[command(hide = true)]
    Manual { folder: std::path::PathBuf },
    #[command(hide = true)]
    BenchWorker(bench::worker::Arguments),
}

fn completions(shell: clap_complete::Shell) -> ExitCode {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "rsock", &mut script);
    table::print(&String::from_utf8_lossy(&script));
    ExitCode::SUCCESS
}

/// Rust's own start-up is left out, because `rsock run` becomes another program. That start-up opens closed standard
/// descriptors, forgets whether SIGPIPE was ignored, and makes system calls that a seccomp filter may kill for.
#[allow(unsafe_code, clippy::exit)]
#[cfg_attr(not(test), unsafe(export_name = "main"))]
#[cfg_attr(test, allow(dead_code))]
extern "C" fn start() -> ! {
    signals::ignore_broken_pipes();
    let code = std::panic::catch_unwind(run_command).unwrap_or(ExitCode::from(101));
    std::process::exit((0..=u8::MAX).find(|status| ExitCode::from(*status) == code).map_or(1, i32::from))
}

fn run_command() -> ExitCode {
    let (result, failure) = match Cli::parse().command {
        Command::Run(arguments) => (run::main(arguments), run::OWN_FAILURE),
        Command::Enable(arguments) => (service::enable(arguments), 1),
        Command::Disable(arguments) => (service::disable(arguments), 1),
        Command::Status(arguments) => (status::main(arguments), 1),
        Command::Doctor(arguments) => (doctor::main(arguments), 1),
        Command::Config(arguments) => (config::main(arguments), 1),
        Command::Route(arguments) => (addresses::route(arguments), 1),
        Command::Lookup(arguments) => (addresses::lookup(arguments), 1),
        Command::Acmd(arguments) => (acmd::main(arguments), 1),
        Command::Completions { shell } => (Ok(completions(shell)), 1),
        Command::Manual { folder } => (
            clap_mangen::generate_to(Cli::command(), folder).map(|()| ExitCode::SUCCESS).map_err(Into::into),
            1,
        ),
        Command::Key(arguments) => (key::main(arguments), 1),
        Command::Bench(arguments) => (bench::main(arguments), 1),
        Command::BenchWorker(arguments) => (bench::worker::main(arguments), 1),
    };
    result.unwrap_or_else(|error| {
        eprintln!("rsock: {error:#}");
        ExitCode::from(failure)
    })
}
