//! Memory that other processes map too.

use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::process::Birth;
use super::{Errno, Result};

/// No reference to its bytes is ever made, since they may change at any time.
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
    /// `None` if forked children have it too.
    birth: Option<Birth>,
}

// SAFETY: it is reached only through atomics and raw copies.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

impl Mapping {
    /// Zeroed memory of a size that cannot change, and the descriptor through which to share it.
    pub fn create(name: &std::ffi::CStr, len: usize) -> Result<(Self, OwnedFd)> {
        // The kernel would answer with SIGXFSZ.
        if rustix::process::getrlimit(rustix::process::Resource::Fsize)
            .current
            .is_some_and(|limit| limit < len as u64)
        {
            return Err(Errno::FBIG);
        }
        let fd = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&fd, len as u64)?;
        fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::adopt(&fd, len)?, fd))
    }

    /// Maps a peer's memory. Any that could shrink, or is made of huge pages, could raise SIGBUS.
    pub fn adopt(fd: impl AsFd, len: usize) -> Result<Self> {
        let mut mapping = Self::adopt_for_children(fd, len)?;
        mapping.birth = Some(Birth::now());
        // SAFETY: the range is the new mapping.
        unsafe { mm::madvise(mapping.start.as_ptr().cast(), len, Advice::LinuxDontFork) }.map(|()| mapping)
    }

    /// Likewise, for the children that this process forks too.
    pub fn adopt_for_children(fd: impl AsFd, len: usize) -> Result<Self> {
        let is_sealed = fs::fcntl_get_seals(&fd)?.contains(SealFlags::SHRINK);
        let is_plain = fs::fstatfs(&fd)?.f_type == libc::TMPFS_MAGIC;
        if !is_sealed || !is_plain || fs::fstat(&fd)?.st_size != len as i64 {
            return Err(Errno::PROTO);
        }
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mm::mmap(std::ptr::null_mut(), len, ACCESS, MapFlags::SHARED, fd, 0) }?;
        Self::own(start.cast(), len)
    }

    /// Zeroed memory that this process shares with the children that it forks.
    pub fn for_children(len: usize) -> Result<Self> {
        // SAFETY: as in `adopt_for_children`.
        let start = unsafe { mm::mmap_anonymous(std::ptr::null_mut(), len, ACCESS, MapFlags::SHARED) }?;
        Self::own(start.cast(), len)
    }

    fn own(start: *mut u8, len: usize) -> Result<Self> {
        Ok(Self { start: NonNull::new(start).ok_or(Errno::NOMEM)?, len, birth: None })
    }

    #[inline]
    fn span(&self, at: usize, len: usize) -> *mut u8 {
        assert!(at <= self.len && len <= self.len - at);
        self.start.as_ptr().wrapping_add(at)
    }

    #[inline]
    pub fn word(&self, at: usize) -> &AtomicU64 {
        // SAFETY: the word is aligned, and lies in the mapping.
        unsafe { AtomicU64::from_ptr(self.span(at & !7, 8).cast()) }
    }

    #[inline]
    pub fn copy_out(&self, at: usize, into: &mut [u8]) {
        // SAFETY: the span lies in the mapping, and any bytes will do.
        unsafe { self.span(at, into.len()).copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) }
    }

    #[inline]
    pub fn copy_in(&self, at: usize, from: &[u8]) {
        // SAFETY: the span lies in the mapping.
        unsafe { self.span(at, from.len()).copy_from_nonoverlapping(from.as_ptr(), from.len()) }
    }
}

/// A cursor that a thread can spin on with no lock held. It is only a hint.
pub struct Probe {
    pub memory: Arc<Mapping>,
    pub word: usize,
    pub seen: u32,
    /// What will be read once the cursor moves.
    pub next: usize,
}

impl Probe {
    #[inline]
    pub fn has_moved(&self) -> bool {
        // So that the bytes cross between the cores beside the cursor, and not after it.
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch touches nothing.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(self.memory.span(self.next, 0).cast());
        }
        self.memory.word(self.word).load(Relaxed) as u32 != self.seen
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.birth.is_none_or(Birth::is_here) {
            // SAFETY: the range is this mapping, and nothing borrows it.
            let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}
