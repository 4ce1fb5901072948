//! Protection domains and registered memory.

use std::ptr::NonNull;
use std::sync::Arc;

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

use super::super::bindings::*;
use super::super::{Result, check_pointer};
use super::Context;

pub struct Domain {
    pub(super) context: Arc<Context>,
    pub(super) raw: NonNull<ibv_pd>,
}

// SAFETY: as for `Context`.
unsafe impl Send for Domain {}
// SAFETY: as for `Context`.
unsafe impl Sync for Domain {}

impl Domain {
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        // SAFETY: the context is open.
        let raw = check_pointer(unsafe { (context.library.ibv_alloc_pd)(context.raw.as_ptr()) })?;
        Ok(Arc::new(Self { context: context.clone(), raw }))
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        if self.context.birth.is_here() {
            // SAFETY: its regions and queue pairs held references to it, and are gone.
            unsafe { (self.context.library.ibv_dealloc_pd)(self.raw.as_ptr()) };
        }
    }
}

/// Zeroed pages of their own, pinned for the device. A forked child does not get them.
///
/// The device may write to them at any time, so they are only ever copied, never borrowed.
pub struct Registered {
    domain: Arc<Domain>,
    raw: Option<NonNull<ibv_mr>>,
    start: *mut u8,
    pub len: usize,
    pub local_key: u32,
    pub remote_key: u32,
    pub is_remote: bool,
}

// SAFETY: the mapping belongs to this value alone.
unsafe impl Send for Registered {}

impl Registered {
    /// `is_remote` lets queue pairs of this domain write to it. None can read it.
    pub fn new(domain: &Arc<Domain>, len: usize, is_remote: bool) -> Result<Self> {
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE);
        // SAFETY: the kernel picks the address.
        let start = unsafe { mmap_anonymous(std::ptr::null_mut(), len, access, flags) }?;
        let domain = domain.clone();
        let mut block =
            Self { domain, raw: None, start: start.cast(), len, local_key: 0, remote_key: 0, is_remote };
        let rights = IBV_ACCESS_LOCAL_WRITE | if is_remote { IBV_ACCESS_REMOTE_WRITE } else { 0 };
        // SAFETY: the range is the mapping just made, which `block` frees on failure.
        let region = unsafe {
            madvise(start, len, Advice::LinuxDontFork)?;
            let register = block.domain.context.library.ibv_reg_mr;
            block
                .raw
                .insert(check_pointer(register(block.domain.raw.as_ptr(), start, len, rights as i32))?)
                .as_ref()
        };
        (block.local_key, block.remote_key) = (region.lkey, region.rkey);
        Ok(block)
    }

    pub fn address(&self) -> u64 {
        self.start.expose_provenance() as u64
    }

    #[inline]
    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset && self.domain.context.birth.is_here());
        self.start.wrapping_add(offset)
    }

    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: `at` checks that the range is mapped. A peer that writes meanwhile only garbles the copy.
        unsafe { self.at(offset, into.len()).copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) }
    }

    #[inline]
    pub fn write(&mut self, offset: usize, from: &[u8]) {
        // SAFETY: `at` checks that the range is mapped.
        unsafe { self.at(offset, from.len()).copy_from_nonoverlapping(from.as_ptr(), from.len()) }
    }

    pub fn clear(&mut self) {
        // SAFETY: `at` checks that the range is mapped.
        unsafe { self.at(0, self.len).write_bytes(0, self.len) }
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        if self.domain.context.birth.is_here() {
            // SAFETY: the region and the mapping are ours, and nothing refers to them.
            unsafe {
                if let Some(region) = self.raw {
                    (self.domain.context.library.ibv_dereg_mr)(region.as_ptr());
                }
                let _ = munmap(self.start.cast(), self.len);
            }
        }
    }
}

/// Memory of the program's, and what a device may do with it.
#[derive(Clone, Copy)]
pub struct UserMemory {
    pub address: usize,
    pub len: usize,
    rights: u32,
}

impl UserMemory {
    /// A source for our own writes. Nothing can change it.
    pub fn source(address: usize, len: usize) -> Self {
        Self { address, len, rights: 0 }
    }

    pub fn for_peer_to_read(bytes: &[u8]) -> Self {
        Self { address: bytes.as_ptr().expose_provenance(), len: bytes.len(), rights: IBV_ACCESS_REMOTE_READ }
    }

    /// # Safety
    /// It must be sound for these bytes to change at any time while they are registered.
    pub unsafe fn for_peer_to_write(address: usize, len: usize) -> Self {
        Self { address, len, rights: IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE }
    }

    pub fn is_writable(&self) -> bool {
        self.rights & IBV_ACCESS_REMOTE_WRITE != 0
    }
}

/// The registration of such memory.
pub struct Lent {
    domain: Arc<Domain>,
    raw: NonNull<ibv_mr>,
    pub memory: UserMemory,
    pub local_key: u32,
    pub remote_key: u32,
}

// SAFETY: as for `Context`.
unsafe impl Send for Lent {}

impl Lent {
    pub fn new(domain: &Arc<Domain>, memory: UserMemory) -> Result<Self> {
        let (register, start) =
            (domain.context.library.ibv_reg_mr, std::ptr::with_exposed_provenance_mut(memory.address));
        // SAFETY: the kernel checks the range, and `UserMemory` vouches for the rights.
        let (raw, region) = unsafe {
            let raw = check_pointer(register(domain.raw.as_ptr(), start, memory.len, memory.rights as i32))?;
            (raw, raw.as_ref())
        };
        Ok(Self { domain: domain.clone(), raw, memory, local_key: region.lkey, remote_key: region.rkey })
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        if self.domain.context.birth.is_here() {
            // SAFETY: the region is ours.
            unsafe { (self.domain.context.library.ibv_dereg_mr)(self.raw.as_ptr()) };
        }
    }
}
