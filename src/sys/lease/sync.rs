//! What `slot` needs from the platform. Its tests compile it against loom's versions of these instead.

pub use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::time::Duration;

/// Waits a moment for a thread that holds a claim. That thread may need this CPU, and may have a lower priority.
pub fn pause(tries: u32) {
    match tries {
        0..200 => std::hint::spin_loop(),
        200..250 => std::thread::yield_now(),
        _ => crate::sys::clock::nap(Duration::from_micros(20)),
    }
}
