//! `rsock run` sets up the preload and then execs the command.

mod reach;
mod summary;

use std::env;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use rsock::config::{Key, Settings, Transport};

use crate::config::Flags;
use crate::preload;

/// These three exit statuses are those of env(1), which commands rarely use themselves.
pub const OWN_FAILURE: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    flags: Flags,
    /// When the command ends, print what share of its bytes was accelerated, and why the rest was not
    #[arg(long)]
    summary: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// `LD_PRELOAD` with `library` after what is there already, since sanitizers insist on being first.
fn preload_list(existing: OsString, library: &Path) -> OsString {
    let (mut list, library) = (existing, library.as_os_str());
    if !list.as_bytes().split(preload::is_separator).any(|entry| entry == library.as_bytes()) {
        list.push(if list.is_empty() { "" } else { ":" });
        list.push(library);
    }
    list
}

/// AddressSanitizer refuses to start behind any preload unless it is told otherwise. The preload gives it this option
/// as a default, but a program's own defaults replace those. The user's options come later, and so prevail.
fn sanitizer_options(existing: OsString) -> OsString {
    const OPTION: &str = "verify_asan_link_order=0";
    if existing.as_bytes().starts_with(OPTION.as_bytes()) {
        return existing;
    }
    let mut options = OsString::from(OPTION);
    options.push(if existing.is_empty() { "" } else { ":" });
    options.push(existing);
    options
}

/// Makes the site key if the settings may need one. A failure does not stop the program, which may never use the key.
pub fn make_key(settings: &Settings) {
    let may_need_key = settings.may_use(|transport| matches!(transport, Transport::Auto | Transport::Rdma));
    if let Some(path) = settings.key_path().filter(|_| may_need_key)
        && let Err(error) = Key::create_in_passing(path)
        && settings.log
    {
        eprintln!("rsock: cannot make the key {path:?}: {error}");
    }
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    let (program, rest) = arguments.command.split_first().context("no command")?;
    // The preload reports a mistake itself, and leaves the program on TCP.
    let name = Path::new(program).file_name().unwrap_or_default().to_string_lossy();
    if let Ok(settings) = arguments.flags.settings_for(&name) {
        make_key(&settings);
    }
    if let Some(kind) = reach::obstacle(program) {
        eprintln!(
            "rsock: {program:?} is {kind}, which a preload cannot reach; its own connections will use TCP"
        );
    }
    let mut command = Command::new(program);
    command.args(rest).envs(arguments.flags.variables());
    crate::signals::pass_on_broken_pipes(&mut command);
    let library = preload::entry_for(&preload::find()?);
    command.env("LD_PRELOAD", preload_list(env::var_os("LD_PRELOAD").unwrap_or_default(), &library));
    command.env("ASAN_OPTIONS", sanitizer_options(env::var_os("ASAN_OPTIONS").unwrap_or_default()));
    let error = if arguments.summary {
        match summary::run(&mut command)? {
            Ok(status) => return Ok(status),
            Err(error) => error,
        }
    } else {
        command.exec()
    };
    eprintln!("rsock: cannot run {program:?}: {error}");
    Ok(if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN }.into())
}
