//! `rsock key` makes the site key if there is none, lets users read it, and prints its fingerprint.

pub mod readers;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use rsock::config::{KEY_VARIABLE, Key, SYSTEM_KEY, Settings};

use readers::Readers;

#[derive(clap::Args)]
pub struct Arguments {
    /// Make a new key even if there is one. Programs that are running keep the old one
    #[arg(long)]
    replace: bool,
    /// Act on /etc/rsock/key, which serves every user who has no key of their own. It starts as a copy of yours
    #[arg(long)]
    system: bool,
    /// Let this user read /etc/rsock/key, as a service's must. May be repeated
    #[arg(long, value_name = "USER")]
    allow: Vec<String>,
    /// Undo --allow. May be repeated
    #[arg(long, value_name = "USER")]
    deny: Vec<String>,
}

fn own_path() -> Result<Option<PathBuf>> {
    Ok(Settings::read(|name| std::env::var_os(name))?.key_path().map(PathBuf::from))
}

/// Makes the system's key if there is none. The caller's own is copied there, or this host would have two.
pub fn make_system_key() -> Result<()> {
    let path = Path::new(SYSTEM_KEY);
    let own = own_path()?.filter(|_| !path.exists()).and_then(|own| Key::read(&own).ok());
    own.map_or_else(|| Key::create(path, false), |own| own.write(path, false))
        .with_context(|| format!("cannot make the key {path:?}"))
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    let changes_readers = !arguments.allow.is_empty() || !arguments.deny.is_empty();
    let path = if arguments.system || changes_readers {
        make_system_key()?;
        PathBuf::from(SYSTEM_KEY)
    } else {
        own_path()?.with_context(|| format!("no place for a key: set HOME or {KEY_VARIABLE}"))?
    };
    let earlier_readers =
        Readers::of(&path).ok().filter(|_| arguments.replace && path == Path::new(SYSTEM_KEY));
    Key::create(&path, arguments.replace).with_context(|| format!("cannot make the key {path:?}"))?;
    if changes_readers || earlier_readers.is_some() {
        let mut readers = earlier_readers.map_or_else(|| Readers::of(&path), Ok)?;
        for user in &arguments.allow {
            readers.users.insert(readers::id_of(user)?);
        }
        for user in &arguments.deny {
            readers.users.remove(&readers::id_of(user)?);
        }
        readers.apply(&path)?;
    }
    let key = Key::read(&path).with_context(|| format!("cannot use the key {path:?}"))?;
    println!("{} {}", key.fingerprint(), path.display());
    Ok(ExitCode::SUCCESS)
}
