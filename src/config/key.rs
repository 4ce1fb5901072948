//! The site key, with which the two ends of an RDMA lane prove that they belong together.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use sha2::{Digest, Sha256};

use super::settings::SYSTEM_KEY;
use super::text;
use crate::sys::{files, seccomp};

/// The first word of the file, which names its format.
const FORMAT: &str = "rsock-key-1";
const MAX_FILE: u64 = 4096;

/// A secret that the hosts of one site share.
pub struct Key([u8; 32]);

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Key {
    /// Reads a key file. It refuses a file that every user can read, or that anyone but its owner can change.
    pub fn read(path: &Path) -> io::Result<Self> {
        let file = fs::File::from(files::open(path)?);
        if files::status_of(file.as_raw_fd())?.st_mode & 0o026 != 0 {
            return Err(io::Error::other("other users have access to it (chmod 600)"));
        }
        let text = text::decode(file.take(MAX_FILE), 0)?;
        Self::parse(&text).ok_or_else(|| io::Error::other(format!("expected {FORMAT} and 64 hex digits")))
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        // An editor may have put a second byte order mark before one that it took for text.
        let mut words = text.trim_start_matches('\u{FEFF}').split_whitespace();
        words.next().filter(|word| word.eq_ignore_ascii_case(FORMAT))?;
        let digits: Vec<u32> =
            words.flat_map(str::chars).map(|digit| digit.to_digit(16)).collect::<Option<_>>()?;
        let digits: [u32; 64] = digits.try_into().ok()?;
        Some(Self(std::array::from_fn(|index| (digits[2 * index] << 4 | digits[2 * index + 1]) as u8)))
    }

    /// Writes a new key file with mode 0600, unless one exists and `replace` is false. Programs that race to do so
    /// all end up with the same key, even on hosts that share a home folder.
    pub fn create(path: &Path, replace: bool) -> io::Result<()> {
        if !replace && files::status(path).is_ok() {
            return Ok(());
        }
        Self(crate::sys::random()?).write(path, replace)
    }

    /// As [`Self::create`], for this key.
    pub fn write(&self, path: &Path, replace: bool) -> io::Result<()> {
        let folder = path.parent().unwrap_or(Path::new(""));
        // Every user reads the settings that lie beside the system's key.
        let mode = if path == Path::new(SYSTEM_KEY) { 0o755 } else { 0o700 };
        DirBuilder::new().recursive(true).mode(mode).create(folder)?;
        let draft = folder.join(format!(".key-{}", hex(&crate::sys::random::<8>()?)));
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
        let placed = writeln!(file, "{FORMAT} {}", hex(&self.0))
            .and_then(|()| file.sync_all())
            .and_then(|()| if replace { fs::rename(&draft, path) } else { fs::hard_link(&draft, path) });
        let _ = fs::remove_file(&draft);
        placed.or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
    }

    /// Like [`Self::create`], for `rsock run`. It fails rather than make a system call for which a seccomp filter
    /// would kill the process.
    #[doc(hidden)]
    pub fn create_in_passing(path: &Path) -> io::Result<()> {
        if files::status(path).is_err() && !seccomp::allows_making_a_key() {
            return Err(io::Error::other("under a seccomp filter; run `rsock key`"));
        }
        Self::create(path, false)
    }

    /// A short hash, by which people can compare keys without revealing them.
    pub fn fingerprint(&self) -> String {
        hex(&Sha256::new_with_prefix(FORMAT).chain_update(self.0).finalize()[..8])
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_1_file_reads_the_same_however_it_was_saved() {
        let digits = "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f";
        let plain = format!("rsock-key-1 {digits}\n");
        let saved = [
            plain.clone(),
            plain.trim().to_uppercase(),
            format!("\u{FEFF}rsock-key-1\t{digits} \r\n\r\n"),
            format!("\u{FEFF}\u{FEFF}rsock-key-1 {digits}"),
            format!("rsock-key-1\n{}\n{}\n", &digits[..32], &digits[32..]),
        ];
        for text in saved {
            let text = text::decode(text.as_bytes(), 0).unwrap();
            assert_eq!(Key::parse(&text).unwrap().0, std::array::from_fn(|index| index as u8));
        }
        for text in [digits, "", &plain[..70], &plain.replace("key-1", "key-2"), &plain.replace('f', "g")] {
            assert!(Key::parse(text).is_none(), "{text}");
        }
    }
}
