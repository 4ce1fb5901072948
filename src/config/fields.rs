//! Every setting: its names, and how its value is read and shown. Files and variables share the parsers.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::value::{MAX_ENTRIES, NO_MEMORY, Parsed, ports, switch};
use super::{BadSetting, Origin, Settings, Sizes, Transport};

/// The variable that names the transport.
pub const TRANSPORT_VARIABLE: &str = "RSOCK_TRANSPORT";
/// The variable that forbids falling back to TCP.
pub const STRICT_VARIABLE: &str = "RSOCK_STRICT";
/// The variable that lists trusted subnets.
pub const TRUST_VARIABLE: &str = "RSOCK_TRUST";
/// The variable that names the site key's file.
pub const KEY_VARIABLE: &str = "RSOCK_KEY_FILE";
/// The variable that keeps the preload in the environment of children.
pub const KEEP_VARIABLE: &str = "RSOCK_KEEP_PRELOAD";
/// The variable that says how busy a connection must be to get a lane.
pub const UPGRADE_VARIABLE: &str = "RSOCK_UPGRADE_AFTER";

/// The variable that names a file to read in place of the user's.
pub const CONFIG_VARIABLE: &str = "RSOCK_CONFIG";

/// One setting, with its key in a file and its environment variable.
pub struct Field {
    pub key: &'static str,
    pub variable: &'static str,
    set: fn(&mut Settings, &str) -> Parsed<()>,
    show: fn(&Settings) -> String,
}

impl Field {
    /// Parses and stores a value, and records where it came from.
    pub fn apply(&self, settings: &mut Settings, value: &str, origin: Origin) -> Result<(), BadSetting> {
        (self.set)(settings, value).map_err(|problem| BadSetting::new(&origin, self.key, value, problem))?;
        settings.origins.push((self.key, origin));
        Ok(())
    }
}

/// Makes a [`Field`] from its key, its variable, its member of [`Settings`] and its parser. A fifth argument formats
/// a value that does not implement `Display`.
macro_rules! field {
    ($key:literal, $variable:expr, $($place:ident).+, $parse:expr) => {
        field!($key, $variable, $($place).+, $parse, ToString::to_string)
    };
    ($key:literal, $variable:expr, $($place:ident).+, $parse:expr, $show:expr) => {
        Field {
            key: $key,
            variable: $variable,
            set: |settings, text| $parse(text).map(|value| settings.$($place).+ = value),
            show: |settings| $show(&settings.$($place).+),
        }
    };
}

pub const FIELDS: &[Field] = &[
    field!("transport", TRANSPORT_VARIABLE, transport, str::parse),
    field!("c_api", "RSOCK_C_API", c_api, api_transport),
    field!("strict", STRICT_VARIABLE, strict, switch),
    field!("log", "RSOCK_LOG", log, switch),
    field!("trust", TRUST_VARIABLE, trusted, subnets, show_subnets),
    field!("rdma_subnets", "RSOCK_RDMA_SUBNETS", rdma_subnets, subnets, show_subnets),
    field!("control_ports", "RSOCK_CONTROL_PORTS", control_ports, control_ports, show_ports),
    field!("key_file", KEY_VARIABLE, key_file, path, show_path),
    field!("keep_preload", KEEP_VARIABLE, keep_preload, switch),
    field!("upgrade_after", UPGRADE_VARIABLE, upgrade_after, number),
    field!("spin_us", "RSOCK_SPIN_US", spin, micros, |time: &Duration| time.as_micros().to_string()),
    field!("connect_timeout_ms", "RSOCK_CONNECT_TIMEOUT_MS", connect_timeout, millis, |time: &Duration| time
        .as_millis()
        .to_string()),
    field!("send_queue", "RSOCK_SEND_QUEUE", sizes.send_queue, count),
    field!("receive_queue", "RSOCK_RECEIVE_QUEUE", sizes.receive_queue, count),
    field!("inline", "RSOCK_INLINE", sizes.inline, count),
    field!("iomap_size", "RSOCK_IOMAP_SIZE", sizes.iomap_size, count),
    field!("send_buffer", "RSOCK_SEND_BUFFER", sizes.send_buffer, bytes),
    field!("receive_buffer", "RSOCK_RECEIVE_BUFFER", sizes.receive_buffer, bytes),
    field!("fork_scheme", "RSOCK_FORK_SCHEME", fork_scheme, switch),
];

pub fn named(key: &str) -> Option<&'static Field> {
    FIELDS.iter().find(|field| field.key == key)
}

impl Settings {
    /// Each setting's key, its value, and where that came from.
    pub fn listing(&self) -> impl Iterator<Item = (&'static str, String, Origin)> {
        FIELDS.iter().map(|field| {
            let origin = self.origins.iter().rfind(|(key, _)| *key == field.key);
            (field.key, (field.show)(self), origin.map_or(Origin::Default, |(_, origin)| origin.clone()))
        })
    }
}

fn api_transport(text: &str) -> Parsed<Transport> {
    let is_offered = |transport: &Transport| matches!(transport, Transport::Rsocket | Transport::Auto);
    text.parse().ok().filter(is_offered).ok_or("expected rsocket or auto")
}

fn up_to(text: &str, most: u64, expected: &'static str) -> Parsed<u64> {
    text.parse().ok().filter(|number| *number <= most).ok_or(expected)
}

fn number(text: &str) -> Parsed<u64> {
    up_to(text, 1_000_000, "expected a whole number up to 1000000")
}

fn micros(text: &str) -> Parsed<Duration> {
    number(text).map(Duration::from_micros)
}

fn millis(text: &str) -> Parsed<Duration> {
    number(text).map(Duration::from_millis)
}

fn count(text: &str) -> Parsed<u16> {
    up_to(text, Sizes::MAX_QUEUE.into(), "expected a whole number up to 65534").map(|count| count as u16)
}

fn bytes(text: &str) -> Parsed<usize> {
    up_to(text, Sizes::MAX_BUFFER as u64, "expected a number of bytes up to 67108864").map(|len| len as usize)
}

fn subnets(text: &str) -> Parsed<Vec<super::Subnet>> {
    let words = || text.split([',', ' ', '\t']).filter(|word| !word.is_empty());
    let (count, mut subnets) = (words().count(), Vec::new());
    if count > MAX_ENTRIES {
        return Err("more than 250000 subnets");
    }
    subnets.try_reserve_exact(count).map_err(|_| NO_MEMORY)?;
    for word in words() {
        subnets.push(word.parse()?);
    }
    Ok(subnets)
}

fn show_subnets(subnets: &[super::Subnet]) -> String {
    subnets.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}

fn control_ports(text: &str) -> Parsed<Option<RangeInclusive<u16>>> {
    if text.is_empty() {
        return Ok(None);
    }
    let ports = ports(text)?;
    if *ports.start() == 0 || ports.len() > 256 {
        Err("expected up to 256 ports, from 1 on")
    } else {
        Ok(Some(ports))
    }
}

fn show_ports(ports: &Option<RangeInclusive<u16>>) -> String {
    ports.as_ref().map_or_else(String::new, |ports| format!("{}-{}", ports.start(), ports.end()))
}

fn path(text: &str) -> Parsed<Option<std::path::PathBuf>> {
    if text.is_empty() { Err("expected a path") } else { Ok(Some(text.into())) }
}

fn show_path(path: &Option<std::path::PathBuf>) -> String {
    path.as_ref().map_or_else(String::new, |path| path.display().to_string())
}
