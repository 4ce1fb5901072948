//! Every setting: its names, and how its value is read and shown. Files and variables share the parsers.

use std::time::Duration;

use super::{
    KEY_VARIABLE, STRICT_VARIABLE, Settings, Sizes, TRANSPORT_VARIABLE, TRUST_VARIABLE, UPGRADE_VARIABLE,
};

pub type Parsed<T> = Result<T, &'static str>;

/// The most rules in one file, subnets in one list, and lines in stock's preload_config.
pub const MAX_ENTRIES: usize = 250_000;
pub const NO_MEMORY: &str = "out of memory";

pub struct Field {
    pub key: &'static str,
    pub variable: &'static str,
    pub set: fn(&mut Settings, &str) -> Parsed<()>,
    pub show: fn(&Settings) -> String,
}

/// `key, variable, place, parser` and, unless the value can print itself, how to show it.
macro_rules! field {
    ($key:literal, $variable:expr, $($place:ident).+, $parse:expr) => {
        field!($key, $variable, $($place).+, $parse, ToString::to_string)
    };
    ($key:literal, $variable:expr, $($place:ident).+, $parse:expr, $show:expr) => {
        Field {
            key: $key,
            variable: $variable,
            set: |all, text| $parse(text).map(|value| all.$($place).+ = value),
            show: |all| $show(&all.$($place).+),
        }
    };
}

pub const FIELDS: &[Field] = &[
    field!("transport", TRANSPORT_VARIABLE, transport, str::parse),
    field!("strict", STRICT_VARIABLE, strict, switch),
    field!("log", "RSOCK_LOG", log, switch),
    field!("trust", TRUST_VARIABLE, trusted, subnets, show_subnets),
    field!("key_file", KEY_VARIABLE, key_file, path, show_path),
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

pub fn switch(text: &str) -> Parsed<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("expected true or false"),
    }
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

fn path(text: &str) -> Parsed<Option<std::path::PathBuf>> {
    if text.is_empty() { Err("expected a path") } else { Ok(Some(text.into())) }
}

fn show_path(path: &Option<std::path::PathBuf>) -> String {
    path.as_ref().map_or_else(String::new, |path| path.display().to_string())
}
