//! The linker arguments of the command and of both shared libraries, for their build scripts.

// Each build script uses only a part of this file.
#![allow(dead_code)]

use std::process::Command;

pub fn variable(name: &str) -> String {
    std::env::var(name).expect("cargo sets it")
}

pub fn pass(argument: &str) {
    println!("cargo::rustc-link-arg-cdylib={argument}");
}

/// Links against the C library in the folder RSOCK_SYSROOT, if that is set, so that the result runs on older systems.
/// `kind` says which of the crate's targets that applies to.
pub fn against_sysroot(kind: &str) {
    println!("cargo::rerun-if-env-changed=RSOCK_SYSROOT");
    let Some(root) = std::env::var("RSOCK_SYSROOT").ok().filter(|root| !root.is_empty()) else { return };
    // The compiler would search its own system's folders first. Its libgcc_s asks for a newer C library than the one that
    // the target will have.
    for argument in
        [format!("--sysroot={root}"), format!("-B{root}/usr/lib64"), format!("-L{root}/usr/lib64")]
    {
        println!("cargo::rustc-link-arg-{kind}={argument}");
    }
    println!("cargo::rustc-link-arg-{kind}=-Wl,--allow-shlib-undefined,-z,defs");
}

pub fn as_shared_library() {
    against_sysroot("cdylib");
    // Without this, any change in the crate would run the build script again.
    println!("cargo::rerun-if-changed=build.rs");
    // The library stays mapped after `dlclose`, since its thread may still be running.
    pass("-Wl,-z,nodelete");
    // src/capi/shared_library.rs has the replacements, and says why they are needed.
    pass("-Wl,--wrap=clock_gettime,--wrap=dlsym");

    let versions = format!("{}/../preload/versions.map", variable("CARGO_MANIFEST_DIR"));
    println!("cargo::rerun-if-changed={versions}");
    pass(&format!("-Wl,--version-script={versions}"));
    // GNU ld refuses a second version script beside rustc's own. Rust ships LLD, but only some targets default to it.
    let sysroot = Command::new(variable("RUSTC")).arg("--print=sysroot").output().expect("rustc runs").stdout;
    let sysroot = String::from_utf8_lossy(&sysroot);
    pass(&format!("-B{}/lib/rustlib/{}/bin/gcc-ld", sysroot.trim_end(), variable("HOST")));
    pass("-fuse-ld=lld");
}
