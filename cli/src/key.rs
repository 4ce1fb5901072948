//! `rsock key` makes the site key if there is none, and prints its fingerprint.

use std::process::ExitCode;

use anyhow::{Context, Result};
use rsock::config::{KEY_VARIABLE, Key, Settings};

#[derive(clap::Args)]
pub struct Arguments {
    /// Make a new key even if there is one. Programs that are running keep the old one
    #[arg(long)]
    replace: bool,
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    let path = Settings::read(|name| std::env::var_os(name))?.key_file;
    let path = path.with_context(|| format!("no place for a key: set HOME or {KEY_VARIABLE}"))?;
    Key::create(&path, arguments.replace).with_context(|| format!("cannot make the key {path:?}"))?;
    let key = Key::read(&path).with_context(|| format!("cannot use the key {path:?}"))?;
    println!("{} {}", key.fingerprint(), path.display());
    Ok(ExitCode::SUCCESS)
}
