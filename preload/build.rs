//! Links the preload.

mod link;

fn main() {
    link::as_shared_library();
    if link::variable("CARGO_CFG_TARGET_ARCH") == "x86_64" {
        // src/tls.rs has the replacement.
        link::pass("-Wl,--wrap=__tls_get_addr");
    }
}
