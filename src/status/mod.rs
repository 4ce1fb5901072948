//! Tells the user which path a connection is on, and why. The answer goes to standard error, to the table that `rsock
//! status` reads, and to the totals that `rsock run --summary` prints.

mod cause;
pub mod connection_table;
mod reason;
pub mod totals;

use std::fmt;
use std::io::Write;
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

pub use cause::FallbackCause;
pub(crate) use reason::IWARP_PORT;
pub use reason::{Hindrance, Reason};

use crate::sys::seccomp;
pub use crate::sys::stderr::warn;

/// Formats text into a field of fixed size, cut to fit and padded with zeros. It does not allocate.
fn field<const N: usize>(text: impl fmt::Display) -> [u8; N] {
    let mut bytes = [0; N];
    let _ = write!(&mut bytes[..], "{text}");
    bytes
}

/// The text of a field that another process wrote, without anything that a terminal would act on.
pub fn text_of(field: &[u8]) -> String {
    let end = field.iter().position(|byte| *byte == 0).unwrap_or(field.len());
    String::from_utf8_lossy(&field[..end]).replace(char::is_control, "?")
}

/// Warns of a failed handshake, even without `RSOCK_LOG`. It does so only once, since any process can cause one.
pub fn warn_of_failed_proof(peer: SocketAddr) {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    if !HAS_WARNED.swap(true, Relaxed) {
        warn(format_args!(
            "staying on TCP with {peer}: {} (another user, or another key)",
            Reason::FailedProof
        ));
    }
}

/// Warns once that a connection stays on TCP for want of the site key, since that is easy to miss in a service.
pub fn warn_of_missing_key(peer: SocketAddr) {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    if let (Err(problem), false) = (crate::config::read_site_key(), HAS_WARNED.swap(true, Relaxed)) {
        warn(format_args!("staying on TCP with {peer}: {problem}"));
    }
}

/// Fails if a seccomp filter forbids the library's own system calls. The first failure is reported, since
/// looking up a connection's addresses for a line of its own could kill the program.
pub fn check_seccomp() -> Result<(), Reason> {
    static HAS_REPORTED: AtomicBool = AtomicBool::new(false);
    if seccomp::allows_own_calls() {
        return Ok(());
    }
    let (reason, settings) = (Reason::Exposed(FallbackCause::Seccomp), crate::config::settings());
    if (settings.log || settings.strict) && !HAS_REPORTED.swap(true, Relaxed) {
        warn(format_args!("every socket from now on: tcp ({reason})"));
    }
    Err(reason)
}

/// Prints one line if `RSOCK_LOG` is on.
pub fn log(message: fmt::Arguments<'_>) {
    if crate::config::settings().log {
        warn(message);
    }
}
