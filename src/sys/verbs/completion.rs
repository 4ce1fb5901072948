//! Completion queues.

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::Arc;

use super::super::bindings::*;
use super::super::{Errno, Result, check_pointer};
use super::{Context, check_code};

/// The most completions fetched by one call to the provider.
const BATCH: usize = 32;

#[derive(Clone, Copy, Debug)]
pub enum Outcome {
    Sent,
    Received {
        immediate: Option<u32>,
        len: u32,
    },
    /// The work completion status. The queue pair is now in its error state.
    Failed(u32),
}

/// An entry as the provider has written it. A provider sets only the fields that apply to the entry.
#[repr(transparent)]
pub struct Completion(MaybeUninit<ibv_wc>);

impl Completion {
    /// The id that was given to [`super::QueuePair::new`].
    #[inline]
    pub fn work_id(&self) -> u64 {
        // SAFETY: only `poll` gives out completions, and a provider sets this field in every one.
        unsafe { (*self.0.as_ptr()).wr_id }
    }

    #[inline]
    pub fn outcome(&self) -> Outcome {
        let entry = self.0.as_ptr();
        // SAFETY: the status is always set. Each other field is read only when the status and flags say that it is.
        unsafe {
            if (*entry).status != IBV_WC_SUCCESS {
                Outcome::Failed((*entry).status)
            } else if (*entry).opcode & IBV_WC_RECV == 0 {
                Outcome::Sent
            } else {
                let has_immediate = (*entry).wc_flags & IBV_WC_WITH_IMM != 0;
                let immediate = has_immediate.then(|| u32::from_be((*entry).__bindgen_anon_1.imm_data));
                Outcome::Received { immediate, len: (*entry).byte_len }
            }
        }
    }
}

pub struct CompletionQueue {
    pub(super) context: Arc<Context>,
    pub(super) raw: NonNull<ibv_cq>,
}

// SAFETY: as for `Context`.
unsafe impl Send for CompletionQueue {}
// SAFETY: as for `Context`.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    /// `tag` is what [`Context::take_completion_event`] returns for this queue.
    ///
    /// EOPNOTSUPP if a fork could take the queue's pages from under the device. Every queue pair needs a queue.
    pub fn new(context: &Arc<Context>, entries: u32, tag: usize) -> Result<Arc<Self>> {
        if !context.library()?.are_queues_fork_safe() {
            return Err(Errno::OPNOTSUPP);
        }
        let (create, tag) = (context.library()?.ibv_create_cq, std::ptr::without_provenance_mut(tag));
        // SAFETY: the context and its channel are open.
        let raw = check_pointer(unsafe {
            // Each vector has an interrupt of its own, so processes take different ones.
            let vector = super::super::process::pid() % context.raw.as_ref().num_comp_vectors.max(1);
            create(context.raw.as_ptr(), entries as i32, tag, context.channel(), vector)
        })?;
        Ok(Arc::new(Self { context: context.clone(), raw }))
    }

    /// Asks for one event on the completion channel, at the next completion.
    pub fn arm(&self) -> Result<()> {
        let notify = self.context.operations()?.req_notify_cq.ok_or(Errno::NOSYS)?;
        // SAFETY: the queue exists.
        check_code(unsafe { notify(self.raw.as_ptr(), 0) })
    }

    /// Passes one batch to `handle`, unless the queue is empty. Returns true if the batch was full, so that there may be more.
    #[inline]
    pub fn poll(&self, handle: impl FnOnce(&[Completion])) -> bool {
        let Some(poll) = self.context.operations().ok().and_then(|operations| operations.poll_cq) else {
            return false;
        };
        let mut batch = [const { Completion(MaybeUninit::uninit()) }; BATCH];
        // SAFETY: the queue exists, and the array has room for the count given.
        let count =
            unsafe { poll(self.raw.as_ptr(), BATCH as i32, batch.as_mut_ptr().cast()) }.max(0) as usize;
        if count > 0 {
            handle(&batch[..count]);
        }
        count == BATCH
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        if let Ok(library) = self.context.library() {
            // SAFETY: its queue pairs held references to it, and are gone.
            unsafe { (library.ibv_destroy_cq)(self.raw.as_ptr()) };
        }
    }
}
