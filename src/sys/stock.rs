//! What the program's own copy of librdmacm would do, where releases of rdma-core differ.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;

use super::{library, symbols};

pub const SONAME: &str = "librdmacm.so.1";

/// From release 63 on, `raccept` gives a new socket its listener's O_NONBLOCK. Programs that ran with such a release may
/// rely on that, as others rely on the opposite. One that has not loaded librdmacm gets what Linux gives.
pub fn inherits_nonblocking() -> bool {
    static ANSWER: OnceLock<bool> = OnceLock::new();
    *ANSWER.get_or_init(|| {
        let is_programs = !library::is_loaded() || library::library().is_ok_and(|library| library.is_shared);
        is_programs && symbols::any_file(|object, path| object.is_named(SONAME) && release(path) >= Some(63))
    })
}

/// The soname is a link to a file such as librdmacm.so.1.3.44.0, whose last number but one is rdma-core's release.
fn release(path: &CStr) -> Option<u32> {
    let file = std::fs::read_link(OsStr::from_bytes(path.to_bytes())).ok()?;
    file.extension().and(file.to_str())?.rsplit('.').nth(1)?.parse().ok()
}
