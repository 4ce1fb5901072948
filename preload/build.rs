//! Links the preload with the symbol versions that it defines.

mod link;

use std::env;
use std::process::Command;

fn main() {
    link::as_shared_library();
    println!("cargo::rerun-if-changed=versions.map");
    let variable = |name| env::var(name).expect("cargo sets it");
    link::pass(&format!("-Wl,--version-script={}/versions.map", variable("CARGO_MANIFEST_DIR")));
    if variable("CARGO_CFG_TARGET_ARCH") == "x86_64" {
        // src/tls.rs has the replacement.
        link::pass("-Wl,--wrap=__tls_get_addr");
    }

    // GNU ld refuses a second version script beside rustc's own. Rust ships LLD, but only some targets default to it.
    let sysroot = Command::new(variable("RUSTC")).arg("--print=sysroot").output().expect("rustc runs").stdout;
    let sysroot = String::from_utf8_lossy(&sysroot);
    link::pass(&format!("-B{}/lib/rustlib/{}/bin/gcc-ld", sysroot.trim_end(), variable("HOST")));
    link::pass("-fuse-ld=lld");
}
