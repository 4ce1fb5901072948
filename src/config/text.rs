//! Reads a text file of bounded size. A lack of memory is an error here, and never ends the program.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use crate::sys::files;

const MAX_FILE: u64 = 16 << 20;
const BLOCK: usize = 4096;
/// A byte decodes to at most three, and the decoder may hold a few bytes of the block before.
const MAX_DECODED_BLOCK: usize = 4 * BLOCK;

/// Reads a file that a person wrote, in UTF-8, or in UTF-16 with its byte order mark. It never blocks.
pub fn read_text(path: &Path) -> io::Result<String> {
    // Opening a device can have side effects, so the type is checked first.
    let status = files::status(path)?;
    if status.st_mode & libc::S_IFMT != libc::S_IFREG && path != Path::new("/dev/null") {
        return Err(io::Error::other("not a regular file"));
    }
    let too_large = || io::Error::new(ErrorKind::FileTooLarge, "larger than 16 MiB");
    if status.st_size as u64 > MAX_FILE {
        return Err(too_large());
    }
    // The file may be growing, and those in /proc claim to be empty.
    let mut file = File::from(files::open(path)?).take(MAX_FILE + 1);
    let text = decode(&mut file, status.st_size as usize)?;
    if file.limit() == 0 { Err(too_large()) } else { Ok(text) }
}

/// Decodes block by block, because `Encoding::decode` would abort the process if memory ran out.
pub fn decode(mut source: impl Read, expected_len: usize) -> io::Result<String> {
    let mut decoder = encoding_rs::UTF_8.new_decoder();
    let (mut text, mut block) = (String::new(), [0; BLOCK]);
    text.try_reserve_exact(expected_len + MAX_DECODED_BLOCK)?;
    loop {
        match source.read(&mut block) {
            Ok(0) => return Ok(text),
            Ok(len) => {
                text.try_reserve(MAX_DECODED_BLOCK)?;
                let _ = decoder.decode_to_string(&block[..len], &mut text, false);
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}
