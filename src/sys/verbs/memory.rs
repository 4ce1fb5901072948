//! Protection domains and registered memory.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

use super::super::bindings::*;
use super::super::process::ForkGeneration;
use super::super::{Lock, Result, check_pointer};
use super::Context;

/// Registered memory, local or remote. The device checks it against its key, so a wrong one only fails the request.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub addr: u64,
    pub key: u32,
    pub len: u32,
}

impl Span {
    pub(super) fn lies_within(&self, block: &Range<usize>) -> bool {
        let end = self.addr.checked_add(self.len.into());
        self.addr >= block.start as u64 && end.is_some_and(|end| end <= block.end as u64)
    }
}

pub struct Domain {
    pub(super) context: Arc<Context>,
    pub(super) raw: NonNull<ibv_pd>,
    /// The addresses of its [`Registered`] blocks. Each stays mapped for as long as it is listed.
    pub(super) blocks: Lock<Vec<Range<usize>>>,
}

// SAFETY: as for `Context`.
unsafe impl Send for Domain {}
// SAFETY: as for `Context`.
unsafe impl Sync for Domain {}

impl Domain {
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        // SAFETY: the context is open.
        let raw = check_pointer(unsafe { (context.library()?.ibv_alloc_pd)(context.raw.as_ptr()) })?;
        Ok(Arc::new(Self { context: context.clone(), raw, blocks: Lock::default() }))
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        if let Ok(library) = self.context.library() {
            // SAFETY: its regions and queue pairs held references to it, and are gone.
            unsafe { (library.ibv_dealloc_pd)(self.raw.as_ptr()) };
        }
    }
}

/// A memory region, as the device knows it.
struct Registration {
    domain: Arc<Domain>,
    raw: NonNull<ibv_mr>,
    local_key: u32,
    remote_key: u32,
}

// SAFETY: as for `Context`.
unsafe impl Send for Registration {}

impl Registration {
    /// # Safety
    /// It must be sound for the device to use the range as `rights` allow, until the value is dropped.
    unsafe fn new(domain: &Arc<Domain>, address: usize, len: usize, rights: u32) -> Result<Self> {
        let (register, start) =
            (domain.context.library()?.ibv_reg_mr, std::ptr::with_exposed_provenance_mut(address));
        // SAFETY: the domain exists, the kernel checks that the range is mapped, and the caller vouches for the rest.
        unsafe {
            let raw = check_pointer(register(domain.raw.as_ptr(), start, len, rights as i32))?;
            Ok(Self {
                domain: domain.clone(),
                raw,
                local_key: raw.as_ref().lkey,
                remote_key: raw.as_ref().rkey,
            })
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Ok(library) = self.domain.context.library() {
            // SAFETY: the region is ours.
            unsafe { (library.ibv_dereg_mr)(self.raw.as_ptr()) };
        }
    }
}

/// What the queue pairs of a block's domain let their peers do with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerAccess {
    None,
    Read,
    Write,
    ReadWrite,
}

/// Zeroed pages of their own, pinned for the device. A forked child does not get them.
///
/// The device may write to them at any time, so they are only ever copied, never borrowed.
pub struct Registered {
    domain: Arc<Domain>,
    /// A copy of the context's, since every access checks it.
    generation: ForkGeneration,
    /// `None` only while the block is being made or dropped.
    registration: Option<Registration>,
    start: *mut u8,
    len: usize,
    access: PeerAccess,
}

// SAFETY: the mapping belongs to this value alone.
unsafe impl Send for Registered {}

impl Registered {
    pub fn new(domain: &Arc<Domain>, len: usize, access: PeerAccess) -> Result<Self> {
        domain.context.library()?;
        let (protection, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE);
        // SAFETY: the kernel picks the address.
        let start = unsafe { mmap_anonymous(std::ptr::null_mut(), len, protection, flags) }?;
        let mut block = Self {
            domain: domain.clone(),
            generation: domain.context.generation,
            registration: None,
            start: start.cast(),
            len,
            access,
        };
        let rights = match access {
            PeerAccess::None => IBV_ACCESS_LOCAL_WRITE,
            PeerAccess::Read => IBV_ACCESS_REMOTE_READ,
            PeerAccess::ReadWrite => {
                IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE
            }
            PeerAccess::Write => IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE,
        };
        // SAFETY: the range is the mapping just made. It is never borrowed, and `block` frees it on failure.
        unsafe {
            madvise(start, len, Advice::LinuxDontFork)?;
            block.registration = Some(Registration::new(domain, start.expose_provenance(), len, rights)?);
        }
        domain.blocks.lock().push(start.addr()..start.addr() + len);
        Ok(block)
    }

    pub fn size(&self) -> usize {
        self.len
    }

    pub fn access(&self) -> PeerAccess {
        self.access
    }

    /// A part of the block, for a work request. The device refuses one that lies outside it.
    pub fn span(&self, offset: usize, len: usize) -> Span {
        let key = self.registration.as_ref().map_or(0, |registration| registration.local_key);
        Span { addr: (self.start.addr() + offset) as u64, key, len: len as u32 }
    }

    pub fn remote_key(&self) -> u32 {
        self.registration.as_ref().map_or(0, |registration| registration.remote_key)
    }

    #[inline]
    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset && self.generation.is_here());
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
        if self.generation.is_here() {
            self.domain.blocks.lock().retain(|block| block.start != self.start.addr());
            self.registration = None;
            // SAFETY: the mapping is ours, and neither the device nor an inline send can reach it any more.
            let _ = unsafe { munmap(self.start.cast(), self.len) };
        }
    }
}

/// Memory that the program has given to a device, and what the device may do with it.
#[derive(Clone, Copy)]
pub struct UserMemory {
    address: usize,
    len: usize,
    rights: u32,
}

impl UserMemory {
    /// A source for our own writes, which the peer can neither read nor change.
    ///
    /// # Safety
    /// The bytes must stay allocated for as long as this value, a copy of it or a [`UserRegistration`] made from it exists.
    pub unsafe fn source(address: usize, len: usize) -> Self {
        Self { address, len, rights: 0 }
    }

    /// # Safety
    /// As for [`Self::source`], and it must be sound for the bytes to change at any moment of that time.
    pub unsafe fn for_peer_to_write(address: usize, len: usize) -> Self {
        Self { address, len, rights: IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE }
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub fn size(&self) -> usize {
        self.len
    }

    pub fn is_writable(&self) -> bool {
        self.rights & IBV_ACCESS_REMOTE_WRITE != 0
    }
}

/// The registration of a [`UserMemory`].
pub struct UserRegistration {
    registration: Registration,
    memory: UserMemory,
}

impl UserRegistration {
    pub fn new(domain: &Arc<Domain>, memory: UserMemory) -> Result<Self> {
        // SAFETY: whoever made `memory` has vouched for this range and these rights, and its fields cannot change.
        let registration = unsafe { Registration::new(domain, memory.address, memory.len, memory.rights) }?;
        Ok(Self { registration, memory })
    }

    pub fn memory(&self) -> UserMemory {
        self.memory
    }

    pub fn local_key(&self) -> u32 {
        self.registration.local_key
    }

    pub fn remote_key(&self) -> u32 {
        self.registration.remote_key
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_span_wholly_inside_a_block_may_be_sent_inline() {
        let fits = |addr, len| Span { addr, key: 0, len }.lies_within(&(4096..8192));
        assert!(fits(4096, 4096) && fits(8191, 1));
        assert!(!fits(4095, 2) && !fits(8191, 2) && !fits(0, 1) && !fits(u64::MAX, 4097));
    }
}
