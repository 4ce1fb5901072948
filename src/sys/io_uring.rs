//! A second view of the submission queue of a program's io_uring. The layouts are those of <linux/io_uring.h>.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use rustix::mm::{self, MapFlags, ProtFlags};

use super::clock;

const SETUP_SQPOLL: u32 = 2;
const SETUP_NO_SQARRAY: u32 = 1 << 16;
/// The flags that leave the submission queue as this file expects it.
const KNOWN_SETUP_FLAGS: u32 = 0x33FF | SETUP_NO_SQARRAY;
const REQUESTS_OFFSET: u64 = 0x1000_0000;
const NEEDS_WAKE_UP: u32 = 1;
/// How long the kernel's polling thread is given to fall asleep, which it does as soon as it has started.
const SLEEP_LIMIT: Duration = Duration::from_millis(50);

/// `struct io_uring_params`, as far as the offsets of the submission queue.
#[repr(C)]
pub struct Parameters {
    entries: u32,
    _completions: u32,
    flags: u32,
    _settings: [u32; 7],
    head: u32,
    tail: u32,
    _mask_and_entries: [u32; 2],
    queue_flags: u32,
    _dropped: u32,
    array: u32,
}

/// `struct io_uring_sqe`.
#[repr(C)]
pub struct Request {
    operation: u8,
    flags: u8,
    _priority: u16,
    pub fd: RawFd,
    pub offset: u64,
    pub address: u64,
    pub len: u32,
    _operation_flags: u32,
    user_data: u64,
    _rest: [u64; 3],
}

impl Request {
    /// Whether this is IORING_OP_EPOLL_CTL, and waits for no other request.
    pub fn is_epoll_change(&self) -> bool {
        self.operation == 29 && self.flags == 0
    }

    /// Whether the request touches no descriptor but [`Self::fd`], and makes no socket.
    pub fn needs_only_its_descriptor(&self) -> bool {
        const FIXED_FILE: u8 = 1;
        // These are the operations on files and folders, polls, time-outs and cancellations.
        let is_listed =
            matches!(self.operation, 0..=8 | 11 | 12 | 14 | 15 | 17..=19 | 21..=25 | 28 | 35..=39 | 55);
        is_listed && self.flags & FIXED_FILE == 0
    }

    /// Turns the request into one that does nothing, and succeeds.
    pub fn cancel(&mut self) {
        let (fd, user_data) = (-1, self.user_data);
        *self = Self {
            operation: 0,
            flags: 0,
            _priority: 0,
            fd,
            offset: 0,
            address: 0,
            len: 0,
            _operation_flags: 0,
            user_data,
            _rest: [0; 3],
        };
    }
}

/// A mapping of part of the ring, by its address and length.
struct Area(usize, usize);

impl Area {
    fn map(fd: RawFd, offset: u64, len: usize) -> Option<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let fd = borrowed!(fd);
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mm::mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED, fd, offset) };
        Some(Self(start.ok()?.expose_provenance(), len))
    }

    fn word(&self, at: u32) -> u32 {
        assert!(at as usize + 4 <= self.1 && at.is_multiple_of(4));
        // SAFETY: the word is within the mapping, and the kernel and the program too access it atomically.
        unsafe { AtomicU32::from_ptr(std::ptr::with_exposed_provenance_mut(self.0 + at as usize)) }
            .load(Acquire)
    }
}

impl Drop for Area {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own.
        let _ = unsafe { mm::munmap(std::ptr::with_exposed_provenance_mut(self.0), self.1) };
    }
}

pub struct Ring {
    entries: u32,
    head: u32,
    tail: u32,
    array: Option<u32>,
    queue: Area,
    requests: Area,
}

impl Ring {
    /// `None` if the kernel could take a request from this ring with no call of `io_uring_enter`.
    pub fn map(fd: RawFd, parameters: &Parameters) -> Option<Self> {
        let Parameters { entries, flags, head, tail, queue_flags, array, .. } = *parameters;
        let array = (flags & SETUP_NO_SQARRAY == 0).then_some(array);
        (flags & !KNOWN_SETUP_FLAGS == 0).then_some(())?;
        let queue = Area::map(
            fd,
            0,
            array.map_or(head.max(tail).max(queue_flags) + 4, |array| array + 4 * entries) as usize,
        )?;
        // A thread that sleeps takes nothing until the program has woken it with such a call.
        let start = Instant::now();
        while flags & SETUP_SQPOLL != 0 && queue.word(queue_flags) & NEEDS_WAKE_UP == 0 {
            (start.elapsed() < SLEEP_LIMIT).then_some(())?;
            clock::nap(Duration::from_micros(50));
        }
        let requests = Area::map(fd, REQUESTS_OFFSET, entries as usize * size_of::<Request>())?;
        Some(Self { entries, head, tail, array, queue, requests })
    }

    /// The request that the kernel will take after `index` others, if the program has queued that many.
    pub fn pending(&self, index: u32) -> Option<*mut Request> {
        let head = self.queue.word(self.head);
        (index < self.queue.word(self.tail).wrapping_sub(head)).then_some(())?;
        let place = head.wrapping_add(index) % self.entries;
        let number = self.array.map_or(place, |array| self.queue.word(array + 4 * place)) % self.entries;
        Some(std::ptr::with_exposed_provenance_mut(self.requests.0 + number as usize * size_of::<Request>()))
    }
}
