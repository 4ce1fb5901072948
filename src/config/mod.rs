//! Settings, read once: stock's files, the system's file, the user's, and then the environment.
//! docs/settings.md lists them.

mod fields;
mod file;
mod key;
mod rule;
mod stock;
mod subnet;
mod syntax;
#[cfg(test)]
mod tests;
mod text;
mod transport;

use std::ffi::OsString;
use std::fmt;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use crate::sys::process;
use fields::{FIELDS, Field};
pub use key::Key;
pub use rule::{PathPolicy, Rule};
pub use subnet::Subnet;
pub use text::read_text;
pub use transport::Transport;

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

/// The variable that names a file to read in place of the user's.
pub const CONFIG_VARIABLE: &str = "RSOCK_CONFIG";

/// The settings of one process.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// What the preload does with TCP sockets for which there is no rule.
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
    /// The first that matches and has something to say counts. The user's come before the system's.
    pub rules: Vec<Rule>,
    /// The files that were read.
    pub files: Vec<PathBuf>,
    pub(crate) sizes: Sizes,
    /// Stock's scheme for servers that accept and then fork.
    pub(crate) fork_scheme: bool,
    filters: Vec<stock::Filter>,
    origins: Vec<(&'static str, Origin)>,
    /// The one program that these settings were read for, in lower case.
    program: Option<String>,
    /// In that case, every transport that a TCP connection could get.
    usable: Option<Vec<Transport>>,
}

/// What a native connection starts with, unless the program says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sizes {
    pub send_queue: u16,
    pub receive_queue: u16,
    pub inline: u16,
    pub iomap_size: u16,
    /// Bytes that the send ring and the receive buffers may each grow to. They are pinned.
    pub send_buffer: usize,
    pub receive_buffer: usize,
}

impl Sizes {
    pub const DEFAULT: Self = Self {
        send_queue: 384,
        receive_queue: 384,
        inline: 64,
        iomap_size: 0,
        send_buffer: 256 << 10,
        receive_buffer: 1 << 20,
    };
    pub const MAX_QUEUE: u32 = 65534;
    pub const MAX_BUFFER: usize = 64 << 20;
}

/// Where a value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// Nothing set it.
    Default,
    /// A file, and a line counted from 1.
    File(PathBuf, usize),
    /// The environment.
    Variable(&'static str),
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::File(path, line) => write!(f, "{}:{line}", path.to_string_lossy().escape_debug()),
            Self::Variable(name) => f.write_str(name),
        }
    }
}

/// A setting that makes no sense. Its message is one line, and says where the setting is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BadSetting(String);

impl BadSetting {
    fn new(origin: &Origin, key: &str, value: &str, problem: &str) -> Self {
        let [key, value]: [String; 2] = [key, value].map(|text| text.chars().take(80).collect());
        Self(match origin {
            Origin::Variable(name) => format!("{name}={value:?}: {problem}"),
            _ => format!("{origin}: {} = {value:?}: {problem}", key.escape_debug()),
        })
    }

    /// A problem with a file as a whole.
    fn in_file(path: &Path, problem: impl fmt::Display) -> Self {
        Self(format!("{}: {problem}", path.to_string_lossy().escape_debug()))
    }
}

