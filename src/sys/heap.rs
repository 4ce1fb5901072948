//! A heap of the library's own, over `mmap`.
//!
//! Hooks are called from signal handlers that have interrupted the program's `malloc`, and after that `malloc` has
//! failed, so they must not use it. Rust aborts when an allocation fails. The heap therefore keeps a reserve, from
//! which work that has begun can finish, and new work starts only while [`has_room`] says that the reserve is whole.

use std::ptr::null_mut;
use std::sync::MutexGuard;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use dlmalloc::{Allocator, Dlmalloc};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::{Lock, process};

/// The size of the reserve, which is enough to resend a full lane on TCP and to poll tens of thousands of
/// descriptors. It takes address space, but no memory until it is used.
const RESERVE_LEN: usize = 1 << 20;

static RESERVE: AtomicPtr<u8> = AtomicPtr::new(null_mut());
static HEAP: Lock<Dlmalloc<Pages>> = Lock::new(Dlmalloc::new_with_allocator(Pages));

/// The heap's source of memory.
pub struct Pages;

fn map(len: usize) -> *mut u8 {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel chooses the address, so nothing is replaced.
    unsafe { mm::mmap_anonymous(null_mut(), len, access, MapFlags::PRIVATE) }
        .map_or(null_mut(), <*mut _>::cast)
}

// SAFETY: `alloc` gives zeroed, writable pages that nothing else uses, and only those pages are unmapped.
unsafe impl Allocator for Pages {
    fn alloc(&self, len: usize) -> (*mut u8, usize, u32) {
        match map(len) {
            start if start.is_null() && len <= RESERVE_LEN => {
                (RESERVE.swap(null_mut(), AcqRel), RESERVE_LEN, 0)
            }
            start => (start, len, 0),
        }
    }

    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        null_mut()
    }

    fn free_part(&self, start: *mut u8, old_len: usize, new_len: usize) -> bool {
        self.free(start.wrapping_add(new_len), old_len - new_len)
    }

    fn free(&self, start: *mut u8, len: usize) -> bool {
        // A seccomp filter might kill the process for `munmap`.
        // SAFETY: dlmalloc passes only pages that came from `alloc` and that it no longer uses.
        !process::is_confined() && unsafe { mm::munmap(start.cast(), len) }.is_ok()
    }

    fn can_release_part(&self, _: u32) -> bool {
        true
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        // The largest page that Linux uses, so that every piece is whole pages on any machine.
        64 << 10
    }
}

/// The heap. The caller must keep signal handlers and `fork` out while it holds this.
pub fn lock() -> MutexGuard<'static, Dlmalloc<Pages>> {
    HEAP.lock()
}

/// Whether there is memory for new work. Without it, a connection stays on TCP.
pub fn has_room() -> bool {
    if !RESERVE.load(Acquire).is_null() {
        return true;
    }
    let reserve = map(RESERVE_LEN);
    if !reserve.is_null() && RESERVE.compare_exchange(null_mut(), reserve, AcqRel, Acquire).is_err() {
        Pages.free(reserve, RESERVE_LEN);
    }
    !reserve.is_null()
}

/// Zeroed pages outside the heap, which take no memory unless they are written.
pub struct LazyPages(*mut u8, usize);

impl LazyPages {
    pub fn new(len: usize) -> Option<Self> {
        let start = map(len);
        (!start.is_null()).then(|| Self(start, len))
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping has this length, and `self` is its only owner.
        unsafe { std::slice::from_raw_parts_mut(self.0, self.1) }
    }
}

impl Drop for LazyPages {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, and nothing borrows it.
        let _ = unsafe { mm::munmap(self.0.cast(), self.1) };
    }
}
