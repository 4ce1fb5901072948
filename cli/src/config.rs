//! The flags that override settings, and `rsock config`, which shows what is in force.

use std::env;
use std::process::ExitCode;

use anyhow::Result;
use rsock::config::{
    BadSetting, CONFIG_VARIABLE, KEEP_VARIABLE, Origin, STRICT_VARIABLE, Settings, Subnet,
    TRANSPORT_VARIABLE, TRUST_VARIABLE, Transport,
};
use serde_json::json;

use crate::table;

#[derive(clap::Args, Default)]
pub struct Flags {
    /// auto (the default), shm or rdma: TCP with a fast lane beside it. rsocket or sdp: native RDMA. tcp: leave
    /// sockets alone [env: RSOCK_TRANSPORT]
    #[arg(long, value_name = "T")]
    transport: Option<Transport>,
    /// Peers in this subnet need no key for an RDMA lane. May be repeated [env: RSOCK_TRUST]
    #[arg(long, value_name = "SUBNET", value_delimiter = ',')]
    trust: Vec<Subnet>,
    /// Report busy connections that stay on TCP; with rsocket or sdp, fail them [env: RSOCK_STRICT]
    #[arg(long)]
    strict: bool,
    /// Put the preload back when a program clears the environment of its child [env: RSOCK_KEEP_PRELOAD]
    #[arg(long)]
    keep_preload: bool,
    /// Read this file in place of ~/.config/rsock/config.toml [env: RSOCK_CONFIG]
    #[arg(long, value_name = "FILE")]
    config: Option<std::path::PathBuf>,
}

impl Flags {
    /// The environment variables that pass these flags on to a program.
    pub fn variables(&self) -> Vec<(&'static str, std::ffi::OsString)> {
        let trusted: Vec<_> = self.trust.iter().map(Subnet::to_string).collect();
        let file = self.config.as_ref().and_then(|path| std::path::absolute(path).ok());
        let all = [
            (TRANSPORT_VARIABLE, self.transport.map_or("", Transport::name).into()),
            (TRUST_VARIABLE, trusted.join(",").into()),
            (STRICT_VARIABLE, if self.strict { "1" } else { "" }.into()),
            (KEEP_VARIABLE, if self.keep_preload { "1" } else { "" }.into()),
            (CONFIG_VARIABLE, file.unwrap_or_default().into_os_string()),
        ];
        all.into_iter().filter(|(_, value)| !value.is_empty()).collect()
    }

    pub fn settings(&self) -> Result<Settings, BadSetting> {
        Settings::read(|name| self.variable(name))
    }

    /// The settings as the preload will read them in this program.
    pub fn settings_for(&self, program: &str) -> Result<Settings, BadSetting> {
        Settings::read_for(program, "/".as_ref(), |name| self.variable(name))
    }

    fn variable(&self, name: &str) -> Option<std::ffi::OsString> {
        self.variables()
            .into_iter()
            .find(|flag| flag.0 == name)
            .map(|flag| flag.1)
            .or_else(|| env::var_os(name))
    }
}

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    flags: Flags,
    /// Show only the rules for the program of this name
    program: Option<String>,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

pub fn main(arguments: Arguments) -> Result<ExitCode> {
    let flags = arguments.flags.variables();
    let mut settings = arguments.flags.settings()?;
    if let Some(program) = &arguments.program {
        settings = settings.for_program(program);
    }
    let source = |key: &str, origin: Origin| match origin {
        Origin::Variable(name) if flags.iter().any(|flag| flag.0 == name) => {
            format!("--{}", key.replace('_', "-"))
        }
        origin => origin.to_string(),
    };
    let values: Vec<_> =
        settings.listing().map(|(key, value, origin)| [key.into(), value, source(key, origin)]).collect();
    let rules: Vec<_> = settings
        .rules
        .iter()
        .map(|rule| ["rule".into(), rule.to_string(), rule.origin.to_string()])
        .collect();
    if arguments.json {
        let values: serde_json::Map<_, _> = values
            .iter()
            .map(|[key, value, from]| (key.clone(), json!({"value": value, "from": from})))
            .collect();
        let rules: Vec<_> = rules.iter().map(|[_, rule, from]| json!({"rule": rule, "from": from})).collect();
        table::print(&format!("{:#}\n", json!({"version": 1, "settings": values, "rules": rules})));
    } else {
        let rows = [["SETTING", "VALUE", "FROM"].map(String::from)].into_iter().chain(values).chain(rules);
        table::print(&table::render(&rows.map(Vec::from).collect::<Vec<_>>()));
    }
    Ok(ExitCode::SUCCESS)
}
