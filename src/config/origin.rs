//! Where a setting was written, and the error that names that place.

use std::fmt;
use std::path::{Path, PathBuf};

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
pub struct BadSetting(pub(super) String);

impl BadSetting {
    pub(super) fn new(origin: &Origin, key: &str, value: &str, problem: &str) -> Self {
        let [key, value]: [String; 2] = [key, value].map(|text| text.chars().take(80).collect());
        Self(match origin {
            Origin::Variable(name) => format!("{name}={value:?}: {problem}"),
            _ => format!("{origin}: {} = {value:?}: {problem}", key.escape_debug()),
        })
    }

    /// Reports a problem with a file as a whole.
    pub(super) fn in_file(path: &Path, problem: impl fmt::Display) -> Self {
        Self(format!("{}: {problem}", path.to_string_lossy().escape_debug()))
    }
}

impl fmt::Display for BadSetting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for BadSetting {}
