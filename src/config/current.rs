//! This process's settings and site key, each of which is read on first use.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::OnceLock;

use super::{Key, SYSTEM_KEY, Settings, TRANSPORT_VARIABLE, Transport};
use crate::sys::process;
use crate::sys::stderr::warn;

/// This process's settings. If they have a mistake, a warning is printed and the program runs on TCP.
pub(crate) fn settings() -> &'static Settings {
    static SETTINGS: OnceLock<Settings> = OnceLock::new();
    SETTINGS.get_or_init(|| {
        // When the library is loaded under the name of stock's preload, the default transport is rsocket, as stock's
        // is.
        let is_stock =
            |name: &str| name == TRANSPORT_VARIABLE && process::library_name().starts_with(b"librspreload.");
        let variable = |name: &str| {
            let value = std::env::var_os(name).filter(|value| !value.is_empty() && !process::is_privileged());
            value.or_else(|| is_stock(name).then(|| Transport::Rsocket.name().into()))
        };
        Settings::read_for(&process::program_name(), Path::new("/"), variable).unwrap_or_else(|mistake| {
            warn(format_args!("{mistake}; leaving TCP sockets alone"));
            Settings { transport: Transport::Tcp, ..Settings::DEFAULT }
        })
    })
}

/// The site key, which is read once, or what to tell the user about its absence. The first call should come while the
/// process can still reach the file.
pub(crate) fn read_site_key() -> &'static Result<Key, String> {
    static KEY: OnceLock<Result<Key, String>> = OnceLock::new();
    KEY.get_or_init(|| {
        let path = settings().key_path().unwrap_or(Path::new(SYSTEM_KEY));
        Key::read(path).map_err(|error| match error.kind() {
            ErrorKind::NotFound => {
                format!("there is no key {path:?}; for services, see `rsock key --system`")
            }
            ErrorKind::PermissionDenied => {
                format!("this user may not read the key {path:?}; see `rsock key --allow USER`")
            }
            _ => format!("cannot use the key {path:?}: {error}"),
        })
    })
}

pub(crate) fn site_key() -> Option<&'static Key> {
    read_site_key().as_ref().ok()
}
