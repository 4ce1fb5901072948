//! Finds out whether the loader will ignore `LD_PRELOAD` in a program, because starting it raises privileges.

use std::ffi::CStr;

use rustix::process::getuid;

use super::{files, seccomp};

/// Says how the program gains privileges, if it does. A name without a slash is looked for in these folders.
pub fn privilege(program: &CStr, folders: &[u8]) -> Option<&'static str> {
    // Root gains nothing, and a filter might kill for the questions.
    if program.is_empty() || seccomp::may_be_filtered() || getuid().is_root() {
        return None;
    }
    let name = program.to_bytes();
    let path_in =
        |folder: &[u8]| if name.contains(&b'/') { name.to_vec() } else { [folder, b"/", name].concat() };
    let mut paths = folders.split(|byte| *byte == b':').map(path_in);
    let (file, path) = paths.find_map(|path| Some((files::status(&path[..]).ok()?, path)))?;
    if file.st_mode & libc::S_ISUID != 0 && file.st_uid != getuid().as_raw() {
        return Some("it is setuid, so the loader ignores LD_PRELOAD; put `rsock run` after it");
    }
    let capabilities = rustix::fs::getxattr(&path[..], c"security.capability", &mut [0_u8; 64]);
    capabilities.ok().map(
        |_| "it has file capabilities, so the loader ignores LD_PRELOAD; use ambient ones in their place",
    )
}
