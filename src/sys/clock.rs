//! The monotonic clock as plain numbers, for time stamps that are stored in atomics or in shared memory.

use rustix::time::{ClockId, clock_gettime};

/// Nanoseconds on a scale that the processes of one host share.
#[inline]
pub fn nanos() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Milliseconds, as of the kernel's last tick. It reads no hardware, and so costs only a few loads.
#[inline]
pub fn coarse_millis() -> u64 {
    let time = clock_gettime(ClockId::MonotonicCoarse);
    time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000
}

/// The nanoseconds for which this thread has run. Unlike the others, this takes a system call.
pub fn thread_cpu_nanos() -> u64 {
    let time =
        rustix::time::clock_gettime_dynamic(rustix::time::DynamicClockId::Known(ClockId::ThreadCPUTime));
    time.map_or(0, |time| time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// Sleeps without being a cancellation point. A signal may cut it short.
pub fn nap(time: std::time::Duration) {
    let time = rustix::event::Timespec::try_from(time).unwrap_or_default();
    let _ = rustix::event::poll(&mut [], Some(&time));
}
