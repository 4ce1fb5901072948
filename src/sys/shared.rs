//! Memory that other processes map too.

use std::ffi::{CStr, c_void};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags, SeekFrom};
use rustix::io::retry_on_intr;
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

use super::low_fd::opening_own_fds;
use super::process::ForkGeneration;
use super::quota::{self, Charge, Purpose};
use super::{Errno, Result, files};

/// Shared memory, which other threads and processes may change at any time. To Rust it is an array of
/// `AtomicU64`, and no other kind of reference to it is ever made.
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
    /// The only process that has the memory, or `None` if forked children have it too.
    generation: Option<ForkGeneration>,
    charge: Option<Charge>,
}

// SAFETY: the memory is reached only through atomics and `copy_racing`.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Whether the kernel may refuse a page of a memfd when it is first touched, which raises SIGBUS. It does
/// under `vm.overcommit_memory=2`. The answer is kept for a time when /proc is out of reach, as after `chroot`.
pub fn may_refuse_pages() -> bool {
    static MAY_REFUSE: AtomicBool = AtomicBool::new(true);
    if let Some(mode) = files::number(c"/proc/sys/vm/overcommit_memory") {
        MAY_REFUSE.store(mode > 1, Relaxed);
    }
    MAY_REFUSE.load(Relaxed)
}

/// Whether the pages of a mapping that are never touched cost this process nothing, under any of its limits.
pub fn is_sparse_free() -> bool {
    rustix::process::getrlimit(rustix::process::Resource::As).current.is_none()
        && longest_file() == usize::MAX
        && !quota::are_new_mappings_locked()
        && !opening_own_fds(may_refuse_pages)
}

/// A zeroed memfd whose size cannot change. It takes no memory until it is mapped.
pub fn create_file(name: &CStr, len: usize) -> Result<OwnedFd> {
    create_sealable_file(name, len).inspect(|fd| add_last_seal(fd))
}

/// The longest file that this process may make. The kernel would answer a longer one with SIGXFSZ.
pub fn longest_file() -> usize {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
    limit.map_or(usize::MAX, |limit| limit.saturating_sub(1) as usize)
}

/// As [`create_file`], but the file can still be given [`add_last_seal`].
pub fn create_sealable_file(name: &CStr, len: usize) -> Result<OwnedFd> {
    if len > longest_file() {
        return Err(Errno::FBIG);
    }
    let fd = opening_own_fds(|| fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING))?;
    // A stray write to this descriptor's number then fails on the seal, and cannot reach the memory.
    fs::seek(&fd, SeekFrom::Start(len as u64))?;
    fs::ftruncate(&fd, len as u64)?;
    fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW)?;
    Ok(fd)
}

/// Adds the seal that forbids further seals. Every holder of the file can see it, and none can remove it.
pub fn add_last_seal(fd: impl AsFd) {
    let _ = fs::fcntl_add_seals(fd, SealFlags::SEAL);
}

pub fn has_last_seal(fd: impl AsFd) -> bool {
    fs::fcntl_get_seals(fd).ok().is_none_or(|seals| seals.contains(SealFlags::SEAL))
}

/// The length of a file that is safe to map. One that could shrink, or has huge pages, could raise SIGBUS.
fn fixed_len(fd: BorrowedFd<'_>) -> Result<usize> {
    let is_sealed = fs::fcntl_get_seals(fd)?.contains(SealFlags::SHRINK);
    let is_plain = fs::fstatfs(fd)?.f_type == libc::TMPFS_MAGIC;
    if is_sealed && is_plain { Ok(fs::fstat(fd)?.st_size as usize) } else { Err(Errno::PROTO) }
}

/// Copies bytes to or from memory that other threads may be using.
///
/// A copy that the compiler knows about would be a data race. Called through a pointer that the compiler
/// cannot see through, `memcpy` is foreign machine code, and all that it can be seen to do could be done
/// with relaxed atomic operations on the words concerned. A race then gives mixed bytes, and nothing worse.
///
/// # Safety
/// Both ranges must be mapped, and they must not overlap.
#[inline]
unsafe fn copy_racing(to: *mut u8, from: *const u8, len: usize) {
    static MEMCPY: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void = libc::memcpy;
    // SAFETY: a static can always be read, and the caller answers for the ranges.
    unsafe { (&raw const MEMCPY).read_volatile()(to.cast(), from.cast(), len) };
}

