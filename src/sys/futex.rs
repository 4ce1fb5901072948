//! Sleeping on a word of shared memory. That costs one system call to sleep and one to wake, and nothing to drain.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use rustix::thread::futex;

use super::Errno;
use super::shared::Mapping;

/// The address of a word's low half, which is what the kernel compares.
fn address_of(word: &AtomicU64) -> usize {
    word.as_ptr().expose_provenance() + if cfg!(target_endian = "big") { 4 } else { 0 }
}

// A signal handler that interrupts the sleep may end the thread, which unwinds.
unsafe extern "C-unwind" {
    fn syscall(number: libc::c_long, ...) -> libc::c_long;
}

/// Wakes the threads of every process that sleep on the word.
#[inline]
pub fn wake_all(word: &AtomicU64) {
    // SAFETY: this is an aligned half of the word, and the reference is used only for its address.
    let half = unsafe { AtomicU32::from_ptr(std::ptr::with_exposed_provenance_mut(address_of(word))) };
    let _ = futex::wake(half, futex::Flags::empty(), i32::MAX as u32);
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
        let errno = super::errno();
        // SAFETY: the call writes to no memory, and the kernel checks both addresses.
        let status =
            unsafe { syscall(libc::SYS_futex, self.address, libc::FUTEX_WAIT, self.value, &timeout) };
        let was_interrupted = super::check(status as i32) == Err(Errno::INTR);
        super::set_errno(errno);
        was_interrupted
    }
}
