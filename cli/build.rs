//! `cargo install` keeps only the executable, so for it this script builds the preload and embeds it. For any other
//! build, it makes the folder that `by_libc` describes beside the preload.

#[path = "src/by_libc.rs"]
mod by_libc;
#[path = "../preload/link.rs"]
mod link;

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

/// Looks at cargo's command line, since cargo does not tell a build script which command is running.
fn is_being_installed() -> bool {
    let words =
        fs::read(format!("/proc/{}/cmdline", std::os::unix::process::parent_id())).unwrap_or_default();
    words.split(|byte| *byte == 0).any(|word| word == b"install")
}

fn main() {
    link::against_sysroot("bins");
    println!("cargo::rerun-if-env-changed=RSOCK_EMBED_PRELOAD");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    if !env::var_os("RSOCK_EMBED_PRELOAD").map_or_else(is_being_installed, |value| value != "0") {
        let architecture = env::var("CARGO_CFG_TARGET_ARCH").expect("cargo sets CARGO_CFG_TARGET_ARCH");
        // OUT_DIR is build/PACKAGE/out within the folder of the profile.
        by_libc::make(&out.join("../../.."), &architecture).expect("the build folder is writable");
        fs::write(out.join("preload.so"), []).expect("OUT_DIR is writable");
        return;
    }
    println!("cargo::rerun-if-changed=../src\ncargo::rerun-if-changed=../preload");
    let (target, is_release) = (
        env::var("TARGET").expect("cargo sets TARGET"),
        env::var("PROFILE").is_ok_and(|name| name == "release"),
    );
    let status = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"))
        .args([
            "build",
            "--locked",
            "--manifest-path",
            "../preload/Cargo.toml",
            "--target",
            &target,
            "--target-dir",
        ])
        .arg(out.join("target"))
        .args(is_release.then_some("--release"))
        .status();
    assert!(status.is_ok_and(|status| status.success()), "cannot build the preload");
    let built = out.join("target").join(target).join(if is_release { "release" } else { "debug" });
    fs::copy(built.join("librsock_preload.so"), out.join("preload.so")).expect("the preload has been built");
}
