//! Runs the built command.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

const NAME: &str = "librsock_preload.so";
pub const RSOCK: &str = env!("CARGO_BIN_EXE_rsock");

/// Cargo builds no cdylib for another package's tests, so this does.
pub fn preload() -> &'static Path {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    PATH.get_or_init(|| {
        // In a folder of its own, or it would replace the library that other tests were built with.
        let apart = Path::new(env!("CARGO_TARGET_TMPDIR")).join("preload");
        let build = Command::new(env!("CARGO"))
            .args(["build", "-qp", "rsock-preload", "--config", "profile.dev.debug=false", "--target-dir"])
            .arg(&apart)
            .status();
        assert!(build.unwrap().success());
        let (built, beside) = (apart.join("debug").join(NAME), Path::new(RSOCK).with_file_name(NAME));
        if cfg!(debug_assertions) || !beside.exists() {
            let _ = fs::remove_file(&beside);
            fs::copy(built, &beside).unwrap();
        }
        beside.canonicalize().unwrap()
    })
}

pub fn rsock(arguments: &[&str]) -> Command {
    preload();
    let mut command = Command::new(RSOCK);
    command.args(arguments).env_clear().env("PATH", "/usr/bin:/bin");
    command
}

pub fn outcome(command: &mut Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

pub fn scratch(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    folder
}
