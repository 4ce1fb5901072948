//! Reading files with only the system calls that the dynamic loader has already made, so that no seccomp
//! filter under which the program could start objects to them. Nothing here allocates for a short path.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::io::retry_on_intr;
use rustix::path::Arg;

use super::{Result, check, symbols};

fn open_with(path: impl Arg, flags: OFlags) -> Result<OwnedFd> {
    openat(CWD, path, flags | OFlags::CLOEXEC, Mode::empty())
}

/// Opens a file for reading, without waiting for the writer of a FIFO.
pub fn open(path: impl Arg) -> Result<OwnedFd> {
    open_with(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)
}

/// The C library's `fstat`, which makes the same system call as the loader's. Rust's own uses `statx`.
///
/// Another preload's `fstat` is skipped, because libfaketime's crashes once its destructor has run, and rsock's work
/// at exit comes after that.
pub fn status_of(fd: RawFd) -> Result<libc::stat> {
    type Fstat = unsafe extern "C" fn(RawFd, *mut libc::stat) -> i32;
    static ADDRESS: AtomicUsize = AtomicUsize::new(0);
    if ADDRESS.load(Relaxed) == 0 {
        // Before glibc 2.33, each program has its own copy.
        ADDRESS.store(symbols::in_libc(b"fstat").unwrap_or(libc::fstat as Fstat as usize), Relaxed);
    }
    // SAFETY: the address is that of an `fstat`. All-zero is a valid `stat`, and it is writable for the call.
    unsafe {
        let mut status = std::mem::zeroed();
        check(std::mem::transmute::<usize, Fstat>(ADDRESS.load(Relaxed))(fd, &mut status)).map(|_| status)
    }
}

/// Like `stat`. A device at the path is not opened.
pub fn status(path: impl Arg) -> Result<libc::stat> {
    status_of(open_with(path, OFlags::PATH)?.as_raw_fd())
}

/// Passes each line of a file in /proc to `visit`, cut to its first 128 bytes.
pub fn for_each_line(path: impl Arg, mut visit: impl FnMut(&[u8])) -> Result<()> {
    let (file, mut block) = (open(path)?, [0; 1024]);
    let (mut line, mut line_len) = ([0; 128], 0);
    loop {
        let len = retry_on_intr(|| rustix::io::read(&file, &mut block))?;
        if len == 0 {
            return Ok(());
        }
        for &byte in &block[..len] {
            if byte == b'\n' {
                visit(&line[..std::mem::take(&mut line_len)]);
            } else if let Some(place) = line.get_mut(line_len) {
                *place = byte;
                line_len += 1;
            }
        }
    }
}

/// The first word after `label` on the first line that starts with it, as a number in this radix.
/// It is `Ok(None)` if the file can be read but has no such number.
pub fn number_after(path: impl Arg, label: &str, radix: u32) -> Result<Option<u64>> {
    let parse = |line: &[u8]| {
        let rest = str::from_utf8(line.strip_prefix(label.as_bytes())?).ok()?;
        u64::from_str_radix(rest.split_whitespace().next()?, radix).ok()
    };
    let mut number = None;
    for_each_line(path, |line| number = number.or_else(|| parse(line))).map(|()| number)
}

/// The decimal number that a file such as a sysctl starts with.
pub fn number(path: impl Arg) -> Option<u64> {
    number_after(path, "", 10).ok().flatten()
}
