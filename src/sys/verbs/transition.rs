//! The attributes that move a queue pair from state to state.

use std::ffi::c_void;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::super::Result;
use super::super::bindings::*;
use super::super::library::library;
use super::check_code;

/// The arguments of one `ibv_modify_qp`.
// It consists of plain bytes, so that the process that holds a request can pass them to the one that owns the queue pair.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Transition {
    attributes: [u64; size_of::<ibv_qp_attr>().div_ceil(8)],
    pub(in crate::sys) mask: i64,
}

impl Transition {
    pub(in crate::sys) fn to(state: ibv_qp_state, mask: u32) -> Self {
        let mut step = Self { mask: mask.into(), ..Self::new_zeroed() };
        step.fields().qp_state = state;
        step
    }

    pub(in crate::sys) fn fields(&mut self) -> &mut ibv_qp_attr {
        // SAFETY: the buffer has the size and alignment of the attributes, which are integers only.
        unsafe { &mut *self.attributes.as_mut_ptr().cast() }
    }

    /// The bytes of a `struct ibv_qp_attr`, aligned as one.
    pub fn attributes(&self) -> &[u8] {
        &self.attributes.as_bytes()[..size_of::<ibv_qp_attr>()]
    }

    /// The `attr_mask`, which says which of the attributes count.
    pub fn mask(&self) -> i32 {
        self.mask as i32
    }

    /// The port that a step to INIT names.
    pub(crate) fn port(mut self) -> u8 {
        self.fields().port_num
    }

    /// Allows no more reads and atomics than these, whatever the peer asked for.
    pub(crate) fn limited(mut self, responder_resources: u8, initiator_depth: u8) -> Self {
        let fields = self.fields();
        fields.max_dest_rd_atomic = fields.max_dest_rd_atomic.min(responder_resources);
        fields.max_rd_atomic = fields.max_rd_atomic.min(initiator_depth);
        if responder_resources == 0 {
            fields.qp_access_flags &= !(IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC);
        }
        self
    }

    /// Gives the queue pair's own packets this traffic class, and no more bytes than `mtu`, if this step sets its path.
    pub(crate) fn on_path(mut self, traffic_class: Option<u8>, mtu: Option<u32>) -> Self {
        let (mask, fields) = (self.mask as u32, self.fields());
        if let Some(class) = traffic_class.filter(|_| mask & IBV_QP_AV != 0) {
            fields.ah_attr.grh.traffic_class = class;
        }
        if let Some(mtu) = mtu.filter(|_| mask & IBV_QP_PATH_MTU != 0) {
            fields.path_mtu = fields.path_mtu.min((mtu / 128).max(2).ilog2());
        }
        self
    }

    /// The steps that take a datagram queue pair on from INIT.
    pub(crate) fn for_datagrams() -> [Self; 2] {
        [Self::to(IBV_QPS_RTR, IBV_QP_STATE), Self::to(IBV_QPS_RTS, IBV_QP_STATE | IBV_QP_SQ_PSN)]
    }

    /// # Safety
    /// `queue_pair` must point at a `struct ibv_qp` that exists.
    pub(crate) unsafe fn apply(mut self, queue_pair: *mut c_void) -> Result<()> {
        let (modify, mask) = (library()?.ibv_modify_qp, self.mask());
        // SAFETY: the caller's contract.
        check_code(unsafe { modify(queue_pair.cast(), self.fields(), mask) })
    }
}

/// # Safety
/// As for [`Transition::apply`].
pub unsafe fn number_of(queue_pair: *mut c_void) -> u32 {
    // SAFETY: the caller's contract.
    unsafe { (*queue_pair.cast::<ibv_qp>()).qp_num }
}
