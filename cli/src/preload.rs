//! Finds the preload.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

const VARIABLE: &str = "RSOCK_PRELOAD";
const NAME: &str = "librsock_preload.so";
/// Empty unless `cargo install` built this program.
const EMBEDDED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));

pub fn is_separator(byte: &u8) -> bool {
    matches!(byte, b' ' | b':')
}

/// Each build has a folder of its own, since running programs may still exec with an older one's path.
fn unpack() -> Result<PathBuf> {
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")));
    let mut hasher = DefaultHasher::new();
    EMBEDDED.hash(&mut hasher);
    let folder = cache
        .context("no place to unpack the preload: set HOME or XDG_CACHE_HOME")?
        .join(format!("rsock/{:016x}", hasher.finish()));
    let (path, draft) = (folder.join(NAME), folder.join(format!(".{}", std::process::id())));
    if !fs::read(&path).is_ok_and(|bytes| bytes == EMBEDDED) {
        let written = fs::create_dir_all(&folder)
            .and_then(|()| fs::write(&draft, EMBEDDED))
            .and_then(|()| fs::rename(&draft, &path));
        written.with_context(|| format!("cannot unpack the preload into {folder:?}"))?;
    }
    Ok(path)
}

/// The one that `RSOCK_PRELOAD` names; else the one inside this program, beside it, or in ../lib.
pub fn find() -> Result<PathBuf> {
    let path = match env::var_os(VARIABLE).filter(|path| !path.is_empty()) {
        Some(path) => Path::new(&path).canonicalize().with_context(|| format!("{VARIABLE}={path:?}"))?,
        #[allow(clippy::const_is_empty)]
        None if !EMBEDDED.is_empty() => unpack()?,
        None => {
            let program = env::current_exe().context("cannot find this program")?;
            let found = [".", "../lib/rsock", "../lib"]
                .iter()
                .find_map(|folder| program.with_file_name(folder).join(NAME).canonicalize().ok());
            found.with_context(|| format!("no {NAME} beside {program:?}; set {VARIABLE} to its path"))?
        }
    };
    ensure!(path.is_file(), "{path:?} is not a file");
    ensure!(
        !path.as_os_str().as_bytes().iter().any(is_separator),
        "LD_PRELOAD cannot hold a space or colon: {path:?}"
    );
    Ok(path)
}
