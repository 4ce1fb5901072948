//! A service's settings, as systemd has worked them out from all its files.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub fn systemctl(words: &[&str]) -> Result<String> {
    let output = Command::new("systemctl").args(words).output().context("cannot run systemctl")?;
    ensure!(
        output.status.success(),
        "systemctl {}: {}",
        words[0],
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub struct Unit {
    pub name: String,
    properties: BTreeMap<String, String>,
}

impl Unit {
    /// Reads the output of `systemctl show`.
    pub fn parse(text: &str) -> Self {
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        let properties: BTreeMap<String, String> =
            pairs.map(|(name, value)| (name.into(), value.into())).collect();
        Self { name: properties.get("Id").cloned().unwrap_or_default(), properties }
    }

    fn load(name: &str) -> Result<Self> {
        let unit = Self::parse(&systemctl(&["show", "--", name])?);
        ensure!(
            unit.text("LoadState") == "loaded",
            "systemd has no unit {name:?} ({})",
            unit.text("LoadState")
        );
        ensure!(unit.name.ends_with(".service"), "{name:?} is not a service");
        Ok(unit)
    }

    /// A service that only groups others, as Debian's postgresql.service does its clusters, stands for those.
    pub fn load_all(names: &[String]) -> Result<Vec<Self>> {
        let mut units = BTreeMap::new();
        for name in names {
            let unit = Self::load(name)?;
            let parts = unit
                .words("ConsistsOf")
                .filter(|part| unit.text("Type") == "oneshot" && part.ends_with(".service"));
            let parts: Vec<_> = parts.map(Self::load).collect::<Result<_>>()?;
            units.extend(
                if parts.is_empty() { vec![unit] } else { parts }
                    .into_iter()
                    .map(|unit| (unit.name.clone(), unit)),
            );
        }
        Ok(units.into_values().collect())
    }

    pub fn text(&self, property: &str) -> &str {
        self.properties.get(property).map_or("", String::as_str)
    }

    pub fn words(&self, property: &str) -> impl Iterator<Item = &str> {
        self.text(property).split_whitespace()
    }

    pub fn is_on(&self, property: &str) -> bool {
        !matches!(self.text(property), "" | "no")
    }

    /// Those of `wanted` that a list forbids. It names what is allowed, or after a `~` what is not.
    pub fn forbidden<'a>(&self, property: &str, wanted: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
        let list = self.text(property);
        let is_listed = |name: &str| {
            list.trim_start_matches('~').split_whitespace().any(|word| word.split(':').next() == Some(name))
        };
        wanted
            .into_iter()
            .filter(|name| !list.is_empty() && is_listed(name) == list.starts_with('~'))
            .collect()
    }

    /// The user of the service's main process, if it is running.
    pub fn running_user(&self) -> Option<u32> {
        Some(procfs::process::Process::new(self.text("MainPID").parse().ok()?).ok()?.status().ok()?.euid)
    }
}
