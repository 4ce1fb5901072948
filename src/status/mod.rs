//! Tells the user which path a connection is on, and why. The answer goes to standard error, to the table that `rsock
//! status` reads, and to the totals that `rsock run --summary` prints.

mod cause;
pub mod connection_table;
pub mod counters;
mod reason;
pub mod totals;

use std::fmt;
use std::io::Write;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

pub use cause::FallbackCause;
pub(crate) use reason::IWARP_PORT;
pub use reason::{Hindrance, Reason};

pub use crate::sys::stderr::warn;
use crate::sys::{clock, seccomp};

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

/// Says why a listener has refused a client. The program sees nothing of that, and to the client the server seems to be
/// down. So a shortage in this process is worth a warning, though only one in a minute.
pub fn report_refusal(client: SocketAddr, reason: Reason) {
    static NEXT_WARNING: AtomicU64 = AtomicU64::new(0);
    let is_shortage = matches!(reason, Reason::OutOfMemory | Reason::OverQuota | Reason::OutOfDescriptors);
    let now = clock::coarse_millis();
    let is_due =
        || NEXT_WARNING.fetch_update(Relaxed, Relaxed, |next| (next <= now).then_some(now + 60_000)).is_ok();
    let say = if is_shortage && is_due() { warn } else { log };
    say(format_args!("refused an RDMA connection from {client}: {reason}"));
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
