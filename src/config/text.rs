//! Reads a text file of bounded size. A lack of memory is an error here, and never ends the program.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use crate::sys::files;

const MAX_FILE: u64 = 16 << 20;

/// A file that a person wrote: UTF-8, or UTF-16 with its byte order mark. It never blocks.
pub fn read_text(path: &Path) -> io::Result<String> {
    // Merely opening a device can do things.
    let status = files::status(path)?;
    if status.st_mode & libc::S_IFMT != libc::S_IFREG && path != Path::new("/dev/null") {
        return Err(io::Error::other("not a regular file"));
    }
    let check_len = |len: u64| match len {
        ..=MAX_FILE => Ok(len as usize),
        _ => Err(io::Error::new(ErrorKind::FileTooLarge, "larger than 16 MiB")),
    };
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(check_len(status.st_size as u64)? + 1)?;
    check_len(File::from(files::open(path)?).take(MAX_FILE + 1).read_to_end(&mut bytes)? as u64)?;
    if bytes.starts_with(b"\xEF\xBB\xBF") {
        bytes.drain(..3);
    }
    String::from_utf8(bytes).or_else(|error| match error.as_bytes() {
        [0xFF, 0xFE, rest @ ..] => collect(utf16(rest, u16::from_le_bytes)),
        [0xFE, 0xFF, rest @ ..] => collect(utf16(rest, u16::from_be_bytes)),
        bytes => collect(bytes.utf8_chunks().flat_map(|chunk| {
            chunk.valid().chars().chain(chunk.invalid().first().map(|_| char::REPLACEMENT_CHARACTER))
        })),
    })
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> impl Iterator<Item = char> + Clone {
    char::decode_utf16(bytes.as_chunks().0.iter().copied().map(unit))
        .map(|letter| letter.unwrap_or(char::REPLACEMENT_CHARACTER))
}

fn collect(letters: impl Iterator<Item = char> + Clone) -> io::Result<String> {
    let mut text = String::new();
    text.try_reserve_exact(letters.clone().map(char::len_utf8).sum())?;
    text.extend(letters);
    Ok(text)
}
