//! Tries system calls in a child process that the program never notices.
//!
//! The child has no exit signal, so it raises no SIGCHLD, and `wait` ignores it. It is made without the C
//! library, so no fork handler runs. `clone` is the only call that the parent takes on trust.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use libc::c_long;

use super::calls::Call;
use crate::sys::files;
use crate::sys::shared::Mapping;

/// How long the parent spins for the child's first sign of life.
const START_LIMIT: Duration = Duration::from_secs(2);

/// Makes a system call past the C library and our own hooks. An error is returned as a negative errno.
///
/// # Safety
/// The call must be harmless to this process with these arguments.
unsafe fn syscall(number: c_long, [a, b, c, d, e, f]: [isize; 6]) -> isize {
    let result;
    // SAFETY: this is the kernel's calling convention, and the caller answers for the call.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("syscall", inlateout("rax") number as isize => result, in("rdi") a, in("rsi") b,
            in("rdx") c, in("r10") d, in("r8") e, in("r9") f, lateout("rcx") _, lateout("r11") _, options(nostack));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("svc 0", in("x8") number, inlateout("x0") a => result, in("x1") b, in("x2") c,
            in("x3") d, in("x4") e, in("x5") f, options(nostack));
    }
    result
}

/// Forks, and returns the child's id, 0 in the child, or a negative errno.
///
/// # Safety
/// The child must take no lock, and must not return to the program.
unsafe fn fork_silently() -> isize {
    // The C library starts threads with `clone3`, whose arguments a filter cannot see. A process that has
    // threads has therefore survived that call already, whatever the filter does about `clone`.
    let threads = files::number_after(c"/proc/self/status", "Threads:", 10).ok().flatten();
    if cfg!(target_arch = "x86_64") && threads > Some(1) {
        let arguments = [0_u64; 8];
        let (address, len) =
            (arguments.as_ptr().expose_provenance() as isize, size_of_val(&arguments) as isize);
        // SAFETY: all-zero arguments ask for a copy of the process, with no exit signal.
        let child = unsafe { syscall(libc::SYS_clone3, [address, len, 0, 0, 0, 0]) };
        if child != -libc::ENOSYS as isize {
            return child;
        }
    }
    // SAFETY: as above.
    unsafe { syscall(libc::SYS_clone, [0; 6]) }
}

/// Waits for a child that has no exit signal, and returns its status.
fn wait_for(child: isize) -> Result<i32, i32> {
    let mut status = 0_i32;
    let address = (&raw mut status).expose_provenance() as isize;
    loop {
        // SAFETY: the kernel writes one int to `status`.
        match unsafe { syscall(libc::SYS_wait4, [child, address, libc::__WCLONE as isize, 0, 0, 0]) } {
            1.. => return Ok(status),
            error if error == -libc::EINTR as isize => {}
            error => return Err(-error as i32),
        }
    }
}

/// Runs in the child. It sets `progress` to 1 if the parent may call `wait4`, and adds 1 for each group that passes.
fn try_calls(groups: &[&[Call]], progress: &AtomicU64) -> ! {
    let all_signals = u64::MAX;
    let all_signals = (&raw const all_signals).expose_provenance() as isize;
    let passes = |call: &Call| {
        // SAFETY: each listed call either fails on its arguments, or changes only this throw-away process.
        call.accepts(unsafe { syscall(call.number, call.arguments) })
    };
    // SAFETY: these calls read only `all_signals`, and change only this process.
    unsafe {
        let can_wait = wait_for(1) == Err(libc::ECHILD);
        if can_wait {
            progress.store(1, SeqCst);
        }
        // A kill must leave no core dump, and a trap must not run the program's handler for SIGSYS.
        syscall(libc::SYS_prctl, [libc::PR_SET_DUMPABLE as isize, 0, 0, 0, 0, 0]);
        syscall(libc::SYS_rt_sigprocmask, [libc::SIG_SETMASK as isize, all_signals, 0, 8, 0, 0]);
        for _ in groups.iter().take_while(|group| can_wait && group.iter().all(passes)) {
            progress.fetch_add(1, SeqCst);
        }
        // The progress thread ends with `exit`, so that is on trial too.
        syscall(libc::SYS_exit, [0; 6]);
        loop {
            syscall(libc::SYS_exit_group, [1, 0, 0, 0, 0, 0]);
        }
    }
}

/// Returns how many of the groups, from the first on, the filter lets through.
pub fn run(groups: &[&[Call]]) -> usize {
    let Ok(memory) = Mapping::uncounted(size_of::<u64>()) else { return 0 };
    let progress = memory.word(0);
    // SAFETY: the child only makes system calls and stores to `progress`, and then exits.
    let child = match unsafe { fork_silently() } {
        0 => try_calls(groups, progress),
        ..0 => return 0,
        child => child,
    };
    // The parent spins, because the filter could kill it for any call that sleeps until the child has survived
    // `wait4`.
    let start = Instant::now();
    while progress.load(SeqCst) == 0 {
        if start.elapsed() > START_LIMIT {
            return 0;
        }
        std::hint::spin_loop();
    }
    let has_exited_cleanly = wait_for(child) == Ok(0);
    let passed = progress.load(SeqCst) as usize - 1;
    if has_exited_cleanly { passed } else { passed.min(groups.len() - 1) }
}
