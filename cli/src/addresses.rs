//! `rsock lookup` and `rsock route`.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rsock::resolve::{self, Address, Query, Service};
use serde_json::{Value, json};
use zerocopy::IntoBytes;

use crate::table;

const DAEMON_LIMIT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Lookup {
    /// As `ibv_devinfo -v` or sysfs shows it
    gid: Ipv6Addr,
    /// Wait this long for the port to become a neighbour
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = parse_seconds)]
    timeout: Duration,
    /// Print JSON instead of lines
    #[arg(long)]
    json: bool,
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    text.parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or("expected a number of seconds")
}

/// Formats an IP address. Its scope is shown as an interface's name, which is the form that `ping` and `ssh` take.
fn show(address: &SocketAddr) -> String {
    let name = |index| {
        std::os::unix::net::UnixDatagram::unbound()
            .ok()
            .and_then(|socket| rustix::net::netdevice::index_to_name(socket, index).ok())
    };
    match address {
        SocketAddr::V6(address) if address.scope_id() != 0 => {
            format!(
                "{}%{}",
                address.ip(),
                name(address.scope_id()).unwrap_or_else(|| address.scope_id().to_string())
            )
        }
        _ => address.ip().to_string(),
    }
}

pub fn lookup(arguments: Lookup) -> Result<ExitCode> {
    let addresses: Vec<_> = match resolve::lookup(arguments.gid.octets(), arguments.timeout) {
        Err(error) if error.raw_os_error() == Some(libc::ENODATA) => {
            bail!("no record of {}: it is neither this host's nor a neighbour's", arguments.gid)
        }
        found => found?.iter().map(show).collect(),
    };
    let json = json!({"version": 1, "gid": arguments.gid, "addresses": addresses});
    table::print(&(if arguments.json { format!("{json:#}") } else { addresses.join("\n") } + "\n"));
    Ok(ExitCode::SUCCESS)
}

#[derive(clap::Args)]
pub struct Route {
    /// An IP address, or a name from the hosts file or the DNS
    host: String,
    /// Start from this address or name of this host's
    #[arg(long, short)]
    source: Option<String>,
    /// Ask the daemon at this socket, and not the service inside this command
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

pub fn route(arguments: Route) -> Result<ExitCode> {
    let mut query = Query::to(&*arguments.host);
    query.source = arguments.source.as_deref().map(Address::from);
    let answer = match &arguments.socket {
        Some(path) => resolve::ask_daemon(path, &query, DAEMON_LIMIT)
            .with_context(|| format!("no answer from the daemon at {path:?}"))?,
        None => Service::built_in()?.resolve(&query),
    };
    let path = answer.with_context(|| format!("no path to {:?}", arguments.host))?.path;
    let fields = [
        ("sgid", json!(IpAddr::from(path.sgid))),
        ("dgid", json!(IpAddr::from(path.dgid))),
        ("slid", json!(path.slid.get())),
        ("dlid", json!(path.dlid.get())),
        ("pkey", json!(path.pkey.get())),
        ("sl", json!(path.service_level.get() & 0x0F)),
        ("traffic_class", json!(path.traffic_class)),
        ("flow_label", json!(path.flow_label())),
        ("hop_limit", json!(path.hop_limit())),
        ("mtu", json!(path.mtu_bytes())),
        ("rate", json!(path.rate & 0x3F)),
        ("packet_lifetime", json!(path.lifetime & 0x3F)),
    ];
    if arguments.json {
        let record =
            ("record", path.as_bytes().iter().map(|byte| format!("{byte:02x}")).collect::<String>().into());
        let path: serde_json::Map<_, _> =
            fields.into_iter().chain([record]).map(|(name, value)| (name.into(), value)).collect();
        table::print(&format!("{:#}\n", json!({"version": 1, "host": arguments.host, "paths": [path]})));
    } else {
        let cell = |(name, value): &(&str, Value)| match value {
            _ if *name == "pkey" => format!("{:#06x}", path.pkey.get()),
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        table::print(&table::render(&[
            fields.iter().map(|field| field.0.to_uppercase()).collect(),
            fields.iter().map(cell).collect(),
        ]));
    }
    Ok(ExitCode::SUCCESS)
}