impl fmt::Display for BadSetting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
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
        rules: Vec::new(),
        files: Vec::new(),
        sizes: Sizes::DEFAULT,
        fork_scheme: false,
        filters: Vec::new(),
        origins: Vec::new(),
        program: None,
        usable: None,
    };

    /// Reads the files, and the environment through `variable`. One that is empty counts as unset.
    pub fn read(variable: impl Fn(&str) -> Option<OsString>) -> Result<Self, BadSetting> {
        Self::read_under(Path::new("/"), variable)
    }

    /// The same for a process that has another root.
    pub fn read_under(root: &Path, variable: impl Fn(&str) -> Option<OsString>) -> Result<Self, BadSetting> {
        Self::DEFAULT.read_layers(root, variable)
    }

    /// Decides as [`Self::read_under`] and then [`Self::for_program`] would, in far less memory: other programs'
    /// rules are dropped as they are read, and the rest do not record where they were written.
    #[doc(hidden)]
    pub fn read_for(
        program: &str,
        root: &Path,
        variable: impl Fn(&str) -> Option<OsString>,
    ) -> Result<Self, BadSetting> {
        let empty = Self { program: Some(program.to_lowercase()), ..Self::DEFAULT };
        let mut all = empty.read_layers(root, variable)?.for_program(program);
        all.usable = Some(all.usable_transports());
        Ok(all)
    }

    fn read_layers(
        self,
        root: &Path,
        variable: impl Fn(&str) -> Option<OsString>,
    ) -> Result<Self, BadSetting> {
        let variable = |name: &str| variable(name).filter(|value| !value.to_string_lossy().trim().is_empty());
        let path = |name| variable(name).map(PathBuf::from);
        let rooted = |path: PathBuf| path.strip_prefix("/").map_or(path.clone(), |rest| root.join(rest));
        let folder = path("XDG_CONFIG_HOME").filter(|path| path.is_absolute());
        let (home, mut all) = (path("HOME"), self);
        let folder = folder.or_else(|| Some(home.as_ref()?.join(".config"))).map(|path| path.join("rsock"));
        all.key_file = folder.as_ref().map(|folder| folder.join("key"));

        stock::read_files(&mut all, &root.join("etc/rdma/rsocket"))?;
        file::read(&mut all, &root.join("etc/rsock/config.toml"), home.as_deref(), &[ErrorKind::NotFound])?;
        // A server that has changed its user often keeps the home of the one that started it.
        let absent = [ErrorKind::NotFound, ErrorKind::NotADirectory, ErrorKind::PermissionDenied];
        match (path(CONFIG_VARIABLE), folder) {
            (Some(named), _) => file::read(&mut all, &rooted(named), home.as_deref(), &[])?,
            (None, Some(folder)) => {
                file::read(&mut all, &rooted(folder.join("config.toml")), home.as_deref(), &absent)?
            }
            (None, None) => {}
        }
        stock::read_variables(&mut all, variable);
        for field in FIELDS {
            if let Some(value) = variable(field.variable) {
                all.set(field, value.to_string_lossy().trim(), Origin::Variable(field.variable))?;
            }
        }
        // It need not be text.
        all.key_file = path(KEY_VARIABLE).or(all.key_file);
        if variable(TRANSPORT_VARIABLE).is_some() {
            let keeps_udp = all.transport != Transport::Tcp;
            all.rules
                .iter_mut()
                .filter(|rule| !(rule.is_udp && keeps_udp))
                .for_each(|rule| rule.transport = None);
        }
        Ok(all)
    }

    fn set(&mut self, field: &Field, value: &str, origin: Origin) -> Result<(), BadSetting> {
        (field.set)(self, value).map_err(|problem| BadSetting::new(&origin, field.key, value, problem))?;
        self.origins.push((field.key, origin));
        Ok(())
    }

    /// Each setting's key, its value, and where that came from.
    pub fn listing(&self) -> impl Iterator<Item = (&'static str, String, Origin)> {
        FIELDS.iter().map(|field| {
            let origin = self.origins.iter().rfind(|(key, _)| *key == field.key);
            (field.key, (field.show)(self), origin.map_or(Origin::Default, |(_, origin)| origin.clone()))
        })
    }

    pub(crate) fn trusts(&self, peer: IpAddr) -> bool {
        self.trusted.iter().any(|subnet| subnet.contains(peer))
    }
}

/// This process's settings. After a mistake in them, the program runs on TCP.
pub(crate) fn settings() -> &'static Settings {
    static SETTINGS: OnceLock<Settings> = OnceLock::new();
    SETTINGS.get_or_init(|| {
        // Under the name of stock's preload, it does what that does.
        let is_stock =
            |name: &str| name == TRANSPORT_VARIABLE && process::library_name().starts_with(b"librspreload.");
        let variable = |name: &str| {
            let value = std::env::var_os(name).filter(|value| !value.is_empty() && !process::is_privileged());
            value.or_else(|| is_stock(name).then(|| Transport::Rsocket.name().into()))
        };
        Settings::read_for(&process::program_name(), Path::new("/"), variable).unwrap_or_else(|mistake| {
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

/// Takes any bytes for every variable, each kind of file and a socket address.
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub fn fuzz(bytes: &[u8]) {
    let (text, mut all) = (String::from_utf8_lossy(bytes), Settings::DEFAULT);
    let values = FIELDS.iter().zip(text.split('\0'));
    let mistakes: Vec<_> =
        values.map(|(field, value)| all.set(field, value, Origin::Variable(field.variable))).collect();
    for mistake in mistakes.into_iter().chain([file::parse(&mut all, &text, Path::new("/f"), None)]) {
        assert!(!mistake.is_err_and(|mistake| mistake.0.contains(['\n', '\x1b'])));
    }
    let _ = stock::parse_filters(&mut all, &text, Path::new("/f"));
    let _ = (all.for_program(&text), Key::parse(bytes), crate::sys::sockaddr::parse(bytes));
}
