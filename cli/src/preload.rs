//! Finds the preload.

use std::ffi::CString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::by_libc::{self, PRELOAD as NAME};

const VARIABLE: &str = "RSOCK_PRELOAD";
/// Empty unless `cargo install` built this program.
const EMBEDDED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));

pub fn is_separator(byte: &u8) -> bool {
    matches!(byte, b' ' | b':')
}

/// Writes the embedded preload into the cache. Each build has a folder of its own, since running programs may still
/// exec with an older build's path.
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
            .and_then(|()| by_libc::make(&folder, env::consts::ARCH))
            .and_then(|()| fs::write(&draft, EMBEDDED))
            .and_then(|()| fs::rename(&draft, &path));
        written.with_context(|| format!("cannot unpack the preload into {folder:?}"))?;
    }
    Ok(path)
}

/// Finds the preload. It is the one that `RSOCK_PRELOAD` names, or else the one that is embedded in this program,
/// lies beside it, or is in ../lib.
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

/// Whether this system's loader finds a library at `path`, once it has replaced `${LIB}`.
#[allow(unsafe_code)]
fn loader_finds(path: &Path) -> bool {
    let Ok(path) = CString::new(path.as_os_str().as_bytes()) else { return false };
    // SAFETY: the path is a C string. RTLD_NOLOAD loads nothing, and reports an error only if there is no such library.
    unsafe {
        !libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD).is_null()
            || libc::dlerror().is_null()
    }
}

/// What to put in `LD_PRELOAD` for `library`, so that programs with another C library still start. See [`by_libc`].
pub fn entry_for(library: &Path) -> PathBuf {
    let folders =
        [".", "rsock"].map(|place| library.with_file_name(place).join(by_libc::FOLDER).canonicalize());
    let leads_here =
        |folder: &PathBuf| folder.join("lib").join(NAME).canonicalize().is_ok_and(|path| path == library);
    let through_folder =
        folders.into_iter().flatten().filter(leads_here).map(|folder| folder.join("${LIB}").join(NAME));
    // A preload that was copied elsewhere has no such folder. It gets a path that goes into the system's `${LIB}` and
    // climbs back to the root, which musl cannot follow. A 32-bit program then prints its loader's complaint before
    // it runs.
    let through_root = Path::new("/${LIB}/../../..").join(library.strip_prefix("/").unwrap_or(library));
    through_folder.chain([through_root]).find(|path| loader_finds(path)).unwrap_or_else(|| library.into())
}
