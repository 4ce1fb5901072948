//! The environment that a program gives the next one. Launchers often clear it, and the preload is then lost in silence.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::fmt;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::config::settings;
use crate::fd::table;
use crate::runtime::guard;
use crate::socket::anchored::Anchor;
use crate::status;
use crate::sys::{process, program_file, stderr};

/// A list of C strings that ends with a null pointer.
pub type Strings = *const *const c_char;

const REMEDY: &str = "try `rsock run --keep-preload`, or `rsock enable`";
const PRELOAD: &[u8] = b"LD_PRELOAD=";
/// A new environment is built on the stack, since a child of `vfork` could not free it. A longer one is left as it is.
const MOST_VARIABLES: usize = 512;
const LONGEST_PRELOAD: usize = 2048;

/// `LD_PRELOAD` and rsock's own variables, if it was the former that loaded this library.
static ORIGINAL: OnceLock<Vec<CString>> = OnceLock::new();

/// # Safety
/// The list must be null, or be valid for `'a`.
unsafe fn entries<'a>(list: Strings) -> impl Iterator<Item = &'a CStr> + Clone {
    // SAFETY: the caller's contract.
    (0..).map_while(move |index| unsafe {
        let entry = list.as_ref().map(|_| *list.add(index)).filter(|entry| !entry.is_null())?;
        Some(CStr::from_ptr(entry))
    })
}

/// The process's own environment.
pub fn environment() -> Strings {
    unsafe extern "C" {
        static environ: Strings;
    }
    // SAFETY: the C library defines it, and a program may not change it while another of its threads calls exec.
    unsafe { (&raw const environ).read_volatile() }
}

fn value_of<'a>(entry: &'a CStr, prefix: &[u8]) -> Option<&'a [u8]> {
    entry.to_bytes().strip_prefix(prefix)
}

/// The word of an entry for `LD_PRELOAD` that names this library.
fn our_word(entry: &CStr) -> Option<&[u8]> {
    let name = Some(process::library_name()).filter(|name| !name.is_empty())?;
    value_of(entry, PRELOAD)?.split(|byte| b" :".contains(byte)).find(|word| word.ends_with(name))
}

pub(super) fn remember_environment() {
    // SAFETY: no other thread runs yet.
    let all = unsafe { entries(environment()) };
    if all.clone().any(|entry| our_word(entry).is_some()) {
        let is_ours = |entry: &&CStr| our_word(entry).is_some() || value_of(entry, b"RSOCK_").is_some();
        let _ = guard::within(|| Ok(ORIGINAL.set(all.filter(is_ours).map(CString::from).collect())));
    }
}

/// Warns once, unless the program may be reading what its child writes to standard error.
fn warn(message: fmt::Arguments<'_>) {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    if (stderr::is_original() || settings().log) && !HAS_WARNED.swap(true, Relaxed) {
        status::warn(message);
    }
}

/// Runs before a fork. A launcher that has cleared its own environment is warned here, since its child may send standard
/// error elsewhere before it calls exec. A server is not, since its children seldom do.
pub fn check_environment_for_fork() {
    let is_launcher = || table::all::<Anchor>().next().is_none();
    // SAFETY: a program may not change its environment while another of its threads forks to exec.
    let has_preload = || unsafe { entries(environment()) }.any(|entry| our_word(entry).is_some());
    if ORIGINAL.get().is_some() && !settings().keep_preload && !process::is_confined() {
        guard::enter(|| {
            if !has_preload() && is_launcher() {
                warn(format_args!(
                    "what {:?} starts will use TCP: it has cleared LD_PRELOAD; {REMEDY}",
                    process::program_name()
                ));
            }
        });
    }
}

/// Runs before `program` is started with this environment. Returns false if that lacks the preload.
///
/// # Safety
/// The arguments must be null, or be valid for `execve`.
unsafe fn check(program: *const c_char, list: Strings, can_restore: bool) -> bool {
    if ORIGINAL.get().is_none() || process::is_confined() {
        return true;
    }
    let work = || {
        // SAFETY: the caller's contract.
        let (program, mut entries) =
            unsafe { (program.as_ref().map_or(c"", |_| CStr::from_ptr(program)), entries(list)) };
        let has_preload = entries.clone().any(|entry| our_word(entry).is_some());
        let folders = entries.find_map(|entry| value_of(entry, b"PATH=")).unwrap_or_default();
        let name = OsStr::from_bytes(program.to_bytes());
        if let Some(privilege) = program_file::privilege(program, folders) {
            warn(format_args!("{name:?} will use TCP: {privilege}"));
        } else if !(has_preload || can_restore && settings().keep_preload) {
            warn(format_args!("{name:?} will use TCP: its environment has lost LD_PRELOAD; {REMEDY}"));
        }
        Ok(has_preload)
    };
    guard::within(work).unwrap_or(true)
}

/// Runs before a variadic form of `exec`, whose environment cannot be replaced.
///
/// # Safety
/// As for [`with_preload`].
pub unsafe fn check_environment(program: *const c_char) {
    // SAFETY: the caller's contract.
    unsafe { check(program, environment(), false) };
}

/// Has `start` run `program` with this environment, or under `keep_preload` with one that has the preload again.
///
/// # Safety
/// The arguments must be null, or be valid for `execve`.
pub unsafe fn with_preload<R>(program: *const c_char, list: Strings, start: impl FnOnce(Strings) -> R) -> R {
    // SAFETY: the caller's contract.
    unsafe {
        if check(program, list, true) || !settings().keep_preload {
            start(list)
        } else {
            with_restored(list, start)
        }
    }
}

#[cold]
#[inline(never)]
unsafe fn with_restored<R>(list: Strings, start: impl FnOnce(Strings) -> R) -> R {
    // SAFETY: the caller's contract.
    let (given, original) =
        (unsafe { entries(list) }, ORIGINAL.get().into_iter().flatten().map(CString::as_c_str));
    let others = given.clone().find_map(|entry| value_of(entry, PRELOAD)).unwrap_or_default();
    let ours = original.clone().find_map(our_word).unwrap_or_default();
    let mut preload = [0; LONGEST_PRELOAD];
    let mut room = &mut preload[..LONGEST_PRELOAD - 1];
    let separator = &b":"[..usize::from(!others.is_empty())];
    let fits = [PRELOAD, others, separator, ours].iter().all(|part| room.write_all(part).is_ok());

    let is_given = |entry: &&CStr| {
        let name = entry.to_bytes().split_inclusive(|byte| *byte == b'=').next().unwrap_or_default();
        given.clone().any(|other| value_of(other, name).is_some())
    };
    let variables = given.clone().chain(original.filter(|entry| !is_given(entry)));
    let mut pointers = variables
        .filter(|entry| value_of(entry, PRELOAD).is_none())
        .map(CStr::as_ptr)
        .chain([preload.as_ptr().cast()]);
    let mut new = [std::ptr::null(); MOST_VARIABLES + 1];
    new[..MOST_VARIABLES].iter_mut().zip(&mut pointers).for_each(|(place, pointer)| *place = pointer);
    start(if fits && pointers.next().is_none() { new.as_ptr() } else { list })
}
