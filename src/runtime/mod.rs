//! Living inside another program: entering the library, waiting, signals and the progress thread.

pub mod callback;
#[allow(unsafe_code)]
mod deferred;
pub mod due;
pub mod guard;
#[allow(unsafe_code)]
pub mod handlers;
#[allow(unsafe_code)]
pub mod heap;
#[cfg(feature = "tokio")]
pub mod lookout;
pub mod notify;
pub mod progress;
mod restart;
pub mod shared_clock;
pub mod short_spin;
pub mod signals;
pub mod sleeper;
pub mod spin;
pub mod spin_budget;
pub mod timers;
pub mod trickle;
pub mod wait;

use crate::sys::Errno;

/// Why an operation gave no result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The call is the kernel's: the descriptor is not ours, is on TCP, or the library itself is calling.
    Pass,
    Fail(Errno),
}

impl From<Errno> for Stop {
    fn from(errno: Errno) -> Self {
        Self::Fail(errno)
    }
}

pub type Outcome<T> = Result<T, Stop>;
