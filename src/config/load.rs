//! Reads each source of settings in turn.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::fields::{CONFIG_VARIABLE, FIELDS, KEY_VARIABLE, TRANSPORT_VARIABLE};
use super::{BadSetting, Origin, Settings, Transport, file, stock};

impl Settings {
    /// Reads the files, and then the environment through `variable`. An empty variable counts as unset.
    pub fn read(variable: impl Fn(&str) -> Option<OsString>) -> Result<Self, BadSetting> {
        Self::read_under(Path::new("/"), variable)
    }

    /// Like [`Self::read`], for a process that has another root folder.
    pub fn read_under(root: &Path, variable: impl Fn(&str) -> Option<OsString>) -> Result<Self, BadSetting> {
        Self::DEFAULT.read_layers(root, variable)
    }

    /// Gives the same decisions as [`Self::read_under`] followed by [`Self::for_program`], in far less memory. Other
    /// programs' rules are dropped as they are read, and the rest do not record where they were written.
    #[doc(hidden)]
    pub fn read_for(
        program: &str,
        root: &Path,
        variable: impl Fn(&str) -> Option<OsString>,
    ) -> Result<Self, BadSetting> {
        let empty = Self { program: Some(program.to_lowercase()), ..Self::DEFAULT };
        let mut settings = empty.read_layers(root, variable)?.for_program(program);
        settings.usable = Some(settings.usable_transports());
        Ok(settings)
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
        let (home, mut settings) = (path("HOME"), self);
        let folder = folder.or_else(|| Some(home.as_ref()?.join(".config"))).map(|path| path.join("rsock"));
        settings.key_file = folder.as_ref().map(|folder| folder.join("key"));

        stock::read_files(&mut settings, &root.join("etc/rdma/rsocket"))?;
        file::read(
            &mut settings,
            &root.join("etc/rsock/config.toml"),
            home.as_deref(),
            &[ErrorKind::NotFound],
        )?;
        // A server that has changed its user often keeps the home of the one that started it.
        let absent = [ErrorKind::NotFound, ErrorKind::NotADirectory, ErrorKind::PermissionDenied];
        match (path(CONFIG_VARIABLE), folder) {
            (Some(named), _) => file::read(&mut settings, &rooted(named), home.as_deref(), &[])?,
            (None, Some(folder)) => {
                file::read(&mut settings, &rooted(folder.join("config.toml")), home.as_deref(), &absent)?
            }
            (None, None) => {}
        }
        stock::read_variables(&mut settings, variable);
        for field in FIELDS {
            if let Some(value) = variable(field.variable) {
                field.apply(
                    &mut settings,
                    value.to_string_lossy().trim(),
                    Origin::Variable(field.variable),
                )?;
            }
        }
        // The loop above took the key's path as text, but a path may hold any bytes.
        settings.key_file = path(KEY_VARIABLE).or(settings.key_file);
        // A transport in the environment overrides the rules for TCP. The transport `tcp` overrides those for UDP too.
        if variable(TRANSPORT_VARIABLE).is_some() {
            let keeps_udp = settings.transport != Transport::Tcp;
            for rule in settings.rules.iter_mut().filter(|rule| !(rule.is_udp && keeps_udp)) {
                rule.transport = None;
            }
        }
        Ok(settings)
    }
}
