//! Queue pairs: reliable connected ones, and those for datagrams.

use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use smallvec::SmallVec;

use super::super::bindings::*;
use super::super::{Errno, Result, check_pointer};
use super::{AddressHandle, CompletionQueue, Domain, Transition, check_code};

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
    Send,
    /// From the target into the source.
    Read,
}

#[derive(Clone, Copy, Debug)]
pub struct SendRequest {
    pub opcode: Opcode,
    /// Must stay allocated until this request, or a later one, completes.
    pub source: Span,
    pub target: Span,
    pub signalled: bool,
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
        Self::of_type(IBV_QPT_RC, domain, completions, id, size)
    }

    pub fn for_datagrams(
        domain: &Arc<Domain>,
        completions: &Arc<CompletionQueue>,
        id: u64,
        size: Capacity,
    ) -> Result<Self> {
        Self::of_type(IBV_QPT_UD, domain, completions, id, size)
    }

    fn of_type(
        qp_type: ibv_qp_type,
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
            qp_type,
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

    pub fn modify(&self, step: Transition) -> Result<()> {
        // SAFETY: the queue pair exists.
        unsafe { step.apply(self.raw.as_ptr().cast()) }
    }

    /// It is signalled. The source and the handle must last until it completes.
    pub fn post_datagram(&self, source: Span, to: &AddressHandle, queue_pair: u32) -> Result<()> {
        /// The key of the connection manager's UDP port space.
        const QUEUE_KEY: u32 = 0x0123_4567;
        let (mut entry, post) =
            (scatter(source), self.domain.context.operations().post_send.ok_or(Errno::NOSYS)?);
        let mut work = ibv_send_wr {
            wr_id: self.id,
            opcode: IBV_WR_SEND,
            send_flags: IBV_SEND_SIGNALED,
            num_sge: 1,
            sg_list: &mut entry,
            ..Default::default()
        };
        (work.wr.ud.ah, work.wr.ud.remote_qpn, work.wr.ud.remote_qkey) =
            (to.raw.as_ptr(), queue_pair, QUEUE_KEY);
        // SAFETY: the request lives for the call, and the device checks the source against its key.
        check_code(unsafe { post(self.raw.as_ptr(), &mut work, &mut null_mut()) })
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
                Opcode::Send => work.opcode = IBV_WR_SEND,
                Opcode::Read => work.opcode = IBV_WR_RDMA_READ,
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
            let is_inline = (1..=self.inline).contains(&entry.length) && work.opcode != IBV_WR_RDMA_READ;
            work.send_flags = if request.signalled { IBV_SEND_SIGNALED } else { 0 }
                | if is_inline { IBV_SEND_INLINE } else { 0 };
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
        let (mut buffers, mut chain) = (buffers.peekable(), SmallVec::<[(ibv_recv_wr, ibv_sge); 32]>::new());
        while buffers.peek().is_some() {
            chain.clear();
            chain.extend(buffers.by_ref().take(32).map(|buffer| (ibv_recv_wr::default(), scatter(buffer))));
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
