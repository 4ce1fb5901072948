//! The linker arguments of both shared libraries, for their build scripts.

use std::process::Command;

pub fn variable(name: &str) -> String {
    std::env::var(name).expect("cargo sets it")
}

pub fn pass(argument: &str) {
    println!("cargo::rustc-link-arg-cdylib={argument}");
}

pub fn as_shared_library() {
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