impl Mapping {
    /// Zeroed memory of a size that cannot change, and the descriptor through which to share it.
    pub fn create(name: &CStr, len: usize) -> Result<(Self, OwnedFd)> {
        let fd = create_file(name, len)?;
        Ok((Self::start_of(&fd, len)?, fd))
    }

    /// Maps the first `len` bytes of a memfd, which may be a peer's. Forked children do not get the mapping.
    pub fn start_of(fd: impl AsFd, len: usize) -> Result<Self> {
        Self::of_file(fd.as_fd(), 0, len, Some(Charge::new(len, Purpose::Lane)?))?.keep_from_children()
    }

    /// Maps a memfd that must have this length. The children that this process forks get the mapping too.
    pub fn adopt_for_children(fd: impl AsFd, len: usize) -> Result<Self> {
        if fixed_len(fd.as_fd())? != len {
            return Err(Errno::PROTO);
        }
        Self::of_file(fd.as_fd(), 0, len, Some(Charge::new(len, Purpose::Lane)?))
    }

    /// Maps a part of the status table's memfd. `offset` must be a multiple of the page size.
    pub fn segment(fd: impl AsFd, offset: usize, len: usize) -> Result<Self> {
        let charge = Charge::new(len, Purpose::Status)?;
        Self::of_file(fd.as_fd(), offset, len, Some(charge))?.keep_from_children()
    }

    /// Zeroed memory that this process shares with the children that it forks.
    pub fn for_children(len: usize) -> Result<Self> {
        Self::anonymous(len, Some(Charge::new(len, Purpose::Lane)?))
    }

    /// As [`Self::for_children`], for a page or less. It is not charged to the quota, whose system calls a seccomp
    /// filter might forbid.
    pub fn uncounted(len: usize) -> Result<Self> {
        Self::anonymous(len, None)
    }

