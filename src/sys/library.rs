//! libibverbs and librdmacm, loaded on first use so that a host without them can run everything else.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use libc::sockaddr;

use super::bindings::*;
use super::{Errno, Result};

type QueryGidTable = unsafe extern "C" fn(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Library {
            /// From rdma-core 32 on.
            pub _ibv_query_gid_table: Option<QueryGidTable>,
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Library {
            fn find(handle: *mut c_void) -> Option<Self> {
                // SAFETY: as below.
                let _ibv_query_gid_table = unsafe { std::mem::transmute::<*mut c_void, Option<QueryGidTable>>(libc::dlsym(handle, c"_ibv_query_gid_table".as_ptr())) };
                Some(Self { _ibv_query_gid_table, $(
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

/// ENODEV if the libraries are missing or too old.
pub fn library() -> Result<&'static Library> {
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    LIBRARY.get_or_init(load).as_ref().ok_or(Errno::NODEV)
}

fn load() -> Option<Library> {
    // SAFETY: the name is a C string. librdmacm depends on libibverbs, so one handle finds both.
    let handle = unsafe { libc::dlopen(c"librdmacm.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
    if handle.is_null() {
        return None;
    }
    protect_queues_from_fork(handle);
    Library::find(handle)
}

/// Before Linux 5.12, a fork can leave the device writing to pages that the parent no longer sees.
fn protect_queues_from_fork(handle: *mut c_void) {
    let call = |name: &CStr| {
        // SAFETY: both functions used here take no arguments and return an int.
        unsafe {
            let symbol = libc::dlsym(handle, name.as_ptr());
            std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn() -> u32>>(symbol).map(|f| f())
        }
    };
    if call(c"ibv_is_fork_initialized").is_none_or(|status| status == IBV_FORK_DISABLED) {
        call(c"ibv_fork_init");
    }
}

/// The name of a device, padded with zeros.
pub type DeviceName = [u8; 64];

pub fn device_text(name: &DeviceName) -> &str {
    str::from_utf8(name).unwrap_or("?").trim_end_matches('\0')
}

pub fn device_name(device: &ibv_device) -> DeviceName {
    let mut ended = false;
    device.name.map(|letter: c_char| {
        ended |= letter == 0;
        if ended { 0 } else { letter.to_ne_bytes()[0] }
    })
}
