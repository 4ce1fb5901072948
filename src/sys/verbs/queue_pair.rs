//! Reliable connected queue pairs.

use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use smallvec::SmallVec;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::super::bindings::*;
use super::super::{Errno, Result, check_pointer};
use super::{CompletionQueue, Domain, check_code};

#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub sends: u32,
    pub receives: u32,
    pub inline: u32,
}

/// Registered memory, local or remote.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub addr: u64,
    pub key: u32,
    pub len: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Opcode {
    Write,
    WriteWithImmediate(u32),
    SendInline([u8; 4]),
}

#[derive(Clone, Copy, Debug)]
pub struct SendRequest {
    pub opcode: Opcode,
    /// Must stay allocated until this request, or a later one, completes.
    pub source: Span,
    pub target: Span,
    pub signalled: bool,
}

/// The attributes that move a queue pair to one state. They are plain bytes, so that the process that
/// holds a connection request can pass them to the one that owns the queue pair.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Transition {
    pub(in crate::sys) attributes: [u64; size_of::<ibv_qp_attr>().div_ceil(8)],
    pub(in crate::sys) mask: i64,
}

pub struct QueuePair {
    domain: Arc<Domain>,
    _completions: Arc<CompletionQueue>,
    raw: NonNull<ibv_qp>,
    /// The id of every work request.
    id: u64,
    /// The inline size that the device granted.
    pub inline: u32,
}

// SAFETY: as for `Context`.
unsafe impl Send for QueuePair {}

impl QueuePair {
    pub fn new(
        domain: &Arc<Domain>,
        completions: &Arc<CompletionQueue>,
        id: u64,
        size: Capacity,
    ) -> Result<Self> {
        let mut attributes = ibv_qp_init_attr {
            send_cq: completions.raw.as_ptr(),
            recv_cq: completions.raw.as_ptr(),
            cap: ibv_qp_cap {
                max_send_wr: size.sends,
                max_recv_wr: size.receives,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: size.inline,
            },
            qp_type: IBV_QPT_RC,
            ..Default::default()
        };
        // SAFETY: the domain and the queue exist, and the new value keeps them alive.
        let raw = unsafe { (domain.context.library.ibv_create_qp)(domain.raw.as_ptr(), &mut attributes) };
        let (raw, inline) = (check_pointer(raw)?, attributes.cap.max_inline_data);
        Ok(Self { domain: domain.clone(), _completions: completions.clone(), raw, id, inline })
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair exists.
        unsafe { (*self.raw.as_ptr()).qp_num }
    }

    pub fn modify(&self, mut step: Transition) -> Result<()> {
        let modify = self.domain.context.library.ibv_modify_qp;
        // SAFETY: the attributes are integers only, and the buffer has their size and alignment.
        check_code(unsafe {
            modify(self.raw.as_ptr(), step.attributes.as_mut_ptr().cast(), step.mask as i32)
        })
    }

    /// Posts all the requests with one ring of the device's doorbell.
    pub fn post_sends(&self, requests: &[SendRequest]) -> Result<()> {
        let mut chain: SmallVec<[(ibv_send_wr, ibv_sge); 8]> = SmallVec::new();
        for request in requests {
            let mut entry = scatter(request.source);
            let mut work = ibv_send_wr { wr_id: self.id, opcode: IBV_WR_RDMA_WRITE, ..Default::default() };
            work.wr.rdma.remote_addr = request.target.addr;
            work.wr.rdma.rkey = request.target.key;
            match &request.opcode {
                Opcode::Write => {}
                Opcode::WriteWithImmediate(word) => {
                    work.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
                    work.__bindgen_anon_1.imm_data = word.to_be();
                }
                Opcode::SendInline(bytes) => {
                    work.opcode = IBV_WR_SEND;
                    entry = ibv_sge { addr: bytes.as_ptr().expose_provenance() as u64, length: 4, lkey: 0 };
                }
            }
            work.num_sge = (entry.length > 0).into();
            work.send_flags = if request.signalled { IBV_SEND_SIGNALED } else { 0 }
                | if (1..=self.inline).contains(&entry.length) { IBV_SEND_INLINE } else { 0 };
            chain.push((work, entry));
        }
        let mut next = null_mut();
        for (work, entry) in chain.iter_mut().rev() {
            (work.next, work.sg_list) = (next, entry);
            next = work;
        }
        let post = self.domain.context.operations().post_send.ok_or(Errno::NOSYS)?;
        if next.is_null() {
            return Ok(());
        }
        // SAFETY: the chain lives for the call. Inline sources are read now, and callers keep them
        // allocated; the device checks every other source against its key.
        check_code(unsafe { post(self.raw.as_ptr(), next, &mut null_mut()) })
    }

    pub fn post_receives(&self, buffers: impl Iterator<Item = Span>) -> Result<()> {
        let post = self.domain.context.operations().post_recv.ok_or(Errno::NOSYS)?;
        let mut buffers = buffers.peekable();
        while buffers.peek().is_some() {
            let mut chain: SmallVec<[(ibv_recv_wr, ibv_sge); 32]> =
                buffers.by_ref().take(32).map(|buffer| (ibv_recv_wr::default(), scatter(buffer))).collect();
            let mut next = null_mut();
            for (work, entry) in chain.iter_mut().rev() {
                *work =
                    ibv_recv_wr { wr_id: self.id, next, num_sge: (entry.length > 0).into(), sg_list: entry };
                next = work;
            }
            // SAFETY: the chain lives for the call, and the device checks each buffer against its key.
            check_code(unsafe { post(self.raw.as_ptr(), next, &mut null_mut()) })?;
        }
        Ok(())
    }
}

fn scatter(span: Span) -> ibv_sge {
    ibv_sge { addr: span.addr, length: span.len, lkey: span.key }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if self.domain.context.birth.is_here() {
            // SAFETY: the queue pair exists, and nothing else refers to it.
            unsafe { (self.domain.context.library.ibv_destroy_qp)(self.raw.as_ptr()) };
        }
    }
}