    /// Unlike a memfd, this memory is committed when it is mapped, so no page of it can be refused later.
    fn anonymous(len: usize, charge: Option<Charge>) -> Result<Self> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mm::mmap_anonymous(std::ptr::null_mut(), len, ACCESS, MapFlags::SHARED) };
        Self::own(start, len, charge)
    }

    fn of_file(fd: BorrowedFd<'_>, offset: usize, len: usize, charge: Option<Charge>) -> Result<Self> {
        if fixed_len(fd)?.checked_sub(offset).is_none_or(|rest| rest < len) {
            return Err(Errno::PROTO);
        }
        if opening_own_fds(may_refuse_pages) {
            retry_on_intr(|| fs::fallocate(fd, FallocateFlags::empty(), offset as u64, len as u64))
                .map_err(|errno| if errno == Errno::NOSPC { Errno::NOMEM } else { errno })?;
        }
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start =
            unsafe { mm::mmap(std::ptr::null_mut(), len, ACCESS, MapFlags::SHARED, fd, offset as u64) };
        Self::own(start, len, charge)
    }

    fn own(start: Result<*mut c_void>, len: usize, charge: Option<Charge>) -> Result<Self> {
        // EAGAIN is how `mmap` reports the limit on locked memory.
        let start = start.map_err(|errno| if errno == Errno::AGAIN { Errno::NOMEM } else { errno })?;
        Ok(Self { start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, len, generation: None, charge })
    }

    fn keep_from_children(mut self) -> Result<Self> {
        // Without this, a child could not tell that the memory is gone.
        super::process::follow_forks();
        self.generation = Some(ForkGeneration::now());
        // SAFETY: this changes no byte. A core dump would otherwise allocate and write every untouched page.
        let _ = unsafe { mm::madvise(self.start.as_ptr().cast(), self.len, Advice::LinuxDontDump) };
        // SAFETY: the range is this mapping, and `span` refuses it to a child from now on.
        unsafe { mm::madvise(self.start.as_ptr().cast(), self.len, Advice::LinuxDontFork) }.map(|()| self)
    }

    /// Copies this segment to `offset` in another memfd, and maps that in its place. A store that another
    /// thread makes meanwhile may be lost.
    pub fn move_to(&self, fd: impl AsFd, offset: usize) -> Result<()> {
        let mut new = Self::of_file(fd.as_fd(), offset, self.len, None)?.keep_from_children()?;
        let (from, to) = (new.span(0, self.len), self.span(0, self.len));
        if self.generation.is_none() {
            return Err(Errno::INVAL);
        }
        // SAFETY: the two mappings are distinct and equally long. The kernel replaces one by the other in a
        // single step, which to this one's users is no different from a peer's writes.
        unsafe {
            copy_racing(from, to, self.len);
            let moved = mm::mremap_fixed(from.cast(), self.len, self.len, MremapFlags::MAYMOVE, to.cast());
            if moved.is_err() {
                // The kernel may have failed after unmapping the target, which must not be left as a hole.
                let _ = mm::mmap_anonymous(
                    to.cast(),
                    self.len,
                    ACCESS,
                    MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE,
                );
            }
            moved?;
        }
        // Nothing is left at its old address to unmap.
        new.len = 0;
        Ok(())
    }

    pub fn size(&self) -> usize {
        self.len
    }

    /// Frees these whole pages, in every process that maps them. They read as zeros afterwards.
    pub fn discard(&self, at: usize, len: usize) {
        // SAFETY: the span is mapped, and to its users this is no different from a peer's writes.
        let _ = unsafe { libc::madvise(self.span(at, len).cast(), len, libc::MADV_REMOVE) };
    }

    /// Panics unless the range lies in the mapping, and the mapping exists in this process.
    #[inline]
    fn span(&self, at: usize, len: usize) -> *mut u8 {
        assert!(
            at <= self.len && len <= self.len - at && self.generation.is_none_or(ForkGeneration::is_here)
        );
        self.start.as_ptr().wrapping_add(at)
    }

    #[inline]
    pub fn word(&self, at: usize) -> &AtomicU64 {
        // SAFETY: the word is aligned and mapped, and every other access to it is atomic or as good as that.
        unsafe { AtomicU64::from_ptr(self.span(at & !7, 8).cast()) }
    }

    #[inline]
    pub fn copy_out(&self, at: usize, into: &mut [u8]) {
        // SAFETY: the span is mapped, no slice can point into it, and any bytes will do.
        unsafe { copy_racing(into.as_mut_ptr(), self.span(at, into.len()), into.len()) }
    }

    #[inline]
    pub fn copy_in(&self, at: usize, from: &[u8]) {
        // SAFETY: the span is mapped, and no slice can point into it.
        unsafe { copy_racing(self.span(at, from.len()), from.as_ptr(), from.len()) }
    }

    /// Queues some of the memory on a socket that has SO_ZEROCOPY. The kernel reads it when it comes to send it.
    pub fn send_by_reference(&self, at: usize, len: usize, socket: impl AsFd) -> Result<usize> {
        use std::os::fd::AsRawFd;
        let (start, flags) =
            (self.span(at, len), libc::MSG_ZEROCOPY | libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT);
        // SAFETY: the span is mapped, and the kernel only reads it. It holds the pages for as long as it needs them.
        let sent = unsafe {
            libc::sendto(socket.as_fd().as_raw_fd(), start.cast(), len, flags, std::ptr::null(), 0)
        };
        super::check(sent as i32).map(|sent| sent as usize)
    }

    /// The memory, for several accesses that need only one check of the process. Panics in a forked child that does
    /// not have it.
    #[inline]
    pub fn pages(&self) -> Pages<'_> {
        // SAFETY: the span is mapped and aligned for as long as `self` is borrowed, and holds nothing but atomics.
        Pages(unsafe { std::slice::from_raw_parts(self.span(0, self.len).cast(), self.len / 8) })
    }
}

/// A share in a [`Mapping`] of at least a page, which is quicker to reach than through its `Arc`.
#[derive(Clone)]
pub struct SharedPages {
    words: NonNull<[AtomicU64]>,
    birth: ForkGeneration,
    mapping: Arc<Mapping>,
}

// SAFETY: the pointer is the mapping's, which may be sent and shared.
unsafe impl Send for SharedPages {}
// SAFETY: as above.
unsafe impl Sync for SharedPages {}

impl SharedPages {
    const LEAST_WORDS: usize = 4096 / 8;

    pub fn new(mapping: Mapping) -> Self {
        let words = NonNull::from(mapping.pages().0);
        assert!(words.len() >= Self::LEAST_WORDS);
        Self { words, birth: ForkGeneration::now(), mapping: Arc::new(mapping) }
    }

