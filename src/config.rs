//! Settings, read once from the environment. docs/usage.md lists them.

use std::ffi::OsString;
use std::fmt;
use std::str::FromStr;
use std::sync::OnceLock;
use std::time::Duration;

/// The variable that names the transport.
pub const TRANSPORT_VARIABLE: &str = "RSOCK_TRANSPORT";
/// The variable that forbids falling back to TCP.
pub const STRICT_VARIABLE: &str = "RSOCK_STRICT";

/// How a preloaded program's TCP sockets are carried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// Native RDMA connections in rsocket's wire format, and TCP where that fails.
    Rsocket,
    /// Kernel TCP, untouched.
    Tcp,
}

impl Transport {
    /// Every transport.
    pub const ALL: &[Self] = &[Self::Tcp, Self::Rsocket];

    /// The name that settings use.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Rsocket => "rsocket",
            Self::Tcp => "tcp",
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Transport {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let named = |transport: &&Self| transport.name().eq_ignore_ascii_case(text);
        Self::ALL.iter().find(named).copied().ok_or("expected rsocket or tcp")
    }
}

/// The settings of one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// What the preload does with TCP sockets.
    pub transport: Transport,
    /// Fail where the preload would otherwise use TCP.
    pub strict: bool,
    /// Print each connection's path on standard error.
    pub log: bool,
    /// The longest that a waiting thread polls before it sleeps. It costs CPU time and saves a wake-up.
    pub spin: Duration,
    /// How long a connect that may fall back waits for an RDMA answer.
    pub connect_timeout: Duration,
}

/// A variable whose value makes no sense.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BadSetting {
    name: &'static str,
    value: OsString,
    problem: &'static str,
}

impl fmt::Display for BadSetting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={:?}: {}", self.name, self.value, self.problem)
    }
}

impl std::error::Error for BadSetting {}

impl Settings {
    const DEFAULT: Self = Self {
        transport: Transport::Rsocket,
        strict: false,
        log: false,
        spin: Duration::from_micros(50),
        connect_timeout: Duration::from_secs(2),
    };

    /// Reads the settings through `variable`. One that is unset or empty keeps its default.
    pub fn read(variable: impl Fn(&str) -> Option<OsString>) -> Result<Self, BadSetting> {
        fn set<T>(
            field: &mut T,
            (name, value): (&'static str, Option<OsString>),
            parse: impl Fn(&str) -> Result<T, &'static str>,
        ) -> Result<(), BadSetting> {
            let value = value.unwrap_or_default();
            match value.to_string_lossy().trim() {
                "" => {}
                text => {
                    *field =
                        parse(text).map_err(|problem| BadSetting { name, value: value.clone(), problem })?
                }
            }
            Ok(())
        }
        let (mut all, get) = (Self::DEFAULT, |name| (name, variable(name)));
        set(&mut all.transport, get(TRANSPORT_VARIABLE), str::parse)?;
        set(&mut all.strict, get(STRICT_VARIABLE), switch)?;
        set(&mut all.log, get("RSOCK_LOG"), switch)?;
        set(&mut all.spin, get("RSOCK_SPIN_US"), |text| number(text).map(Duration::from_micros))?;
        set(&mut all.connect_timeout, get("RSOCK_CONNECT_TIMEOUT_MS"), |text| {
            number(text).map(Duration::from_millis)
        })?;
        Ok(all)
    }
}

fn switch(text: &str) -> Result<bool, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("expected 1 or 0"),
    }
}

fn number(text: &str) -> Result<u64, &'static str> {
    text.parse().ok().filter(|number| *number <= 1_000_000).ok_or("expected a whole number up to 1000000")
}

/// This process's settings. After a mistake in them, the program runs on TCP.
pub(crate) fn settings() -> &'static Settings {
    static SETTINGS: OnceLock<Settings> = OnceLock::new();
    SETTINGS.get_or_init(|| {
        Settings::read(|name| std::env::var_os(name)).unwrap_or_else(|mistake| {
            crate::status::warn(format_args!("{mistake}; leaving TCP sockets alone"));
            Settings { transport: Transport::Tcp, ..Settings::DEFAULT }
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(pairs: &[(&str, &str)]) -> Result<Settings, String> {
        Settings::read(|name| pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
            .map_err(|mistake| mistake.to_string())
    }

    #[test]
    fn case_and_blanks_do_not_matter() {
        let settings = read(&[("RSOCK_TRANSPORT", " TCP\r"), ("RSOCK_STRICT", "Yes"), ("RSOCK_LOG", "")]);
        assert_eq!(settings, Ok(Settings { transport: Transport::Tcp, strict: true, ..Settings::DEFAULT }));
        assert_eq!(read(&[("RSOCK_SPIN_US", "0")]).unwrap().spin, Duration::ZERO);
    }

    #[test]
    fn a_mistake_names_its_variable_and_stays_text() {
        assert_eq!(
            read(&[("RSOCK_TRANSPORT", "a\n\x1b")]),
            Err(r#"RSOCK_TRANSPORT="a\n\u{1b}": expected rsocket or tcp"#.into())
        );
        for value in ["-1", "1e3", "1000001"] {
            assert!(read(&[("RSOCK_CONNECT_TIMEOUT_MS", value)]).unwrap_err().contains("whole number"));
        }
    }
}
