//! libibverbs and librdmacm, loaded on first use so that a host without them can run everything else.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::NonNull;
use std::sync::OnceLock;

use libc::sockaddr;

use super::bindings::*;
use super::own_fd::opening_own_fds;
use super::{Errno, Result};

type QueryGidTable = unsafe extern "C" fn(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Library {
            /// The program had loaded librdmacm before us, and may use the contexts that it opens.
            pub is_shared: bool,
            /// This function exists from rdma-core 32 on.
            pub _ibv_query_gid_table: Option<QueryGidTable>,
            /// This function exists from rdma-core 35 on.
            ibv_is_fork_initialized: Option<unsafe extern "C" fn() -> u32>,
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Library {
            /// # Safety
            /// `handle` must be librdmacm's, from `dlopen`.
            unsafe fn find(handle: *mut c_void, is_shared: bool) -> Option<Self> {
                // SAFETY: as below.
                let _ibv_query_gid_table = unsafe { std::mem::transmute::<*mut c_void, Option<QueryGidTable>>(libc::dlsym(handle, c"_ibv_query_gid_table".as_ptr())) };
                // SAFETY: as below.
                let ibv_is_fork_initialized = unsafe { std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn() -> u32>>(libc::dlsym(handle, c"ibv_is_fork_initialized".as_ptr())) };
                Some(Self { is_shared, _ibv_query_gid_table, ibv_is_fork_initialized, $(
                    // SAFETY: the name is a C string, and the type is the one in rdma-core's header.
                    $name: unsafe {
                        std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn($($argument),*) $(-> $result)?>>(
                            libc::dlsym(handle, concat!(stringify!($name), "\0").as_ptr().cast()),
                        )
                    }?,
                )*})
            }
        }
    };
}

functions! {
    fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    fn ibv_free_device_list(*mut *mut ibv_device);
    fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    fn ibv_close_device(*mut ibv_context) -> c_int;
    fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    fn ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    fn ibv_ack_async_event(*mut ibv_async_event);
    fn ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    fn ibv_destroy_ah(*mut ibv_ah) -> c_int;
    fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
    fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
    fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    fn ibv_ack_cq_events(*mut ibv_cq, u32);
    fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
    fn rdma_create_event_channel() -> *mut rdma_event_channel;
    fn rdma_destroy_event_channel(*mut rdma_event_channel);
    fn rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
    fn rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
    fn rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, rdma_port_space) -> c_int;
    fn rdma_destroy_id(*mut rdma_cm_id) -> c_int;
    fn rdma_migrate_id(*mut rdma_cm_id, *mut rdma_event_channel) -> c_int;
    fn rdma_set_option(*mut rdma_cm_id, c_int, c_int, *const c_void, usize) -> c_int;
    fn rdma_bind_addr(*mut rdma_cm_id, *const sockaddr) -> c_int;
    fn rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
    fn rdma_resolve_addr(*mut rdma_cm_id, *const sockaddr, *const sockaddr, c_int) -> c_int;
    fn rdma_init_qp_attr(*mut rdma_cm_id, *mut ibv_qp_attr, *mut c_int) -> c_int;
    fn rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    fn rdma_establish(*mut rdma_cm_id) -> c_int;
    fn rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    fn rdma_disconnect(*mut rdma_cm_id) -> c_int;
    fn rdma_reject(*mut rdma_cm_id, *const c_void, u8) -> c_int;
}

static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();

/// Whether [`library`] will return without calling the loader.
pub fn is_loaded() -> bool {
    LIBRARY.get().is_some()
}

/// Loads the libraries on the first call. Fails with ENODEV if they are missing or too old.
pub fn library() -> Result<&'static Library> {
    if !is_loaded() {
        // No thread waits for another's load here, since it may hold the loader's lock that the other needs.
        let _ = LIBRARY.set(opening_own_fds(load));
    }
    LIBRARY.get().and_then(Option::as_ref).ok_or(Errno::NODEV)
}

fn load() -> Option<Library> {
    // SAFETY: the name is a C string. librdmacm depends on libibverbs, so one handle finds both.
    let open =
        |flags| NonNull::new(unsafe { libc::dlopen(c"librdmacm.so.1".as_ptr(), libc::RTLD_NOW | flags) });
    let existing = open(libc::RTLD_NOLOAD);
    // SAFETY: the handle is librdmacm's.
    let library = existing
        .or_else(|| open(libc::RTLD_LOCAL))
        .and_then(|handle| unsafe { Library::find(handle.as_ptr(), existing.is_some()) });
    // SAFETY: the list is freed once. The program must not find an error of ours in `dlerror`.
    unsafe {
        // libibverbs loads its providers when it first lists the devices, which must not be left until later.
        if let Some(library) = &library
            && let Some(devices) = NonNull::new((library.ibv_get_device_list)(std::ptr::null_mut()))
        {
            (library.ibv_free_device_list)(devices.as_ptr());
        }
        libc::dlerror();
    }
    library
}

impl Library {
    /// Whether the device and this process still see the same queues after a fork.
    ///
    /// A provider keeps its queues in ordinary pinned pages. Since Linux 5.9, `fork` gives the child its own copy of
    /// those at once. Older kernels need `ibv_fork_init`, which rsock never calls: it applies to the whole process, and
    /// takes every registered page, with whatever else the program keeps there, away from its children. The user can
    /// choose that with `RDMAV_FORK_SAFE`. rsock's own buffers are kept from children on every kernel.
    pub fn are_queues_fork_safe(&self) -> bool {
        let is_arranged = |status: unsafe extern "C" fn() -> u32| {
            // SAFETY: the function takes no arguments.
            opening_own_fds(|| unsafe { status() }) != IBV_FORK_DISABLED
        };
        // SAFETY: the name is a C string.
        let is_asked_for = || !unsafe { libc::getenv(c"RDMAV_FORK_SAFE".as_ptr()) }.is_null();
        kernel_version() >= [5, 9] || self.ibv_is_fork_initialized.map_or_else(is_asked_for, is_arranged)
    }
}

fn kernel_version() -> [u32; 2] {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut numbers =
        release.split(|letter: char| !letter.is_ascii_digit()).map_while(|number| number.parse().ok());
    [(); 2].map(|()| numbers.next().unwrap_or(0))
}

/// The name of a device, padded with zeros.
pub type DeviceName = [u8; 64];

pub fn device_text(name: &DeviceName) -> &str {
    str::from_utf8(name).unwrap_or("?").trim_end_matches('\0')
}

/// # Safety
/// The device must be in a list that has not been freed, or have an open context.
pub unsafe fn device_name(device: NonNull<ibv_device>) -> DeviceName {
    let mut ended = false;
    // SAFETY: the caller's contract.
    unsafe { (*device.as_ptr()).name }.map(|letter: c_char| {
        ended |= letter == 0;
        if ended { 0 } else { letter.to_ne_bytes()[0] }
    })
}