    /// Panics in a forked child.
    #[inline(always)]
    pub fn get(&self) -> Pages<'_> {
        assert!(self.birth.is_here());
        // SAFETY: `new` has checked this. Knowing it lets the compiler drop the checks on words near the start.
        unsafe { std::hint::assert_unchecked(self.words.len() >= Self::LEAST_WORDS) };
        // SAFETY: this value keeps the mapping alive, and this is the process that has it.
        Pages(unsafe { self.words.as_ref() })
    }

    pub fn size(&self) -> usize {
        self.mapping.size()
    }

    pub fn mapping(&self) -> &Arc<Mapping> {
        &self.mapping
    }
}

/// A borrowed [`Mapping`]. Each access panics unless it lies inside.
#[derive(Clone, Copy)]
pub struct Pages<'a>(&'a [AtomicU64]);

impl Pages<'_> {
    #[inline]
    pub fn word(&self, at: usize) -> &AtomicU64 {
        &self.0[at / 8]
    }

    #[inline]
    pub fn size(&self) -> usize {
        size_of_val(self.0)
    }

    #[inline]
    fn span(&self, at: usize, len: usize) -> *mut u8 {
        assert!(at.checked_add(len).is_some_and(|end| end <= size_of_val(self.0)));
        self.0.as_ptr().cast::<u8>().cast_mut().wrapping_add(at)
    }

    #[inline]
    pub fn copy_out(&self, at: usize, into: &mut [u8]) {
        // SAFETY: the span is mapped, no slice of bytes can point into it, and any bytes will do.
        unsafe { copy_racing(into.as_mut_ptr(), self.span(at, into.len()), into.len()) }
    }

    #[inline]
    pub fn copy_in(&self, at: usize, from: &[u8]) {
        // SAFETY: the span is mapped and made of atomics, and no slice of bytes can point into it.
        unsafe { copy_racing(self.span(at, from.len()), from.as_ptr(), from.len()) }
    }

    /// Has the kernel copy up to `len` bytes from `offset` in a file to `at`, and returns how many it has.
    pub fn read_file(&self, at: usize, len: usize, file: RawFd, offset: u64) -> Result<usize> {
        // SAFETY: the span is mapped, and to its users this is no different from a peer's writes.
        let got = unsafe { libc::pread64(file, self.span(at, len).cast(), len, offset as libc::off64_t) };
        usize::try_from(got).map_err(|_| super::to_errno(super::errno()))
    }

    /// Starts fetching the cache line that holds this byte.
    #[inline]
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    pub fn prefetch(&self, at: usize) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch touches nothing, whatever its address.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(self.0.as_ptr().cast::<i8>().wrapping_add(at));
        }
    }
}

/// A cursor that a thread can spin on with no lock held. It is only a hint.
pub struct Probe {
    pub memory: Arc<Mapping>,
    pub word: usize,
    pub seen: u32,
    /// What will be read once the cursor moves. Fetching it lets the bytes cross between the cores beside the cursor.
    pub next: usize,
}

impl Probe {
    #[inline]
    pub fn has_moved(&self) -> bool {
        let memory = self.memory.pages();
        memory.prefetch(self.next);
        memory.word(self.word).load(Relaxed) as u32 != self.seen
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.len > 0 && self.generation.is_none_or(ForkGeneration::is_here) {
            // SAFETY: the range is this mapping, and nothing borrows it.
            let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
        }
        drop(self.charge.take());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_to_the_descriptor_does_not_reach_the_memory() {
        let (memory, fd) = Mapping::create(c"test", 4096).unwrap();
        assert_eq!(rustix::io::write(&fd, b"a log line"), Err(Errno::PERM));
        assert_eq!(memory.word(0).load(Relaxed), 0);
    }

    #[test]
    fn a_forked_child_is_refused_memory_that_it_does_not_have() {
        let (memory, _fd) = Mapping::create(c"test", 4096).unwrap();
        let mut status = 0;
        // SAFETY: the child leaves through `_exit`, and `status` is writable.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let touch = std::panic::AssertUnwindSafe(|| memory.word(0).load(Relaxed));
                libc::_exit(std::panic::catch_unwind(touch).map_or(7, |_| 0));
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!(status, 7 << 8);
    }
}
