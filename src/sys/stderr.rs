//! Writing to the program's standard error without harming the program.
//!
//! A line is dropped if writing it could raise a signal, block, use up room that the program's own output
//! needs, or land in something that only happens to have the number 2.

use std::fmt;
use std::io::{Cursor, Write};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use libc::{SIGPIPE, SIGTTOU, SIGXFSZ};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{AddressFamily, SendFlags, sockopt};
use rustix::process::{Resource, getrlimit};

use super::{Errno, files, process, seccomp, signal};

/// The [`identity`] of the file that the user or the program meant to be standard error.
static STDERR_IDENTITY: AtomicU64 = AtomicU64::new(UNKNOWN);
/// The first value that it had.
static FIRST_IDENTITY: AtomicU64 = AtomicU64::new(UNKNOWN);
const UNKNOWN: u64 = 0;
const CLOSED: u64 = 1;

/// A file's device and inode in one word, so that a signal handler can replace them without a lock.
fn identity(file: &libc::stat) -> u64 {
    file.st_dev.rotate_left(40) ^ file.st_ino
}

/// Records the file at descriptor 2 as standard error. Call this when the library loads, and when the program has
/// redirected that descriptor. A file that merely gets the number because it was free is never written to.
pub fn record_current_file() {
    if !process::is_confined() && !process::skipped_fork_handlers() {
        let errno = super::errno();
        STDERR_IDENTITY.store(files::status_of(2).map_or(CLOSED, |file| identity(&file)), Relaxed);
        let _ = FIRST_IDENTITY.compare_exchange(UNKNOWN, STDERR_IDENTITY.load(Relaxed), Relaxed, Relaxed);
        super::set_errno(errno);
    }
}

/// Whether the program has left standard error as it found it.
pub fn is_original() -> bool {
    STDERR_IDENTITY.load(Relaxed) == FIRST_IDENTITY.load(Relaxed)
}

/// Passes on the result of a call such as `dup2`, and records the new file if the call replaced descriptor 2.
#[inline]
pub fn note_redirect(fd: i32) -> i32 {
    if fd == 2 {
        record_current_file();
    }
    fd
}

/// Prints one line with a single write. The line is cut to fit a buffer on the stack.
pub fn warn(message: fmt::Arguments<'_>) {
    if !seccomp::allows_logging() {
        return;
    }
    let mut line = [0; 512];
    let mut cursor = Cursor::new(&mut line[..511]);
    let _ = write!(cursor, "rsock[{}]: {message}", process::pid());
    let len = cursor.position() as usize;
    line[len] = b'\n';
    write_line(&line[..=len]);
}

/// Writes a line of at most `PIPE_BUF` bytes without stdio or the hooks, or drops it if writing could do harm.
fn write_line(line: &[u8]) {
    let Ok(file) = files::status_of(2) else { return };
    if ![UNKNOWN, identity(&file)].contains(&STDERR_IDENTITY.load(Relaxed)) {
        return;
    }
    let (stderr, len) = (borrowed!(2), line.len() as u64);
    // The second half of a file size limit, or of a pipe, is left for the program's own output.
    let has_room = match file.st_mode & libc::S_IFMT {
        libc::S_IFSOCK => return send_to_journal(&file, line),
        libc::S_IFREG => getrlimit(Resource::Fsize).current.is_none_or(|limit| {
            rustix::fs::tell(stderr).unwrap_or(0).max(file.st_size as u64) + len <= limit / 2
        }),
        libc::S_IFIFO => {
            // SAFETY: the call takes no pointer.
            let size = unsafe { libc::fcntl(2, libc::F_GETPIPE_SZ) }.max(0) as u64;
            rustix::io::ioctl_fionread(stderr).is_ok_and(|unread| unread + len <= size / 2) && is_writable()
        }
        libc::S_IFCHR => is_writable(),
        _ => false,
    };
    if has_room {
        write_without_signals(line);
    }
}

/// False for a pipe that is full or has no reader, and for a terminal whose output is stopped.
fn is_writable() -> bool {
    let mut fds = [PollFd::from_borrowed_fd(borrowed!(2), PollFlags::OUT)];
    rustix::event::poll(&mut fds, Some(&Timespec::default())).is_ok() && fds[0].revents() == PollFlags::OUT
}

/// A service manager collects logs through a Unix socket. A network socket, or one that is standard input
/// too, is a client's connection, as under inetd.
fn send_to_journal(socket: &libc::stat, line: &[u8]) {
    let stderr = borrowed!(2);
    let is_input = files::status_of(0).is_ok_and(|input| identity(&input) == identity(socket));
    if !is_input && sockopt::socket_domain(stderr) == Ok(AddressFamily::UNIX) {
        let _ = rustix::net::send(stderr, line, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }
}

/// Writes the line, even though the reader may have left, or the file grown, since the check. A terminal lets a
/// background process write while SIGTTOU is blocked. SIGPIPE and SIGXFSZ become pending even while they are blocked,
/// so one that this write raised is consumed here.
fn write_without_signals(line: &[u8]) {
    let mask = signal::block(signal::bit(SIGPIPE) | signal::bit(SIGXFSZ) | signal::bit(SIGTTOU));
    let stderr = borrowed!(2);
    // SAFETY: all-zero is an empty set, and every pointer is null or borrowed for its call.
    unsafe {
        let (mut pending, mut ours) = std::mem::zeroed::<(libc::sigset_t, libc::sigset_t)>();
        libc::sigpending(&mut pending);
        let raised = match rustix::io::write(stderr, line) {
            Err(Errno::PIPE) => Some(SIGPIPE),
            Err(Errno::FBIG) => Some(SIGXFSZ),
            _ => None,
        };
        if let Some(raised) = raised.filter(|raised| libc::sigismember(&pending, *raised) == 0) {
            libc::sigaddset(&mut ours, raised);
            libc::sigtimedwait(&ours, std::ptr::null_mut(), &libc::timespec { tv_sec: 0, tv_nsec: 0 });
        }
    }
    signal::set_mask(mask);
}
