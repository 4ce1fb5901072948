//! Recognises the programs on which a preload has no effect.

use std::env;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use elf::ElfStream;
use elf::endian::AnyEndian;
use rustix::process::{getgid, getuid};

fn locate(program: &OsStr) -> Option<PathBuf> {
    let is_program =
        |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0);
    if program.as_encoded_bytes().contains(&b'/') {
        return Some(program.into()).filter(is_program);
    }
    env::split_paths(&env::var_os("PATH")?).map(|folder| folder.join(program)).find(is_program)
}

fn in_contents(path: &Path) -> Option<&'static str> {
    let mut file = ElfStream::<AnyEndian, _>::open_stream(File::open(path).ok()?).ok()?;
    let mut has = |name| file.section_header_by_name(name).is_ok_and(|section| section.is_some());
    if has(".go.buildinfo") || has(".note.go.buildid") {
        return Some("a Go program");
    }
    // The dynamic loader has no interpreter either.
    let is_loader =
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"ld-") || name == "ld.so");
    (!is_loader && file.segments().iter().all(|segment| segment.p_type != elf::abi::PT_INTERP))
        .then_some("a static program")
}

/// Describes the program, as in "a static program", if a preload has no effect on it.
pub fn obstacle(program: &OsStr) -> Option<&'static str> {
    let path = locate(program)?;
    let file = path.metadata().ok()?;
    let changes = |bit: u32, owner: u32, own: u32| file.mode() & bit != 0 && owner != own;
    if changes(libc::S_ISUID, file.uid(), getuid().as_raw())
        || changes(libc::S_ISGID, file.gid(), getgid().as_raw())
    {
        return Some("a setuid or setgid program");
    }
    // The loader distrusts `LD_PRELOAD` in a program that gains capabilities. Root has them all already.
    let has_capabilities = || rustix::fs::getxattr(&path, "security.capability", &mut [0u8; 64]).is_ok();
    if !getuid().is_root() && has_capabilities() {
        return Some("a program with file capabilities");
    }
    in_contents(&path)
}
