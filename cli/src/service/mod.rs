//! `rsock enable` and `rsock disable` write and remove the drop-in that runs a systemd service under rsock.

mod drop_in;
mod unit;

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use rsock::config::SYSTEM_KEY;

use crate::key::readers::{self, Readers};
use crate::{key, preload};
use drop_in::Host;
use unit::{Unit, systemctl};

const UNITS: &str = "/etc/systemd/system";
/// A drop-in begins with this, which has its format's version. A file without it is not ours, and is left alone.
const HEADING: &str = "# Written by `rsock enable` (format 1). `rsock disable` removes it.\n";
/// A comment that begins so names a user who may read the key only for this unit's sake.
const READER: &str = "# This unit's user was let read the site key: ";

#[derive(clap::Args)]
pub struct Arguments {
    /// The services, as systemctl names them
    #[arg(required = true, value_name = "UNIT")]
    units: Vec<String>,
    /// Also restart the services that are running
    #[arg(long)]
    now: bool,
}

fn path_for(unit: &Unit) -> PathBuf {
    Path::new(UNITS).join(format!("{}.d/rsock.conf", unit.name))
}

fn reader_in(drop_in: &str) -> Option<u32> {
    drop_in.lines().find_map(|line| line.strip_prefix(READER)?.trim().parse().ok())
}

/// The users who may read the key for the sake of a unit that is enabled.
fn readers_for_units() -> BTreeSet<u32> {
    let folders = fs::read_dir(UNITS).into_iter().flatten().flatten();
    folders
        .filter_map(|folder| reader_in(&fs::read_to_string(folder.path().join("rsock.conf")).ok()?))
        .collect()
}

/// Undoes [`add`], and lists what that has changed.
fn remove(unit: &Unit) -> Result<Vec<String>> {
    let path = path_for(unit);
    let text = match fs::read_to_string(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        text => text.with_context(|| format!("cannot read {path:?}"))?,
    };
    ensure!(
        text.contains(HEADING.trim_end()),
        "{path:?} was not written by `rsock enable`; move it away first"
    );
    fs::remove_file(&path).with_context(|| format!("cannot remove {path:?}"))?;
    // The folder stays if it has other drop-ins.
    let _ = path.parent().map(fs::remove_dir);
    let (key, mut changes) = (Path::new(SYSTEM_KEY), vec![format!("removed {}", path.display())]);
    if let Some(user) = reader_in(&text).filter(|user| key.exists() && !readers_for_units().contains(user)) {
        let mut readers = Readers::of(key)?;
        readers.users.remove(&user);
        readers.apply(key)?;
        changes.push(format!("user {user} may no longer read {SYSTEM_KEY}"));
    }
    Ok(changes)
}

/// Lets the unit's user read the system's key. Returns that user, unless they could read it for another reason.
fn share_key(unit: &Unit) -> Result<Option<u32>> {
    let path = Path::new(SYSTEM_KEY);
    if !path.exists() {
        key::make_system_key()?;
        println!("made {SYSTEM_KEY}; every host needs the same one");
    }
    let user = match unit.text("User") {
        _ if unit.is_on("DynamicUser") => return Ok(None),
        "" => unit.running_user(),
        name => Some(readers::id_of(name)?),
    };
    if user.is_none() {
        println!(
            "{} is not running; if it starts its server as another user, run `rsock key --allow USER`",
            unit.name
        );
    }
    let Some(user) = user.filter(|user| *user != 0) else { return Ok(None) };
    let mut readers = Readers::of(path)?;
    if !readers.users.insert(user) {
        return Ok(readers_for_units().get(&user).copied());
    }
    readers.apply(path)?;
    println!("user {user} may now read {SYSTEM_KEY}");
    Ok(Some(user))
}

fn add(unit: &Unit, host: &Host) -> Result<()> {
    let mut text = drop_in::for_unit(unit, host)?;
    if let Some(user) = host.needs_key.then(|| share_key(unit)).transpose()?.flatten() {
        text += &format!("{READER}{user}\n");
    }
    let path = path_for(unit);
    let written = path
        .parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| fs::write(&path, format!("{HEADING}{text}")));
    written.with_context(|| format!("cannot write {path:?}"))?;
    println!("wrote {}:", path.display());
    text.lines().for_each(|line| println!("    {line}"));
    Ok(())
}

fn apply(units: &[Unit], restarts: bool) -> Result<ExitCode> {
    systemctl(&["daemon-reload"])?;
    for unit in units.iter().filter(|unit| unit.text("ActiveState") == "active") {
        if restarts {
            systemctl(&["try-restart", "--", &unit.name])?;
            println!("restarted {}", unit.name);
        } else {
            println!("this takes effect at `systemctl restart {}`", unit.name);
        }
    }
    Ok(ExitCode::SUCCESS)
}

pub fn enable(arguments: Arguments) -> Result<ExitCode> {
    let library = preload::find()?;
    let has_rdma = Path::new("/dev/infiniband/rdma_cm").exists();
    let needs_key = has_rdma || [SYSTEM_KEY, "/run/rsock"].iter().any(|path| Path::new(path).exists());
    let host = Host { preload_entry: preload::entry_for(&library), library, has_rdma, needs_key };
    // What a unit needs is worked out from its own settings, so an earlier drop-in goes first.
    for unit in Unit::load_all(&arguments.units)? {
        remove(&unit)?;
    }
    systemctl(&["daemon-reload"])?;
    let units = Unit::load_all(&arguments.units)?;
    units.iter().try_for_each(|unit| add(unit, &host))?;
    apply(&units, arguments.now)
}

pub fn disable(arguments: Arguments) -> Result<ExitCode> {
    let mut changed = Vec::new();
    for unit in Unit::load_all(&arguments.units)? {
        let changes = remove(&unit)?;
        changes.iter().for_each(|change| println!("{change}"));
        if changes.is_empty() {
            println!("{} was not enabled", unit.name);
        } else {
            changed.push(unit);
        }
    }
    apply(&changed, arguments.now)
}
