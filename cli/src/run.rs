//! `rsock run`: becomes the command, with the preload in place.

use std::env;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use rsock::config::{Key, STRICT_VARIABLE, Settings, Subnet, TRANSPORT_VARIABLE, TRUST_VARIABLE, Transport};

/// Exit statuses as env(1) has them, apart from any that the command could mean.
pub const OWN_FAILURE: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

const PRELOAD_VARIABLE: &str = "RSOCK_PRELOAD";
const PRELOAD_NAME: &str = "librsock_preload.so";

#[derive(clap::Args)]
pub struct Arguments {
    /// auto (the default), shm or rdma: TCP with a fast lane beside it. rsocket: native RDMA, as stock
    /// speaks it. tcp: leave sockets alone [env: RSOCK_TRANSPORT]
    #[arg(long, value_name = "T")]
    transport: Option<Transport>,
    /// Peers in this subnet need no key for an RDMA lane. May be repeated [env: RSOCK_TRUST]
    #[arg(long, value_name = "SUBNET", value_delimiter = ',')]
    trust: Vec<Subnet>,
    /// Report busy connections that stay on TCP; with rsocket, fail them [env: RSOCK_STRICT]
    #[arg(long)]
    strict: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// The preload that `RSOCK_PRELOAD` names, or else the one beside this program or in ../lib.
pub fn find_preload() -> Result<PathBuf> {
    let path = match env::var_os(PRELOAD_VARIABLE).filter(|path| !path.is_empty()) {
        Some(path) => {
            Path::new(&path).canonicalize().with_context(|| format!("{PRELOAD_VARIABLE}={path:?}"))?
        }
        None => {
            let program = env::current_exe().context("cannot find this program")?;
            let places =
                [program.with_file_name(PRELOAD_NAME), program.with_file_name("../lib").join(PRELOAD_NAME)];
            let found = places.iter().find_map(|path| path.canonicalize().ok());
            found.with_context(|| {
                format!("no {PRELOAD_NAME} beside {program:?}; set {PRELOAD_VARIABLE} to its path")
            })?
        }
    };
    ensure!(path.is_file(), "{path:?} is not a file");
    ensure!(
        !path.as_os_str().as_bytes().iter().any(is_separator),
        "LD_PRELOAD cannot hold a space or colon: {path:?}"
    );
    Ok(path)
}

fn is_separator(byte: &u8) -> bool {
    matches!(byte, b' ' | b':')
}

/// `LD_PRELOAD` with `library` after what is there already, since sanitizers insist on being first.
fn preload_list(existing: OsString, library: &Path) -> OsString {
    let (mut list, library) = (existing, library.as_os_str());
    if !list.as_bytes().split(is_separator).any(|entry| entry == library.as_bytes()) {
        list.push(if list.is_empty() { "" } else { ":" });
        list.push(library);
    }
    list
}

/// A home that cannot be written to must not stop the program, which may never need the key.
pub fn make_key(settings: &Settings) {
    if let (Transport::Auto | Transport::Rdma, Some(path)) = (settings.transport, &settings.key_file)
        && let Err(error) = Key::create(path, false)
        && settings.log
    {
        eprintln!("rsock: cannot make the key {path:?}: {error}");
    }
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    let trusted: Vec<_> = arguments.trust.iter().map(Subnet::to_string).collect();
    let flags = [
        (TRANSPORT_VARIABLE, arguments.transport.map_or("", Transport::name).to_owned()),
        (TRUST_VARIABLE, trusted.join(",")),
        (STRICT_VARIABLE, if arguments.strict { "1" } else { "" }.to_owned()),
    ];
    let flags: Vec<_> = flags.into_iter().filter(|flag| !flag.1.is_empty()).collect();
    let flag = |name: &str| flags.iter().find(|flag| flag.0 == name).map(|flag| (&flag.1).into());
    make_key(&Settings::read(|name| flag(name).or_else(|| env::var_os(name)))?);
    let preloads = preload_list(env::var_os("LD_PRELOAD").unwrap_or_default(), &find_preload()?);
    let (program, rest) = arguments.command.split_first().context("no command")?;
    let error = Command::new(program).args(rest).envs(flags).env("LD_PRELOAD", preloads).exec();
    eprintln!("rsock: cannot run {program:?}: {error}");
    Ok(if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN }.into())
}
