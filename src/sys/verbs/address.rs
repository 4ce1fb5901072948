//! Address handles, which say where a datagram goes.

use std::ptr::NonNull;
use std::sync::Arc;

use super::super::bindings::*;
use super::super::own_fd::opening_own_fds;
use super::super::{Result, check_pointer};
use super::Domain;

/// The fields of a path that a handle needs.
pub struct Destination {
    pub port: u8,
    pub lid: u16,
    pub service_level: u8,
    pub rate: u8,
    /// RoCE always needs one, and InfiniBand to leave its subnet.
    pub global: Option<GlobalRoute>,
}

pub struct GlobalRoute {
    pub gid: [u8; 16],
    pub source_index: u8,
    pub flow_label: u32,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

pub struct AddressHandle {
    pub(super) domain: Arc<Domain>,
    pub(super) raw: NonNull<ibv_ah>,
}

// SAFETY: as for `Context`.
unsafe impl Send for AddressHandle {}
// SAFETY: as for `Context`.
unsafe impl Sync for AddressHandle {}

impl AddressHandle {
    pub fn new(domain: &Arc<Domain>, to: &Destination) -> Result<Self> {
        let global = |route: &GlobalRoute| ibv_global_route {
            dgid: ibv_gid { raw: route.gid },
            flow_label: route.flow_label,
            sgid_index: route.source_index,
            hop_limit: route.hop_limit,
            traffic_class: route.traffic_class,
        };
        let mut attributes = ibv_ah_attr {
            grh: to.global.as_ref().map(global).unwrap_or_default(),
            dlid: to.lid,
            sl: to.service_level,
            src_path_bits: 0,
            static_rate: to.rate,
            is_global: to.global.is_some().into(),
            port_num: to.port,
        };
        let create = domain.context.library()?.ibv_create_ah;
        // SAFETY: the domain exists, and the new value keeps it alive. A provider may open a netlink socket here.
        let raw = opening_own_fds(|| check_pointer(unsafe { create(domain.raw.as_ptr(), &mut attributes) }))?;
        Ok(Self { domain: domain.clone(), raw })
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        if let Ok(library) = self.domain.context.library() {
            // SAFETY: the handle exists, and its sends have completed or their queue pair is gone.
            unsafe { (library.ibv_destroy_ah)(self.raw.as_ptr()) };
        }
    }
}
