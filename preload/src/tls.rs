//! Finds the preload's thread-local variables without asking the dynamic loader.
//!
//! Rust compiles each access in a shared library to a call of `__tls_get_addr`. That takes a dozen instructions, and
//! after a `dlopen` it may call `malloc`, which a hook in a signal handler must not. The variables of a library that was
//! there from the start of the process lie at one distance from the thread pointer in every thread, so build.rs sends
//! those calls here. The initial-exec model would do the same, but would stop the library from being opened with
//! `dlopen`. AArch64 needs none of this, since its TLS descriptors come to the same.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// Names a variable. Only this library's own come here.
#[repr(C)]
struct Index {
    module: usize,
    offset: usize,
}

unsafe extern "C" {
    fn __real___tls_get_addr(index: &Index) -> usize;
}

static WAS_THERE_AT_START: AtomicBool = AtomicBool::new(false);
/// From the thread pointer to this library's variables, or 0 if that is not known or not fixed.
static DISTANCE: AtomicUsize = AtomicUsize::new(0);

pub fn on_load() {
    WAS_THERE_AT_START.store(!rsock::hooks::symbols::library_name().is_empty(), Relaxed);
}

#[inline(always)]
fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: the ABI keeps the thread pointer in the first word that it points to.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, preserves_flags, readonly, pure))
    };
    pointer
}

extern "C" fn find(index: &Index) -> usize {
    match DISTANCE.load(Relaxed) {
        0 => ask_loader(index),
        distance => thread_pointer().wrapping_add(distance).wrapping_add(index.offset),
    }
}

#[cold]
#[inline(never)]
extern "C" fn ask_loader(index: &Index) -> usize {
    // SAFETY: the compiler made the index for this very function.
    let address = unsafe { __real___tls_get_addr(index) };
    if WAS_THERE_AT_START.load(Relaxed) {
        DISTANCE.store(address.wrapping_sub(index.offset).wrapping_sub(thread_pointer()), Relaxed);
    }
    address
}

rsock::define_symbol!(".hidden", "__wrap___tls_get_addr", find);
