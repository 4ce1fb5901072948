//! The folder through which `LD_PRELOAD` names the preload, so that a program only loads it if it can.
//!
//! glibc replaces `${LIB}` in a path with a folder that depends on its architecture, and finds the preload there, or
//! an empty library if it is a 32-bit one. musl replaces nothing, and skips a missing file without a word.
//!
//! The build script shares this file, to make the folder beside the preload that cargo builds.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::{fs, io};

pub const FOLDER: &str = "by-libc";
pub const PRELOAD: &str = "librsock_preload.so";

/// An ELF file for i386 that loads, and defines nothing.
fn empty_i386_library() -> Vec<u8> {
    const HEADERS_AT: u32 = 52;
    const DYNAMIC_AT: u32 = HEADERS_AT + 3 * 32;
    const TABLES_AT: u32 = DYNAMIC_AT + 3 * 8;
    const LEN: u32 = TABLES_AT + 16;
    let halves = |low: u32, high: u32| low | high << 16;
    let parts: [&[u32]; 7] = [
        // The file header says: 32 bits, little-endian, a shared object for i386, with three program headers.
        &[u32::from_le_bytes(*b"\x7fELF"), 0x01_01_01, 0, 0],
        &[halves(3, 3), 1, 0, HEADERS_AT, 0, 0, halves(HEADERS_AT, 32), halves(3, 0), 0],
        // PT_LOAD maps the whole file, PT_DYNAMIC follows, and PT_GNU_STACK keeps stacks from becoming executable.
        &[1, 0, 0, 0, LEN, LEN, 6, 4096],
        &[2, DYNAMIC_AT, DYNAMIC_AT, DYNAMIC_AT, 3 * 8, 3 * 8, 6, 4],
        &[0x6474_e551, 0, 0, 0, 0, 0, 6, 16],
        // DT_STRTAB and DT_SYMTAB both point at zeros, which are an empty string and the null symbol.
        &[5, TABLES_AT, 6, TABLES_AT, 0, 0],
        &[0; 4],
    ];
    parts.concat().into_iter().flat_map(u32::to_le_bytes).collect()
}

/// Makes the folder inside `parent`, which is where the preload is or will be. Its links are relative.
pub fn make(parent: &Path, architecture: &str) -> io::Result<()> {
    let draft = parent.join(format!(".{FOLDER}.{}", std::process::id()));
    let place = |lib: &str| fs::create_dir_all(draft.join(lib)).map(|()| draft.join(lib).join(PRELOAD));
    // These are the values of `LIB` on Debian, on Fedora and SUSE, and on Arch.
    for lib in [&format!("lib/{architecture}-linux-gnu"), "lib64", "lib"] {
        symlink("../".repeat(lib.split('/').count() + 1) + PRELOAD, place(lib)?)?;
    }
    if architecture == "x86_64" {
        for lib in ["lib/i386-linux-gnu", "lib32"] {
            fs::write(place(lib)?, empty_i386_library())?;
        }
    }
    // The rename fails if the folder has been made before, or by another process meanwhile.
    fs::rename(&draft, parent.join(FOLDER)).or_else(|_| fs::remove_dir_all(&draft))
}
