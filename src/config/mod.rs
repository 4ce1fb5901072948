//! Settings, read once from the environment. docs/usage.md lists them.

mod key;
mod subnet;

use std::ffi::OsString;
use std::fmt;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::OnceLock;
use std::time::Duration;

use crate::sys::process;
pub use key::Key;
pub use subnet::Subnet;

/// The variable that names the transport.
pub const TRANSPORT_VARIABLE: &str = "RSOCK_TRANSPORT";
/// The variable that forbids falling back to TCP.
pub const STRICT_VARIABLE: &str = "RSOCK_STRICT";
/// The variable that lists trusted subnets.
pub const TRUST_VARIABLE: &str = "RSOCK_TRUST";
/// The variable that names the site key's file.
pub const KEY_VARIABLE: &str = "RSOCK_KEY_FILE";
/// The variable that says how busy a connection must be to get a lane.
pub const UPGRADE_VARIABLE: &str = "RSOCK_UPGRADE_AFTER";

/// How a preloaded program's TCP sockets are carried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// TCP, and then a lane: shared memory on one host, and otherwise RDMA.
    Auto,
    /// TCP, and then a shared-memory lane.
    Shm,
    /// TCP, and then an RDMA lane.
    Rdma,
    /// Native RDMA connections in rsocket's wire format, and TCP where that fails.
    Rsocket,
    /// Kernel TCP, untouched.
    Tcp,
}

impl Transport {
    /// Every transport.
    pub const ALL: &[Self] = &[Self::Auto, Self::Shm, Self::Rdma, Self::Rsocket, Self::Tcp];

    /// Whether its connections are TCP connections with a lane beside them.
    pub const fn is_anchored(self) -> bool {
        matches!(self, Self::Auto | Self::Shm | Self::Rdma)
    }

    /// The name that settings use.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Shm => "shm",
            Self::Rdma => "rdma",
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
        Self::ALL.iter().find(named).copied().ok_or("expected auto, shm, rdma, rsocket or tcp")
    }
}

/// The settings of one process.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// What the preload does with TCP sockets.
    pub transport: Transport,
    /// Report each busy connection that stays on TCP; on a native transport, fail it.
    pub strict: bool,
    /// Print each connection's path on standard error.
    pub log: bool,
    /// The longest that a waiting thread polls before it sleeps. It costs CPU time and saves a wake-up.
    pub spin: Duration,
    /// How long a connect that may fall back waits for an RDMA answer.
    pub connect_timeout: Duration,
    /// How busy a connection must be to get a lane: each call counts 1, and so does each 8 KiB.
    pub upgrade_after: u64,
    /// Peers there need no key for an RDMA lane.
    pub trusted: Vec<Subnet>,
    /// `None` if there is no home folder to keep it in.
    pub key_file: Option<PathBuf>,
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
        transport: Transport::Auto,
        strict: false,
        log: false,
        spin: Duration::from_micros(50),
        connect_timeout: Duration::from_secs(2),
        upgrade_after: 32,
        trusted: Vec::new(),
        key_file: None,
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
        set(&mut all.upgrade_after, get(UPGRADE_VARIABLE), number)?;
        set(&mut all.trusted, get(TRUST_VARIABLE), |text| {
            text.split([',', ' ', '\t']).filter(|word| !word.is_empty()).map(str::parse).collect()
        })?;
        let path = |name| variable(name).filter(|path| !path.is_empty()).map(PathBuf::from);
        let folder = || path("XDG_CONFIG_HOME").filter(|path| path.is_absolute());
        let folder = || folder().or_else(|| Some(path("HOME")?.join(".config")));
        all.key_file = path(KEY_VARIABLE).or_else(|| Some(folder()?.join("rsock/key")));
        Ok(all)
    }

    pub(crate) fn trusts(&self, peer: IpAddr) -> bool {
        self.trusted.iter().any(|subnet| subnet.contains(peer))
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
        // Under the name of stock's preload, it does what that does.
        let is_stock =
            |name: &str| name == TRANSPORT_VARIABLE && process::library_name().starts_with(b"librspreload.");
        let variable = |name: &str| {
            let value = std::env::var_os(name).filter(|value| !value.is_empty());
            value.or_else(|| is_stock(name).then(|| Transport::Rsocket.name().into()))
        };
        Settings::read(variable).unwrap_or_else(|mistake| {
            crate::status::warn(format_args!("{mistake}; leaving TCP sockets alone"));
            Settings { transport: Transport::Tcp, ..Settings::DEFAULT }
        })
    })
}

/// The site key, which is read once. The first call should come while the process can still reach the file.
pub(crate) fn site_key() -> Option<&'static Key> {
    static KEY: OnceLock<Option<Key>> = OnceLock::new();
    let read = || {
        let path = settings().key_file.as_ref()?;
        let key = Key::read(path).inspect_err(|error| {
            let say = match error.kind() {
                ErrorKind::NotFound | ErrorKind::PermissionDenied => crate::status::log,
                _ => crate::status::warn,
            };
            say(format_args!("cannot use the key {path:?}: {error}"));
        });
        key.ok()
    };
    KEY.get_or_init(read).as_ref()
}

/// Takes any bytes for every variable, a key file and a socket address.
#[cfg(fuzzing)]
#[doc(hidden)]
pub fn fuzz(bytes: &[u8]) {
    let values =
        bytes.split(|byte| *byte == 0).map(|value| std::os::unix::ffi::OsStringExt::from_vec(value.to_vec()));
    let values: Vec<OsString> = values.collect();
    if let Err(mistake) = Settings::read(|name| values.get(name.len() % 11).cloned()) {
        assert!(!mistake.to_string().contains(['\n', '\x1b']));
    }
    let _ = (Key::parse(bytes), crate::sys::sockaddr::parse(bytes));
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
    fn the_key_is_in_the_config_folder_unless_it_is_named() {
        let places = [("RSOCK_KEY_FILE", "/k"), ("XDG_CONFIG_HOME", "/x"), ("HOME", "/h")];
        let found = [0, 1, 2, 3].map(|first| read(&places[first..]).unwrap().key_file);
        let expected = [Some("/k"), Some("/x/rsock/key"), Some("/h/.config/rsock/key"), None];
        assert_eq!(found, expected.map(|path| path.map(PathBuf::from)));
    }

    #[test]
    fn trust_is_a_list() {
        let settings = read(&[("RSOCK_TRUST", "192.0.2.0/24, 2001:db8::/32,")]).unwrap();
        let trusts = |ip: &str| settings.trusts(ip.parse().unwrap());
        assert_eq!(["192.0.2.7", "2001:db8::7", "192.0.3.7"].map(trusts), [true, true, false]);
    }

    #[test]
    fn a_mistake_names_its_variable_and_stays_text() {
        assert_eq!(
            read(&[("RSOCK_TRANSPORT", "a\n\x1b")]),
            Err(r#"RSOCK_TRANSPORT="a\n\u{1b}": expected auto, shm, rdma, rsocket or tcp"#.into())
        );
        for value in ["-1", "1e3", "1000001"] {
            assert!(read(&[("RSOCK_CONNECT_TIMEOUT_MS", value)]).unwrap_err().contains("whole number"));
        }
    }
}
