//! Runs the built command.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

pub const RSOCK: &str = env!("CARGO_BIN_EXE_rsock");

/// Cargo builds no cdylib for another package's tests, so this does.
pub fn preload() -> &'static Path {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    PATH.get_or_init(|| {
        let folder = Path::new(RSOCK).parent().unwrap();
        let profile = if folder.ends_with("release") { "release" } else { "test" };
        let build = Command::new(env!("CARGO"))
            .args(["build", "-qp", "rsock-preload", "--profile", profile])
            .status();
        assert!(build.unwrap().success());
        folder.join("librsock_preload.so").canonicalize().unwrap()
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
