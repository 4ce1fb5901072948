//! The allocator of the two shared libraries. The Rust library leaves the choice of allocator to its user.

use std::alloc::{GlobalAlloc, Layout};

use super::guard;
use crate::sys::heap;

/// Allocates from the library's own heap, so that no hook touches the program's `malloc`.
pub struct Heap;

// SAFETY: dlmalloc keeps `GlobalAlloc`'s contract, and the lock gives each call sole use of it.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract.
        guard::uninterrupted(|| unsafe { heap::lock().malloc(layout.size(), layout.align()) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract.
        guard::uninterrupted(|| unsafe { heap::lock().free(block, layout.size(), layout.align()) });
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, len: usize) -> *mut u8 {
        // SAFETY: the caller's contract.
        guard::uninterrupted(|| unsafe { heap::lock().realloc(block, layout.size(), layout.align(), len) })
    }
}
