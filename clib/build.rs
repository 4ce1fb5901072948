//! Links librsock.so in the same way as the preload.

#[path = "../preload/link.rs"]
mod link;

fn main() {
    link::as_shared_library();
}
