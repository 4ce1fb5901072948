//! Sleeping on a word of shared memory. That costs one system call to sleep and one to wake, and nothing to drain.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::shared::Mapping;
use super::{Errno, Result};

/// The address of a word's low half, which is what the kernel compares.
fn address_of(word: &AtomicU64) -> usize {
    word.as_ptr().expose_provenance() + if cfg!(target_endian = "big") { 4 } else { 0 }
}

// A signal handler that interrupts the sleep may end the thread, which unwinds.
unsafe extern "C-unwind" {
    fn syscall(number: libc::c_long, ...) -> libc::c_long;
}

/// Makes the system call, and leaves errno as it was.
fn call(address: usize, operation: i32, value: u32, timeout: *const libc::timespec) -> Result<()> {
    let errno = super::errno();
    // SAFETY: neither operation writes to memory, and the kernel checks both addresses.
    let result = super::check(unsafe { syscall(libc::SYS_futex, address, operation, value, timeout) } as i32);
    super::set_errno(errno);
    result.map(drop)
}

/// Wakes the threads of every process that sleep on the word.
pub fn wake_all(word: &AtomicU64) {
    let _ = call(address_of(word), libc::FUTEX_WAKE, i32::MAX as u32, std::ptr::null());
}

/// A word in which a thread has set a bit to say that it will sleep there. Whoever clears the bit must wake it.
pub struct Futex {
    memory: Arc<Mapping>,
    word: usize,
    value: u64,
    bit: u64,
}

impl Futex {
    /// `value` is what the word held once `bit` was set.
    pub fn new(memory: Arc<Mapping>, word: usize, value: u64, bit: u64) -> Self {
        Self { memory, word, value, bit }
    }

    /// Ends the sleep, even if it has yet to begin.
    pub fn signal(&self) {
        let word = self.memory.word(self.word);
        word.fetch_and(!self.bit, SeqCst);
        wake_all(word);
    }

    pub fn sleep(&self) -> Sleep {
        Sleep { address: address_of(self.memory.word(self.word)), value: self.value as u32 }
    }
}

/// What the sleep itself needs. It owns nothing, so nothing leaks if a signal handler jumps away.
#[derive(Clone, Copy)]
pub struct Sleep {
    address: usize,
    value: u32,
}

impl Sleep {
    /// Sleeps unless the word has changed, and returns true if a signal handler ended the sleep.
    pub fn run(self, timeout: Duration) -> bool {
        let timeout =
            libc::timespec { tv_sec: timeout.as_secs() as _, tv_nsec: timeout.subsec_nanos().into() };
        call(self.address, libc::FUTEX_WAIT, self.value, &timeout) == Err(Errno::INTR)
    }
}
