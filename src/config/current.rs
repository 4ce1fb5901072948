//! This process's settings and site key, each of which is read on first use.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::OnceLock;

use super::{Key, Settings, TRANSPORT_VARIABLE, Transport};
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

/// The site key, which is read once. The first call should come while the process can still reach the file.
pub(crate) fn site_key() -> Option<&'static Key> {
    static KEY: OnceLock<Option<Key>> = OnceLock::new();
    let read = || {
        let path = settings().key_file.as_ref()?;
        let key = Key::read(path).inspect_err(|error| {
            // It is normal for a process to have no key.
            let is_absent = matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied);
            if !is_absent || settings().log {
                warn(format_args!("cannot use the key {path:?}: {error}"));
            }
        });
        key.ok()
    };
    KEY.get_or_init(read).as_ref()
}
