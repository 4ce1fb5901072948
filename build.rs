//! Keeps librsock.so mapped after `dlclose`, since its thread may still be running.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
