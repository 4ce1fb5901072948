//! Owned verbs objects. Each keeps what it depends on alive, and none is destroyed by a forked child.

mod address;
mod completion;
mod memory;
mod port;
mod queue_pair;
mod transition;

use std::os::fd::RawFd;
use std::ptr::NonNull;
use std::sync::Arc;

pub use address::{AddressHandle, Destination, GlobalRoute};
pub use completion::{Completion, CompletionQueue, Outcome};
pub use memory::{Domain, PeerAccess, Registered, Span, UserMemory, UserRegistration};
pub use port::{AsyncEvent, GidEntry, Port};
pub use queue_pair::{Capacity, Datagram, Opcode, QueuePair, SendRequest};
pub use transition::{Transition, number_of};

use super::bindings::*;
pub use super::library::{DeviceName, device_text};
use super::library::{Library, device_name, library};
use super::own_fd::{AtFork, Listing, opening_own_fds};
use super::process::ForkGeneration;
use super::{Errno, Result, check_pointer, kernel, to_errno};

/// Converts the result of a verbs call, which is an error number, or with some providers -1 and errno.
#[inline]
fn check_code(code: i32) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(error_of(code)) }
}

#[cold]
fn error_of(code: i32) -> Errno {
    to_errno(if code == -1 { super::errno() } else { code.abs() })
}

fn with_devices<T>(work: impl FnOnce(&[NonNull<ibv_device>]) -> T) -> Result<T> {
    let (library, mut count) = (library()?, 0);
    // SAFETY: the list holds `count` valid devices until it is freed.
    unsafe {
        let list = check_pointer(opening_own_fds(|| (library.ibv_get_device_list)(&mut count)))?.as_ptr();
        let result = work(std::slice::from_raw_parts(list.cast(), count as usize));
        (library.ibv_free_device_list)(list);
        Ok(result)
    }
}

pub fn device_names() -> Result<Vec<DeviceName>> {
    // SAFETY: the list's devices are valid.
    with_devices(|devices| devices.iter().map(|device| unsafe { device_name(*device) }).collect())
}

/// This process's own handle on a device, with the channel that all its completion queues signal.
pub struct Context {
    library: &'static Library,
    raw: NonNull<ibv_context>,
    channel: Option<NonNull<ibv_comp_channel>>,
    generation: ForkGeneration,
    listings: Vec<Listing>,
    pub is_iwarp: bool,
    pub max_queue: u32,
    pub max_completions: u32,
    pub guid: u64,
    port_count: u8,
}

// SAFETY: libibverbs allows its objects to be used from any thread, and locks where it must.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn open(name: &DeviceName) -> Result<Arc<Self>> {
        let library = library()?;
        opening_own_fds(|| Self::open_with(library, name))
    }

    fn open_with(library: &'static Library, name: &DeviceName) -> Result<Arc<Self>> {
        let raw = with_devices(|devices| {
            // SAFETY: the list's devices are valid, and one that has been opened outlives the list.
            unsafe {
                let device =
                    devices.iter().find(|device| device_name(**device) == *name).ok_or(Errno::NODEV)?;
                check_pointer((library.ibv_open_device)(device.as_ptr()))
            }
        })??;
        let mut context = Self {
            library,
            raw,
            channel: None,
            generation: ForkGeneration::now(),
            // SAFETY: the context is new, so nothing else uses it or has copied its descriptors.
            listings: unsafe { relocate(raw, AtFork::Close) },
            // SAFETY: an open context points at its device.
            is_iwarp: unsafe { (*raw.as_ref().device).transport_type } == IBV_TRANSPORT_IWARP,
            max_queue: 0,
            max_completions: 0,
            guid: 0,
            port_count: 0,
        };
        let mut limits = ibv_device_attr::default();
        // SAFETY: the context is open, and the channel is new.
        let channel = unsafe {
            check_code((library.ibv_query_device)(raw.as_ptr(), &mut limits))?;
            context.channel.insert(check_pointer((library.ibv_create_comp_channel)(raw.as_ptr()))?).as_mut()
        };
        // SAFETY: the channel is new, so nothing else has copied its descriptor.
        context.listings.push(unsafe { Listing::relocate(&mut channel.fd, AtFork::Close) });
        [channel.fd, context.async_event_fd()]
            .into_iter()
            .try_for_each(|fd| kernel::set_nonblocking(fd, true))?;
        context.guid = u64::from_be(limits.node_guid);
        context.port_count = limits.phys_port_cnt;
        context.max_queue = limits.max_qp_wr as u32;
        context.max_completions = limits.max_cqe as u32;
        Ok(Arc::new(context))
    }

    fn channel(&self) -> *mut ibv_comp_channel {
        self.channel.map_or(std::ptr::null_mut(), NonNull::as_ptr)
    }

    /// A descriptor that is readable when an armed completion queue has something new.
    pub fn completion_channel(&self) -> RawFd {
        // SAFETY: `open` gives out no context without a channel.
        unsafe { (*self.channel()).fd }
    }

    /// Reads one event from the completion channel, and returns the tag of its queue, which is no longer armed. EAGAIN if
    /// there is none.
    pub fn take_completion_event(&self) -> Result<usize> {
        let (mut queue, mut tag) = (std::ptr::null_mut(), std::ptr::null_mut());
        // SAFETY: the channel is open. A queue cannot be destroyed until its events are acknowledged.
        unsafe {
            super::check((self.library()?.ibv_get_cq_event)(self.channel(), &mut queue, &mut tag))?;
            (self.library.ibv_ack_cq_events)(queue, 1);
        }
        Ok(tag.addr())
    }

    /// The functions to call on this context's objects. ENODEV in a forked child, which has neither the context's
    /// descriptors nor its queues' pages.
    #[inline]
    fn library(&self) -> Result<&'static Library> {
        self.generation.is_here().then_some(self.library).ok_or(Errno::NODEV)
    }

    #[inline]
    fn operations(&self) -> Result<&ibv_context_ops> {
        // SAFETY: the context is open, and its table does not change.
        self.library().map(|_| unsafe { &(*self.raw.as_ptr()).ops })
    }
}

/// Moves a context's descriptors out of the program's way.
///
/// # Safety
/// The context must be open. Nothing else may be using it, or have copied the numbers of its descriptors.
pub(super) unsafe fn relocate(context: NonNull<ibv_context>, at_fork: AtFork) -> Vec<Listing> {
    // SAFETY: the caller's contract.
    unsafe {
        let fds = [&mut (*context.as_ptr()).cmd_fd, &mut (*context.as_ptr()).async_fd];
        fds.into_iter().filter(|fd| **fd >= 0).map(|fd| Listing::relocate(fd, at_fork)).collect()
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.generation.is_here() {
            // SAFETY: everything made from this context held a reference to it, and is gone.
            unsafe {
                if let Some(channel) = self.channel {
                    (self.library.ibv_destroy_comp_channel)(channel.as_ptr());
                }
                (self.library.ibv_close_device)(self.raw.as_ptr());
            }
        }
    }
}
