//! Functions that make descriptors of no interest to the library. It must still see them: a new descriptor may have
//! the number of a socket that was closed out of its sight, and a call may fail for want of one that it holds.
//!
//! `open` and its kin are variadic in C. Linux passes their last argument like any other on x86-64 and AArch64, so
//! they are defined with a fixed one, which is passed on whether or not the caller gave it.

use std::ffi::{CStr, c_char, c_int, c_uint, c_ulong, c_void};

use libc::{DIR, FILE, mode_t, pid_t};
use rsock::hooks::making;

type Text = *const c_char;

/// Makes a call that returns a new descriptor.
pub fn opening(real: impl Fn() -> c_int) -> c_int {
    making(real, |fd| [(*fd).max(-1), -1])
}

/// Makes a call that stores two new descriptors in `pair`, and returns 0.
pub unsafe fn opening_pair(pair: *const [c_int; 2], real: impl Fn() -> c_int) -> c_int {
    // SAFETY: a call that succeeds has written there.
    making(real, |result| if *result == 0 { unsafe { pair.read_unaligned() } } else { [-1; 2] })
}

/// Makes a call that returns a new stream on a descriptor.
pub unsafe fn opening_stream(real: impl Fn() -> *mut FILE) -> *mut FILE {
    // SAFETY: the stream has just been opened.
    making(real, |stream| [if stream.is_null() { -1 } else { unsafe { libc::fileno(*stream) } }, -1])
}

/// Reports descriptors after the fact, for a call that must not be repeated, or that forks or waits for a peer.
pub fn note_opened(fds: [c_int; 2]) {
    if fds != [-1; 2] {
        making(|| (), |()| fds);
    }
}

/// Makes a call of the `mkstemp` family, whose template ends in six X's and then `suffix_len` other bytes.
unsafe fn opening_temporary(template: *mut c_char, suffix_len: c_int, real: impl Fn() -> c_int) -> c_int {
    const BLANKS: &[u8] = b"XXXXXX";
    // SAFETY: the caller passes a writable C string.
    let name = unsafe { CStr::from_ptr(template) }.to_bytes();
    let start = usize::try_from(suffix_len).ok().and_then(|len| name.len().checked_sub(len + BLANKS.len()));
    let Some(start) = start.filter(|start| name[*start..].starts_with(BLANKS)) else { return real() };
    opening(|| {
        // An attempt that fails has still filled in the blanks, and a second one needs them back.
        // SAFETY: the blanks were found at this place.
        unsafe { template.add(start).cast::<u8>().copy_from_nonoverlapping(BLANKS.as_ptr(), BLANKS.len()) };
        real()
    })
}

/// Completes `rcmd` or `rexec`, which has returned `fd` and may have stored another in `second`.
unsafe fn after_remote_command(fd: c_int, second: *const c_int) -> c_int {
    if fd >= 0 {
        // SAFETY: the pointer is null, or the call has written there.
        note_opened([fd, unsafe { second.as_ref() }.map_or(-1, |second| *second)]);
    }
    fd
}

/// Whether this is one of the requests that terminals, namespaces and sockets answer with a new descriptor.
pub fn ioctl_opens(request: c_ulong) -> bool {
    const TIOCGPTPEER: u32 = 0x5441;
    const SIOCGSKNS: u32 = 0x894c;
    const NS_GET_USERNS: u32 = 0xb701;
    const NS_GET_PARENT: u32 = 0xb702;
    matches!(request as u32, TIOCGPTPEER | SIOCGSKNS | NS_GET_USERNS | NS_GET_PARENT)
}

