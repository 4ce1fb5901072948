//! Links librsock.so in the same way as the preload, and gives it its soname.

#[path = "../preload/link.rs"]
mod link;

const SONAME: &str = "librsock.so.1";

fn main() {
    link::as_shared_library();
    link::pass(&format!("-Wl,-soname,{SONAME}"));
    // A program that is linked in the build folder looks for that name. OUT_DIR is build/PACKAGE/out within it.
    let _ =
        std::os::unix::fs::symlink("librsock.so", format!("{}/../../../{SONAME}", link::variable("OUT_DIR")));
}
