//! Keeps librsock.so mapped after `dlclose`, since its thread may still be running.

fn main() {
    // Without this, any change in the repository would build the crate again.
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