wrappers! {
    fn open | open64 | __open | __open64 | shm_open(path: Text, flags: c_int, mode: mode_t) -> c_int = |real| opening(real);
    fn __open_2 | __open64_2 | __mq_open_2(path: Text, flags: c_int) -> c_int = |real| opening(real);
    fn openat | openat64(folder: c_int, path: Text, flags: c_int, mode: mode_t) -> c_int = |real| opening(real);
    fn __openat_2 | __openat64_2(folder: c_int, path: Text, flags: c_int) -> c_int = |real|
        opening(real);
    fn creat | creat64(path: Text, mode: mode_t) -> c_int = |real| opening(real);
    fn open_by_handle_at(mount: c_int, handle: *mut c_void, flags: c_int) -> c_int = |real| opening(real);
    fn memfd_create(name: Text, flags: c_uint) -> c_int = |real| opening(real);
    fn mq_open(name: Text, flags: c_int, mode: mode_t, attributes: *mut c_void) -> c_int = |real| opening(real);

    fn mkstemp | mkstemp64(template: *mut c_char) -> c_int = |real| opening_temporary(template, 0, real);
    fn mkostemp | mkostemp64(template: *mut c_char, flags: c_int) -> c_int = |real| opening_temporary(template, 0, real);
    fn mkstemps | mkstemps64(template: *mut c_char, suffix_len: c_int) -> c_int = |real|
        opening_temporary(template, suffix_len, real);
    fn mkostemps | mkostemps64(template: *mut c_char, suffix_len: c_int, flags: c_int) -> c_int = |real|
        opening_temporary(template, suffix_len, real);

    fn fopen | fopen64 | _IO_fopen | setmntent | __setmntent(path: Text, mode: Text) -> *mut FILE = |real|
        opening_stream(real);
    fn tmpfile | tmpfile64() -> *mut FILE = |real| opening_stream(real);
    fn opendir(path: Text) -> *mut DIR = |real|
        making(real, |folder| [if folder.is_null() { -1 } else { libc::dirfd(*folder) }, -1]);

    fn pipe | __pipe(pair: *mut [c_int; 2]) -> c_int = |real| opening_pair(pair, real);
    fn pipe2(pair: *mut [c_int; 2], flags: c_int) -> c_int = |real| opening_pair(pair, real);
    fn socketpair(domain: c_int, kind: c_int, protocol: c_int, pair: *mut [c_int; 2]) -> c_int = |real|
        opening_pair(pair, real);

    fn eventfd(count: c_uint, flags: c_int) -> c_int = |real| opening(real);
    fn signalfd(fd: c_int, mask: *const c_void, flags: c_int) -> c_int = |real| opening(real);
    fn timerfd_create(clock: c_int, flags: c_int) -> c_int = |real| opening(real);
    fn inotify_init() -> c_int = |real| opening(real);
    fn inotify_init1 | posix_openpt(flags: c_int) -> c_int = |real| opening(real);
    fn fanotify_init(flags: c_uint, file_flags: c_uint) -> c_int = |real| opening(real);

    fn openpty(master: *mut c_int, slave: *mut c_int, name: *mut c_char, modes: *const c_void, size: *const c_void)
        -> c_int = |real| making(real, |result| if *result == 0 { [*master, *slave] } else { [-1; 2] });
    fn forkpty(master: *mut c_int, name: *mut c_char, modes: *const c_void, size: *const c_void) -> pid_t = |real| {
        let child = real();
        note_opened([if child > 0 { *master } else { -1 }, -1]);
        child
    };
}

// A program may well have functions of its own with these names. The C library makes the sockets past the hooks, so
// they stay on TCP.
hidden_wrappers! {
    oldest_version!();
    fn getpt() -> c_int = |real| opening(real);
    fn rresvport(port: *mut c_int) -> c_int = |real| opening(real);
    fn rresvport_af(port: *mut c_int, family: c_uint) -> c_int = |real| opening(real);
    fn rcmd(host: *mut Text, port: c_int, user: Text, remote_user: Text, command: Text, second: *mut c_int) -> c_int =
        |real| after_remote_command(real(), second);
    fn rcmd_af(
        host: *mut Text, port: c_int, user: Text, remote_user: Text, command: Text, second: *mut c_int, family: c_uint
    ) -> c_int = |real| after_remote_command(real(), second);
    fn rexec(host: *mut Text, port: c_int, user: Text, password: Text, command: Text, second: *mut c_int) -> c_int =
        |real| after_remote_command(real(), second);
    fn rexec_af(
        host: *mut Text, port: c_int, user: Text, password: Text, command: Text, second: *mut c_int, family: c_uint
    ) -> c_int = |real| after_remote_command(real(), second);
}

// The oldest C library that rsock supports lacks these, and they must not appear to exist there.
hidden_wrappers! {
    "GLIBC_2.36";
    fn pidfd_open(process: pid_t, flags: c_uint) -> c_int = |real| opening(real);
    fn pidfd_getfd(process: c_int, fd: c_int, flags: c_uint) -> c_int = |real| opening(real);
    fn fsopen(kind: Text, flags: c_uint) -> c_int = |real| opening(real);
    fn fsmount(context: c_int, flags: c_uint, attributes: c_uint) -> c_int = |real| opening(real);
    fn fspick(folder: c_int, path: Text, flags: c_uint) -> c_int = |real| opening(real);
    fn open_tree(folder: c_int, path: Text, flags: c_uint) -> c_int = |real| opening(real);
}
