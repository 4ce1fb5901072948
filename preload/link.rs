//! The linker arguments of both shared libraries, for their build scripts.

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
}
