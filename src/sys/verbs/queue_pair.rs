//! Queue pairs: reliable connected ones, and those for datagrams.

use std::marker::PhantomData;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use smallvec::SmallVec;

use super::super::bindings::*;
use super::super::{Errno, Result, check_pointer};
use super::{AddressHandle, CompletionQueue, Domain, Span, Transition, check_code};

#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub sends: u32,
    pub receives: u32,
    pub inline: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Opcode {
    Write,
    WriteWithImmediate(u32),
    SendInline([u8; 4]),
    Send,
    /// An RDMA read, from the target into the source.
    Read,
}

#[derive(Clone, Copy, Debug)]
pub struct SendRequest {
    pub opcode: Opcode,
    /// It should stay registered and unchanged until this request, or a later one, completes.
    pub source: Span,
    pub target: Span,
    pub signalled: bool,
}

/// A queue pair's transport service. A provider reads a work request by it, so each has its own way to post.
pub trait Service {
    const TYPE: ibv_qp_type;
}

pub enum Connected {}
pub enum Datagram {}

impl Service for Connected {
    const TYPE: ibv_qp_type = IBV_QPT_RC;
}

impl Service for Datagram {
    const TYPE: ibv_qp_type = IBV_QPT_UD;
}

pub struct QueuePair<S = Connected> {
    domain: Arc<Domain>,
    _completions: Arc<CompletionQueue>,
    raw: NonNull<ibv_qp>,
    /// The id of every work request.
    id: u64,
    inline: u32,
    service: PhantomData<S>,
}

// SAFETY: as for `Context`.
unsafe impl<S> Send for QueuePair<S> {}

impl<S: Service> QueuePair<S> {
    /// EINVAL if the domain and the queue are of different contexts.
    pub fn new(
        domain: &Arc<Domain>,
        completions: &Arc<CompletionQueue>,
        id: u64,
        size: Capacity,
    ) -> Result<Self> {
        if !Arc::ptr_eq(&domain.context, &completions.context) {
            return Err(Errno::INVAL);
        }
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
            qp_type: S::TYPE,
            ..Default::default()
        };
        // SAFETY: the domain and the queue exist, and the new value keeps them alive.
        let raw = unsafe { (domain.context.library()?.ibv_create_qp)(domain.raw.as_ptr(), &mut attributes) };
        let (raw, inline) = (check_pointer(raw)?, attributes.cap.max_inline_data);
        Ok(Self {
            domain: domain.clone(),
            _completions: completions.clone(),
            raw,
            id,
            inline,
            service: PhantomData,
        })
    }

    /// The inline size that the device granted.
    pub fn inline_size(&self) -> u32 {
        self.inline
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair exists.
        unsafe { (*self.raw.as_ptr()).qp_num }
    }

    pub fn modify(&self, step: Transition) -> Result<()> {
        self.domain.context.library()?;
        // SAFETY: the queue pair exists.
        unsafe { step.apply(self.raw.as_ptr().cast()) }
    }

    pub fn post_receives(&self, buffers: impl Iterator<Item = Span>) -> Result<()> {
        let post = self.domain.context.operations()?.post_recv.ok_or(Errno::NOSYS)?;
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

impl QueuePair<Datagram> {
    /// Posts one signalled send. The source and the handle must last until it completes.
    pub fn post_datagram(&self, source: Span, to: &AddressHandle, queue_pair: u32) -> Result<()> {
        /// The key of the connection manager's UDP port space.
        const QUEUE_KEY: u32 = 0x0123_4567;
        if !Arc::ptr_eq(&self.domain, &to.domain) {
            return Err(Errno::INVAL);
        }
        let (mut entry, post) =
            (scatter(source), self.domain.context.operations()?.post_send.ok_or(Errno::NOSYS)?);
        let mut work = ibv_send_wr {
            wr_id: self.id,
            opcode: IBV_WR_SEND,
            send_flags: IBV_SEND_SIGNALED,
            num_sge: 1,
            sg_list: &mut entry,
            ..Default::default()
        };
        work.wr.ud.ah = to.raw.as_ptr();
        work.wr.ud.remote_qpn = queue_pair;
        work.wr.ud.remote_qkey = QUEUE_KEY;
        // SAFETY: the request lives for the call, and the device checks the source against its key.
        check_code(unsafe { post(self.raw.as_ptr(), &mut work, &mut null_mut()) })
    }
}

impl QueuePair<Connected> {
    /// Posts one RDMA write with immediate data. The bytes are sent inline if they fit [`Self::inline_size`], and
    /// otherwise from `source`, which must then hold a copy of them.
    #[inline(always)]
    pub fn post_write_with_immediate(
        &self,
        bytes: &[u8],
        source: Span,
        target: Span,
        word: u32,
        signalled: bool,
    ) -> Result<()> {
        let post = self.domain.context.operations()?.post_send.ok_or(Errno::NOSYS)?;
        let (mut entry, mut send_flags) = (scatter(source), if signalled { IBV_SEND_SIGNALED } else { 0 });
        if bytes.len() <= self.inline as usize {
            entry.addr = bytes.as_ptr().expose_provenance() as u64;
            entry.length = bytes.len() as u32;
            send_flags |= IBV_SEND_INLINE;
        }
        let mut work = ibv_send_wr {
            wr_id: self.id,
            opcode: IBV_WR_RDMA_WRITE_WITH_IMM,
            send_flags,
            num_sge: 1,
            sg_list: &mut entry,
            ..Default::default()
        };
        work.__bindgen_anon_1.imm_data = word.to_be();
        work.wr.rdma.remote_addr = target.addr;
        work.wr.rdma.rkey = target.key;
        // SAFETY: the request lives for the call. An inline source is the slice, and the device checks any other
        // source against its key.
        check_code(unsafe { post(self.raw.as_ptr(), &mut work, &mut null_mut()) })
    }

    /// Posts all the requests with one ring of the device's doorbell.
    pub fn post_sends(&self, requests: &[SendRequest]) -> Result<()> {
        // The CPU, not the device, reads an inline source, and checks no key. So only a listed block is sent inline,
        // and this lock keeps it mapped until the post returns.
        let blocks = self.domain.blocks.lock();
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
            let is_inline = (1..=self.inline).contains(&entry.length)
                && match request.opcode {
                    Opcode::Read => false,
                    Opcode::SendInline(_) => true,
                    _ => blocks.iter().any(|block| request.source.lies_within(block)),
                };
            work.send_flags = if request.signalled { IBV_SEND_SIGNALED } else { 0 }
                | if is_inline { IBV_SEND_INLINE } else { 0 };
            chain.push((work, entry));
        }
        let mut next = null_mut();
        for (work, entry) in chain.iter_mut().rev() {
            work.next = next;
            work.sg_list = entry;
            next = work;
        }
        let post = self.domain.context.operations()?.post_send.ok_or(Errno::NOSYS)?;
        if next.is_null() {
            return Ok(());
        }
        // SAFETY: the chain lives for the call. Inline sources are in the requests or in blocks that stay
        // mapped meanwhile, and the device checks every other source against its key.
        check_code(unsafe { post(self.raw.as_ptr(), next, &mut null_mut()) })
    }
}

fn scatter(span: Span) -> ibv_sge {
    ibv_sge { addr: span.addr, length: span.len, lkey: span.key }
}

impl<S> Drop for QueuePair<S> {
    fn drop(&mut self) {
        if let Ok(library) = self.domain.context.library() {
            // SAFETY: the queue pair exists, and nothing else refers to it.
            unsafe { (library.ibv_destroy_qp)(self.raw.as_ptr()) };
        }
    }
}
